"""int8, k8v4 and int4: the bytes that are stored, and attention over them."""

import ml_dtypes
import numpy as np
import pytest

import fd_ops
from fd_ops import reference

from .batches import Batch, V, cache_arguments, encode, filled_cache, random_batch
from .cases import BATCHES, INTEGER_FORMATS, MLA_DIM, decode, each, every_batch
from .checks import assert_matches, assert_same_bits
from .test_determinism import Prompt
from .test_strided_caches import HARDEST, second_layer
from .writes import Write

INT8, K8V4, INT4 = INTEGER_FORMATS.values()
MLA = INT8.but(head_dim=MLA_DIM, num_heads=3)
FP16 = dict(dtype="float16")
SHAPES = {
    "int8_runs_of_16": INT8.but(head_dim=80, block_size=16),
    "int8_fp16": INT8.but(head_dim=64, **FP16),
    "int8_mla": MLA,
    "k8v4_narrow_v": K8V4.but(head_dim=192, narrow_v=128, num_heads=4),
    "k8v4_other_runs_in_v": K8V4.but(head_dim=112, narrow_v=96, scale_dtype="float32", **FP16),
    "k8v4_256": K8V4.but(head_dim=256, num_heads=2),
    "int4_32": INT4.but(head_dim=32, block_size=48, **FP16),
    "int4_96": INT4.but(head_dim=96, scale_dtype="float32"),
    "int4_512": INT4.but(head_dim=512, num_heads=2, num_kv_heads=1),
    "int4_fp32": INT4.but(head_dim=64, dtype="float32"),
}
OPTIONS = {
    "window_and_sinks": dict(window_left=70, sinks=True),
    "chunks_and_softcap": dict(chunk_size=50, softcap=2.0),
    "both_ways_with_alibi": dict(causal=False, window_right=9, alibi="sqrt", padding=2),
    "tree": dict(seqs=BATCHES["draft"], tree=True, window_left=100),
    "huge_queries": dict(q_gain=1e7, k_gains=(1e-11, 2e-7), v_gains=(1e-6, 1e6)),
}
# The relative error of normal rows: near 0.006 with 8 bits and 0.085 with 4.
ROW_ERRORS = {8: 0.008, 4: 0.09}

every_integer_format = each("base", INTEGER_FORMATS)


@pytest.mark.sanitize
@each("case", SHAPES)
def test_stored_bytes(backend, case):
    Write(case, rotary_dim=32).run(backend)


@pytest.mark.bf16_products
@pytest.mark.sanitize
@each("case", SHAPES)
def test_attention(backend, case):
    """Every slot that no query may read has the scale NaN."""
    backend.check(case.but(seqs=BATCHES["mixed"]))


@every_batch
@every_integer_format
def test_every_kind_of_batch(backend, base, seqs):
    backend.check(base.but(seqs=seqs))


@pytest.mark.bf16_products
@each("options", OPTIONS)
@every_integer_format
def test_masks_and_logits(backend, base, options):
    backend.check(base.but(seqs=BATCHES["mixed"], head_dim=64, num_heads=4).but(**options))


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", HARDEST)
@each("base", {"k8v4": K8V4, "int4_32": INT4.but(head_dim=32)})
def test_strided_caches(backend, base, layout):
    batch = random_batch(base.but(seqs=BATCHES["mixed"], num_heads=4))
    arguments = backend.upload(batch)
    _, views = second_layer(backend, layout, cache_arguments(batch.k_cache, batch.v_cache))
    assert_matches(batch, *backend.attend(arguments | views))


@every_integer_format
def test_a_shared_prefix(backend, base):
    case = base.but(seqs=decode(*[1100] * 4), shared=(((0, 1, 2, 3), 1024),))
    backend.check(case.worth_sharing() if backend.device.kind == "cuda" else case)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("head_dim", [32, 96, 128])
def test_rows_read_back_close_and_no_shorter(bits, head_dim):
    x = np.random.default_rng(0).standard_normal((200, head_dim))
    x[:, 3] *= 4
    back = reference.dequantize_integers(*reference.quantize_integers(x, bits, "float32"), bits)
    assert reference.relative_error(back, x) < ROW_ERRORS[bits] * (1.3 if head_dim > 64 else 1)
    assert (back * x).sum() / (x * x).sum() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("head_dim", [32, 96, 128])
