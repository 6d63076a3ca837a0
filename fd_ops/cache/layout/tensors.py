"""The tensors of one rank's paged caches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fd_ops.cache import display
from fd_ops.cache.layout.layout import CacheLayout, TensorSpec
from fd_ops.ops.move import move_tokens
from fd_ops.runtime import frameworks
from fd_ops.runtime.devices import Device

__all__ = ["KVCache", "LayerCache"]

_FIELDS = {
    "key_caches": "k_cache",
    "value_caches": "v_cache",
    "key_cache_scales": "k_scale",
    "value_cache_scales": "v_scale",
}


@dataclass(frozen=True, eq=False)
class LayerCache:
    """One layer's tensors, named as the ops name their arguments."""

    k_cache: Any
    v_cache: Any = None  # None for MLA
    k_scale: Any = None  # None unless FP8
    v_scale: Any = None


class KVCache:
    """The caches of every layer: `cache[layer]` is a `LayerCache`, and draft layers come last.

    It is built zeroed. `allocator`, if given, supplies each tensor instead of the framework, for
    instance from shared memory; its contents are left as they are.
    """

    def __init__(
        self,
        layout: CacheLayout,
        *,
        framework: str = "auto",
        device: Device | None = None,
        allocator: Callable[[TensorSpec], Any] | None = None,
    ) -> None:
        self.layout = layout
        self.framework = frameworks.get(framework)
        self.device = device or Device("cpu", 0)
        self._allocator = allocator
        self._layers: list[LayerCache] = []
        self.allocate()

    @property
    def allocated(self) -> bool:
        return bool(self._layers)

    def allocate(self) -> None:
        """Build the tensors again after `clear`. If that fails, nothing stays allocated."""
        if self.allocated:
            raise RuntimeError("the cache is already allocated; call clear() first")
        try:
            for layer in range(self.layout.total_layers):
                specs = self.layout.layer_specs(layer)
                self._layers.append(LayerCache(**{_FIELDS[s.kind]: self._new(s) for s in specs}))
        except BaseException:
            self.clear()
            raise
        self.framework.empty_cache(self.device)

    def clear(self) -> None:
        """Drop the tensors and give back the memory of all that nobody else still holds."""
        self.framework.synchronize(self.device)
        self._layers = []
        self.framework.empty_cache(self.device)

    def __repr__(self) -> str:
        return display.as_text(self._title(), display.layout_rows(self.layout))

    def _repr_html_(self) -> str:
        return display.as_html(self._title(), display.layout_rows(self.layout), {})

    def _title(self) -> str:
        state = "" if self.allocated else ", cleared"
        return f"{type(self).__name__} of {self.framework.name} tensors on {self.device}{state}"

    def __len__(self) -> int:
        return self.layout.total_layers

    def __getitem__(self, layer: int) -> LayerCache:
        if not self.allocated:
            raise RuntimeError("the cache was cleared; call allocate() first")
        return self._layers[layer]

    def __iter__(self) -> Iterator[LayerCache]:
        return (self[layer] for layer in range(len(self)))

    def tensors(self) -> list[tuple[TensorSpec, Any]]:
        """Every tensor with its description, in the order of `layout.specs()`."""
        return [(s, getattr(self[s.layer], _FIELDS[s.kind])) for s in self.layout.specs()]

    def copy_block(self, source: int, target: int, *, draft: bool = False) -> None:
        """Copy a block in all model layers, or all draft layers, on the current stream."""
        count = self.layout.num_draft_blocks if draft else self.layout.num_blocks
        for block in (source, target):
            if not 0 <= block < count:
                raise ValueError(f"block ids must be from 0 to {count - 1}, got {block}")
        for spec, tensor in self.tensors():
            if (spec.layer >= self.layout.num_layers) == draft:
                tensor[target] = tensor[source]

    def move_tokens(self, source_slots: Any, target_slots: Any, *, draft: bool = False) -> None:
        """`fd_ops.move_tokens` in all model layers, or all draft layers."""
        split = self.layout.num_layers
        layers = list(self)[split:] if draft else list(self)[:split]
        k, v, k_scales, v_scales = ([getattr(c, name) for c in layers] for name in _FIELDS.values())
        move_tokens(k, v, source_slots, target_slots, k_scales=k_scales, v_scales=v_scales)

    def _new(self, spec: TensorSpec) -> Any:
        if self._allocator is None:
            return self.framework.zeros(spec.shape, spec.dtype, self.device)
        tensor = self._allocator(spec)
        found = self.framework.describe(tensor)
        if (tuple(found.shape), found.dtype) != (spec.shape, spec.dtype):
            raise ValueError(
                f"{spec.kind} of layer {spec.layer} must be {spec.dtype} {list(spec.shape)}, "
                f"but the allocator gave {found.dtype} {list(found.shape)}"
            )
        return tensor
