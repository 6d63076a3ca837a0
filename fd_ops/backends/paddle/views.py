"""Refusing views in static graphs, where Paddle hands an op a copy and so loses its writes.

A view is either taken inside the graph, which shows when the op is added, or it is passed in from
outside. Paddle copies the latter before any op can see it, and traces a graph without regard to
strides. So the inputs of a graph that holds our ops are checked each time that it is called.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle.base.framework import stride_ops
from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer

from fd_ops.backends.paddle.signatures import CACHE, OPS

_OTHER_VIEWS = ("as_strided", "split_with_num", "view_dtype", "view_shape")
_VIEW_OPS = {*stride_ops, *(f"pd_op.{name}" for name in _OTHER_VIEWS)}
_RESHAPES = {f"pd_op.{name}" for name in ("flatten", "reshape", "squeeze", "unsqueeze")}
_ADVICE = "Pass a contiguous tensor of its own, or call the op in dynamic mode"


def check_cache(name: str, value: Any, written: bool) -> None:
    """Refuses to write to a view that was taken inside the graph, and warns of reading one."""
    source = value.get_defining_op()
    if source and source.name() == "builtin.split":  # takes apart a list of results
        source = source.operand_source(0).get_defining_op()
    if not source or source.name() not in _VIEW_OPS:
        return
    problem = f"{name} is a view ({source.name()}), which a static graph copies"
    if written:
        raise ValueError(f"{problem}, so the write would be lost. {_ADVICE}")
    if source.name() not in _RESHAPES:
        warnings.warn(f"{problem} on every run. {_ADVICE}", stacklevel=2)


@functools.cache
def check_graph_inputs() -> None:
    """From now on, check every call of a graph from `to_static` or `jit.load`."""
    for method in ("__call__", "sot_call"):
        setattr(PartialProgramLayer, method, _checked(getattr(PartialProgramLayer, method)))


def _checked(call: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(call)
    def checked_call(graph: Any, inputs: Any) -> Any:
        if not hasattr(graph, "_fd_ops_uncopied"):
            graph._fd_ops_uncopied = _uncopied_inputs(graph)
        if graph._fd_ops_uncopied:
            arguments = paddle.utils.flatten(inputs)
            tensors = [x for x in arguments if isinstance(x, paddle.Tensor | np.ndarray)]
            tensors += graph._params
            for index, name in graph._fd_ops_uncopied.items():
                if isinstance(tensors[index], paddle.Tensor) and not tensors[index].is_contiguous():
                    raise ValueError(
                        f"{name} is a strided view, which a static graph copies. {_ADVICE}"
                    )
        return call(graph, inputs)

    return checked_call


def _uncopied_inputs(graph: Any) -> dict[int, str]:
    """The inputs that our ops need as they are, by their place among arguments and parameters."""
    values = [*graph._inputs.var_list, *graph._param_values]
    return {index: name for index, value in enumerate(values) for name in _uses(value)}


def _uses(value: Any) -> Iterator[str]:
    """The names under which our ops take `value` as a cache, or write to it."""
    for op in value.all_used_ops():
        if op.name() == "builtin.combine":  # makes a list
            yield from _uses(op.result(0))
        # Paddle ends the name of an op that writes in place with an underscore.
        elif signature := OPS.get(op.name().removeprefix("custom_op.").removesuffix("_")):
            names, written = signature
            for name, operand in zip(names, op.operands_source(), strict=True):
                if operand.is_same(value) and name in CACHE + written:
                    yield name
