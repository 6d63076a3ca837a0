"""A lease of a manager with stores. Whatever waits for a store is an errand, outside the lock."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby

from fd_ops.cache.manager.answers import Answers
from fd_ops.cache.manager.guard import Errand
from fd_ops.cache.manager.keys import KeyChain
from fd_ops.cache.manager.leases.holding import Holding
from fd_ops.cache.manager.leases.search import Search
from fd_ops.cache.manager.leases.state import LeaseState
from fd_ops.cache.manager.pools.budget import Memory
from fd_ops.cache.manager.pools.tiered_pool import TieredPool
from fd_ops.cache.manager.results import NO_BLOCK, STORED, StopReason, Tier
from fd_ops.cache.manager.retention import Retention
from fd_ops.cache.manager.tenants import NO_TENANT


class StoredLeaseState(LeaseState):
    """Stored blocks are loaded into device blocks that no lease holds, and then published.

    The holdings find them there like any others. So a lease can be cut, reset or released by
    another thread in the middle of a load.
    """

    def __init__(
        self, chain: KeyChain, memory: Memory, retention: Retention, answers: Mapping[str, Answers]
    ) -> None:
        super().__init__(chain, memory, retention)
        self._answers = answers
        self._waits_for_saves = any(each.find for each in answers.values())
        self._waited_at = 0  # the length of the last allocation that did

    def _searches(self) -> list[Search]:
        return [replace(h.search(), answers=self._answers[h.pool.name]) for h in self.holdings]

    def _load(self, num_tokens: int) -> bool:
        while self._reserve(num_tokens):
            holding = next(filter(_still_stored, self.holdings), None)
            if holding is None:
                self._forget_answers()
                return super()._load(num_tokens)
            positions, known = _still_stored(holding), self._answers[holding.pool.name].tiers
            lost = [position for position in positions if not known.get(holding.written[position])]
            if not lost:
                raise self._loading(holding, positions, num_tokens)
            self.cut(lost[0] * self.chain.block_size, StopReason.LOAD_FAILED)
        return False

    def _reserve(self, num_tokens: int) -> bool:
        fits = super()._reserve(num_tokens)
        if fits and self._waits_for_saves and num_tokens != self._waited_at:
            demands = {holding.pool: holding.demand(num_tokens) for holding in self.holdings}
            if behind := {pool: n for pool, n in demands.items() if pool.mover.may_lose(n)}:
                self._waited_at = num_tokens
                raise _saving_first(behind)
        return fits

    def _loading(self, holding: Holding, positions: list[int], num_tokens: int) -> Errand:
        pool, answers = holding.pool, self._answers[holding.pool.name]
        keys = [holding.written[position] for position in positions]
        at_hand, run = next(groupby(keys, answers.blocks.__contains__))  # the rest comes next time
        keys = list(run)
        read = [answers.blocks[key] for key in keys] if at_hand else None
        # One eviction makes room for the rest of the step too, unless the host has to make way.
        wanted = len(keys) if "host" in holding.tiers else holding.demand(num_tokens)
        blocks = pool.take(wanted, self.chain.tenant.number)
        chain = self.chain.copy()  # a reset during the load gives ours other keys
        tiers: list[Tier] | None = None  # of the leading blocks that have arrived

        def work() -> None:
            nonlocal tiers
            tiers = pool.mover.load(chain.tenant.marked(keys), blocks[: len(keys)], read)

        def finish() -> None:
            count = 0 if chain.tenant.purged else len(tiers or ())
            if pool.journal:
                pool.journal.describe(chain, positions[:count])
            pool.publish(keys[:count], blocks[:count])
            if count < len(keys):
                answers.tiers[keys[count]] = None
            if not self.running and holding in self.holdings and holding.length:
                self._take_over(holding, positions, tiers)
            pool.device.release(blocks)

        return Errand(work, finish)

    def _take_over(self, holding: Holding, positions: list[int], tiers: list[Tier] | None) -> None:
        if tiers is None:  # the load raised
            return self.cut(0, StopReason.LOAD_FAILED)
        for position, tier in zip(positions, tiers, strict=False):
            if position < len(holding.tiers):
                holding.tiers[position] = tier
        holding.demand(0)  # which holds the blocks that are on the device now
        self._describe(self.lookup.cached_tokens, self.lookup.stop)

    def _forget_answers(self) -> None:
        for answers in self._answers.values():
            answers.forget()

    def release(self) -> None:
        self._forget_answers()
        for holding in self.holdings if self.committed and self.publishes else ():
            device, matched = holding.pool.device, len(holding.tiers)
            used = zip(*holding.use(), strict=True)
            hits = device.blocks_of([key for position, key in used if position < matched])
            holding.pool.mover.offer(self.chain.tenant.marked(device.index.keys_of(hits)), hits)
        super().release()


def _saving_first(demands: Mapping[TieredPool, int]) -> Errand:
    """Evicts ahead of an allocation, and lets the stores catch up with just those blocks."""
    taken: dict[TieredPool, list[int]] = {}

    def wait() -> None:
        for pool, blocks in taken.items():
            pool.mover.make_room(blocks)

    def release() -> None:
        for pool, blocks in taken.items():
            pool.device.release(blocks)

    try:
        for pool, count in demands.items():
            taken[pool] = pool.take(count, NO_TENANT.number, claim=False)
    except Exception:
        release()
        raise
    return Errand(wait, release)


def _still_stored(holding: Holding) -> list[int]:
    """The positions in its match that have yet to come from a store."""
    needed = () if holding.loaded else holding.pool.needed(holding.length)
    return [p for p in needed if holding.blocks[p] == NO_BLOCK and holding.tiers[p] in STORED]
