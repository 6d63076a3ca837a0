"""The lengths, offsets and block ids of a batch, read to the host and checked there."""

import numpy as np

from fd_ops.backends.composed.tensors import Integers, download
from fd_ops.runtime.frameworks import Tensor


def first(mask: np.typing.NDArray[np.bool_]) -> int | None:
    """Where the first true value is."""
    found = np.flatnonzero(mask)
    return int(found[0]) if len(found) else None


class Sequences:
    def __init__(self, block_table: Tensor, seq_lens: Tensor, k_cache: Tensor, width: int) -> None:
        """Takes the first `width` columns of the table."""
        self.table, self.lengths = download(block_table)[:, :width], download(seq_lens)
        self.num_blocks, _, self.block_size, _ = k_cache.shape
        capacity = self.table.shape[1] * self.block_size
        if (seq := first((self.lengths < 0) | (self.lengths > capacity))) is not None:
            raise ValueError(
                f"seq_lens[{seq}] must be from 0 to the {capacity} tokens that a row of "
                f"block_table holds, got {self.lengths[seq]}"
            )

    def blocks(self, seqs: Integers, positions: Integers) -> Integers:
        """The blocks that hold these tokens."""
        seqs, columns = np.broadcast_arrays(seqs, positions // self.block_size)
        blocks = self.table[seqs, columns]
        if (i := first((blocks < 0) | (blocks >= self.num_blocks))) is not None:
            raise ValueError(
                f"block_table[{seqs.flat[i]}] must hold block ids from 0 to "
                f"{self.num_blocks - 1}, got {blocks.flat[i]}"
            )
        return np.asarray(blocks)

    def last_slots(self) -> Integers:
        """The slot of each sequence's last token; -1 if it is empty."""
        slots, live = np.full_like(self.lengths, -1), np.flatnonzero(self.lengths)
        last = self.lengths[live] - 1
        slots[live] = self.blocks(live, last) * self.block_size + last % self.block_size
        return slots


def read_offsets(cu_seqlens_q: Tensor | None, num_tokens: int) -> Integers:
    """Where each sequence's queries start, and where the last one's end."""
    if cu_seqlens_q is None:
        return np.arange(num_tokens + 1)
    offsets = download(cu_seqlens_q)
    wrong = (np.diff(offsets, prepend=0) < 0) | (offsets > num_tokens)
    wrong[0] = offsets[0] != 0
    if (i := first(wrong)) is not None:
        raise ValueError(
            f"cu_seqlens_q must rise from 0 to at most the {num_tokens} tokens of q, "
            f"got {offsets[i]} at index {i}"
        )
    return offsets
