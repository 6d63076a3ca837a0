"""Least recently used, tails first."""

from array import array
from collections.abc import Sequence

import numpy as np

from fd_ops.cache.manager.key_map import key_map


class LruPolicy:
    """A ring of nodes, in which node 0 lies between the newest and the oldest.

    An `OrderedDict` of a million keys would stop its caller whenever it is resized or collected.
    """

    def __init__(self, capacity: int) -> None:
        self._nodes = key_map(capacity)
        self._keys = np.empty(capacity + 1, object)
        self._newer, self._older = (array("i", [0]) * (capacity + 1) for _ in range(2))
        self._unused = array("i", range(capacity, 0, -1))

    def record(self, keys: Sequence[bytes]) -> None:
        """Recency is the order of `add`, so there is nothing to learn."""

    def add(self, keys: Sequence[bytes]) -> None:
        newer, older = self._newer, self._older
        newest, keys = older[0], keys[::-1]
        nodes = self._nodes.setdefault_each(keys, [self._unused.pop() for _ in keys])
        for key, node in zip(keys, nodes, strict=True):
            self._keys[node], older[node], newer[newest] = key, newest, node
            newest = node
        older[0], newer[newest] = newest, 0

    def remove(self, keys: Sequence[bytes]) -> None:
        newer, older = self._newer, self._older
        self._unused.extend(nodes := self._nodes.pop_each(keys))
        for node in nodes:
            before, after = older[node], newer[node]
            newer[before], older[after] = after, before

    def evict(self, count: int) -> list[bytes]:
        node, keys = 0, []
        for _ in range(count):
            node = self._newer[node]
            keys.append(self._keys[node])
        self.remove(keys)
        return keys
