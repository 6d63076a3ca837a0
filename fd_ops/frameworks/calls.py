"""The route from the public ops to the kernels."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from fd_ops import _native

Tensors: TypeAlias = tuple[Any, ...]  # in the order of csrc/python/ops.cc; None where left out
# (scale, softcap), (causal, window_left, window_right, use_sqrt_alibi, v_head_dim, deterministic)
Options: TypeAlias = tuple[tuple[float, float], tuple[int, int, int, int, int, int]]
# num_kv_heads, block_size, max_context_len, enable_cuda_graph
PagedOptions: TypeAlias = tuple[int, int, int, bool]


@dataclass(eq=False)
class AttentionPlan:
    """The schedule and scratch of one step, from `plan_attention`. It serves one stream.

    `buffer` is a uint8 tensor on the device, and `signature` records on the host which shapes and
    options it was made for. The contents of both are private.
    """

    buffer: Any = field(repr=False)
    signature: Any = field(repr=False)


class DirectCalls:
    """Calls the compiled module with the addresses of a framework's tensors."""

    def __init__(self, framework: object, exchange_api: object = None) -> None:
        self._bridge = _native.Bridge(framework, exchange_api)

    def write_cache(self, tensors: Tensors, interleaved: bool) -> None:
        _native.write_cache(self._bridge, tensors, interleaved)

    def plan_attention(
        self, tensors: Tensors, options: Options, plan: AttentionPlan | None
    ) -> AttentionPlan:
        if plan is None:
            return AttentionPlan(*_native.plan_attention(self._bridge, tensors, options, None))
        _, plan.signature = _native.plan_attention(self._bridge, tensors, options, plan.buffer)
        return plan

    def attention(
        self,
        tensors: Tensors,
        options: Options,
        plan: AttentionPlan | None,
        out: Any,
        return_lse: bool,
    ) -> tuple[Any, Any]:
        """The output, or None if `out` received it, and the LSE if it was asked for."""
        buffer, signature = (None, b"") if plan is None else (plan.buffer, plan.signature)
        return _native.attention(self._bridge, tensors, options, buffer, signature, out, return_lse)

    def paged_attn(self, tensors: Tensors, options: Options, paged: PagedOptions) -> Any:
        return _native.paged_attn(self._bridge, tensors, options, *paged)
