"""The holdings of groups that need only the end of a sequence: windows, chunks and states."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from itertools import zip_longest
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
        self._early: list[range] = []  # the positions of those tails in the prompt
        self._latest: list[range] = []  # and of those that move on with the sequence
        self._early_keys: list[bytes] = []  # a reset may change the chain's before it runs

    def _tail(self, length: int) -> range:
        needed, lookahead = self.pool.needed(length), self.pool.rule.lookahead
        if not lookahead:
            return needed
        return needed[
            : max(0, (len(self.chain) - lookahead) // self.pool.block_size - needed.start)
        ]

    def _keys(self, tails: Iterable[range]) -> list[bytes]:
        key, lookahead = self.chain.key, self.pool.rule.lookahead
        return [key(position, lookahead) for tail in tails for position in tail]

    def await_early_tails(self, lengths: Iterable[int]) -> None:
        """From now on, these are the lengths in the prompt whose tails it will leave."""
        self._early = list(map(self._tail, lengths))
        old, self._early_keys = self._early_keys, self._keys(self._early)
        self._device.change_awaited(old, self._early_keys)

    def await_latest_tails(self, lengths: Iterable[int]) -> None:
        """The same for the other lengths. It costs only as much as each tail has moved."""
        tails, leaving, entering = list(map(self._tail, lengths)), [], []
        for old, new in zip_longest(self._latest, tails, fillvalue=range(0)):
            leaving += _outside(old, new)
            entering += _outside(new, old)
        self._latest = tails
        self._device.change_awaited(self._keys(leaving), self._keys(entering))

    def _await_nothing(self) -> None:
        self._device.change_awaited(self._awaited(), ())
        self._early, self._latest, self._early_keys = [], [], []

    def _awaited(self) -> list[bytes]:
        return self._early_keys + self._keys(self._latest)

    @classmethod
    def publish_each(cls, holdings: Sequence[Holding]) -> None:
        holdings[0]._publish(*cls._seal_each(holdings))

    def _publish(self, keys: list[bytes], blocks: list[int]) -> None:
        self._device.publish_spare(keys, blocks)
        self.pool.host.discard(keys)

    def fork(self, length: int) -> Holding:
        self._device.change_awaited((), self._awaited())
        return super().fork(length)

    def use(self) -> Use:
        awaited = {position for tail in (*self._early, *self._latest) for position in tail}
        positions = sorted(position for position in awaited if position < len(self.written))
        return Use(positions, [self.written[position] for position in positions])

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
        for holding in holdings:
            holding.written.append(holding.chain.key(len(holding.written)))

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
