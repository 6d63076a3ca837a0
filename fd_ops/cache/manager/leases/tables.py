"""The block tables of a batch, kept from step to step so that only their changes are written."""

from collections.abc import Iterable, Sequence

import numpy as np

from fd_ops._native import Step
from fd_ops.cache.batch import Batch
from fd_ops.cache.manager.leases.holding import Holding
from fd_ops.cache.manager.leases.lanes import Ints, Lane, TableLane
from fd_ops.cache.manager.leases.pace import Groups, Pace, Seating
from fd_ops.cache.manager.leases.state import LeaseState
from fd_ops.cache.manager.pools.tiered_pool import TieredPool
from fd_ops.cache.manager.results import NO_BLOCK


class Table:
    """One group's rows.

    Attributes:
        view: the part of them that the last batch has.
    """

    def __init__(self, group: str) -> None:
        self._group = group
        self.view = self._array = np.empty((0, 0), np.int32)
        # What each row shows: a holding's edition, and as marks its first needed position, how many
        # entries, and the last of them.
        self._editions: list[object] = []
        self._marks = np.zeros((3, 0), np.int64)

    def resize(self, height: int, width: int) -> None:
        old = self._array
        if height > old.shape[0] or width > old.shape[1]:
            shape = _enlarged(old.shape[0], height), _enlarged(old.shape[1], width)
            self._array = np.full(shape, NO_BLOCK, np.int32)
            self._array[: old.shape[0], : old.shape[1]] = old
            more = shape[0] - old.shape[0]
            self._editions += [None] * more
            self._marks = np.hstack([self._marks, np.zeros((3, more), np.int64)])
        self.view = self._array[:height, :width]

    def show(self, rows: Iterable[int], holdings: list[Holding], widths: list[int]) -> None:
        """Makes each row the first so many entries of its holding, as far as that has them."""
        array, editions = self._array, self._editions
        starts, shown, last = (marks.data for marks in self._marks)
        for row, holding, wanted in zip(rows, holdings, widths, strict=True):
            start, done, width = starts[row], shown[row], min(wanted, len(holding.blocks))
            if done > width:
                array[row, width:done] = NO_BLOCK
            if editions[row] is not holding.edition:
                done = 0
            elif start < holding.start:
                array[row, start : holding.start] = NO_BLOCK
            if done < width:
                array[row, done:width] = holding.blocks[done:width]
            editions[row], starts[row], shown[row] = holding.edition, holding.start, width
            last[row] = holding.blocks[width - 1] if width == wanted else NO_BLOCK

    def follow(self, lane: TableLane, seats: Ints) -> None:
        """Enters what a lane has done that the rows do not show yet."""
        lane.blocks.show(seats, self._array, self._marks)

    def slots(self, step: Step) -> Ints:
        if (slots := step.slots(self._array, self._marks[2])) is None:
            raise ValueError(
                f"group {self._group!r} lacks blocks for this step: allocate them first"
            )
        return slots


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

    @property
    def lanes(self) -> dict[TieredPool, Lane]:
        return self.pace.lanes if self.pace else {}

    def _moved(self, states: Sequence[LeaseState]) -> list[int]:
        """The rows of these leases that were another's in the last update."""
        if states == self._states:
            return []
        pairs = enumerate(zip(states, self._states, strict=False))
        changed = [row for row, (new, old) in pairs if new is not old]
        return [*changed, *range(len(self._states), len(states))]

    def update(
        self, states: Sequence[LeaseState], seating: Seating, step: Step, groups: Groups
    ) -> dict[str, Table]:
        """The tables of those groups that have no states."""
        seats, alone = seating
        rows = [*{*alone, *self._moved(states)}]
        tables = {}
        self._states = ()  # until every row is right
        for place, pool in groups.items():
            if pool.rule.stateful:
                continue
            if not (table := self._tables.get(pool.name)):
                table = self._tables[pool.name] = Table(pool.name)
            table.resize(len(states), step.width)
            if rows:
                holdings = [states[row].holdings[place] for row in rows]
                table.show(rows, holdings, step.widths_of(rows))
            if isinstance(lane := self.lanes.get(pool), TableLane):
                table.follow(lane, seats)
            tables[pool.name] = table
        self._states = states
        return tables


def tables_of(reuse: Batch | None) -> Tables:
    if reuse is None:
        return Tables()
    if not isinstance(reuse, Batch) or not isinstance(reuse._tables, Tables):
        raise TypeError(f"reuse must be a Batch from batch() or advance(), or None, got {reuse!r}")
    return reuse._tables
