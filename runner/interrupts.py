"""Ctrl-C that lets a run clean up after itself."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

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
    received: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    before = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in STOP_SIGNALS
        if in_main and callable(signal.getsignal(number))
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
