"""What a manager counts, and how it shows itself."""

from collections import Counter
from collections.abc import Collection

from fd_ops.cache import display
from fd_ops.cache.manager.leases.state import LeaseState
from fd_ops.cache.manager.pools.tiered_pool import TieredPool
from fd_ops.cache.manager.results import CacheStats, StopReason, Usage


class Totals:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()  # by the names of the fields of `CacheStats`
        self._stops = {reason.value: 0 for reason in StopReason}

    def count(self, state: LeaseState, sign: int) -> None:
        """Adds a lease's lookup, or with -1 takes it back."""
        state.counted = sign > 0
        self._stops[state.lookup.stop] += sign
        self.counts["prompt_tokens"] += sign * state.prompt_tokens
        for name, tokens in vars(state.lookup).items():
            if tokens and name != "stop":
                self.counts[name] += sign * tokens

    def stats(self, pools: Collection[TieredPool]) -> CacheStats:
        return CacheStats(
            lookups=sum(self._stops.values()),
            stops=dict(self._stops),
            load_errors=sum(pool.mover.load_errors for pool in pools),
            save_errors=sum(pool.mover.save_errors for pool in pools),
            **self.counts,
        )

    def shown(self, pools: Collection[TieredPool]) -> tuple[str, display.Rows, dict[str, Usage]]:
        """A title, rows and bars for `display`."""
        bars = {
            f"{tier}, {pool.name}" if len(pools) > 1 else tier: use
            for pool in pools
            for tier in ("device", "host")
            if (use := pool.usage(on_host=tier == "host")).capacity
        }
        stats = self.stats(pools)
        hits = f"{stats.hit_token_ratio:.1%} of {stats.prompt_tokens:,} prompt tokens"
        title = f"CacheManager for blocks of {next(iter(pools)).block_size} tokens"
        line = "{0.held:,} held, {0.cached:,} cached, {0.free:,} free of {0.capacity:,} blocks"
        return title, [*((n, line.format(u)) for n, u in bars.items()), ("hits", hits)], bars
