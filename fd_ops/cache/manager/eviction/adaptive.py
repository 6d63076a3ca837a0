"""Evicts the blocks that promise the fewest hits for the room they take."""

from collections.abc import Sequence

import numpy as np

from fd_ops._native import Shelf
from fd_ops.cache.manager.clock import Clock
from fd_ops.cache.manager.eviction.history import History, stretches
from fd_ops.cache.manager.eviction.reuse_model import ReuseModel
from fd_ops.cache.manager.eviction.ticker import Ticker

_SAMPLE = 192  # requests that a ranking draws
_SHORTLIST = 64  # and that it lists for eviction


class AdaptivePolicy:
    """Learns from all requests, hit or missed, which conversations come back and when.

    Values change with age, so no order of all blocks is kept. A ranking values a sample of the
    cached requests, along with the worst of the last ranking, and costs the same at any size.
    """

    def __init__(self, capacity: int, clock: Clock) -> None:
        self._ticker = Ticker(clock)
        self._history = History(capacity)
        self._model = ReuseModel()
        self._shelf = Shelf(capacity)
        self._random = np.random.default_rng(0)
        self._shortlist: list[tuple[int, int]] = []  # requests with their runs, worst last
        self._next_ranking = 0
        self._next_lesson = 16

    def record(self, keys: Sequence[bytes]) -> None:
        if not keys:
            return
        self._ticker.tick()
        self._history.record(keys, self._ticker.now)
        if (count := self._history.num_requests) >= self._next_lesson:
            self._model.learn(self._history.sample(self._ticker.now))
            # Often at first, while each request still changes what is known.
            self._next_lesson += min(max(16, count // 8), 512)

    def add(self, keys: Sequence[bytes]) -> None:
        if not keys:
            return
        runs = self._history.runs_of(keys)
        for start, end in reversed(stretches(runs)):
            run = int(runs[start])
            self._shelf.add(self._history.request_of(run), run, keys[start:end])

    def remove(self, keys: Sequence[bytes]) -> None:
        self._shelf.remove(keys)

    def evict(self, count: int) -> list[bytes]:
        evicted: list[bytes] = []
        while len(evicted) < count:
            evicted += self._shelf.pop(self._worst(), count - len(evicted))
        return evicted

    def _worst(self) -> int:
        """The request whose last cached blocks are worth least."""
        while self._shortlist and self._shortlist[-1][0] not in self._shelf:
            self._shortlist.pop()
        if self._shortlist and self._shelf.num_arrivals < self._next_ranking:
            request, run = self._shortlist[-1]
            if self._shelf.next_run(request) == run:
                return request
        self._rank()
        return self._shortlist[-1][0]

    def _sample(self) -> list[int]:
        """All cached requests or, if they are too many, some draws from them."""
        size = len(self._shelf)
        places = np.arange(size) if size <= _SAMPLE else self._random.integers(size, size=_SAMPLE)
        return self._shelf.requests_at(places.tolist())

    def _rank(self) -> None:
        shelf, history = self._shelf, self._history
        listed = (request for request, _ in self._shortlist if request in shelf)
        requests = {shelf.next_run(each): each for each in {*listed, *self._sample()}}
        runs = np.array(sorted(requests))
        features, ages = history.describe(runs, self._ticker.now)
        values = self._model.value(features, ages) * history.remembers(runs)
        # Of those that are about as bad as the worst, the oldest goes first, as under LRU.
        margin = self._model.margin(ages[len(ages) // 2], shelf.num_blocks)
        order = values.clip(min=values.min() * margin).argsort(kind="stable")
        self._shortlist = [(requests[run], run) for run in runs[order[:_SHORTLIST][::-1]].tolist()]
        # Among many requests, a few more change little.
        self._next_ranking = shelf.num_arrivals + min(1 + len(shelf) // 32, 16)
