"""FP8 caches whose scales, and queries whose values, span far more than float16 holds."""

import ml_dtypes
import numpy as np
import pytest

from .batches import Batch, Rows, encode, random_batch
from .cases import (
    BATCHES,
    FORMATS,
    FP8,
    MLA_DIM,
    bf16_and_fp8,
    decode,
    decode_and_mixed,
    each,
    every_batch,
)
from .writes import Write

RANGES = {
    "huge_queries": FP8.but(q_gain=1e7, k_gains=(1e-11, 2e-7)),
    "tiny_queries": FP8.but(q_gain=1e-9, k_gains=(1e5, 2e9)),
    "huge_values": FP8.but(v_gains=(1e8, 1e12)),
    "tiny_values": FP8.but(v_gains=(1e-14, 1e-10)),
    "all_values": FP8.but(v_gains=(1e-6, 1e6)),
    "all_values_peaked": FP8.but(v_gains=(1e-6, 1e6), q_gain=6.0),
    "fp16": FORMATS["fp16_fp8"].but(q_gain=1e3, k_gains=(1e-4, 2e-3), v_gains=(1e-2, 3e3)),
    "mla_huge_queries": FP8.but(head_dim=MLA_DIM, q_gain=1e7, k_gains=(1e-11, 2e-7)),
    "mla_tiny_queries": FP8.but(head_dim=MLA_DIM, q_gain=1e-9, k_gains=(1e5, 2e9)),
}


@each("seqs", BATCHES | {"long": decode(6000)})
@each("base", RANGES)
@pytest.mark.bf16_products
def test_magnitudes(backend, base, seqs):
    backend.check(base.but(seqs=seqs))


def test_many_values_on_both_sides_of_the_smallest_that_float16_scales(backend):
    seqs = (20, 16_384), (1, 16_384)
    backend.check(FP8.but(seqs=seqs, v_gains=(1e-4, 3e-4), q_gain=2.0, deterministic=True))


@pytest.mark.sanitize
@decode_and_mixed
@each("base", {"bf16": FP8, "fp16": FORMATS["fp16_fp8"], "mla": FP8.but(head_dim=MLA_DIM)})
def test_float32_scales(backend, base, seqs):
    backend.check(base.but(seqs=seqs, scale_dtype="float32", block_size=16))


@every_batch
def test_each_query_has_its_own_magnitude(backend, seqs):
    even = random_batch(FP8.but(seqs=seqs, k_gains=(5e-7, 1e-6)))
    gains = 10.0 ** np.random.default_rng(0).choice([-20, 0, 6], (*even.q.shape[:2], 1))
    backend.check_batch(Batch(even.case, even.q.astype(np.float32) * gains, even.keys, even.values))


@every_batch
def test_zero_scales(backend, seqs):
    """All-zero tokens, singly and for whole blocks, and a head whose values are all zero."""
    full = random_batch(FP8.but(seqs=seqs))

    def zeroed(rows, heads):
        rows = Rows(rows.data.copy(), rows.scales.copy())
        for index in (np.s_[::3], np.s_[:130], np.s_[:, heads]):
            rows[index] = Rows(0, 0)
        return rows

    keys, values = [zeroed(k, []) for k in full.keys], [zeroed(v, [0]) for v in full.values]
    backend.check_batch(Batch(full.case, full.q, keys, values))


@each(
    "changes",  # a GPU would cut any other small batch into short pieces
    {
        "decode": dict(seqs=decode(700, 250), deterministic=True),
        "drafts": dict(seqs=((3, 700), (3, 250)), deterministic=True),
        "many_drafts": pytest.param(dict(seqs=((5, 400),) * 132), marks=pytest.mark.cuda),
    },
)
@pytest.mark.parametrize("climb", [0.02, 0.07, 0.08, 0.5, 1.0])
@bf16_and_fp8
def test_logits_that_keep_climbing(backend, base, climb, changes):
    """Key by key, at another rate for each head, so that a running maximum is always overtaken."""
    case = base.but(num_heads=4, num_kv_heads=1, scale=1.0, **changes)
    random = random_batch(case)
    q = np.zeros(random.q.shape, np.float32)
    q[..., 0] = [1, 0.5, -1, 1.05]
    keys = []
    for _, length in case.seqs:
        rows = np.zeros((length, 1, case.head_dim), np.float32)
        rows[:, 0, 0] = climb * np.arange(length)
        keys.append(encode(rows, case))
    backend.check_batch(Batch(case, q, keys, random.values))


@pytest.mark.parametrize("head_dim", [64, MLA_DIM])
@pytest.mark.parametrize("float32_scales", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.bf16_products
def test_the_largest_values_stay_finite(backend, dtype, float32_scales, head_dim):
    """Each sequence is one token, with one of the largest values of the dtype and its negative."""
    count, largest = 48, np.array(ml_dtypes.finfo(dtype).max, dtype)
    case = FP8.but(dtype=dtype, head_dim=head_dim, num_heads=1, num_kv_heads=1, block_size=16)
    write = Write(case.but(scale_dtype="float32" if float32_scales else None), count)
    bits = largest.view(f"u{largest.itemsize}")
    values = (bits - np.arange(count, dtype=bits.dtype)).view(dtype)
    write.k[:] = 0
    rows = write.k if case.mla else write.v
    rows[:, 0, 0], rows[:, 0, 1] = values, -values
    got = write.read_back(backend)[:, 0, :2]
    np.testing.assert_allclose(got, rows[:, 0, :2].astype(np.float64), rtol=2**-6)
    assert got[0].tolist() == [float(largest), -float(largest)]
