"""Making the ops known to Paddle."""

import functools
import threading

from fd_ops.runtime import frameworks

_LOCK = threading.Lock()


def register_paddle_ops() -> None:
    """Register the custom ops with Paddle, compiling their shim if it is not cached yet.

    The first op on a Paddle tensor does this by itself. Call it before `paddle.jit.load` of a
    model that holds the ops. Further calls do nothing.
    """
    with _LOCK:
        _register()


@functools.cache
def _register() -> None:
    frameworks.get("paddle")  # says how to install it
    from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

    from fd_ops.runtime.paddle_shim import Shim

    load_op_meta_info_and_register_op(str(Shim.for_installed_paddle().ensure_built()))
