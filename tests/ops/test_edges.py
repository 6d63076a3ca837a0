"""Faults that other kernel libraries have shipped, at the ends of what a cache can hold."""

import numpy as np
import pytest

import fd_ops

from .batches import Batch, cache_arguments, encode, filled_cache, random_batch
from .cases import BF16, FORMATS, bf16_and_fp8, decode, each, every_format, gqa_and_mla
from .checks import TOLERANCES, assert_matches, assert_same_bits


def write_and_attend(backend, case, caches, blocks, new):
    """Writes one sequence into `blocks`, and attends with its last `new` tokens."""
    rng, length = np.random.default_rng(0), case.seqs[0][1]
    q = rng.standard_normal((new, case.num_heads, case.head_dim)).astype(case.dtype)
    k, v = rng.standard_normal((2, length, case.num_kv_heads, case.head_dim)).astype(case.dtype)
    slots = (np.array(blocks)[:, None] * case.block_size + np.arange(case.block_size)).ravel()[
        :length
    ]
    written = dict(k=k, v=None if case.mla else v, slots=slots.astype(np.int32))
    fd_ops.write_cache(**backend.put_all(written), **caches)

    batch = Batch(case.but(seqs=((new, length),)), q, [encode(k, case)], [encode(v, case)])
    table = backend.put(np.array([blocks], np.int32))
    result = backend.attend(backend.upload(batch) | caches, block_table=table)
    assert_matches(batch, *result, when=f"blocks {blocks}:")
    return result[0]


@bf16_and_fp8
def test_offsets_beyond_32_bits(backend, base):
    case = base.but(seqs=decode(190), num_heads=16, num_kv_heads=8)
    backend.require(case)
    shape = (32770, 8, 64, 128)  # block 32768 starts at element 2**31
    # Untouched, so the host never has to find the gigabytes.
    caches = {
        f"{x}_cache": backend.framework.empty(shape, case.cache_dtype, backend.device) for x in "kv"
    }
    if case.fp8:
        caches |= {
            f"{x}_scale": backend.framework.empty(shape[:3], case.dtype, backend.device)
            for x in "kv"
        }
    for new in (1, 150):
        high = write_and_attend(backend, case, caches, [32767, 32768, 32769], new)
        low = write_and_attend(backend, case, caches, [0, 1, 2], new)
        assert_same_bits(high, low, "high blocks against low")
    for name, cache in caches.items():
        high, low = backend.get(cache[32767:32769]), backend.get(cache[:2])
        assert_same_bits(high, low, name, ("block", "head", "slot", "column"))
    del caches, cache
    backend.framework.empty_cache(backend.device)


@pytest.mark.parametrize("new", [1, 13])
@gqa_and_mla
@every_format
@pytest.mark.bf16_products
def test_stale_memory_does_not_leak_in(backend, base, head_dim, new):
    case = base.but(seqs=decode(13), head_dim=head_dim)
    backend.require(case)
    outputs = []
    for nan in (True, False):
        pool = filled_cache(case, 3, nan)
        caches = backend.put_all(cache_arguments(pool, None if case.mla else pool))
        outputs.append(write_and_attend(backend, case, caches, [1], new))
    assert_same_bits(*outputs, "a pool of NaN against a zeroed pool")


@pytest.mark.bf16_products
@bf16_and_fp8
def test_the_keys_before_a_window_do_not_leak_in(backend, base):
    """The window starts at key 71, which some kernels multiply together with the keys from 64."""
    if backend.device.kind != "cpu":
        pytest.skip("only the CPU leaves the rest of a window's first block unread")
    batch = random_batch(base.but(seqs=((9, 100),), window_left=20))
    nan = filled_cache(batch.case, 1)[0, :, : 71 - 64]
    for cache in (batch.k_cache, batch.v_cache):
        cache[batch.block_table[0, 1], :, : 71 - 64] = nan
    backend.check_batch(batch)


@pytest.mark.sanitize
@each(
    "changes",
    {
        "some": dict(seqs=decode(0, 5, 0)),
        "all": dict(seqs=decode(0, 0)),
        "around_long": dict(seqs=decode(0, 3000, 0, 0, 1)),
        "among_prefill": dict(seqs=((1, 0), (70, 70), (0, 0), (1, 0))),
        "no_queries": dict(seqs=((0, 5), (0, 0))),
        "only_padding": dict(seqs=((0, 5),), padding=4),
        "more_queries_than_keys": dict(seqs=((3, 1), (150, 10))),
        "no_sequences": dict(seqs=()),
        "no_sequences_but_padding": dict(seqs=(), padding=4),
    },
)
@gqa_and_mla
def test_empty_rows(backend, head_dim, changes):
    backend.check(BF16.but(head_dim=head_dim, **changes))


@pytest.mark.sanitize
def test_table_without_columns(backend):
    batch = random_batch(BF16.but(seqs=decode(0, 0)))
    table = backend.put(np.zeros((2, 0), np.int32))
    assert_matches(batch, *backend.attend(backend.upload(batch), block_table=table))


def test_heads_must_be_a_multiple_of_kv_heads(backend):
    arguments = backend.upload(random_batch(BF16.but(seqs=decode(5), num_heads=10, num_kv_heads=4)))
    with pytest.raises(ValueError, match="heads"):
        fd_ops.attention(**arguments)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("new", [1, 40])
@each("base", {name: FORMATS[name] for name in ("bf16", "fp16_fp8", "fp32")})
@pytest.mark.bf16_products
def test_long_sums_do_not_drift(backend, base, new, deterministic):
    """131,072 equal keys and values; then one of them weighs as much as all the others."""
    length, tolerance = 131_072, TOLERANCES[base.dtype]
    case = base.but(seqs=((new, 128),), num_heads=1, num_kv_heads=1, head_dim=64, scale=1.0)
    k, v = np.zeros((128, 1, 64)), np.full((128, 1, 64), 7.0)
    k[70, 0, 0], v[70] = 7.0, 28.0
    case = case.but(deterministic=deterministic)
    batch = Batch(case, np.zeros((new, 1, 64)), [encode(k, case)], [encode(v, case)])
    plain, needle = batch.block_table[0, :2]
    table = np.full((1, length // 64), plain)
    arguments = backend.upload(batch) | backend.put_all(dict(seq_lens=np.int32([length])))
    seen = np.arange(length - new, length)[:, None] + 1.0

    out, lse = backend.attend(arguments, block_table=backend.put(table))
    np.testing.assert_allclose(out.astype(float), 7.0, rtol=TOLERANCES["float32"])
    np.testing.assert_allclose(lse, np.log(seen), atol=tolerance)

    table[0, 777] = needle
    q = np.full_like(batch.q, 1.6875)  # 7 * 1.6875 is close to log(131072)
    out, lse = backend.attend(arguments, block_table=backend.put(table), q=backend.put(q))
    weight = np.exp(7 * 1.6875)
    want = (7 * (seen - 1) + 28 * weight) / (seen - 1 + weight)
    np.testing.assert_allclose(out.astype(float), want[..., None].repeat(64, -1), rtol=tolerance)
    np.testing.assert_allclose(lse, np.log(seen - 1 + weight), atol=tolerance)
