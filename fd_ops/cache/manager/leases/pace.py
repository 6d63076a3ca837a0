"""The decode steps in which nothing happens to a sequence but that it grows by a token."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from fd_ops.cache.manager.pools.tiered_pool import LONGEST

Ints = NDArray[np.int64]


class Pace:
    """The sequences that only `advance` has moved since one set of tables showed them.

    Each has a *seat*: a row of these arrays, where its steps are noted without a visit to its
    lease. The lease gets its tokens when they fill a block, and its lengths when it leaves. Seat 0
    stands for every sequence without one.

    Attributes:
        ahead: the sequences lack the token of their next step.
        drafts: their optional groups are committed too.
    """

    def __init__(self, block_size: int, ahead: bool, drafts: bool) -> None:
        self.block_size, self.ahead, self.drafts = block_size, ahead, drafts
        self._seats: dict[Hashable, int] = {}
        self._vacant: list[int] = []
        self._last_asked: tuple[Sequence[Hashable], Ints] | None = None  # of `seats_of`
        self._lengths = np.zeros(1, np.int64)  # that are committed
        self._keeps_until = np.full(1, LONGEST)  # the length at which it gives a block back
        self._counts = np.zeros(1, np.int64)  # of the tokens that its lease lacks
        self._tokens = np.zeros((1, block_size), "<i4")

    def seats_of(self, sequences: Sequence[Hashable]) -> Ints:
        if not self._last_asked or self._last_asked[0] != sequences:
            seats = map(self._seats.get, sequences, repeat(0))
            self._last_asked = sequences, np.fromiter(seats, np.int64, len(sequences))
        return self._last_asked[1]

    def join(self, sequence: Hashable, length: int, keeps_until: int) -> None:
        if not self._vacant:
            count = len(self._lengths)
            self._vacant += range(count, 2 * count)
            self._lengths, self._keeps_until, self._counts, self._tokens = (
                np.concatenate([each, np.zeros_like(each)])
                for each in (self._lengths, self._keeps_until, self._counts, self._tokens)
            )
        seat = self._vacant.pop()
        self._lengths[seat], self._keeps_until[seat] = length, keeps_until
        self._seats[sequence], self._last_asked = seat, None

    def length_of(self, sequence: Hashable) -> int:
        return self._lengths.item(self._seats.get(sequence, 0))

    def schedule(self, sequences: Iterable[Hashable], lengths: list[int] | int) -> None:
        """They have a block to give back at these lengths, if not before."""
        seats = np.array(list(map(self._seats.__getitem__, sequences)))
        self._keeps_until[seats] = np.minimum(self._keeps_until[seats], lengths)

    def step(self, seats: Ints, tokens: NDArray[np.int32]) -> tuple[Ints, list[int], list[int]]:
        """Notes a token for each seat.

        Returns their lengths, and the rows that have filled a block, and that have passed one.
        The latter need a new `schedule`.
        """
        counts, lengths = self._counts[seats], self._lengths[seats] + 1
        self._tokens[seats, counts] = tokens
        self._counts[seats], self._lengths[seats] = counts + 1, lengths
        self._counts[0] = self._lengths[0] = 0
        filled = ((lengths % self.block_size == 0) & (seats > 0)).nonzero()[0]
        passed = (lengths >= self._keeps_until[seats]).nonzero()[0]
        self._keeps_until[seats[passed]] = LONGEST
        return lengths, filled.tolist(), passed.tolist()

    def take_tokens(self, seats: Ints) -> list[bytes]:
        """Those that the leases lack."""
        rows = self._tokens[seats].view(f"V{self._tokens.strides[0]}").ravel().tolist()
        sizes = (self._counts[seats] * self._tokens.itemsize).tolist()
        self._counts[seats] = 0
        return [row[:size] for row, size in zip(rows, sizes, strict=True)]

    def leave(self, sequence: Hashable) -> bytes:
        """Returns the tokens that its lease lacks."""
        self._vacant.append(seat := self._seats.pop(sequence))
        count, self._counts[seat], self._last_asked = self._counts.item(seat), 0, None
        return self._tokens[seat, :count].tobytes()
