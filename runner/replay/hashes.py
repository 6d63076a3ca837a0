"""The prefix hashes of running sequences, kept so that a step hashes only its own tokens."""

from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from runner.engine.batch import Batch, Sequence
from runner.replay.activations import Hashes, prefix_hashes, token_terms


class RunningHashes:
    def __init__(self) -> None:
        # Of each sequence's latest chunk: its start, and the hash after each of its tokens.
        self._latest: WeakKeyDictionary[Sequence, tuple[int, list[int]]] = WeakKeyDictionary()

    def advance(self, batch: Batch) -> tuple[Hashes, Hashes]:
        """The hash before each of the batch's chunks, and after each of its tokens."""
        terms = token_terms(batch.token_ids, batch.paged.positions)
        sums, starts = np.cumsum(terms), batch.offsets[:-1]
        before = np.array([self._at(c.sequence, c.start) for c in batch.chunks], np.uint64)
        hashes: Hashes = sums + (before - sums[starts] + terms[starts])[batch.owners]
        values, spans = hashes.tolist(), pairwise(batch.offsets.tolist())
        for chunk, (start, end) in zip(batch.chunks, spans, strict=True):
            self._latest[chunk.sequence] = chunk.start, values[start:end]
        return before, hashes

    def after(self, sequence: Sequence, count: int, tokens: ArrayLike) -> Hashes:
        """The hash after each of `tokens`, if they followed the sequence's first `count`."""
        ids = np.asarray(tokens)
        terms = token_terms(ids, np.arange(count, count + len(ids)))
        return np.cumsum(terms) + np.uint64(self._at(sequence, count))

    def _at(self, sequence: Sequence, count: int) -> int:
        """After the first `count` tokens. Those are never rejected drafts."""
        start, hashes = self._latest.get(sequence, (0, ()))
        if start < count <= start + len(hashes):
            return hashes[count - start - 1]
        return int(prefix_hashes(sequence.tokens[:count], sequence.request.scope)[-1])
