"""The manager's lock, which also remembers a change that was stopped halfway."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Concatenate, ParamSpec, TypeVar

_Owner = TypeVar("_Owner", bound="Guarded")
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_HARMLESS = "_fd_ops_raised_while_waiting"


class Guarded:
    """Books that are half changed would hand out wrong blocks, so they are not used again.

    Ctrl-C can leave them so, between any two lines, and so can an eviction policy that raises.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._torn_by: str | None = None

    def _tear(self, cause: str) -> None:
        self._torn_by = self._torn_by or cause

    def _note(self, error: BaseException) -> None:
        if not isinstance(error, Exception) and not hasattr(error, _HARMLESS):
            self._tear(type(error).__name__)


def exclusive(
    method: Callable[Concatenate[_Owner, _Arguments], _Result],
) -> Callable[Concatenate[_Owner, _Arguments], _Result]:
    """Runs a method under the lock, unless an earlier one was stopped halfway."""

    @functools.wraps(method)
    def call(self: _Owner, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        entered = False
        try:
            with self._lock:
                entered = True
                if self._torn_by:
                    raise RuntimeError(
                        f"{self._torn_by} stopped an earlier call halfway, so blocks could be "
                        "wrong: close the tiers, then make new ones and a new CacheManager"
                    )
                try:
                    return method(self, *args, **kwargs)
                except BaseException as error:
                    self._note(error)  # before another thread gets the lock
                    raise
        except BaseException as error:
            if entered:  # the change may be made, and its result lost
                self._note(error)
            raise

    return call


@contextlib.contextmanager
def waiting_for_a_store() -> Iterator[None]:
    """Marks code whose callers put the books in order if it raises, so Ctrl-C does no harm."""
    try:
        yield
    except BaseException as error:
        # A second Ctrl-C may have stopped the store from waiting for its threads.
        if not isinstance(error.__context__, KeyboardInterrupt):
            setattr(error, _HARMLESS, True)
        raise
