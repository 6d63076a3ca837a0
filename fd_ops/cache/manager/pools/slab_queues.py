"""The order in which a group gives up its slabs."""

from array import array
from collections.abc import Iterable, Iterator


class SlabQueues:
    """A queue of slabs for each weight up to `heaviest`. A heavier slab is in none.

    Each queue is a ring in two arrays, closed by a node of its own after those of the slabs. A
    dictionary would pause to grow, and take ever longer to find its oldest entry.
    """

    def __init__(self, num_slabs: int, heaviest: int) -> None:
        self.size = 0
        self._num_slabs, self._heaviest = num_slabs, heaviest
        self._weights = array("q", [0]) * num_slabs
        self._newer = array("i", [0]) * num_slabs
        self._newer.extend(range(num_slabs, num_slabs + heaviest + 1))
        self._older = self._newer[:]

    def __iter__(self) -> Iterator[int]:
        """The lightest first, and among equals the one that has been unchanged for longest."""
        return self.of_weights(range(self._heaviest + 1))

    def of_weights(self, weights: Iterable[int]) -> Iterator[int]:
        for weight in weights:
            node = self._num_slabs + weight
            while (node := self._newer[node]) < self._num_slabs:
                yield node

    def add(self, slab: int) -> None:
        if (weight := self._weights[slab]) <= self._heaviest:
            newer, older, end = self._newer, self._older, self._num_slabs + weight
            newest = older[end]
            newer[newest], older[slab], newer[slab], older[end] = slab, newest, end, slab
            self.size += 1

    def remove(self, slab: int) -> None:
        if self._weights[slab] <= self._heaviest:
            before, after = self._older[slab], self._newer[slab]
            self._newer[before], self._older[after] = after, before
            self.size -= 1

    def add_weight(self, slab: int, weight: int) -> None:
        self.remove(slab)
        self._weights[slab] += weight
        self.add(slab)
