"""task=cache_server: one rank's caches, kept in a process of their own."""

import os
import signal
import threading
import time
from contextlib import suppress

from fd_ops.cache.display import format_bytes
from fd_ops.transfer import SharedCache
from runner.config.schema import Config
from runner.errors import RunnerError
from runner.report.result import CacheServerResult
from runner.setup.job import prepare_job
from runner.workload.survey import Survey

_STOPS = (signal.SIGINT, signal.SIGTERM)
_WAKE_S = 0.1  # a signal may reach one of a framework's threads, and so not end a wait


def cache_server(config: Config) -> CacheServerResult:
    if config.cache.attach:
        raise RunnerError("cache.attach=true: task=cache_server builds the cache that others use")
    sized = config.cache.num_blocks is not None or config.cache.memory_fraction is not None
    job = prepare_job(config, survey=Survey(longest=1, longest_where="a cache") if sized else None)
    if threading.current_thread() is not threading.main_thread():
        raise RunnerError("task=cache_server waits for a signal, so it needs the main thread")
    cache = job.new_cache(shared=True)
    assert isinstance(cache, SharedCache)
    # A shell has its background jobs ignore SIGINT, and SIGTERM would skip `finally`.
    unhandled = [number for number in _STOPS if not callable(signal.getsignal(number))]
    before = {number: signal.signal(number, signal.default_int_handler) for number in unhandled}
    try:
        names = cache.publish(config.parallel.rank)
        with suppress(KeyboardInterrupt):
            print(
                f"The cache is ready: {len(names)} tensors, {format_bytes(job.layout.nbytes)}, "
                f"rank {config.parallel.rank}, on {job.device}, in process {os.getpid()}",
                flush=True,
            )
            while True:
                time.sleep(_WAKE_S)
    finally:
        cache.clear()
        for number, handler in before.items():
            signal.signal(number, handler)
    return CacheServerResult(**job.describe(), names=names)
