"""Calls to a store that may stop answering."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from fd_ops.cache.daemons import Daemons
from fd_ops.cache.tiers.metered import MeteredStore

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")

_MAX_CALLS = 32  # that may run, or hang, at once
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 6.0  # before a store is tried again, in timeouts
_PROBE = [bytes(32)]


class Line:
    """One store's reads, or its writes. Each call runs in a thread, and has `timeout` seconds.

    After a call that takes longer, the store is *set aside*: calls fail at once, while a thread
    tries it at growing intervals. A late call goes on, so its buffers must stay as they are.

    That thread asks only `contains`. If it was a `get` or a `put` that was late, the store is then
    used again, but stays in doubt, or *on trial*, until such a call ends in time.
    """

    def __init__(self, store: MeteredStore, timeout: float, name: str) -> None:
        self.store, self.timeout, self.name = store, timeout, name
        self.set_aside = False
        self._transfers_late = False
        self._threads = Daemons(_MAX_CALLS, "fd-ops store")
        self._lock = threading.Lock()
        self._stirred = threading.Event()  # a late call has returned, or the line is closed
        self._closed = False
        self._pause = _FIRST_PAUSE
        self._back_since = time.monotonic()

    @property
    def in_doubt(self) -> bool:
        """Also while it is set aside."""
        return self.set_aside or self._transfers_late

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return self._result(self.start(self.store.contains, keys))

    def start(self, method: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
        if not self.set_aside:
            return self._threads.submit(method, *arguments)
        refused: Future[_Result] = Future()
        refused.set_exception(TimeoutError(f"{self.name} are set aside"))
        return refused

    def result(self, transfer: Future[_Result], timeouts: int = 1) -> _Result:
        """What a `get` or a `put` returns or raises. `TimeoutError` if it is late."""
        if not wait([transfer], timeouts * self.timeout).done:
            self._give_up(transfer, timeouts * self.timeout, is_transfer=True)
        if self._transfers_late and not self.set_aside:
            self._transfers_late = False
            _log.info("%s are back", self.name)
        return transfer.result()

    def _result(self, question: Future[list[bool]]) -> list[bool]:
        if not wait([question], self.timeout).done:
            self._give_up(question, self.timeout, is_transfer=False)
        return question.result()

    def _give_up(self, call: Future[Any], seconds: float, is_transfer: bool) -> NoReturn:
        if not call.cancel():
            call.add_done_callback(lambda _: self._stirred.set())
        with self._lock:
            if not self.in_doubt:
                _log.warning("%s are set aside: no answer for %g s", self.name, seconds)
            if not self.set_aside:
                self.set_aside = True
                with suppress(RuntimeError):  # the interpreter is exiting
                    threading.Thread(target=self._retry, name="fd-ops retry", daemon=True).start()
            self._transfers_late |= is_transfer
        raise TimeoutError(f"{self.name} got no answer for {seconds:g} s")

    def _retry(self) -> None:
        if time.monotonic() - self._back_since > _LONGEST_PAUSE * self.timeout:
            self._pause = _FIRST_PAUSE
        while self.set_aside and not self._closed:
            self._stirred.wait(self._pause * self.timeout)
            self._stirred.clear()
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            if not self._closed and self._answers():
                _log.info("%s are %s", self.name, "tried again" if self._transfers_late else "back")
                with self._lock:
                    self.set_aside, self._back_since = self._closed, time.monotonic()
                return

    def _answers(self) -> bool:
        try:
            self._result(self._threads.submit(self.store.contains, _PROBE))
        except Exception:
            return False
        return True

    def close(self) -> None:
        with self._lock:
            self._closed = self.set_aside = True
        self._stirred.set()
        self._threads.shutdown()

    def close_store(self) -> None:
        closing = Daemons(1, "fd-ops store").submit(self.store.close)
        if wait([closing], self.timeout).done:
            return closing.result()
        _log.warning("%s did not close within %g s", self.store.name, self.timeout)
