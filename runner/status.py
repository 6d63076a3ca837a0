"""How a command ends: Ctrl-C, the exit statuses, and the line that goes with one."""

import math
import signal
import sys
import time
from collections.abc import Callable

from runner.errors import RunnerError, printable

FAILED, REFUSED, INTERRUPTED = 1, 2, 130
_ECHO_SECONDS = 1.0  # `timeout` and launchers send one signal to a process and to its group


def on_ctrl_c(handler: Callable[..., object]) -> None:
    """Calls `handler` for SIGINT and SIGTERM, but not for an echo, which would cost the result."""
    last = -math.inf

    def once(*arguments: object) -> None:
        nonlocal last
        if (now := time.monotonic()) - last > _ECHO_SECONDS:
            last = now
            handler(*arguments)

    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, once)


def guarded(step: Callable[[], int]) -> int:
    """The status that `step` returns, or that of its refusal or interruption."""
    try:
        return step()
    except (RunnerError, OSError) as error:
        return complain(error, REFUSED)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED


def complain(error: object, status: int) -> int:
    print(f"error: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)
    return status
