"""Refusing what a kind of device cannot do. Each refusal names the override to change."""

from typing import NoReturn

from fd_ops import devices
from fd_ops.cache import AttentionSpec
from fd_ops.runtime.formats import MLA_HEAD_DIM, MLA_VALUE_DIM
from runner.config.schema import Config, DisaggregateTask
from runner.errors import RunnerError
from runner.models.model import ROTARY_STEP, Model, can_turn

_INDEX_DIM, _INDEX_HEADS = 128, 128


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
    if config.cache.cache_format.rotated and not limits.integer_formats:
        refuse("cache", config.cache.dtype, "integer formats", "bf16")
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
    stored = cache.cache_format
    if not stored.rotated and stored.dtype not in limits.cache_dtypes(dtype):
        raise RunnerError(
            f"cache.dtype={cache.dtype}: {kind} cannot use such a cache with model.dtype={dtype}; "
            "choose another cache="
        )


def _check_shape(config: Config, kind: str, model: Model) -> None:
    sizes = devices.capabilities(kind).block_sizes
    if config.cache.block_size not in sizes:
        raise RunnerError(
            f"cache.block_size={config.cache.block_size}: {kind} takes {_listed(sizes)}"
        )
    heads = model.spec.attentions
    if any(head.compress_ratio for head in heads):
        _refuse_layers(config, model, "compressed attention")
    for head in heads:
        if head.sparse:
            _check_sparse(config, kind, model, head)
        _check_head(kind, model, head)


def _refuse_layers(config: Config, model: Model, what: str) -> NoReturn:
    raise RunnerError(
        f"{model.setting}: has layers with {what}, which task={config.task.name} does not run; "
        "task=capacity sizes them"
    )


def _check_sparse(config: Config, kind: str, model: Model, head: AttentionSpec) -> None:
    layers = [layer for layer in model.spec.layers if layer.attention and layer.attention.sparse]
    borrows = any(layer.borrows is not None for layer in layers)
    if not head.mla or not head.index_top_k or head.sinks or borrows:
        _refuse_layers(config, model, "sparse attention of another kind than DeepSeek-V3.2's")
    if not devices.capabilities(kind).sparse:
        raise RunnerError(
            f"{model.setting}: {kind} has no select_tokens and sparse_attention; set device=cpu"
        )
    if head.index_head_dim:
        _check_indexer(model, head)
    elif head == layers[0].attention:
        raise RunnerError(f"{model.setting}: its first sparse layer has no selection to reuse")


def _check_indexer(model: Model, head: AttentionSpec) -> None:
    if head.index_head_dim != _INDEX_DIM or not 0 < (head.index_num_heads or 0) <= _INDEX_HEADS:
        raise RunnerError(
            f"{model.setting}: an indexer needs index_head_dim={_INDEX_DIM} and index_n_heads up "
            f"to {_INDEX_HEADS}, got {head.index_head_dim} and {head.index_num_heads}"
        )
    if (columns := model.rope.rotary_dim) > _INDEX_DIM:
        raise RunnerError(f"{model.blame('rotary_dim', columns)}: exceeds the indexer's keys")


def _check_head(kind: str, model: Model, head: AttentionSpec) -> None:
    limits, values = devices.capabilities(kind), model.blame("v_head_dim", head.v_head_dim)
    if head.mla and not limits.mla:
        raise RunnerError(f"{model.setting}: {kind} has no kernels for MLA")
    if head.mla and (head.head_dim, head.v_head_dim) != (MLA_HEAD_DIM, MLA_VALUE_DIM):
        raise RunnerError(f"{values}: MLA needs {MLA_VALUE_DIM} of a head_dim of {MLA_HEAD_DIM}")
    for key in () if head.mla else ("head_dim", "v_head_dim"):
        if (size := getattr(head, key)) not in limits.head_dims:
            raise RunnerError(f"{model.blame(key, size)}: {kind} takes {_listed(limits.head_dims)}")
    if head.v_head_dim > head.head_dim:
        raise RunnerError(f"{values}: must not exceed head_dim {head.head_dim}")
    if head.v_head_dim < head.head_dim and not (head.mla or limits.narrow_values):
        raise RunnerError(f"{values}: {kind} has no kernels for V narrower than K")
    if not can_turn(columns := model.rope.rotary_dim, head):
        raise RunnerError(
            f"{model.blame('rotary_dim', columns)}: must be a multiple of {ROTARY_STEP}, "
            f"and at most {head.head_dim}"
        )


def _listed(sizes: tuple[int, ...]) -> str:
    return ", ".join(map(str, sizes))
