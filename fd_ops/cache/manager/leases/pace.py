"""The decode steps in which nothing happens to a sequence but that it grows by a token."""

from collections.abc import Hashable, Sequence
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


class Pace:
    """The sequences that only `advance` has moved since one set of tables showed them.

    Each has a *seat*: a row of these arrays, where its steps are noted without a visit to its
    lease. The lease catches up when it is *due*, which is at its next block boundary or sooner,
    or when it leaves. Seat 0 stands for every sequence without one, and is always due.

    Attributes:
        ahead: the sequences lack the token of their next step.
        drafts: their optional groups are committed too.
    """

    def __init__(self, block_size: int, ahead: bool, drafts: bool) -> None:
        self.block_size, self.ahead, self.drafts = block_size, ahead, drafts
        self._seats: dict[Hashable, int] = {}
        self._vacant: list[int] = []
        self._last_asked: tuple[Sequence[Hashable], Ints] | None = None  # of `seats_of`
        self._ends = np.zeros(1, np.int64)  # of the last batch that the lease knows of
        self._due_at = np.zeros(1, np.int64)  # the end of the step whose commit needs the lease
        self._steps = np.zeros(1, np.int64)  # since that batch
        self._tokens = np.zeros((1, block_size), "<i4")  # one for each of those

    def seats_of(self, sequences: Sequence[Hashable]) -> Ints:
        if not self._last_asked or self._last_asked[0] != sequences:
            seats = map(self._seats.get, sequences, repeat(0))
            self._last_asked = sequences, np.fromiter(seats, np.int64, len(sequences))
        return self._last_asked[1]

    def join(self, sequence: Hashable) -> None:
        """It needs a `schedule` before its next step."""
        if not self._vacant:
            count = len(self._ends)
            self._vacant += range(count, 2 * count)
            self._ends, self._due_at, self._steps, self._tokens = (
                np.concatenate([each, np.zeros_like(each)])
                for each in (self._ends, self._due_at, self._steps, self._tokens)
            )
        self._seats[sequence], self._last_asked = self._vacant.pop(), None

    def schedule(self, sequence: Hashable, end: int, due_at: int) -> None:
        """Its lease has caught up, and is in a batch with this end."""
        seat = self._seats[sequence]
        self._ends[seat], self._due_at[seat] = end, due_at

    def steps_of(self, sequence: Hashable) -> int:
        """How far its lease is behind."""
        return self._steps.item(self._seats.get(sequence, 0))

    def step(self, seats: Ints, tokens: NDArray[np.int32]) -> tuple[Ints, Ints, list[bytes]]:
        """Notes a token for each seat.

        Returns where each step has ended, which of them are due, and the tokens that those lack.
        """
        steps = self._steps[seats]
        self._tokens.put(seats * self.block_size + steps, tokens)
        ends = self._ends[seats] + steps
        due = (ends >= self._due_at[seats]).nonzero()[0]
        steps += 1
        rows = self._tokens[seats[due]].view(f"V{self._tokens.strides[0]}").ravel().tolist()
        sizes = (steps[due] * self._tokens.itemsize).tolist()
        steps[due] = 0
        self._steps[seats] = steps
        return ends, due, [row[:size] for row, size in zip(rows, sizes, strict=True)]

    def leave(self, sequence: Hashable) -> bytes:
        """Returns the tokens that its lease lacks."""
        self._vacant.append(seat := self._seats.pop(sequence))
        steps, self._steps[seat], self._last_asked = self._steps.item(seat), 0, None
        return self._tokens[seat, :steps].tobytes()
