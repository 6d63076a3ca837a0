"""Hands a manager's events to a callback, in a thread of its own."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from operator import attrgetter

from fd_ops.cache.daemons import Daemons
from fd_ops.cache.manager.events import BlocksCleared, CacheEvent
from fd_ops.cache.manager.guard import TURN_S
from fd_ops.cache.manager.journal import Journal
from fd_ops.cache.manager.mover import check_seconds

_log = logging.getLogger(__name__)


class EventFeed:
    """Tells `callback` what enters and leaves the device and host tiers of one `CacheManager`.

    Give it to the manager as `events`. The callback gets lists of `BlocksCleared`, `BlocksRemoved`
    and `BlocksStored`, to be applied in order. The first list starts with `BlocksCleared`.

    It runs in the feed's thread, without the manager's lock, and may call the manager. It gets net
    changes, so a slow callback gets fewer and longer lists. A long backlog comes in parts of about
    500 blocks, but never a block before its parent. If the callback raises, the error is logged and
    that list is lost: `resend` makes up for it.
    """

    def __init__(self, callback: Callable[[list[CacheEvent]], object]) -> None:
        if not callable(callback):
            raise TypeError(f"callback must be a function of a list of events, got {callback!r}")
        self._callback = callback
        self._thread = Daemons(1, "fd-ops events")
        self._journals: Sequence[Journal] = ()
        self._lock = threading.Lock()  # the manager's, once there is one
        self._cleared = self._due = False

    def flush(self, timeout: float = 10.0) -> bool:
        """Waits until the callback has had every change so far. False after `timeout` seconds.

        Do not call it from the callback, which would wait for itself.
        """
        seconds = check_seconds(timeout, "timeout")
        return bool(wait([self._thread.submit(self._deliver)], seconds).done)

    def resend(self) -> None:
        """Sends `BlocksCleared` and then every cached block, for a follower that has lost track.

        It returns at once, and `flush` waits for the last of them.
        """
        with self._lock:
            for journal in self._journals:
                journal.tell_again()
            self._cleared = True
            self._wake()

    def _attach(self, journals: Sequence[Journal], lock: threading.Lock, root: bytes) -> None:
        self._lock = lock
        with lock:
            self._journals = journals
            self._clear(root)

    def _clear(self, root: bytes) -> None:
        calls = [call for journal in self._journals for call in journal.clear(root)]
        self._cleared = True
        self._wake()
        for call in calls:
            self._thread.submit(call)

    def _wake(self) -> None:
        if not self._due:
            self._thread.submit(self._deliver)
            self._due = True

    def _deliver(self) -> None:
        with self._lock:
            self._due = False
            for journal in self._journals:
                journal.begin_telling()
        self._deliver_list()
        while any(journal.behind for journal in self._journals):
            time.sleep(TURN_S)
            self._deliver_list()

    def _deliver_list(self) -> None:
        try:
            if events := self._take_events():
                self._callback(events)
        except Exception:
            _log.exception("cache events were lost; EventFeed.resend() makes up for them")

    def _take_events(self) -> list[CacheEvent]:
        with self._lock:
            cleared, self._cleared = self._cleared, False
            changes = [(j, change) for j in self._journals for change in j.take_changes()]
        removed = [event for journal, change in changes for event in journal.removed(change)]
        stored = [event for journal, change in changes for event in journal.stored(change)]
        stored.sort(key=attrgetter("start"))  # parents first, even if they are in the other tier
        return [*[BlocksCleared()] * cleared, *removed, *stored]


def check_feed(events: object) -> None:
    if not isinstance(events, EventFeed | None):
        raise TypeError(f"events must be an EventFeed, such as EventFeed(callback), got {events!r}")
    if events and events._journals:
        raise ValueError("this EventFeed belongs to another CacheManager")
