"""Adding a custom op to a static program."""

from typing import Any

import paddle
from paddle._C_ops import _run_custom_op
from paddle.jit.dy2static.convert_operators import convert_load

from fd_ops.frameworks.calls import Tensors

try:
    from paddle.jit.dy2static.parameter_recorder import _global_inplace_map
except ImportError:  # Paddle 3.2
    from paddle.jit.pir_dy2static.parameter_recorder import _global_inplace_map

_CACHE = ("k_cache", "v_cache", "k_scale", "v_scale")
_ATTENTION = ("q", *_CACHE, "block_table", "seq_lens", "cu_seqlens_q", "alibi_slopes", "tree_mask")
_PLAN = ("plan.buffer", "plan.signature")
# Each op's inputs, and for each output the input whose new state it is.
_OPS: dict[str, tuple[tuple[str, ...], tuple[str | None, ...]]] = {
    "fd_ops_write_cache": (
        ("k", "v", *_CACHE, "slots", "q", "positions", "cos_sin"),
        (*_CACHE, "q"),
    ),
    "fd_ops_plan_attention": ((*_ATTENTION, *_PLAN), (None, None, *_PLAN)),
    "fd_ops_attention": ((*_ATTENTION, *_PLAN, "out"), (None, None, None, "out")),
    "fd_ops_paged_attn": ((*_ATTENTION, "k", "v"), (None, "k_cache", "v_cache")),
}


def append_op(op: str, tensors: Tensors, *attributes: object) -> list[Any]:
    """The op's outputs. Whatever reads a tensor that it writes will depend on it.

    `jit.save` keeps only the ops that the results depend on. Paddle has the same need for
    `x[i] = y`, and meets it with a map from each value to its latest state, which this joins.
    """
    names, states = _OPS[op]
    inputs = {name: _value(name, t, name in states) for name, t in zip(names, tensors, strict=True)}
    outputs = _run_custom_op(op, *inputs.values(), *attributes)
    program = paddle.static.default_main_program()
    # A value that is made in a loop or a branch cannot be read after it.
    if paddle.pir.get_current_insertion_point().block() == program.global_block():
        for name, output in zip(states, outputs, strict=True):
            if name and inputs[name] is not None:
                _global_inplace_map.add(program, inputs[name], output)
    return outputs


def _value(name: str, tensor: Any, written: bool) -> Any:
    if tensor is None and name != "k_cache":  # the kernel refuses the others, but cannot start here
        return None
    if not isinstance(tensor, paddle.Tensor | paddle.pir.Value):
        raise TypeError(f"{name} must be a paddle tensor, got {type(tensor).__name__}")
    if written and not isinstance(tensor, paddle.pir.Value) and not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous to be written in a static graph")
    return convert_load(tensor)
