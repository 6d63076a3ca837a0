"""Calls in several threads on buffers that are only lent."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def map_in_threads(
    threads: Executor, function: Callable[..., _Result], *columns: Sequence[Any]
) -> list[_Result]:
    """No call outlasts this one, even after an error or Ctrl-C. A call may be made twice."""

    def call(permit: threading.Lock, *arguments: Any) -> _Result:
        if not permit.acquire(blocking=False):
            raise RuntimeError("the caller has left")
        try:
            return function(*arguments)
        finally:
            permit.release()

    permits = [threading.Lock() for _ in columns[0]]
    try:
        if len(permits) > 1:
            return list(threads.map(call, permits, *columns))
    except RuntimeError:
        pass  # an interpreter that is exiting starts no more threads, but its last saves count
    finally:
        for permit in permits:
            permit.acquire()
    return list(map(function, *columns))
