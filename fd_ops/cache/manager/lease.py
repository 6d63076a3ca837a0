"""One request's hold on the cache."""

from collections.abc import Collection
from functools import partial

from fd_ops.cache.manager.holding import Holding
from fd_ops.cache.manager.keys import KeyChain
from fd_ops.cache.manager.results import TIERS, Allocation, Lookup, StopReason, allocation_of
from fd_ops.cache.manager.search import Search, longest_for_all
from fd_ops.cache.manager.tiered_pool import TieredPool


class LeaseState:
    """A sequence's holdings, one for each group that it runs with, kept in step.

    Only the manager touches it, under its lock.
    """

    lookup = Lookup(stop=StopReason.NEVER_SEEN)

    def __init__(self, chain: KeyChain, whole_images: bool) -> None:
        self.chain = chain
        self.holdings: list[Holding] = []
        self.prompt_tokens = len(chain)
        self.room = 0  # tokens that the blocks have room for; 0 before an allocation, after a cut
        self.committed = False
        self.counted = False  # its lookup is in the manager's totals
        self.stale = False  # the manager was reset while it lived
        self._whole_images = whole_images
        self._allocation: Allocation | None = None  # the last one, while the tables are unchanged

    def boundary(self, position: int) -> int:
        return self.chain.outside_images(position) if self._whole_images else position

    def match(self, pools: Collection[TieredPool], limit: int, stop: StopReason) -> None:
        """Holds the longest prefix that every group can resume. `stop` is why `limit` ends it."""
        self.holdings = [self._holding(pool, limit) for pool in pools if not pool.rule.optional]
        searches = [holding.search() for holding in self.holdings]
        length = longest_for_all(searches, limit)
        if length < limit:
            evicted = any(
                key in search.pool.evicted for search in searches for key in search.lacked
            )
            stop = StopReason.EVICTED if evicted else StopReason.NEVER_SEEN
        for pool in pools:
            if pool.rule.optional and (holding := self._join(pool, length)):
                searches.append(holding.search())
                if holding.length < length:
                    stop = StopReason.DRAFT
                length = longest_for_all(searches, holding.length)
        self._resume_at(length, searches, stop)
        if self.boundary(length) < length:
            self.cut(length, stop)

    def _holding(self, pool: TieredPool, num_tokens: int) -> Holding:
        return Holding(pool, self.chain.keys(num_tokens, pool.rule.lookahead))

    def _join(self, pool: TieredPool, length: int) -> Holding | None:
        """Adds an optional group. One that has no room for the prompt must not shorten a match."""
        if not pool.capacity:
            return None
        holding = self._holding(pool, length)
        search = holding.search()
        holding.resume_at(search.longest(holding.length), search)
        if not holding.reserve(len(self.chain)):
            holding.abandon()
            return None
        self.holdings.append(holding)
        return holding

    def cut(self, num_tokens: int, reason: StopReason) -> None:
        """Shortens the match to a length of at most `num_tokens` at which all groups can resume."""
        searches = [holding.search() for holding in self.holdings]
        length = longest_for_all(searches, num_tokens, self.boundary)
        in_image = self.boundary(num_tokens) < num_tokens
        self._resume_at(length, searches, StopReason.IMAGE if in_image else reason)

    def _resume_at(self, num_tokens: int, searches: list[Search], stop: StopReason) -> None:
        self.room, self._allocation = 0, None
        for holding, search in zip(self.holdings, searches, strict=True):
            holding.resume_at(num_tokens, search)
        self._describe(num_tokens, stop)

    def _describe(self, num_tokens: int, stop: StopReason) -> None:
        """A block's tokens count under the slowest tier that a required group has them in."""
        tiers, size = self.holdings[0].tiers, self.chain.block_size
        for other in self.holdings[1:]:
            if not other.pool.rule.optional:
                tiers = list(map(partial(max, key=TIERS.index), tiers, other.tiers))
        tokens = {f"{tier}_tokens": tiers.count(tier) * size for tier in set(tiers)}
        if tiers:
            tokens[f"{tiers[-1]}_tokens"] -= len(tiers) * size - num_tokens
        self.lookup = Lookup(stop=stop, **tokens)

    def allocate(self, num_tokens: int) -> Allocation | None:
        size = self.chain.block_size
        if self._allocation is not None and self.room - size < num_tokens <= self.room:
            return self._allocation  # as in most steps of decoding
        num_tokens = max(num_tokens, self.lookup.cached_tokens)
        if not (self._reserve(num_tokens) if self.room else self._load(num_tokens)):
            return None
        self._allocation = None
        copies = {h.pool.name: copy for h in self.holdings if (copy := h.grow(num_tokens))}
        # Only now, so that an allocation that raised can be made again.
        self.room = min(len(holding.blocks) for holding in self.holdings) * size
        for holding in self.holdings:
            holding.copy_reported = True
        tables = {holding.pool.name: tuple(holding.blocks) for holding in self.holdings}
        self._allocation = allocation_of(tables, {})
        return allocation_of(tables, copies) if copies else self._allocation

    def _reserve(self, num_tokens: int) -> bool:
        """Whether the required groups have room. Optional ones come last, and leave without."""
        for holding in self.holdings.copy():
            if not holding.reserve(num_tokens):
                if not holding.pool.rule.optional:
                    return False
                self._let_go(holding)
                self.holdings.remove(holding)
        return True

    def _load(self, num_tokens: int) -> bool:
        """Starts loading the match, once it is known that the whole allocation will fit."""
        while self._reserve(num_tokens):
            holding = next((each for each in self.holdings if not each.loaded), None)
            if holding is None:
                return True
            try:
                if (failed := holding.load(num_tokens)) is not None:
                    self.cut(failed * self.chain.block_size, StopReason.LOAD_FAILED)
            except Exception:
                self.cut(0, StopReason.LOAD_FAILED)  # any block may be unfilled
                raise
            self._describe(self.lookup.cached_tokens, self.lookup.stop)
        return False

    def commit(self, num_tokens: int, num_optional_tokens: int, publish: bool) -> None:
        self.committed = True
        for holding in self.holdings:
            rule = holding.pool.rule
            count = num_optional_tokens if rule.optional else num_tokens
            if publish and count // self.chain.block_size > len(holding.written):
                holding.publish(count, self.chain.keys(count, rule.lookahead, len(holding.written)))
            if count > holding.length and holding.advance(count):
                self._allocation = None

    def release(self) -> None:
        for holding in self.holdings:
            self._let_go(holding)

    def _let_go(self, holding: Holding) -> None:
        if self.room and not self.stale:
            holding.finish()
        else:
            holding.abandon()


class Lease:
    """What `CacheManager.match` returns: one request's hold on its blocks, in every group.

    The blocks that it needs stay put until `CacheManager.release`.
    """

    def __init__(self, state: LeaseState) -> None:
        self._state = state

    @property
    def lookup(self) -> Lookup:
        """Where the reusable tokens were found. A cut or a failed load shortens it."""
        return self._state.lookup

    @property
    def cached_tokens(self) -> int:
        """How many leading tokens need no computing. Read it again after the first `allocate`."""
        return self._state.lookup.cached_tokens

    def boundary(self, position: int) -> int:
        """The last position at or before `position` at which a prefill chunk may end."""
        return self._state.boundary(position)
