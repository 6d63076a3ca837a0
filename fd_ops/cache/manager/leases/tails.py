"""The holdings of groups that need only the end of a sequence: windows, chunks and states."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import cast

from fd_ops.cache.batch import BlockCopy
from fd_ops.cache.manager.leases.holding import Holding, no_blocks
from fd_ops.cache.manager.pools.budget import Use
from fd_ops.cache.manager.pools.ranked_pool import RankedPool
from fd_ops.cache.manager.pools.tiered_pool import TieredPool
from fd_ops.cache.manager.results import NO_BLOCK


def new_holding(pool: TieredPool, keys: list[bytes]) -> Holding:
    kind = StateHolding if pool.rule.stateful else TailHolding if pool.rule.span else Holding
    return kind(pool, keys)


class TailHolding(Holding):
    """A *tail* is what the group needs to resume at one length.

    The blocks that it writes are spare, and are not stored. When it ends it leaves the tails that
    it awaits as blocks of full worth.
    """

    def __init__(self, pool: TieredPool, keys: list[bytes]) -> None:
        super().__init__(pool, keys)
        self._device = cast(RankedPool, pool.device)
        self._awaited: dict[int, bytes] = {}  # the keys of those tails, by position
        self._early: set[int] = set()  # the positions of the tails in the prompt
        self._latest: list[range] = []  # and of those that move on with the sequence

    def _tail(self, length: int) -> range:
        needed, lookahead = self.pool.needed(length), self.pool.rule.lookahead
        if not lookahead:
            return needed
        known = (len(self.chain) - lookahead) // self.pool.block_size
        return range(needed.start, min(needed.stop, known))

    def await_early_tails(self, lengths: Iterable[int]) -> None:
        """It starts to run, and will leave the tails at these lengths of its prompt."""
        self._await_nothing()  # a reset may have changed the keys
        self._early = {position for length in lengths for position in self._tail(length)}
        self._change_awaited((), sorted(self._early))

    def await_latest_tails(self, lengths: Iterable[int]) -> None:
        """It will leave these too, instead of the last. That costs only as much as they moved."""
        old, self._latest = self._latest, list(map(self._tail, lengths))
        self._change_awaited(self._only_in(old, self._latest), self._only_in(self._latest, old))

    def _only_in(self, tails: list[range], others: list[range]) -> list[int]:
        """Their positions that neither the others have, nor an early tail."""
        for other in others:
            tails = [part for tail in tails for part in _outside(tail, other)]
        return sorted(set().union(*tails) - self._early)

    def _await_nothing(self) -> None:
        self._change_awaited(sorted(self._awaited), ())
        self._early, self._latest = set(), []

    def _change_awaited(self, leaving: Iterable[int], entering: Iterable[int]) -> None:
        awaited, key, lookahead = self._awaited, self.chain.key, self.pool.rule.lookahead
        new = [awaited.setdefault(position, key(position, lookahead)) for position in entering]
        self._device.change_awaited(list(map(awaited.pop, leaving)), new)

    @classmethod
    def publish_each(cls, holdings: Sequence[Holding]) -> None:
        holdings[0]._publish(*cls._seal_each(holdings))

    def _publish(self, keys: list[bytes], blocks: list[int]) -> None:
        self._device.publish_spare(keys, blocks)
        self.pool.host.discard(keys)

    def fork(self, length: int) -> Holding:
        self._device.change_awaited((), list(self._awaited.values()))
        child = cast(TailHolding, super().fork(length))
        child._awaited = self._awaited.copy()
        return child

    def use(self) -> Use:
        positions = sorted(position for position in self._awaited if position < len(self.written))
        return Use(positions, [self._awaited[position] for position in positions])

    def finish(self) -> None:
        if kept := self._device.keep(self.use().keys):
            blocks = [self._device.index[key] for key in kept]
            self.pool.mover.save(self.chain.tenant.marked(kept), blocks)
        self._await_nothing()
        super().finish()

    def abandon(self) -> None:
        self._await_nothing()
        super().abandon()


def _outside(positions: range, other: range) -> tuple[range, range]:
    before = range(positions.start, min(positions.stop, other.start))
    return before, range(max(positions.start, other.stop), positions.stop)


class StateHolding(TailHolding):
    """The sequence runs in one live block of its own.

    Between a hit, a checkpoint or a fork and the next commit, `blocks` ends with the shared block
    that the live one is copied from. Otherwise it holds nothing.
    """

    _live = NO_BLOCK

    @property
    def table(self) -> array[int]:
        return array("i", [self._live])

    @property
    def _source(self) -> int:
        return self.blocks[-1] if self.blocks else NO_BLOCK

    def room(self, num_tokens: int) -> int:
        return num_tokens + -num_tokens % self.pool.block_size

    def _to_copy(self) -> int:
        return self._source if self._live == NO_BLOCK else NO_BLOCK

    def _own_last_block(self) -> None:
        self._live, self.blocks[-1] = self._source, NO_BLOCK

    def _lacking(self, num_tokens: int) -> Sequence[int]:
        return ()

    def demand(self, num_tokens: int) -> int:
        if self._absent:
            self._hold_resident()
        self._seize_if_private()
        return len(self._absent) + (self._live == NO_BLOCK)

    def grow(self, num_tokens: int) -> None:
        if self._live == NO_BLOCK:
            self._live, self.copy_reported = self._take(1)[0], False
            if not self.length:
                self.pool.mover.wait()  # it will be zeroed in all layers at once

    def is_full(self, num_tokens: int) -> bool:
        return self._live == NO_BLOCK

    @classmethod
    def grow_each(cls, holdings: Sequence[Holding]) -> None:
        for holding, block in zip(holdings, cls._take_each(holdings), strict=True):
            cast(StateHolding, holding)._live, holding.copy_reported = block, False
        holdings[0].pool.mover.wait()  # as for `new_copies`

    @property
    def copies(self) -> tuple[BlockCopy, ...]:
        return () if self._source == NO_BLOCK else (BlockCopy(self._source, self._live),)

    def publish(self, keys: list[bytes]) -> None:
        self.written += keys

    @classmethod
    def publish_each(cls, holdings: Sequence[Holding]) -> None:
        lookahead = holdings[0].pool.rule.lookahead
        for holding in holdings:
            holding.written.append(holding.chain.key(len(holding.written), lookahead))

    def advance(self, num_tokens: int) -> bool:
        self.length = num_tokens
        if self.blocks:
            self._give_back(self.blocks[self.start :])
            self.blocks, self.start = no_blocks(0), 0
        return False

    def keeps_until(self, limit: int) -> int:
        return 0 if self.blocks else limit

    def checkpoint(self) -> None:
        """Keeps the live block, which has reached a block boundary, unless a twin is kept."""
        if self.written[-1] not in self._device.index:
            self._describe([len(self.written) - 1])
            self._publish(self.written[-1:], [self._live])
            self._share_live()

    def _share_live(self) -> None:
        self.blocks, self.start, self._live = self.table, 0, NO_BLOCK

    def _share_with(self, child: Holding, length: int) -> None:
        if self._source == NO_BLOCK:
            self._share_live()
        assert isinstance(child, StateHolding)
        child.blocks, child.start, child._live = array("i", [self._source]), 0, NO_BLOCK

    def _held_from(self, start: int) -> tuple[list[bytes], list[int]]:
        return [], []

    def _truncate(self, num_tokens: int) -> None:
        self._give_back([self._live])
        self._live = NO_BLOCK
        super()._truncate(num_tokens)

    def finish(self) -> None:
        super().finish()
        self._give_back([self._live])
