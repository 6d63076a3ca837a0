"""The result of task=capacity, and its chart."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from fd_ops.cache import CacheStats
from runner.report.curves import Curve, curves_as_url, draw_curves
from runner.report.display import render
from runner.report.result import Result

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

    def save(self, path: str | Path) -> None:
        super().save(path)
        chart = Path(path).with_name(CHART_NAME)
        chart.unlink(missing_ok=True)
        if len(self.sizes) > 1:
            chart.write_bytes(draw_curves([self._curve()]))

    def _repr_html_(self) -> str:
        chart = curves_as_url([self._curve()]) if len(self.sizes) > 1 else None
        return render("result.html", summary=str(self), chart=chart)

    def _curve(self) -> Curve:
        return Curve(
            f"{self.model}, {self.cache_dtype}, {self.eviction} eviction",
            [point.cache_bytes for point in self.sizes],
            [point.hit_token_ratio for point in self.sizes],
        )
