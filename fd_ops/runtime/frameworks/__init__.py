"""Paddle, torch and NumPy behind one interface. A framework is imported when it is asked for."""

from fd_ops.runtime.frameworks.base import Framework, Tensor, TensorInfo
from fd_ops.runtime.frameworks.dtypes import DTYPES, numpy_dtype
from fd_ops.runtime.frameworks.registry import NAMES, get, installed, of

__all__ = [
    "DTYPES",
    "NAMES",
    "Framework",
    "Tensor",
    "TensorInfo",
    "get",
    "installed",
    "numpy_dtype",
    "of",
]
