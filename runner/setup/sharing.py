"""cache.attach=true: a cache that a cache server holds."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from fd_ops.cache import CacheLayout
from fd_ops.devices import Device
from fd_ops.transfer import AttachedCache, OwnerGoneError
from runner.config.schema import Config
from runner.errors import RunnerError
from runner.setup.sizing import size_cache
from runner.workload.survey import Survey


def servers_layout(
    config: Config, layout: CacheLayout, survey: Survey, device: Device
) -> CacheLayout:
    """`layout` with as many blocks as the cache server has."""
    with attaching():
        blocks = AttachedCache.published_blocks(config.parallel.rank, device)
    if config.cache.num_blocks not in (None, blocks) or config.cache.memory_fraction is not None:
        raise RunnerError(f"cache.attach=true: the server decides the size, {blocks:,} blocks")
    sized = replace(config, cache=replace(config.cache, num_blocks=blocks))
    return size_cache(sized, layout, survey, room=sys.maxsize)


@contextmanager
def attaching() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, OwnerGoneError) as error:
        raise RunnerError(
            f"cache.attach=true: {error}; start task=cache_server with the same settings"
        ) from error
    except (OSError, ValueError) as error:
        raise RunnerError(f"cache.attach=true: {error}") from error
