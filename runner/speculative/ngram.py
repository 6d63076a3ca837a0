"""speculative=ngram: guess that the context goes on as it did the last time."""

import numpy as np
from numpy.typing import NDArray

from runner.config.schema import NgramSpeculative
from runner.engine.batch import Sequence
from runner.engine.drafting import Drafter, Drafts


class NgramDrafter(Drafter):
    def __init__(self, options: NgramSpeculative) -> None:
        super().__init__(options.num_speculative_tokens)
        self._options = options

    def propose(self, sequence: Sequence, limit: int) -> Drafts:
        tokens = sequence.tokens
        size, end = longest_repeat(tokens, self._options.max_ngram_size)
        if size < self._options.min_ngram_size:
            return ()
        # Where the context runs out, the drafts continue it, so a short cycle goes round again.
        return tuple(np.resize(tokens[end : end + limit], limit).tolist())


def longest_repeat(tokens: NDArray[np.int32], max_size: int) -> tuple[int, int]:
    """The size of the longest ending of `tokens` that came before, and where it last ended."""
    ends = np.flatnonzero(tokens[:-1] == tokens[-1]) + 1
    size = end = 0
    while len(ends) and size < max_size:
        size, end = size + 1, int(ends[-1])
        ends = ends[ends > size]
        ends = ends[tokens[ends - size - 1] == tokens[-size - 1]]
    return size, end
