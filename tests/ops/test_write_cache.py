"""`write_cache` stores the very bits of the recipe in write_cache.h, and touches nothing else."""

import ml_dtypes
import numpy as np
import pytest

import fd_ops
from fd_ops import reference

from .cases import (
    BF16,
    BLOCK_SIZES,
    FORMATS,
    FP8,
    HEAD_DIMS,
    MLA_DIM,
    bf16_and_fp8,
    each,
    every_format,
)
from .writes import Write

every_style = pytest.mark.parametrize("style", ["neox", "interleaved"])
FP8_FORMATS = {
    "bf16": FP8,
    "bf16_scales32": FP8.but(scale_dtype="float32"),
    "fp16": FORMATS["fp16_fp8"],
    "fp16_scales32": FORMATS["fp16_fp8"].but(scale_dtype="float32"),
    "fp32": FP8.but(dtype="float32"),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@every_format
def test_formats_and_head_sizes(backend, base, head_dim):
    case = base.but(head_dim=head_dim)
    Write(case).run(backend)
    for style in ("neox", "interleaved"):
        Write(case, rotary_dim=64 if case.mla else head_dim, style=style).run(backend)


@every_style
@pytest.mark.parametrize(
    ("head_dim", "rotary_dim"),
    [(64, 16), (96, 48), (128, 64), (128, 112), (256, 80), (MLA_DIM, 32), (MLA_DIM, MLA_DIM)],
)
@bf16_and_fp8
def test_partial_rotation(backend, base, head_dim, rotary_dim, style):
    Write(base.but(head_dim=head_dim), rotary_dim=rotary_dim, style=style).run(backend)


@pytest.mark.parametrize("block_size", BLOCK_SIZES)
def test_block_sizes_and_int64_indices(backend, block_size):
    Write(FP8.but(block_size=block_size), rotary_dim=128, index_dtype="int64").run(backend)


@pytest.mark.parametrize(
    ("num_tokens", "num_heads", "num_kv_heads"),
    [(0, 8, 2), (1, 1, 1), (3, 128, 1), (50, 35, 5), (9, 40, 40), (2500, 4, 2)],
)
@bf16_and_fp8
def test_token_and_head_counts(backend, base, num_tokens, num_heads, num_kv_heads):
    case = base.but(num_heads=num_heads, num_kv_heads=num_kv_heads)
    Write(case, num_tokens, rotary_dim=128).run(backend)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype"),
    [("float32", "bfloat16"), ("float32", "float16"), ("bfloat16", "float32"),
     ("bfloat16", "float16"), ("float16", "bfloat16"), ("float16", "float32")],
)  # fmt: skip
def test_cache_of_another_dtype(backend, dtype, cache_dtype):
    Write(BF16.but(dtype=dtype, cache_dtype=cache_dtype), rotary_dim=64).run(backend)


@bf16_and_fp8
def test_keys_rotate_without_queries(backend, base):
    write = Write(base, rotary_dim=128)
    write.q = None
    write.run(backend)


@pytest.mark.sanitize
@bf16_and_fp8
def test_padding_tokens_are_not_read(backend, base):
    write = Write(base, rotary_dim=128)
    write.slots[::3], write.positions[::3] = -1, 2**31 - 1
    write.k[::3] = write.v[::3] = np.nan
    write.run(backend)


@pytest.mark.sanitize
@each("base", FP8_FORMATS)
def test_fp8_over_the_whole_range_of_the_dtype(backend, base):
    """From the smallest subnormal to the largest value, with zeros of both signs."""
    write, limits = Write(base, num_tokens=300), ml_dtypes.finfo(base.dtype)
    peaks = np.geomspace(float(limits.smallest_subnormal), float(limits.max), 300)[:, None, None]
    shape = np.random.default_rng(0).uniform(-1, 1, write.k.shape)
    shape[..., 5] = 1
    write.k = (shape * peaks).astype(base.dtype)
    write.v = (-(shape**9) * peaks).astype(base.dtype)
    write.k[7], write.v[8] = 0.0, -0.0
    write.run(backend)


@each("base", FP8_FORMATS)
def test_fp8_rounds_ties_to_even(backend, base):
    codes = np.arange(127, dtype=np.uint8)
    values = reference.dequantize(codes, 1.0)
    write = Write(base)
    write.k[...] = np.r_[448, -448, (values[1:] + values[:-1]) / 2]
    write.run(backend)


@each("base", FP8_FORMATS)
def test_fp8_tokens_keep_their_own_scales(backend, base):
    """Zeros come back, and a later token of 60,000 costs an earlier one of 0.01 nothing."""
    write = Write(base, num_tokens=3)
    write.slots[:] = 0, 1, 2
    write.k[0], write.k[1], write.k[2] = 0, 0.01, 60_000
    tensors = write.upload(backend)
    for token in range(3):
        only = np.where(write.slots == token, write.slots, np.int32(-1))
        fd_ops.write_cache(**tensors | {"slots": backend.put(only)})
    write.check(backend, tensors)
    codes, scales = (backend.get(tensors[name])[0, 0, :3] for name in ("k_cache", "k_scale"))
    np.testing.assert_allclose(
        reference.dequantize(codes, scales)[:, 0], [0, 0.01, 60_000], rtol=0.01
    )
