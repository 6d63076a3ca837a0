"""Writing new keys and values into a paged cache."""

from fd_ops.backends.paddle.marker import unified
from fd_ops.backends.routes import calls_for
from fd_ops.runtime.formats import CacheFormat, format_number
from fd_ops.runtime.frameworks import Tensor


@unified
def write_cache(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q: Tensor | None = None,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    rope_style: str = "neox",
    cache_format: CacheFormat | str | None = None,
) -> None:
    """Rotate, quantise and scatter new tokens into one layer's cache, in one pass.

    Changes the caches, their scales and `q`; `k` and `v` stay as they are.

    Keys with a large constant bias, as in some layers of Qwen2.5, do not survive a format with
    scales: keep such layers in floats.

    Args:
        k, v: `[num_tokens, num_kv_heads, head_dim]`. `v` has the head size of `v_cache`, which may
            be smaller. It and `v_cache` are None for MLA, and for the indexer of `select_tokens`.
        k_cache, v_cache: `[num_blocks, num_kv_heads, block_size, head_dim]`. They and their scales
            may be strided views, as `attention` describes, but must not share a byte.
        slots: int32 or int64 `[num_tokens]`, `block * block_size + offset`; -1 skips the token.
        k_scale, v_scale: `[num_blocks, num_kv_heads, block_size]`, if the format has scales.
        q: `[num_tokens, num_heads, head_dim]`, rotated in place.
        positions: int32 or int64 `[num_tokens]`, the rows of `cos_sin` to rotate with.
        cos_sin: float32 `[max_position, rotary_dim]`, cosines then sines. `rotary_dim` is
            `head_dim`, or a multiple of 16 below it. The first columns turn, for MLA the last.
        rope_style: "neox" pairs column i with i + rotary_dim / 2, "interleaved" 2i with 2i + 1.
        cache_format: how the cache stores a row: a `CacheFormat` or its name. None goes by the
            dtype of `k_cache`, where uint8 and float8_e4m3fn mean "block_wise_fp8". "int8",
            "k8v4" and "int4" share the dtype int8, and must be named in every call. A cache of
            4-bit rows has a last axis of `head_dim // 2`.

    Raises:
        TypeError: an argument has the wrong type, or the tensors are of different frameworks.
        ValueError: a shape, dtype or stride is not served, or a tensor that is written shares
            memory with another. The message names the argument. On the CPU a slot or position out
            of range raises too; a GPU skips it and leaves the report to `check_errors`.
    """
    if rope_style not in ("neox", "interleaved"):
        raise ValueError(f"rope_style must be 'neox' or 'interleaved', got {rope_style!r}")
    tensors = (k, v, k_cache, v_cache, k_scale, v_scale, slots, q, positions, cos_sin)
    named_format = 0 if cache_format is None else format_number(cache_format)
    calls_for(k, "k").write_cache(tensors, (rope_style == "interleaved", named_format))
