"""The memory behind an argument: its alignment, strides, overlaps and right to be written."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import fd_ops
from fd_ops import frameworks
from tests.views import view

from .arguments import (
    ATTENTION,
    CACHE,
    FP8,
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


def test_rows_of_8_bytes_need_that_alignment(framework):
    memory = framework.zeros((1 << 14,), "uint8")
    tokens = {name: ones(2, 2, 40) for name in "kv"}
    good = upload(framework, WRITE | FP8 | caches(4, 2, 16, 40, dtype="uint8") | tokens)
    k_cache = view(memory, np.dtype("uint8"), (4, 2, 16, 40), 8, (1408, 704, 44, 1))
    with refused("k_cache must have .* strides that are multiples of 8 bytes"):
        fd_ops.write_cache(**good | {"k_cache": k_cache})


@pytest.mark.parametrize(
    ("name", "offset", "strides", "message"),
    [
        ("v_cache", 0, (16384, 8192, 512, 8), "be contiguous in its last axis"),
        ("k_cache", 0, (8192, 4096, 128, 4), "not overlap itself"),
        ("k_cache", 0, (4096, 4096, 256, 4), "not overlap itself"),
        ("v_cache", 0, (0, 4096, 256, 4), "not overlap itself"),
        ("v_cache", 0, (8200, 4096, 256, 4), "have .* strides that are multiples of 16 bytes"),
        ("k_cache", 0, (16384, 8192, 260, 4), "have .* strides that are multiples of 16 bytes"),
        ("k_cache", 8, (16384, 4096, 256, 4), "start at a multiple of 16 bytes, but is 8"),
        ("k_scale", 0, (128, 32, 4), "not overlap itself"),
    ],
)
def test_a_view_that_cannot_be_served_is_refused(framework, name, offset, strides, message):
    memory = framework.zeros((1 << 17,), "uint8")
    shape = SCALES if name == "k_scale" else CACHE
    change = {name: view(memory, np.dtype("float32"), shape, offset, strides)}
    ops = {fd_ops.write_cache: WRITE, fd_ops.attention: ATTENTION, fd_ops.plan_attention: ATTENTION}
    if name == "k_scale":
        change = upload(framework, FP8) | change
    else:
        ops[fd_ops.paged_attn] = PAGED
    for op, good in ops.items():
        with refused(f"{name} .*must {message}"):
            op(**upload(framework, good) | change)
    assert not framework.to_numpy(memory).any()


def test_a_contiguous_cache_needs_only_the_alignment_of_its_elements(framework):
    memory = framework.zeros((1 << 16,), "uint8")
    change = {"v_cache": view(memory, np.dtype("float32"), CACHE, 4, (8192, 4096, 256, 4))}
    fd_ops.write_cache(**upload(framework, WRITE) | change)
    out = fd_ops.attention(**upload(framework, ATTENTION | {"seq_lens": ints(2, 0)}) | change)
    assert framework.to_numpy(out)[:, 0, 0].tolist() == [1, 0]


def test_views_of_one_page_share_no_byte(framework):
    memory = framework.zeros((1 << 15,), "uint8")

    def page(scales_at):
        """K, V and both scales in each page. V's rows end at byte 4096."""
        rows, scales = (CACHE, (4608, 1024, 64, 1)), (SCALES, (4608, 64, 4))
        places = {"k_cache": 0, "v_cache": 2048, "k_scale": scales_at, "v_scale": 4352}
        return {
            name: view(memory, FP8[name].dtype, shape, offset, strides)
            for name, offset in places.items()
            for shape, strides in [rows if "cache" in name else scales]
        }

    with refused("v_cache is written, so it must not share memory with k_scale"):
        fd_ops.write_cache(**upload(framework, WRITE) | page(4092))
    assert not framework.to_numpy(memory).any()
    fd_ops.write_cache(**upload(framework, WRITE) | page(4096))
    assert framework.to_numpy(memory).any()


def test_what_is_written_shares_no_memory(framework):
    arguments = upload(framework, ATTENTION)
    with refused("out is written, so it must not share memory with q"):
        fd_ops.attention(**arguments, out=arguments["q"])
    arguments = upload(framework, WRITE | ROPE)
    with refused("k_cache is written, so it must not share memory with v_cache"):
        fd_ops.write_cache(**arguments | {"v_cache": arguments["k_cache"]})
    fused = framework.zeros((2, 8, 64), "float32")
    with refused("q is written, so it must not share memory with k"):
        fd_ops.write_cache(**arguments | {"q": fused[:, :4], "k": fused[:, 3:5]})


