"""Where a job's cache comes from: its own memory, shared memory, or a cache server."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from fd_ops.cache import CacheLayout, KVCache
from fd_ops.devices import Device
from fd_ops.transfer import AttachedCache, OwnerGoneError, SharedCache
from runner.config.schema import Config, DisaggregateTask
from runner.engine.batch import Batch
from runner.errors import RunFailed, RunnerError
from runner.setup.sizing import size_cache
from runner.workload.survey import Survey

if TYPE_CHECKING:
    from runner.setup.job import Job


def servers_layout(
    config: Config, layout: CacheLayout, survey: Survey, device: Device
) -> CacheLayout:
    """`layout` with as many blocks as the cache server has."""
    with _attaching():
        blocks = AttachedCache.published_blocks(config.parallel.rank, device)
    if config.cache.num_blocks not in (None, blocks) or config.cache.memory_fraction is not None:
        raise RunnerError(f"cache.attach=true: the server decides the size, {blocks:,} blocks")
    sized = replace(config, cache=replace(config.cache, num_blocks=blocks))
    return size_cache(sized, layout, survey, room=sys.maxsize)


def new_cache(job: Job) -> KVCache:
    task, framework = job.config.task, job.framework.name
    if job.config.cache.attach:
        rank = job.config.parallel.rank
        with _attaching():
            return AttachedCache(
                job.layout, rank, framework=framework, device=job.device, exclusive=True
            )
    if isinstance(task, DisaggregateTask) and task.transport == "ipc" and task.role != "prefill":
        return shared_cache(job)
    return KVCache(job.layout, framework=framework, device=job.device)


def shared_cache(job: Job) -> SharedCache:
    try:
        return SharedCache(job.layout, framework=job.framework.name, device=job.device)
    except MemoryError as error:
        raise RunnerError(f"{error}; lower cache.num_blocks, or enlarge /dev/shm") from error


def check_server(cache: AttachedCache, batch: Batch) -> None:
    """One of `Engine.hooks`."""
    try:
        cache.check()
    except OwnerGoneError as error:
        raise RunFailed(f"the cache server has ended: {error}") from error


@contextmanager
def _attaching() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, OwnerGoneError) as error:
        raise RunnerError(
            f"cache.attach=true: {error}; start task=cache_server with the same settings"
        ) from error
    except (OSError, ValueError) as error:
        raise RunnerError(f"cache.attach=true: {error}") from error
