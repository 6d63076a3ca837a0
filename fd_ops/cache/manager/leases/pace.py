"""Decode steps for many sequences at once, without a visit to their leases."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import NamedTuple, Protocol

import numpy as np

from fd_ops._native import Seats
from fd_ops.cache.manager.keys import KeyChain
from fd_ops.cache.manager.leases.holding import Holding
from fd_ops.cache.manager.leases.lanes import Filled, Ints, has_lane, new_lane
from fd_ops.cache.manager.pools.tiered_pool import TieredPool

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

    Each has a *seat*: a number under which `Seats` and each group's `Lane` note its steps. Its
    lease gets the tokens when they fill a block, and the rest in `write_back`. Seat 0 stands for
    every sequence without one.

    Attributes:
        ahead: the sequences lack the token of their next step.
        drafts: their optional groups are committed too.
        is_open: sequences can join it.
    """

    def __init__(self, groups: Groups, ahead: bool, drafts: bool) -> None:
        self.groups, self.ahead, self.drafts = groups, ahead, drafts
        self.seats = Seats(groups[0].block_size)
        self.lanes = {pool: new_lane(pool, self.seats) for pool in groups.values()}
        self.is_open = all(map(has_lane, self.lanes))
        self._moving = [lane for pool, lane in self.lanes.items() if self.commits(pool)]
        self._passing = [lane for lane in self._moving if not lane.pool.keeps_all]
        self._stateful = any(pool.rule.stateful for pool in self.lanes)
        self._seat_of: dict[Paced, int] = {}
        self._last_asked: tuple[Sequence[Paced], Seating] | None = None  # of `seating`

    def commits(self, pool: TieredPool) -> bool:
        return self.drafts or not pool.rule.optional

    def seating(self, sequences: Sequence[Paced]) -> Seating:
        if not self._last_asked or self._last_asked[0] != sequences:
            seats = map(self._seat_of.get, sequences, repeat(0))
            self._last_asked = sequences, seating_of(np.fromiter(seats, np.int64, len(sequences)))
        return self._last_asked[1]

    def length_of(self, sequence: Paced) -> int:
        return self.seats.length_of(self._seat_of.get(sequence, 0))

    def join(self, sequence: Paced, length: int) -> None:
        until = min(h.keeps_until() for h in sequence.holdings if self.commits(h.pool))
        chain = sequence.chain
        seat = self.seats.join(chain.hasher, length, until, sequence.room, chain.tenant.number)
        for holding in sequence.holdings:
            self.lanes[holding.pool].join(seat, holding, length)
        self._seat_of[sequence], self._last_asked = seat, None
        if not sequence.publishes:
            self.stop_publishing(sequence)

    def stop_publishing(self, sequence: Paced) -> None:
        self.seats.stop_publishing(self._seat_of[sequence])

    def write_back(self, sequence: Paced) -> None:
        seat = self._seat_of[sequence]
        length, published, sequence.room = self.seats.write_back(seat)
        sequence.latest = max(published, sequence.latest[0]), sequence.latest[1]
        for lane in self.lanes.values():
            lane.write_back_blocks(seat)
        for lane in self._moving:
            lane.write_back_commits(seat, length, published)

    def leave(self, sequence: Paced) -> None:
        self.write_back(sequence)
        seat, self._last_asked = self._seat_of.pop(sequence), None
        self.seats.leave(seat)
        for lane in self.lanes.values():
            lane.leave(seat)

    def commit(self, full: list[int], passed: list[int]) -> None:
        """For the seats that `Seats.step` has named: with a block to publish, and to give back."""
        filled = Filled(full, self.seats.keys_of(full))
        for lane in self._moving if full else ():
            lane.publish(filled)
        for lane in self._passing if passed else ():
            lane.give_back(passed)
        for lane in self._moving if full else ():
            lane.keep_latest(filled)
        if self._stateful:
            self.seats.go_on_in_copies(full)

    def grow(self, seats: list[int]) -> bool:
        """Gives each its next blocks, unless one might lack room or have to wait for a store."""
        needs = [(lane, some) for lane in self.lanes.values() if (some := lane.lacking(seats))]
        budget = self.groups[0].memory.device
        demands = {lane.pool.device: len(some) for lane, some in needs}
        if not budget.fits(demands) or any(k.pool.mover.may_lose(len(s)) for k, s in needs):
            return False
        budget.provide(demands)
        for lane, some in needs:
            lane.grow(some)
        self.seats.grow(seats)
        return True
