"""A pool for windows and states, most of whose blocks nobody will resume from."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence

from fd_ops.cache.manager.eviction import EvictionPolicy
from fd_ops.cache.manager.eviction.lru import LruPolicy
from fd_ops.cache.manager.key_map import key_map
from fd_ops.cache.manager.pools.pool import BlockPool, Taken


class RankedPool(BlockPool):
    """Its cached blocks are evicted in three ranks.

    *Spare* blocks go first: a sequence only passed through them. Then the policy chooses among the
    others. Last go *awaited* blocks, which a running sequence will hand to the policy when it ends.
    """

    def __init__(
        self, policy: EvictionPolicy, on_failure: Callable[[str], None], capacity: int
    ) -> None:
        super().__init__(policy, on_failure, capacity)
        self._spare = key_map(capacity)
        self._awaited: dict[bytes, int] = {}  # by how many, whether they are here or not
        # The cached blocks that the policy does not have, oldest first.
        self._first = LruPolicy(capacity)
        self._last: OrderedDict[bytes, bool] = OrderedDict()

    def publish_spare(self, keys: Sequence[bytes], blocks: Sequence[int]) -> None:
        self._spare.update({key: None for key in keys if key not in self.index})
        self.publish(keys, blocks)

    def keep(self, keys: Sequence[bytes]) -> list[bytes]:
        """Makes sure that none of these blocks is spare. Returns those that were."""
        kept = [key for key in keys if key in self._spare]
        blocks = self.hold(kept)
        self._forget_spare(kept)
        self.release(blocks)
        return kept

    def change_awaited(self, old: Collection[bytes], new: Collection[bytes]) -> None:
        """One sequence now awaits the blocks `new` instead of `old`."""
        awaited, index, references = self._awaited, self.index, self._references
        for key in new:
            awaited[key] = awaited.get(key, 0) + 1
        for key in old:
            if count := awaited.pop(key) - 1:
                awaited[key] = count
        cached = [k for k in (*old, *new) if (b := index.get(k)) is not None and not references[b]]
        if cached:
            self._reshelve(cached)

    def _reshelve(self, keys: list[bytes]) -> None:
        """Makes these cached blocks the newest of the ranks that they have now."""
        self._unshelve(keys)
        self._shelve(keys)

    def take(self, count: int) -> Taken:
        num_spare = self._first.size
        blocks, evicted, _ = super().take(count)
        self._forget_spare(evicted)
        return Taken(blocks, evicted, min(num_spare, len(evicted)))

    def unpublish(self, block: int) -> None:
        self._forget_spare(self.keys_of(slice(block, block + 1)))
        super().unpublish(block)

    def _forget_spare(self, keys: list[bytes]) -> None:
        for key in keys:
            self._spare.pop(key, None)

    def _shelve(self, keys: list[bytes]) -> None:
        ranked, spare = [], []
        for key in keys:
            if key in self._awaited:
                self._last[key] = True
            elif key in self._spare:
                spare.append(key)
            else:
                ranked.append(key)
        if spare:
            self._first.add(spare[::-1])  # it evicts the last of a call first
        if ranked:
            super()._shelve(ranked)

    def _unshelve(self, keys: list[bytes]) -> None:
        ranked, spare = [], []
        for key in keys:
            if key in self._first:
                spare.append(key)
            elif not self._last.pop(key, False):
                ranked.append(key)
        if spare:
            self._first.remove(spare)
        if ranked:
            super()._unshelve(ranked)

    def _victims(self, count: int) -> list[bytes]:
        num_ranked = self._num_cached - self._first.size - len(self._last)
        keys = self._first.evict(min(count, self._first.size))
        if wanted := min(num_ranked, count - len(keys)):
            keys += super()._victims(wanted)
        return keys + _pop_oldest(self._last, count - len(keys))


def _pop_oldest(queue: OrderedDict[bytes, bool], count: int) -> list[bytes]:
    return [queue.popitem(last=False)[0] for _ in range(min(count, len(queue)))]
