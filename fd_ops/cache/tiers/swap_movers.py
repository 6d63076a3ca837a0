"""The movers that really copy: between the device, pinned host memory and the stores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from hashlib import sha256
from itertools import groupby

from fd_ops.cache.layout.layout import CacheLayout
from fd_ops.cache.layout.tensors import KVCache
from fd_ops.cache.manager.guard import waiting_for_a_store
from fd_ops.cache.manager.keys import field
from fd_ops.cache.manager.mover import BlockMover
from fd_ops.cache.manager.results import Tier
from fd_ops.cache.tiers.saver import Saver
from fd_ops.cache.tiers.store import BlockStore, Buffer
from fd_ops.ops.swap import BlockSwapper, Swap
from fd_ops.runtime.streams import Stream

# Pinned memory between the device and the stores, in each direction; at least two blocks.
# Half of it holds a block of Llama-3.1-8B for each of the disk's threads.
_STAGING_BYTES = 128 << 20


def staging_blocks(layout: CacheLayout) -> int:
    fitting = _STAGING_BYTES // (layout.block_bytes + layout.draft_block_bytes)
    return max(2, min(fitting, layout.num_blocks))


class HostMover(BlockMover):
    def __init__(self, swapper: BlockSwapper, num_host_blocks: int, draft: bool) -> None:
        super().__init__(num_host_blocks)
        self._swapper = swapper
        self._draft = draft

    def swap_out(self, blocks: Sequence[int], host_blocks: Sequence[int]) -> None:
        self._start(partial(self._swapper.swap_out, by_layer=True), blocks, host_blocks)

    def swap_in(self, host_blocks: Sequence[int], blocks: Sequence[int]) -> None:
        self._start(self._swapper.swap_in, blocks, host_blocks)

    def _start(
        self, swap: Callable[..., Swap], blocks: Sequence[int], host_blocks: Sequence[int]
    ) -> None:
        if self._draft:
            swap((), (), draft_device_ids=blocks, draft_host_ids=host_blocks)
        else:
            swap(blocks, host_blocks)

    def wait(self) -> None:
        self._swapper.wait()

    def flush(self) -> None:
        self._swapper.synchronize()

    def close(self) -> None:
        """The swapper is shared, and closed by its owner."""


class StoreMover(HostMover):
    """Loads pass through the host blocks that follow the host tier's."""

    def __init__(
        self,
        swappers: Sequence[BlockSwapper],
        num_host_blocks: int,
        draft: bool,
        cache: KVCache,
        stores: Sequence[BlockStore],
        shape: str,
    ) -> None:
        super().__init__(swappers[0], num_host_blocks, draft)
        self._outgoing = swappers[1]
        self._framework, self._device = cache.framework, cache.device
        self._stores = stores
        if draft:
            shape += f" draft_layers={cache.layout.num_draft_layers}"
        self._shape = field(b"L", shape.encode())
        staging = staging_blocks(cache.layout)
        slots = range(num_host_blocks, num_host_blocks + staging)
        # One half is read into while the other is copied to the device.
        self._halves = [slots[: staging // 2], slots[staging // 2 :]]
        self._saver = Saver(stores, self._fetch, staging)
        self._closed = False

    @property
    def save_errors(self) -> int:
        return self._saver.errors

    def _store_keys(self, keys: Sequence[bytes]) -> list[bytes]:
        return [sha256(self._shape + field(b"K", key)).digest() for key in keys]

    @waiting_for_a_store()
    def _locate(self, store_keys: list[bytes]) -> list[BlockStore | None]:
        homes: list[BlockStore | None] = [None] * len(store_keys)
        for store in self._stores:
            missing = [index for index, home in enumerate(homes) if home is None]
            try:
                found = store.contains([store_keys[index] for index in missing]) if missing else []
            except OSError:
                self.load_errors += 1
                continue
            for index, here in zip(missing, found, strict=True):
                if here:
                    homes[index] = store
        return homes

    def find(self, keys: Sequence[bytes]) -> list[Tier | None]:
        return [
            None if home is None else home.tier for home in self._locate(self._store_keys(keys))
        ]

    def load(self, keys: Sequence[bytes], blocks: Sequence[int]) -> list[Tier]:
        store_keys = self._store_keys(keys)
        tiers: list[Tier] = []
        for store, group in groupby(self._locate(store_keys)):
            part = slice(len(tiers), len(tiers) + len(list(group)))
            if store is not None:
                tiers += [store.tier] * self._load_from(store, store_keys[part], blocks[part])
            if len(tiers) < part.stop:
                self.load_errors += 1
                break
        return tiers

    def _load_from(self, store: BlockStore, keys: list[bytes], blocks: Sequence[int]) -> int:
        done = 0
        while done < len(keys):
            self._halves.reverse()
            slots = self._halves[0][: len(keys) - done]
            buffers = [self._swapper.host_block(slot, draft=self._draft) for slot in slots]
            try:
                with waiting_for_a_store():
                    count = store.get(keys[done : done + len(slots)], buffers)
            except OSError:
                break
            if count:
                self.swap_in(list(slots[:count]), blocks[done : done + count])
            done += count
            if count < len(slots):
                break
        return done

    def save(self, keys: Sequence[bytes], blocks: Sequence[int]) -> None:
        if not self._closed:
            written = Stream.current(self._framework, self._device).record()
            self._saver.save(self._store_keys(keys), blocks, written)

    def _fetch(self, blocks: list[int]) -> list[Buffer]:
        slots = list(range(len(blocks)))
        self._start(self._outgoing.swap_out, blocks, slots)
        return [self._outgoing.host_block(slot, draft=self._draft) for slot in slots]

    def refresh(self, keys: Sequence[bytes]) -> None:
        if keys and not self._closed:
            self._saver.refresh(self._store_keys(keys))

    def claim(self, blocks: Sequence[int]) -> None:
        self._saver.claim(blocks)

    def flush(self) -> None:
        super().flush()
        self._saver.flush()

    def close(self) -> None:
        self._closed = True
        self._saver.close()
