"""`select_tokens` finds the exact top k among the keys that `write_cache` has stored."""

import numpy as np
import pytest

import fd_ops
from fd_ops import reference
from fd_ops.backends.direct import DirectCalls
from tests.views import Pool

from .batches import Batch, encode, filled_cache, random_batch
from .cases import BATCHES, bf16_and_fp8, decode, each, every_format
from .checks import assert_same_bits
from .sparse import INDEXER, Selection, huge_cache, in_format, keys_of, require_sparse

MIXED = INDEXER.but(seqs=(*BATCHES["mixed"], (5, 3)), padding=2)


def select(backend, arguments, **changes):
    return backend.get(fd_ops.select_tokens(**arguments | backend.put_all(changes)))


def check(backend, case, top_k, **options):
    require_sparse(backend, case)
    selection = Selection(random_batch(case), top_k, **options)
    selection.check(select(backend, selection.upload(backend)))


@pytest.mark.sanitize
@every_format
@pytest.mark.bf16_products
def test_decode_drafts_prefill_and_padding(backend, base):
    check(backend, in_format(MIXED, base), 64)


@bf16_and_fp8
def test_long_sequences_at_the_models_top_k(backend, base):
    seqs = ((1, 2047), (3, 2050), (2, 9000), (1, 20_000))
    check(backend, in_format(INDEXER, base).but(seqs=seqs), 2048)


@pytest.mark.parametrize(
    ("num_heads", "block_size", "top_k"), [(1, 16, 1), (4, 48, 7), (32, 256, 100), (128, 32, 999)]
)
@pytest.mark.bf16_products
def test_other_shapes(backend, num_heads, block_size, top_k):
    case = INDEXER.but(seqs=BATCHES["draft"], num_heads=num_heads, block_size=block_size)
    check(backend, case, top_k, weights_dtype="bfloat16")


def test_float32_scales(backend):
    check(
        backend, INDEXER.but(seqs=decode(700, 65), cache_dtype="uint8", scale_dtype="float32"), 50
    )


def test_an_empty_batch(backend):
    check(backend, INDEXER, 8)


@pytest.mark.parametrize("weight", [1, 0, -1])
@bf16_and_fp8
@pytest.mark.bf16_products
def test_ties_go_to_the_earlier_token(backend, base, weight):
    """Every key but one scores a zero, whose sign is the weight's."""
    case = in_format(INDEXER, base).but(seqs=decode(9000), deterministic=True)
    keys = np.tile([-1.0, 0.0], 4500)[:, None, None] * np.ones(128)
    keys[5000] = 1
    rows = [encode(keys, case)]
    selection = Selection(Batch(case, np.ones((1, 64, 128)), rows, rows), 6000)
    selection.weights[:] = weight
    arguments = selection.upload(backend)
    few, many = (selection.positions(select(backend, arguments, top_k=k), 0)[0] for k in (4, 6000))
    assert few.tolist() == [0, 1, 2, 5000 if weight > 0 else 3]
    assert many.tolist() == np.delete(np.arange(6001), 5000 if weight < 0 else 6000).tolist()


@pytest.mark.parametrize("top_k", [1, 2048, 40_000])
def test_scores_that_differ_in_their_last_bits(backend, top_k):
    """70,000 keys have 128 scores, 1 + n / 2**23, and so many ties."""
    case = INDEXER.but(seqs=decode(70_000), num_heads=2, deterministic=True)
    steps = np.random.default_rng(0).integers(128, size=70_000)
    keys = np.zeros((70_000, 1, 128))
    keys[:, 0, 0], keys[:, 0, 1] = 1, steps
    rows = [encode(keys, case)]
    selection = Selection(Batch(case, np.eye(2, 128)[None], rows, rows), top_k)
    selection.weights[:] = 1, 2.0**-23
    (row,) = selection.positions(select(backend, selection.upload(backend)), 0)
    np.testing.assert_array_equal(row, np.sort(np.argsort(-steps, kind="stable")[:top_k]))


