"""The dtypes that the ops take, by the names that all three frameworks give them."""

from typing import Any

import ml_dtypes
import numpy as np

DTYPES = ("bfloat16", "float16", "float32", "uint8", "int32", "int64")


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    """NumPy's dtype for one of `DTYPES`."""
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {dtype!r}")
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