def test_strided_outputs_get_their_results(framework):
    arguments = upload(framework, ATTENTION | {"v_cache": ones(*CACHE)})
    wide = framework.zeros((2, 6, 64), "float32")
    out = wide[:, 1:5]
    assert fd_ops.attention(**arguments, plan=fd_ops.plan_attention(**arguments), out=out) is out
    np.testing.assert_allclose(framework.to_numpy(wide)[1, :, 0], [0, 1, 1, 1, 1, 0], atol=1e-6)

    fused = framework.from_numpy(ones(2, 2, 3, 64))  # q, k and v take turns within each head
    slices = {"q": fused[:, :, 0], "k": fused[:, :, 1], "v": fused[:, :, 2]}
    fd_ops.write_cache(**upload(framework, WRITE | ROPE) | slices)
    assert framework.to_numpy(fused)[1, 1, :, 63].tolist() == [2, 1, 1]


def test_overlaps_are_found_exactly():
    rng = np.random.default_rng(0)
    memory, index = np.zeros(4096, "float32"), np.arange(4096, dtype="int32")
    outcomes = set()
    for _ in range(500):
        layouts = [(rng.integers(16) * 32, (*rng.integers(0, 9, 2) * 256, 4)) for _ in "qk"]
        q, k = (as_strided(memory[start:], (2, 2, 64), steps) for start, steps in layouts)
        q_at, k_at = (as_strided(index[start:], (2, 2, 64), steps) for start, steps in layouts)
        overlaps = np.unique(q_at).size < q_at.size or np.intersect1d(q_at, k_at).size > 0
        try:
            fd_ops.write_cache(**upload(NUMPY, WRITE | ROPE) | {"q": q, "k": k})
            outcomes.add((overlaps, "taken"))
        except ValueError:
            outcomes.add((overlaps, "refused"))
    assert outcomes == {(True, "refused"), (False, "taken")}


def repeated(*shape, dtype="float32"):
    """An array of any size in the memory of one row."""
    return np.broadcast_to(np.zeros(shape[-1], dtype), shape)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"out": repeated(2, 4, 64)}, "out must be writable"),
        ({"out": as_strided(ones(256), (2, 4, 64), (0, 256, 4))}, "out must not overlap itself"),
        ({"q": ones(2, 4, 128)[..., ::2]}, "q must be contiguous in its last axis"),
        ({"q": ones(2, 4, 64)[::-1]}, "q must have no negative stride"),
        ({"q": ones(2, 4, 64, dtype=">f4")}, "q must have dtype .*got >f4"),
        ({"q": np.ndarray((2, 4, 64), "f4", bytearray(2049), 1)}, "q must be aligned to 4 bytes"),
        ({"q": as_strided(ones(999), (2, 4, 64), (1025, 256, 4))}, "q: strides must be multiples"),
        ({"sinks": ones(8)[::2]}, "sinks must be contiguous"),
        ({"seq_lens": ints(20, 0, 3, 0)[::2]}, "seq_lens must be contiguous"),
        ({"q": repeated(2**32 + 2, 4, 64)}, "q must have num_tokens below 2\\^31"),
        ({"q": repeated(2**30, 4, 64)}, "num_tokens \\* num_heads below 2\\^31"),
        ({"block_table": repeated(2, 2**26 + 1, dtype="int32")}, "at most 2\\^30 tokens"),
    ],
)
def test_unusual_numpy_memory(change, message):
    with refused(message):
        fd_ops.attention(**ATTENTION | change)


def test_a_read_only_cache_can_be_read_but_not_written():
    frozen = {"v_cache": ones(*CACHE)}
    frozen["v_cache"].flags.writeable = False
    np.testing.assert_allclose(fd_ops.attention(**ATTENTION | frozen), 1, atol=1e-6)
    with refused("v_cache must be writable"):
        fd_ops.write_cache(**WRITE | frozen)


def test_torch_tensors_without_plain_memory():
    torch = pytest.importorskip("torch", reason="install torch")
    arguments = upload(frameworks.get("torch"), ATTENTION)
    with refused("k_cache: the device must be .*'meta'"):
        fd_ops.attention(**arguments | {"k_cache": torch.empty(CACHE, device="meta")})
    with refused("k_cache: the tensor must be dense"):
        fd_ops.attention(**arguments | {"k_cache": arguments["k_cache"].to_sparse()})
    arguments["k_cache"] = torch.zeros(CACHE)
    arguments["k_cache"].untyped_storage().resize_(0)
    with refused("k_cache has a shape but no memory"):
        fd_ops.attention(**arguments)
