"""What a task returns. `result.json` has the same keys."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from fd_ops.cache import CacheLayout, CacheStats
from runner.errors import require
from runner.report.display import Displayed, render

FORMAT_VERSION = 1
Status = Literal["ok", "failed", "interrupted"]


@dataclass(frozen=True, kw_only=True)
class Result(Displayed):
    """Has the keys of result.json as attributes. It prints as the command's summary."""

    task: str
    model: str
    status: Status = "ok"
    error: str | None = None  # why it failed

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values. A number that is not finite becomes None."""
        return {"format_version": FORMAT_VERSION} | asdict(self, dict_factory=_finite)

    def to_dataframe(self) -> Any:
        """A row for each request, or for each size of task=capacity; otherwise a single row."""
        values = self.to_dict()
        rows = values.get("sizes", values.get("requests", [values]))
        return require("pandas", "notebook").json_normalize(rows)

    def __str__(self) -> str:
        from runner.report.summary import summarize  # which imports this module

        return summarize(self)

    def _repr_html_(self) -> str:
        return render("result.html", summary=str(self), chart=None)

    def save(self, path: str | Path) -> None:
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.partial")
        partial.write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")
        partial.replace(path)


def _finite(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in items}


@dataclass(frozen=True, kw_only=True)
class LayerResult:
    key_shape: list[int]
    value_shape: list[int] | None
    scale_shape: list[int] | None
    dtype: str


def describe_layers(layout: CacheLayout) -> list[LayerResult]:
    layers = []
    for layer in range(layout.total_layers):
        shapes = {spec.kind: list(spec.shape) for spec in layout.layer_specs(layer)}
        layers.append(
            LayerResult(
                key_shape=shapes["key_caches"],
                value_shape=shapes.get("value_caches"),
                scale_shape=shapes.get("key_cache_scales"),
                dtype=layout.dtype,
            )
        )
    return layers


@dataclass(frozen=True, kw_only=True)
class RequestResult:
    request_id: str
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    time_to_first_token_s: float  # from its admission
    in_draft_layers: bool = False  # to its end; false if it found the draft pool empty


@dataclass(frozen=True, kw_only=True)
class GeneratedRequest(RequestResult):
    token_ids: list[int]
    text: str | None  # None if the checkpoint has no tokenizer


@dataclass(frozen=True, kw_only=True)
class CacheServerResult(Result):
    device: str
    device_reason: str | None = None
    framework: str
    cache_bytes: int
    layers: list[LayerResult]
    names: list[str]  # under which the tensors were shared


@dataclass(frozen=True, kw_only=True)
class TransferResult:
    transport: str
    requests: int  # whose cache went from prefill to decode
    blocks: int
    skipped_blocks: int  # that decode held already
    recomputed: dict[str, str]  # by request id: why decode had to compute the prompt itself


@dataclass(frozen=True, kw_only=True)
class ServingResult(Result):
    """Of a task that runs requests through the engine. A rate is None if no step measured it."""

    device: str
    device_reason: str | None = None  # why device=auto chose it
    framework: str
    model_dtype: str
    tokenizer: Literal["checkpoint", "words"] | None  # None if no prompt was text
    cache_bytes: int
    prefill_tokens_per_s: float | None
    decode_tokens_per_s: float | None
    decode_gb_per_s: float | None
    hit_token_ratio: float
    seconds: float
    steps: int
    cuda_graph_steps: int
    preemptions: int
    speculative: str = "none"
    draft_tokens: int = 0  # proposed
    accepted_draft_tokens: int = 0
    seeded_acceptance_rate: float | None = None  # if acceptance was a setting, not a measurement
    prefix_cache: CacheStats
    layers: list[LayerResult]
    requests: list[RequestResult]  # those that finished, in file order
    transfer: TransferResult | None = None  # of task=disaggregate


@dataclass(frozen=True, kw_only=True)
class ReplayResult(ServingResult):
    checked_rows: int
    max_error: float | None  # against the reference on unquantised K and V
    max_kernel_error: float | None  # against the reference rounded as the cache rounds
