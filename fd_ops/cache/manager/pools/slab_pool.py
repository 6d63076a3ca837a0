"""A group's pool in a shared budget: it has the blocks of the slabs that it owns."""

import heapq
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, repeat
from typing import Any

from fd_ops.cache.manager.eviction.shared import SharedPolicy
from fd_ops.cache.manager.pools.pool import Taken
from fd_ops.cache.manager.pools.queues import NO_QUEUE, Queues
from fd_ops.cache.manager.pools.ranked_pool import SPARE, RankedPool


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
        self.share = policy.new_share(lambda keys: self._weigh(self.index.get_each(keys)))
        super().__init__(self.share, on_failure, capacity)
        self.pages = pages
        num_slabs = -(-capacity // pages)
        self.unheld = Queues(num_slabs, pages + 1)  # its slabs without a held block, by weight
        self._free: LowestFirst = LowestFirst(capacity)
        self._vacate = vacate
        self._block_weights = array("i", [0]) * capacity
        self._slab_weights = array("q", [0]) * num_slabs

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_cheap(self) -> int:
        return len(self._free) + self._unranked.sizes[SPARE] + len(self.share.doomed)

    def idle(self, count: int) -> list[int]:
        """At most so many of the slabs whose blocks are all cheap, oldest first."""
        return self.unheld.oldest(0, count)

    def slabs_for(self, count: int) -> int:
        """The slabs that `count` more blocks need, besides those that have a held block."""
        among_held = self.available - len(self.unheld) * self.pages
        return max(0, -(-(count - among_held) // self.pages))

    def gain(self, slabs: Sequence[int]) -> None:
        self.add_free(self._blocks_of(slabs))
        self.unheld.move(slabs, repeat(0))

    def surrender(self, slabs: Sequence[int]) -> None:
        """Evicts what these unheld slabs have cached, and lets go of them."""
        blocks, ranks = self._blocks_of(slabs), self._unranked.queue_of
        free = [block for block in blocks if self._keys[block] is None]
        spare = self.keys_of([block for block in blocks if ranks[block] == SPARE])
        keys = spare + self.keys_of([block for block in blocks if ranks[block] != SPARE])
        self._vacate(Taken(free + self.discard(keys), keys, len(spare)))
        self._free.discard(blocks)
        self.size -= len(blocks)
        self.unheld.move(slabs, repeat(NO_QUEUE))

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

    def discard(self, keys: Sequence[bytes]) -> list[int]:
        blocks = super().discard(keys)
        self._weigh(blocks)
        return blocks

    def _reshelve(self, blocks: list[int]) -> None:
        super()._reshelve(blocks)
        self._weigh(blocks)

    def _blocks_of(self, slabs: Iterable[int]) -> list[int]:
        pages = self.pages
        return [block for slab in slabs for block in range(slab * pages, (slab + 1) * pages)]

    def _weigh(self, blocks: Iterable[int]) -> None:
        pages, block_weights, slab_weights = self.pages, self._block_weights, self._slab_weights
        references, ranks, doomed = self._references, self._unranked.queue_of, self.share.doomed
        queues = {}  # by slab
        for block in blocks:
            if references[block]:
                weight = pages + 1
            elif ranks[block] == SPARE or (key := self._keys[block]) is None or key in doomed:
                weight = 0
            else:
                weight = 1
            slab = block // pages
            slab_weights[slab] = total = slab_weights[slab] + weight - block_weights[block]
            block_weights[block] = weight
            queues[slab] = total if total <= pages else NO_QUEUE
        self.unheld.move(queues, queues.values())
