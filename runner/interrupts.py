"""Ctrl-C that lets a run clean up after itself."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

# A terminal, `timeout` and a launcher may each pass on the same Ctrl-C.
_ECHO_SECONDS = 1.0
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupt:
    """A signal handler that raises KeyboardInterrupt, but not again for the same key press."""

    def __init__(self) -> None:
        self.first_at: float | None = None

    def __call__(self, *_: object) -> None:
        if self.first_at is None:
            self.first_at = time.monotonic()
            self.first()
        elif time.monotonic() - self.first_at > _ECHO_SECONDS:
            raise KeyboardInterrupt

    def first(self) -> None:
        raise KeyboardInterrupt

    def install(self) -> None:
        """For the rest of the process. A signal that the parent had us ignore stays ignored."""
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self)


def pressed() -> bool:
    """Whether Ctrl-C has come. A library may have swallowed its exception, or raised another."""
    handler = signal.getsignal(signal.SIGINT)
    return isinstance(handler, Interrupt) and handler.first_at is not None


@contextmanager
def held_back() -> Iterator[None]:
    """Ctrl-C takes effect after the block. A half-imported framework is broken for good."""
    in_main = threading.current_thread() is threading.main_thread()
    handled = [number for number in STOP_SIGNALS if in_main and callable(signal.getsignal(number))]
    with _collected(handled, then=signal.raise_signal):
        yield


def awaited() -> AbstractContextManager[list[int]]:
    """For a block in the main thread that ends by itself once the list holds a signal."""
    return _collected(STOP_SIGNALS, then=_note_pressed)


def _note_pressed(_: int) -> None:
    """So that a sweep starts no further job."""
    if isinstance(handler := signal.getsignal(signal.SIGINT), Interrupt):
        handler.first_at = time.monotonic()


@contextmanager
def _collected(numbers: Sequence[int], then: Callable[[int], None]) -> Iterator[list[int]]:
    """Lists these signals as they come. `then` gets the first, once their handlers are back."""
    received: list[int] = []
    before = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in numbers
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if received:
            then(received[0])
