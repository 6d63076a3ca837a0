"""A pool for windows and states, most of whose blocks nobody will resume from."""

from collections.abc import Callable, Collection, Sequence
from itertools import repeat

from fd_ops.cache.manager.eviction import EvictionPolicy
from fd_ops.cache.manager.pools.pool import BlockPool, Taken
from fd_ops.cache.manager.pools.queues import NO_QUEUE, Queues

SPARE, _AWAITED, _RANKED = 0, 1, NO_QUEUE


class RankedPool(BlockPool):
    """Its cached blocks are evicted in three ranks.

    *Spare* blocks go first: a sequence only passed through them. Then the policy chooses among the
    others. Last go *awaited* blocks, which a running sequence will hand to the policy when it ends.
    """

    def __init__(
        self, policy: EvictionPolicy, on_failure: Callable[[str], None], capacity: int
    ) -> None:
        super().__init__(policy, on_failure, capacity)
        self._spare = bytearray(capacity)
        self._awaited: dict[bytes, int] = {}  # by how many, whether they are here or not
        self._unranked = Queues(capacity, 2)  # the cached blocks that the policy does not have

    def make_spare(self, blocks: Sequence[int]) -> None:
        """Follows the `publish` of blocks that a sequence has written."""
        for block in blocks:
            self._spare[block] = self._keys[block] is not None

    def keep(self, keys: Sequence[bytes]) -> list[bytes]:
        """Makes sure that none of these blocks is spare. Returns those that were."""
        kept = self.keys_of(
            [b for b in self.index.get_each(keys) if b is not None and self._spare[b]]
        )
        for block in (blocks := self.hold(kept)):
            self._spare[block] = False
        self.release(blocks)
        return kept

    def change_awaited(self, old: Collection[bytes], new: Collection[bytes]) -> None:
        """Sequences now await the blocks `new` instead of `old`. Keys count as often as given."""
        awaited, references = self._awaited, self._references
        for key in new:
            awaited[key] = awaited.get(key, 0) + 1
        for key in old:
            if count := awaited.pop(key) - 1:
                awaited[key] = count
        blocks = self.index.get_each([*old, *new])
        if cached := [*{b: None for b in blocks if b is not None and not references[b]}]:
            self._reshelve(cached)

    def _reshelve(self, blocks: list[int]) -> None:
        """Makes these cached blocks the newest of the ranks that they have now."""
        self._take_from_policy(blocks)
        self._shelve(blocks)

    def take(self, count: int) -> Taken:
        num_spare = self._unranked.sizes[SPARE]
        blocks, evicted, _ = super().take(count)
        for block in blocks:
            self._spare[block] = False
        return Taken(blocks, evicted, min(num_spare, len(evicted)))

    def _shelve(self, blocks: list[int]) -> None:
        keys, awaited, spare = self._keys, self._awaited, self._spare
        ranks = [_AWAITED if keys[b] in awaited else SPARE if spare[b] else _RANKED for b in blocks]
        self._unranked.move(blocks, ranks)
        if _RANKED in ranks:
            super()._shelve([b for b, rank in zip(blocks, ranks, strict=True) if rank == _RANKED])

    def _unshelve(self, blocks: list[int]) -> None:
        self._take_from_policy(blocks)
        self._unranked.move(blocks, repeat(NO_QUEUE))

    def _take_from_policy(self, blocks: list[int]) -> None:
        ranks = self._unranked.queue_of
        super()._unshelve([block for block in blocks if ranks[block] == _RANKED])

    def _victims(self, count: int) -> list[bytes]:
        num_ranked = self._num_cached - len(self._unranked)
        keys = self._pop_oldest(SPARE, count)
        if wanted := min(num_ranked, count - len(keys)):
            keys += super()._victims(wanted)
        return keys + self._pop_oldest(_AWAITED, count - len(keys))

    def _pop_oldest(self, rank: int, count: int) -> list[bytes]:
        blocks = self._unranked.oldest(rank, count)
        self._unranked.move(blocks, repeat(NO_QUEUE))
        return self.keys_of(blocks)
