import numpy as np
import pytest

from fd_ops import frameworks
from fd_ops.cache import CacheLayout, CacheManager, CacheTiers, DiskStore, KVCache, heads_per_rank

from .engine import prompt, serve

SHAPE = {"num_layers": 2, "num_blocks": 10, "num_kv_heads": 2, "head_dim": 64, "block_size": 16}
FP8 = {"dtype": "uint8", "scale_dtype": "bfloat16"}
DRAFT = {"num_draft_layers": 1, "draft_block_ratio": 0.55}


def test_fp8_with_a_draft_layer():
    layout = CacheLayout(**SHAPE, **FP8, **DRAFT)
    assert [(s.shared_name(1, 3), s.shape, s.dtype) for s in layout.layer_specs(2)] == [
        ("key_caches_2_rank1.device3", (5, 2, 16, 64), "uint8"),
        ("value_caches_2_rank1.device3", (5, 2, 16, 64), "uint8"),
        ("key_cache_scales_2_rank1.device3", (5, 2, 16), "bfloat16"),
        ("value_cache_scales_2_rank1.device3", (5, 2, 16), "bfloat16"),
    ]
    assert layout.nbytes == sum(spec.nbytes for spec in layout.specs()) == 25 * 2 * 2 * 16 * 66


def test_mla_has_neither_values_nor_their_scales():
    specs = CacheLayout(**SHAPE, **FP8, mla=True).layer_specs(0)
    assert [spec.kind for spec in specs] == ["key_caches", "key_cache_scales"]


@pytest.mark.parametrize("blocks", [1, 2, 9, 10, 12345])
def test_fit_takes_every_block_that_fits(blocks):
    layout = CacheLayout(**SHAPE | {"num_blocks": blocks}, **FP8, **DRAFT)
    assert layout.fit(layout.nbytes) == layout
    if blocks > 1:
        assert layout.fit(layout.nbytes - 1).num_blocks == blocks - 1


def test_heads_per_rank():
    assert [heads_per_rank(32, 8, size) for size in (1, 4, 16)] == [(32, 8), (8, 2), (2, 1)]
    with pytest.raises(ValueError, match="do not divide among 3 ranks"):
        heads_per_rank(24, 4, 3)


@pytest.mark.parametrize(
    "changes",
    [{"num_blocks": 0}, {"dtype": "int8"}, {"dtype": "uint8"}, {"scale_dtype": "float16"}],
)
def test_an_impossible_layout_is_refused(changes):
    with pytest.raises(ValueError, match="must be"):
        CacheLayout(**SHAPE | changes)


@pytest.mark.parametrize("count", [2.5, "4", True])
def test_a_layout_counts_in_integers(count):
    with pytest.raises(TypeError, match="num_blocks must be an integer"):
        CacheLayout(**SHAPE | {"num_blocks": count})


@pytest.mark.parametrize("draft", [False, None, True])
def test_copy_block_moves_every_tensor_of_one_pool(framework, device, draft):
    rng, library = np.random.default_rng(0), frameworks.get(framework)
    layout = CacheLayout(**SHAPE, **FP8, **DRAFT)
    before = {spec: rng.integers(0, 200, spec.shape) for spec in layout.specs()}
    cache = KVCache(
        layout,
        framework=framework,
        device=device,
        allocator=lambda spec: library.from_numpy(before[spec], device, spec.dtype),
    )
    cache.copy_block(4, 1, draft=draft)
    for spec, tensor in cache.tensors():
        if (spec.layer == 2) == bool(draft):
            before[spec][1] = before[spec][4]
        assert np.array_equal(library.to_numpy(tensor), before[spec])
    with pytest.raises(ValueError, match="from 0 to 4, got 5"):
        cache.copy_block(0, 5, draft=True)


def test_a_device_may_be_given_as_text(framework, device, tmp_path):
    cache = KVCache(CacheLayout(**SHAPE), framework=framework, device=str(device))
    assert cache.device == device
    with CacheTiers(cache, stores=[DiskStore(tmp_path, 1 << 20)]) as tiers:
        serve(CacheManager(10, 16, identity="weights", tiers=tiers), prompt(0, 17))
    assert len(list(tmp_path.rglob("*.kv"))) == 1
    with pytest.raises(ValueError, match="the device must be one of"):
        KVCache(CacheLayout(**SHAPE), framework=framework, device="tpu")


def test_a_cache_is_where_its_allocator_puts_it():
    """Or else the tiers would wait on the streams of another device."""
    layout = CacheLayout(**SHAPE, dtype="float16")
    options = dict(framework="numpy", allocator=lambda spec: np.zeros(spec.shape, spec.dtype))
    assert str(KVCache(layout, device="cuda:1", **options).device) == "cpu"


@pytest.mark.parametrize(
    ("allocator", "message"),
    [
        (lambda spec: [0], "key_caches of layer 0 must be a numpy tensor.* gave list"),
        (lambda spec: np.zeros(spec.shape, "float32"), r"must be float16 \[10, .* gave float32"),
        (lambda spec: np.zeros((10, 16, 2, 64), "float16"), r"gave float16 \[10, 16, 2, 64\]"),
    ],
)
def test_a_wrong_tensor_from_the_allocator_is_named(allocator, message):
    with pytest.raises((TypeError, ValueError), match=message):
        KVCache(CacheLayout(**SHAPE, dtype="float16"), framework="numpy", allocator=allocator)


def test_clear_returns_the_memory_and_allocate_rebuilds_zeros(framework, device):
    layout = CacheLayout(**SHAPE | {"num_blocks": 16384}, dtype="float16")  # 256 MiB
    cache = KVCache(layout, framework=framework, device=device)
    library = cache.framework
    for layer in range(len(cache)):
        cache[layer].k_cache[:] = 1
        cache[layer].v_cache[:] = 1
    used = library.memory_allocated(device)
    cache.clear()
    assert used - library.memory_allocated(device) > 0.9 * layout.nbytes
    with pytest.raises(RuntimeError, match="was cleared"):
        cache[0]
    cache.allocate()
    assert not library.to_numpy(cache[1].v_cache).any()
