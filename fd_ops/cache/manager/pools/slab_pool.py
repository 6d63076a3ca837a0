"""A group's pool in a shared budget: it has the blocks of the slabs that it owns."""

import heapq
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

from fd_ops.cache.manager.eviction.shared import SharedPolicy
from fd_ops.cache.manager.pools.pool import Taken
from fd_ops.cache.manager.pools.ranked_pool import RankedPool


class LowestFirst(set[int]):
    """Free blocks. Giving out the lowest packs the blocks in use into few slabs."""

    def __init__(self) -> None:
        self._heap: list[int] = []  # it may also have blocks that were discarded

    def extend(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.add(block)
            heapq.heappush(self._heap, block)

    def pop(self) -> int:
        while (block := heapq.heappop(self._heap)) not in self:
            pass
        self.remove(block)
        return block


class SlabPool(RankedPool):
    """Slab s has the blocks from `s * pages` on.

    A block is *cheap* if it is free, spare or doomed. A slab's weight counts its other cached
    blocks, and one held block outweighs any number of them.

    `vacate` is called with the blocks of a slab that leaves, and must finish their copies.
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
        self.num_unheld = 0  # of the slabs without a held block
        self._unheld: list[dict[int, None]] = [{} for _ in range(pages + 1)]  # by weight
        self.idle = self._unheld[0]
        self._free: LowestFirst = LowestFirst()
        self._vacate = vacate
        self._block_weights = array("i", [0]) * capacity
        self._slab_weights = array("q", [0]) * -(-capacity // pages)

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_cheap(self) -> int:
        return len(self._free) + self._first.size + len(self.share.doomed)

    def unheld(self) -> Iterator[int]:
        """The slabs without a held block: the lightest first, and among equals the oldest."""
        return chain.from_iterable(self._unheld)

    def slabs_for(self, count: int) -> int:
        """The slabs that `count` more blocks need, besides those that have a held block."""
        among_held = self.available - self.num_unheld * self.pages
        return max(0, -(-(count - among_held) // self.pages))

    def gain(self, slab: int) -> None:
        self.add_free(self._blocks_of(slab))
        self.idle[slab] = None
        self.num_unheld += 1

    def surrender(self, slab: int) -> None:
        """Evicts what an unheld slab has cached, and lets go of it."""
        blocks = self._blocks_of(slab)
        keys = self.keys_of(slice(blocks.start, blocks.stop))
        spare = [key for key in keys if key in self._first]
        keys = spare + [key for key in keys if key not in self._first]
        free = [block for block in blocks if block in self._free]
        cached = self.hold(keys)
        for block in cached:
            self.unpublish(block)
        self.release(cached)
        self._vacate(Taken(free + cached, keys, len(spare)))
        self._free.difference_update(blocks)
        self.size -= self.pages
        self.num_unheld -= 1
        del self.idle[slab]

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
        pages, weights, unheld = self.pages, self._slab_weights, self._unheld
        for block in blocks:
            if self._references[block]:
                weight = pages + 1
            else:
                key = self._keys[block]
                weight = not (key is None or key in self.share.doomed or key in self._first)
            slab = block // pages
            if weights[slab] <= pages:
                del unheld[weights[slab]][slab]
                self.num_unheld -= 1
            weights[slab] += weight - self._block_weights[block]
            self._block_weights[block] = weight
            if weights[slab] <= pages:
                unheld[weights[slab]][slab] = None
                self.num_unheld += 1
