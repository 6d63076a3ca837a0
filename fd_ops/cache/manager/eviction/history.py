"""What was used when, and how soon it was used again, whether or not it stayed cached."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from fd_ops.cache.manager.eviction.reuse_model import MAX_USES, Ints, Waits, kind_of
from fd_ops.cache.manager.key_table import KeyTable

# Enough for stable estimates, and few enough that old traffic is forgotten.
_MIN_RUNS = 1 << 15

# "waiting" counts the run's blocks that have not been used again; "request" all of its request's.
_RUN = np.dtype([(name, "i8") for name in ("time", "kind", "uses", "waiting", "request")])
_REUSE = np.dtype([(name, "i8") for name in ("run", "wait", "blocks")])


def stretches(values: Ints) -> list[tuple[int, int]]:
    """The [start, end) of each stretch of equal values."""
    changes = (values[1:] != values[:-1]).nonzero()[0] + 1
    return list(pairwise([0, *changes.tolist(), len(values)]))


class History:
    """A ring of runs: consecutive blocks of one request that have been used equally often.

    Time counts requests. Runs are numbered from 1, and 0 stands for a forgotten one.
    """

    def __init__(self, capacity: int) -> None:
        self.now = 0
        self.num_runs = 0
        self.length = max(_MIN_RUNS, capacity)
        self._latest_run = KeyTable(capacity)
        self._runs = np.zeros(self.length, _RUN)
        self._reuses = np.zeros(2 * self.length, _REUSE)
        self._num_reuses = 0
        self._last_keys: list[bytes] = []
        self._last_runs = np.zeros(0, np.int64)

    def remembers(self, runs: Ints) -> NDArray[np.bool_]:
        return runs > max(0, self.num_runs - self.length)

    def runs_of(self, keys: Sequence[bytes]) -> Ints:
        """The run in which each of a sequence's keys was last used."""
        if keys == self._last_keys:  # as when a finished request's blocks become evictable
            return self._last_runs
        runs = self._latest_run.get(keys)
        if self.num_runs > self.length:
            runs[~self.remembers(runs)] = 0
        # A block is used whenever a later one is, which repairs what the table has lost.
        known = runs.nonzero()[0]
        if len(known) and known[-1] >= len(known):
            runs[: known[-1]] = runs[known[np.searchsorted(known, np.arange(known[-1]))]]
        return runs

    def describe(self, runs: Ints) -> tuple[Ints, Ints]:
        """The kind and the age of each run."""
        rows = runs % self.length
        return self._runs["kind"][rows], self.now - self._runs["time"][rows]

    def record(self, keys: Sequence[bytes]) -> None:
        previous = self.runs_of(keys)
        uses = np.ones(len(keys), np.int64)
        num_known, branch_uses, gap = 0, MAX_USES, 0
        for start, end in stretches(previous):
            if run := int(previous[start]):
                branch_uses, gap = self._reuse(run, end - start)
                uses[start:end] = branch_uses
                num_known = end
        self.now += 1
        runs = np.empty(len(keys), np.int64)
        for start, end in stretches(uses):
            count = int(uses[start])
            kind = kind_of(count, branch_uses, len(keys) - num_known, gap)
            self.num_runs += 1
            self._runs[self.num_runs % self.length] = self.now, kind, count, end - start, len(keys)
            runs[start:end] = self.num_runs
        self._latest_run.put(keys, runs)
        self._last_keys, self._last_runs = list(keys), runs

    def _reuse(self, run: int, blocks: int) -> tuple[int, int]:
        """Notes that blocks of a run came back. Returns their uses now, and the gap."""
        row = run % self.length
        time, _, uses, waiting, _ = self._runs[row].item()
        blocks = min(blocks, waiting)
        self._runs["waiting"][row] = waiting - blocks
        self._reuses[self._num_reuses % len(self._reuses)] = run, self.now - time, blocks
        self._num_reuses += 1
        return min(uses + 1, MAX_USES), self.now - time + 1

    def waits(self) -> tuple[Waits, Waits]:
        """The waits that ended in a reuse, and those that are still going on."""
        reuses = self._reuses[: self._num_reuses]
        reuses = reuses[self.remembers(reuses["run"])]
        origins = self._runs[reuses["run"] % self.length]
        runs = self._runs[: self.num_runs + 1]
        runs = runs[runs["waiting"] > 0]
        return (
            Waits(origins["kind"], reuses["wait"], reuses["blocks"], origins["request"]),
            Waits(runs["kind"], self.now - runs["time"], runs["waiting"], runs["request"]),
        )
