"""How large the cache is, and whether it fits."""

import math
from dataclasses import replace

from fd_ops.cache import CacheLayout
from fd_ops.cache.display import format_bytes
from runner.config.schema import Config, ModelShape
from runner.errors import RunnerError
from runner.models.model import Model
from runner.models.weights import weight_shapes
from runner.workload.survey import Survey

_DEFAULT_FRACTION = 0.5
_LIVE_COPIES = 4  # of a layer's widest activations: inputs, outputs and temporaries


def cache_layout(config: Config, shape: ModelShape, dtype: str, num_blocks: int) -> CacheLayout:
    """`shape` has this rank's heads, and `dtype` is the model's."""
    return CacheLayout(
        num_layers=shape.num_layers,
        num_blocks=num_blocks,
        num_kv_heads=shape.num_kv_heads,
        head_dim=shape.head_dim,
        block_size=config.cache.block_size,
        dtype=config.cache.cache_format.dtype,
        scale_dtype=dtype if config.cache.cache_format.scaled else None,
        mla=shape.mla,
        num_draft_layers=config.speculative.num_extra_cache_layer,
        draft_block_ratio=config.speculative.num_gpu_block_expand_ratio,
    )


def room_for_cache(config: Config, model: Model, dtype: str, survey: Survey, free: int) -> int:
    """`free` bytes, less the weights and an estimate of a step's activations."""
    shape, decoder, size = model.shape, model.decoder, 4 if dtype == "float32" else 2
    tokens = min(config.scheduler.max_num_batched_tokens, survey.total_tokens)
    seqs = min(config.scheduler.max_num_seqs, survey.num_requests)
    outputs = min(seqs * (1 + config.speculative.num_speculative_tokens), max(seqs, tokens))
    width = (shape.num_heads + 2 * shape.num_kv_heads) * shape.head_dim
    if decoder is None:
        weights, kept = 0, shape.num_layers * shape.num_heads * shape.head_dim
    else:
        weights = size * sum(map(math.prod, weight_shapes(shape, decoder).values()))
        width, kept = max(width, decoder.intermediate_size), _LIVE_COPIES * decoder.vocab_size
    if weights > free:
        raise RunnerError(
            f"model.path={model.name}: the weights take {format_bytes(weights)} as {dtype}, "
            f"but {format_bytes(free)} is free"
        )
    step = (
        size * (_LIVE_COPIES * tokens * width + outputs * kept)
        + 4 * survey.longest * shape.head_dim
    )
    if weights + step > free:
        raise RunnerError(
            f"scheduler.max_num_batched_tokens={config.scheduler.max_num_batched_tokens}: a step "
            f"takes about {format_bytes(step)}, but {format_bytes(free - weights)} is free"
        )
    return free - weights - step


def size_cache(config: Config, layout: CacheLayout, survey: Survey, room: int) -> CacheLayout:
    """`layout` with the configured number of blocks, which must hold the longest request."""
    cache = config.cache
    needed = -(-survey.longest // cache.block_size)
    if cache.num_blocks is not None and cache.memory_fraction is not None:
        raise RunnerError("cache.num_blocks and cache.memory_fraction exclude each other; set one")
    if cache.num_blocks is not None:
        setting, blocks = f"cache.num_blocks={cache.num_blocks}", cache.num_blocks
    elif cache.memory_fraction is not None:
        setting = f"cache.memory_fraction={cache.memory_fraction}"
        blocks = _blocks_within(layout, int(room * cache.memory_fraction))
    else:
        setting = f"{survey.longest_where} needs cache.num_blocks={needed}"
        blocks = _blocks_within(layout, int(room * _DEFAULT_FRACTION))
        blocks = max(needed, min(blocks, survey.total_blocks))
    if blocks < needed:
        raise RunnerError(
            f"{setting}: gives {blocks:,} blocks, but {survey.longest_where} needs {needed:,} "
            f"for its {survey.longest:,} tokens"
        )
    layout = replace(layout, num_blocks=blocks)
    if layout.nbytes > room:
        raise RunnerError(
            f"{setting}: the cache takes {format_bytes(layout.nbytes)}, but there is memory for "
            f"{format_bytes(room)}, or {_blocks_within(layout, room):,} blocks"
        )
    if layout.num_draft_layers and not layout.num_draft_blocks:
        raise RunnerError(
            f"speculative.num_gpu_block_expand_ratio={layout.draft_block_ratio}: "
            f"leaves the draft layers of a cache of {blocks} blocks with none"
        )
    return layout


def _blocks_within(layout: CacheLayout, nbytes: int) -> int:
    return layout.fit(nbytes).num_blocks if replace(layout, num_blocks=1).nbytes <= nbytes else 0
