"""The tiers below the device: pinned host memory, then stores."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import suppress

from fd_ops.cache.layout.layout import CacheLayout
from fd_ops.cache.layout.tensors import KVCache
from fd_ops.cache.manager.mover import BlockMover
from fd_ops.cache.tiers.store import BlockStore
from fd_ops.cache.tiers.swap_movers import HostMover, StoreMover, staging_blocks
from fd_ops.ops.swap import BlockSwapper
from fd_ops.runtime.scalars import check_integer

# The movers that may still be reading each cache, even if their tiers were dropped unclosed.
_readers: weakref.WeakKeyDictionary[KVCache, weakref.WeakSet[HostMover]]
_readers = weakref.WeakKeyDictionary()


class CacheTiers:
    """Host memory and stores for the blocks of `cache`; give it to one `CacheManager`.

    The manager starts swaps, and the engine calls `wait(layer)` before it touches each layer.

    Args:
        num_host_blocks: the size of the host tier. Draft layers get as many blocks.
        host_bytes: the same as a budget for K, V, scales and draft layers together.
        stores: searched in order, and all written to. They are closed with this object.
        rank, tensor_parallel_size: which heads the cache holds, for stores that ranks share.
    """

    def __init__(
        self,
        cache: KVCache,
        *,
        num_host_blocks: int = 0,
        host_bytes: int | None = None,
        stores: Sequence[BlockStore] = (),
        rank: int = 0,
        tensor_parallel_size: int = 1,
    ) -> None:
        check_integer(rank, "rank")
        check_integer(tensor_parallel_size, "tensor_parallel_size", rank + 1)
        self._layout = layout = cache.layout
        self.num_host_blocks = _host_blocks(layout, num_host_blocks, host_bytes)
        self._stores = list(stores)
        for index, store in enumerate(self._stores):
            _check_store(store, f"stores[{index}]")
        self.persistent = bool(self._stores)
        self._attached = False
        self._cache, self._first_layer = cache, weakref.ref(cache[0])
        staging = staging_blocks(layout) if self._stores else 0
        # Saves have a swapper of their own, so that `wait` never waits for one.
        self._swappers = [_swapper(cache, self.num_host_blocks + staging)]
        if self._stores:
            self._swappers.append(_swapper(cache, staging))
        shape = _describe(layout, rank, tensor_parallel_size)
        self._movers = [
            StoreMover(self._swappers, self.num_host_blocks, draft, cache, self._stores, shape)
            if self._stores
            else HostMover(self._swappers[0], self.num_host_blocks, draft)
            for draft in ((False, True) if layout.num_draft_blocks else (False,))
        ]
        _take_over(cache, self._movers)

    def _attach(
        self, num_blocks: int, block_size: int, num_draft_blocks: int
    ) -> tuple[BlockMover, BlockMover]:
        given = dict(num_blocks=num_blocks, block_size=block_size)
        if num_draft_blocks:  # a manager may leave the draft layers unused
            given["num_draft_blocks"] = num_draft_blocks
        for name, value in given.items():
            if value != getattr(self._layout, name):
                raise ValueError(
                    f"{name} is {value}, but the tiers' cache has {getattr(self._layout, name)}"
                )
        if self._attached or not self._movers:
            raise ValueError("these tiers are closed, or belong to another CacheManager")
        self._attached = True
        return self._movers[0], self._movers[1] if num_draft_blocks else BlockMover()

    def wait(self, layer: int | None = None) -> None:
        """Makes the current stream, not the caller, wait for the swaps of one layer or of all."""
        if self._cache[0] is not self._first_layer():
            raise RuntimeError("the cache was rebuilt, so it needs new tiers and a new manager")
        self._swappers[0].wait(layer)

    def flush(self) -> None:
        """Returns when every swap is done and every committed block has been stored."""
        for mover in self._movers:
            mover.flush()

    def close(self) -> None:
        """Flushes, then lets go of the host memory, the stores and the cache's tensors."""
        for mover in self._movers:
            mover.close()
        self._movers = []
        for swapper in self._swappers:
            swapper.close()
        stores, self._stores = self._stores, []
        for store in stores:
            store.close()

    def __enter__(self) -> CacheTiers:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _take_over(cache: KVCache, movers: list[HostMover]) -> None:
    """Waits for earlier tiers, which would store a new manager's blocks under their old keys."""
    readers = _readers.setdefault(cache, weakref.WeakSet())
    for earlier in list(readers):
        with suppress(RuntimeError):  # closed, or its thread is another process's
            earlier.flush()
    readers.update(movers)


def _check_store(store: BlockStore, name: str) -> None:
    members = ("tier", "contains", "get", "put", "close")
    if missing := [member for member in members if not hasattr(store, member)]:
        raise TypeError(
            f"{name} must be a BlockStore, such as DiskStore(path, max_bytes), "
            f"but {store!r} lacks {', '.join(missing)}"
        )
    if store.tier not in ("disk", "remote"):
        raise ValueError(f"{name}.tier must be 'disk' or 'remote', got {store.tier!r}")


def _host_blocks(layout: CacheLayout, count: int, budget: int | None) -> int:
    check_integer(count, "num_host_blocks")
    if budget is None:
        return count
    if count:
        raise ValueError("give num_host_blocks or host_bytes, not both")
    block_bytes = layout.block_bytes + layout.draft_block_bytes
    check_integer(budget, f"host_bytes, for blocks of {block_bytes} bytes,", block_bytes)
    return budget // block_bytes


def _swapper(cache: KVCache, num_host_blocks: int) -> BlockSwapper:
    layers = [(layer.k_cache, layer.v_cache, layer.k_scale, layer.v_scale) for layer in cache]
    split = cache.layout.num_layers
    return BlockSwapper(
        layers[:split],
        num_host_blocks,
        draft_layers=layers[split:],
        num_host_draft_blocks=num_host_blocks if cache.layout.num_draft_blocks else 0,
    )


def _describe(layout: CacheLayout, rank: int, tensor_parallel_size: int) -> str:
    """What, besides tokens and weights, a stored block's bytes depend on. A stored format."""
    return (
        f"layers={layout.num_layers} heads={layout.num_kv_heads} head_dim={layout.head_dim} "
        f"block_size={layout.block_size} dtype={layout.dtype} scales={layout.scale_dtype} "
        f"mla={layout.mla:d} rank={rank}/{tensor_parallel_size}"
    )
