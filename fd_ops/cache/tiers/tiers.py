"""The tiers below the device: pinned host memory, then stores."""

from __future__ import annotations

import time
import weakref
from collections.abc import Sequence
from concurrent import futures
from contextlib import ExitStack, suppress

from fd_ops.cache.daemons import Daemons
from fd_ops.cache.layout.identity import describe_stored
from fd_ops.cache.layout.layout import CacheLayout
from fd_ops.cache.layout.tensors import KVCache
from fd_ops.cache.manager.mover import BlockMover, PoolSpec, Tiers, check_seconds, slabs_for_each
from fd_ops.cache.tiers.host_memory import HostBlocks, separate_blocks, shared_blocks
from fd_ops.cache.tiers.line import Line
from fd_ops.cache.tiers.metered import MeteredStore
from fd_ops.cache.tiers.staging import Allowance
from fd_ops.cache.tiers.store import BlockStore
from fd_ops.cache.tiers.swap_movers import HostMover, StoreMover, Stores
from fd_ops.runtime.scalars import check_integer

# The movers that may still be reading each cache, even if their tiers were dropped unclosed.
_readers: weakref.WeakKeyDictionary[KVCache, weakref.WeakSet[HostMover]]
_readers = weakref.WeakKeyDictionary()


class CacheTiers(Tiers):
    """Host memory and stores for the blocks of `cache`; give it to one `CacheManager`.

    The manager starts swaps, and the engine calls `wait(layer)` before it touches each layer.
    Close the tiers, or use them in a `with`, before `KVCache.clear`. Blocks are stored in their
    contiguous form, so caches with different strides can share a store.

    Args:
        cache: the tensors whose blocks are moved.
        num_host_blocks: the size of the host tier: room for so many blocks of each group of layers.
        host_bytes: the same as a budget for all groups together, scales included. If the groups
            share a budget on the device, memory moves between them on the host too.
        stores: searched in order, and all written to. They are closed with this object.
        rank: which heads the cache holds, for stores that ranks share.
        tensor_parallel_size: how many ranks there are.
        store_timeout: the seconds that one call to a store may take; a `put` gets three times as
            many. After that the store is set aside, and counts as empty until it answers again.
        prefetch_bytes: the most host memory that all of `CacheManager.prefetch` may hold.

    Attributes:
        num_host_blocks: the blocks that each group has in the host tier.
        persistent: whether there are stores, whose blocks outlive the process.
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
        store_timeout: float = 5.0,
        prefetch_bytes: int = 4 << 30,
    ) -> None:
        timeout = check_seconds(store_timeout, "store_timeout", positive=True)
        prefetched = Allowance(check_integer(prefetch_bytes, "prefetch_bytes"))
        check_integer(rank, "rank")
        check_integer(tensor_parallel_size, "tensor_parallel_size", rank + 1)
        self._layout = layout = cache.layout
        super().__init__(_host_blocks(layout, num_host_blocks, host_bytes))
        stores = list(stores)
        for index, store in enumerate(stores):
            _check_store(store, f"stores[{index}]")
        metered = [MeteredStore(store) for store in stores]
        reads, writes = (_lines(metered, timeout, kind) for kind in ("reads from", "writes to"))
        self._stores = Stores(reads, writes, prefetched)
        self.persistent = bool(stores)
        self._attached = False
        self._cache, self._first_layer = cache, weakref.ref(cache[0])
        self._movers: dict[str, HostMover] = {}
        for name, host in self._host_memory(host_bytes).items():
            group = layout.group(name)
            text = describe_stored(layout, group, rank, tensor_parallel_size)
            self._movers[name] = (
                StoreMover(cache, group, host, self._stores, text) if stores else HostMover(host)
            )
        # Each layer's groups, and the place of the cache that it uses among each group's layers.
        self._places = [
            [(g.name, g.layers.index(g.borrowers.get(n, n))) for g in layout.groups_of(n)]
            for n in range(layout.total_layers)
        ]
        _take_over(cache, list(self._movers.values()))

    def _host_memory(self, budget: int | None) -> dict[str, HostBlocks]:
        if not self._layout.shared:
            return separate_blocks(self._cache, self.num_host_blocks, self.persistent)
        slabs = self._layout._slabs
        count = slabs_for_each(self.num_host_blocks, slabs.pages.values())
        if budget is not None:
            name = f"host_bytes, for slabs of {slabs.nbytes} bytes,"
            count = check_integer(budget, name, slabs.nbytes) // slabs.nbytes
        return shared_blocks(self._cache, count, self.persistent)

    def _attach(self, groups: Sequence[PoolSpec], block_size: int) -> list[BlockMover]:
        _check_manager(self._layout, groups, block_size)
        if self._attached or not self._movers:
            raise ValueError("these tiers are closed, or belong to another CacheManager")
        self._attached = True
        return [self._movers.get(group.name, BlockMover()) for group in groups]

    def _purge(self, salt_id: str, timeout: float) -> None:
        if self.persistent and not self._movers:
            raise OSError("the stores cannot be purged, because the tiers are closed")
        stores = [line.store for line in self._stores.writes]
        threads = Daemons(len(stores), "fd-ops purge")
        jobs = [threads.submit(self._purge_store, n, salt_id, timeout) for n in range(len(stores))]
        done = futures.wait(jobs, timeout).done
        causes = [job.exception() if job in done else f"not done in {timeout:g} s" for job in jobs]
        faults = [
            f"stores[{index}] ({stores[index].name}): {cause}"
            for index, cause in enumerate(causes)
            if cause is not None
        ]
        if faults:
            raise OSError(f"blocks of this salt may be left in {'; '.join(faults)}")

    def _purge_store(self, index: int, salt_id: str, timeout: float) -> None:
        movers = [mover for mover in self._movers.values() if isinstance(mover, StoreMover)]
        settled = [
            mover.await_cancelled(index, salt_id, timeout / 2 / len(movers)) for mover in movers
        ]
        if (purge := self._stores.writes[index].store.purge) is None:
            raise OSError("it has no purge method")
        purge(salt_id)
        if not all(settled):
            raise OSError("a write of such blocks has not ended")

    def wait(self, layer: int | None = None) -> None:
        """Makes the current stream, not the caller, wait for the swaps of one layer or of all."""
        if self._cache[0] is not self._first_layer():
            raise RuntimeError("the cache was rebuilt, so it needs new tiers and a new manager")
        if layer is None:
            for mover in self._movers.values():
                mover.wait()
            return
        for group, place in self._places[check_integer(layer, "layer", 0, len(self._places) - 1)]:
            if group in self._movers:
                self._movers[group].swapper.wait(place)

    def flush(self) -> None:
        """Returns when every swap is done, and every committed block is stored or counted as lost.

        A store that hangs is waited for only until it is set aside.
        """
        for mover in self._movers.values():
            mover.flush()

    def close(self) -> None:
        """Flushes, then lets go of the host memory, the stores and the cache's tensors.

        It waits as long as a store takes blocks, and gives up on one that takes none for 20 s. A
        store's own `close` gets `store_timeout`. If one raises, the others are still closed.
        Closing again does no harm.
        """
        started = time.monotonic()
        # First, so that Ctrl-C in this wait closes nothing and loses no save.
        for mover in self._movers.values():
            with suppress(Exception):  # if it lasts, closing raises it again
                mover.flush(started)
        movers, (reads, writes, _) = self._movers.values(), self._stores
        self._movers, self._stores = {}, self._stores._replace(reads=(), writes=())
        for line in (*reads, *writes):
            line.close()
        with ExitStack() as stack:
            for line in reversed(writes):
                stack.callback(line.close_store)
            for mover in movers:
                stack.callback(mover.close)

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


def _lines(stores: Sequence[MeteredStore], timeout: float, kind: str) -> list[Line]:
    return [
        Line(store, timeout, f"{kind} stores[{index}] ({store.name})")
        for index, store in enumerate(stores)
    ]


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


def _check_manager(layout: CacheLayout, groups: Sequence[PoolSpec], block_size: int) -> None:
    """A manager has the cache's groups, but may leave out optional ones."""
    if block_size != layout.block_size:
        raise ValueError(
            f"block_size is {block_size}, but the tiers' cache has {layout.block_size}"
        )
    counts = {group.name: group.num_blocks for group in layout.groups}
    given = {group.name: group.rule.name for group in groups}
    wanted = {g.name: g.rule.name for g in layout.groups if g.name in given or not g.rule.optional}
    if given != wanted:
        raise ValueError(
            f"the manager's groups and rules are {given}, but the tiers' cache has {wanted}: "
            "use CacheManager.from_layout(cache.layout)"
        )
    if bool(groups[0].slab_pages) != layout.shared:
        raise ValueError("only one of the manager and the tiers' cache has a shared budget")
    for name, count, rule, _ in groups:
        if count != counts[name]:
            raise ValueError(
                f"{'num_draft_blocks' if rule.optional else 'num_blocks'} is {count}, "
                f"but the tiers' cache has {counts[name]} in group {name!r}"
            )
