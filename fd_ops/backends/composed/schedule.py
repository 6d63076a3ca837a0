"""Cutting a ragged batch into rectangles, each of which is attended by one set of operations."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fd_ops.backends.composed.tensors import Integers

MOST_QUERIES = 256  # of one sequence in a rectangle
KEYS_PER_STEP = 1024  # Paddle adds float32 terms one by one, so longer sums would drift
_MOST_ELEMENTS = 1 << 24  # in a step's keys or logits, unless one sequence alone needs more


class Queries:
    """Arrays with one entry for each query that is not padding. A window of -1 is unbounded."""

    def __init__(self, offsets: Integers, lengths: Integers, left: int, right: int) -> None:
        self.seqs = np.arange(len(lengths)).repeat(np.diff(offsets))
        ends = lengths[self.seqs]
        self.positions = ends - offsets[self.seqs + 1] + np.arange(len(ends))
        self.first_keys = np.zeros_like(ends) if left < 0 else (self.positions - left).clip(min=0)
        self.end_keys = ends if right < 0 else np.minimum(self.positions + right + 1, ends)


@dataclass(frozen=True)
class Rectangle:
    """Runs of queries of about the same size. A shorter run repeats its last query or key."""

    tokens: Integers  # [runs, queries]
    num_queries: Integers  # [runs]
    first_keys: Integers  # [runs]
    end_keys: Integers  # [runs]

    def steps(self) -> Iterator[Integers]:
        """Key positions `[runs, keys]`, which go on beyond the end of a shorter run."""
        longest = int((self.end_keys - self.first_keys).max())
        for start in range(0, longest, KEYS_PER_STEP):
            yield self.first_keys[:, None] + np.arange(start, min(start + KEYS_PER_STEP, longest))


def rectangles(
    queries: Queries, offsets: Integers, key_size: int, num_heads: int
) -> Iterator[Rectangle]:
    """Covers every query that may see a key. `key_size` counts the elements of one token's K."""
    tokens = np.arange(len(queries.seqs))
    starts = tokens[(tokens - offsets[queries.seqs]) % MOST_QUERIES == 0]
    counts = np.diff(starts, append=len(tokens))
    first, end = queries.first_keys[starts], queries.end_keys[starts + counts - 1]
    runs = np.flatnonzero(end > first)
    # Within a class neither side is padded to more than twice its size.
    classes = np.ceil(np.log2([counts[runs], (end - first)[runs]])).astype(int)
    for query_bits, key_bits in np.unique(classes, axis=1).T:
        alike = runs[(classes[0] == query_bits) & (classes[1] == key_bits)]
        per_run = min(1 << key_bits, KEYS_PER_STEP) * max(key_size, num_heads << query_bits)
        for part in np.array_split(alike, -(-len(alike) // max(1, _MOST_ELEMENTS // per_run))):
            nth = np.minimum(np.arange(counts[part].max()), counts[part, None] - 1)
            yield Rectangle(starts[part, None] + nth, counts[part], first[part], end[part])
