"""The commands' exit statuses, and the line that goes with one."""

import sys
from collections.abc import Callable

from runner.errors import RunnerError, printable

FAILED, REFUSED, INTERRUPTED = 1, 2, 130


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
