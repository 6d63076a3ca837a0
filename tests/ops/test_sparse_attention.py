"""`sparse_attention` reads the slots that it is given, and no others."""

import numpy as np
import pytest

import fd_ops
from tests.views import Pool

from .batches import random_batch
from .cases import bf16_and_fp8, decode, each, every_format
from .checks import assert_matches, assert_same_bits
from .sparse import INDEXER, MLA, Reading, Selection, huge_cache, in_format, require_sparse
from .steps import same_shapes
from .test_cuda import capture, overwrite

MIXED = MLA.but(seqs=((1, 515), (9, 200), (2, 0), (3, 64), (1, 1), (1, 129)), padding=2)


def attend(backend, arguments, **changes):
    results = fd_ops.sparse_attention(**arguments | backend.put_all(changes), return_lse=True)
    return [backend.get(x) for x in results]


def check(backend, case, top_k):
    require_sparse(backend, case)
    reading = Reading(case, top_k)
    arguments = reading.upload(backend)
    assert_matches(reading, *attend(backend, arguments))
    assert_matches(reading, backend.get(fd_ops.sparse_attention(**arguments)), when="without LSE:")


def assert_same_results(got, want, what):
    for name, x, y in zip(("output", "LSE"), got, want, strict=True):
        assert_same_bits(x, y, f"{what}: the {name}")


@pytest.mark.sanitize
@every_format
def test_full_short_and_empty_rows(backend, base):
    check(backend, in_format(MIXED, base), 192)


@pytest.mark.parametrize("num_heads", [16, 32, 64, 128])
@bf16_and_fp8
def test_the_models_heads_and_top_k(backend, base, num_heads):
    check(backend, in_format(MLA, base).but(seqs=((2, 3000), (1, 1100)), num_heads=num_heads), 2048)


@pytest.mark.parametrize(("num_heads", "block_size", "top_k"), [(16, 16, 1), (24, 48, 77)])
def test_other_shapes(backend, num_heads, block_size, top_k):
    case = MIXED.but(num_heads=num_heads, block_size=block_size)
    check(backend, case.but(cache_dtype="uint8", scale_dtype="float32"), top_k)


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.parametrize("num_tokens", [1, 7, 33, 45, 66, 67])
@bf16_and_fp8
def test_any_number_of_parts_for_a_token(backend, base, num_tokens):
    """Where its tiles divide well among the SMs, CUDA cuts a batch without the planner."""
    lengths = np.resize([1000, 0, 65, 640, 1], num_tokens)
    check(backend, in_format(MLA, base).but(seqs=decode(*lengths), num_heads=72), 960)


def test_an_empty_batch(backend):
    check(backend, MLA, 8)


def test_a_slot_that_is_listed_twice_counts_twice(backend):
    reading = Reading(MLA.but(seqs=decode(100)), 8)
    for listed in (reading.slots, reading.positions):
        listed[0, 1:4] = listed[0, 0]
    assert_matches(reading, *attend(backend, reading.upload(backend)))


@bf16_and_fp8
def test_deterministic_bits_ignore_the_batch(backend, base):
    reading = Reading(in_format(MLA, base).but(seqs=((33, 2100),), deterministic=True), 2048)
    arguments = reading.upload(backend)
    whole = attend(backend, arguments)
    for rows in (slice(32, 33), slice(3, 11)):
        part = attend(backend, arguments, q=reading.batch.q[rows], slots=reading.slots[rows])
        assert_same_results(part, [x[rows] for x in whole], rows)


def test_long_sums_do_not_drift(backend):
    require_sparse(backend, MLA)
    arguments = dict(q=np.zeros((1, 16, 576), "bfloat16"), scale=MLA.scale)
    arguments["k_cache"] = np.ones((1, 1, 64, 576), "bfloat16")
    out, lse = attend(backend, backend.put_all(arguments), slots=np.zeros((1, 32_768), np.int32))
    assert (out == 1).all()
    np.testing.assert_allclose(lse, np.log(32_768), rtol=1e-5)


def test_offsets_beyond_32_bits(backend):
    require_sparse(backend, MLA)
    cache, blocks = huge_cache(backend, 576)
    q = np.random.default_rng(0).normal(size=(1, 16, 576)).astype("bfloat16")
    arguments = dict(q=backend.put(q), k_cache=cache, scale=MLA.scale, deterministic=True)
    slots = np.arange(64, dtype=np.int32)[None]
    low, high = (attend(backend, arguments, slots=slots + 64 * block) for block in blocks)
    assert_same_results(high, low, "a high block against a low one")


