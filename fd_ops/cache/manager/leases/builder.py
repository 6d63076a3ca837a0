"""From leases to the index arrays of a step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fd_ops._native import Step
from fd_ops.cache.batch import Batch, BlockCopy
from fd_ops.cache.manager.leases.lanes import Ints, StateLane
from fd_ops.cache.manager.leases.pace import Groups, Seating, seating_of
from fd_ops.cache.manager.leases.state import LeaseState
from fd_ops.cache.manager.leases.tables import Tables
from fd_ops.runtime.scalars import check_integer


class Span(NamedTuple):
    """The tokens of one sequence that a step computes."""

    state: LeaseState
    start: int
    end: int


def checked_span(state: LeaseState, start: int | None, end: int, groups: Groups) -> Span:
    if max(groups, default=len(state.holdings)) >= len(state.holdings):
        raise ValueError("this sequence runs without draft layers")
    committed = state.holdings[min(groups)].length
    start = committed if start is None else check_integer(start, "a step's start", committed)
    if check_integer(end, "a step's end", start + 1) > state.room:
        raise ValueError(f"a step ends at {end}, but room is allocated for {state.room} tokens")
    return Span(state, start, end)


def step_of(positions: Ints, spans: Sequence[Span], block_size: int) -> Step:
    """Some sequences compute one token each, at these positions, and the spans follow them."""
    return Step(positions, [(start, end) for _, start, end in spans], block_size)


def batch_of(memory: Tables, spans: Sequence[Span], groups: Groups, block_size: int) -> Batch:
    states, seating = [span.state for span in spans], seating_of(np.zeros(len(spans), np.int64))
    step = step_of(np.empty(0, np.int64), spans, block_size)
    return build_batch(memory, states, seating, step, groups)


def build_batch(
    memory: Tables, states: Sequence[LeaseState], seating: Seating, step: Step, groups: Groups
) -> Batch:
    """`seating` is that in the pace of `memory`."""
    seats, alone = seating
    tables = memory.update(states, seating, step, groups)
    slots = {name: table.slots(step) for name, table in tables.items()}
    copies = _copies(states, step, alone, groups)  # the lanes know those of the other rows
    live = {}
    for place, pool in groups.items():
        if pool.rule.stateful:
            live[pool.name] = blocks = np.empty(len(states), np.int32)
            if isinstance(lane := memory.lanes.get(pool), StateLane):
                copies.setdefault(pool.name, []).extend(lane.show(seats, blocks))
            for row in alone:
                blocks[row] = states[row].holdings[place].table[0]
    new = [row for row in alone if not step.start_of(row)]
    positions, seq_lens, cu_seqlens_q = step.indices()
    return Batch(
        positions=positions,
        seq_lens=seq_lens,
        cu_seqlens_q=cu_seqlens_q,
        slots=slots,
        block_tables={name: table.view for name, table in tables.items()},
        state_blocks=live,
        copies={name: tuple(each) for name, each in copies.items() if each},
        new_states={name: tuple(blocks[new].tolist()) for name, blocks in live.items() if new},
        _tables=memory,
    )


def _copies(
    states: Sequence[LeaseState], step: Step, rows: Sequence[int], groups: Groups
) -> dict[str, list[BlockCopy]]:
    """A copy comes before the first write to its group since the last commit, and never after it.

    The model's step makes those of the draft layers too, unless their step has come first.
    """
    copies: dict[str, list[BlockCopy]] = {}
    for row in rows:
        state = states[row]
        for holding in state.holdings:
            if not (pending := holding.copies):
                continue
            if all(pool.rule.optional for pool in groups.values()):
                due = holding.pool.rule.optional and step.start_of(row) == holding.length
                holding.copy_drafted |= due
            else:
                due = step.start_of(row) == state.length and not holding.copy_drafted
            if due:
                copies.setdefault(holding.pool.name, []).extend(pending)
    return copies
