"""The tensors of one rank's paged caches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import index
from typing import Any

from fd_ops.cache import display
from fd_ops.cache.layout.group import LayerGroup, TensorSpec
from fd_ops.cache.layout.layout import CacheLayout
from fd_ops.cache.layout.rules import choose_group
from fd_ops.ops.move import move_tokens
from fd_ops.runtime import blocks, frameworks
from fd_ops.runtime.devices import Device
from fd_ops.runtime.formats import CacheFormat
from fd_ops.runtime.memory import Route
from fd_ops.runtime.scalars import check_integer
from fd_ops.runtime.streams import Stream

_FIELDS = {
    "key_caches": "k_cache",
    "value_caches": "v_cache",
    "key_cache_scales": "k_scale",
    "value_cache_scales": "v_scale",
}
_SHOWN_AS = {"block_wise_fp8": "block-wise FP8"}


@dataclass(frozen=True, eq=False)
class LayerCache:
    """One layer's tensors, named as the ops name their arguments.

    Attributes:
        k_cache: the keys, `[num_blocks, num_kv_heads, block_size, head_dim]`.
        v_cache: the values, of the same shape; None for MLA.
        k_scale: `[num_blocks, num_kv_heads, block_size]` if the format has scales, or else None.
        v_scale: the same for the values.
    """

    k_cache: Any
    v_cache: Any = None
    k_scale: Any = None
    v_scale: Any = None


class KVCache:
    """The caches of every layer: `cache[layer]` is a `LayerCache`.

    Args:
        layout: the groups of layers, with their shapes and formats.
        framework: "paddle", "torch" or "numpy"; "auto" is the first of them that is installed.
        device: a `Device` or its text, such as "cuda:1"; by default the CPU. With an allocator,
            the cache is wherever its tensors are.
        allocator: lends memory that exists already, such as an engine's. It is called with each
            `TensorSpec`, and returns a tensor of that shape and dtype, whose contents are left as
            they are. That may be a strided view, and FP8 may be `float8_e4m3fn`. Without an
            allocator the tensors are new, contiguous and zeroed.
    """

    def __init__(
        self,
        layout: CacheLayout,
        *,
        framework: str = "auto",
        device: Device | str | None = None,
        allocator: Callable[[TensorSpec], Any] | None = None,
    ) -> None:
        self.layout = layout
        self.framework = frameworks.get(framework)
        self.device = Device.parse(device or "cpu")
        self._allocator = allocator
        self._layers: list[LayerCache] = []
        self.allocate()

    @property
    def allocated(self) -> bool:
        """Whether it has its tensors, which is always but between `clear` and `allocate`."""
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
        return display.as_text(self._title(), _rows(self.layout))

    def _repr_html_(self) -> str:
        return display.as_html(self._title(), _rows(self.layout), {})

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

    def tensors(self, group: str | None = None) -> list[tuple[TensorSpec, Any]]:
        """Every tensor, or those of the group with this name, layer by layer with their specs."""
        specs = self.layout.specs() if group is None else self.layout.group(group).specs()
        return [(spec, getattr(self[spec.layer], _FIELDS[spec.kind])) for spec in specs]

    def copy_block(
        self, source: int, target: int, *, group: str | None = None, draft: bool = False
    ) -> None:
        """Copy a block in all the layers of one group, scales included, on the current stream.

        `group` is the group's name. It can be left out if the model's layers are one group, and
        `draft=True` then means the draft layers.
        """
        chosen = self._group(group, draft)
        source, target = (
            check_integer(index(block), "block ids", 0, chosen.num_blocks - 1)
            for block in (source, target)
        )
        arrays = [array for layer in chosen.layers for array in self._arrays(layer)]
        if source != target:
            stream = Stream.current(self.framework, blocks.common_device(arrays, "the cache"))
            ids = blocks.as_ids([source], "source"), blocks.as_ids([target], "target")
            copy = (blocks.copy_table(arrays, arrays), *ids)
            stream.copy(Route.DEVICE_TO_DEVICE, [copy], ("source", "target"))

    def move_tokens(
        self, source_slots: Any, target_slots: Any, *, group: str | None = None, draft: bool = False
    ) -> None:
        """`fd_ops.move_tokens` in all the layers of one group, chosen as in `copy_block`."""
        layers = [self[layer] for layer in self._group(group, draft).layers]
        k, v, k_scales, v_scales = ([getattr(c, name) for c in layers] for name in _FIELDS.values())
        move_tokens(k, v, source_slots, target_slots, k_scales=k_scales, v_scales=v_scales)

    def _arrays(self, layer: int) -> list[blocks.BlockArray]:
        """A layer's tensors for block copies. A view that cannot be served is refused by name."""
        specs = self.layout.layer_specs(layer)
        return [blocks.describe(getattr(self[layer], _FIELDS[s.kind]), _name(s)) for s in specs]

    def _group(self, name: str | None, optional: bool) -> LayerGroup:
        rules = {group.name: group.rule for group in self.layout.groups}
        return self.layout.group(choose_group(rules, name, bool(optional)))

    def _new(self, spec: TensorSpec) -> Any:
        if self._allocator is None:
            return self.framework.zeros(spec.shape, spec.dtype, self.device)
        tensor, name = self._allocator(spec), _name(spec)
        if not self.framework.owns(tensor):
            raise TypeError(
                f"{name} must be a {self.framework.name} tensor, but the allocator gave "
                f"{type(tensor).__name__}; name its framework with framework="
            )
        found = self.framework.describe(tensor)
        if (tuple(found.shape), blocks.stored_dtype(found.dtype)) != (spec.shape, spec.dtype):
            raise ValueError(
                f"{name} must be {spec.dtype} {list(spec.shape)}, "
                f"but the allocator gave {found.dtype} {list(found.shape)}"
            )
        self.device = found.device
        return tensor


def _name(spec: TensorSpec) -> str:
    return f"{spec.kind} of layer {spec.layer}"


def _rows(layout: CacheLayout) -> display.Rows:
    formats = (CacheFormat.named(group.cache_format).name for group in layout.groups)
    stored = " and ".join(_SHOWN_AS.get(name, name) for name in dict.fromkeys(formats))
    rows = [("memory", f"{display.format_bytes(layout.nbytes)} of {stored}")]
    for group in layout.groups:
        size = f"{group.num_blocks:,} blocks of {group.block_size} tokens"
        rows.append((f"{group.name} layers", f"{len(group.layers)}, each with {size}"))
        specs = layout.layer_specs(group.layers[0])
        rows += [(f"  {spec.kind}", f"{list(spec.shape)} {spec.dtype}") for spec in specs]
    return rows
