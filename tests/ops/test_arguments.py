"""Wrong arguments are refused by name, in every framework, and nothing is written."""

import sys

import numpy as np
import pytest

import fd_ops
from fd_ops import frameworks
from fd_ops.runtime.formats import FORMATS

from .arguments import (
    ATTENTION,
    CACHE,
    FP8,
    MLA,
    NUMPY,
    PAGED,
    ROPE,
    SCALES,
    WRITE,
    caches,
    ints,
    ones,
    refused,
    upload,
)

WRONG_CACHES = [
    ({"k_cache": None}, "k_cache must be a .*tensor"),
    ({"k_cache": ones(4, 16, 64)}, r"k_cache must have shape \[num_blocks, .*got \[4, 16, 64\]"),
    ({"k_cache": ones(1, *CACHE)}, "k_cache must have at most 4 axes, got 5"),
    ({"k_cache": ones(*CACHE, dtype="float64")}, "k_cache must have dtype .*got float64"),
    ({"v_cache": ones(5, 2, 16, 64)}, r"v_cache must have shape \[num_blocks=4, .*got \[5, "),
    ({"v_cache": ones(*CACHE, dtype="float16")}, "v_cache must have the dtype of k_cache"),
    ({"v_cache": None}, "v_cache may be None only for MLA"),
    (caches(0, 2, 16, 64), "at least one block"),
    (caches(4, 2, 24, 64), "block_size .*got 24"),
    (caches(4, 2, 8, 64), "block_size .*got 8"),
    (caches(4, 2, 272, 64), "block_size .*got 272"),
    *((caches(4, 2, 16, dim), f"k_cache .*head_dim .*got {dim}") for dim in (24, 84, 264, 520)),
    *(
        ({"v_cache": ones(4, 2, 16, dim)}, f"v_cache .*head_dim .*got {dim}")
        for dim in (24, 36, 72)
    ),
    (caches(4, 2, 16, 576), "v_cache must be None for MLA"),
    ({"k_scale": ones(*SCALES)}, "k_scale must be None because k_cache has the format fp32"),
    (FP8 | {"v_scale": None}, "v_scale is required because k_cache has the format block_wise_fp8"),
    (FP8 | {"k_scale": ones(4, 2, 8)}, "k_scale must have shape .*block_size=16"),
    (FP8 | {"k_scale": ones(*SCALES, dtype="float16")}, "k_scale must have dtype float32, got"),
    (FP8 | {"v_scale": ones(*SCALES, dtype="float16")}, "v_scale must have the dtype of k_scale"),
    ({"cache_format": "int3"}, "cache_format must be one of .*block_wise_fp8.*, got 'int3'"),
    ({"cache_format": ["fp32"]}, "cache_format must be one of"),
    (
        {"cache_format": "bf16"},
        "k_cache must have dtype bfloat16 for cache_format bf16, got float32",
    ),
    (
        {"cache_format": "block_wise_fp8"},
        "k_cache must have dtype uint8 or float8_e4m3fn for cache_format block_wise_fp8",
    ),
]
WRONG_ATTENTION = [
    ({"q": [[1.0]]}, "q must be a Paddle, torch or NumPy tensor, got list"),
    ({"q": ones(2, 256)}, r"q must have shape .*got \[2, 256\]"),
    ({"q": ones(2, 4, 128)}, "q must have shape .*head_dim=64"),
    ({"q": ones(2, 5, 64)}, "multiple of k_cache's num_kv_heads=2, got 5"),
    ({"q": ones(2, 0, 64)}, "q must have at least one head"),
    ({"q": ones(2, 4, 64, dtype="int32")}, "q must have dtype .*got int32"),
    ({"q": ones(3, 4, 64)}, "one token for each of the 2 entries of seq_lens, got 3"),
    ({"seq_lens": [20, 3]}, "seq_lens must be a .* tensor .*got list"),
    ({"seq_lens": ints(20, 3, dtype="int64")}, "seq_lens must have dtype int32, got int64"),
    ({"block_table": ints([0, 1])}, r"block_table must have shape \[num_seqs=2"),
    ({"block_table": ints([0], [1], dtype="int64")}, "block_table must have dtype int32"),
    ({"cu_seqlens_q": ints(0, 2)}, r"cu_seqlens_q must have shape \[num_seqs \+ 1=3\]"),
    ({"alibi_slopes": ones(2)}, r"alibi_slopes must have shape \[num_heads=4\]"),
    ({"alibi_slopes": ones(0)}, r"alibi_slopes must have shape \[num_heads=4\]"),
    ({"tree_mask": ints(1, 1)}, "tree_mask must have dtype int64"),
    ({"tree_mask": ints(1, 1, dtype="int64"), "window_right": 3}, "must be -1 with tree_mask"),
    ({"sinks": ones(2)}, r"sinks must have shape \[num_heads=4\]"),
    ({"sinks": ones(0)}, r"sinks must have shape \[num_heads=4\]"),
    ({"sinks": ones(4, dtype="bfloat16")}, "sinks must have dtype float32, got bfloat16"),
    ({"sinks": [0.0] * 4}, "sinks must be a .* tensor .*got list"),
    *(({"chunk_size": bad}, "chunk_size must be positive") for bad in (0, -1)),
    *(({"chunk_size": bad}, "chunk_size must be an integer") for bad in (8.0, True)),
    (
        {"tree_mask": ints(1, 1, dtype="int64"), "alibi_slopes": ones(4)},
        "alibi_slopes must be None",
    ),
    *(({"scale": bad}, "scale must be positive") for bad in (0, -1.0, np.nan, np.inf, 1e39, 1e-50)),
    ({"scale": [0.1]}, "scale must be a number"),
    ({"k_cache": [0.0]}, "k_cache must be a .* tensor .*got list"),
    ({"scale": "0.1"}, "scale must be a number"),
    *(({"softcap": bad}, "softcap must be positive") for bad in (-1, np.nan, np.inf)),
    ({"window_left": -2}, "window_left must be at least 0, or -1"),
    ({"window_right": -(2**32) + 5}, "window_right must fit 32 bits"),
    ({"window_left": 1.5}, "window_left must be an integer"),
    ({"causal": "no"}, "causal must be True or False"),
    ({"v_head_dim": 32}, "v_head_dim must be None or v_cache's head_dim=64, got 32"),
    ({"v_head_dim": 2**32 + 64}, "v_head_dim must fit 32 bits"),
    (MLA, "v_head_dim=512 is required"),
    (MLA | {"v_head_dim": 576}, "v_head_dim must be 512"),
    ({"plan": "plan"}, "plan must come from plan_attention, got str"),
    ({"out": ones(2, 4, 32)}, "out must have shape .*v_head_dim=64"),
    ({"out": ones(2, 4, 64, dtype="float16")}, "out must have the dtype of q"),
]
WRONG_WRITE = [
    ({"k": ones(2, 4, 64)}, "k must have shape .*num_kv_heads=2"),
    ({"v": ones(3, 2, 64)}, r"v must have shape \[num_tokens=2"),
    ({"v": ones(2, 2, 64, dtype="bfloat16")}, "v must have the dtype of k, float32, got bfloat16"),
    ({"v_cache": ones(4, 2, 16, 32)}, "v must have shape .*v_head_dim=32"),
    ({"v": None}, "v is required because v_cache is given"),
    ({"slots": ints(0)}, r"slots must have shape \[num_tokens=2\], got \[1\]"),
    ({"slots": ones(2)}, "slots must have dtype int32 or int64, got float32"),
    ({"q": ones(2, 4, 64)}, "q must be None because there is no cos_sin"),
    ({"positions": ints(0, 1)}, "positions must be None because there is no cos_sin"),
    ({"cos_sin": ones(8, 64)}, "positions is required"),
    (ROPE | {"cos_sin": ones(8, 128)}, "rotary_dim .*got 128"),
    (ROPE | {"cos_sin": ones(8, 24)}, "rotary_dim .*got 24"),
    (ROPE | {"cos_sin": ones(0, 64)}, "at least one position"),
    (ROPE | {"cos_sin": ones(8, 64, dtype="float16")}, "cos_sin must have dtype float32"),
    (ROPE | {"q": ones(1, 4, 64)}, r"q must have shape \[num_tokens=2"),
    ({"rope_style": "gptj"}, "rope_style must be 'neox' or 'interleaved', got 'gptj'"),
]
MERGE = {"outs": ones(2, 3, 4, 64), "lses": ones(2, 3, 4)}
WRONG_MERGE = [
    ({"outs": [0.0]}, "outs must be a Paddle, torch or NumPy tensor, got list"),
    ({"lses": None}, "lses must be a .*tensor"),
    ({"outs": ones(3, 4, 64)}, r"outs must have shape \[num_parts, .*got \[3, 4, 64\]"),
    ({"outs": ones(0, 3, 4, 64)}, "outs must have at least one part"),
    ({"outs": ones(2, 3, 4, 64, dtype="int32")}, "outs must have dtype .*got int32"),
    ({"lses": ones(2, 4, 3)}, r"lses must have shape \[num_parts=2, num_tokens=3, num_heads=4\]"),
    ({"lses": ones(2, 3, 4, dtype="float16")}, "lses must have dtype float32, got float16"),
]
WRONG_PAGED = [
    ({"num_kv_heads": 4}, "num_kv_heads must be k_cache's, 2, got 4"),
    ({"block_size": 32}, "block_size must be k_cache's, 16, got 32"),
    ({"max_context_len": -1}, "max_context_len must be at least 0"),
    ({"k": None}, "k must have shape .*got None"),
    ({"v": None}, "v is required"),
    ({"k": ones(1, 2, 64)}, r"k must have shape \[num_seqs=2"),
    ({"alibi_slopes": ones(3)}, "alibi_slopes must have shape"),
    (caches(*CACHE, dtype="uint8"), "for FP8 and MLA call write_cache and attention"),
    ({"block_table": ints([0, 1], [9, 3])}, "block"),
    ({"enable_cuda_graph": True, "max_context_len": 16}, "20"),
]


