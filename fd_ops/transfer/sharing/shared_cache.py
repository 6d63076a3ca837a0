"""A rank's whole cache, shared between processes under FastDeploy's names."""

from collections.abc import Callable
from contextlib import ExitStack

from fd_ops.cache.layout import CacheLayout, TensorSpec
from fd_ops.cache.layout.group import ARENA, ATTENTION_KINDS
from fd_ops.cache.layout.tensors import KVCache
from fd_ops.runtime import frameworks
from fd_ops.runtime.devices import Device
from fd_ops.runtime.formats import CacheFormat
from fd_ops.runtime.frameworks import Tensor
from fd_ops.transfer.sharing import names
from fd_ops.transfer.sharing import tensors as sharing

_ARENA = TensorSpec(ARENA, 0, (), "uint8")


class SharedCache(KVCache):
    """A `KVCache` that other processes can map, with `AttachedCache` or through a link.

    The arguments are `KVCache`'s. On the CPU the tensors are in shared memory, so an `allocator`
    must give views of `shared_zeros`. Views keep their strides in the other processes.
    """

    def __init__(
        self,
        layout: CacheLayout,
        *,
        framework: str = "auto",
        device: Device | str | None = None,
        allocator: Callable[[TensorSpec], Tensor] | None = None,
    ) -> None:
        def in_shared_memory(spec: TensorSpec) -> Tensor:
            return sharing.shared_zeros(spec.shape, spec.dtype, framework)

        self._published = ExitStack()
        if allocator is None and Device.parse(device or "cpu").kind == "cpu":
            allocator = in_shared_memory
        super().__init__(layout, framework=framework, device=device, allocator=allocator)

    def publish(self, rank: int = 0) -> list[str]:
        """Shares every tensor, or none, until `clear`. Returns their names."""
        named, formats = {}, {}
        for spec, tensor in self.tensors():
            name = spec.shared_name(rank, self.device.index)
            named[name], formats[name] = tensor, _integer_format(self.layout, spec)
        if self.layout.shared:
            named[_ARENA.shared_name(rank, self.device.index)] = self._arena
        self._published.enter_context(sharing.publish_all(named, formats=formats))
        return list(named)

    def clear(self) -> None:
        """Withdraws the names and drops the tensors. Those who are attached keep theirs."""
        self._published.close()
        super().clear()


class AttachedCache(KVCache):
    """A `KVCache` over the tensors that another process has published for `rank`.

    If that process dies, `check` raises. The memory stays valid until `clear`, which unmaps it.
    An engine that allocates blocks should be `exclusive`: a second such engine is then refused.
    Raises `FileNotFoundError` if a tensor is not published, and `ValueError` if its shape, dtype
    or format is not the layout's.
    """

    def __init__(
        self,
        layout: CacheLayout,
        rank: int = 0,
        *,
        framework: str = "auto",
        device: Device | str | None = None,
        exclusive: bool = False,
    ) -> None:
        place = Device.parse(device or "cpu")
        self._claim_name = f"engine_rank{rank}.device{place.index}" if exclusive else None
        self._claim: names.Claim | None = None
        owners: dict[str, sharing.Attachment] = {}  # one attachment of each

        def attach(spec: TensorSpec) -> Tensor:
            name, stored = spec.shared_name(rank, place.index), _integer_format(layout, spec)
            attachment = sharing.attach(name, (place,), cache_format=stored)
            if attachment.tensor.device.kind != place.kind:
                raise ValueError(
                    f"{attachment.name!r} is on {attachment.tensor.device}, not on {place}"
                )
            owners[attachment.record["owner"]] = attachment
            return attachment.view(frameworks.get(framework), spec.shape, spec.dtype)

        self._owners, self._attach = owners, attach
        super().__init__(layout, framework=framework, device=place, allocator=attach)

    @staticmethod
    def published_blocks(
        rank: int = 0, device: Device | str | None = None, *, layer: int = 0
    ) -> int:
        """The `num_blocks` of the group of `layer`, in the cache that is published for `rank`."""
        keys = TensorSpec("key_caches", layer, (), "uint8")
        name = keys.shared_name(rank, Device.parse(device or "cpu").index)
        return sharing.published_shape(name)[0]

    @staticmethod
    def published_bytes(rank: int = 0, device: Device | str | None = None) -> int:
        """The shared budget of the cache that is published for `rank`, to `fit` a layout to."""
        name = _ARENA.shared_name(rank, Device.parse(device or "cpu").index)
        return sharing.published_shape(name)[0]

    def check(self) -> None:
        """Raises `OwnerGoneError` if the cache's owner has ended."""
        for attachment in self._owners.values():
            attachment.check()

    def allocate(self) -> None:
        """Attaches again after `clear`."""
        if self._claim_name is not None and self._claim is None:
            self._claim = names.Claim(self._claim_name, {})
        super().allocate()

    def _view(self, spec: TensorSpec, offset: int, block_stride: int) -> Tensor:
        return self._attach(spec)  # which checks that the owner divides its arena as we would

    def clear(self) -> None:
        """Drops the tensors, which unmaps them, and lets another exclusive engine attach."""
        if self._claim is not None:
            self._claim.release()
        self._claim = None
        self._owners.clear()
        super().clear()


def _integer_format(layout: CacheLayout, spec: TensorSpec) -> str | None:
    """Its tensors may have the very shapes and dtypes of another integer format's."""
    if spec.kind not in ATTENTION_KINDS:
        return None
    stored = CacheFormat.named(layout.group_of(spec.layer).cache_format)
    return stored.name if stored.rotated else None
