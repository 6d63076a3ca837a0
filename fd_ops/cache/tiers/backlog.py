"""The device blocks that a store is yet to get."""

import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from fd_ops.runtime.streams import Event

_MOST_HURRIED = 4096


class Backlog:
    """Each block's key, and the event after which it is written, oldest first.

    A slow store can leave a whole cache here. So it adds no object for each block, which the
    garbage collector would walk, and no large dictionary, which would pause to grow.
    """

    def __init__(self, num_blocks: int) -> None:
        self._keys: OrderedDict[Event, dict[int, bytes]] = OrderedDict()
        # The rest only leads into `_keys`, and may be out of date.
        self._events: list[Event | None] = [None] * num_blocks
        self._hurried: deque[int] = deque(maxlen=_MOST_HURRIED)

    def __bool__(self) -> bool:
        return any(self._keys.values())

    def __contains__(self, block: int) -> bool:
        return (event := self._events[block]) is not None and block in self._keys.get(event, ())

    def count(self, most: int = sys.maxsize) -> int:
        """It stops counting at `most`."""
        total = 0
        for keys in self._keys.values():
            if (total := total + len(keys)) >= most:
                return most
        return total

    def items(self) -> Iterator[tuple[int, bytes]]:
        return chain.from_iterable(keys.items() for keys in self._keys.values())

    def written(self, block: int) -> Event:
        if (event := self._events[block]) is None:
            raise KeyError(block)
        return event

    def add(self, block: int, key: bytes, written: Event) -> None:
        if block in self:
            self.pop(block)
        self._events[block] = written
        self._keys.setdefault(written, {})[block] = key

    def pop(self, block: int) -> bytes:
        keys = self._keys[event := self.written(block)]
        key, self._events[block] = keys.pop(block), None
        if not keys:
            del self._keys[event]
        return key

    def hurry(self, blocks: Iterable[int]) -> None:
        """Puts these first, and the last of them at the very front."""
        self._hurried.extendleft(blocks)

    def next_blocks(self, count: int) -> list[int]:
        """At most so many, which the caller pops."""
        blocks: dict[int, None] = {}
        while self._hurried and len(blocks) < count:
            if (block := self._hurried.popleft()) in self:
                blocks[block] = None
        oldest = (block for block, _ in self.items() if block not in blocks)
        return [*blocks, *islice(oldest, count - len(blocks))]

    def clear(self) -> None:
        self._keys.clear()
