"""The failures that the runner reports in one line, without a traceback."""

import importlib
from types import ModuleType

from runner.interrupts import held_back


class RunnerError(Exception):
    """A configuration or input that the runner refuses. The message names what to change."""


class RunFailed(Exception):
    """Ends a run that has started. What it measured so far is kept, as a failed result."""


def require(module: str, extra: str = "generate") -> ModuleType:
    """Import a module that one of the package's extras installs."""
    try:
        with held_back():
            return importlib.import_module(module)
    except ImportError as error:
        raise RunnerError(f"{error}; install it with: pip install 'fd-ops[{extra}]'") from error


def printable(text: str) -> str:
    """Line ends, terminal escapes and other control characters are shown, not obeyed."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
