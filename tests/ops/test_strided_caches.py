"""A cache that is a view of an engine's memory gives the bits that a contiguous one gives."""

import numpy as np
import pytest

import fd_ops
from tests.views import STRIDED, Pool

from .batches import cache_arguments, random_batch
from .cases import BATCHES, BF16, FORMATS, FP8, HEAD_DIMS, MLA_DIM, decode, each
from .checks import assert_matches, assert_same_bits
from .writes import Write

PARTS = ("k_cache", "v_cache", "k_scale", "v_scale")
AXES = ("block", "head", "slot", "column")
STORES = {"bf16": BF16, "fp8": FP8, "fp8_float32_scales": FP8.but(scale_dtype="float32")}
OTHER_STORES = {name: FORMATS[name] for name in ("fp16", "fp16_fp8", "fp32")}
# Between them no stride is the contiguous one, K's differ from V's, and scales lie at odd places.
HARDEST = ("all_layers_in_row", "padded")
SHAPES = {
    "decode": dict(seqs=decode(1, 65, 300)),
    "draft": dict(seqs=((4, 4), (3, 66), (5, 200))),
    "tree": dict(seqs=((7, 7), (12, 150)), tree=True),
    "prefill": dict(seqs=((70, 70), (1, 20), (40, 150))),
}

every_layout = pytest.mark.parametrize("layout", STRIDED)
hardest_layouts = pytest.mark.parametrize("layout", HARDEST)
every_store = each("base", STORES)
every_head_dim = pytest.mark.parametrize("head_dim", HEAD_DIMS)


def pool_of(backend, layout, *layers):
    return Pool(backend.framework, backend.device, layout, layers)


def second_layer(backend, layout, caches):
    """A pool of two equal layers, so that the one in use starts inside it."""
    pool = pool_of(backend, layout, caches, caches)
    return pool, pool.layers[1]


def assert_holds(pool, *layers):
    fd_ops.check_errors(pool.memory)
    for index, (got, want) in enumerate(zip(pool.read(), layers, strict=True)):
        for name, array in got.items():
            assert_same_bits(array, want[name], f"{name} of layer {index}", AXES)


def check_attention(backend, case, layout):
    backend.require(case)
    batch = random_batch(case)
    arguments = backend.upload(batch)
    caches = cache_arguments(batch.k_cache, batch.v_cache)
    pool, views = second_layer(backend, layout, caches)
    out, lse = backend.attend(arguments | views)
    assert_matches(batch, out, lse)
    want, want_lse = backend.attend(arguments)
    assert_same_bits(out, want, "the output")
    assert_same_bits(lse, want_lse, "the LSE")
    assert_holds(pool, caches, caches)


def check_write(backend, case, layout):
    write = Write(case, rotary_dim=min(case.head_dim, 64))
    write.slots[5] = -1
    tensors = write.upload(backend)
    before = {name: backend.get(tensors[name]) for name in PARTS if tensors[name] is not None}
    pool, views = second_layer(backend, layout, before)
    fd_ops.write_cache(**tensors | views)
    assert_holds(pool, before, write.expected())
    write.check(backend, tensors, skip=PARTS)


@every_layout
@every_store
def test_write(backend, base, layout):
    check_write(backend, base.but(num_kv_heads=3, num_heads=6, block_size=16), layout)


@pytest.mark.sanitize
@hardest_layouts
@every_head_dim
@every_store
def test_write_at_every_head_size(backend, base, head_dim, layout):
    check_write(backend, base.but(head_dim=head_dim), layout)


@every_layout
@each("shape", SHAPES)
@every_store
def test_attention(backend, base, shape, layout):
    check_attention(backend, base.but(**shape, block_size=16), layout)


@pytest.mark.sanitize
@hardest_layouts
@each("shape", {name: SHAPES[name] for name in ("decode", "draft", "prefill")})
@every_head_dim
@each("base", {"bf16": BF16, "fp8": FP8})
def test_attention_at_every_head_size(backend, base, head_dim, shape, layout):
    check_attention(backend, base.but(**shape, head_dim=head_dim), layout)


