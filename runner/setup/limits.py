"""Refusing what a kind of device cannot do. Each refusal names the override to change."""

from typing import NoReturn

from fd_ops import devices
from runner.config.schema import Config, DisaggregateTask
from runner.errors import RunnerError
from runner.models.model import Model

_MLA_DIMS = (576, 512)
_ROTARY_STEP = 16


def check_limits(config: Config, kind: str, dtype: str, model: Model) -> None:
    """Needs no card and no library. `dtype` is that of the activations."""
    check_features(config, kind)
    _check_dtypes(config, kind, dtype)
    _check_shape(config, kind, model)
    if config.framework not in ("auto", *devices.capabilities(kind).frameworks):
        name = config.framework
        raise RunnerError(f"framework={name}: {kind} has no {name} tensors; set framework=auto")


def check_features(config: Config, kind: str) -> None:
    limits, task, method = devices.capabilities(kind), config.task, config.speculative.method

    def refuse(key: str, value: str, lack: str, instead: str) -> NoReturn:
        raise RunnerError(f"{key}={value}: {kind} has no {lack}; set {key}={instead}")

    if method != "none" and not limits.speculative_decoding:
        refuse("speculative", method, "speculative decoding", "none")
    if config.cache.enable_prefix_caching and not limits.prefix_caching:
        refuse("cache.enable_prefix_caching", "true", "prefix caching", "false")
    if task.name == "capacity" and not limits.prefix_caching:
        raise RunnerError(f"task=capacity: {kind} has no prefix caching; set device=auto")
    chunks_images = config.model.enable_mm and config.scheduler.enable_chunked_prefill
    if chunks_images and not limits.chunked_prefill_with_images:
        lack = "chunked prefill with model.enable_mm=true"
        refuse("scheduler.enable_chunked_prefill", "true", lack, "false")
    if config.deterministic and not limits.deterministic:
        refuse("deterministic", "true", "deterministic attention", "false")
    if isinstance(task, DisaggregateTask) and task.transport == "ipc" and not limits.peer_writes:
        refuse("task.transport", "ipc", "writes into another process's cache", "mooncake")


def _check_dtypes(config: Config, kind: str, dtype: str) -> None:
    limits, cache = devices.capabilities(kind), config.cache
    if dtype not in limits.model_dtypes:
        raise RunnerError(f"model.dtype={dtype}: {kind} takes {' or '.join(limits.model_dtypes)}")
    if cache.cache_format.dtype not in limits.cache_dtypes(dtype):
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
