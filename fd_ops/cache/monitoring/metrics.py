"""A manager's counters, as Prometheus metrics."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from itertools import accumulate
from typing import TYPE_CHECKING

from fd_ops.cache.manager.manager import CacheManager, PoolName
from fd_ops.cache.manager.results import TIERS
from fd_ops.cache.tiers.metered import BOUNDS
from fd_ops.cache.tiers.tiers import CacheTiers

if TYPE_CHECKING:
    from prometheus_client import Metric

_PREFIX = "fd_ops_cache_"
_POOLS: tuple[PoolName, ...] = ("device", "host")
_TOTALS = {  # fields of `CacheStats`
    "prompt_tokens": "Tokens of the prompts that were given blocks.",
    "evicted_blocks": "Cached blocks that left the device.",
    "swapped_out_blocks": "Evicted blocks that went to the host.",
    "swapped_in_blocks": "Blocks that came back from the host.",
    "load_errors": "Reads from a store that failed, timed out or found a damaged block.",
    "save_errors": "Blocks that a store did not get.",
}
_FAMILIES = {name: ("counter", text) for name, text in _TOTALS.items()} | {
    "hit_tokens": ("counter", "Prompt tokens that were cached, by tier."),
    "lookups": ("counter", "Requests that were given blocks, by why their hit ended."),
    "blocks": ("gauge", "Free, cached and held blocks."),
    "store_call_seconds": ("histogram", "How long the calls to a store took."),
    "store_call_errors": ("counter", "Calls to a store that raised."),
    "store_set_aside": ("gauge", "1 from a late call until the store answers such a call in time."),
}

_Sample = tuple[str, str, dict[str, str], float]  # a family, a suffix, labels and a value


class CacheCollector:
    """Prometheus metrics of cache managers. Give it to `prometheus_client.REGISTRY.register`.

    It reads the managers' own counters when it is scraped, so it adds no work to a step.

    Args:
        managers: one manager, or several by name. The name is the label `manager` of every
            metric, and is "default" for a single one.

    Raises:
        ImportError: `prometheus_client` is not installed.
    """

    def __init__(self, managers: CacheManager | Mapping[str, CacheManager]) -> None:
        if not find_spec("prometheus_client"):
            raise ImportError('metrics need prometheus_client: pip install "fd-ops[metrics]"')
        self._managers = dict(managers) if isinstance(managers, Mapping) else {"default": managers}
        for name, manager in self._managers.items():
            if not isinstance(name, str) or not isinstance(manager, CacheManager):
                raise TypeError(
                    f"managers must be a CacheManager, or map names to them, got {managers!r}"
                )
        self._highest: dict[tuple[str, ...], float] = {}
        self._lock = threading.Lock()

    def collect(self) -> list[Metric]:
        """The metrics as they are now. A registry calls this at every scrape."""
        from prometheus_client import Metric

        families = {
            name: Metric(_PREFIX + name, text, kind) for name, (kind, text) in _FAMILIES.items()
        }
        for name, manager in self._managers.items():
            for family, suffix, labels, value in (*_books(manager), *_stores(manager)):
                if suffix == "_total":
                    value = self._never_lower((name, family, *labels.values()), value)
                families[family].add_sample(
                    _PREFIX + family + suffix, {"manager": name, **labels}, value
                )
        return list(families.values())

    def _never_lower(self, series: tuple[str, ...], value: float) -> float:
        """A `cut` takes a lookup back, and Prometheus would take any fall for a restart."""
        with self._lock:
            self._highest[series] = max(value, self._highest.get(series, 0))
            return self._highest[series]


def _books(manager: CacheManager) -> Iterator[_Sample]:
    stats = manager.stats()
    for name in _TOTALS:
        yield name, "_total", {}, getattr(stats, name)
    for tier in TIERS:
        yield "hit_tokens", "_total", {"tier": tier}, getattr(stats, f"{tier}_tokens")
    for stop, count in stats.stops.items():
        yield "lookups", "_total", {"stop": stop}, count
    for group in manager._pools:
        for tier in _POOLS:
            usage = manager.usage(tier, group=group)
            for state in ("free", "cached", "held"):
                labels = {"group": group, "tier": tier, "state": state}
                yield "blocks", "", labels, getattr(usage, state)


def _stores(manager: CacheManager) -> Iterator[_Sample]:
    from prometheus_client.utils import floatToGoString

    if not isinstance(tiers := manager._books.tiers, CacheTiers):
        return
    reads, writes, _ = tiers._stores
    for index, (read, write) in enumerate(zip(reads, writes, strict=True)):
        store = {"store": str(index), "tier": read.store.tier}
        for direction, line in (("read", read), ("write", write)):
            yield "store_set_aside", "", store | {"direction": direction}, int(line.in_doubt)
        for method, calls in read.store.calls().items():
            labels = store | {"call": method}
            yield "store_call_errors", "_total", labels, calls.errors
            for bound, count in zip(BOUNDS, accumulate(calls.counts), strict=True):
                bucket = labels | {"le": floatToGoString(bound)}  # type: ignore[no-untyped-call]
                yield "store_call_seconds", "_bucket", bucket, count
            yield "store_call_seconds", "_count", labels, sum(calls.counts)
            yield "store_call_seconds", "_sum", labels, calls.seconds
