"""One decode step for many sequences: what `append`, `commit`, `allocate` and `batch` would do.

A `Pace` does that for all its sequences together. One that has no pace, as after a call of its own,
goes through the single calls, and then joins it.
"""

from collections.abc import Collection, Mapping

import numpy as np

from fd_ops.cache.batch import Batch
from fd_ops.cache.manager.books import Books
from fd_ops.cache.manager.keys import pack_tokens
from fd_ops.cache.manager.leases.builder import Span, build_batch, checked_span, step_of
from fd_ops.cache.manager.leases.lease import Lease
from fd_ops.cache.manager.leases.pace import seating_of
from fd_ops.cache.manager.leases.state import LeaseState
from fd_ops.cache.manager.leases.tables import Tables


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
        self._pace = tables.pace_for(books.groups, bool(ahead), bool(drafts))
        self._leases = list(tokens)
        self._tokens = np.frombuffer(pack_tokens(tokens.values()), np.int32)
        self._states: list[LeaseState] = []
        self._ends = np.empty(0, np.int64)  # of the step that has run

    def run(self) -> tuple[Batch, list[Lease]]:
        books, again = self._books, bool(self._states)
        self._states = self._states or books.states(self._leases)
        # Another thread may have released some during the errand, too late to refuse the call.
        released = [row for row, k in enumerate(self._leases) if not books.has(k)] if again else []
        prefills = {k: end for k, end in self._prefills.items() if not again or books.has(k)}
        spans = [
            checked_span(books.state(k), None, end, books.required) for k, end in prefills.items()
        ]
        if not again:
            self._end_step()
        left_out = sorted(released + self._allocate(released))
        batch = self._batch(spans, left_out)
        leases = [self._leases[row] for row in left_out]
        return batch, leases + [lease for lease in self._prefills if lease not in prefills]

    def give_up(self) -> None:
        """After `run` has raised. The batch that the pace has noted will never be computed."""
        for state in self._states if len(self._ends) else ():
            state.miss_step()

    def _end_step(self) -> None:
        """Appends and commits. Nothing changes before those without a pace have been checked."""
        states, pace = self._states, self._pace
        seats, unseated = pace.seating(states)
        alone = {row: states[row].step_done(pace) for row in unseated}
        self._ends, filled, passed = pace.seats.step(seats, self._tokens)
        for row, end in alone.items():
            self._ends[row] = end
            if not pace.ahead or len(states[row].chain) < end:
                states[row].chain.packed += self._tokens[row].tobytes()
        try:
            self._commit(filled, passed, alone)
        except Exception as error:  # the pace has moved every sequence, and its pools only some
            self._books.on_failure(f"{error!r} in advance")
            raise

    def _commit(self, filled: list[int], passed: list[int], alone: Mapping[int, int]) -> None:
        if filled or passed:
            self._pace.commit(filled, passed)
        for row, end in alone.items():
            if (state := self._states[row]).room:  # a fork has none, and nothing to commit
                state.commit(end, end if self._pace.drafts else 0)

    def _allocate(self, released: Collection[int]) -> list[int]:
        """Returns the rows that got no room."""
        states, pace, starved = self._states, self._pace, []
        for rows, seats in pace.seats.lack_room(pace.seating(states).seats):
            if seats[0] and pace.grow(seats):
                continue
            for row in (row for row in rows if row not in released):
                states[row].miss_step()
                if not self._books.allocate(states[row], self._ends.item(row) + 1, remote=False):
                    starved.append(row)
        return starved

    def _batch(self, prefills: list[Span], left_out: list[int]) -> Batch:
        states, starts = self._states, self._ends
        if left_out:
            kept = sorted(set(range(len(states))).difference(left_out))
            states, starts = [states[row] for row in kept], starts[kept]
        seating = self._pace.seating(states)
        joining = seating.alone
        if prefills:
            states = states + [span.state for span in prefills]
            seating = seating_of(np.append(seating.seats, [0] * len(prefills)))
        step = step_of(starts, prefills, self._books.block_size)
        batch = build_batch(self._tables, states, seating, step, self._books.required)
        for state, _, end in prefills:
            state.plan_step(end)
        for row in joining:
            states[row].join(self._pace, starts.item(row) + 1)
        return batch
