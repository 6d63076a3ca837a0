"""The failures that the runner reports in one line, without a traceback."""

import importlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class RunnerError(Exception):
    """A configuration or input that the runner refuses. The message names what to change."""


class RunFailed(Exception):
    """Ends a run that has started. What it measured so far is kept, as a failed result."""


@contextmanager
def blaming(where: object, *kinds: type[Exception]) -> Iterator[None]:
    """Turns an OSError, a ValueError or one of `kinds` into a refusal that starts with `where`."""
    kinds = (OSError, ValueError, *kinds)
    try:
        yield
    except kinds as error:
        raise RunnerError(f"{where}: {error}") from error


class PrintableFormatter(logging.Formatter):
    """For the command, where the libraries' log lines reach the terminal too."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(printable, super().format(record).split("\n")))


def warn(message: str) -> None:
    logging.getLogger("runner").warning("%s", printable(message))


def require(module: str, extra: str = "generate") -> ModuleType:
    """Import a module that one of the package's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RunnerError(f"{error}; install it with: pip install 'fd-ops[{extra}]'") from error


def printable(text: str) -> str:
    """Line ends, terminal escapes and other control characters are shown, not obeyed."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
