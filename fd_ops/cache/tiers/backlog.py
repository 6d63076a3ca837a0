"""The device blocks that a store is yet to get."""

import math
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence

from fd_ops._native import BlockQueue
from fd_ops.cache.manager.tenants import salt_id_of, salted
from fd_ops.runtime.streams import Event

_MOST_HURRIED = 4096


class Backlog:
    """Each block's key and *ticket*, oldest first. A ticket stands for the write of its blocks.

    A slow store can leave a whole cache here, so they are in a `BlockQueue`, which has no Python
    object to free or to collect. A write's event is kept only until it is done.
    """

    def __init__(self, num_blocks: int) -> None:
        self.last_ticket = 0
        self._queue = BlockQueue(num_blocks)
        self._index = self._queue.index
        self._writes: OrderedDict[int, Event] = OrderedDict()  # by ticket
        self._hurried: deque[int] = deque(maxlen=_MOST_HURRIED)  # some may have left

    def __len__(self) -> int:
        return len(self._index)

    @property
    def first_ticket(self) -> float:
        """That of the oldest block, or infinity."""
        return min(map(self._queue.ticket_of, self._queue.oldest(1)), default=math.inf)

    def new_ticket(self, written: Event) -> int:
        while self._writes and next(iter(self._writes.values())).done():
            self._writes.popitem(last=False)
        self.last_ticket += 1
        self._writes[self.last_ticket] = written
        return self.last_ticket

    def writes_of(self, blocks: Iterable[int]) -> list[Event]:
        """The events to wait for before these blocks are read."""
        tickets = set(map(self._queue.ticket_of, blocks))
        return [self._writes[ticket] for ticket in tickets if ticket in self._writes]

    def among(self, blocks: Sequence[int]) -> list[int]:
        return self._queue.among(blocks)

    def blocks_of(self, keys: Sequence[bytes]) -> list[int]:
        """Those that wait with these keys."""
        return [block for block in self._index.find_each(keys) if block is not None]

    def add(self, keys: Sequence[bytes], blocks: Sequence[int], ticket: int) -> None:
        """A key that is here already keeps its block."""
        self._queue.add(keys, list(map(salt_id_of, keys)), blocks, ticket)

    def pop(self, block: int) -> tuple[bytes, int]:
        """Its key and its ticket."""
        key, salt_id, ticket = self._queue.pop(block)
        return salted(key, salt_id), ticket

    def hurry(self, blocks: Iterable[int]) -> None:
        """Puts these first, and the last of them at the very front."""
        self._hurried.extendleft(blocks)

    def next_blocks(self, count: int) -> list[int]:
        """At most so many, which the caller pops."""
        blocks: dict[int, None] = {}
        while self._hurried and len(blocks) < count:
            blocks |= dict.fromkeys(self.among([self._hurried.popleft()]))
        return [*blocks | dict.fromkeys(self._queue.oldest(count))][:count]

    def drop_salted(self, salt_id: str, blocks: range) -> None:
        self._queue.remove_salted(salt_id, blocks.start, blocks.stop)

    def clear(self) -> None:
        self._queue.clear()
