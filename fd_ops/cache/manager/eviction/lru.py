"""Least recently used, tails first."""

from collections import OrderedDict
from collections.abc import Sequence


class LruPolicy:
    def __init__(self, capacity: int) -> None:
        self._queue: OrderedDict[bytes, None] = OrderedDict()

    def record(self, keys: Sequence[bytes]) -> None:
        """Recency is the order of `add`, so there is nothing to learn."""

    def add(self, keys: Sequence[bytes]) -> None:
        for key in reversed(keys):
            self._queue[key] = None

    def remove(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            del self._queue[key]

    def evict(self, count: int) -> list[bytes]:
        pop = self._queue.popitem
        return [pop(last=False)[0] for _ in range(count)]
