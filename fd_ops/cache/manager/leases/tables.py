"""The block tables of a batch, kept from step to step so that only their changes are written."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from fd_ops.cache.batch import Batch
from fd_ops.cache.manager.leases.holding import Holding
from fd_ops.cache.manager.leases.pace import Pace
from fd_ops.cache.manager.leases.state import LeaseState
from fd_ops.cache.manager.leases.tails import StateHolding
from fd_ops.cache.manager.pools.tiered_pool import TieredPool
from fd_ops.cache.manager.results import NO_BLOCK

Groups = Mapping[int, TieredPool]  # by the place of their holdings in a lease


class Table:
    """One group's rows."""

    def __init__(self) -> None:
        self.array = np.empty((0, 0), np.int32)
        # What each row shows: a holding's edition, its first needed position, and how many entries.
        self._editions: list[object] = []
        self._starts, self._widths = array("i"), array("i")

    def reserve(self, height: int, width: int) -> None:
        old = self.array
        if height > old.shape[0] or width > old.shape[1]:
            shape = _enlarged(old.shape[0], height), _enlarged(old.shape[1], width)
            self.array = np.full(shape, NO_BLOCK, np.int32)
            self.array[: old.shape[0], : old.shape[1]] = old
            for each in (self._editions, self._starts, self._widths):
                each.extend([0] * (shape[0] - old.shape[0]))

    def show(self, rows: Iterable[int], holdings: list[Holding], widths: list[int]) -> None:
        """Makes each row the first so many entries of its holding."""
        table, editions, starts, shown = self.array, self._editions, self._starts, self._widths
        entries = table.data  # which takes a single one faster
        for row, holding, width in zip(rows, holdings, widths, strict=True):
            done, shown[row] = shown[row], width
            start, starts[row] = starts[row], holding.start
            if done > width:
                table[row, width:done] = NO_BLOCK
            if editions[row] is not holding.edition:
                editions[row], done = holding.edition, 0
            else:
                while start < holding.start:
                    entries[row, start] = NO_BLOCK
                    start += 1
            if done + 1 == width:
                entries[row, done] = holding.blocks[done]
            elif done < width:
                table[row, done:width] = holding.blocks[done:width]


def _enlarged(size: int, wanted: int) -> int:
    return size if wanted <= size else max(wanted, size + size // 2)


class Tables:
    """Every group's rows, and whose they are."""

    def __init__(self) -> None:
        self._pace: Pace | None = None
        self._tables: dict[str, Table] = {}
        self._states: Sequence[LeaseState] = ()

    def __reduce__(self) -> tuple[type["Tables"], tuple[()]]:
        """A pickled or copied batch starts afresh, or it would take the whole manager along."""
        return Tables, ()

    def pace(self, block_size: int, ahead: bool, drafts: bool) -> Pace:
        """The same object for as long as these stay the same."""
        pace = self._pace
        if not pace or (block_size, ahead, drafts) != (pace.block_size, pace.ahead, pace.drafts):
            pace = self._pace = Pace(block_size, ahead, drafts)
        return pace

    def _moved(self, states: Sequence[LeaseState]) -> list[int]:
        """The rows of these leases that were another's in the last update."""
        if states == self._states:
            return []
        pairs = enumerate(zip(states, self._states, strict=False))
        changed = [row for row, (new, old) in pairs if new is not old]
        return [*changed, *range(len(self._states), len(states))]

    def update(
        self,
        states: Sequence[LeaseState],
        ends: NDArray[np.int32],
        rows: Sequence[int],
        passed: Sequence[int],
        groups: Groups,
        block_size: int,
    ) -> dict[str, NDArray[np.int32]]:
        """The groups' tables. Only the leases in `rows` can have new blocks, and those in `passed`
        have only given some back."""
        if moved := self._moved(states):
            rows = [*{*rows, *moved}]
        widths = (ends + (block_size - 1)) // block_size
        height, width, views = len(states), int(widths.max(initial=1)), {}
        self._states = ()  # until every row is right
        for place, pool in groups.items():
            name, stateful = pool.name, pool.rule.stateful
            table = self._tables.get(name) or self._tables.setdefault(name, Table())
            table.reserve(height, 1 if stateful else width)
            changed = rows if stateful or pool.keeps_all else [*rows, *passed]
            holdings = [states[row].holdings[place] for row in changed]
            if stateful:
                table.array[changed, 0] = [each.live for each in cast(list[StateHolding], holdings)]
            else:
                table.show(changed, holdings, widths.take(changed).tolist())
            views[name] = table.array[:height, :width]
        self._states = states
        return views


def tables_of(reuse: Batch | None) -> Tables:
    if reuse is None:
        return Tables()
    if not isinstance(reuse, Batch) or not isinstance(reuse._tables, Tables):
        raise TypeError(f"reuse must be a Batch from batch() or advance(), or None, got {reuse!r}")
    return reuse._tables
