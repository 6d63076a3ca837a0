"""Progress on stderr: a bar on a terminal, and otherwise a line now and then."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

_SECONDS_BETWEEN_LINES = 5


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with how much of `total` is done."""
    console = Console(stderr=True)
    if console.is_interactive and not console.is_jupyter:
        with Progress(console=console, transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(title, total=total)
            yield lambda done: bar.update(task, completed=done)
        return
    started = shown = time.monotonic()

    def log(done: int) -> None:
        nonlocal shown
        if (now := time.monotonic()) - shown >= _SECONDS_BETWEEN_LINES:
            shown = now
            print(f"{title}: {done / total:.0%} after {now - started:.0f} s", file=sys.stderr)

    yield log