@each("layout", {name: name for name in ("one_row", "all_layers_in_page", "padded")})
def test_strided_arguments(backend, layout):
    reading = Reading(MIXED.but(cache_dtype="uint8", deterministic=True), 128)
    arguments, cache = reading.upload(backend), reading.batch.k_cache
    layers = [dict(k_cache=cache.data, k_scale=cache.scales)] * 2
    views = Pool(backend.framework, backend.device, layout, layers).layers[1]
    views["q"] = backend.put(np.tile(reading.batch.q, (2, 2)))[:, :16, :576]
    views["slots"] = backend.put(np.tile(reading.slots, 2))[:, :128]
    assert_same_results(attend(backend, arguments | views), attend(backend, arguments), layout)


@pytest.mark.sanitize
@pytest.mark.parametrize("slot", [-2, None, 2**31 - 1, -(2**31)])
def test_a_slot_outside_the_cache_is_reported(backend, slot):
    reading = Reading(MIXED, 64)
    reading.slots[4, 9] = slot = slot or reading.batch.num_blocks * MIXED.block_size
    with pytest.raises(ValueError, match=f"slots.*got {slot}"):
        attend(backend, reading.upload(backend))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(scale=0.0), "scale must be positive"),
        (dict(cache_format="int8"), "k_cache must hold floats or block_wise_fp8"),
        (dict(k_cache=np.zeros((4, 1, 64, 576), "int8")), "k_cache must hold floats"),
        (dict(v_head_dim=128), "v_head_dim must be 512"),
        (dict(slots=np.zeros((2, 8), np.int64)), "slots must have dtype int32"),
        (dict(slots=np.zeros((3, 8), np.int32)), "slots .*num_tokens=2"),
        (dict(slots=np.zeros((2, 0), np.int32)), "slots must have at least one column"),
        (dict(k_cache=np.zeros((4, 1, 64, 128), "bfloat16")), "k_cache .* head_dim=576"),
        (dict(k_cache=np.zeros((4, 1, 64, 576), "uint8")), "k_scale is required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_arguments_are_named(backend, changes, message):
    arguments = Reading(MLA.but(seqs=decode(5, 70)), 8).upload(backend)
    with pytest.raises(ValueError, match=message):
        attend(backend, arguments, **changes)


def test_a_device_without_the_ops_names_them(backend):
    if backend.capabilities.sparse:
        pytest.skip(f"{backend.device.kind} has sparse attention")
    calls = {
        fd_ops.select_tokens: Selection(random_batch(INDEXER.but(seqs=decode(5))), 8),
        fd_ops.sparse_attention: Reading(MLA.but(seqs=decode(5)), 8),
    }
    for op, call in calls.items():
        with pytest.raises(ValueError, match=f"{backend.device.kind}.* has no {op.__name__}"):
            op(**backend.put_all(call.arguments()))


@pytest.mark.cuda
@bf16_and_fp8
def test_a_graph_replays_both_ops_with_new_lengths(backend, base):
    torch = pytest.importorskip("torch", reason="install torch")
    require_sparse(backend, in_format(MLA, base))
    lengths = [(8, 8, 8), (1, 4097, 0), (32_768, 2048, 2049), (5, 9000, 64)]
    steps = [dict(seqs=decode(*step)) for step in lengths]
    indexes = list(same_shapes(in_format(INDEXER, base), steps))
    latents = list(same_shapes(in_format(MLA, base), steps))
    index, mla = backend.put_all(indexes[0][1]), backend.put_all(latents[0][1])
    weights = backend.put(Selection(indexes[0][0], 2048).weights)

    def layer():
        slots = fd_ops.select_tokens(
            index["q"], weights, index["k_cache"], index["block_table"], index["seq_lens"], 2048,
            cu_seqlens_q=index["cu_seqlens_q"], k_scale=index["k_scale"],
        )  # fmt: skip
        options = dict(scale=MLA.scale, k_scale=mla["k_scale"], return_lse=True)
        return slots, *fd_ops.sparse_attention(mla["q"], mla["k_cache"], slots, **options)

    graph, results = capture(torch, layer)
    for (index_batch, index_arrays), (mla_batch, mla_arrays) in zip(indexes, latents, strict=True):
        overwrite(backend, index, index_arrays)
        overwrite(backend, mla, mla_arrays)
        graph.replay()
        slots, out, lse = map(backend.get, results)
        selection, reading = Selection(index_batch, 2048), Reading(mla_batch.case, 2048)
        selection.check(slots)
        reading.positions = np.concatenate([selection.positions(slots, seq) for seq in range(3)])
        assert_matches(reading, out, lse)


@pytest.mark.cuda
@bf16_and_fp8
def test_a_prefill_of_several_rounds(backend, base):
    """CUDA lists the slots of 4,096 tokens at a time."""
    check(backend, in_format(MLA, base).but(seqs=((4100, 4100),), num_heads=1), 5)
