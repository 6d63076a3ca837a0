import dataclasses
import weakref

import pytest

from fd_ops.cache import CacheManager, CacheTiers, DiskStore, KVCache, Lookup, StopReason
from fd_ops.cache.tiers.swap_movers import HostMover

from .engine import Engine, prompt, small_layout
from .tier_setups import TIERS, MemoryStore, push_down, settings


@pytest.mark.parametrize("tier", TIERS)
def test_a_whole_prompt_hit_leaves_tokens_to_compute_in_a_block_of_its_own(device, tier, tmp_path):
    with Engine(small_layout(4, block_size=16), device, tiers=settings(tier, tmp_path)) as engine:
        engine.run(prompt(1, 32))
        push_down(engine, tier)
        twins = [engine.match(prompt(1, 32)) for _ in range(2)]
        for request in twins:
            assert engine.allocate(request, 32)
        assert twins[0].lease.lookup == Lookup(**{f"{tier}_tokens": 16}, stop=StopReason.LAST_TOKEN)
        first, second = (request.allocation.block_ids for request in twins)
        assert first[0] == second[0] and first[1] != second[1]
        for request in twins:
            engine.forward(request, 32)


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize(
    "changes",
    [
        {"num_draft_layers": 1, "draft_block_ratio": 0.5},
        {"num_draft_layers": 2, "draft_block_ratio": 1.5},
        {"mla": True},
        {"dtype": "float16", "scale_dtype": None},
    ],
    ids=["fewer drafts", "more drafts", "mla", "float16"],
)
def test_every_tensor_comes_back(device, tier, changes, tmp_path):
    with Engine(small_layout(8, **changes), device, tiers=settings(tier, tmp_path)) as engine:
        engine.run(prompt(1, 13))
        for name in range(2, 6):
            engine.run(prompt(name, 16))
        engine.tiers.flush()
        request = engine.match(prompt(1, 14))
        engine.finish(request)
        assert getattr(request.lease.lookup, f"{tier}_tokens") == 12
        assert bool(request.allocation.draft_block_ids) == ("num_draft_layers" in changes)


def test_one_match_spans_every_tier(device, tmp_path):
    remote = MemoryStore()
    with Engine(small_layout(8), device, tiers={"stores": [remote]}) as other_host:
        other_host.run(prompt(1, 28))
    stores = [DiskStore(tmp_path, 1 << 20), remote]
    with Engine(small_layout(8), device, tiers={"stores": stores[:1]}) as earlier:
        earlier.run(prompt(1, 24))
    stores[0] = DiskStore(tmp_path, 1 << 20)
    with Engine(small_layout(8), device, tiers={"num_host_blocks": 8, "stores": stores}) as engine:
        engine.run(prompt(1, 13))
        engine.run(prompt(2, 28))
        assert engine.run(prompt(1, 30)) == Lookup(
            device_tokens=4,
            host_tokens=8,
            disk_tokens=12,
            remote_tokens=4,
            stop=StopReason.LAST_TOKEN,
        )


def count_swaps_out(monkeypatch):
    swap_out, sizes = HostMover.swap_out, []

    def counting(mover, blocks, host_blocks):
        sizes.append(len(blocks))
        swap_out(mover, blocks, host_blocks)

    monkeypatch.setattr(HostMover, "swap_out", counting)
    return sizes


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_hit_and_the_rest_of_its_prompt_share_one_eviction(device, tier, tmp_path, monkeypatch):
    tiers = settings(tier, tmp_path) | {"num_host_blocks": 32 if tier == "host" else 4}
    with Engine(small_layout(4), device, tiers=tiers) as engine:
        engine.run(prompt(1, 9))
        for name in (2, 3):
            engine.evict_all(name)
        engine.tiers.flush()
        sizes = count_swaps_out(monkeypatch)
        assert getattr(engine.run(prompt(1, 16)), f"{tier}_tokens") == 8
        assert sizes == [4]


def test_the_rest_of_a_prompt_evicts_into_the_room_that_its_hit_leaves(device):
    with Engine(small_layout(8), device, tiers={"num_host_blocks": 8}) as engine:
        runs = [(1, 16), (2, 32), (1, 32), (2, 32)]
        assert [engine.run(prompt(*run)).cached_tokens for run in runs] == [0, 0, 16, 28]


