"""One request's hold on the cache."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence

from fd_ops.cache.manager.keys import KeyChain
from fd_ops.cache.manager.leases.holding import Holding
from fd_ops.cache.manager.leases.pace import Pace
from fd_ops.cache.manager.leases.search import Match, Search, describe, longest_for_all
from fd_ops.cache.manager.leases.tails import StateHolding, TailHolding, new_holding
from fd_ops.cache.manager.pools.budget import Arena, Budget, Memory, Use
from fd_ops.cache.manager.pools.pool import BlockPool
from fd_ops.cache.manager.results import Allocation, Lookup, StopReason, allocation_of
from fd_ops.cache.manager.retention import Retention
from fd_ops.runtime.scalars import check_integer

# Chat templates open an answer with a few tokens, such as "<think>", which the next turn lacks.
_OPENING_TOKENS = 8
_NO_MATCH = Lookup(stop=StopReason.NEVER_SEEN)


class LeaseState:
    """A sequence's holdings, one for each group that it runs with, kept in step.

    Only the manager touches it, under its lock.
    """

    def __init__(self, chain: KeyChain, memory: Memory, retention: Retention) -> None:
        self.chain = chain
        self.lookup = _NO_MATCH
        self.holdings: tuple[Holding, ...] = ()
        self.prompt_tokens = len(chain)
        self.running = False  # it has been given blocks, and not cut since
        self.room = 0  # tokens that it may write without another allocation
        self.committed = False
        self.counted = False  # its lookup is in the manager's totals
        self.publishes = retention.cache  # until a reset or a purge
        self.stale = False  # the manager was reset while it ran, or its salt was purged
        self.batched = 0  # the end of the last batch, which the states may have reached
        self.pace: Pace | None = None  # with one, it and its holdings lag until `leave_pace`
        self._memory, self._retention = memory, retention
        self._branches: Sequence[int] = ()  # lengths at which other prompts have parted from this
        self.states: Sequence[StateHolding] = ()
        self.tails: Sequence[TailHolding] = ()  # states too
        # The last length at which it can be resumed, and the last with drafts too if they lag.
        self.latest = 0, 0
        self._drafted = 0  # the end of the allocation, if that has tokens which may be rejected
        self._regrouped = False  # `holdings` has changed since the last commit
        self._stuck = False  # it is the only lease, and its own blocks leave it no room
        self._allocation: Allocation | None = None  # while the tables are unchanged

    def match(self, found: Match, branches: Iterable[int]) -> None:
        self._hold([new_holding(search.pool, search.keys) for search in found.searches])
        self._branches = list(branches)
        self._resume_at(found.length, found.searches, found.stop)

    def _hold(self, holdings: list[Holding]) -> None:
        self.holdings, self._regrouped = tuple(holdings), True
        for holding in holdings:
            holding.chain = self.chain
        self.tails = tuple(holding for holding in holdings if isinstance(holding, TailHolding))
        self.states = tuple(holding for holding in holdings if isinstance(holding, StateHolding))

    def cut(self, num_tokens: int, reason: StopReason) -> None:
        """Shortens the match to a length of at most `num_tokens` at which all groups can resume."""
        searches, num_tokens = self._searches(), 0 if self.chain.tenant.purged else num_tokens
        length = longest_for_all(searches, num_tokens, self.chain.boundary)
        in_image = self.chain.boundary(num_tokens) < num_tokens
        self._resume_at(length, searches, StopReason.IMAGE if in_image else reason)

    def _searches(self) -> list[Search]:
        return [holding.search() for holding in self.holdings]

    def _resume_at(self, num_tokens: int, searches: list[Search], stop: StopReason) -> None:
        self.running, self.batched = False, 0
        self.void(room=0)
        for holding, search in zip(self.holdings, searches, strict=True):
            holding.resume_at(num_tokens, search)
        self._describe(num_tokens, stop)

    def _describe(self, num_tokens: int, stop: StopReason) -> None:
        self.lookup = describe({h.pool: h.tiers for h in self.holdings}, num_tokens, stop)

    def void(self, room: int) -> None:
        """The tables have changed."""
        self.room, self._allocation = room, None

    @property
    def length(self) -> int:
        pace = self.pace  # another thread may end it meanwhile
        return max(pace.length_of(self) if pace else 0, self.holdings[0].length)

    def checkpoints(self) -> list[int]:
        """The lengths after the match at which other requests are likely to resume."""
        if not self.publishes or not self.tails:
            return []
        # The same prompt again can hit all but its last token, and a longer one all of it.
        opening = min(_OPENING_TOKENS, self.chain.block_size // 4)
        ends = (max(0, self.prompt_tokens - dropped) for dropped in (opening, 1, 0))
        lengths = set(map(self._aligned, (*self._branches, *ends)))
        return sorted(length for length in lengths if length > self.lookup.cached_tokens)

    def _aligned(self, position: int) -> int:
        """The last block boundary, up to `position`, at which a step may end."""
        size = self.chain.block_size
        while (aligned := self.chain.boundary(position - position % size)) < position:
            position = aligned
        return position

    def step_end(self, limit: int) -> int:
        limit, length = self.chain.boundary(limit), self.length
        if not self.states or not self.publishes or limit <= length + 1:
            return limit
        stops = (*self.checkpoints(), self._aligned(limit))
        return min([limit, *(stop for stop in stops if stop > length)])

    def plan_step(self, end: int) -> None:
        self._drafted, self.batched = 0, end

    def allocate(self, num_tokens: int, remote: bool) -> Allocation | None:
        size, self._stuck = self.chain.block_size, False
        if self.states:
            self._drafted = num_tokens if num_tokens > len(self.chain) else 0
        if self._allocation is not None and self.room - size < num_tokens <= self.room:
            return self._allocation  # as in most steps of decoding
        num_tokens = max(num_tokens, self.lookup.cached_tokens)
        # A sender has the tail at the last block boundary, even after the longest possible hit.
        skipped = min(num_tokens, (self.prompt_tokens - 1) // size * size) if remote else 0
        for holding in self.holdings:
            holding.skip_to(skipped)
        if not (self._reserve(num_tokens) if self.running else self._load(num_tokens)):
            return None
        self.void(self.room)
        for holding in self.holdings:
            holding.grow(num_tokens)
        copies = {h.pool.name: c for h in self.holdings if not remote and (c := h.new_copies())}
        # Only now, so that an allocation that raised can be made again.
        if not self.running:
            self.running = True
            self._await_first_tails()
        self.room = min(holding.room(max(num_tokens, self.room)) for holding in self.holdings)
        tables = {holding.pool.name: holding.table[:] for holding in self.holdings}
        if remote:
            return allocation_of(tables, {})
        for holding in self.holdings:
            holding.copy_reported = True
        self._allocation = allocation_of(tables, {})
        return allocation_of(tables, copies) if copies else self._allocation

    def _await_first_tails(self) -> None:
        if self.tails and self.publishes:
            lengths = [self._aligned(self.lookup.cached_tokens), *self.checkpoints()]
            for holding in self.tails:
                holding.await_early_tails(lengths)

    def _reserve(self, num_tokens: int) -> bool:
        """Whether the required groups have room. Optional ones come last, and leave without."""
        joined = [holding for holding in self.holdings if not holding.pool.rule.optional]
        if (demands := self._fit(joined, num_tokens)) is None:
            return False
        for holding in self.holdings[len(joined) :]:
            if (more := self._fit([*joined, holding], num_tokens)) is None:
                self._drop(holding)
            else:
                joined, demands = [*joined, holding], more
        self._memory.device.provide(demands)
        return True

    def _drop(self, holding: Holding) -> None:
        self._let_go([holding])
        self._hold([other for other in self.holdings if other is not holding])
        self.void(self.room)

    def _fit(self, holdings: list[Holding], num_tokens: int) -> dict[BlockPool, int] | None:
        """The blocks that these holdings need, if there is room for them.

        Where there is none for a copy, and no other reader, the original is taken out of the cache.
        """
        budget = self._memory.device
        demands = {holding.pool.device: holding.demand(num_tokens) for holding in holdings}
        if budget.fits(demands):
            return demands
        seizable = [holding for holding in holdings if holding.sole_reader]
        seizable.sort(
            key=lambda each: demands[each.pool.device] <= each.pool.device.ledger.available
        )
        for count, holding in enumerate(seizable, 1):
            demands[holding.pool.device] -= 1
            if budget.fits(demands):
                for each in seizable[:count]:
                    each.seize()
                return demands
        return None

    def _load(self, num_tokens: int) -> bool:
        """Starts loading the match, once it is known that the whole allocation will fit."""
        while self._reserve(num_tokens):
            holding = next((each for each in self.holdings if not each.loaded), None)
            if holding is None:
                return True
            try:
                holding.load(num_tokens)
            except Exception:
                self.cut(0, StopReason.LOAD_FAILED)  # any block may be unfilled
                raise
        return False

    def give_way(self, num_tokens: int) -> bool:
        """For the only lease of a shared budget: lets go of something that is in its own way.

        That is its optional groups, and then a match that is strewn over too many slabs. A running
        sequence cannot let go of its blocks, so they are evicted when it is released. Or it would
        match them again, and be stuck for ever.
        """
        budget = self._memory.device
        required = [holding for holding in self.holdings if not holding.pool.rule.optional]
        blocks = {
            holding.pool.device: holding.pool.device.usage().held + holding.demand(num_tokens)
            for holding in required
        }
        if not isinstance(budget, Arena) or not budget.could_hold(blocks):
            return False
        if len(required) < len(self.holdings):
            self._drop(self.holdings[-1])
            return True
        self._stuck = self.running
        if self.running or not self.length:
            return False
        self.cut(0, StopReason.EVICTED)
        budget.reclaim()
        return True

    def step_done(self, pace: Pace) -> int:
        """The length that `advance` is to commit, if a step can have written so many tokens."""
        self.leave_pace()
        end = max(len(self.chain), self.length + pace.ahead)
        reached = max(self.length, min(self.batched, self.room))
        if end > reached:
            raise ValueError(
                f"advance would commit {end} tokens of a sequence, but its batches and "
                f"commits reach only {reached}: allocate the rest, and give it in prefills"
            )
        return end

    def join(self, pace: Pace, end: int) -> None:
        """It is in a batch with this end, and takes a seat unless its next commits need more."""
        self.plan_step(end)
        full = self.length // self.chain.block_size if self.publishes else 0
        moving = [holding for holding in self.holdings if pace.commits(holding.pool)]
        lookahead = 0 if pace.ahead else 1  # the tokens that are known beyond a commit
        behind = any(len(h.written) < full or h.pool.rule.lookahead > lookahead for h in moving)
        copying = any(h.copies and not h.pool.rule.stateful for h in self.holdings)
        if behind or copying or self._regrouped or not pace.is_open:
            return
        # A pace moves only the first tail. Drafts either stay where they are, or need no second.
        last = self.latest[0]
        lagging = len(moving) < len(self.holdings)
        self._await_latest(last, self._with_drafts(last) if lagging else 0)
        pace.join(self, end - 1)
        self.pace, self._allocation = pace, None

    def leave_pace(self) -> None:
        if pace := self.pace:
            pace.leave(self)
            self.pace, self.batched = None, self.holdings[0].length + 1

    def go_stale(self) -> None:
        """The manager is reset, or its salt is purged."""
        self.stale, self.publishes = True, False
        if self.pace:
            self.pace.stop_publishing(self)

    def miss_step(self) -> None:
        """It is not in the batch that its pace has noted."""
        if self.pace:
            self.leave_pace()
            self.batched = self.length

    def check_written(self, name: str, count: int) -> None:
        check_integer(count, name)
        if not self.room or count > self.room:
            raise ValueError(f"{name} is {count}, but room is allocated for {self.room} tokens")
        if count > len(self.chain):
            raise ValueError(
                f"{name} is {count}, but the sequence has {len(self.chain)} tokens; "
                "append generated tokens before committing them"
            )

    def commit(self, num_tokens: int, num_optional_tokens: int) -> None:
        size, stepped = self.chain.block_size, num_tokens > self.holdings[0].length
        self.committed, self._regrouped = True, False
        for holding in self.holdings:
            rule = holding.pool.rule
            count = num_optional_tokens if rule.optional else num_tokens
            if self.publishes and count // size > len(holding.written):
                holding.publish(self.chain.keys(count, rule.lookahead, len(holding.written)))
            if count > holding.length:
                if holding.advance(count):
                    self.void(self.room)
            elif stepped:
                holding.drop_copy_source()
        if self.tails and self.publishes:
            self._keep_latest(self.holdings[0].length, stepped)

    def _keep_latest(self, length: int, stepped: bool) -> None:
        last = length - length % self.chain.block_size
        if self.states and stepped and last == length >= max(self._drafted, self.batched):
            for state in self.states:
                state.checkpoint()
            self.void(room=length)
        elif self.states:
            last = self.latest[0]
        drafted = self._with_drafts(last)
        self._await_latest(last, drafted if drafted < last or self.latest[1] else 0)

    def _with_drafts(self, last: int) -> int:
        """The last length, up to this one, at which all its groups can be resumed."""
        written = min(len(holding.written) for holding in self.holdings) * self.chain.block_size
        if self.states and written < last:
            return max(length for length in (0, *self.latest) if length <= written)
        return min(last, written)

    def _await_latest(self, last: int, drafted: int) -> None:
        if self.publishes and (last, drafted) != self.latest:
            self.latest = last, drafted
            for holding in self.tails:
                holding.await_latest(self.latest)

    def fork(self) -> LeaseState:
        self.void(room=0)
        child = copy.copy(self)
        child.chain = self.chain.copy()
        child.void(room=0)
        child._stuck = False
        # An entry that depends on a token still to come cannot be shared.
        known = len(self.chain)
        child._hold([h.fork(min(h.length, known - h.pool.rule.lookahead)) for h in self.holdings])
        return child

    def release(self) -> None:
        self._let_go(self.holdings)
        if self._stuck and isinstance(self._memory.device, Arena):
            self._memory.device.reclaim()

    def _let_go(self, holdings: Sequence[Holding]) -> None:
        if not self.running or self.stale:
            for holding in holdings:
                holding.abandon()
            return
        uses = {holding.pool: holding.use() for holding in holdings}
        self._record(self._memory.device, {pool.device: use for pool, use in uses.items()})
        self._record(self._memory.host, {pool.host: use for pool, use in uses.items()})
        for holding in holdings:
            holding.pool.mover.refresh(self.chain.tenant.marked(uses[holding.pool].keys))
            holding.finish()

    def _record(self, budget: Budget, uses: dict[BlockPool, Use]) -> None:
        budget.record(uses)
        if self._retention._lifetime:
            budget.pin(uses, self._retention, self.chain.tenant.number)
