"""What one group does when the sequences of a `Pace` fill a block or leave one behind.

A lane does for many holdings at once what each would do in `commit` and `allocate`. It keeps their
numbers in arrays, by seat, and a holding lags until `write_back`. Only new blocks reach it at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fd_ops.cache.batch import BlockCopy
from fd_ops.cache.manager.keys import KeyChain
from fd_ops.cache.manager.leases.tails import StateHolding, TailHolding
from fd_ops.cache.manager.pools.tiered_pool import TieredPool
from fd_ops.cache.manager.results import NO_BLOCK
from fd_ops.cache.manager.tenants import salted

Ints = NDArray[np.int64]


class Due(NamedTuple):
    """Some sequences, and the lengths that they have reached."""

    seats: Ints
    lengths: Ints

    def where(self, chosen: NDArray[np.bool_] | Ints) -> Due:
        return Due(self.seats[chosen], self.lengths[chosen])


class Filled(NamedTuple):
    """Sequences that have filled a block, and its key in each."""

    due: Due
    chains: list[KeyChain]
    keys: list[bytes]


def filled_by(due: Due, chains: list[KeyChain]) -> Filled:
    pairs = zip(chains, due.lengths.tolist(), strict=True)
    return Filled(due, chains, [chain.key_at(length) for chain, length in pairs])


class Lane:
    """A sequence's *live* block is the one that its next token is written to.

    Once that is full, the next comes from its *reserve* of blocks that were allocated early.
    Without one it has `NO_BLOCK` until `grow`.
    """

    def __init__(self, pool: TieredPool) -> None:
        self.pool = pool
        self.starts, self.live = np.zeros((2, 1), np.int64)
        self._joined = np.zeros(1, bool)
        self._holdings: dict[int, Any] = {}
        self._tables = np.empty(1, object)  # their `blocks`
        self._reserves: dict[int, Iterator[int]] = {}

    def resize(self, num_seats: int) -> None:
        self.starts = np.resize(self.starts, num_seats)
        self.live = np.resize(self.live, num_seats)
        self._tables = np.append(self._tables, [None] * (num_seats - len(self._tables)))
        self._joined = np.pad(self._joined, (0, num_seats - len(self._joined)))

    def join(self, seat: int, holding: Any, length: int) -> None:
        self._holdings[seat], self._tables[seat] = holding, holding.blocks
        self.starts[seat], self._joined[seat] = holding.start, True
        self.live[seat], *reserve = holding.blocks_from(length)
        if reserve:
            self._reserves[seat] = iter(reserve)

    def write_back(self, seat: int, length: int, published: int) -> None:
        if holding := self._holdings.get(seat):
            holding.length = length
            holding.start_at(self.starts.item(seat))
            written, lookahead = holding.written, self.pool.rule.lookahead
            written += holding.chain.keys(published, lookahead, len(written))

    def leave(self, seat: int) -> None:
        if self._holdings.pop(seat, None):
            self._reserves.pop(seat, None)
            self._tables[seat], self._joined[seat] = None, False

    def _own(self, due: Due) -> Due:
        """A sequence may run without an optional group."""
        return due.where(self._joined[due.seats]) if self.pool.rule.optional else due

    def publish(self, filled: Filled) -> None:
        pool = self.pool
        if pool.rule.optional or pool.rule.lookahead:
            filled = self._with_own_keys(self._own(filled.due))
        keys, blocks = filled.keys, self._publish(filled, spare=False)
        salts = [chain.tenant.stored_salt_id for chain in filled.chains]
        pool.mover.save(list(map(salted, keys, salts)) if any(salts) else keys, blocks)

    def _with_own_keys(self, due: Due) -> Filled:
        chains = [self._holdings[seat].chain for seat in due.seats.tolist()]
        pairs, lookahead = zip(chains, due.lengths.tolist(), strict=True), self.pool.rule.lookahead
        keys = [chain.keys(n, lookahead, n // chain.block_size - 1)[0] for chain, n in pairs]
        return Filled(due, chains, keys)

    def _publish(self, filled: Filled, spare: bool) -> list[int]:
        """Makes their live blocks findable, and returns them."""
        if self.pool.journal:
            positions = (filled.due.lengths // self.pool.block_size - 1).tolist()
            self.pool.journal.describe_each([*zip(filled.chains, positions, strict=True)])
        self.pool.publish(filled.keys, blocks := self.live[filled.due.seats].tolist(), spare)
        return blocks

    def give_back(self, due: Due, keeps_until: Ints) -> None:
        """Lowers `keeps_until`, by seat, to when it next has a block to give back."""
        seats, lengths = self._own(due)
        olds, starts = self.starts[seats].tolist(), self.pool.first_blocks(lengths.tolist())
        self.starts[seats] = starts
        self.pool.device.release_ranges(self._tables[seats].tolist(), (olds, starts))
        passed_at = np.fromiter(map(self.pool.passed_at, starts), np.int64, len(starts))
        keeps_until[seats] = np.minimum(keeps_until[seats], passed_at)

    def keep_latest(self, filled: Filled) -> None:
        """Follows `publish` and `give_back`."""

    def move_on(self, seats: Ints) -> None:
        """Their live blocks are full."""
        self.live[seats] = NO_BLOCK
        for seat in self._reserves.keys() & seats.tolist() if self._reserves else ():
            self.live[seat] = next(self._reserves[seat], NO_BLOCK)

    def full_among(self, due: Due) -> Ints:
        """Of sequences that lack room in some group, the seats that need a block in this one."""
        seats = self._own(due).seats
        return seats[self.live[seats] == NO_BLOCK] if self._reserves else seats

    def grow(self, seats: Ints, blocks: list[int]) -> None:
        self.live[seats] = blocks
        for table, block in zip(self._tables[seats].tolist(), blocks, strict=True):
            table.append(block)


class TailLane(Lane):
    """It moves the first of each holding's latest tails."""

    def __init__(self, pool: TieredPool) -> None:
        super().__init__(pool)
        self._tail_starts, self._tail_stops = np.zeros((2, 1), np.int64)

    def resize(self, num_seats: int) -> None:
        super().resize(num_seats)
        self._tail_starts = np.resize(self._tail_starts, num_seats)
        self._tail_stops = np.resize(self._tail_stops, num_seats)

    def join(self, seat: int, holding: TailHolding, length: int) -> None:
        super().join(seat, holding, length)
        self._tail_starts[seat], self._tail_stops[seat] = holding.latest[0]

    def write_back(self, seat: int, length: int, published: int) -> None:
        super().write_back(seat, length, published)
        self._holdings[seat].latest[0] = self._tail_starts.item(seat), self._tail_stops.item(seat)

    def publish(self, filled: Filled) -> None:
        self._publish(filled, spare=True)

    def keep_latest(self, filled: Filled) -> None:
        """A tail starts where `give_back` has stopped."""
        seats, lengths = filled.due
        self._move_tails(filled, self.starts[seats], lengths // self.pool.block_size)

    def _move_tails(self, filled: Filled, starts: Ints, stops: Ints) -> None:
        seats, keys = filled.due.seats, [chain.known for chain in filled.chains]
        old = self._tail_starts[seats].tolist(), self._tail_stops[seats].tolist()
        self._tail_starts[seats], self._tail_stops[seats] = starts, stops
        self.pool.device.move_tails(keys, old, (starts.tolist(), stops.tolist()))


class StateLane(TailLane):
    """A source is the checkpoint that a live block is copied from, until the next commit."""

    def __init__(self, pool: TieredPool) -> None:
        super().__init__(pool)
        self._sources = np.full(1, NO_BLOCK)

    def resize(self, num_seats: int) -> None:
        super().resize(num_seats)
        self._sources = np.resize(self._sources, num_seats)

    def join(self, seat: int, holding: Any, length: int) -> None:
        super().join(seat, holding, length)
        self._sources[seat] = holding.source

    def write_back(self, seat: int, length: int, published: int) -> None:
        super().write_back(seat, length, published)
        holding: StateHolding = self._holdings[seat]
        holding.resume_in(self.live.item(seat), self._sources.item(seat))

    def publish(self, filled: Filled) -> None:
        """Not before the last source is given back."""

    def give_back(self, due: Due, keeps_until: Ints) -> None:
        self.pool.give_back(self._sources[due.seats].tolist())
        self._sources[due.seats] = NO_BLOCK

    def keep_latest(self, filled: Filled) -> None:
        """A live block becomes a checkpoint, unless that has a twin."""
        seats, lengths = filled.due
        live = self._publish(filled, spare=True)
        found = self.pool.device.index.find_each(filled.keys)
        kept = seats if found == live else seats[np.equal(found, live)]
        self._sources[kept], self.live[kept] = self.live[kept], NO_BLOCK
        stops = lengths // self.pool.block_size
        self._move_tails(filled, stops - 1, stops)

    def move_on(self, seats: Ints) -> None:
        """A state is never full."""

    def full_among(self, due: Due) -> Ints:
        return due.seats[self.live[due.seats] == NO_BLOCK]

    def grow(self, seats: Ints, blocks: list[int]) -> None:
        self.live[seats] = blocks
        self.pool.mover.wait()  # as for `Holding.new_copies`

    def copies(self, seats: Ints) -> list[BlockCopy]:
        seats = seats[self._sources[seats] != NO_BLOCK]
        pairs = zip(self._sources[seats].tolist(), self.live[seats].tolist(), strict=True)
        return list(map(tuple.__new__, repeat(BlockCopy), pairs))  # `_make`, in half the time


def new_lane(pool: TieredPool) -> Lane:
    return (StateLane if pool.rule.stateful else TailLane if pool.rule.span else Lane)(pool)


def has_lane(pool: TieredPool) -> bool:
    """A group with tails that can lag behind the model's has none. No built-in rule makes one."""
    rule = pool.rule
    return not ((rule.span or rule.stateful) and (rule.optional or rule.lookahead))
