"""Paddle, torch and NumPy behind one interface. A framework is imported when it is asked for."""

from fd_ops.runtime.frameworks import *  # noqa: F403
from fd_ops.runtime.frameworks import __all__ as __all__
