"""Small arguments that each op takes, for tests that change one of them."""

import numpy as np
import pytest

from fd_ops import frameworks

CACHE, SCALES = (4, 2, 16, 64), (4, 2, 16)
NUMPY = frameworks.get("numpy")


def ones(*shape, dtype="float32"):
    return np.ones(shape, frameworks.numpy_dtype(dtype) if dtype in frameworks.DTYPES else dtype)


def ints(*values, dtype="int32"):
    return np.array(values, dtype)


def caches(*shape, dtype="float32"):
    return {"k_cache": ones(*shape, dtype=dtype) * 0, "v_cache": ones(*shape, dtype=dtype) * 0}


FP8 = caches(*CACHE, dtype="uint8") | {"k_scale": ones(*SCALES), "v_scale": ones(*SCALES)}
MLA = {"q": ones(2, 4, 576), "k_cache": ones(4, 1, 16, 576), "v_cache": None}
ROPE = {"positions": ints(0, 1), "cos_sin": ones(8, 64)}
ATTENTION = caches(*CACHE) | {
    "q": ones(2, 4, 64),
    "block_table": ints([0, 1], [2, 3]),
    "seq_lens": ints(20, 3),
}
WRITE = caches(*CACHE) | {"k": ones(2, 2, 64), "v": ones(2, 2, 64), "slots": ints(0, 1)}
PAGED = ATTENTION | {
    "alibi_slopes": None,
    "k": ones(2, 2, 64),
    "v": ones(2, 2, 64),
    "num_kv_heads": 2,
    "scale": 0.125,
    "block_size": 16,
    "max_context_len": 32,
    "causal": True,
    "window_left": -1,
    "window_right": -1,
    "softcap": 0.0,
    "enable_cuda_graph": False,
    "use_sqrt_alibi": False,
}


def upload(framework, arguments):
    return {
        name: framework.from_numpy(value) if isinstance(value, np.ndarray) else value
        for name, value in arguments.items()
    }


def refused(message):
    return pytest.raises((TypeError, ValueError), match=message)
