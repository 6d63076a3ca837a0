"""Making the ops known to Paddle."""

from fd_ops.runtime import frameworks


def register_paddle_ops() -> None:
    """Register the custom ops with Paddle, compiling their shim if it is not cached yet.

    The first op on a Paddle tensor does this by itself. Call it before `paddle.jit.load` of a
    model that holds the ops. Further calls do nothing.

    Raises:
        ValueError: Paddle is not installed.
        RuntimeError: the shim cannot be compiled or stored. The message says what is missing.
    """
    frameworks.get("paddle")  # says how to install it
    from fd_ops.backends.paddle.views import check_graph_inputs
    from fd_ops.runtime import paddle_shim

    paddle_shim.load()
    check_graph_inputs()
