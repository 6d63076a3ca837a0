"""Ctrl-C that lets a run clean up after itself."""

from __future__ import annotations

import signal
import time

# A terminal, `timeout` and a launcher may each pass on the same Ctrl-C.
_ECHO_SECONDS = 1.0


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
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self)