@bf16_and_fp8
def test_a_key_with_a_nan_comes_last(backend, base):
    case = in_format(INDEXER, base).but(seqs=decode(40), num_heads=2, deterministic=True)
    keys = np.zeros((40, 1, 128))
    keys[:, 0, 0], keys[3, 0, 1] = np.arange(40), np.nan
    rows = [encode(keys, case)]
    selection = Selection(Batch(case, np.ones((1, 2, 128)), rows, rows), 4)
    selection.weights[:] = -1
    (row,) = selection.positions(select(backend, selection.upload(backend)), 0)
    assert row.tolist() == [0, 1, 2, 4]


def test_nan_scores_still_give_different_tokens(backend):
    selection = Selection(random_batch(INDEXER.but(seqs=decode(300))), 40)
    selection.weights[0, 3] = np.nan
    (row,) = selection.positions(select(backend, selection.upload(backend)), 0)
    assert len(set(row)) == 40 and row.min() >= 0


@bf16_and_fp8
def test_deterministic_rows_rise_and_ignore_the_chunking(backend, base):
    case = in_format(INDEXER, base).but(seqs=((200, 300),), deterministic=True)
    selection = Selection(random_batch(case), 128)
    arguments, q, weights = selection.upload(backend), selection.batch.q, selection.weights
    whole = select(backend, arguments)
    positions = selection.positions(whole, 0)
    assert ((np.diff(positions) > 0) | (positions[:, 1:] == -1)).all()
    one_by_one = dict(
        block_table=selection.batch.block_table.repeat(200, 0),
        seq_lens=np.arange(101, 301, dtype=np.int32),
        cu_seqlens_q=None,
    )
    last = dict(index_q=q[-8:], weights=weights[-8:], cu_seqlens_q=np.array([0, 8], np.int32))
    assert_same_bits(select(backend, arguments, **one_by_one), whole, "one by one")
    assert_same_bits(select(backend, arguments, **last), whole[-8:], "a last chunk")


def test_a_prefill_with_more_scores_than_one_round_holds(backend):
    case = INDEXER.but(seqs=((700, 7000),), num_heads=2, deterministic=True)
    selection = Selection(random_batch(case), 16)
    got = selection.positions(select(backend, selection.upload(backend)), 0)
    rows = np.arange(0, 700, 23)
    batch = selection.batch
    want = reference.select_tokens(
        batch.q[rows], selection.weights[rows], keys_of(batch, 0), 16, query_positions=6300 + rows
    )
    np.testing.assert_array_equal(got[rows], want)


def test_scratch_does_not_grow_with_a_prefill(backend, monkeypatch):
    """The scores of 8,192 queries for 131,072 keys would take 4 GiB."""
    require_sparse(backend, INDEXER)
    framework, sizes = backend.framework, []

    def empty_like(like, shape, dtype=None, allocate=framework.empty_like):
        sizes.append(shape[0] if dtype == "uint8" else 0)
        return allocate(like, shape, dtype)

    monkeypatch.setattr(framework, "empty_like", empty_like)
    arrays = (
        np.zeros((8192, 1, 128), "bfloat16"),
        np.zeros((8192, 1), "float32"),
        np.zeros((1, 1, 64, 128), "bfloat16"),
        np.zeros((1, 2048), np.int32),
        np.array([131_072], np.int32),
        np.array([0, 8192], np.int32),
    )
    q, weights, cache, *sequences = map(backend.put, arrays)
    checks = DirectCalls(framework, checks_only=True)
    checks.select_tokens((q, weights, cache, None, *sequences), (64, 0, 0))
    assert sizes and max(sizes) <= 512 << 20


def test_offsets_beyond_32_bits(backend):
    arguments = Selection(random_batch(INDEXER.but(seqs=decode(64))), 9).upload(backend)
    arguments["index_cache"], blocks = huge_cache(backend, 128)
    low, high = (select(backend, arguments, block_table=np.int32([[block]])) for block in blocks)
    np.testing.assert_array_equal(np.sort(high), np.sort(low) + 64 * blocks[1])


@each("layout", {name: name for name in ("one_row", "all_layers_in_page", "padded")})
def test_strided_arguments(backend, layout):
    case = MIXED.but(cache_dtype="uint8", deterministic=True)
    selection = Selection(random_batch(case), 64)
    arguments, cache = selection.upload(backend), selection.batch.k_cache
    layers = [dict(index_cache=cache.data, k_scale=cache.scales)] * 2
    views = Pool(backend.framework, backend.device, layout, layers).layers[1]
    views["index_q"] = backend.put(np.tile(selection.batch.q, (2, 2)))[:, :64, :128]
    views["weights"] = backend.put(np.tile(selection.weights, 2))[:, :64]
    assert_same_bits(select(backend, arguments | views), select(backend, arguments), layout)


