"""Batches that are large enough for an H100 to widen their quantised keys beforehand.

Each is many copies of a small one, over the same blocks, so that the reference stays cheap.
"""

import numpy as np
import pytest

import fd_ops

from .batches import Batch, cache_arguments, random_batch
from .cases import FORMATS, FP8, INTEGER_FORMATS, MLA_DIM, each
from .checks import assert_matches, assert_same_bits
from .plans import assert_counters_are_reset, header_of
from .test_strided_caches import second_layer

pytestmark = pytest.mark.cuda

COPIES = 12
# The long prompts are widened. One sequence is narrow, and few rows read the keys of the next.
SEQS = (170, 501), (1, 300), (9, 700), (0, 0), (210, 210), (165, 490), (200, 203)
LONG = FP8.but(seqs=SEQS, num_heads=32, padding=3)
INTEGERS = {
    name: base.but(seqs=SEQS, num_heads=32, padding=3) for name, base in INTEGER_FORMATS.items()
}
CASES = {
    **{f"dim{dim}": LONG.but(head_dim=dim) for dim in (40, 64, 96, 128, 256, 512, MLA_DIM)},
    "dim192_128": LONG.but(head_dim=192, narrow_v=128),
    "dim200_72": LONG.but(head_dim=200, narrow_v=72),
    "fp16": FORMATS["fp16_fp8"].but(seqs=SEQS, num_heads=32, scale_dtype="float32"),
    "block48": LONG.but(block_size=48),
    "window": LONG.but(window_left=201, block_size=16),
    "dim64_window": LONG.but(window_left=201, head_dim=64),
    "alibi": LONG.but(alibi="linear"),
    "chunks": LONG.but(chunk_size=250, num_heads=64, block_size=16),
    "not_causal": LONG.but(causal=False, softcap=20.0, sinks=True),
    "tree": LONG.but(seqs=((64, 300), (40, 90)), num_heads=256, tree=True),
    "more_queries_than_keys": LONG.but(seqs=((300, 130), (290, 200)), num_heads=64),
    "all_values": LONG.but(v_gains=(1e-6, 1e6), q_gain=6.0),
    "values_on_the_edge_of_float16": LONG.but(v_gains=(1e-4, 3e-4), q_gain=2.0),
    "rising_logits": LONG.but(k_gains=(1e-3, 3.0)),
    "huge_queries": LONG.but(q_gain=1e7, k_gains=(1e-11, 2e-7)),
    **{
        f"{name}_dim{dim}": case.but(head_dim=dim)
        for name, case in INTEGERS.items()
        for dim in (32, 64, 96, 128, 256, 512)
    },
    "int8_mla": INTEGERS["int8"].but(head_dim=MLA_DIM),
    "int8_fp16": INTEGERS["int8"].but(dtype="float16"),
    "int4_all_values": INTEGERS["int4"].but(v_gains=(1e-6, 1e6), q_gain=2.0),
    "int8_huge_queries": INTEGERS["int8"].but(q_gain=1e7, k_gains=(1e-11, 2e-7)),
}
DETERMINISTIC = {
    **{f"dim{dim}": FP8.but(head_dim=dim) for dim in (64, 96, 128, 256, MLA_DIM)},
    **{f"int4_dim{dim}": INTEGER_FORMATS["int4"].but(head_dim=dim) for dim in (64, 128, 256)},
    "dim192_128": FP8.but(head_dim=192, narrow_v=128),
    "dim512": FP8.but(head_dim=512, num_kv_heads=1),
    "fp16": FORMATS["fp16_fp8"],
    "int8": INTEGER_FORMATS["int8"],
    "window": FP8.but(window_left=401),
    "chunks": FP8.but(chunk_size=700),
}


def rows_of_copy(batch, copy, copies):
    """Which tokens of the large batch are this copy's. The padding comes last, and once."""
    used = batch.cu_seqlens_q[-1]
    return np.r_[copy * used : (copy + 1) * used, copies * used + np.arange(batch.case.padding)]


def upload_copies(backend, batch, copies=COPIES):
    backend.require(batch.case)
    used = batch.cu_seqlens_q[-1]
    tokens = np.r_[np.tile(np.arange(used), copies), used : len(batch.q)]
    large = dict(
        q=batch.q[tokens],
        block_table=np.tile(batch.block_table, (copies, 1)),
        seq_lens=np.tile(batch.seq_lens, copies),
        cu_seqlens_q=np.cumsum([0, *np.tile(np.diff(batch.cu_seqlens_q), copies)], dtype=np.int32),
        tree_mask=None if batch.tree_mask is None else batch.tree_mask[tokens],
    )
    return backend.put_all(batch.arguments() | large)


@pytest.fixture
def attend_widened(backend, kernels):
    """Attention with a plan that must widen some keys, and that has served another layer."""
    if kernels != "sm90":
        pytest.skip("only the Hopper kernel widens keys beforehand")

    def attend(tensors, planned=lambda header: True):
        plan = fd_ops.plan_attention(**tensors)
        header = header_of(backend, plan)
        assert header.num_widened > 0 and planned(header), header
        scales = {name: tensors[name] for name in ("k_scale", "v_scale")}
        other_layer = {name: 2 * x for name, x in scales.items() if x is not None}
        other = backend.get(fd_ops.attention(**tensors | other_layer, plan=plan))
        out, lse = backend.attend(tensors, plan=plan, out=backend.put(np.full_like(other, np.nan)))
        assert_counters_are_reset(backend, plan)
        return out, lse

    return attend


