"""Choosing the device, framework and dtype, and refusing what they cannot do together."""

from dataclasses import dataclass

from fd_ops import devices, frameworks
from fd_ops.devices import Device
from fd_ops.frameworks import Framework
from fd_ops.runtime.devices import choice
from runner.config.schema import Config
from runner.errors import RunnerError, blaming, warn
from runner.models.model import Model
from runner.setup.limits import check_limits


@dataclass(frozen=True)
class Placement:
    device: Device
    framework: Framework
    dtype: str  # of the activations
    cuda_graphs: bool
    device_reason: str | None  # why device=auto chose it


def place(config: Config, model: Model) -> Placement:
    """What a named device cannot do is refused whether or not there is such a card."""
    kind, reason = _auto(config) if config.device.kind == "auto" else (config.device.kind, None)
    dtype = model_dtype(config, kind)
    check_limits(config, kind, dtype, model)
    device = _device(config, kind)
    framework = _framework(config, device)
    if (
        config.task.real_model
        and kind == "cpu"
        and framework.name != "torch"
        and dtype != "float32"
    ):
        raise RunnerError(
            f"model.dtype={dtype}: on the CPU, {framework.name} runs a model only in float32"
        )
    can_capture = devices.capabilities(kind).graphs and framework.name == "torch"
    if config.device.cuda_graphs and not can_capture:
        raise RunnerError("device.cuda_graphs=true: needs device=cuda and framework=torch")
    graphs = can_capture and config.device.cuda_graphs is not False
    return Placement(device, framework, dtype, graphs, reason)


def model_dtype(config: Config, kind: str) -> str:
    if config.model.dtype != "auto":
        return config.model.dtype
    supported = devices.capabilities(kind).model_dtypes
    if config.task.real_model and "float32" in supported:
        return "float32"
    return config.cache.dtype if config.cache.dtype in supported else supported[0]


def _candidates(config: Config) -> tuple[str, ...]:
    installed = frameworks.installed()
    if config.framework == "auto":
        return installed
    if config.framework not in installed:
        raise RunnerError(
            f"framework={config.framework}: not installed, only {', '.join(installed)}"
        )
    return (config.framework,)


def _auto(config: Config) -> tuple[str, str]:
    """The kind of device, and the reason for it."""

    def objection(kind: str) -> str | None:
        if any(frameworks.get(name).supports(kind) for name in _candidates(config)):
            return None
        able = " or ".join(devices.capabilities(kind).frameworks)
        return f"framework={config.framework} cannot use it: that takes a {kind} build of {able}"

    chosen = choice.choose(objection)
    for problem in chosen.passed_over:
        warn(f"device=auto chose {chosen.kind}. NOT USED: {problem}")
    return chosen.kind, chosen.reason


def _device(config: Config, kind: str) -> Device:
    if not devices.is_built(kind):
        raise RunnerError(f"device={kind}: {choice.missing_library(kind)}")
    with blaming(f"device={kind}", RuntimeError):
        count = devices.device_count(kind)
    if not count:
        raise RunnerError(f"device={kind}: no such card, or no driver, was found")
    if config.device.index >= count:
        raise RunnerError(f"device.index={config.device.index}: must be below {count} on {kind}")
    return Device(kind, config.device.index)


def _framework(config: Config, device: Device) -> Framework:
    names = _candidates(config)
    for framework in map(frameworks.get, names):
        if framework.supports(device):
            return framework
    raise RunnerError(
        f"framework={config.framework}: no installed build of {' or '.join(names)} can use {device}"
    )
