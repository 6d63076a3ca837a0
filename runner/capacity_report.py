"""The result of task=capacity, and its chart."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from fd_ops.cache import CacheStats
from runner.result import Result

CHART_NAME = "capacity.png"


@dataclass(frozen=True, kw_only=True)
class CapacityPoint:
    num_blocks: int
    cache_bytes: int
    hit_token_ratio: float
    oversized_requests: int  # their prompts are larger than the cache, and count as misses
    prefix_cache: CacheStats


@dataclass(frozen=True, kw_only=True)
class CapacityResult(Result):
    cache_dtype: str
    block_size: int
    eviction: str
    num_host_blocks: int
    cache_bytes: int  # this and the next two: of the largest size
    hit_token_ratio: float
    prefix_cache: CacheStats
    sizes: list[CapacityPoint]  # smallest first

    def save(self, path: Path) -> None:
        super().save(path)
        path.with_name(CHART_NAME).unlink(missing_ok=True)
        if len(self.sizes) > 1:
            self._draw(path.with_name(CHART_NAME))

    def _draw(self, path: Path) -> None:
        from matplotlib.figure import Figure  # slow to import
        from matplotlib.ticker import PercentFormatter

        gib = [point.cache_bytes / 2**30 for point in self.sizes]
        ratios = [point.hit_token_ratio for point in self.sizes]
        figure = Figure(figsize=(7, 4.2), layout="constrained")
        axes = figure.subplots()
        axes.semilogx(gib, ratios, marker="o")
        axes.set_xticks(gib, [f"{size:.3g}" if size < 100 else f"{size:,.0f}" for size in gib])
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
        axes.set(xlabel="device cache (GiB)", ylabel="prompt tokens found in the cache")
        axes.set_ylim(0, 1.1 * max(ratios) or 1)
        axes.grid(alpha=0.3)
        title = f"{self.model}, {self.cache_dtype}, {self.eviction} eviction"
        axes.set_title(title, parse_math=False)
        figure.savefig(path, dpi=130)
