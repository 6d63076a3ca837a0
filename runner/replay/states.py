"""The prefix states of running sequences, kept so that a step hashes only its own tokens."""

from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from runner.engine.batch import Batch, Sequence
from runner.replay.activations import States, prefix_states, token_hashes


class RunningStates:
    def __init__(self) -> None:
        # The start of each sequence's latest chunk, and the state after each of the chunk's tokens.
        self._latest: WeakKeyDictionary[Sequence, tuple[int, States]] = WeakKeyDictionary()

    def advance(self, batch: Batch) -> States:
        """The state after each of the batch's tokens."""
        hashes = token_hashes(batch.token_ids, batch.positions)
        sums, starts = np.cumsum(hashes), batch.offsets[:-1]
        before = np.array([self._at(c.sequence, c.start) for c in batch.chunks], np.uint64)
        states: States = sums + (before - sums[starts] + hashes[starts])[batch.owners]
        for chunk, start in zip(batch.chunks, starts.tolist(), strict=True):
            own = states[start : start + chunk.end - chunk.start]
            self._latest[chunk.sequence] = chunk.start, own
        return states

    def after(self, sequence: Sequence, count: int, tokens: ArrayLike) -> States:
        """The state after each of `tokens`, if they followed the sequence's first `count`."""
        ids = np.asarray(tokens)
        hashes = token_hashes(ids, np.arange(count, count + len(ids)))
        return np.cumsum(hashes) + self._at(sequence, count)

    def _at(self, sequence: Sequence, count: int) -> np.uint64:
        """After the first `count` tokens. Those are never rejected drafts."""
        start, states = self._latest.get(sequence, (0, np.empty(0, np.uint64)))
        if start < count <= start + len(states):
            return np.uint64(states[count - start - 1])
        return np.uint64(prefix_states(sequence.tokens[:count], sequence.request.cache_salt)[-1])
