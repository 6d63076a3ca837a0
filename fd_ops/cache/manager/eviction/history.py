"""What was used when, and how soon it was used again, whether or not it stayed cached."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fd_ops.cache.manager.eviction.reuse_model import Floats, Waits
from fd_ops.cache.manager.key_table import KeyTable

Ints = NDArray[np.int64]

_MIN_RUNS = 1 << 15  # so that a small cache, too, sees the waits that it cannot afford
_RECENT_RUNS = 1024  # learning takes all of these, and ever fewer of the older ones
_OLDER_RUNS = 4096  # at most, or a lesson would make its caller pause
_PACE_TURNS = 5  # a pace is the mean over about so many waits
_MAX_USES = 32  # a system prompt's count would otherwise outweigh every other feature


class _Run(NamedTuple):
    """Consecutive blocks of one request that have the same past."""

    request: int
    time: float
    request_blocks: int
    blocks: int
    uses: int
    pace: float  # the mean logarithm of the waits between its uses
    is_tip: bool  # it ends a conversation, as opposed to a prefix at which prompts branch
    new_blocks: int  # of its request, which no earlier one had
    reused: int = 0  # how many of its blocks have come back
    wait: float = 0.0  # until most of them did

    @property
    def is_continued(self) -> bool:
        """The next turn may leave some blocks behind, but not all that this one added."""
        return self.is_tip and self.blocks - self.reused < max(1, self.new_blocks)


_ROW = np.dtype(list(_Run.__annotations__.items()))


def stretches(values: NDArray[Any]) -> list[tuple[int, int]]:
    """The [start, end) of each stretch of equal values."""
    changes = (values[1:] != values[:-1]).nonzero()[0] + 1
    return list(pairwise([0, *changes.tolist(), len(values)]))


class History:
    """A ring of runs, which are numbered from 1. The number 0 stands for a forgotten one.

    A request that goes on where an earlier one ended is the next turn of a conversation. Its new
    blocks join the old ones in one run, so that the conversation is kept or given up as a whole.
    """

    def __init__(self, capacity: int) -> None:
        self.num_requests = 0
        self._num_runs = 0
        self._rows = np.zeros(max(_MIN_RUNS, capacity), _ROW)
        self._latest_run = KeyTable(capacity)
        self._latest_run.touch_if_large()
        self._last_keys: list[bytes] = []
        self._last_runs = np.zeros(0, np.int64)

    def remembers(self, runs: Ints) -> NDArray[np.bool_]:
        return runs > max(0, self._num_runs - len(self._rows))

    def runs_of(self, keys: Sequence[bytes]) -> Ints:
        """The run in which each of a sequence's keys was last used."""
        if keys == self._last_keys:  # as when a finished request's blocks become evictable
            return self._last_runs
        runs = self._latest_run.get(keys)
        if self._num_runs > len(self._rows):
            runs[~self.remembers(runs)] = 0
        # A block is used whenever a later one is, which repairs what the table has lost.
        known = runs.nonzero()[0]
        if len(known) and known[-1] >= len(known):
            runs[: known[-1]] = runs[known[np.searchsorted(known, np.arange(known[-1]))]]
        return runs

    def request_of(self, run: int) -> int:
        return run and int(self._rows["request"][run % len(self._rows)])

    def record(self, keys: Sequence[bytes], now: float) -> None:
        self.num_requests += 1
        runs = self._split(self.runs_of(keys), now)
        numbers = np.arange(len(runs)) + self._num_runs + 1
        for run in runs:
            self._num_runs += 1
            self._rows[self._num_runs % len(self._rows)] = run
        self._last_keys, self._last_runs = list(keys), numbers.repeat([r.blocks for r in runs])
        self._latest_run.put(keys, self._last_runs)

    def _split(self, previous: Ints, now: float) -> list[_Run]:
        """The runs of a request whose blocks were last used in the runs `previous`."""
        total, known = len(previous), int(np.count_nonzero(previous))
        new = total - known
        runs: list[_Run] = []
        request, origin = self.num_requests, None
        for start, end in stretches(previous[:known]) if known else ():
            old = self._reuse(int(previous[start]), end - start, now)
            goes_on = end == known and old.is_continued
            blocks = end - start + goes_on * new
            # Neighbours with much the same past are joined, or every branch would add a run.
            before, origin = origin, (old.request, old.uses.bit_length(), goes_on)
            if origin == before:
                runs[-1] = runs[-1]._replace(blocks=runs[-1].blocks + blocks)
                continue
            pace = old.pace + (math.log1p(now - old.time) - old.pace) / min(old.uses, _PACE_TURNS)
            runs.append(_Run(request, now, total, blocks, old.uses + 1, pace, goes_on, new))
        if new and not (runs and runs[-1].is_tip):
            runs.append(_Run(request, now, total, new, 1, 0.0, True, new))
        return runs

    def _reuse(self, number: int, blocks: int, now: float) -> _Run:
        """Notes that some of a run's blocks have come back."""
        row = self._rows[number % len(self._rows)]
        if blocks > row["reused"]:
            row["wait"] = now - row["time"]
        row["reused"] = min(row["reused"] + blocks, row["blocks"])
        return _Run(*row.item())

    def describe(self, runs: Ints, now: float) -> tuple[Floats, Floats]:
        """The features `[feature, run]`, with NaN where one does not apply, and the ages."""
        rows = self._rows.take(runs % len(self._rows))
        uses, is_tip = rows["uses"], rows["is_tip"]
        features = [
            is_tip,
            uses == 1,
            np.log(uses.clip(1, _MAX_USES)),
            np.where(is_tip, np.log1p(rows["new_blocks"]), np.nan),
            np.where(uses > 1, rows["pace"], np.nan),
        ]
        return np.array(features), now - rows["time"]

    def sample(self, now: float) -> Waits:
        """Recent runs tell about short waits in today's traffic, and old ones about long waits."""
        count = min(self._num_runs, len(self._rows))
        recent = min(count, _RECENT_RUNS)
        depth = math.log(count / recent)
        older = recent * np.exp(np.arange(0, depth, max(1 / recent, depth / _OLDER_RUNS)))
        runs = self._num_runs - np.r_[:recent, older.astype(np.int64)]
        rows = self._rows.take(runs % len(self._rows))
        # The blocks of a request share their fate, so together they are one observation.
        ended = rows["reused"] / rows["request_blocks"]
        ongoing = rows["blocks"] / rows["request_blocks"] - ended
        features, ages = self.describe(runs, now)
        arrivals = rows["blocks"][:recent] / (ages[recent - 1] + 1)
        return Waits(features, ages, rows["wait"], ended, ongoing, arrivals)
