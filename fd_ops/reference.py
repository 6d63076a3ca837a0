"""What the ops compute, in plain NumPy. Nothing here is shared with the kernels."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

__all__ = [
    "dense_attention",
    "dequantize",
    "dequantize_integers",
    "index_scores",
    "merge_attention",
    "quantize",
    "quantize_integers",
    "relative_error",
    "rope",
    "select_tokens",
    "sparse_attention",
]

_FP8_MAX = np.float32(448)
_FP8_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64)
_NEGATED_CHANNELS = 0xD44E2E09540F51BF  # bit c % 64 is set if rotating a row negates channel c
_LEVELS = np.array([step * (abs(step) + 8) for step in range(-8, 8)])  # of the 4-bit codes
_MAX_LOGITS = 1 << 20  # held at once; bounds the memory of a long prefill


def dense_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    scale: float | None = None,
    causal: bool = True,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: ArrayLike | None = None,
    use_sqrt_alibi: bool = False,
    tree_mask: ArrayLike | None = None,
    query_positions: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    chunk_size: int | None = None,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Attention of one sequence in float64, with the options of `fd_ops.attention`.

    `q` is `[n, num_heads, head_dim]`, `k` is `[m, num_kv_heads, head_dim]` and `v` is
    `[m, num_kv_heads, v_head_dim]`. The queries are the last `n` tokens unless `query_positions`
    places them. `tree_mask` (`[n]`) takes the place of the causal mask.

    Returns the output `[n, num_heads, v_head_dim]` and the LSE `[n, num_heads]`.
    """
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    (n, num_heads, head_dim), (m, num_kv_heads, v_head_dim) = q.shape, v.shape
    if num_heads % num_kv_heads:
        raise ValueError(f"q has {num_heads} heads, not a multiple of {num_kv_heads} KV heads")
    group = num_heads // num_kv_heads
    q = q * (1 / math.sqrt(head_dim) if scale is None else scale)
    positions = np.arange(m - n, m) if query_positions is None else np.asarray(query_positions)
    out, lse = np.zeros((n, num_heads, v_head_dim)), np.full((n, num_heads), -np.inf)

    step = max(1, _MAX_LOGITS // max(1, m * group))
    for rows in (slice(start, start + step) for start in range(0, n, step)):
        if tree_mask is None:
            on_path, query_at, key_at = np.True_, positions[rows, None], np.arange(m)
        else:
            on_path, query_at, key_at = _paths(np.asarray(tree_mask, np.int64)[rows], m, n)
        visible = on_path & _in_window(
            query_at - key_at, window_left, 0 if causal else window_right
        )
        if chunk_size is not None:
            visible &= (query_at >= 0) & (query_at // chunk_size == key_at // chunk_size)
        seen = np.flatnonzero(visible.any(axis=0))
        if not seen.size:
            continue
        keys = slice(seen[0], seen[-1] + 1)
        for kv_head in range(num_kv_heads):
            heads = slice(kv_head * group, (kv_head + 1) * group)
            logits = _product(q[rows, heads], k[keys, kv_head].T)  # [rows, group, keys]
            if softcap:
                logits = softcap * np.tanh(logits / softcap)
            if alibi_slopes is not None:
                behind = positions[rows, None, None] - np.arange(m)[keys]
                distance = np.abs(behind) ** (0.5 if use_sqrt_alibi else 1.0)
                logits -= np.asarray(alibi_slopes, np.float64)[heads, None] * distance
            weights, lse[rows, heads] = _softmax(np.where(visible[:, None, keys], logits, -np.inf))
            out[rows, heads] = _product(weights, v[keys, kv_head])
    if sinks is None:
        return out, lse
    sink_lse = np.broadcast_to(np.asarray(sinks, np.float64), lse.shape)
    return merge_attention([out, np.zeros_like(out)], [lse, sink_lse])


def merge_attention(
    outs: ArrayLike, lses: ArrayLike
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """`fd_ops.merge_attention` in float64: the output and the LSE over all the parts' keys.

    `outs` is `[num_parts, n, num_heads, head_dim]` and `lses` is `[num_parts, n, num_heads]`.
    """
    outs, lses = np.asarray(outs, np.float64), np.asarray(lses, np.float64)
    weights, lse = _softmax(np.moveaxis(lses, 0, -1))
    live = np.where(np.isneginf(lses)[..., None], 0.0, outs)
    return np.einsum("nhp,pnhd->nhd", weights, live), lse


def index_scores(index_q: ArrayLike, weights: ArrayLike, keys: ArrayLike) -> NDArray[np.float64]:
    """The `[n, m]` scores that `fd_ops.select_tokens` ranks in one sequence, with no mask.

    `index_q` is `[n, num_heads, head_dim]`, `weights` `[n, num_heads]` and `keys` `[m, head_dim]`.
    """
    index_q, weights, keys = (np.asarray(x, np.float64) for x in (index_q, weights, keys))
    # A matrix product may round equal keys differently, which would break their tie.
    distinct, source = np.unique(keys, axis=0, return_inverse=True)
    scores = np.empty((len(index_q), len(distinct)))
    for row, q, weight in zip(scores, index_q, weights, strict=True):
        row[:] = weight @ np.maximum(q @ distinct.T, 0)
    return scores[:, source.ravel()]


def select_tokens(
    index_q: ArrayLike,
    weights: ArrayLike,
    keys: ArrayLike,
    top_k: int,
    *,
    query_positions: ArrayLike | None = None,
) -> NDArray[np.int64]:
    """`fd_ops.select_tokens` for one sequence in float64, with the arguments of `index_scores`.

    The queries are the last `n` tokens unless `query_positions` places them. Returns `[n, top_k]`
    positions, and not slots: rising, then -1.
    """
    scores = index_scores(index_q, weights, keys)
    n, m = scores.shape
    positions = np.arange(m - n, m) if query_positions is None else np.asarray(query_positions)
    selected = np.full((n, top_k), -1, np.int64)
    for row, own, position in zip(selected, scores, positions, strict=True):
        best = np.argsort(-own[: max(position + 1, 0)], kind="stable")[:top_k]
        row[: len(best)] = np.sort(best)
    return selected


def sparse_attention(
    q: ArrayLike, k: ArrayLike, selected: ArrayLike, *, scale: float, v_head_dim: int = 512
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """`fd_ops.sparse_attention` in float64: the output and the LSE.

    `q` is `[n, num_heads, head_dim]` and `k` is `[m, head_dim]`. `selected` is `[n, top_k]`, and
    holds rows of `k`, or -1.
    """
    q, k = np.asarray(q, np.float64), np.asarray(k)
    out, lse = np.zeros((*q.shape[:2], v_head_dim)), np.full(q.shape[:2], -np.inf)
    for i, rows in enumerate(np.asarray(selected)):
        keys = k[rows[rows >= 0], None]
        out[i : i + 1], lse[i : i + 1] = dense_attention(
            q[i : i + 1], keys, keys[..., :v_head_dim], scale=scale, causal=False
        )
    return out, lse


def _in_window(behind: NDArray[Any], left: int, right: int) -> NDArray[np.bool_]:
    return ((left < 0) | (behind <= left)) & ((right < 0) | (-behind <= right))


def _paths(bits: NDArray[np.int64], num_keys: int, num_new: int) -> tuple[Any, Any, Any]:
    """Which keys lie on each query's path, the query's position on it, and theirs."""
    older = num_keys - num_new
    shown = (bits[:, None] >> np.arange(num_new).clip(max=63)) & 1
    depth = (shown.sum(axis=1, keepdims=True) - 1).clip(min=0)
    on_path = np.pad(shown, ((0, 0), (max(older, 0), 0)), constant_values=1)
    positions = min(older, 0) + on_path.cumsum(axis=1) - 1
    stored = slice(max(-older, 0), None)  # a sequence may be shorter than its new tokens
    return on_path[:, stored] == 1, older + depth, positions[:, stored]


def _product(a: NDArray[np.float64], b: NDArray[np.float64]) -> NDArray[np.float64]:
    """`a @ b` for a 3-D `a`, as one matrix product and not a stack of thin ones."""
    return (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], -1)


def _softmax(logits: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Weights and LSE over the last axis; a row of -inf gives zeros and -inf."""
    peak = logits.max(axis=-1, keepdims=True)
    empty = np.isneginf(peak)
    weights = np.exp(logits - np.where(empty, 0.0, peak))
    total = np.where(empty, 1.0, weights.sum(axis=-1, keepdims=True))
    return weights / total, (peak + np.log(total))[..., 0]


def rope(
    x: ArrayLike, positions: ArrayLike, cos_sin: ArrayLike, style: str = "neox", last: bool = False
) -> NDArray[np.float32]:
    """`x` (`[n, heads, head_dim]`) rotated in float32, exactly as `write_cache` rotates.

    `cos_sin` is `[max_position, rotary_dim]`. The first `rotary_dim` columns turn, or with `last`
    (MLA) the last.
    """
    out = np.array(x, np.float32)
    table = np.asarray(cos_sin, np.float32)[np.asarray(positions), None]
    rotary_dim = table.shape[-1]
    cos, sin = np.split(table, 2, axis=-1)
    turned = out[..., -rotary_dim:] if last else out[..., :rotary_dim]
    if style == "neox":
        a, b = np.split(turned, 2, axis=-1)
    elif style == "interleaved":
        a, b = turned[..., 0::2], turned[..., 1::2]
    else:
        raise ValueError(f"style must be 'neox' or 'interleaved', got {style!r}")
    a[...], b[...] = a * cos - b * sin, b * cos + a * sin
    return out


def quantize(
    x: ArrayLike, scale_dtype: DTypeLike, model_dtype: DTypeLike | None = None
) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """The E4M3 codes and the scales (one per row of the last axis) that `write_cache` stores.

    `model_dtype`, by default the scales' dtype, matters only for rows that reach its largest value:
    their scale is chosen so that they read back finite.
    """
    x = np.asarray(x, np.float32)
    absmax = np.abs(x).max(axis=-1)
    exact = np.maximum(absmax / _FP8_MAX, np.finfo(np.float32).tiny)
    scales = _round_up(np.where(absmax == 0, np.float32(0), exact), np.dtype(scale_dtype))
    largest = _largest(scale_dtype if model_dtype is None else model_dtype)
    with np.errstate(over="ignore"):
        too_large = _FP8_MAX * scales.astype(np.float32) > largest
    scales = np.where(too_large, np.maximum(scales, largest / 256), scales).astype(scale_dtype)
    stored = scales.astype(np.float32)[..., None]
    scaled = x * (np.float32(1) / np.where(stored == 0, np.float32(1), stored))
    codes = scaled.clip(-_FP8_MAX, _FP8_MAX).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    return np.where(stored == 0, np.uint8(0), codes), scales


def _largest(dtype: DTypeLike) -> np.float32:
    return np.float32(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


def _round_up(x: NDArray[np.float32], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The least value of `dtype` that is not below `x` >= 0, or else its largest."""
    x = np.minimum(x, _largest(dtype))
    nearest = np.asarray(x).astype(dtype)
    bits = nearest.view(f"u{dtype.itemsize}")  # non-negative floats are ordered like their bits
    bits += nearest.astype(np.float32) < x
    return nearest


def dequantize(codes: ArrayLike, scales: ArrayLike) -> NDArray[np.float64]:
    """The values that E4M3 `codes` (`[..., head_dim]`) and their `scales` (`[...]`) stand for.

    The codes are uint8 or float8_e4m3fn.
    """
    codes = np.asarray(codes)
    bits = codes.view(np.uint8) if codes.dtype.itemsize == 1 else codes.astype(np.uint8)
    return _FP8_VALUES[bits] * np.asarray(scales, np.float64)[..., None]


def quantize_integers(
    x: ArrayLike, bits: int, scale_dtype: DTypeLike, *, values: bool = False
) -> tuple[NDArray[np.int8], NDArray[Any]]:
    """The bytes and the scales that `write_cache` stores for finite rows of 8 or 4 `bits`.

    "int8" has 8 bits in K and V, "k8v4" has 8 in K and 4 in V, and "int4" has 4 in both. `x` is
    `[..., head_dim]`, the bytes are `[..., head_dim * bits // 8]`, and the scales `[...]`.
    The bytes are int8, like the cache's tensors, but the codes in them are unsigned.
    The scale of a 4-bit row may be negative.
    The rows are keys unless `values` is set: with 4 bits the two are rounded differently.
    """
    x = np.asarray(x, np.float32)
    run = _run_length(x.shape[-1], bits)
    z, root = _spread(x, run), np.float32(run**0.5)
    absmax = np.abs(z).max(axis=-1, keepdims=True)
    empty = absmax < 2.0**-110
    z, absmax = np.where(empty, 1, z), np.where(empty, 1, absmax)
    with np.errstate(over="ignore"):
        if bits == 8:
            codes, scales = _encode_8_bits(z, absmax, root, scale_dtype)
        else:
            low, high = np.split(x, 2, axis=-1)
            tangent = None if values else _spread(np.concatenate([-high, low], axis=-1), run)
            codes, scales = _encode_4_bits(z, tangent, absmax, root, scale_dtype)
    scales[empty] = 0
    codes = np.where(empty, 2 ** (bits - 1), codes).astype(np.uint8)
    data = codes if bits == 8 else codes[..., 0::2] | codes[..., 1::2] << 4
    return data.view(np.int8), scales[..., 0]


def _encode_8_bits(z: Any, absmax: Any, root: Any, dtype: DTypeLike) -> tuple[Any, Any]:
    scales = _round_up(absmax / 127 * root, np.dtype(dtype))
    return np.rint(z * (root / scales.astype(np.float32))) + 128, scales


def _encode_4_bits(
    z: Any, tangent: Any, absmax: Any, root: Any, dtype: DTypeLike
) -> tuple[Any, Any]:
    """Of eight reaches the one that fits best, with the scale that does not shrink the row."""
    peak = np.where(z.max(axis=-1, keepdims=True) == absmax, absmax, -absmax)

    def in_fixed_point(rows: Any) -> Any:
        return 2 * np.floor(rows * (-512 / peak)).astype(np.int32) + 1

    fixed, reaches = in_fixed_point(z), np.arange(104, 147, 6)
    tried = (_LEVELS[_nearest_codes(fixed, reach)] for reach in reaches)
    reach = reaches[np.argmax([np.square(_dot(fixed, y)) / _dot(y, y) for y in tried], axis=0)]
    if tangent is None:
        codes = _nearest_codes(fixed, reach)
    else:
        codes = _untwisted_codes(fixed, in_fixed_point(tangent), reach)
    scales = peak / -1024 * (_dot(fixed, fixed) / _dot(fixed, _LEVELS[codes])) * root
    return codes, scales.astype(dtype)


def _untwisted_codes(fixed: Any, tangent: Any, reach: Any) -> Any:
    """A key's codes after the small turn that leaves its levels most nearly across its tangent."""
    turn, tried = np.zeros_like(reach), [_nearest_codes(fixed, reach)]
    for stride in (8, 4, 2, 1):
        turn += np.where(_dot(tangent, _LEVELS[tried[-1]]) > 0, -stride, stride)
        tried.append(_nearest_codes(fixed + (tangent * turn >> 9), reach))
    best = np.argmin(np.abs(_dot(tangent, _LEVELS[np.stack(tried)])), axis=0, keepdims=True)
    return np.take_along_axis(np.stack(tried), best, axis=0)[0]


def _nearest_codes(fixed: Any, reach: Any) -> Any:
    """Of the levels nearest to `fixed * reach / 1024`. A tie goes towards 0."""
    return np.searchsorted(512 * (_LEVELS[:-1] + _LEVELS[1:]), fixed * reach + (fixed < 0))


def _dot(a: Any, b: Any) -> Any:
    return (a * b).sum(axis=-1, keepdims=True).astype(np.float32)


def dequantize_integers(data: ArrayLike, scales: ArrayLike, bits: int) -> NDArray[np.float64]:
    """The rows that the results of `quantize_integers` stand for, rotated back."""
    codes = np.asarray(data).astype(np.uint8)
    head_dim = codes.shape[-1] * 8 // bits
    run = _run_length(head_dim, bits)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], head_dim)
    rotated = (codes - 128.0 if bits == 8 else _LEVELS[codes]) * np.asarray(scales, np.float64)[
        ..., None
    ]
    runs = rotated.reshape(-1, run) @ _hadamard(np.eye(run) / run**0.5, run)
    return np.asarray(runs.reshape(rotated.shape) * _signs(head_dim))


def _run_length(head_dim: int, bits: int) -> int:
    """How many neighbouring channels are rotated together."""
    if bits not in (4, 8) or head_dim * bits % 128:
        raise ValueError(f"rows must be whole 16 bytes of 4 or 8 bits, got {head_dim} of {bits}")
    return math.gcd(head_dim, 64)


def _signs(head_dim: int) -> NDArray[np.int64]:
    return np.array([-1 if _NEGATED_CHANNELS >> c % 64 & 1 else 1 for c in range(head_dim)])


def _spread(x: NDArray[np.float32], run: int) -> NDArray[np.float32]:
    return _hadamard(x * (_signs(x.shape[-1]) / run).astype(np.float32), run)


def _hadamard(x: NDArray[Any], run: int) -> NDArray[Any]:
    """The Walsh-Hadamard transform of each `run` columns, not normalised."""
    for level in range(run.bit_length() - 1):
        a, b = np.split(x.reshape(-1, 2 << level), 2, axis=1)
        x = np.hstack([a + b, a - b]).reshape(x.shape)
    return x


def relative_error(got: ArrayLike, want: ArrayLike) -> float:
    """The L2 distance over the L2 norm of `want`. Never NaN: what cannot be right gives inf."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    if got.shape != want.shape:
        raise ValueError(f"got has shape {got.shape} but want has shape {want.shape}")
    if not (np.isfinite(got).all() and np.isfinite(want).all()):
        return math.inf
    distance, norm = float(np.linalg.norm(got - want)), float(np.linalg.norm(want))
    if norm == 0:
        return math.inf if distance else 0.0
    return distance / norm
