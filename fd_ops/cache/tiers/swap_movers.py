"""The movers that really copy: between the device, pinned host memory and the stores."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from hashlib import sha256
from typing import NamedTuple

from fd_ops.cache.layout.group import LayerGroup
from fd_ops.cache.layout.tensors import KVCache
from fd_ops.cache.manager.keys import field
from fd_ops.cache.manager.mover import BlockMover, StoredBlock
from fd_ops.cache.manager.results import Tier
from fd_ops.cache.manager.tenants import salt_id_of, salted
from fd_ops.cache.tiers.host_memory import HostBlocks, new_swapper, queue_blocks
from fd_ops.cache.tiers.line import Line
from fd_ops.cache.tiers.reader import Reader
from fd_ops.cache.tiers.saver import Saver
from fd_ops.cache.tiers.staging import Allowance, Room, Staging
from fd_ops.runtime.streams import Stream


class Stores(NamedTuple):
    """What the movers of all groups share."""

    reads: Sequence[Line]
    writes: Sequence[Line]
    prefetched: Allowance


class HostMover(BlockMover):
    """Moves one group's blocks between the device and the host."""

    def __init__(self, host: HostBlocks) -> None:
        super().__init__(host.num_blocks)
        self.swapper = host.swapper

    def swap_out(self, blocks: Sequence[int], host_blocks: Sequence[int]) -> None:
        self.swapper.swap_out(blocks, host_blocks, by_layer=True)

    def swap_in(self, host_blocks: Sequence[int], blocks: Sequence[int]) -> None:
        self.swapper.swap_in(blocks, host_blocks)

    def wait(self) -> None:
        self.swapper.wait()

    def flush(self, closing_since: float | None = None) -> None:
        self.swapper.synchronize()

    def close(self) -> None:
        self.swapper.close()


class StoreMover(HostMover):
    """Loads pass through the staging blocks. `description` enters every stored key."""

    def __init__(
        self, cache: KVCache, group: LayerGroup, host: HostBlocks, stores: Stores, description: str
    ) -> None:
        super().__init__(host)
        self._stream = partial(Stream.current, cache.framework, cache.device)
        self._store_keys = partial(_store_keys, field(b"L", description.encode()))
        self._room_ahead = partial(stores.prefetched.room, self.swapper.block_bytes)
        self._staging = Staging(self.swapper, host.staging)
        self._reader = Reader(stores.reads, self._staging.batch)
        # Saves have swappers of their own, so that `wait` never waits for one.
        slots, settle = queue_blocks(cache.layout, group), self.swapper.synchronize
        self._savers = [
            Saver(
                line,
                self._store_keys,
                new_swapper(cache, group, slots),
                group.num_blocks,
                slots,
                settle,
            )
            for line in stores.writes
        ]
        self._pid = 0  # of the process that used it first

    def _check_process(self) -> None:
        """A forked child lacks the threads, and would wait for them."""
        self._pid = self._pid or os.getpid()
        if self._pid != os.getpid():
            raise RuntimeError("these tiers were used before a fork: make new ones in the child")

    def _each_saver(self) -> list[Saver]:
        self._check_process()
        return self._savers

    @property
    def load_errors(self) -> int:
        return self._reader.errors

    @property
    def save_errors(self) -> int:
        return sum(saver.errors for saver in self._savers)

    def find(self, keys: Sequence[bytes]) -> list[Tier | None]:
        saving = [saver for saver in self._each_saver() if saver.is_saving(keys)]
        tiers = self._reader.find(self._store_keys(keys))
        for saver in saving:
            if missing := [key for key, tier in zip(keys, tiers, strict=True) if tier is None]:
                saver.await_saves(missing)
                tiers = self._reader.find(self._store_keys(keys))
        return tiers

    def read_ahead(self, keys: Sequence[bytes], late: Callable[[], bool]) -> Iterator[StoredBlock]:
        batches = self._reader.read(self._store_keys(keys), self._room_ahead)
        while not late() and (batch := next(batches, None)):
            tier, room, count = batch
            yield from (StoredBlock(tier, buffer) for buffer in room.buffers[:count])

    def load(
        self, keys: Sequence[bytes], blocks: Sequence[int], read: Sequence[StoredBlock] | None
    ) -> list[Tier]:
        self._check_process()
        if read is not None:
            return self._load_prefetched(read, blocks)
        tiers: list[Tier] = []
        for tier, room, count in self._reader.read(self._store_keys(keys), self._staging.room):
            self._staging.to_device(room, blocks[len(tiers) : len(tiers) + count])
            tiers += [tier] * count
        return tiers

    def _load_prefetched(self, read: Sequence[StoredBlock], blocks: Sequence[int]) -> list[Tier]:
        for start in range(0, len(read), self._staging.batch):
            part = slice(start, start + self._staging.batch)
            self._staging.to_device(Room([block.data for block in read[part]]), blocks[part])
        return [block.tier for block in read]

    def save(self, keys: Sequence[bytes], blocks: Sequence[int]) -> None:
        written = self._stream().record()
        for saver in self._each_saver():
            saver.save(keys, blocks, written)

    def offer(self, keys: Sequence[bytes], blocks: Sequence[int]) -> None:
        if keys:
            written = self._stream().record()
            for saver in self._each_saver():
                saver.offer(keys, blocks, written)

    def refresh(self, keys: Sequence[bytes]) -> None:
        for saver in self._each_saver():
            saver.refresh(keys)

    def claim(self, blocks: Sequence[int]) -> None:
        for saver in self._each_saver():
            saver.claim(blocks, self._stream)

    def may_lose(self, count: int) -> bool:
        return any(saver.may_lose(count) for saver in self._each_saver())

    def make_room(self, blocks: Sequence[int]) -> None:
        for saver in self._each_saver():
            saver.make_room(blocks)

    def cancel_saves(self, salt_id: str) -> None:
        for saver in self._each_saver():
            saver.cancel(salt_id)

    def await_cancelled(self, store: int, salt_id: str, timeout: float) -> bool:
        """Whether no block of this salt can reach that store any more."""
        return self._each_saver()[store].await_cancelled(salt_id, timeout)

    def flush(self, closing_since: float | None = None) -> None:
        super().flush()
        for saver in self._each_saver() if self._pid else ():
            saver.flush(closing_since)

    def close(self) -> None:
        for saver in self._savers:
            saver.close()
        super().close()


def _store_keys(description: bytes, keys: Iterable[bytes]) -> list[bytes]:
    return [salted(sha256(description + field(b"K", k)).digest(), salt_id_of(k)) for k in keys]
