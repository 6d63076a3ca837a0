"""One decode step for many sequences: what `append`, `commit`, `allocate` and `batch` would do.

Most sequences only grow by a token, which their `Pace` notes. Those that fill a block, or leave one
behind, go to each pool together. A sequence that has no pace, as after a call of its own, goes
through the single calls.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from fd_ops.cache.batch import Batch
from fd_ops.cache.manager.books import Books
from fd_ops.cache.manager.keys import pack_tokens
from fd_ops.cache.manager.leases.builder import Span, build_batch, checked_span
from fd_ops.cache.manager.leases.lease import Lease
from fd_ops.cache.manager.leases.state import LeaseState
from fd_ops.cache.manager.leases.tables import Groups, Tables

Due = tuple[list[LeaseState], list[int]]  # some of a step's sequences, and their lengths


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
        self._moving = books.groups if drafts else books.required  # the groups that it commits
        self._leases = list(tokens)
        self._tokens = np.frombuffer(pack_tokens(list(tokens.values())), "<i4")
        self._states: list[LeaseState] = []
        self._ends = np.empty(0, np.int64)  # of the step that has run
        self._growing: list[int] = []  # the rows that may need a block
        self._passed: list[int] = []  # and those that have given one back

    def run(self) -> tuple[Batch, list[Lease]]:
        books, again = self._books, bool(self._states)
        self._states = self._states or books.states(self._leases)
        # Another thread may have released some during the errand, too late to refuse the call.
        released = self._forget_released() if again else []
        prefills = {k: end for k, end in self._prefills.items() if not again or books.has(k)}
        spans = [
            checked_span(books.state(k), None, end, books.required) for k, end in prefills.items()
        ]
        if not again:
            self._end_step()
        left_out = sorted(released + self._allocate())
        batch = self._batch(spans, left_out)
        leases = [self._leases[row] for row in left_out]
        return batch, leases + [lease for lease in self._prefills if lease not in prefills]

    def give_up(self) -> None:
        """After `run` has raised. The batch that the pace has noted will never be computed."""
        for state in self._states if len(self._ends) else ():
            state.miss_step()

    def _forget_released(self) -> list[int]:
        """Returns their rows."""
        rows = [row for row, lease in enumerate(self._leases) if not self._books.has(lease)]
        self._growing = [row for row in self._growing if row not in rows]
        return rows

    def _end_step(self) -> None:
        """Appends and commits. Nothing changes before those without a pace have been checked."""
        states, pace = self._states, self._pace
        seats = pace.seats_of(states)
        alone = {row: states[row].step_done(pace) for row in (seats == 0).nonzero()[0].tolist()}
        self._ends, filled, self._passed = pace.step(seats, self._tokens)
        for row, tokens in zip(filled, pace.take_tokens(seats[filled]), strict=True):
            states[row].chain.packed += tokens
        for row, end in alone.items():
            self._ends[row] = end
            if not pace.ahead or len(states[row].chain) < end:
                states[row].chain.packed += self._tokens[row : row + 1].tobytes()
        self._growing = sorted([*filled, *alone])
        try:
            self._commit(filled, self._passed, alone)
        except Exception as error:  # the pace has moved every sequence, and its pools only some
            self._books.on_failure(f"{error!r} in advance")
            raise

    def _due(self, rows: list[int]) -> Due:
        states = self._states
        return [states[row] for row in rows], self._ends.take(rows).tolist()

    def _commit(self, filled: list[int], passed: list[int], alone: Iterable[int]) -> None:
        states, ends = self._states, self._ends
        publishing = self._due([row for row in filled if states[row].publishes])
        for holdings, _, _ in _by_group(self._moving, *publishing):
            holdings[0].publish_each(holdings)
        if passed:
            self._give_back(*self._due(passed))
        if self._books.tails:
            self._keep_latest(*publishing)
        for row in alone:
            if states[row].room:  # a fork has none, and nothing to commit
                end = ends.item(row)
                states[row].commit(end, end if self._pace.drafts else 0)

    def _give_back(self, states: list[LeaseState], ends: list[int]) -> None:
        groups = {place: pool for place, pool in self._moving.items() if not pool.keeps_all}
        for holdings, owners, lengths in _by_group(groups, states, ends):
            self._pace.schedule(owners, holdings[0].pass_each(holdings, lengths))

    def _keep_latest(self, states: list[LeaseState], ends: list[int]) -> None:
        for holdings, owners, lengths in _by_group(self._books.stateful, states, ends):
            holdings[0].checkpoint_each(holdings)
            # They go on in copies, whose sources the next commit gives back.
            self._pace.schedule(owners, 0)
            for state, length in zip(owners, lengths, strict=True):
                state.room = length
        for state, end in zip(states, ends, strict=True):
            state.note_resumable(end)
        for holdings, owners, _ in _by_group(self._books.tails, states, ends):
            holdings[0].await_latest_each(holdings, [state.latest for state in owners])

    def _allocate(self) -> list[int]:
        """Returns the rows that got no room."""
        states, starved = self._states, []
        steps = zip(self._growing, self._ends[self._growing].tolist(), strict=True)
        short = [row for row, end in steps if end >= states[row].room or not states[row].pace]
        for pace, run in groupby(short, lambda row: states[row].pace):
            rows = list(run)
            if pace and self._add_blocks(*self._due(rows)):
                continue
            for row in rows:
                states[row].miss_step()
                if not self._books.allocate(states[row], self._ends.item(row) + 1, remote=False):
                    starved.append(row)
        return starved

    def _add_blocks(self, states: list[LeaseState], ends: list[int]) -> bool:
        """Gives each its next block, unless one might lack room or have to wait for a store."""
        pools = {
            holdings[0].pool: full
            for holdings, _, lengths in _by_group(self._books.groups, states, ends)
            if (full := holdings[0].full_among(holdings, lengths))
        }
        demands = {pool.device: len(holdings) for pool, holdings in pools.items()}
        budget = self._books.memory.device
        if not budget.fits(demands) or any(k.mover.may_lose(len(v)) for k, v in pools.items()):
            return False
        budget.provide(demands)
        for holdings in pools.values():
            holdings[0].grow_each(holdings)
        for state in states:
            state.room += self._books.block_size
        return True

    def _batch(self, prefills: list[Span], left_out: Collection[int]) -> Batch:
        books, states, starts = self._books, self._states, self._ends.astype(np.int32)
        rows: Sequence[int] = self._growing
        if left_out:
            kept = sorted(set(range(len(states))).difference(left_out))
            states, starts, rows = [states[row] for row in kept], starts[kept], range(len(kept))
        ends = starts + 1
        if prefills:
            rows = [*rows, *range(len(states), len(states) + len(prefills))]
            states = states + [span.state for span in prefills]
            starts = np.append(starts, np.array([span.start for span in prefills], np.int32))
            ends = np.append(ends, np.array([span.end for span in prefills], np.int32))
        passed = () if left_out else self._passed
        batch = build_batch(
            self._tables, states, starts, ends, rows, passed, books.required, books.block_size
        )
        for state, _, end in prefills:
            state.plan_step(end)
        for row in self._growing:
            if not self._states[row].pace and row not in left_out:
                self._states[row].join(self._pace, self._ends.item(row) + 1)
        return batch


def _by_group(
    groups: Groups, states: list[LeaseState], ends: list[int]
) -> Iterator[tuple[list[Any], list[LeaseState], list[int]]]:
    """Each group's holdings, with their sequences and lengths. Some may lack an optional group."""
    for place, pool in groups.items() if states else ():
        if not pool.rule.optional:
            yield [state.holdings[place] for state in states], states, ends
            continue
        pairs = zip(states, ends, strict=True)
        if found := [(h, s, end) for s, end in pairs for h in s.holdings if h.pool is pool]:
            holdings, owners, lengths = zip(*found, strict=True)
            yield list(holdings), list(owners), list(lengths)
