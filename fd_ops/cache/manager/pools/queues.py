"""The order in which a pool gives up its blocks, or its slabs."""

from array import array
from collections.abc import Iterable, Iterator

NO_QUEUE = -1


class Queues:
    """Numbered queues of numbered items. An item is in one of them, or in `NO_QUEUE`.

    Each queue is a ring in two arrays, closed by a node of its own after those of the items. A
    dictionary would pause to grow, and take ever longer to find its oldest entry.
    """

    def __init__(self, num_items: int, num_queues: int) -> None:
        self.queue_of = array("i", [NO_QUEUE]) * num_items
        self.sizes = [0] * num_queues + [num_items]  # the last is that of `NO_QUEUE`
        self._num_items = num_items
        self._newer = array("i", [0]) * num_items
        self._newer.extend(range(num_items, num_items + num_queues))
        self._older = self._newer[:]

    def __len__(self) -> int:
        return self._num_items - self.sizes[NO_QUEUE]

    def __iter__(self) -> Iterator[int]:
        """Queue after queue, each from its oldest item on."""
        for queue in range(len(self.sizes) - 1):
            yield from self.oldest(queue, self.sizes[queue])

    def oldest(self, queue: int, count: int) -> list[int]:
        """At most `count` items. They stay in the queue."""
        newer, node = self._newer, self._num_items + queue
        return [node := newer[node] for _ in range(min(count, self.sizes[queue]))]

    def move(self, items: Iterable[int], queues: Iterable[int]) -> None:
        """Makes each item the newest of its queue."""
        newer, older, queue_of, sizes = self._newer, self._older, self.queue_of, self.sizes
        for item, queue in zip(items, queues, strict=False):
            if (left := queue_of[item]) != NO_QUEUE:
                before, after = older[item], newer[item]
                newer[before], older[after] = after, before
            if queue != NO_QUEUE:
                newest = older[end := self._num_items + queue]
                newer[newest], older[item] = item, newest
                newer[item], older[end] = end, item
            queue_of[item] = queue
            sizes[left] -= 1
            sizes[queue] += 1
