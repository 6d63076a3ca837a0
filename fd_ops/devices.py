"""The kinds of device: what each can do, and the compiled library that serves it."""

from fd_ops.runtime.devices import *  # noqa: F403
from fd_ops.runtime.devices import __all__ as __all__
