"""The shapes and sizes of one rank's paged caches. Nothing here allocates."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fd_ops.cache.layout.group import LayerGroup, TensorSpec
from fd_ops.cache.layout.rules import DraftRule
from fd_ops.runtime.formats import CacheFormat
from fd_ops.runtime.scalars import check_integer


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


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    """What a cache consists of: a list of `LayerGroup`s, in `groups`.

    The constructor describes a model whose layers are all alike. They become the group "model",
    and any draft layers follow them as the group "draft". Use `from_groups` for other models.

    Attributes:
        num_layers: the model's layers, without draft layers.
        num_blocks: blocks in each of them.
        num_kv_heads: the KV heads of this rank.
        head_dim: the size of a head; for MLA, the latent and its rotary columns together.
        block_size: tokens in a block.
        dtype: the dtype of keys and values as stored. "uint8" holds block-wise FP8.
        scale_dtype: the dtype of the scales for FP8, and otherwise None.
        mla: V is a part of K, so there is no value cache.
        num_draft_layers: the layers that propose tokens in speculative decoding.
        draft_block_ratio: blocks of a draft layer for each block of a model layer.
    """

    num_layers: int
    num_blocks: int
    num_kv_heads: int
    head_dim: int
    block_size: int = 64
    dtype: str = "bfloat16"
    scale_dtype: str | None = None
    mla: bool = False
    num_draft_layers: int = 0
    draft_block_ratio: float = 1.0

    def __post_init__(self) -> None:
        check_integer(self.num_layers, "num_layers", 1)
        check_integer(self.num_draft_layers, "num_draft_layers")
        if not 0 < self.draft_block_ratio < math.inf:
            raise ValueError(f"draft_block_ratio must be positive, got {self.draft_block_ratio}")
        _check_groups(self.groups)

    @staticmethod
    def from_groups(groups: Iterable[LayerGroup]) -> CacheLayout:
        """The layout of a model whose layers differ.

        Layers are numbered from 0 without gaps, and each is in one group. An attribute such as
        `head_dim` raises `ValueError` if the groups have no single answer; ask a group instead.
        To `dataclasses.replace` and `asdict`, such a layout has the one field `groups`.
        """
        return _GroupedLayout(tuple(groups))

    @cached_property
    def groups(self) -> tuple[LayerGroup, ...]:
        """The groups of layers. Each has block ids of its own."""
        model = LayerGroup(
            name="model",
            layers=range(self.num_layers),
            num_blocks=self.num_blocks,
            num_kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            block_size=self.block_size,
            cache_format=CacheFormat.of_dtype(self.dtype),
            scale_dtype=self.scale_dtype,
            mla=self.mla,
        )
        if not self.num_draft_layers:
            return (model,)
        layers = range(self.num_layers, self.num_layers + self.num_draft_layers)
        blocks = int(self.num_blocks * self.draft_block_ratio)
        return model, replace(
            model, name="draft", layers=layers, num_blocks=blocks, rule=DraftRule()
        )

    def group(self, name: str) -> LayerGroup:
        """The group with this name."""
        for group in self.groups:
            if group.name == name:
                return group
        raise ValueError(f"group must be one of {_names(self.groups)}, got {name!r}")

    def group_of(self, layer: int) -> LayerGroup:
        """The group that a layer belongs to, and whose block table it uses."""
        for group in self.groups:
            if layer in group.layers:
                return group
        raise ValueError(f"layer must be from 0 to {self.total_layers - 1}, got {layer}")

    @property
    def total_layers(self) -> int:
        """The layers of all groups, draft layers included."""
        return sum(len(group.layers) for group in self.groups)

    @property
    def nbytes(self) -> int:
        """The bytes of all the tensors."""
        return sum(group.nbytes for group in self.groups)

    @property
    def quantized(self) -> bool:
        """Whether the format has scales."""
        return bool(_agreed(self.groups, "quantized"))

    @property
    def block_bytes(self) -> int:
        """The bytes of one block in every model layer, scales included."""
        return sum(group.block_bytes for group in self._select(optional=False))

    @property
    def draft_block_bytes(self) -> int:
        """The bytes of one block in every draft layer, scales included."""
        return sum(group.block_bytes for group in self._select(optional=True))

    @property
    def num_draft_blocks(self) -> int:
        """Blocks in each draft layer, or 0 without any."""
        groups = self._select(optional=True)
        return int(_agreed(groups, "num_blocks")) if groups else 0

    def layer_specs(self, layer: int) -> tuple[TensorSpec, ...]:
        """The tensors that a layer has, in the order K, V, K's scales, V's scales."""
        return self.group_of(layer)._specs_of(layer)

    def specs(self) -> tuple[TensorSpec, ...]:
        """Every tensor, layer by layer."""
        return tuple(spec for layer in range(self.total_layers) for spec in self.layer_specs(layer))

    def fit(self, nbytes: int) -> CacheLayout:
        """This layout with as many blocks as fit in `nbytes`. The groups keep their proportions."""
        smallest = self._resized(1).nbytes
        if nbytes < smallest:
            raise ValueError(f"one block takes {smallest} bytes, but only {nbytes} were given")
        counts = range(1, int(nbytes) + 1)
        return self._resized(bisect_right(counts, nbytes, key=lambda n: self._resized(n).nbytes))

    def _resized(self, num_blocks: int) -> CacheLayout:
        return replace(self, num_blocks=num_blocks)

    def _select(self, *, optional: bool) -> list[LayerGroup]:
        return [group for group in self.groups if group.rule.optional == optional]

    def __hash__(self) -> int:
        return hash(self.groups)


def _names(groups: Iterable[LayerGroup]) -> str:
    return ", ".join(group.name for group in groups)


def _agreed(groups: Iterable[LayerGroup], attribute: str) -> Any:
    values = {group.name: getattr(group, attribute) for group in groups}
    if len(set(values.values())) > 1:
        listed = ", ".join(f"{name} has {value}" for name, value in values.items())
        raise ValueError(f"the groups have no single {attribute}: {listed}")
    return next(iter(values.values()))


def _check_groups(groups: tuple[LayerGroup, ...]) -> None:
    for group in groups:
        if not isinstance(group, LayerGroup):
            raise TypeError(f"groups must hold LayerGroup objects, got {group!r}")
    if all(group.rule.optional for group in groups):
        raise ValueError("a layout must have at least one group whose rule is not optional")
    if len({group.name for group in groups}) < len(groups):
        raise ValueError(f"the groups must have different names, got {_names(groups)}")
    _agreed(groups, "block_size")
    for expected, layer in enumerate(sorted(n for group in groups for n in group.layers)):
        if layer != expected:
            fault = f"{layer} is listed twice" if layer < expected else f"{expected} is in none"
            raise ValueError(f"each layer must be in one group, but layer {fault}")


@dataclass(frozen=True, eq=False)
class _Groups:
    """As the first base of a layout, it makes `groups` the layout's only dataclass field."""

    groups: tuple[LayerGroup, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", tuple(self.groups))
        _check_groups(self.groups)


_derived: Any = property  # a type checker would not let a property replace a field


def _shared(attribute: str) -> Any:
    return property(lambda layout: _agreed(layout.groups, attribute))


class _GroupedLayout(_Groups, CacheLayout):
    """Its attributes follow from its groups, where the constructor has it the other way round."""

    num_kv_heads = _shared("num_kv_heads")
    head_dim = _shared("head_dim")
    block_size = _shared("block_size")
    dtype = _shared("dtype")
    scale_dtype = _shared("scale_dtype")
    mla = _shared("mla")
    num_blocks = _derived(lambda self: _agreed(self._select(optional=False), "num_blocks"))
    num_layers = _derived(lambda self: sum(len(g.layers) for g in self._select(optional=False)))
    num_draft_layers = _derived(lambda self: self.total_layers - self.num_layers)
    draft_block_ratio = _derived(
        lambda self: self.num_draft_blocks / self.num_blocks if self.num_draft_layers else 1.0
    )

    def _resized(self, num_blocks: int) -> CacheLayout:
        """The largest group gets `num_blocks`. None that is needed falls below one block."""
        largest = max(group.num_blocks for group in self.groups)
        return self.from_groups(
            replace(g, num_blocks=max(g.num_blocks * num_blocks // largest, 1 - g.rule.optional))
            for g in self.groups
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CacheLayout) and self.groups == other.groups

    __hash__ = CacheLayout.__hash__

    def __repr__(self) -> str:
        return f"CacheLayout.from_groups({list(self.groups)})"
