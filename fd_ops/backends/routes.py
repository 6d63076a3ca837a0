"""Which route the ops take to the kernels, for the tensors of each framework."""

import functools

from fd_ops.backends.direct import DirectCalls
from fd_ops.runtime.frameworks import Framework, Tensor, of

_BY_TYPE: dict[type, DirectCalls] = {}


def calls_for(tensor: Tensor, argument: str) -> DirectCalls:
    """The route for a call whose first tensor is this. An error calls the tensor `argument`."""
    return _BY_TYPE.get(type(tensor)) or _BY_TYPE.setdefault(
        type(tensor), _calls_of(of(tensor, argument))
    )


@functools.cache
def _calls_of(framework: Framework) -> DirectCalls:
    if framework.name == "torch":
        return DirectCalls(framework, _exchange_api(framework))
    if framework.name != "paddle" or framework.supports("iluvatar"):
        return DirectCalls(framework)
    if framework.supports("xpu"):
        from fd_ops.backends.composed.calls import ComposedCalls

        return ComposedCalls(framework)
    # The custom ops, and so static graphs, serve Paddle's builds for the CPU and for CUDA.
    from fd_ops.backends.paddle.calls import CustomOpCalls

    return CustomOpCalls(framework, _exchange_api(framework))


def _exchange_api(framework: Framework) -> object:
    """DLPack's table of C functions, which describe a tensor far faster than Python can."""
    return getattr(framework.tensor_type, "__dlpack_c_exchange_api__", None)