@pytest.mark.parametrize(("blocks", "evictions"), [(2, [4]), (3, [3, 3])])
def test_a_full_host_drops_at_most_a_32nd_early(blocks, evictions, monkeypatch):
    with Engine(small_layout(8), tiers={"num_host_blocks": 64}) as engine:
        for name in range(2, 12):
            engine.evict_all(name)
        engine.run(prompt(1, 4 * blocks))
        engine.evict_all()
        sizes = count_swaps_out(monkeypatch)
        assert engine.run(prompt(1, 8 * blocks)).host_tokens == 4 * blocks
        assert sizes == evictions


def test_the_host_adds_to_the_capacity(device):
    with Engine(small_layout(4), device, tiers={"num_host_blocks": 6}) as engine:
        hits = [engine.run(prompt(name, 9)).cached_tokens for _ in range(3) for name in range(3)]
        assert hits == [0] * 3 + [8] * 6
        assert engine.manager.usage().cached + engine.manager.usage("host").cached == 6


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_preempted_request_resumes_from_a_lower_tier(device, tier, tmp_path):
    with Engine(small_layout(4), device, tiers=settings(tier, tmp_path)) as engine:
        request = engine.match(prompt(1, 3))
        for token in prompt(2, 11):
            engine.allocate(request, len(request.tokens))
            engine.forward(request, len(request.tokens))
            request.tokens.append(token)
            engine.manager.append(request.lease, [token])
        engine.manager.release(request.lease)
        push_down(engine, tier)
        assert getattr(engine.run(request.tokens), f"{tier}_tokens") == 12


