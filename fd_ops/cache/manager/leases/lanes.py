"""What one group does when the sequences of a `Pace` fill a block or leave one behind.

A lane does for many holdings at once what each would do in `commit` and `allocate`. It keeps their
numbers in arrays, by seat, and a holding lags until `write_back`. Only its `blocks` stay current.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fd_ops.cache.batch import BlockCopy
from fd_ops.cache.manager.keys import KeyChain
from fd_ops.cache.manager.leases.tails import StateHolding, TailHolding, move_tails
from fd_ops.cache.manager.pools.tiered_pool import LONGEST, TieredPool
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
    """Sequences that have filled a block: its position and its key in each."""

    due: Due
    chains: list[KeyChain]
    positions: list[int]
    keys: list[bytes]


def filled_by(due: Due, chains: list[KeyChain], block_size: int, lookahead: int = 0) -> Filled:
    positions = (due.lengths // block_size - 1).tolist()
    pairs = zip(chains, positions, strict=True)
    return Filled(due, chains, positions, [chain.key(at, lookahead) for chain, at in pairs])


class Lane:
    def __init__(self, pool: TieredPool) -> None:
        self.pool = pool
        self.starts = np.zeros(1, np.int64)
        self._rooms = np.full(1, LONGEST)  # in tokens. A seat without this group never lacks any.
        self._holdings: dict[int, Any] = {}
        self._tables: dict[int, array[int]] = {}  # their `blocks`

    def resize(self, num_seats: int) -> None:
        self.starts = np.resize(self.starts, num_seats)
        self._rooms = np.append(self._rooms, [LONGEST] * (num_seats - len(self._rooms)))

    def join(self, seat: int, holding: Any) -> None:
        self._holdings[seat], self._tables[seat] = holding, holding.blocks
        self.starts[seat] = holding.start
        self._rooms[seat] = len(holding.blocks) * self.pool.block_size

    def write_back(self, seat: int, length: int, published: int) -> None:
        if holding := self._holdings.get(seat):
            holding.length, holding.start = length, self.starts.item(seat)
            written, lookahead = holding.written, self.pool.rule.lookahead
            written += holding.chain.keys(published, lookahead, len(written))

    def leave(self, seat: int) -> None:
        if self._holdings.pop(seat, None):
            del self._tables[seat]
            self._rooms[seat] = LONGEST

    def _tables_of(self, seats: Ints) -> Iterator[array[int]]:
        return map(self._tables.__getitem__, seats.tolist())

    def blocks_at(self, seats: Ints, positions: list[int]) -> list[int]:
        return [table[at] for table, at in zip(self._tables_of(seats), positions, strict=True)]

    def _own(self, due: Due) -> Due:
        """A sequence may run without an optional group."""
        return due.where(self._rooms[due.seats] < LONGEST) if self.pool.rule.optional else due

    def publish(self, filled: Filled) -> None:
        pool = self.pool
        if pool.rule.optional or pool.rule.lookahead:
            due = self._own(filled.due)
            chains = [self._holdings[seat].chain for seat in due.seats.tolist()]
            filled = filled_by(due, chains, pool.block_size, pool.rule.lookahead)
        keys, blocks = filled.keys, self.blocks_at(filled.due.seats, filled.positions)
        self._publish(filled, blocks, spare=False)
        salts = [chain.tenant.stored_salt_id for chain in filled.chains]
        pool.mover.save(list(map(salted, keys, salts)) if any(salts) else keys, blocks)

    def _publish(self, filled: Filled, blocks: list[int], spare: bool) -> None:
        if self.pool.journal:
            self.pool.journal.describe_each([*zip(filled.chains, filled.positions, strict=True)])
        self.pool.publish(filled.keys, blocks, spare)

    def give_back(self, due: Due, keeps_until: Ints) -> None:
        """Lowers `keeps_until`, by seat, to when it next has a block to give back."""
        (seats, lengths), behind = self._own(due), []
        olds, starts = self.starts[seats].tolist(), self.pool.first_blocks(lengths.tolist())
        for table, position, start in zip(self._tables_of(seats), olds, starts, strict=True):
            while position < start:
                behind.append(table[position])
                table[position] = NO_BLOCK
                position += 1
        self.starts[seats] = starts
        self.pool.give_back(behind)
        keeps_until[seats] = np.minimum(keeps_until[seats], [*map(self.pool.passed_at, starts)])

    def keep_latest(self, filled: Filled) -> None:
        """Follows `publish` and `give_back`."""

    def full_among(self, due: Due) -> Ints:
        """The seats that need a block for their next token."""
        return due.seats[self._rooms[due.seats] <= due.lengths]

    def grow(self, seats: Ints, blocks: list[int]) -> None:
        for table, block in zip(self._tables_of(seats), blocks, strict=True):
            table.append(block)
        self._rooms[seats] += self.pool.block_size


class TailLane(Lane):
    """It moves the first of each holding's latest tails."""

    def __init__(self, pool: TieredPool) -> None:
        super().__init__(pool)
        self._tail_starts, self._tail_stops = np.zeros((2, 1), np.int64)

    def resize(self, num_seats: int) -> None:
        super().resize(num_seats)
        self._tail_starts = np.resize(self._tail_starts, num_seats)
        self._tail_stops = np.resize(self._tail_stops, num_seats)

    def join(self, seat: int, holding: TailHolding) -> None:
        super().join(seat, holding)
        self._tail_starts[seat], self._tail_stops[seat] = holding.latest[0]

    def write_back(self, seat: int, length: int, published: int) -> None:
        super().write_back(seat, length, published)
        self._holdings[seat].latest[0] = self._tail_starts.item(seat), self._tail_stops.item(seat)

    def publish(self, filled: Filled) -> None:
        self._publish(filled, self.blocks_at(filled.due.seats, filled.positions), spare=True)

    def keep_latest(self, filled: Filled) -> None:
        seats, lengths = filled.due
        old = self._tail_starts[seats].tolist(), self._tail_stops[seats].tolist()
        self._tail_starts[seats] = starts = self.pool.first_blocks(lengths.tolist())
        self._tail_stops[seats] = stops = lengths // self.pool.block_size
        keys = [chain.known for chain in filled.chains]
        move_tails(self.pool, zip(keys, *old, starts, stops.tolist(), strict=True))


