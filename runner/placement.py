"""Choosing the device, framework and dtype, and refusing what they cannot do together."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from fd_ops import devices, frameworks
from fd_ops.devices import Device
from fd_ops.frameworks import Framework
from runner.config.schema import Config
from runner.errors import RunnerError
from runner.models.model import Model

_log = logging.getLogger(__name__)
_MLA_DIMS = (576, 512)
_ROTARY_STEP = 16


@dataclass(frozen=True)
class Placement:
    device: Device
    framework: Framework
    dtype: str  # of the activations
    cuda_graphs: bool


def place(config: Config, model: Model) -> Placement:
    """What a named device cannot do is refused whether or not there is such a card."""
    kind = _auto_kind(config) if config.device.kind == "auto" else config.device.kind
    dtype = model_dtype(config, kind)
    _check_dtypes(config, kind, dtype)
    _check_shape(config, kind, model)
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
    return Placement(
        device, framework, dtype, can_capture and config.device.cuda_graphs is not False
    )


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


def _auto_kind(config: Config) -> str:
    if not devices.available("cuda"):
        return "cpu"
    if any(frameworks.get(name).supports("cuda") for name in _candidates(config)):
        return "cuda"
    _log.warning("device=auto chose the CPU: framework=%s cannot use the GPU", config.framework)
    return "cpu"


def _device(config: Config, kind: str) -> Device:
    if not devices.is_built(kind):
        fix = "; install again with FD_OPS_CUDA=ON" if kind == "cuda" else ""
        raise RunnerError(f"device={kind}: this installation has no library for it{fix}")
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


def _check_dtypes(config: Config, kind: str, dtype: str) -> None:
    limits, cache = devices.capabilities(kind), config.cache
    if dtype not in limits.model_dtypes:
        raise RunnerError(f"model.dtype={dtype}: {kind} takes {' or '.join(limits.model_dtypes)}")
    if cache.storage_dtype not in limits.cache_dtypes(dtype):
        raise RunnerError(
            f"cache.dtype={cache.dtype}: {kind} cannot use such a cache with model.dtype={dtype}; "
            "choose another cache="
        )


def _check_shape(config: Config, kind: str, model: Model) -> None:
    limits, shape = devices.capabilities(kind), model.shape
    if config.cache.block_size not in limits.block_sizes:
        sizes = _listed(limits.block_sizes)
        raise RunnerError(f"cache.block_size={config.cache.block_size}: {kind} takes {sizes}")
    if shape.mla and not limits.mla:
        raise RunnerError(f"model={model.name}: {kind} has no kernels for MLA")
    if shape.mla and (shape.head_dim, shape.v_head_dim) != _MLA_DIMS:
        raise RunnerError(f"{model.blame('v_head_dim')}: MLA needs 512 of a head_dim of 576")
    if not shape.mla and shape.head_dim not in limits.head_dims:
        raise RunnerError(f"{model.blame('head_dim')}: {kind} takes {_listed(limits.head_dims)}")
    if (shape.rotary_dim or 0) % _ROTARY_STEP:
        raise RunnerError(f"{model.blame('rotary_dim')}: must be a multiple of {_ROTARY_STEP}")


def _listed(sizes: tuple[int, ...]) -> str:
    return ", ".join(map(str, sizes))
