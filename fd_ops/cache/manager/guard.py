"""The manager's lock, which also remembers a change that Ctrl-C stopped halfway."""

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
    """Python may raise KeyboardInterrupt between any two lines, and books that are half changed
    would hand out wrong blocks. Putting signals off instead would cost every call two system
    calls, and leave no way out of a store that hangs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._torn_by: str | None = None

    def _note(self, error: BaseException) -> None:
        if not isinstance(error, Exception) and not hasattr(error, _HARMLESS):
            self._torn_by = type(error).__name__


def exclusive(
    method: Callable[Concatenate[_Owner, _Arguments], _Result],
) -> Callable[Concatenate[_Owner, _Arguments], _Result]:
    """Runs a method under the lock, unless an earlier one was interrupted."""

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
        setattr(error, _HARMLESS, True)
        raise
