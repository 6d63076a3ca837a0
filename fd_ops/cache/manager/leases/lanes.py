"""What one group does when the sequences of a `Pace` fill a block or leave one behind.

A lane does for many holdings at once what each would do in `commit` and `allocate`. It keeps their
blocks by seat, and a holding lags until it is written back.
"""

from abc import ABC, abstractmethod
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fd_ops._native import Seats, StateBlocks, TableBlocks
from fd_ops.cache.batch import BlockCopy
from fd_ops.cache.manager.keys import KeyChain
from fd_ops.cache.manager.leases.tails import StateHolding, TailHolding
from fd_ops.cache.manager.pools.pool import BlockPool, Ranges
from fd_ops.cache.manager.pools.tiered_pool import TieredPool
from fd_ops.cache.manager.tenants import salted

Ints = NDArray[np.int64]


class Filled(NamedTuple):
    """Sequences that have filled a block, and its key in each."""

    seats: list[int]
    lengths: list[int]
    chains: list[KeyChain]
    keys: list[bytes]


class Lane(ABC):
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
            positions = [length // self.pool.block_size - 1 for length in filled.lengths]
            self.pool.journal.describe_each([*zip(filled.chains, positions, strict=True)])
        self.pool.publish(filled.keys, blocks := self.blocks.written(filled.seats), spare)
        return blocks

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

    def join(self, seat: int, holding: Any, length: int) -> None:
        super().join(seat, holding, length)
        first = length // self.pool.block_size if self.pool.keeps_all else holding.start
        self.blocks.join(seat, holding.start, first, holding.blocks[first:].tolist())

    def write_back_blocks(self, seat: int) -> None:
        if holding := self._holdings.get(seat):
            start, new = self.blocks.since(seat, len(holding.blocks))
            holding.blocks.extend(new)
            holding.start_at(start)

    def leave(self, seat: int) -> None:
        if seat in self._holdings:
            self.blocks.leave(seat)
        super().leave(seat)

    def publish(self, filled: Filled) -> None:
        pool = self.pool
        if pool.rule.optional or pool.rule.lookahead:
            filled = self._with_own_keys(self._own(filled.seats))
        keys, blocks = filled.keys, self._publish(filled, spare=False)
        salts = [chain.tenant.stored_salt_id for chain in filled.chains]
        pool.mover.save(list(map(salted, keys, salts)) if any(salts) else keys, blocks)

    def _with_own_keys(self, seats: list[int]) -> Filled:
        lengths, chains = self._seats.lengths_of(seats), [self._holdings[s].chain for s in seats]
        pairs, lookahead = zip(chains, lengths, strict=True), self.pool.rule.lookahead
        keys = [chain.keys(n, lookahead, n // chain.block_size - 1)[0] for chain, n in pairs]
        return Filled(seats, lengths, chains, keys)

    def give_back(self, seats: list[int]) -> None:
        seats, pool = self._own(seats), self.pool
        starts = pool.first_blocks(self._seats.lengths_of(seats))
        pool.device.release(self.blocks.start_at(seats, starts))
        self._seats.keep_until(seats, list(map(pool.passed_at, starts)))

    def keep_latest(self, filled: Filled) -> None:
        """It has no tails."""


class Tails:
    """The first of each holding's latest tails, by seat."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._ranges: dict[int, tuple[int, int]] = {}

    def join(self, seat: int, holding: TailHolding) -> None:
        self._ranges[seat] = holding.latest[0]

    def write_back(self, seat: int, holding: TailHolding) -> None:
        holding.latest[0] = self._ranges[seat]

    def move(self, filled: Filled, new: Ranges) -> None:
        old = list(map(self._ranges.__getitem__, filled.seats))
        self._ranges.update(zip(filled.seats, new, strict=True))
        self._pool.move_tails([chain.known for chain in filled.chains], old, new)


class TailLane(TableLane):
    """That of a window or of chunks."""

    def __init__(self, pool: TieredPool, seats: Seats) -> None:
        super().__init__(pool, seats)
        self._tails = Tails(pool.device)

    def join(self, seat: int, holding: TailHolding, length: int) -> None:
        super().join(seat, holding, length)
        self._tails.join(seat, holding)

    def write_back_commits(self, seat: int, length: int, published: int) -> None:
        super().write_back_commits(seat, length, published)
        self._tails.write_back(seat, self._holdings[seat])

    def publish(self, filled: Filled) -> None:
        self._publish(filled, spare=True)

    def keep_latest(self, filled: Filled) -> None:
        """A tail starts where `give_back` has stopped."""
        self._tails.move(filled, self.blocks.tails(filled.seats))


class StateLane(Lane):
    """That of a group with states."""

    blocks: StateBlocks

    def __init__(self, pool: TieredPool, seats: Seats) -> None:
        super().__init__(pool, seats)
        self.blocks, self._tails = StateBlocks(), Tails(pool.device)

    def join(self, seat: int, holding: StateHolding, length: int) -> None:
        super().join(seat, holding, length)
        self.blocks.join(seat, holding.live, holding.source)
        self._tails.join(seat, holding)

    def write_back_blocks(self, seat: int) -> None:
        self._holdings[seat].resume_in(*self.blocks.live_and_source(seat))

    def write_back_commits(self, seat: int, length: int, published: int) -> None:
        super().write_back_commits(seat, length, published)
        self._tails.write_back(seat, self._holdings[seat])

    def publish(self, filled: Filled) -> None:
        """Not before the last source is given back."""

    def give_back(self, seats: list[int]) -> None:
        self.pool.device.release(self.blocks.drop_sources(seats))

    def keep_latest(self, filled: Filled) -> None:
        """A live block becomes a checkpoint, unless that has a twin."""
        self._publish(filled, spare=True)
        self.blocks.keep(filled.seats, self.pool.device.index.find_each(filled.keys))
        size = self.pool.block_size
        self._tails.move(filled, [(n // size - 1, n // size) for n in filled.lengths])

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
