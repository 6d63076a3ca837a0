"""The manager's lock, and how a call leaves it to wait for a store."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Result = TypeVar("_Result")

# A lock is not fair, so a long job sleeps between its steps, for a thread that waits to wake up.
TURN_S = 1e-4


class Errand(Exception):
    """Raised under the lock, with the books in order, by a call that needs the stores.

    `work` runs without the lock. Then `finish` runs with it, even if `work` raised, and the call
    starts again. Other threads may have changed anything by then.
    """

    def __init__(
        self, work: Callable[[], object], finish: Callable[[], object] = lambda: None
    ) -> None:
        self.work, self.finish = work, finish


class Guard:
    """Calls take turns. Books that an interrupt left half changed are never used again."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.stopped_by = ""

    def stop(self, cause: str) -> None:
        self.stopped_by = self.stopped_by or cause

    def run(self, function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
        harmless = None
        try:
            while True:
                with self.lock:
                    if self.stopped_by:
                        raise RuntimeError(
                            f"{self.stopped_by} stopped an earlier call halfway, so blocks could "
                            "be wrong: close the tiers, then make new ones and a new CacheManager"
                        )
                    try:
                        return function(*args, **kwargs)
                    except Errand as errand:
                        work, finish = errand.work, errand.finish
                    except BaseException as error:
                        self._stop_if_interrupted(error)  # before another thread gets the lock
                        raise
                try:
                    work()
                except BaseException as error:
                    harmless = error
                    raise
                finally:
                    self.run(finish)
        except BaseException as error:
            if error is not harmless:
                self._stop_if_interrupted(error)  # the change may be made, and its result lost
            raise

    def _stop_if_interrupted(self, error: BaseException) -> None:
        if not isinstance(error, Exception):
            self.stop(type(error).__name__)


def exclusive(method: _Method) -> _Method:
    """Runs a method through its object's `_guard`."""

    @functools.wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._guard.run(method, self, *args, **kwargs)

    return cast(_Method, call)
