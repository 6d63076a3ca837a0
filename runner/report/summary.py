"""A result as a few lines for the terminal."""

from __future__ import annotations

from collections import Counter

from fd_ops.cache import CacheStats
from fd_ops.cache.display import format_bytes
from runner.report.capacity import CapacityResult
from runner.report.result import (
    CacheServerResult,
    GeneratedRequest,
    ReplayResult,
    Result,
    ServingResult,
    TransferResult,
)

Rows = list[tuple[str, str]]
_SHOWN_REQUESTS = 5
_SHOWN_CHARS = 200
_BAR_WIDTH = 30
REPLAY_NOTE = "Replay times the cache and attention on made-up activations, not a whole model."


def summarize(result: Result) -> str:
    rows = [("task", result.task), ("model", result.model)]
    if type(result) is Result:
        rows.append(("status", f"{result.status} while loading, so there are no figures"))
    elif result.status != "ok":
        rows.append(("status", f"{result.status}; the figures cover the run up to that point"))
    if isinstance(result, ServingResult):
        rows += _serving_rows(result)
    if isinstance(result, ServingResult) and result.transfer is not None:
        rows += _transfer_rows(result.transfer)
    if isinstance(result, CacheServerResult):
        rows.append(("cache", f"{format_bytes(result.cache_bytes)}, no longer shared"))
    if isinstance(result, ReplayResult):
        rows += _replay_rows(result)
    if isinstance(result, ServingResult):
        rows += _text_rows(result)
    if isinstance(result, CapacityResult):
        rows += _capacity_rows(result)
    lines = [f"{name:<11}{printable(value)}" for name, value in rows]
    return "\n".join([*lines, REPLAY_NOTE] if isinstance(result, ReplayResult) else lines)


def printable(text: str) -> str:
    """Line ends, terminal escapes and other control characters are shown, not obeyed."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _serving_rows(result: ServingResult) -> Rows:
    first = result.layers[0]
    blocks, _, block_size, _ = first.key_shape
    dtype = "block-wise FP8" if first.scale_shape else first.dtype
    prompt = sum(request.prompt_tokens for request in result.requests)
    generated = sum(request.generated_tokens for request in result.requests)
    counted = " (a token for each word)" if result.tokenizer == "words" else ""
    decode = _speed(result.decode_tokens_per_s)
    if result.decode_gb_per_s is not None:
        decode += f", {result.decode_gb_per_s:,.1f} GB/s of cache read"
    graphs = f", {result.cuda_graph_steps:,} as CUDA graphs" if result.cuda_graph_steps else ""
    return [
        ("device", f"{result.device}, {result.framework}, {result.model_dtype} activations"),
        *(
            [("auto", f"chose {result.device}: {reason}")]
            if (reason := result.device_reason)
            else []
        ),
        (
            "cache",
            f"{format_bytes(result.cache_bytes)} of {dtype}: {len(result.layers)} layers, "
            f"{blocks:,} blocks of {block_size} tokens",
        ),
        (
            "requests",
            f"{len(result.requests):,}, with {prompt:,} prompt tokens{counted} "
            f"and {generated:,} generated",
        ),
        ("hits", f"{result.hit_token_ratio:.1%} of prompt tokens{_by_tier(result.prefix_cache)}"),
        (
            "steps",
            f"{result.steps:,} in {result.seconds:.2f} s{graphs}, "
            f"{result.preemptions:,} preemptions",
        ),
        ("prefill", _speed(result.prefill_tokens_per_s)),
        ("decode", decode),
        *_draft_rows(result),
    ]


def _draft_rows(result: ServingResult) -> Rows:
    if result.speculative == "none":
        return []
    accepted, proposed = result.accepted_draft_tokens, result.draft_tokens
    line = f"{result.speculative}, {accepted:,} of {proposed:,} accepted"
    if result.seeded_acceptance_rate is None:
        made_up = ", among made-up tokens" if isinstance(result, ReplayResult) else ""
        return [("drafts", line + made_up)]
    if starved := sum(not request.in_draft_layers for request in result.requests):
        line += f"; {starved:,} request{'s' * (starved > 1)} found the draft pool empty"
    note = f"acceptance is a seeded setting ({result.seeded_acceptance_rate:g} for each draft)"
    return [("drafts", line), ("", f"{note}, not a measurement: there are no MTP weights")]


def _transfer_rows(transfer: TransferResult) -> Rows:
    sent = (
        f"{transfer.blocks:,} blocks of {transfer.requests:,} prompts over {transfer.transport}; "
        f"decode held {transfer.skipped_blocks:,} more already"
    )
    causes = Counter(transfer.recomputed.values())
    return [("transfer", sent), *(("recomputed", f"{n:,}: {cause}") for cause, n in causes.items())]


def _by_tier(stats: CacheStats) -> str:
    """Empty while only the device has hit and no store has failed."""
    counts = {
        "tokens from the host": stats.host_tokens,
        "tokens from disk": stats.disk_tokens,
        "tokens from the remote store": stats.remote_tokens,
        "failed loads": stats.load_errors,
        "blocks not stored": stats.save_errors,
    }
    return "".join(f", {count:,} {name}" for name, count in counts.items() if count)


def _capacity_rows(result: CapacityResult) -> Rows:
    host = f", and {result.num_host_blocks:,} host blocks" if result.num_host_blocks else ""
    cache = (
        f"{result.cache_dtype}, blocks of {result.block_size} tokens, {result.eviction} eviction"
    )
    rows = [("cache", cache + host)]
    best = max(point.hit_token_ratio for point in result.sizes) or 1
    for point in result.sizes:
        size = f"{point.cache_bytes / 2**30:10,.2f} GiB {point.num_blocks:10,} blocks"
        line = f"{point.hit_token_ratio:6.2%} {size}"
        if len(result.sizes) > 1:
            line += " " + "#" * round(_BAR_WIDTH * point.hit_token_ratio / best)
        if point.oversized_requests:
            line += f" ({point.oversized_requests:,} prompts do not fit, and count as misses)"
        rows.append(("hits", line))
    return rows


def _speed(tokens_per_s: float | None) -> str:
    return "not measured" if tokens_per_s is None else f"{tokens_per_s:,.0f} tokens/s"


def _replay_rows(result: ReplayResult) -> Rows:
    if not result.checked_rows:
        return [("error", "no row was checked")]
    return [
        (
            "error",
            f"{result.max_error:.2g} from the exact reference, {result.max_kernel_error:.2g} from "
            f"the rounded one (worst of {result.checked_rows:,} rows)",
        )
    ]


def _text_rows(result: ServingResult) -> Rows:
    rows = []
    for request in result.requests[:_SHOWN_REQUESTS]:
        if isinstance(request, GeneratedRequest):
            text = str(request.token_ids) if request.text is None else request.text
            cut = "..." if len(text) > _SHOWN_CHARS else ""
            rows.append(("output", f"{request.request_id[:40]}: {text[:_SHOWN_CHARS]}{cut}"))
    return rows
