"""Attention over a paged cache."""

import functools
import numbers
from typing import Any

from fd_ops.backends.direct import Calls, DirectCalls, Options, PlanState, Tensors
from fd_ops.backends.paddle.marker import inlined, unified
from fd_ops.backends.routes import calls_for
from fd_ops.ops.plan import AttentionPlan
from fd_ops.runtime.formats import CacheFormat, format_number
from fd_ops.runtime.frameworks import Tensor
from fd_ops.runtime.scalars import flag, integer, positive_integer, positive_real

# Such a cap changes no float32 logit below 1e26, and dividing by a larger one would underflow.
_INEFFECTIVE_SOFTCAP = 1e30


@inlined
def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    scale: float | None = None,
    causal: bool = True,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    use_sqrt_alibi: bool = False,
    tree_mask: Tensor | None = None,
    v_head_dim: int | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    plan: AttentionPlan | None = None,
    out: Tensor | None = None,
    cache_format: CacheFormat | str | None = None,
    sinks: Tensor | None = None,
    chunk_size: int | None = None,
) -> Any:
    """Attend each sequence's new tokens to its cached ones: decode, prefill or a mix.

    The caches and their scales may be views of other memory, each with block, head and token
    strides of its own: token-major, K and V in one page, scales inside the page, and so on. A row's
    last axis must be contiguous. The strides of K and V, and the address of such a view, must be
    multiples of 16 bytes, or of 8 if a row's own bytes are no multiple of 16. A view that overlaps
    itself is refused, and so is one that is passed to a Paddle static graph, which would work on a
    copy.

    Args:
        q: `[num_tokens, num_heads, head_dim]`, the last tokens of each sequence in turn.
        k_cache, v_cache: `[num_blocks, num_kv_heads, block_size, head_dim]`, with the new tokens
            already written. `block_size` is a multiple of 16 up to 256, and `head_dim` a multiple
            of 8 from 32 to 256, or 512. `v_cache` may have a smaller one, `v_head_dim`. It is None
            for MLA, whose `head_dim` is 576.
        block_table: int32 `[num_seqs, max_blocks]`, the blocks of each sequence. An entry that lies
            wholly before the window or chunk of the first new token is never read.
        seq_lens: int32 `[num_seqs]`, new tokens included.
        cu_seqlens_q: int32 `[num_seqs + 1]`, where each sequence's queries start. None means one
            query per sequence.
        k_scale, v_scale: `[num_blocks, num_kv_heads, block_size]`, if the format has scales.
        scale: multiplies the logits; `head_dim ** -0.5` by default.
        causal: hide later tokens.
        window_left, window_right: position p sees `p - window_left ... p + window_right`; -1 is
            unbounded.
        softcap: logits become `softcap * tanh(x / softcap)`; 0 is off.
        alibi_slopes: float32 `[num_heads]`; subtracts `slope * distance` from the logits.
        use_sqrt_alibi: take the square root of that distance.
        tree_mask: int64 `[num_tokens]`, in place of the causal mask. Bit j shows the sequence's
            j-th new token. A query's path is the older tokens followed by those that it is shown.
            `window_left` and `chunk_size` count along that path, with the query at its end.
        v_head_dim: for MLA, how many leading columns of K are V.
        deterministic: give a token the same bits whatever its batch and chunking.
        return_lse: also return the float32 `[num_tokens, num_heads]` log-sum-exp of the logits.
        plan: from `plan_attention` with the same arguments. Its scratch is overwritten.
        out: receives the output.
        cache_format: how the cache stores a row: a `CacheFormat` or its name. None goes by the
            dtype of `k_cache`, where uint8 and float8_e4m3fn mean "block_wise_fp8". "int8",
            "k8v4" and "int4" share the dtype int8, and must be named in every call. A cache of
            4-bit rows has a last axis of `head_dim // 2`.
        sinks: float32 `[num_heads]`, one more logit in each softmax, which has no value. It is not
            scaled or capped, -inf is no sink, and the LSE includes it.
        chunk_size: position p sees only positions with the same `p // chunk_size`. The causal mask
            and the windows apply as well.

    Returns:
        The output `[num_tokens, num_heads, v_head_dim]` with the dtype of `q`, or `(output, lse)`.
        A query that sees no key, such as padding after the last sequence, gets zeros and an LSE
        of -inf, or of its sink.

    Raises:
        TypeError: an argument has the wrong type, or the tensors are of different frameworks.
        ValueError: a shape, dtype, stride or option is not served, or `plan` was made for other
            arguments. The message names the argument. On the CPU a length or block id out of
            range raises too; a GPU skips it and leaves the report to `check_errors`.
    """
    tensors = (
        q, k_cache, v_cache, k_scale, v_scale,
        block_table, seq_lens, cu_seqlens_q, alibi_slopes, tree_mask, sinks,
    )  # fmt: skip
    scalars = (
        scale, causal, window_left, window_right, softcap, use_sqrt_alibi, v_head_dim,
        deterministic, cache_format, chunk_size,
    )  # fmt: skip
    new, lse = _attend(tensors, scalars, _state(plan), out, return_lse)
    result = new if out is None else out
    return (result, lse) if return_lse else result


