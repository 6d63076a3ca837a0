"""Adding a custom op to a static program."""

from typing import Any

import paddle
from paddle._C_ops import _run_custom_op
from paddle.jit.dy2static.convert_operators import convert_load
from paddle.jit.dy2static.parameter_recorder import _global_inplace_map

from fd_ops.frameworks.calls import Tensors

# For each op: which output is the new state of which input.
_WRITES = {
    "fd_ops_write_cache": {0: 2, 1: 3, 2: 4, 3: 5, 4: 7},  # caches, scales, q
    "fd_ops_plan_attention": {2: 10, 3: 11},  # buffer, signature
    "fd_ops_attention": {3: 12},  # out
    "fd_ops_paged_attn": {1: 1, 2: 2},  # caches
}


def append_op(name: str, tensors: Tensors, *attributes: object) -> list[Any]:
    """The op's outputs. Whatever reads a tensor that it writes will depend on it.

    `jit.save` keeps only the ops that the results depend on. Paddle has the same need for
    `x[i] = y`, and meets it with a map from each value to its latest state, which this joins.
    """
    inputs = [convert_load(tensor) for tensor in tensors]
    outputs = _run_custom_op(name, *inputs, *attributes)
    program = paddle.static.default_main_program()
    # A value that is made in a loop or a branch cannot be read after it.
    if paddle.pir.get_current_insertion_point().block() == program.global_block():
        for output, written in _WRITES[name].items():
            if isinstance(inputs[written], paddle.pir.Value):
                _global_inplace_map.add(program, inputs[written], outputs[output])
    return outputs
