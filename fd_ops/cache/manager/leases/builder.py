"""From leases to the index arrays of a step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fd_ops.cache.batch import Batch, BlockCopy
from fd_ops.cache.manager.leases.state import LeaseState
from fd_ops.cache.manager.leases.tables import Groups, Tables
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
    states, rows = [span.state for span in spans], range(len(spans))
    starts = np.array([span.start for span in spans], np.int32)
    ends = np.array([span.end for span in spans], np.int32)
    return build_batch(memory, states, starts, ends, rows, (), groups, block_size)


def build_batch(
    memory: Tables,
    states: Sequence[LeaseState],
    starts: NDArray[np.int32],
    ends: NDArray[np.int32],
    changed: Sequence[int],
    passed: Sequence[int],
    groups: Groups,
    block_size: int,
) -> Batch:
    """Only the `changed` rows have new blocks or copies. The `passed` ones have given some back."""
    offsets = np.zeros(len(states) + 1, np.int32)
    (counts := ends - starts).cumsum(out=offsets[1:])
    owners, positions = np.arange(len(states)), starts
    if offsets[-1] > len(states):
        owners = np.repeat(owners, counts)
        positions = np.arange(offsets[-1], dtype=np.int32) + (starts - offsets[:-1])[owners]
    columns = positions // block_size
    rows = positions - columns * block_size
    tables = memory.update(states, ends, changed, passed, groups, block_size)
    rules = {pool.name: pool.rule for pool in groups.values()}
    live = {name: tables.pop(name)[:, 0].copy() for name, rule in rules.items() if rule.stateful}
    slots = {}
    for name, table in tables.items():
        if np.count_nonzero((blocks := table[owners, columns]) == NO_BLOCK):
            raise ValueError(f"group {name!r} lacks blocks for this step: allocate them first")
        slots[name] = blocks.astype(np.int64) * block_size + rows
    new = {name: tuple(blocks[starts == 0].tolist()) for name, blocks in live.items()}
    draft = all(rule.optional for rule in rules.values())
    return Batch(
        positions=positions,
        seq_lens=ends,
        cu_seqlens_q=offsets,
        slots=slots,
        block_tables=tables,
        state_blocks=live,
        copies=_copies(states, starts, changed, draft),
        new_states={name: blocks for name, blocks in new.items() if blocks},
        _tables=memory,
    )


def _copies(
    states: Sequence[LeaseState], starts: NDArray[np.int32], rows: Sequence[int], draft: bool
) -> dict[str, tuple[BlockCopy, ...]]:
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
                first = state.pace is not None or starts.item(row) == state.length
                due = first and not holding.copy_drafted
            if due:
                copies.setdefault(holding.pool.name, []).extend(pending)
    return {group: tuple(each) for group, each in copies.items()}