def test_rounding_to_4_bits_hardly_turns_a_key(head_dim):
    """The error along the way that RoPE would move it, against that of a value."""
    x = np.random.default_rng(0).standard_normal((200, head_dim))
    tangent = np.roll(x, head_dim // 2, axis=1) * np.repeat([-1, 1], head_dim // 2)
    key, value = (
        reference.dequantize_integers(*reference.quantize_integers(x, 4, "float32", values=v), 4)
        for v in (False, True)
    )
    assert (key * tangent).sum(axis=1).std() < 0.5 * (value * tangent).sum(axis=1).std()
    assert reference.relative_error(key, x) < 1.03 * reference.relative_error(value, x)


def test_the_stored_form_never_changes():
    """Stores hold these bytes. A row with one value in channel 0 spreads evenly, and is negated."""
    x = np.zeros((2, 64), np.float32)
    x[0, 0], x[1] = 8 * 127, np.arange(64) % 7 - 3
    codes, scales = reference.quantize_integers(x, 8, "float32")
    assert (codes[0].tolist(), scales[0]) == ([1] * 64, 1)
    assert codes[1, :8].tobytes().hex() == "f0753bb6bea89975"
    row = 3 - np.arange(64) % 13
    codes, scale = reference.quantize_integers(row, 4, "bfloat16", values=True)
    assert (codes[:8].tobytes().hex(), float(scale)) == ("9c3a88ace78ba0aa", -0.1015625)
    key, _ = reference.quantize_integers(row, 4, "bfloat16")
    assert (key ^ codes).tolist() == [0] * 28 + [16, 0, 0, 0]


def test_the_levels_of_4_bits():
    """A row of equal codes rotates back into channel 0, negated and 8 times as large."""
    rows = np.repeat(0x11 * np.arange(16, dtype=np.uint8)[:, None], 32, axis=1)
    levels = reference.dequantize_integers(rows, np.full(16, -1 / 8), 4)[:, 0]
    assert levels.tolist() == [
        -128,
        -105,
        -84,
        -65,
        -48,
        -33,
        -20,
        -9,
        0,
        9,
        20,
        33,
        48,
        65,
        84,
        105,
    ]


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@each("base", {"int8": INT8, "int4": INT4, "mla": MLA})
def test_zero_tiny_and_huge_rows(backend, base, dtype):
    write = Write(base.but(dtype=dtype, num_heads=1, num_kv_heads=1, block_size=16), 6)
    rows, limits = write.k if base.mla else write.v, ml_dtypes.finfo(dtype)
    write.k[:], rows[:] = 0, 0
    rows[1] = limits.smallest_subnormal
    rows[2, 0, 5], rows[3, 0, 5] = limits.max, -limits.max
    rows[4], rows[5] = limits.max, np.linspace(-1, 1, rows.shape[-1])
    rows[5, 0, 9] = 60_000
    got, want = write.read_back(backend), rows[..., : base.v_head_dim].astype(np.float64)
    assert not got[0].any()
    assert np.abs(got[1]).max() <= 16 * float(limits.smallest_subnormal)
    for row in range(2, 6):
        assert reference.relative_error(got[row], want[row]) < 1.5 * ROW_ERRORS[base.bits[V]], row


@pytest.mark.bf16_products
@pytest.mark.parametrize("head_dim", [256, 512, MLA_DIM])
def test_the_largest_sums_of_products(backend, head_dim):
    """One value in each run rotates to a flat row, so all of a logit's products are the largest."""
    case = INT8.but(seqs=((16, 16),), num_heads=2, num_kv_heads=1, head_dim=head_dim)
    backend.require(case)
    q, k = np.zeros((16, 2, head_dim)), np.zeros((16, 1, head_dim))
    q[..., ::64], k[..., ::64] = 1, np.linspace(-9, 9, 16)[:, None, None]
    v = np.random.default_rng(0).standard_normal(k.shape)
    backend.check_batch(Batch(case, q, [encode(k, case)], [encode(v, case, V)]))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@each("base", {"int8": INT8, "int4": INT4})
def test_a_row_that_is_not_finite_gets_the_scale_nan(backend, base, poison):
    write = Write(base, 1)
    write.slots[0], write.k[0, 0, 100] = 0, poison
    tensors = write.upload(backend)
    fd_ops.write_cache(**tensors)
    assert np.isnan(backend.get(tensors["k_scale"])[0, :, 0].astype(float)).tolist() == [1, 0]


@pytest.mark.bf16_products
@pytest.mark.parametrize("num_heads", [1, 32])
@every_integer_format
def test_a_value_that_is_not_finite_reaches_the_output(backend, base, num_heads):
    write = Write(base.but(num_heads=1, num_kv_heads=1, block_size=16), 4)
    write.slots[:], write.v[2, 0, 3] = range(4), np.inf
    tensors = write.upload(backend)
    fd_ops.write_cache(**tensors)
    names = "k_cache", "v_cache", "k_scale", "v_scale", "cache_format"
    prompt = dict(
        q=np.ones((4, num_heads, 128), "bfloat16"),
        block_table=np.int32([[0]]),
        seq_lens=np.int32([4]),
        cu_seqlens_q=np.int32([0, 4]),
    )
    out, _ = backend.attend({name: tensors[name] for name in names} | backend.put_all(prompt))
    assert np.isnan(out[2:].astype(float)).all()


@every_integer_format
def test_a_tokens_bytes_depend_on_it_alone(backend, base):
    write = Write(base, 9, rotary_dim=64)
    together, alone = write.upload(backend), write.upload(backend)
    fd_ops.write_cache(**together)
    for i in reversed(range(9)):
        own = {name: alone[name][i : i + 1] for name in ("k", "v", "q", "slots", "positions")}
        fd_ops.write_cache(**alone | own)
    for name in ("k_cache", "v_cache", "k_scale", "v_scale"):
        assert_same_bits(backend.get(alone[name]), backend.get(together[name]), name)


@pytest.mark.bf16_products
@every_integer_format
def test_a_hit_and_a_recompute_give_the_same_bits(backend, base):
    Prompt(backend, base.but(num_heads=4), 100, 700).check_chunks(
        (600, 692), (692, 699), (699, 700)
    )


@pytest.mark.bf16_products
@pytest.mark.parametrize("new", [1, 40])
@every_integer_format
def test_128k_tokens(backend, base, new):
    """One block over and over, and one key that weighs about as much as all the others."""
    length = 131_072
    case = base.but(seqs=((new, 128),), num_heads=1, num_kv_heads=1, head_dim=64, scale=1.0)
    backend.require(case)
    k, v = np.zeros((128, 1, 64)), np.random.default_rng(0).normal(1, 1, (128, 1, 64))
    k[70, 0, 0], v[70], q = 7, -5, np.full((new, 1, 64), 1.6875)
    keys, values = encode(k, case), encode(v, case, V)
    batch = Batch(case, q, [keys], [values])
    table = np.full((1, length // 64), batch.block_table[0, 0])
    table[0, 777] = batch.block_table[0, 1]
    rows = np.arange(length) % 64 + 64 * (np.arange(length) // 64 == 777)
    want, want_lse = reference.dense_attention(
        q[-1:], keys.decoded()[rows], values.decoded()[rows], scale=1
    )
    step = backend.put_all(dict(block_table=table, seq_lens=np.int32([length])))
    out, lse = backend.attend(backend.upload(batch) | step)
    assert reference.relative_error(out[-1:], want) < 0.005
    np.testing.assert_allclose(lse[-1:], want_lse, atol=0.005)


@each("base", {name: base.but(head_dim=32) for name, base in INTEGER_FORMATS.items()})
def test_tokens_move_with_their_scales(backend, base):
    if not backend.capabilities.move_tokens:
        pytest.skip(f"{backend.device.kind} has no move_tokens")
    write = Write(base, 2)
    write.slots[:] = 3, 70
    t = write.run(backend)
    source, target = backend.put(write.slots), backend.put(write.slots[::-1].copy())
    scales = dict(k_scales=[t["k_scale"]], v_scales=[t["v_scale"]])
    fd_ops.move_tokens([t["k_cache"]], [t["v_cache"]], source, target, **scales)
    write.slots[:] = 70, 3
    write.check(backend, t, skip=["slots"])


@pytest.mark.parametrize(
    ("name", "k_bytes", "v_bytes", "message"),
    [
        (
            "int8",
            72,
            72,
            "k_cache must have a head_dim that is a multiple of 16 for .*int8, got 72",
        ),
        (
            "k8v4",
            80,
            40,
            "v_cache must have a head_dim that is a multiple of 32 for .*k8v4, got 80",
        ),
        (
            "int4",
            40,
            40,
            "k_cache must have a head_dim that is a multiple of 32 for .*int4, got 80",
        ),
        ("k8v4", 64, 64, "at most k_cache's 64, got 128 .*two values in each byte"),
        ("k8v4", 576, None, "v_cache is required for cache_format k8v4.*only int8"),
        ("int4", 288, None, "v_cache is required for cache_format int4.*only int8"),
    ],
)
def test_sizes_that_a_format_cannot_serve_are_refused(name, k_bytes, v_bytes, message):
    case = INT8.but(num_kv_heads=1)
    caches = (size and filled_cache(case, 1, head_dim=size) for size in (k_bytes, v_bytes))
    q, zero = np.zeros((1, 1, 64), case.dtype), np.zeros((1, 1), np.int32)
    with pytest.raises(ValueError, match=message):
        fd_ops.attention(
            q, block_table=zero, seq_lens=zero[0], **cache_arguments(*caches), cache_format=name
        )


@every_integer_format
def test_a_call_that_names_no_format_is_refused(backend, base):
    case = base.but(seqs=decode(5), block_size=16)
    backend.require(case)
    for op, arguments in (
        (fd_ops.write_cache, Write(case, 1).expected()),
        (fd_ops.attention, random_batch(case).arguments()),
    ):
        with pytest.raises(ValueError, match="cache_format is required because k_cache has dtype"):
            op(**backend.put_all(arguments) | dict(cache_format=None))


@pytest.mark.sanitize
@every_integer_format
def test_a_device_does_it_or_refuses_by_name(backend, base):
    case = base.but(seqs=decode(5), block_size=16)
    write = Write(case, 1)
    for op, arguments in (
        (fd_ops.write_cache, write.expected()),
        (fd_ops.attention, random_batch(case).arguments()),
    ):
        if backend.capabilities.integer_formats:
            op(**backend.put_all(arguments))
            continue
        with pytest.raises(ValueError, match=f"cache_format {case.cache_format} has no kernels"):
            op(**backend.put_all(arguments))
