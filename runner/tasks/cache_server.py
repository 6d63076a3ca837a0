"""task=cache_server: one rank's caches, kept in a process of their own."""

from __future__ import annotations

import os
import threading
import time

from fd_ops.cache.display import format_bytes
from fd_ops.transfer import SharedCache
from runner.config.schema import Config
from runner.errors import RunnerError
from runner.interrupts import awaited
from runner.report.result import CacheServerResult
from runner.setup.job import prepare_job
from runner.workload.survey import Survey

_WAKE_S = 0.1  # a signal may reach one of a framework's threads, and so not end a wait


def cache_server(config: Config) -> CacheServerResult:
    if config.cache.attach:
        raise RunnerError("cache.attach=true: task=cache_server builds the cache that others use")
    sized = config.cache.num_blocks is not None or config.cache.memory_fraction is not None
    job = prepare_job(config, survey=Survey(longest=1, longest_where="a cache") if sized else None)
    if threading.current_thread() is not threading.main_thread():
        raise RunnerError("task=cache_server waits for a signal, so it needs the main thread")
    with awaited() as received:
        cache = job.new_cache(shared=True)
        assert isinstance(cache, SharedCache)
        try:
            names = cache.publish(config.parallel.rank)
            print(
                f"The cache is ready: {len(names)} tensors, {format_bytes(job.layout.nbytes)}, "
                f"rank {config.parallel.rank}, on {job.device}, in process {os.getpid()}",
                flush=True,
            )
            while not received:
                time.sleep(_WAKE_S)
        finally:
            cache.clear()
    return CacheServerResult(**job.describe(), names=names)