def assert_copies_match(batch, out, lse, copies=COPIES):
    for copy in {0, copies // 2, copies - 1}:
        rows = rows_of_copy(batch, copy, copies)
        assert_matches(batch, out[rows], lse[rows], when=f"copy {copy}:")


@pytest.mark.sanitize
@each("case", CASES)
def test_matches_the_reference(backend, attend_widened, case):
    batch = random_batch(case)
    assert_copies_match(batch, *attend_widened(upload_copies(backend, batch)))


@pytest.mark.sanitize
@pytest.mark.parametrize(("head_dim", "tiles"), [(64, 15), (128, 23), (256, 23)])
def test_few_long_tiles_of_both_kinds_are_cut(backend, attend_widened, head_dim, tiles):
    seqs = (90, 12_000), (4, 9000)
    batch = random_batch(FP8.but(seqs=seqs, num_heads=32, num_kv_heads=1, head_dim=head_dim))
    out, lse = attend_widened(
        backend.upload(batch), lambda header: header.num_widened > tiles and header.num_wide > 1
    )
    assert_matches(batch, out, lse)


def test_a_chunk_that_loses_little_is_widened_with_the_prompt(backend, attend_widened):
    batch = random_batch(FP8.but(seqs=((2000, 2000), (40, 600)), num_heads=8, num_kv_heads=2))
    out, lse = attend_widened(backend.upload(batch), lambda header: header.num_wide == 0)
    assert_matches(batch, out, lse)


@pytest.mark.sanitize
def test_beside_a_shared_prefix(backend, attend_widened):
    batch = random_batch(LONG.but(seqs=(*SEQS, (1, 16_000))))
    out, lse = attend_widened(upload_copies(backend, batch), lambda header: header.num_shared > 0)
    assert_copies_match(batch, out, lse)


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", ["token_major", "padded"])
@each("case", {"fp8": LONG, "int4": INTEGERS["int4"]})
def test_strided_caches(backend, attend_widened, case, layout):
    batch = random_batch(case)
    _, views = second_layer(backend, layout, cache_arguments(batch.k_cache, batch.v_cache))
    assert_copies_match(batch, *attend_widened(upload_copies(backend, batch) | views))


@each("base", DETERMINISTIC)
def test_deterministic_prefill_has_the_bits_of_decode(backend, attend_widened, base):
    seqs = (150, 1100), (1, 1500), (140, 1300)
    batch = random_batch(base.but(seqs=seqs, num_heads=32, v_gains=(1e-4, 3.0), deterministic=True))
    out, lse = attend_widened(upload_copies(backend, batch, 2 * COPIES))
    assert_copies_match(batch, out, lse, 2 * COPIES)
    one_at_a_time = dict(
        q=batch.q[:150],
        block_table=np.tile(batch.block_table[0], (150, 1)),
        seq_lens=np.arange(951, 1101, dtype=np.int32),
        cu_seqlens_q=None,
    )
    want, want_lse = backend.attend(backend.put_all(batch.arguments() | one_at_a_time))
    assert_same_bits(out[:150], want, "the output")
    assert_same_bits(lse[:150], want_lse, "the LSE")


def test_keys_without_room_in_the_scratch_give_the_same_bits(backend, attend_widened):
    """The scratch holds the first of three equal sequences, and half the heads of the second."""
    shape = dict(num_heads=64, num_kv_heads=8, head_dim=256, deterministic=True)
    batch = random_batch(FP8.but(seqs=((192, 20_001),), **shape))
    tensors = upload_copies(backend, batch, copies=3)
    out, _ = attend_widened(tensors, lambda header: header.num_wide == header.num_widened)
    assert_same_bits(out[192:384], out[:192], "partly widened")
    assert_same_bits(out[384:], out[:192], "not widened")


def test_a_value_that_is_not_finite_spoils_only_the_queries_that_see_it(backend, attend_widened):
    clean = random_batch(INTEGERS["int8"].but(seqs=((210, 210),), num_heads=128, padding=0))
    values = clean.values[0][np.arange(210)]
    values.scales[100] = np.nan
    batch = Batch(clean.case, clean.q, clean.keys, [values])
    out, _ = attend_widened(upload_copies(backend, batch))
    assert_same_bits(out[:100], attend_widened(upload_copies(backend, clean))[0][:100], "before it")
    assert np.isnan(out[100:210].astype(np.float32)).all()


def test_bad_block_is_flagged(backend, attend_widened):
    batch = random_batch(LONG)
    batch = Batch(LONG, batch.q, batch.keys, batch.values)  # one that no other test shares
    batch.block_table[0, 2] = 2**30
    with pytest.raises(ValueError, match="block"):
        attend_widened(upload_copies(backend, batch))


def test_stale_plan_is_flagged(backend):
    tensors = upload_copies(backend, random_batch(LONG))
    plan = fd_ops.plan_attention(**tensors)
    with pytest.raises(ValueError, match="plan"):
        backend.attend(tensors, plan=plan, seq_lens=tensors["seq_lens"] // 2)
