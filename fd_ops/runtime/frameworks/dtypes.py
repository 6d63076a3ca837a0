"""The dtypes that the ops take, by the names that all three frameworks give them."""

from typing import Any

import numpy as np

ITEM_SIZES = {
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "uint8": 1,
    "int32": 4,
    "int64": 8,
    "float8_e4m3fn": 1,
    "int8": 1,
}
DTYPES = tuple(ITEM_SIZES)
# NumPy has these only through ml_dtypes, so they cross to a framework as integers.
CARRIERS = {"bfloat16": "int16", "float8_e4m3fn": "int8"}


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    """NumPy's dtype for one of `DTYPES`."""
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {dtype!r}")
    if dtype not in CARRIERS:
        return np.dtype(dtype)
    import ml_dtypes  # late, because it takes up to a second and adds dtype names to NumPy

    return np.dtype(getattr(ml_dtypes, dtype))
