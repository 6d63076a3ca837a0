"""The configured host and disk tiers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from fd_ops.cache import BlockStore, CacheLayout, CacheTiers, DiskStore, KVCache
from fd_ops.cache.display import format_bytes
from fd_ops.devices import Device
from fd_ops.transfer.link.mooncake import import_mooncake
from fd_ops.transfer.mooncake_store import MooncakeStore, reach_master
from runner.config.schema import CacheConfig, Config
from runner.errors import RunnerError

GIB = 1 << 30


def host_blocks(options: CacheConfig, layout: CacheLayout) -> int:
    """The size of the host tier; refuses tier settings that contradict each other."""
    if not options.enable_prefix_caching and (
        options.num_host_blocks or options.host_gib or options.disk_path or options.mooncake_master
    ):
        raise RunnerError("cache.enable_prefix_caching=false: the host and disk tiers need it")
    if options.host_gib is None:
        return options.num_host_blocks
    if options.num_host_blocks:
        raise RunnerError("cache.num_host_blocks and cache.host_gib exclude each other; set one")
    return _blocks_within("cache.host_gib", options.host_gib, layout)


def _blocks_within(key: str, gib: float, layout: CacheLayout, minimum: int = 1) -> int:
    block_bytes = layout.block_bytes + layout.draft_block_bytes
    if gib * GIB < minimum * block_bytes:
        raise RunnerError(f"{key}={gib}: must hold {format_bytes(minimum * block_bytes)} or more")
    return int(gib * GIB) // block_bytes


def check_tiers(options: CacheConfig, layout: CacheLayout, device: Device) -> None:
    wanted = host_blocks(options, layout) * (layout.block_bytes + layout.draft_block_bytes)
    free = psutil.virtual_memory().available - (layout.nbytes if device.kind == "cpu" else 0)
    if wanted > max(free, 0):
        key = "host_gib" if options.host_gib else "num_host_blocks"
        raise RunnerError(
            f"cache.{key}={getattr(options, key)}: the host tier takes {format_bytes(wanted)}, "
            f"but {format_bytes(max(free, 0))} is free"
        )
    if options.disk_path is not None:
        _blocks_within("cache.disk_gib", options.disk_gib, layout, minimum=2)
        for store in _disk_stores(options):
            store.close()
    if options.mooncake_master is not None:
        if wanted + options.mooncake_gib * GIB > max(free, 0):
            raise RunnerError(
                f"cache.mooncake_gib={options.mooncake_gib}: "
                f"only {format_bytes(max(free - wanted, 0))} is free to lend"
            )
        with _blaming("mooncake_master", options):
            import_mooncake("store")
            reach_master(options.mooncake_master)


@contextmanager
def _blaming(key: str, options: CacheConfig) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise RunnerError(f"cache.{key}={getattr(options, key)}: {error}") from error


def _remote_stores(options: CacheConfig) -> list[BlockStore]:
    if options.mooncake_master is None:
        return []
    with _blaming("mooncake_master", options):
        return [MooncakeStore(options.mooncake_master, int(options.mooncake_gib * GIB))]


def _disk_stores(options: CacheConfig) -> list[BlockStore]:
    if options.disk_path is None:
        return []
    with _blaming("disk_path", options):
        return [DiskStore(options.disk_path, int(options.disk_gib * GIB))]


def build_tiers(config: Config, cache: KVCache) -> CacheTiers | None:
    num_host_blocks = host_blocks(config.cache, cache.layout)
    stores = _disk_stores(config.cache) + _remote_stores(config.cache)
    if not num_host_blocks and not stores:
        return None
    return CacheTiers(
        cache,
        num_host_blocks=num_host_blocks,
        stores=stores,
        rank=config.parallel.rank,
        tensor_parallel_size=config.parallel.tensor_parallel_size,
    )
