"""What one group does when the sequences of a `Pace` fill a block or leave one behind.

A lane does for many holdings at once what each would do in `commit` and `allocate`. It keeps their
blocks by seat, and a holding lags until it is written back.
"""

from abc import abstractmethod
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fd_ops._native import Seats, StateBlocks, TableBlocks, Tails
from fd_ops.cache.batch import BlockCopy
from fd_ops.cache.manager.keys import KeyChain
from fd_ops.cache.manager.leases.tails import StateHolding, TailHolding
from fd_ops.cache.manager.pools.tiered_pool import TieredPool
from fd_ops.cache.manager.tenants import salted

Ints = NDArray[np.int64]


class Filled(NamedTuple):
    """Sequences that have filled a block, and its key in each."""

    seats: list[int]
    keys: list[bytes]


class Lane:  # not an ABC, whose `isinstance` is slow
    blocks: TableBlocks | StateBlocks

    def __init__(self, pool: TieredPool, seats: Seats) -> None:
        self.pool, self._seats = pool, seats
        self._holdings: dict[int, Any] = {}

    def join(self, seat: int, holding: Any, length: int) -> None:
        self._holdings[seat] = holding

    @abstractmethod
    def write_back_blocks(self, seat: int) -> None: ...

    def write_back_commits(self, seat: int, length: int, published: int) -> None:
        if holding := self._holdings.get(seat):
            holding.length = length
            written, lookahead = holding.written, self.pool.rule.lookahead
            written += holding.chain.keys(published, lookahead, len(written))

    def leave(self, seat: int) -> None:
        self._holdings.pop(seat, None)

    def _own(self, seats: list[int]) -> list[int]:
        """A sequence may run without an optional group."""
        return [s for s in seats if s in self._holdings] if self.pool.rule.optional else seats

    @abstractmethod
    def publish(self, filled: Filled) -> None: ...

    def _publish(self, filled: Filled, spare: bool) -> list[int]:
        """Makes the blocks findable, and returns them."""
        if self.pool.journal:
            self.pool.journal.describe_each(self._last_blocks(filled.seats))
        self.pool.publish(filled.keys, blocks := self.blocks.written(filled.seats), spare)
        return blocks

    def _last_blocks(self, seats: list[int]) -> list[tuple[KeyChain, int]]:
        """Each one's chain, and the position of its last full block."""
        pairs, size = zip(seats, self._seats.lengths_of(seats), strict=True), self.pool.block_size
        return [(self._holdings[seat].chain, length // size - 1) for seat, length in pairs]

    @abstractmethod
    def give_back(self, seats: list[int]) -> None: ...

    @abstractmethod
    def keep_latest(self, filled: Filled) -> None:
        """Follows `publish` and `give_back`."""

    def lacking(self, seats: list[int]) -> list[int]:
        """Of sequences that lack room in some group, those that need a block in this one."""
        return self.blocks.lacking(self._own(seats))

    def grow(self, seats: list[int]) -> None:
        self.blocks.grow(seats, self.pool.take(len(seats), self._seats.tenants_of(seats)))


class TableLane(Lane):
    """That of a group with block tables."""

    blocks: TableBlocks

    def __init__(self, pool: TieredPool, seats: Seats) -> None:
        super().__init__(pool, seats)
        self.blocks = TableBlocks(seats)
        self._salt_ids: dict[int, str] = {}  # by seat, of those whose keys stores get salted

    def join(self, seat: int, holding: Any, length: int) -> None:
        super().join(seat, holding, length)
        first = length // self.pool.block_size if self.pool.keeps_all else holding.start
        self.blocks.join(seat, holding.start, first, holding.blocks[first:].tolist())
        if salt_id := holding.chain.tenant.stored_salt_id:
            self._salt_ids[seat] = salt_id

    def write_back_blocks(self, seat: int) -> None:
        if holding := self._holdings.get(seat):
            start, new = self.blocks.since(seat, len(holding.blocks))
            holding.blocks.extend(new)
            holding.start_at(start)

    def leave(self, seat: int) -> None:
        if seat in self._holdings:
            self.blocks.leave(seat)
            self._salt_ids.pop(seat, None)
        super().leave(seat)

    def publish(self, filled: Filled) -> None:
        pool = self.pool
        if pool.rule.optional or pool.rule.lookahead:
            filled = self._with_own_keys(self._own(filled.seats))
        keys, blocks = filled.keys, self._publish(filled, spare=False)
        if self._salt_ids:
            keys = list(map(salted, keys, map(self._salt_ids.get, filled.seats)))
        pool.mover.save(keys, blocks)

    def _with_own_keys(self, seats: list[int]) -> Filled:
        size, lookahead = self.pool.block_size, self.pool.rule.lookahead
        blocks = self._last_blocks(seats)
        return Filled(seats, [chain.keys((n + 1) * size, lookahead, n)[0] for chain, n in blocks])

    def give_back(self, seats: list[int]) -> None:
        seats, pool = self._own(seats), self.pool
        starts = pool.first_blocks(self._seats.lengths_of(seats))
        pool.device.release(self.blocks.start_at(seats, starts))
        self._seats.keep_until(seats, list(map(pool.passed_at, starts)))

    def keep_latest(self, filled: Filled) -> None:
        """It has no tails."""


class TailLane(TableLane):
    """That of a window or of chunks."""

    def __init__(self, pool: TieredPool, seats: Seats) -> None:
        super().__init__(pool, seats)
        self._tails = Tails(seats)

    def join(self, seat: int, holding: TailHolding, length: int) -> None:
        super().join(seat, holding, length)
        self._tails.join(seat, holding.latest[0])

    def write_back_commits(self, seat: int, length: int, published: int) -> None:
        super().write_back_commits(seat, length, published)
        self._holdings[seat].latest[0] = self._tails.of(seat)

    def publish(self, filled: Filled) -> None:
        self._publish(filled, spare=True)

    def keep_latest(self, filled: Filled) -> None:
        """A tail starts where `give_back` has stopped."""
        starts = self.blocks.starts_of(filled.seats)
        self.pool.device.move_tails(self._tails.move(filled.seats, starts))


class StateLane(Lane):
    """That of a group with states."""

    blocks: StateBlocks

    def __init__(self, pool: TieredPool, seats: Seats) -> None:
        super().__init__(pool, seats)
        self.blocks, self._tails = StateBlocks(), Tails(seats)

    def join(self, seat: int, holding: StateHolding, length: int) -> None:
        super().join(seat, holding, length)
        self.blocks.join(seat, holding.live, holding.source)
        self._tails.join(seat, holding.latest[0])

    def write_back_blocks(self, seat: int) -> None:
        self._holdings[seat].resume_in(*self.blocks.live_and_source(seat))

    def write_back_commits(self, seat: int, length: int, published: int) -> None:
        super().write_back_commits(seat, length, published)
        self._holdings[seat].latest[0] = self._tails.of(seat)

    def publish(self, filled: Filled) -> None:
        """Not before the last source is given back."""

    def give_back(self, seats: list[int]) -> None:
        self.pool.device.release(self.blocks.drop_sources(seats))

    def keep_latest(self, filled: Filled) -> None:
        """A live block becomes a checkpoint, unless that has a twin."""
        self._publish(filled, spare=True)
        self.blocks.keep(filled.seats, self.pool.device.index.find_each(filled.keys))
        size = self.pool.block_size
        starts = [length // size - 1 for length in self._seats.lengths_of(filled.seats)]
        self.pool.device.move_tails(self._tails.move(filled.seats, starts))

    def grow(self, seats: list[int]) -> None:
        super().grow(seats)
        self.pool.mover.wait()  # as for `Holding.new_copies`

    def show(self, seats: Ints, blocks: NDArray[np.int32]) -> list[BlockCopy]:
        """Enters the live block of each row that has a seat, and returns their copies."""
        pairs = self.blocks.show(seats, blocks)
        return list(map(tuple.__new__, repeat(BlockCopy), pairs))  # `_make`, in half the time


def new_lane(pool: TieredPool, seats: Seats) -> Lane:
    kind = StateLane if pool.rule.stateful else TailLane if pool.rule.span else TableLane
    return kind(pool, seats)


def has_lane(pool: TieredPool) -> bool:
    """A group with tails that can lag behind the model's has none. No built-in rule makes one."""
    rule = pool.rule
    return not ((rule.span or rule.stateful) and (rule.optional or rule.lookahead))
