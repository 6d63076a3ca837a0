import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fd_ops.cache.tiers.threads import map_in_threads


def test_ctrl_c_waits_for_the_running_call_and_starts_no_other():
    started, finished = threading.Event(), []

    class Interrupted(ThreadPoolExecutor):
        def submit(self, function, permit, number):
            future = super().submit(function, permit, number)
            if number == 1:  # queued, but its future is lost
                started.wait(10)
                raise KeyboardInterrupt
            return future

    def work(number):
        started.set()
        time.sleep(0.1)
        finished.append(number)

    with Interrupted(1) as threads:
        with pytest.raises(KeyboardInterrupt):
            map_in_threads(threads, work, range(3))
        on_return = finished.copy()
    assert on_return[0] == 0
    assert finished == on_return


def test_a_call_that_was_left_in_the_queue_does_nothing():
    queued, calls = [], []

    class NoThreads(ThreadPoolExecutor):
        def submit(self, *call):
            queued.append(call)
            raise RuntimeError("can't start new thread")

    map_in_threads(NoThreads(), calls.append, range(2))
    ((function, *arguments),) = queued
    with pytest.raises(RuntimeError, match="the caller has left"):
        function(*arguments)
    assert calls == [0, 1]
