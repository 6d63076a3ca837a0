"""A `KVCache` over strided views of an engine's memory, with groups that differ."""

import numpy as np
import pytest

from fd_ops import frameworks
from fd_ops.cache import CacheManager, CacheTiers, KVCache
from fd_ops.runtime.frameworks.dtypes import numpy_dtype
from tests.views import Pool

from .engine import Engine, mixed_layout, prompt
from .tier_setups import MemoryStore, push_down, settings

LAYOUT = mixed_layout(full=4, window=4)
VIEWS = ["token_major", "one_page", "one_row", "all_layers_in_page"]
NAMES = {
    "key_caches": "k_cache",
    "value_caches": "v_cache",
    "key_cache_scales": "k_scale",
    "value_cache_scales": "v_scale",
}


class Lent:
    """Each group's tensors are views of one pool. They start as noise."""

    def __init__(self, framework, device, views, fp8="uint8", seed=0):
        rng, self._pools = np.random.default_rng(seed), {}

        def noise(spec):
            values = rng.integers(0, 120, spec.shape).astype(spec.dtype)
            return values.view(numpy_dtype(fp8)) if spec.dtype == "uint8" else values

        for group in LAYOUT.groups:
            layers = [
                {NAMES[s.kind]: noise(s) for s in LAYOUT.layer_specs(n)} for n in group.layers
            ]
            self._pools[group] = Pool(frameworks.get(framework), device, views, layers)
        self.cache = KVCache(LAYOUT, framework=framework, allocator=self._view)

    def _view(self, spec):
        group = LAYOUT.group_of(spec.layer)
        return self._pools[group].layers[group.layers.index(spec.layer)][NAMES[spec.kind]]

    def blocks(self, group):
        """The bytes of each of a group's blocks. Fails if a byte between the views has changed."""
        layers = self._pools[LAYOUT.group(group)].read()
        arrays = [array for layer in layers for array in layer.values()]
        return [b"".join(array[block].tobytes() for array in arrays) for block in range(4)]


def admit(manager, tokens):
    lease = manager.match(tokens)
    tables = manager.allocate(lease, len(tokens)).block_tables
    manager.commit(lease, len(tokens))
    manager.release(lease)
    return lease.lookup, tables


@pytest.mark.parametrize("fp8", ["uint8", "float8_e4m3fn"])
@pytest.mark.parametrize("views", VIEWS)
def test_a_block_is_copied_in_place_in_one_group(framework, device, views, fp8):
    lent = Lent(framework, device, views, fp8)
    assert lent.cache.device == device
    want = {group: lent.blocks(group) for group in ("full", "window")}
    for group, (source, target) in {"full": (3, 1), "window": (0, 2)}.items():
        lent.cache.copy_block(source, target, group=group)
        want[group][target] = want[group][source]
        assert {name: lent.blocks(name) for name in want} == want


@pytest.mark.parametrize("fp8", ["uint8", "float8_e4m3fn"])
@pytest.mark.parametrize("views", VIEWS)
@pytest.mark.parametrize("lender", ["writer", "reader"])
def test_a_store_is_shared_with_a_contiguous_cache(framework, device, views, fp8, lender):
    forms = [(views, fp8), ("contiguous", "uint8")][:: 1 if lender == "writer" else -1]
    store, found = MemoryStore(), []
    for seed, form in enumerate(forms):
        lent = Lent(framework, device, *form, seed)
        with CacheTiers(lent.cache, stores=[store]) as tiers:
            manager = CacheManager.from_layout(LAYOUT, identity="weights", tiers=tiers)
            lookup, tables = admit(manager, prompt(1, 13))
        found.append([lent.blocks(group)[i] for group, ids in tables.items() for i in ids[1:3]])
    assert lookup.remote_tokens == 12
    assert found[0] == found[1]


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize("views", VIEWS)
def test_an_engine_runs_on_them_with_tiers(device, views, tier, tmp_path):
    lent = Lent("numpy" if device.kind == "cpu" else "torch", device, views)
    with Engine(LAYOUT, cache=lent.cache, tiers=settings(tier, tmp_path)) as engine:
        engine.run(prompt(1, 13))
        push_down(engine, tier)
        assert getattr(engine.run(prompt(1, 14)), f"{tier}_tokens") == 12
    for group in LAYOUT.groups:
        assert len(set(lent.blocks(group.name))) == 4


def test_tiers_refuse_a_view_whose_blocks_overlap():
    def one_block_for_all(spec):
        if (spec.kind, spec.layer) != ("value_caches", 3):
            return np.zeros(spec.shape, spec.dtype)
        block = np.zeros(spec.shape[1:], spec.dtype)
        return np.lib.stride_tricks.as_strided(block, spec.shape, (0, *block.strides))

    cache = KVCache(LAYOUT, framework="numpy", allocator=one_block_for_all)
    with pytest.raises(ValueError, match=r"value_caches of layer 3 .*overlap"):
        CacheTiers(cache, num_host_blocks=2)
