"""From leases to the index arrays of a step."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fd_ops.cache.batch import Batch, BlockCopy
from fd_ops.cache.manager.leases.lanes import Ints, StateLane
from fd_ops.cache.manager.leases.pace import Groups, Seating, seating_of
from fd_ops.cache.manager.leases.state import LeaseState
from fd_ops.cache.manager.leases.tables import Table, Tables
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


class Step(NamedTuple):
    """The tokens that several sequences compute, one sequence after another."""

    starts: Ints
    ends: Ints
    offsets: NDArray[np.int32]  # of the sequences among the tokens
    positions: Ints
    owners: Ints | None  # the sequence of each token, unless each has one


def decode_step(starts: Ints) -> Step:
    return Step(starts, starts + 1, np.arange(len(starts) + 1, dtype=np.int32), starts, None)


def with_spans(step: Step, spans: Sequence[Span]) -> Step:
    """A step in which these sequences follow the others."""
    if not spans:
        return step
    starts = np.append(step.starts, np.array([span.start for span in spans], np.int64))
    ends = np.append(step.ends, np.array([span.end for span in spans], np.int64))
    offsets = np.append(0, ends - starts).cumsum(dtype=np.int32)
    owners = np.repeat(np.arange(len(starts)), ends - starts)
    positions = np.arange(offsets[-1]) + (starts - offsets[:-1])[owners]
    return Step(starts, ends, offsets, positions, owners)


def batch_of(memory: Tables, spans: Sequence[Span], groups: Groups, block_size: int) -> Batch:
    states, seating = [span.state for span in spans], seating_of(np.zeros(len(spans), np.int64))
    step = with_spans(decode_step(np.empty(0, np.int64)), spans)
    return build_batch(memory, states, seating, step, groups, block_size)


def build_batch(
    memory: Tables,
    states: Sequence[LeaseState],
    seating: Seating,
    step: Step,
    groups: Groups,
    block_size: int,
) -> Batch:
    """`seating` is that in the pace of `memory`."""
    (seats, alone), starts = seating, step.starts
    lanes = memory.pace.lanes if memory.pace and len(alone) < len(states) else {}
    tables = memory.update(states, seating, (step.ends + (block_size - 1)) // block_size, groups)
    slots, copies = _slots(tables, step, block_size), {}
    if alone:  # the pace has taken the others' blocks, and knows their copies
        _check_allocated(slots)
        copies = _copies(states, starts, alone, all(p.rule.optional for p in groups.values()))
    live = {}
    for place, pool in groups.items():
        if pool.rule.stateful:
            live[pool.name] = blocks = np.empty(len(states), np.int32)
            if isinstance(lane := lanes.get(pool), StateLane):
                blocks[:] = lane.live[seats]
                copies.setdefault(pool.name, []).extend(lane.copies(seats))
            for row in alone:
                blocks[row] = states[row].holdings[place].table[0]
    new = [row for row in alone if not starts.item(row)]
    return Batch(
        positions=step.positions.astype(np.int32),
        seq_lens=step.ends.astype(np.int32),
        cu_seqlens_q=step.offsets,
        slots=slots,
        block_tables={name: table.view for name, table in tables.items()},
        state_blocks=live,
        copies={name: tuple(each) for name, each in copies.items() if each},
        new_states={name: tuple(blocks[new].tolist()) for name, blocks in live.items() if new},
        _tables=memory,
    )


def _slots(tables: Mapping[str, Table], step: Step, block_size: int) -> dict[str, Ints]:
    slots, rows = {}, step.positions % block_size
    for group, table in tables.items():
        if step.owners is None:
            blocks = table.last[: len(rows)]
        else:
            blocks = table.view[step.owners, step.positions // block_size].astype(np.int64)
        slots[group] = blocks * block_size + rows
    return slots


def _check_allocated(slots: Mapping[str, Ints]) -> None:
    for group, its_slots in slots.items():
        if its_slots.min() < 0:
            raise ValueError(f"group {group!r} lacks blocks for this step: allocate them first")


def _copies(
    states: Sequence[LeaseState], starts: Ints, rows: Sequence[int], draft: bool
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
            if draft:
                due = holding.pool.rule.optional and starts.item(row) == holding.length
                holding.copy_drafted |= due
            else:
                due = starts.item(row) == state.length and not holding.copy_drafted
            if due:
                copies.setdefault(holding.pool.name, []).extend(pending)
    return copies
