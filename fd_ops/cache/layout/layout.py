"""The shapes and sizes of one rank's paged caches. Nothing here allocates."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from fd_ops.runtime.frameworks.dtypes import ITEM_SIZES
from fd_ops.runtime.scalars import check_integer

__all__ = ["CacheLayout", "TensorSpec", "heads_per_rank"]

_FP8_STORAGE = "uint8"
_DTYPES = ("float32", "bfloat16", "float16", _FP8_STORAGE)


def heads_per_rank(num_heads: int, num_kv_heads: int, tensor_parallel_size: int) -> tuple[int, int]:
    """One rank's query heads and KV heads. With more ranks than KV heads, ranks share a KV head."""
    check_integer(num_heads, "num_heads", 1)
    check_integer(num_kv_heads, "num_kv_heads", 1)
    size = check_integer(tensor_parallel_size, "tensor_parallel_size", 1)
    if num_heads % size or (num_kv_heads % size and size % num_kv_heads):
        raise ValueError(
            f"{num_heads} query heads and {num_kv_heads} KV heads do not divide among {size} ranks"
        )
    return num_heads // size, max(1, num_kv_heads // size)


@dataclass(frozen=True)
class TensorSpec:
    """One tensor of one layer. Its first axis is the block id."""

    kind: str  # key_caches, value_caches, key_cache_scales or value_cache_scales
    layer: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def block_bytes(self) -> int:
        return math.prod(self.shape[1:]) * ITEM_SIZES[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.block_bytes

    def shared_name(self, rank: int, device_id: int) -> str:
        """The name under which FastDeploy shares this tensor between processes."""
        return f"{self.kind}_{self.layer}_rank{rank}.device{device_id}"


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    """`num_layers` layers of `num_blocks` blocks, then draft layers with a pool of their own."""

    num_layers: int
    num_blocks: int
    num_kv_heads: int  # of this rank
    head_dim: int  # for MLA, the latent and its rotary columns together
    block_size: int = 64
    dtype: str = "bfloat16"  # as stored; uint8 holds block-wise FP8
    scale_dtype: str | None = None  # set for FP8, and only then
    mla: bool = False  # V is part of K, so there is no value cache
    num_draft_layers: int = 0
    draft_block_ratio: float = 1.0  # blocks of a draft layer for each block of a model layer

    def __post_init__(self) -> None:
        for name in ("num_layers", "num_blocks", "num_kv_heads", "head_dim", "block_size"):
            check_integer(getattr(self, name), name, 1)
        check_integer(self.num_draft_layers, "num_draft_layers")
        if not 0 < self.draft_block_ratio < math.inf:
            raise ValueError(f"draft_block_ratio must be positive, got {self.draft_block_ratio}")
        if self.dtype not in _DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}, got {self.dtype!r}")
        allowed = ("bfloat16", "float16", "float32") if self.quantized else (None,)
        if self.scale_dtype not in allowed:
            raise ValueError(
                f"scale_dtype of a {self.dtype} cache must be "
                f"{' or '.join(map(str, allowed))}, got {self.scale_dtype!r}"
            )

    @property
    def quantized(self) -> bool:
        return self.dtype == _FP8_STORAGE

    @property
    def total_layers(self) -> int:
        return self.num_layers + self.num_draft_layers

    @property
    def num_draft_blocks(self) -> int:
        return int(self.num_blocks * self.draft_block_ratio) if self.num_draft_layers else 0

    @property
    def block_bytes(self) -> int:
        """One block in every model layer, scales included."""
        return self.num_layers * self._layer_block_bytes

    @property
    def draft_block_bytes(self) -> int:
        """One block in every draft layer, scales included."""
        return self.num_draft_layers * self._layer_block_bytes

    @property
    def nbytes(self) -> int:
        return self.num_blocks * self.block_bytes + self.num_draft_blocks * self.draft_block_bytes

    @property
    def _layer_block_bytes(self) -> int:
        return sum(spec.block_bytes for spec in self.layer_specs(0))

    def layer_specs(self, layer: int) -> tuple[TensorSpec, ...]:
        """The tensors that a layer has, in the order K, V, K's scales, V's scales."""
        if not 0 <= layer < self.total_layers:
            raise ValueError(f"layer must be from 0 to {self.total_layers - 1}, got {layer}")
        blocks = self.num_blocks if layer < self.num_layers else self.num_draft_blocks
        tokens = (blocks, self.num_kv_heads, self.block_size)
        sides = ("key",) if self.mla else ("key", "value")
        specs = [
            TensorSpec(f"{s}_caches", layer, (*tokens, self.head_dim), self.dtype) for s in sides
        ]
        if self.scale_dtype is not None:
            specs += [
                TensorSpec(f"{s}_cache_scales", layer, tokens, self.scale_dtype) for s in sides
            ]
        return tuple(specs)

    def specs(self) -> tuple[TensorSpec, ...]:
        """Every tensor, layer by layer, with the draft layers last."""
        return tuple(spec for layer in range(self.total_layers) for spec in self.layer_specs(layer))

    def fit(self, nbytes: int) -> CacheLayout:
        """This layout with as many blocks as fit in `nbytes`, scales and draft layers included."""
        blocks = int(nbytes // (self.block_bytes + self.draft_block_ratio * self.draft_block_bytes))
        # The draft pool's size is rounded down, which can leave room for a little more.
        while replace(self, num_blocks=max(blocks, 0) + 1).nbytes <= nbytes:
            blocks += 1
        if blocks < 1:
            smallest = replace(self, num_blocks=1).nbytes
            raise ValueError(f"one block takes {smallest} bytes, but only {nbytes} were given")
        return replace(self, num_blocks=blocks)
