"""Decode steps for many sequences at once, without a visit to their leases."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fd_ops.cache.manager.keys import KeyChain
from fd_ops.cache.manager.leases.holding import Holding
from fd_ops.cache.manager.leases.lanes import Due, Ints, filled_by, has_lane, new_lane
from fd_ops.cache.manager.pools.tiered_pool import LONGEST, TieredPool

Groups = Mapping[int, TieredPool]  # by the place of their holdings in a lease


class Paced(Protocol):
    """What a pace needs of a lease."""

    chain: KeyChain
    holdings: tuple[Holding, ...]
    publishes: bool
    room: int
    latest: tuple[int, int]


class Seating(NamedTuple):
    """The seat of each row of a batch, and the rows that have none."""

    seats: Ints
    alone: list[int]


def seating_of(seats: Ints) -> Seating:
    return Seating(seats, (seats == 0).nonzero()[0].tolist())


class Pace:
    """The sequences that only `advance` has moved since one set of tables showed them.

    Each has a *seat*: a row of these arrays and of each group's `Lane`, where its steps are noted.
    Its lease gets the tokens when they fill a block, and the rest in `write_back`. Seat 0 stands
    for every sequence without one.

    Attributes:
        ahead: the sequences lack the token of their next step.
        drafts: their optional groups are committed too.
        is_open: sequences can join it.
    """

    def __init__(self, groups: Groups, ahead: bool, drafts: bool) -> None:
        self.groups, self.ahead, self.drafts = groups, ahead, drafts
        self.lanes = {pool: new_lane(pool) for pool in groups.values()}
        self.is_open = all(map(has_lane, self.lanes))
        self._moving = [lane for pool, lane in self.lanes.items() if self.commits(pool)]
        self._passing = [lane for lane in self._moving if not lane.pool.keeps_all]
        self._stateful = any(pool.rule.stateful for pool in self.lanes)
        self._block_size = groups[0].block_size
        self._seats: dict[Paced, int] = {}
        self._chains = np.empty(1, object)
        self._silent: set[int] = set()  # the seats that publish nothing
        self._vacant: list[int] = []
        self._last_asked: tuple[Sequence[Paced], Seating] | None = None  # of `seating`
        self._tokens = np.zeros(self._block_size, "<i4")  # a block for each seat
        self._set_numbers(np.zeros((7, 1), np.int64))
        self._keeps_until[0] = self._fills_at[0] = LONGEST

    def _set_numbers(self, numbers: Ints) -> None:
        self._numbers = numbers
        (
            self._lengths,  # that are committed
            self._published,  # the length at which it has last published a block here, or 0
            self._keeps_until,  # the length at which it gives a block back
            self._fills_at,  # the length at which it fills a block
            self._cursors,  # the end, in `_tokens`, of those that its lease lacks
            self._rooms,
            self._tenants,
        ) = numbers

    def commits(self, pool: TieredPool) -> bool:
        return self.drafts or not pool.rule.optional

    def seating(self, sequences: Sequence[Paced]) -> Seating:
        if not self._last_asked or self._last_asked[0] != sequences:
            seats = map(self._seats.get, sequences, repeat(0))
            self._last_asked = sequences, seating_of(np.fromiter(seats, np.int64, len(sequences)))
        return self._last_asked[1]

    def length_of(self, sequence: Paced) -> int:
        return self._lengths.item(self._seats.get(sequence, 0))

    def join(self, sequence: Paced, length: int) -> None:
        seat = self._vacant_seat()
        until = min(h.keeps_until() for h in sequence.holdings if self.commits(h.pool))
        chain, room, size = sequence.chain, sequence.room, self._block_size
        fills_at = length - length % size + size
        self._numbers[:, seat] = length, 0, until, fills_at, seat * size, room, chain.tenant.number
        for holding in sequence.holdings:
            self.lanes[holding.pool].join(seat, holding, length)
        self._seats[sequence], self._chains[seat], self._last_asked = seat, chain, None
        if not sequence.publishes:
            self.stop_publishing(sequence)

    def _vacant_seat(self) -> int:
        if not self._vacant:
            count = len(self._lengths)
            self._set_numbers(np.tile(self._numbers, 2))
            self._tokens = np.tile(self._tokens, 2)
            self._chains = np.append(self._chains, [None] * count)
            for lane in self.lanes.values():
                lane.resize(2 * count)
            self._vacant += range(count, 2 * count)
        return self._vacant.pop()

    def stop_publishing(self, sequence: Paced) -> None:
        self._silent.add(self._seats[sequence])

    def write_back(self, sequence: Paced) -> None:
        seat = self._seats[sequence]
        length, published, _, _, cursor, sequence.room, _ = self._numbers[:, seat].tolist()
        self._cursors[seat] = first = seat * self._block_size
        sequence.chain.packed += self._tokens.data[first:cursor]
        sequence.latest = max(published, sequence.latest[0]), sequence.latest[1]
        for lane in self._moving:
            lane.write_back(seat, length, published)

    def leave(self, sequence: Paced) -> None:
        self.write_back(sequence)
        self._vacant.append(seat := self._seats.pop(sequence))
        self._chains[seat] = self._last_asked = None
        self._silent.discard(seat)
        for lane in self.lanes.values():
            lane.leave(seat)

    def step(self, seats: Ints, tokens: NDArray[np.int32]) -> tuple[Ints, Ints, Ints]:
        """Notes a token for each seat.

        Returns their lengths, and the rows that have filled a block, and that have passed one.
        """
        cursors, lengths = self._cursors[seats], self._lengths[seats] + 1
        self._tokens[cursors] = tokens
        self._cursors[seats], self._lengths[seats] = cursors + 1, lengths
        self._cursors[0] = self._lengths[0] = 0
        filled = (lengths >= self._fills_at[seats]).nonzero()[0]
        return lengths, filled, (lengths >= self._keeps_until[seats]).nonzero()[0]

    def commit(self, full: Due, passed: Due) -> None:
        """For those that `step` has named."""
        self._hand_over_tokens(full.seats)
        self._fills_at[full.seats] = full.lengths + self._block_size
        due = self._publishing(full)
        filled = filled_by(due, chains := self._chains[due.seats].tolist())
        self._published[due.seats] = due.lengths
        for lane in self._moving if chains else ():
            lane.publish(filled)
        self._keeps_until[passed.seats] = LONGEST
        for lane in self._passing if len(passed.seats) else ():
            lane.give_back(passed, self._keeps_until)
        for lane in self._moving if chains else ():
            lane.keep_latest(filled)
        for lane in self.lanes.values():
            lane.move_on(full.seats)
        if self._stateful:  # they go on in copies, whose sources the next commit gives back
            self._rooms[due.seats], self._keeps_until[due.seats] = due.lengths, 0

    def _publishing(self, due: Due) -> Due:
        if not self._silent:
            return due
        return due.where(np.array([seat not in self._silent for seat in due.seats.tolist()], bool))

    def _hand_over_tokens(self, seats: Ints) -> None:
        chains = self._chains[seats].tolist()
        tokens, cursors = self._tokens.data, self._cursors[seats].tolist()
        self._cursors[seats] = firsts = seats * self._block_size
        for chain, first, cursor in zip(chains, firsts.tolist(), cursors, strict=True):
            chain.packed += tokens[first:cursor]

    def lack_room(self, due: Due) -> NDArray[np.bool_]:
        """Which of them may have none for their next token. All without a seat may."""
        return due.lengths >= self._rooms[due.seats]

    def grow(self, due: Due) -> bool:
        """Gives each its next blocks, unless one might lack room or have to wait for a store."""
        needs = [(lane, s) for lane in self.lanes.values() if len(s := lane.full_among(due))]
        budget = self.groups[0].memory.device
        demands = {lane.pool.device: len(seats) for lane, seats in needs}
        if not budget.fits(demands) or any(k.pool.mover.may_lose(len(s)) for k, s in needs):
            return False
        budget.provide(demands)
        for lane, seats in needs:
            lane.grow(seats, lane.pool.take(len(seats), self._tenants[seats]))
        self._rooms[due.seats] += self._block_size
        return True