@pytest.mark.sanitize
@pytest.mark.parametrize("rope_style", ["neox", "interleaved"])
@bf16_and_fp8
def test_write_cache_turns_the_first_columns_of_an_indexers_keys(backend, base, rope_style):
    case = in_format(INDEXER, base)
    backend.require(case)
    if not backend.capabilities.mla:
        pytest.skip(f"{backend.device.kind} has no cache without V")
    rng = np.random.default_rng(0)
    k, q = (rng.standard_normal((5, heads, 128)).astype(case.dtype) for heads in (1, 64))
    rope = dict(
        positions=np.arange(5, 0, -1), cos_sin=rng.uniform(-1, 1, (8, 64)).astype("float32")
    )
    slots, want = np.array([3, 64, 127, 0, 70]), filled_cache(case, 2, nan=False)
    tensors = backend.put_all(
        dict(k=k, k_cache=want.data.copy(), slots=slots, q=q.copy(), **rope)
        | dict(k_scale=want.scales.copy() if case.fp8 else None)
    )
    fd_ops.write_cache(**tensors, v=None, v_cache=None, rope_style=rope_style)
    k, q = (reference.rope(x, **rope, style=rope_style) for x in (k, q))
    want[slots // 64, :, slots % 64] = encode(k, case)
    assert_same_bits(backend.get(tensors["k_cache"]), want.data, "the cache")
    assert_same_bits(backend.get(tensors["q"]), q.astype(case.dtype), "q")
    if case.fp8:
        assert_same_bits(backend.get(tensors["k_scale"]), want.scales, "the scales")


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("block_table", (0, 8), -1),
        ("block_table", (1, 0), 2**31 - 1),
        ("seq_lens", 0, 100_000),
        ("seq_lens", 1, -1),
        ("cu_seqlens_q", -1, 1000),
    ],
)
def test_bad_values_are_reported(backend, name, index, value):
    selection = Selection(random_batch(MIXED), 64)
    bad = selection.arguments()[name].copy()
    bad[index] = value
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        select(backend, selection.upload(backend), **{name: bad})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(cache_format="int8"), "index_cache must hold floats or block_wise_fp8"),
        (dict(index_cache=np.zeros((4, 1, 64, 128), "int8")), "index_cache must hold floats"),
        (dict(top_k=0), "top_k must be positive"),
        (dict(index_q=np.zeros((2, 64, 64), "bfloat16")), "index_q .* head_dim=128"),
        (dict(weights=np.zeros((2, 32), "float32")), "weights .* num_heads=64"),
        (dict(weights=np.zeros((2, 64), "float16")), "weights .* bfloat16 or float32"),
        (dict(index_cache=np.zeros((4, 2, 64, 128), "bfloat16")), "index_cache .* num_kv_heads=1"),
        (dict(index_cache=np.zeros((4, 1, 24, 128), "bfloat16")), "index_cache .* block_size"),
        (
            dict(index_cache=np.zeros((4, 1, 64, 128), "uint8")),
            "k_scale is required .* index_cache",
        ),
        (dict(seq_lens=np.ones(3, np.int32)), "index_q must have one token for each of the 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_arguments_are_named(backend, changes, message):
    arguments = Selection(random_batch(INDEXER.but(seqs=decode(5, 70))), 8).upload(backend)
    with pytest.raises(ValueError, match=message):
        select(backend, arguments, **changes)


def test_attention_refuses_an_indexers_cache(backend):
    arguments = backend.upload(random_batch(INDEXER.but(seqs=decode(5), block_size=16)))
    with pytest.raises(ValueError, match="v_cache may be None only for MLA"):
        fd_ops.attention(**arguments | dict(v_cache=None, v_head_dim=512))


@pytest.mark.cuda
@bf16_and_fp8
def test_a_table_so_wide_that_a_round_holds_few_tokens(backend, base):
    case = in_format(INDEXER, base).but(seqs=((20, 300), (1, 90)), spare_columns=1 << 17)
    selection = Selection(random_batch(case), 32)
    selection.check(select(backend, selection.upload(backend)))
