"""Emptying a large pool without a pause."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fd_ops.cache.manager.pools.pool import BlockPool, Taken
from fd_ops.cache.manager.results import Usage

_STEP = 1024  # blocks, which take a few milliseconds to free


class Leftovers:
    """The blocks that a pool had cached at a reset.

    They count as free at once, and are really freed a step at a time, ahead of the allocations.
    With stores an identity always has the same keys, so a later prompt may lead to some of them.
    Those are freed on the spot.
    """

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._untouched = np.empty(0, bool)  # by block: it has not been taken since the reset
        self._end = 0  # the blocks from here on are done
        self._count = 0

    def adopt_all(self) -> None:
        self._count = len(self._pool.index)
        self._end = self._pool.capacity if self._count else 0
        self._untouched = np.ones(self._end, bool)
        self.free(0)

    def free(self, wanted: int) -> None:
        """Frees a step of them, and more until `wanted` blocks are free."""
        while self._end:
            start = max(0, self._end - _STEP)
            self._discard((start + self._untouched[start : self._end].nonzero()[0]).tolist())
            self._end = start
            if self._pool.ledger.num_free >= wanted:
                return

    def free_among(self, keys: Sequence[bytes]) -> None:
        if self._end:
            self._discard(list(filter(self._has, self._pool.blocks_of(keys))))

    def strike(self, taken: Taken) -> Taken:
        """What remains to be evicted of slabs that leave the pool with some of these."""
        if not self._end or not taken.evicted:
            return taken
        cached = taken.blocks[-len(taken.evicted) :]
        kept = [n for n, block in enumerate(cached) if not self._has(block)]
        self._count -= len(cached) - len(kept)
        blocks, keys = [cached[n] for n in kept], [taken.evicted[n] for n in kept]
        return Taken(blocks, keys, sum(n < taken.num_spare for n in kept))

    def _has(self, block: int) -> bool:
        return block < self._end and self._untouched.item(block)

    def note_taken(self, blocks: list[int]) -> None:
        if self._end:
            self._untouched[blocks] = False

    def _discard(self, blocks: list[int]) -> None:
        self._count -= len(self._pool.discard(blocks))

    def as_free(self, usage: Usage) -> Usage:
        count = min(max(0, self._count), usage.cached) if self._end else 0
        return replace(usage, free=usage.free + count, cached=usage.cached - count)
