"""A group's pool in a shared budget: it has the blocks of the slabs that it owns."""

import heapq
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, islice
from typing import Any

from fd_ops.cache.manager.eviction.shared import SharedPolicy
from fd_ops.cache.manager.pools.pool import Taken
from fd_ops.cache.manager.pools.ranked_pool import RankedPool
from fd_ops.cache.manager.pools.slab_queues import SlabQueues


class LowestFirst:
    """Free blocks. Giving out the lowest packs the blocks in use into few slabs."""

    def __init__(self, capacity: int) -> None:
        self._heap: list[int] = []  # it may also have blocks that were discarded
        self._has = bytearray(capacity)  # a set would pause to grow
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __contains__(self, block: Any) -> bool:
        return bool(self._has[block])

    def __iter__(self) -> Iterator[int]:
        return compress(range(len(self._has)), self._has)

    def extend(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._count += 1 - self._has[block]
            self._has[block] = 1
            heapq.heappush(self._heap, block)

    def pop(self) -> int:
        while not self._has[block := heapq.heappop(self._heap)]:
            pass
        self._has[block] = 0
        self._count -= 1
        return block

    def discard(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._count -= self._has[block]
            self._has[block] = 0


class SlabPool(RankedPool):
    """Slab s has the blocks from `s * pages` on.

    A block is *cheap* if it is free, spare or doomed. A slab's weight counts its other cached
    blocks, and one held block outweighs any number of them.

    `vacate` is called with the blocks of slabs that leave, and must finish their copies.
    """

    def __init__(
        self,
        policy: SharedPolicy,
        on_failure: Callable[[str], None],
        capacity: int,
        pages: int,
        vacate: Callable[[Taken], None],
    ) -> None:
        self.share = policy.new_share(lambda key: self._weigh([self.index[key]]))
        super().__init__(self.share, on_failure, capacity)
        self.pages = pages
        self.unheld = SlabQueues(-(-capacity // pages), pages)  # its slabs without a held block
        self._free: LowestFirst = LowestFirst(capacity)
        self._vacate = vacate
        self._block_weights = array("i", [0]) * capacity

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_cheap(self) -> int:
        return len(self._free) + self._first.size + len(self.share.doomed)

    def idle(self, count: int) -> list[int]:
        """At most so many of the slabs whose blocks are all cheap, oldest first."""
        return list(islice(self.unheld.of_weights([0]), count))

    def slabs_for(self, count: int) -> int:
        """The slabs that `count` more blocks need, besides those that have a held block."""
        among_held = self.available - self.unheld.size * self.pages
        return max(0, -(-(count - among_held) // self.pages))

    def gain(self, slab: int) -> None:
        self.add_free(self._blocks_of(slab))
        self.unheld.add(slab)

    def surrender(self, slabs: Sequence[int]) -> None:
        """Evicts what these unheld slabs have cached, and lets go of them."""
        blocks = [block for slab in slabs for block in self._blocks_of(slab)]
        keys = self.keys_of(blocks)
        spare = [key for key in keys if key in self._first]
        keys = spare + [key for key in keys if key not in self._first]
        free = [block for block in blocks if block in self._free]
        cached = self.hold(keys)
        for block in cached:
            self.unpublish(block)
        self.release(cached)
        self._vacate(Taken(free + cached, keys, len(spare)))
        self._free.discard(blocks)
        self.size -= len(blocks)
        for slab in slabs:
            self.unheld.remove(slab)

    def hold(self, keys: Sequence[bytes]) -> list[int]:
        blocks = super().hold(keys)
        self._weigh(blocks)
        return blocks

    def take(self, count: int) -> Taken:
        taken = super().take(count)
        self._weigh(taken.blocks)
        return taken

    def release(self, blocks: Sequence[int]) -> None:
        super().release(blocks)
        self._weigh(blocks)

    def _reshelve(self, keys: list[bytes]) -> None:
        super()._reshelve(keys)
        self._weigh(self.index.get_each(keys))

    def _blocks_of(self, slab: int) -> range:
        return range(slab * self.pages, (slab + 1) * self.pages)

    def _weigh(self, blocks: Iterable[int]) -> None:
        pages, weights = self.pages, self._block_weights
        changes: dict[int, int] = {}  # by slab
        for block in blocks:
            if self._references[block]:
                weight = pages + 1
            else:
                key = self._keys[block]
                weight = not (key is None or key in self.share.doomed or key in self._first)
            changes[block // pages] = changes.get(block // pages, 0) + weight - weights[block]
            weights[block] = weight
        for slab, change in changes.items():
            self.unheld.add_weight(slab, change)