@pytest.mark.parametrize(
    "layout", ["token_major", "one_row", pytest.param("padded", marks=pytest.mark.sanitize)]
)
@each("shape", {
    "rows_of_8_bytes": dict(head_dim=40, block_size=48),
    "narrow_v": dict(head_dim=192, narrow_v=128, sinks=True, window_left=60),
    "narrow_v_of_8_bytes": dict(head_dim=80, narrow_v=56, chunk_size=50),
})  # fmt: skip
@each("base", {"bf16": BF16, "fp8": FP8})
def test_other_sizes(backend, base, shape, layout):
    case = base.but(**shape, num_kv_heads=3, num_heads=6)
    check_write(backend, case, layout)
    check_attention(backend, case.but(**SHAPES["decode"]), layout)
    check_attention(backend, case.but(**SHAPES["prefill"]), layout)


@every_layout
@every_store
def test_mla(backend, base, layout):
    case = base.but(head_dim=MLA_DIM, num_heads=16, seqs=((1, 130), (9, 70)))
    check_write(backend, case, layout)
    check_attention(backend, case, layout)


@pytest.mark.sanitize
@hardest_layouts
@each("base", OTHER_STORES | {"float32_scales": STORES["fp8_float32_scales"]})
def test_other_dtypes(backend, base, layout):
    check_write(backend, base, layout)
    check_attention(backend, base.but(**SHAPES["decode"]), layout)
    check_attention(backend, base.but(**SHAPES["prefill"]), layout)


@pytest.mark.parametrize("layout", ["token_major", *HARDEST])
@each("shape", {
    "long": dict(seqs=decode(3000, 1)),
    "long_for_few_heads": dict(seqs=decode(9000), num_kv_heads=2, num_heads=16),
    "long_window": dict(seqs=decode(3000), num_kv_heads=9, num_heads=36, window_left=2500),
    "mixed": dict(seqs=BATCHES["mixed"], block_size=32),
    "large_blocks": dict(seqs=BATCHES["prefill"], block_size=256),
    "window": dict(seqs=BATCHES["mixed"], block_size=16, window_left=40),
    "deterministic": dict(seqs=BATCHES["mixed"], deterministic=True),
    "many_kv_heads": dict(seqs=((1, 1100), (5, 70), (15, 90)), num_kv_heads=7, num_heads=28),
    "one_kv_head": dict(seqs=BATCHES["draft"], num_kv_heads=1),
})  # fmt: skip
@each("base", {"bf16": BF16, "fp8": FP8})
def test_larger_batches(backend, base, shape, layout):
    check_attention(backend, base.but(**shape), layout)


@pytest.mark.parametrize(
    "layout", ["token_major", "one_page", pytest.param("one_row", marks=pytest.mark.sanitize)]
)
@each("base", {"bf16": BF16, "fp8": FP8})
def test_shared_prefix(backend, base, layout):
    case = base.but(seqs=decode(*range(1025, 1033)), shared=((tuple(range(8)), 1024),), num_heads=4)
    # Only CUDA reads a shared prefix in another way, and only a large one.
    check_attention(
        backend, case.worth_sharing() if backend.device.kind == "cuda" else case, layout
    )


@hardest_layouts
@every_store
def test_a_plan_serves_any_strides(backend, base, layout):
    batch = random_batch(base.but(**SHAPES["prefill"]))
    plain = backend.upload(batch)
    _, views = second_layer(backend, layout, cache_arguments(batch.k_cache, batch.v_cache))
    strided, want = plain | views, backend.get(fd_ops.attention(**plain))
    for planned, called in [(plain, strided), (strided, plain), (strided, strided)]:
        plan = fd_ops.plan_attention(**planned)
        for refreshed_with in (called, planned):
            assert_same_bits(backend.get(fd_ops.attention(**called, plan=plan)), want, "the output")
            assert fd_ops.plan_attention(**refreshed_with, plan=plan) is plan