@pytest.mark.parametrize(
    ("op", "good", "cases"),
    [
        (fd_ops.attention, ATTENTION, WRONG_CACHES + WRONG_ATTENTION),
        (fd_ops.plan_attention, ATTENTION, WRONG_CACHES + WRONG_ATTENTION[:-2]),
        (fd_ops.write_cache, WRITE, WRONG_CACHES + WRONG_WRITE),
        (fd_ops.paged_attn, PAGED, WRONG_PAGED),
    ],
    ids=["attention", "plan_attention", "write_cache", "paged_attn"],
)
def test_each_mistake_is_named(framework, op, good, cases):
    op(**upload(framework, good))
    for change, message in cases:
        arguments = upload(framework, good | change)
        with refused(message):
            op(**arguments)
        if "k_cache" not in change:
            assert not framework.to_numpy(arguments["k_cache"]).any(), message


def test_each_mistake_of_a_merge_is_named(framework):
    for change, message in WRONG_MERGE:
        with refused(message):
            fd_ops.merge_attention(**upload(framework, MERGE | change))


def test_numpy_scalars_and_huge_windows_are_taken(framework):
    rng = np.random.default_rng(0)
    random = {name: rng.normal(size=CACHE).astype("float32") for name in ("k_cache", "v_cache")}
    arguments = upload(framework, ATTENTION | random)
    want = fd_ops.attention(**arguments, scale=1.0)
    for window in (np.int64(-1), 2**31 - 1, 2**32, sys.maxsize):
        got = fd_ops.attention(
            **arguments, scale=np.float32(1), causal=np.False_, window_left=window, softcap=0
        )
        np.testing.assert_array_equal(framework.to_numpy(got), framework.to_numpy(want))