@inlined
def plan_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    scale: float | None = None,
    causal: bool = True,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    use_sqrt_alibi: bool = False,
    tree_mask: Tensor | None = None,
    v_head_dim: int | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    plan: AttentionPlan | None = None,
    out: Tensor | None = None,
    cache_format: CacheFormat | str | None = None,
    sinks: Tensor | None = None,
    chunk_size: int | None = None,
) -> AttentionPlan:
    """Schedule one step's `attention` calls once, for all layers.

    Without a plan, each `attention` call divides its work among the device's cores anew. The
    layers of a step share their lengths and block table, so one plan serves them all, whatever
    the strides of their caches. Plan again whenever the lengths or the table change.

    It takes the arguments of `attention`, of which `sinks`, `return_lse` and `out` play no part.
    Layers with another window, chunk size or head size need a plan of their own.

    Returns:
        A new plan. Given a `plan`, it refreshes and returns that one and allocates no buffer, as
        a CUDA graph needs. The batch may then differ, as long as the plan is large enough.

    Raises:
        TypeError, ValueError: as `attention` does, and if `plan` is too small for this batch.
    """
    tensors = (
        q, k_cache, v_cache, k_scale, v_scale,
        block_table, seq_lens, cu_seqlens_q, alibi_slopes, tree_mask, sinks,
    )  # fmt: skip
    scalars = (
        scale, causal, window_left, window_right, softcap, use_sqrt_alibi, v_head_dim,
        deterministic, cache_format, chunk_size,
    )  # fmt: skip
    buffer, signature = _plan(tensors, scalars, _state(plan))
    return AttentionPlan(buffer, signature) if plan is None else plan


@unified
def paged_attn(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    alibi_slopes: Tensor | None,
    k: Tensor | None,
    v: Tensor | None,
    num_kv_heads: int,
    scale: float,
    block_size: int,
    max_context_len: int,
    causal: bool,
    window_left: int,
    window_right: int,
    softcap: float,
    enable_cuda_graph: bool,
    use_sqrt_alibi: bool,
) -> Tensor:
    """FastDeploy's decode op: `attention` with one query per sequence.

    Arguments that `attention` has mean the same here. The caches hold floats: for FP8 and MLA, call
    `write_cache` and `attention`.

    Args:
        q: `[num_seqs, num_heads, head_dim]`.
        k, v: `[num_seqs, num_kv_heads, head_dim]`, or None. They are first written into the caches
            at position `seq_len - 1`.
        num_kv_heads, block_size: must agree with the caches.
        max_context_len, enable_cuda_graph: with the flag, the launch is sized from
            `max_context_len`, which no length may exceed.

    Returns:
        The output `[num_seqs, num_heads, v_head_dim]`, with the dtype of `q`.

    Raises:
        TypeError, ValueError: as `attention` does.
    """
    tensors = (q, k_cache, v_cache, None, None, block_table, seq_lens, None, alibi_slopes, None)
    options = _options(
        scale, causal, window_left, window_right, softcap, use_sqrt_alibi, None, False, None, None
    )
    paged = (
        integer("num_kv_heads", num_kv_heads),
        integer("block_size", block_size),
        integer("max_context_len", max_context_len, saturate=True),
        flag("enable_cuda_graph", enable_cuda_graph),
    )
    return calls_for(q, "q").paged_attn((*tensors, k, v), options, paged)


@unified
def _attend(
    tensors: Tensors, scalars: tuple[Any, ...], plan: PlanState, out: Tensor, return_lse: bool
) -> tuple[Tensor, Tensor]:
    lse = return_lse is not False and flag("return_lse", return_lse)
    calls = calls_for(tensors[0], "q")
    return calls.attention(tensors, _packed(scalars, calls), plan, out, lse)


@unified
def _plan(tensors: Tensors, scalars: tuple[Any, ...], plan: PlanState) -> PlanState:
    calls = calls_for(tensors[0], "q")
    return calls.plan_attention(tensors, _packed(scalars, calls), plan)


def _packed(scalars: tuple[Any, ...], calls: Calls) -> Options:
    if not isinstance(calls, DirectCalls):  # torch.compile warns of a cache
        return _options(*scalars)
    try:
        return _remembered_options(*scalars)
    except TypeError:  # maybe from hashing, which would not name the argument
        return _options(*scalars)


def _options(
    scale: float | None,
    causal: bool,
    window_left: int,
    window_right: int,
    softcap: float,
    use_sqrt_alibi: bool,
    v_head_dim: int | None,
    deterministic: bool,
    cache_format: CacheFormat | str | None,
    chunk_size: int | None,
) -> Options:
    reals = (0.0 if scale is None else positive_real("scale", scale), _softcap(softcap))
    integers = (
        int(flag("causal", causal)),
        integer("window_left", window_left, saturate=True),
        integer("window_right", window_right, saturate=True),
        int(flag("use_sqrt_alibi", use_sqrt_alibi)),
        0 if v_head_dim is None else positive_integer("v_head_dim", v_head_dim),
        int(flag("deterministic", deterministic)),
        0 if cache_format is None else format_number(cache_format),
        0 if chunk_size is None else positive_integer("chunk_size", chunk_size, saturate=True),
    )
    return reals, integers


def _softcap(value: float) -> float:
    if isinstance(value, numbers.Real) and value == 0:
        return 0.0
    cap = positive_real("softcap", value)
    return cap if cap < _INEFFECTIVE_SOFTCAP else 0.0


# Every layer of every step passes the same few.
_remembered_options = functools.lru_cache(typed=True)(_options)


def _state(plan: AttentionPlan | None) -> PlanState:
    if plan is None:
        return None, None
    if not isinstance(plan, AttentionPlan):
        raise TypeError(f"plan must come from plan_attention, got {type(plan).__name__}")
    return plan.buffer, plan.signature
