"""The evictable blocks, by the request that used them last."""

from collections.abc import Iterable, MutableMapping, Sequence
from itertools import groupby, islice

import numpy as np

from fd_ops.cache.manager.key_map import key_map


class Shelf:
    """Each request has a queue of keys, from its tail to its head, with the run of each.

    A request goes by a name whose first byte is evenly spread, as a key's is. The queues are plain
    dicts of numbers in an array, so the garbage collector visits neither them nor their keys.
    """

    def __init__(self, capacity: int) -> None:
        self.num_arrivals = 0  # of requests
        self._request_of = key_map(capacity)
        self._size = 0
        self._requests = np.empty(capacity, object)  # in no order
        self._queues = np.empty(capacity, object)  # in the same
        self._places: MutableMapping[bytes, int] = key_map(capacity)  # of each request in those two
        self._random = np.random.default_rng(0)

    def __len__(self) -> int:
        return self._size

    @property
    def num_blocks(self) -> int:
        return len(self._request_of)

    def __contains__(self, request: bytes) -> bool:
        return request in self._places

    def sample(self, count: int) -> Iterable[bytes]:
        """All requests or, if there are more than `count`, so many draws from them."""
        size = self._size
        places = slice(size) if size <= count else self._random.integers(size, size=count)
        return self._requests[places].tolist()

    def next_run(self, request: bytes) -> int:
        """The run that `pop` would take from."""
        queue: dict[bytes, int] = self._queues[self._places[request]]
        return next(iter(queue.values()))

    def add(self, request: bytes, run: int, keys: Sequence[bytes]) -> None:
        """The keys are in sequence order, and come before those that the request has here."""
        place = self._places.setdefault(request, self._size)
        if place == self._size:
            self._requests[place], self._queues[place] = request, {}
            self._size += 1
            self.num_arrivals += 1
        self._queues[place].update(dict.fromkeys(reversed(keys), run))
        self._request_of.update(dict.fromkeys(keys, request))

    def remove(self, keys: Sequence[bytes]) -> None:
        for request, its_keys in groupby(keys, self._request_of.pop):
            self._dequeue(request, its_keys)

    def pop(self, request: bytes, count: int) -> list[bytes]:
        """Removes the last keys of a request: at most `count`, and all of one run."""
        queue = self._queues[self._places[request]]
        _, run = next(groupby(islice(queue.values(), count)))
        keys = list(islice(queue, len(list(run))))
        self._request_of.pop_each(keys)
        self._dequeue(request, keys)
        return keys

    def _dequeue(self, request: bytes, keys: Iterable[bytes]) -> None:
        queue = self._queues[place := self._places[request]]
        before = len(queue)
        for key in keys:
            del queue[key]
        if not queue:
            self._drop(request)
        elif len(queue).bit_length() < before.bit_length():  # a dict never shrinks by itself
            self._queues[place] = dict(queue)

    def _drop(self, request: bytes) -> None:
        """The last request takes its place."""
        self._size = last = self._size - 1
        self._places[self._requests[last]] = place = self._places[request]
        self._requests[place], self._queues[place] = self._requests[last], self._queues[last]
        self._requests[last] = self._queues[last] = None
        del self._places[request]
