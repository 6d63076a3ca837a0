"""From leases to the index arrays of a step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fd_ops.cache.batch import Batch, BlockCopy
from fd_ops.cache.manager.leases.lanes import Ints, StateLane
from fd_ops.cache.manager.leases.pace import Groups
from fd_ops.cache.manager.leases.state import LeaseState
from fd_ops.cache.manager.leases.tables import Tables
from fd_ops.cache.manager.results import NO_BLOCK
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


def batch_of(memory: Tables, spans: Sequence[Span], groups: Groups, block_size: int) -> Batch:
    states, seats = [span.state for span in spans], np.zeros(len(spans), np.int64)
    starts = np.array([span.start for span in spans], np.int32)
    ends = np.array([span.end for span in spans], np.int32)
    return build_batch(memory, states, seats, starts, ends, groups, block_size)


def build_batch(
    memory: Tables,
    states: Sequence[LeaseState],
    seats: Ints,
    starts: NDArray[np.int32],
    ends: NDArray[np.int32],
    groups: Groups,
    block_size: int,
) -> Batch:
    """`seats` are the sequences' in the pace of `memory`."""
    alone = (seats == 0).nonzero()[0].tolist()
    lanes = memory.pace.lanes if memory.pace and len(alone) < len(states) else {}
    offsets = np.zeros(len(states) + 1, np.int32)
    (counts := ends - starts).cumsum(out=offsets[1:])
    owners, positions = np.arange(len(states)), starts
    if offsets[-1] > len(states):
        owners = np.repeat(owners, counts)
        positions = np.arange(offsets[-1], dtype=np.int32) + (starts - offsets[:-1])[owners]
    columns = positions // block_size
    rows = positions - columns * block_size
    widths = (ends + (block_size - 1)) // block_size
    tables = memory.update(states, seats, alone, widths, groups)
    slots = {
        name: _written(name, table[owners, columns]).astype(np.int64) * block_size + rows
        for name, table in tables.items()
    }
    copies = _copies(states, starts, alone, all(pool.rule.optional for pool in groups.values()))
    live = {}
    for place, pool in groups.items():
        if pool.rule.stateful:
            live[pool.name] = blocks = np.empty(len(states), np.int32)
            if isinstance(lane := lanes.get(pool), StateLane):
                blocks[:] = lane.live[seats]
                copies.setdefault(pool.name, []).extend(lane.copies(seats))
            for row in alone:
                blocks[row] = states[row].holdings[place].table[0]
    new = {name: tuple(blocks[starts == 0].tolist()) for name, blocks in live.items()}
    return Batch(
        positions=positions,
        seq_lens=ends,
        cu_seqlens_q=offsets,
        slots=slots,
        block_tables=tables,
        state_blocks=live,
        copies={name: tuple(each) for name, each in copies.items() if each},
        new_states={name: blocks for name, blocks in new.items() if blocks},
        _tables=memory,
    )


def _written(group: str, blocks: NDArray[np.int32]) -> NDArray[np.int32]:
    if np.count_nonzero(blocks == NO_BLOCK):
        raise ValueError(f"group {group!r} lacks blocks for this step: allocate them first")
    return blocks


def _copies(
    states: Sequence[LeaseState], starts: NDArray[np.int32], rows: Sequence[int], draft: bool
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
