"""Finds and reads one group's blocks in the stores. It waits, so never under a lock."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import takewhile
from operator import is_

from fd_ops.cache.manager.results import Tier
from fd_ops.cache.tiers.line import Line
from fd_ops.cache.tiers.staging import Room


class Reader:
    """Each `get` reads up to `batch` blocks."""

    def __init__(self, lines: Sequence[Line], batch: int) -> None:
        self.errors = 0
        self._lines, self._batch = lines, batch
        self._lock = threading.Lock()

    def find(self, keys: Sequence[bytes]) -> list[Tier | None]:
        return [home.store.tier if home else None for home in self._locate(keys, self._lines)]

    def _locate(self, keys: Sequence[bytes], lines: Sequence[Line]) -> list[Line | None]:
        """The first of these stores that has each key."""
        homes: list[Line | None] = [None] * len(keys)
        for line in lines:
            missing = [index for index, home in enumerate(homes) if home is None]
            if line.set_aside or not missing:
                continue
            try:
                found = line.contains([keys[index] for index in missing])
            except OSError:
                self._count_error()
                continue
            for index, here in zip(missing, found, strict=True):
                if here:
                    homes[index] = line
        return homes

    def read(
        self, keys: Sequence[bytes], room_for: Callable[[int], Room]
    ) -> Iterator[tuple[Tier, Room, int]]:
        """Yields each batch's tier, its room, and how many blocks that has, until it is resumed.

        It ends at the first block that no store has intact, or for which there is no room.
        """
        homes, done = self._locate(keys, self._lines), 0
        while done < len(keys):
            if (home := homes[done]) is None:
                return self._count_error()
            room = room_for(len([*takewhile(partial(is_, home), homes[done : done + self._batch])]))
            if not (wanted := len(room.buffers)):
                return
            get = home.start(home.store.get, keys[done : done + wanted], room.buffers)
            try:
                if count := _intact(home, get):
                    yield home.store.tier, room, count
            finally:
                _when_done(get, room.give_back)
            done += count
            if count < wanted:
                self._count_error()
                others = self._locate(keys[done:], self._lines[self._lines.index(home) + 1 :])
                if others[0] is None:
                    return
                for index, other in enumerate(others, done):
                    if other and homes[index] is home:
                        homes[index] = other

    def _count_error(self) -> None:
        with self._lock:
            self.errors += 1


def _intact(line: Line, get: Future[int]) -> int:
    try:
        return line.result(get)
    except OSError as error:
        error.__traceback__ = None  # it would keep the buffers until a garbage collection
        return 0


def _when_done(get: Future[int], action: Callable[[], None]) -> None:
    get.add_done_callback(lambda _: action())
