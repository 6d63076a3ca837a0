"""The Paddle custom ops: compiling their shim, registering them and calling them.

`python -m fd_ops.paddle_ops` compiles the shim ahead of time.
"""

from fd_ops.backends.paddle.register import register_paddle_ops

__all__ = ["register_paddle_ops"]
