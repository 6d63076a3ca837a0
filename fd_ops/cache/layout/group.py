"""Layers whose caches are alike, and the tensors that each of them has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from fd_ops.cache.layout.rules import FullRule, KeepRule
from fd_ops.runtime.formats import CacheFormat
from fd_ops.runtime.frameworks.dtypes import ITEM_SIZES
from fd_ops.runtime.scalars import check_integer

_SCALE_DTYPES = ("bfloat16", "float16", "float32")


@dataclass(frozen=True)
class TensorSpec:
    """One tensor of one layer.

    Attributes:
        kind: "key_caches", "value_caches", "key_cache_scales" or "value_cache_scales".
        layer: the layer's number.
        shape: its first axis is the block id.
        dtype: the name of its dtype, such as "bfloat16".
    """

    kind: str
    layer: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def block_bytes(self) -> int:
        """The bytes of one block of this tensor."""
        return math.prod(self.shape[1:]) * ITEM_SIZES[self.dtype]

    @property
    def nbytes(self) -> int:
        """The bytes of the whole tensor."""
        return self.shape[0] * self.block_bytes

    def shared_name(self, rank: int, device_id: int) -> str:
        """The name under which FastDeploy shares this tensor between processes."""
        return f"{self.kind}_{self.layer}_rank{rank}.device{device_id}"


@dataclass(frozen=True, kw_only=True)
class LayerGroup:
    """Layers with one page shape, one format and one keep rule. They share a block table.

    Each group numbers its blocks from 0, and a block id means the same tokens in all its layers.

    Attributes:
        name: what block tables, `KVCache.copy_block` and errors call the group.
        layers: the numbers of its layers. They need not be adjacent, and are kept as a sorted
            tuple.
        num_blocks: blocks in each of its layers. Only a group with an optional rule may have none.
        num_kv_heads: the KV heads of this rank.
        head_dim: the size of a head; for MLA, the latent and its rotary columns together.
        block_size: tokens in a block. All the groups of a layout have the same.
        cache_format: how keys and values are stored. A name is turned into its `CacheFormat`.
        scale_dtype: the dtype of the scales, if the format has any, and otherwise None.
        mla: V is a part of K, so there is no value cache.
        rule: which of a sequence's blocks these layers need.
    """

    name: str
    layers: Sequence[int]
    num_blocks: int
    num_kv_heads: int
    head_dim: int
    block_size: int = 64
    cache_format: CacheFormat | str = "bf16"
    scale_dtype: str | None = None
    mla: bool = False
    rule: KeepRule = field(default_factory=FullRule)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"a group's name must be a non-empty string, got {self.name!r}")
        if not isinstance(self.rule, KeepRule):
            raise TypeError(f"rule must be a KeepRule, such as FullRule(), got {self.rule!r}")
        if isinstance(self.layers, int):
            raise TypeError(f"layers must list layer numbers, such as range({self.layers})")
        layers = sorted(check_integer(layer, "each of layers") for layer in self.layers)
        if not layers:
            raise ValueError(f"group {self.name!r} must have at least one layer")
        object.__setattr__(self, "layers", tuple(layers))
        object.__setattr__(self, "cache_format", CacheFormat.named(self.cache_format))
        check_integer(self.num_blocks, "num_blocks", 0 if self.rule.optional else 1)
        for name in ("num_kv_heads", "head_dim", "block_size"):
            check_integer(getattr(self, name), name, 1)
        allowed = _SCALE_DTYPES if self.quantized else (None,)
        if self.scale_dtype not in allowed:
            raise ValueError(
                f"scale_dtype of a {self.dtype} cache must be "
                f"{' or '.join(map(str, allowed))}, got {self.scale_dtype!r}"
            )

    @property
    def dtype(self) -> str:
        """The dtype of the key and value tensors."""
        return CacheFormat.named(self.cache_format).dtype

    @property
    def quantized(self) -> bool:
        """Whether the format has scales."""
        return CacheFormat.named(self.cache_format).scaled

    @property
    def block_bytes(self) -> int:
        """The bytes of one block in all the group's layers, scales included."""
        return len(self.layers) * sum(spec.block_bytes for spec in self._specs_of(self.layers[0]))

    @property
    def nbytes(self) -> int:
        """The bytes of all the group's tensors."""
        return self.num_blocks * self.block_bytes

    def specs(self) -> tuple[TensorSpec, ...]:
        """The group's tensors, layer by layer. A host or stored block has them in this order."""
        return tuple(spec for layer in self.layers for spec in self._specs_of(layer))

    def _specs_of(self, layer: int) -> tuple[TensorSpec, ...]:
        tokens = (self.num_blocks, self.num_kv_heads, self.block_size)
        sides = ("key",) if self.mla else ("key", "value")
        rows = (*tokens, self.head_dim)
        specs = [TensorSpec(f"{side}_caches", layer, rows, self.dtype) for side in sides]
        if self.scale_dtype is not None:
            specs += [
                TensorSpec(f"{side}_cache_scales", layer, tokens, self.scale_dtype)
                for side in sides
            ]
        return tuple(specs)