class StateLane(TailLane):
    """A source is the checkpoint that a live block is copied from, until the next commit."""

    def __init__(self, pool: TieredPool) -> None:
        super().__init__(pool)
        self.live, self._sources = np.full((2, 1), NO_BLOCK, np.int32)

    def resize(self, num_seats: int) -> None:
        super().resize(num_seats)
        self.live = np.resize(self.live, num_seats)
        self._sources = np.resize(self._sources, num_seats)

    def join(self, seat: int, holding: Any) -> None:
        super().join(seat, holding)
        self.live[seat], self._sources[seat] = holding.live, holding.source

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
        seats = filled.due.seats
        self._publish(filled, (live := self.live[seats]).tolist(), spare=True)
        kept = seats[live == self.pool.device.index.find_each(filled.keys)]
        self._sources[kept], self.live[kept] = self.live[kept], NO_BLOCK
        super().keep_latest(filled)

    def full_among(self, due: Due) -> Ints:
        return due.seats[self.live[due.seats] == NO_BLOCK]

    def grow(self, seats: Ints, blocks: list[int]) -> None:
        self.live[seats] = blocks
        self.pool.mover.wait()  # as for `Holding.new_copies`

    def copies(self, seats: Ints) -> list[BlockCopy]:
        seats = seats[self._sources[seats] != NO_BLOCK]
        return list(map(BlockCopy, self._sources[seats].tolist(), self.live[seats].tolist()))


def new_lane(pool: TieredPool) -> Lane:
    return (StateLane if pool.rule.stateful else TailLane if pool.rule.span else Lane)(pool)


def has_lane(pool: TieredPool) -> bool:
    """A group with tails that can lag behind the model's has none. No built-in rule makes one."""
    rule = pool.rule
    return not ((rule.span or rule.stateful) and (rule.optional or rule.lookahead))
