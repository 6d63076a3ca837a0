"""The holdings of groups that need only the end of a sequence: windows, chunks and states."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import cast

from fd_ops._native import TailMoves
from fd_ops.cache.batch import BlockCopy
from fd_ops.cache.manager.leases.holding import Holding
from fd_ops.cache.manager.pools.budget import Use
from fd_ops.cache.manager.pools.tiered_pool import LONGEST, TieredPool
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
        self._early: dict[int, bytes] = {}  # the keys of the tails in the prompt, by position
        self.latest = [(0, 0)] * 2  # where the tails at its lease's `latest` start and end

    def await_early_tails(self, lengths: Iterable[int]) -> None:
        """It starts to run, and will leave the tails at these lengths of its prompt."""
        self._await_nothing()  # a reset may have changed the keys
        keys = self.chain.keys(len(self.chain), self.pool.rule.lookahead)
        positions = sorted(set().union(*map(self.pool.needed, lengths)))
        self._early = {position: keys[position] for position in positions if position < len(keys)}
        self.pool.device.change_awaited((), [*self._early.values()])

    def await_latest(self, lengths: tuple[int, int]) -> None:
        """It now awaits the tails at these block boundaries, instead of those before."""
        keys, moves = self.written, TailMoves()
        for n, needed in enumerate(map(self.pool.needed, lengths)):
            old, self.latest[n] = self.latest[n], (needed.start, min(needed.stop, len(keys)))
            moves.add(keys, old, self.latest[n])
        self.pool.device.move_tails(moves)

    def _latest_positions(self) -> list[int]:
        return [position for tail in self.latest for position in range(*tail)]

    def _awaited(self) -> list[bytes]:
        """Each key as often as the pool counts it."""
        return [*self._early.values(), *(self.written[p] for p in self._latest_positions())]

    def _await_nothing(self) -> None:
        self.pool.device.change_awaited(self._awaited(), ())
        self._early, self.latest = {}, [(0, 0)] * 2

    def _publish(self, keys: list[bytes], blocks: list[int]) -> None:
        self.pool.publish(keys, blocks, spare=True)

    def fork(self, length: int) -> Holding:
        self.pool.device.change_awaited((), self._awaited())
        child = cast(TailHolding, super().fork(length))
        child.latest = self.latest.copy()
        return child

    def use(self) -> Use:
        awaited = sorted(set(self._early).union(self._latest_positions()))
        positions = [position for position in awaited if position < len(self.written)]
        return Use(positions, [self.written[position] for position in positions])

    def finish(self) -> None:
        device = self.pool.device
        if kept := device.keep(self.use().keys):
            self.pool.mover.save(self.chain.tenant.marked(device.index.keys_of(kept)), kept)
        self._await_nothing()
        super().finish()

    def abandon(self) -> None:
        self._await_nothing()
        super().abandon()


class StateHolding(TailHolding):
    """The sequence runs in one live block of its own.

    Between a hit, a checkpoint or a fork and the next commit, `blocks` ends with the shared block
    that the live one is copied from. Otherwise it holds nothing.
    """

    def __init__(self, pool: TieredPool, keys: list[bytes]) -> None:
        super().__init__(pool, keys)
        self.live = NO_BLOCK

    @property
    def table(self) -> array[int]:
        return array("i", [self.live])

    @property
    def source(self) -> int:
        return self.blocks[-1] if self.blocks else NO_BLOCK

    def room(self, num_tokens: int) -> int:
        return num_tokens + -num_tokens % self.pool.block_size

    def _to_copy(self) -> int:
        return self.source if self.live == NO_BLOCK else NO_BLOCK

    def _own_last_block(self) -> None:
        self.live, self.blocks[-1] = self.source, NO_BLOCK

    def _lacking(self, num_tokens: int) -> Sequence[int]:
        return ()

    def demand(self, num_tokens: int) -> int:
        if self._absent:
            self._hold_resident()
        self._seize_if_private()
        return len(self._absent) + (self.live == NO_BLOCK)

    def grow(self, num_tokens: int) -> None:
        if self.live == NO_BLOCK:
            self.live, self.copy_reported = self._take(1)[0], False
            if not self.length:
                self.pool.mover.wait()  # it will be zeroed in all layers at once

    @property
    def copies(self) -> tuple[BlockCopy, ...]:
        source = self.source
        return () if source == NO_BLOCK else (BlockCopy(source, self.live),)

    def publish(self, keys: list[bytes]) -> None:
        self.written += keys

    def keeps_until(self) -> int:
        return 0 if self.blocks else LONGEST

    def _pass(self) -> None:
        self.pool.give_back([self.source])
        self.resume_in(self.live, NO_BLOCK)

    def resume_in(self, live: int, source: int) -> None:
        """Either block may be none."""
        self.live, self.start = live, 0
        self.blocks = array("i", [source] * (source != NO_BLOCK))

    def checkpoint(self) -> None:
        """Keeps the live block, which has reached a block boundary, unless a twin is kept."""
        key = self.written[-1]
        self.pool.free_leftovers([key])
        if key not in self.pool.device.index:
            self._describe([len(self.written) - 1])
            self._publish([key], [self._share_live()])

    def _share_live(self) -> int:
        block, self.live = self.live, NO_BLOCK
        self.blocks.append(block)
        return block

    def _share_with(self, child: Holding, length: int) -> None:
        if self.source == NO_BLOCK:
            self._share_live()
        assert isinstance(child, StateHolding)
        child.blocks, child.start, child.live = array("i", [self.source]), 0, NO_BLOCK

    def _held_from(self, start: int) -> tuple[list[bytes], list[int]]:
        return [], []

    def _truncate(self, num_tokens: int) -> None:
        self._drop_live()
        super()._truncate(num_tokens)

    def finish(self) -> None:
        super().finish()
        self._drop_live()

    def _drop_live(self) -> None:
        self.pool.give_back([self.live])
        self.live = NO_BLOCK
