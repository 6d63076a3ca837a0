"""One decode step for many sequences: what `append`, `commit`, `allocate` and `batch` would do.

Most sequences only grow by a token, which their `Pace` notes. The others are *due*: a block is
full, a window leaves one behind, or a state has been copied. Those publish and take their blocks
together. A sequence that has no pace, as after a call of its own, goes through the single calls.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby

import numpy as np

from fd_ops.cache.batch import Batch
from fd_ops.cache.manager.books import Books
from fd_ops.cache.manager.keys import pack_tokens
from fd_ops.cache.manager.leases.builder import Span, build_batch, checked_span
from fd_ops.cache.manager.leases.holding import Holding
from fd_ops.cache.manager.leases.lease import Lease
from fd_ops.cache.manager.leases.state import LeaseState
from fd_ops.cache.manager.leases.tables import Tables
from fd_ops.cache.manager.pools.tiered_pool import TieredPool

_Due = tuple[int, LeaseState, int]  # a row, its sequence, and the end of the step that has run


class Advance:
    """`run` starts again after an errand, and then does not append and commit a second time."""

    def __init__(
        self,
        books: Books,
        tokens: Mapping[Lease, int],
        prefills: Mapping[Lease, int],
        tables: Tables,
        ahead: bool,
        drafts: bool,
    ) -> None:
        if not tokens.keys().isdisjoint(prefills):
            raise ValueError("a lease cannot be both in tokens and in prefills")
        if ahead and drafts:
            raise ValueError("draft layers need the sampled tokens, so drafts excludes ahead")
        self._books, self._prefills, self._tables = books, prefills, tables
        self._pace = tables.pace(books.block_size, bool(ahead), bool(drafts))
        self._leases = list(tokens)
        self._tokens = np.frombuffer(pack_tokens(list(tokens.values())), "<i4")
        self._states: list[LeaseState] = []
        self._ends = np.empty(0, np.int64)  # of the step that has run
        self._due: list[_Due] = []

    def run(self) -> tuple[Batch, list[Lease]]:
        books, again = self._books, bool(self._states)
        self._states = states = self._states or books.states(self._leases)
        # Another thread may have released some during the errand, too late to refuse the call.
        released = self._forget_released() if again else []
        prefills = {k: end for k, end in self._prefills.items() if not again or books.has(k)}
        spans = [checked_span(books.state(k), None, end, False) for k, end in prefills.items()]
        try:
            if not again:
                self._append(states)
                self._commit()
            left_out = sorted(released + self._allocate())
            batch = self._batch(states, spans, left_out)
        except BaseException:
            for _, state, _ in self._due:  # their seats are out of date
                state.leave_pace()
            raise
        leases = [self._leases[row] for row in left_out]
        return batch, leases + [lease for lease in self._prefills if lease not in prefills]

    def give_up(self) -> None:
        """After `run` has raised. The batch that the pace has noted will never be computed."""
        for state in self._states if len(self._ends) else ():
            if state.pace:
                state.leave_pace()
                state.batched = state.length

    def _forget_released(self) -> list[int]:
        """Returns their rows."""
        rows = [row for row, lease in enumerate(self._leases) if not self._books.has(lease)]
        self._due = [each for each in self._due if each[0] not in rows]
        return rows

    def _append(self, states: list[LeaseState]) -> None:
        """Nothing changes before those without a pace have been checked."""
        pace, seats = self._pace, self._pace.seats_of(states)
        alone = {row: states[row].step_done(pace) for row in (seats == 0).nonzero()[0].tolist()}
        self._ends, rows, lacked = pace.step(seats, self._tokens)
        for row, tokens in zip(rows.tolist(), lacked, strict=True):
            state = states[row]
            if state.pace:
                state.catch_up(tokens, end := self._ends.item(row))
            else:
                end = self._ends[row] = alone[row]
                if not pace.ahead or len(state.chain) < end:
                    state.chain.packed += self._tokens[row : row + 1].tobytes()
            self._due.append((row, state, end))

    def _commit(self) -> None:
        size, drafts = self._books.block_size, self._pace.drafts
        for paced, run in _runs(self._due):
            if not paced:
                for _, state, end in run:
                    if state.room:  # a fork has none, and nothing to commit
                        state.commit(end, end if drafts else 0)
                continue
            filled = [state.moving for _, state, end in run if not end % size and state.publishes]
            for holdings in _by_pool(filled).values():
                holdings[0].publish_each(holdings)
            for _, state, end in run:
                state.move_to(end)

    def _allocate(self) -> list[int]:
        """Returns the rows that got no room."""
        short = [(row, s, end) for row, s, end in self._due if end >= s.room or not s.pace]
        starved = []
        for paced, run in _runs(short):
            if paced and self._add_blocks([state for _, state, _ in run]):
                continue
            for row, state, end in run:
                state.leave_pace()
                if self._books.allocate(state, end + 1, remote=False) is None:
                    starved.append(row)
        return starved

    def _add_blocks(self, states: list[LeaseState]) -> bool:
        """Gives each its next block, unless one might lack room or have to wait for a store."""
        pools = _by_pool([state.full_holdings() for state in states])
        demands = {pool.device: len(holdings) for pool, holdings in pools.items()}
        budget = self._books.memory.device
        if not budget.fits(demands) or any(k.mover.may_lose(len(v)) for k, v in pools.items()):
            return False
        budget.provide(demands)
        for holdings in pools.values():
            holdings[0].grow_each(holdings)
        for state in states:
            state.note_room(state.room + self._books.block_size)
        return True

    def _batch(
        self, states: list[LeaseState], prefills: list[Span], left_out: Collection[int]
    ) -> Batch:
        books, starts = self._books, self._ends.astype(np.int32)
        due = [each for each in self._due if each[0] not in left_out] if left_out else self._due
        rows: Sequence[int] = [row for row, _, _ in due]
        if left_out:
            kept = sorted(set(range(len(states))).difference(left_out))
            states, starts, rows = [states[row] for row in kept], starts[kept], range(len(kept))
        ends = starts + 1
        if prefills:
            rows = [*rows, *range(len(states), len(states) + len(prefills))]
            states = states + [span.state for span in prefills]
            starts = np.append(starts, np.array([span.start for span in prefills], np.int32))
            ends = np.append(ends, np.array([span.end for span in prefills], np.int32))
        batch = build_batch(self._tables, states, starts, ends, rows, books.rules, books.block_size)
        for state, _, end in prefills:
            state.plan_step(end)
        for _, state, end in due:
            state.keep_pace(self._pace, end + 1)
        return batch


def _runs(due: list[_Due]) -> list[tuple[bool, list[_Due]]]:
    """Neighbours that have a pace, or that have none."""
    return [(bool(pace), list(run)) for pace, run in groupby(due, lambda each: each[1].pace)]


def _by_pool(holdings: Iterable[Iterable[Holding]]) -> dict[TieredPool, list[Holding]]:
    pools = defaultdict(list)
    for each in holdings:
        for holding in each:
            pools[holding.pool].append(holding)
    return pools
