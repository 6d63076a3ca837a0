"""The route from the public ops to the composed ones."""

from typing import Any

import paddle

from fd_ops.backends.composed.attend import Attention
from fd_ops.backends.composed.merge import merge
from fd_ops.backends.composed.tensors import download, overwrite
from fd_ops.backends.composed.write import write_cache
from fd_ops.backends.direct import (
    DirectCalls,
    Options,
    PagedOptions,
    PlanState,
    Tensors,
    WriteOptions,
)
from fd_ops.runtime.devices import capabilities
from fd_ops.runtime.formats import numbered_format
from fd_ops.runtime.frameworks import Framework

_TABLE = 5  # among attention's tensors
_LIMITS = capabilities("xpu")


class ComposedCalls(DirectCalls):
    """Composes the ops for tensors on an XPU, after the checks that every device's ops get."""

    def __init__(self, framework: Framework) -> None:
        super().__init__(framework)
        self._describe = framework.describe
        self._checks = DirectCalls(framework, checks_only=True)

    def write_cache(self, tensors: Tensors, options: WriteOptions) -> None:
        if not self._on_xpu(tensors):
            return super().write_cache(tensors, options)
        _require_composable_format(options[1])
        self._checks.write_cache(tensors, options)
        return write_cache(tensors, options[0], download(tensors[6]))

    def plan_attention(self, tensors: Tensors, options: Options, plan: PlanState) -> PlanState:
        if not self._on_xpu(tensors):
            return super().plan_attention(tensors, options, plan)
        _require_composable(options)
        return self._checks.plan_attention(tensors, options, plan)  # each call schedules itself

    def attention(
        self, tensors: Tensors, options: Options, plan: PlanState, out: Any, return_lse: bool
    ) -> tuple[Any, Any]:
        if not self._on_xpu(tensors):
            return super().attention(tensors, options, plan, out, return_lse)
        _require_composable(options)
        new_out, _ = self._checks.attention(tensors, options, plan, out, False)
        attention = Attention(tensors, options, tensors[_TABLE].shape[1])
        lse = _run(attention, new_out if out is None else out)
        return new_out, lse if return_lse else None

    def merge_attention(self, outs: Any, lses: Any) -> tuple[Any, Any]:
        if not self._on_xpu((outs,)):
            return super().merge_attention(outs, lses)
        out, lse = self._checks.merge_attention(outs, lses)
        if out.size:
            with paddle.no_grad(), paddle.amp.auto_cast(False):
                merged, lse = merge(outs.astype("float32"), lses)
                overwrite(out, merged)
        return out, lse

    def paged_attn(self, tensors: Tensors, options: Options, paged: PagedOptions) -> Any:
        if not self._on_xpu(tensors):
            return super().paged_attn(tensors, options, paged)
        out = self._checks.paged_attn(tensors, options, paged)
        _, block_size, max_context_len, graph = paged
        width = -(-max_context_len // block_size) if graph else tensors[_TABLE].shape[1]
        attention, (k, v) = Attention((*tensors[:-2], None), options, width), tensors[-2:]
        if k is not None:
            write_cache((k, v, *tensors[1:3], *[None] * 6), False, attention.sequences.last_slots())
        _run(attention, out)
        return out

    def _on_xpu(self, tensors: Tensors) -> bool:
        first = tensors[0]
        return isinstance(first, paddle.Tensor) and self._describe(first).device.kind == "xpu"


def _require_composable(options: Options) -> None:
    *_, deterministic, named_format, _ = options[1]
    _require_composable_format(named_format)
    if deterministic and not _LIMITS.deterministic:
        raise ValueError(
            "deterministic must be False on an XPU: Paddle's sums depend on the batch's shape"
        )


def _require_composable_format(number: int) -> None:
    if (named := numbered_format(number)) and named.rotated:
        raise ValueError(f"cache_format {named.name} has no kernels on an XPU")


def _run(attention: Attention, out: Any) -> Any:
    """Fills `out` and returns the LSE."""
    with paddle.no_grad(), paddle.amp.auto_cast(False):
        result, lse = attention.run()
        if out.size:
            overwrite(out, result)
    return lse
