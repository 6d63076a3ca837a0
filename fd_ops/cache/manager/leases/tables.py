"""The block tables of a batch, kept from step to step so that only their changes are written."""

from collections.abc import Iterable, Sequence

import numpy as np

from fd_ops.cache.batch import Batch
from fd_ops.cache.manager.leases.holding import Holding
from fd_ops.cache.manager.leases.lanes import Ints, Lane
from fd_ops.cache.manager.leases.pace import Groups, Pace, Seating
from fd_ops.cache.manager.leases.state import LeaseState
from fd_ops.cache.manager.results import NO_BLOCK


class Table:
    """One group's rows.

    Attributes:
        view: the part of them that the last batch has.
        last: each row's last entry.
    """

    def __init__(self) -> None:
        self.view = self._array = np.empty((0, 0), np.int32)
        # What each row shows: a holding's edition, its first needed position, and how many entries.
        self._editions: list[object] = []
        self._starts, self._widths, self.last = np.zeros((3, 0), np.int64)

    def resize(self, height: int, width: int) -> None:
        old = self._array
        if height > old.shape[0] or width > old.shape[1]:
            shape = _enlarged(old.shape[0], height), _enlarged(old.shape[1], width)
            self._array = np.full(shape, NO_BLOCK, np.int32)
            self._array[: old.shape[0], : old.shape[1]] = old
            more, numbers = shape[0] - old.shape[0], [self._starts, self._widths, self.last]
            self._editions += [None] * more
            self._starts, self._widths, self.last = np.pad(numbers, [(0, 0), (0, more)])
        self.view = self._array[:height, :width]

    def show(self, rows: Iterable[int], holdings: list[Holding], widths: list[int]) -> None:
        """Makes each row the first so many entries of its holding."""
        array, editions = self._array, self._editions
        starts, shown, last = self._starts.data, self._widths.data, self.last.data
        for row, holding, width in zip(rows, holdings, widths, strict=True):
            start, done = starts[row], shown[row]
            if done > width:
                array[row, width:done] = NO_BLOCK
            if editions[row] is not holding.edition:
                done = 0
            elif start < holding.start:
                array[row, start : holding.start] = NO_BLOCK
            if done < width:
                array[row, done:width] = holding.blocks[done:width]
            editions[row], starts[row], shown[row] = holding.edition, holding.start, width
            last[row] = holding.blocks[width - 1]

    def follow(self, lane: Lane, seats: Ints, widths: Ints) -> None:
        """Enters what a lane has done since the last step, in which its rows were the same."""
        if len(rows := (widths > self._widths[: len(seats)]).nonzero()[0]):
            self._array[rows, self._widths[rows]] = self.last[rows] = lane.live[seats[rows]]
            self._widths[rows] = widths[rows]
        if not lane.pool.keeps_all:
            self._clear_before(lane.starts[seats])

    def _clear_before(self, starts: Ints) -> None:
        rows = (starts > self._starts[: len(starts)]).nonzero()[0]
        firsts, ends = self._starts[rows], starts[rows]
        self._array[rows, firsts], self._starts[rows] = NO_BLOCK, ends
        for many in (ends - firsts > 1).nonzero()[0].tolist():
            self._array[rows[many], firsts[many] : ends[many]] = NO_BLOCK


def _enlarged(size: int, wanted: int) -> int:
    return size if wanted <= size else max(wanted, size + size // 2)


class Tables:
    """Every group's rows, and whose they are."""

    def __init__(self) -> None:
        self.pace: Pace | None = None
        self._tables: dict[str, Table] = {}
        self._states: Sequence[LeaseState] = ()

    def __reduce__(self) -> tuple[type["Tables"], tuple[()]]:
        """A pickled or copied batch starts afresh, or it would take the whole manager along."""
        return Tables, ()

    def pace_for(self, groups: Groups, ahead: bool, drafts: bool) -> Pace:
        """The same object for as long as these stay the same."""
        pace = self.pace
        if not pace or groups is not pace.groups or (ahead, drafts) != (pace.ahead, pace.drafts):
            pace = self.pace = Pace(groups, ahead, drafts)
        return pace

    def _moved(self, states: Sequence[LeaseState]) -> list[int]:
        """The rows of these leases that were another's in the last update."""
        if states == self._states:
            return []
        pairs = enumerate(zip(states, self._states, strict=False))
        changed = [row for row, (new, old) in pairs if new is not old]
        return [*changed, *range(len(self._states), len(states))]

    def update(
        self, states: Sequence[LeaseState], seating: Seating, widths: Ints, groups: Groups
    ) -> dict[str, Table]:
        """The tables of those groups that have no states."""
        seats, alone = seating
        rows = [*{*alone, *self._moved(states)}]
        height, tables = len(states), {}
        width = widths.item(widths.argmax()) if height else 1  # `max` takes five times as long
        self._states = ()  # until every row is right
        for place, pool in groups.items():
            if pool.rule.stateful:
                continue
            table = self._tables.get(pool.name) or self._tables.setdefault(pool.name, Table())
            table.resize(height, width)
            if rows:
                holdings = [states[row].holdings[place] for row in rows]
                table.show(rows, holdings, widths.take(rows).tolist())
            if self.pace and len(alone) < height:
                table.follow(self.pace.lanes[pool], seats, widths)
            tables[pool.name] = table
        self._states = states
        return tables


def tables_of(reuse: Batch | None) -> Tables:
    if reuse is None:
        return Tables()
    if not isinstance(reuse, Batch) or not isinstance(reuse._tables, Tables):
        raise TypeError(f"reuse must be a Batch from batch() or advance(), or None, got {reuse!r}")
    return reuse._tables