@pytest.mark.parametrize("tier", TIERS)
def test_reset_makes_every_older_block_a_miss(device, tier, tmp_path):
    with Engine(small_layout(4), device, tiers=settings(tier, tmp_path)) as engine:
        engine.run(prompt(1, 13))
        push_down(engine, tier)
        engine.identity = "new weights"
        engine.manager.reset(engine.identity)
        assert engine.manager.usage().cached == engine.manager.usage("host").cached == 0
        assert engine.run(prompt(1, 13)).cached_tokens == 0


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_copies_do_not_race_with_compute(device, tier, tmp_path):
    """7s are written late, swapped out and overwritten with 9s, all without a host wait."""
    layout = small_layout(64, block_size=64, num_kv_heads=8, head_dim=128)
    tiers = settings(tier, tmp_path) if tier == "host" else {"stores": [MemoryStore()]}
    with Engine(layout, device, tiers=tiers) as engine:
        manager, tokens = engine.manager, prompt(1, 16 * 64)

        def write(tokens, value):
            lease = manager.match(tokens)
            manager.allocate(lease, len(tokens))
            if device.kind == "cuda" and value == 7:
                pytest.importorskip("torch").cuda._sleep(200_000_000)
            for spec, tensor in engine.cache.tensors():
                engine.tiers.wait(spec.layer)
                tensor[: len(tokens) // 64] = value
            manager.commit(lease, len(tokens))
            manager.release(lease)

        write(tokens, 7)
        write(prompt(9, 64 * 64), 9)
        engine.tiers.flush()
        lease = manager.match([*tokens, 0])
        blocks = list(manager.allocate(lease, len(tokens)).block_ids)
        assert lease.cached_tokens == len(tokens) and not lease.lookup.device_tokens
        for spec, tensor in engine.cache.tensors():
            engine.tiers.wait(spec.layer)
            assert (tensor[blocks] == 7).all()


def test_a_budget_in_bytes_covers_scales_and_draft_layers():
    layout = small_layout(2, block_size=64, num_kv_heads=8, head_dim=128, num_draft_layers=1)
    block_bytes = 3 * 2 * 8 * 64 * (128 + 4)
    with CacheTiers(KVCache(layout, framework="numpy"), host_bytes=1 << 30) as tiers:
        manager = CacheManager(2, 64, num_draft_blocks=2, tiers=tiers)
        blocks = {manager.usage(pool).capacity for pool in ("host", "draft_host")}
        assert blocks == {tiers.num_host_blocks} == {(1 << 30) // block_bytes}


@pytest.mark.parametrize("failing", [{0}, {1}, {0, 2}])
def test_closing_closes_every_store_once_and_then_raises(failing):
    class Closing(MemoryStore):
        def close(self):
            closed.append(stores.index(self))
            if closed[-1] in failing:
                raise OSError("connection lost")

    closed, stores = [], [Closing() for _ in range(3)]
    engine = Engine(small_layout(4), tiers={"stores": stores})
    engine.run(prompt(1, 9))
    with pytest.raises(OSError, match="connection lost"):
        engine.tiers.close()
    engine.tiers.close()
    assert closed == [0, 1, 2]
    assert [len(store.blocks) for store in stores] == [2, 2, 2]


def test_what_is_no_store_is_refused():
    cache, misnamed = KVCache(small_layout(4), framework="numpy"), MemoryStore()
    misnamed.tier = "s3"
    with pytest.raises(TypeError, match=r"stores\[0\] must be a BlockStore.*lacks tier, contains"):
        CacheTiers(cache, stores=["/a/folder"])
    with pytest.raises(ValueError, match=r"stores\[1\]\.tier must be .*got 's3'"):
        CacheTiers(cache, stores=[MemoryStore(), misnamed])


@pytest.mark.parametrize("method", ["contains", "get"])
def test_a_failing_store_is_a_counted_miss(method):
    def fail(*arguments):
        raise OSError("connection lost")

    store = MemoryStore()
    with Engine(small_layout(4), tiers={"stores": [store]}) as engine:
        engine.run(prompt(1, 9))
        push_down(engine, "remote")
        setattr(store, method, fail)
        assert engine.run(prompt(1, 9)).cached_tokens == 0
        assert engine.manager.stats().load_errors == 1


def test_mismatched_tiers_are_refused(tmp_path):
    layout = small_layout(4)
    cache = KVCache(layout, framework="numpy")
    with pytest.raises(ValueError, match="not both"):
        CacheTiers(cache, num_host_blocks=1, host_bytes=1 << 20)
    with pytest.raises(ValueError, match=f"host_bytes.*at least {layout.block_bytes}"):
        CacheTiers(cache, host_bytes=100)
    with CacheTiers(cache, stores=[DiskStore(tmp_path, 1 << 20)]) as tiers:
        with pytest.raises(ValueError, match="num_blocks is 5, but the tiers' cache has 4"):
            CacheManager(5, 4, tiers=tiers, identity="weights")
        with pytest.raises(ValueError, match="identity must name the weights"):
            CacheManager(4, 4, tiers=tiers)
        CacheManager(4, 4, tiers=tiers, identity="weights")
        with pytest.raises(ValueError, match="another CacheManager"):
            CacheManager(4, 4, tiers=tiers, identity="weights")


@pytest.mark.parametrize(
    ("layout_changes", "tier_changes", "identity", "hit"),
    [
        ({"num_blocks": 9}, {}, "weights", 12),
        ({"scale_dtype": "float16"}, {}, "weights", 0),
        ({"dtype": "float16", "scale_dtype": None}, {}, "weights", 0),
        ({}, {}, "other weights", 0),
        ({}, {"rank": 1}, "weights", 0),
        ({}, {"tensor_parallel_size": 4}, "weights", 0),
    ],
)
def test_after_a_restart_only_the_same_model_hits(
    device, tmp_path, layout_changes, tier_changes, identity, hit
):
    def tiers(**changes):
        return settings("disk", tmp_path) | {"tensor_parallel_size": 2} | changes

    with Engine(small_layout(4), device, tiers=tiers()) as engine:
        engine.run(prompt(1, 13))
    layout = dataclasses.replace(small_layout(4), **layout_changes)
    with Engine(layout, device, tiers=tiers(**tier_changes), identity=identity) as engine:
        assert engine.run(prompt(1, 13)).disk_tokens == hit
        assert engine.manager.stats().load_errors == 0


def test_tiers_refuse_a_rebuilt_cache():
    """Their swaps would go on moving the old tensors."""
    with Engine(small_layout(4), tiers={"num_host_blocks": 4}) as engine:
        engine.cache.clear()
        engine.cache.allocate()
        with pytest.raises(RuntimeError, match="needs new tiers"):
            engine.tiers.wait(0)


def test_a_manager_that_is_dropped_frees_the_tensors_without_the_garbage_collector():
    engine = Engine(small_layout(8), tiers={"num_host_blocks": 4})
    engine.run(prompt(1, 9))
    tensor = weakref.ref(engine.cache[0].k_cache)
    del engine
    assert tensor() is None