def test_frameworks_do_not_mix(framework):
    other = frameworks.get("torch" if framework is NUMPY else "numpy")
    arguments = upload(framework, ATTENTION)
    with pytest.raises(TypeError, match=f"seq_lens must be a {framework.name} tensor"):
        fd_ops.attention(**arguments | {"seq_lens": other.from_numpy(ints(20, 3))})
    with pytest.raises(TypeError, match=f"plan must be a {framework.name} tensor"):
        fd_ops.attention(**arguments, plan=fd_ops.plan_attention(**upload(other, ATTENTION)))


@pytest.mark.parametrize("named", ["block_wise_fp8", fd_ops.CacheFormat.named("block_wise_fp8")])
def test_a_named_format_is_the_one_that_its_dtype_means(framework, named):
    caches = upload(framework, FP8)
    fd_ops.write_cache(**upload(framework, WRITE) | caches, cache_format=named)
    arguments = upload(framework, ATTENTION | {"seq_lens": ints(2, 0)}) | caches
    plan = fd_ops.plan_attention(**arguments, cache_format=named)
    for options in ({}, {"cache_format": named}):
        out = fd_ops.attention(**arguments, **options, plan=plan)
        np.testing.assert_allclose(framework.to_numpy(out)[:, 0, 0], [1, 0], rtol=1e-6)


@pytest.mark.parametrize("known", FORMATS, ids=lambda known: known.name)
def test_python_and_the_compiled_ops_have_the_same_formats(known):
    dtypes = " or ".join(filter(None, (known.dtype, known.alias)))
    with refused(f"k_cache must have dtype {dtypes} for cache_format {known.name}, got int32"):
        fd_ops.write_cache(**WRITE | caches(*CACHE, dtype="int32"), cache_format=known)
    scales = {} if known.scaled else {"k_scale": ones(*SCALES)}
    stored = caches(*CACHE, dtype=known.dtype)
    for name, packing in (("k_cache", known.k_packing), ("v_cache", known.v_packing)):
        stored[name] = ones(*CACHE[:3], CACHE[3] // packing, dtype=known.dtype)
    with refused(f"k_scale .* because k_cache has the format {known.name}"):
        fd_ops.write_cache(**WRITE | stored | scales, cache_format=known)


@pytest.mark.cuda
def test_devices_do_not_mix():
    torch = frameworks.get("torch")
    arguments = {
        name: torch.from_numpy(array, "cuda", "bfloat16" if array.ndim > 2 else None)
        for name, array in ATTENTION.items()
    }
    with refused("seq_lens must be on the device of k_cache, cuda:0, got cpu"):
        fd_ops.attention(**arguments | {"seq_lens": arguments["seq_lens"].cpu()})