@every_layout
def test_paged_attn(backend, layout):
    batch = random_batch(BF16.but(seqs=decode(1, 17, 200), block_size=16))
    plain = backend.upload(batch)
    caches = cache_arguments(batch.k_cache, batch.v_cache)
    pool, views = second_layer(backend, layout, caches)
    new = backend.put(batch.q[:, :2]), backend.put(batch.q[:, 2:4])

    def step(tensors):
        names = ("q", "k_cache", "v_cache", "block_table", "seq_lens")
        options = (2, 0.1, 16, 200, True, -1, -1, 0.0, False, False)
        return backend.get(fd_ops.paged_attn(*map(tensors.get, names), None, *new, *options))

    got = step(plain | views)
    if backend.device.kind == "iluvatar":  # whose vendor's kernel takes contiguous caches alone
        fd_ops.devices.select_kernels("iluvatar", "portable")
    assert_same_bits(got, step(plain), "the output")
    assert_holds(pool, caches, {name: backend.get(plain[name]) for name in views})


@pytest.mark.parametrize(
    "layout", [pytest.param(x, marks=[pytest.mark.sanitize] * (x in HARDEST)) for x in STRIDED]
)
@each("base", STORES | {
    "mla": FP8.but(head_dim=MLA_DIM, block_size=16),
    "96": FP8.but(head_dim=96, block_size=16),
    "narrow_v": FP8.but(head_dim=64, narrow_v=40, block_size=48),
})  # fmt: skip
def test_move_tokens(backend, base, layout):
    if not backend.capabilities.move_tokens:
        pytest.skip(f"{backend.device.kind} has no move_tokens")
    layers, size = [], base.block_size
    for seed in range(3):
        write = Write(base.but(seed=seed), num_tokens=Write.NUM_SLOTS)
        layers.append({name: x for name, x in write.expected().items() if name in PARTS})
    # Each layer has strides of its own: the last is contiguous.
    pools = pool_of(backend, layout, *layers[:2]), pool_of(backend, "contiguous", layers[2])
    views = pools[0].layers + pools[1].layers
    k, v, k_scales, v_scales = ([layer.get(name) for layer in views] for name in PARTS)
    source = np.array([3, 4, 5, 767, 16, 100, 31], np.int32)
    target = np.array([4, 5, 3, 0, 767, 100, 500], np.int32)
    slots = backend.put(source), backend.put(target)
    fd_ops.move_tokens(k, v, *slots, k_scales=k_scales, v_scales=v_scales)
    for x in (x for layer in layers for x in layer.values() if x is not None):
        x[target // size, :, target % size] = x[source // size, :, source % size]
    assert_holds(pools[0], *layers[:2])
    assert_holds(pools[1], layers[2])


@pytest.mark.parametrize("layout", ["contiguous", "one_row"])
def test_float8_tensors_are_fp8_caches(backend, layout):
    float8 = fd_ops.frameworks.numpy_dtype("float8_e4m3fn")

    def typed(caches):
        return {name: x.view(float8) if x.ndim == 4 else x for name, x in caches.items()}

    write = Write(FP8)
    tensors = write.upload(backend)
    pool = pool_of(backend, layout, typed({name: backend.get(tensors[name]) for name in PARTS}))
    fd_ops.write_cache(**tensors | pool.layers[0])
    assert_holds(pool, typed({name: write.expected()[name] for name in PARTS}))

    batch = random_batch(FP8.but(**SHAPES["draft"]))
    plain = backend.upload(batch)
    pool = pool_of(backend, layout, typed(cache_arguments(batch.k_cache, batch.v_cache)))
    got, _ = backend.attend(plain | pool.layers[0], plan=fd_ops.plan_attention(**plain))
    assert_same_bits(got, backend.attend(plain)[0], "the output")
