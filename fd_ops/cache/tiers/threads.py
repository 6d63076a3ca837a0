"""Calls in several threads on buffers that are only lent."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class Threads(ThreadPoolExecutor):
    """A pool that refuses work in a child forked after its first use, which lacks its threads."""

    def __init__(self, count: int, name: str) -> None:
        super().__init__(count, name)
        self._pid: int | None = None

    def submit(self, fn: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        self.check_process()
        self._pid = os.getpid()
        return super().submit(fn, *args, **kwargs)

    def check_process(self) -> None:
        if self._pid not in (None, os.getpid()):
            raise RuntimeError("these tiers were used before a fork: make new ones in the child")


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
        pass  # a forked child or an exiting interpreter has no threads, but its work counts
    finally:
        for permit in permits:
            permit.acquire()
    return list(map(function, *columns))
