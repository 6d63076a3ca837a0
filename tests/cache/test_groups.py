"""Groups with different pages and rules in one manager. Blocks have 4 tokens, and windows 6."""

import pickle
from dataclasses import asdict, replace

import pytest

from fd_ops.cache import (
    Allocation,
    CacheLayout,
    CacheManager,
    CacheTiers,
    ChunkRule,
    FullRule,
    KVCache,
    Lookup,
    StopReason,
    Usage,
    WindowRule,
)

from .engine import Engine, mixed_layout, prompt, serve, small_layout
from .tier_setups import TIERS, MemoryStore, push_down, settings


def manager_of(**blocks):
    return CacheManager.from_layout(mixed_layout(**blocks), eviction="lru")


def held(manager):
    return {group: manager.usage(group=group).held for group in ("full", "window")}


def test_a_uniform_layout_has_the_groups_model_and_draft():
    manager = CacheManager.from_layout(small_layout(4, num_draft_layers=1))
    allocation = manager.allocate(manager.match(prompt(1, 5)), 5)
    assert allocation == Allocation(block_ids=(0, 1), draft_block_ids=(0, 1))
    assert Allocation(**asdict(allocation)) == allocation
    assert allocation.block_tables == {"model": (0, 1), "draft": (0, 1)}
    assert allocation.block_copies == {}
    assert manager.usage("draft") == manager.usage(group="draft") == manager.usage()


def test_what_needs_a_single_group_says_so():
    manager = manager_of()
    allocation = manager.allocate(manager.match(prompt(1, 5)), 5)
    assert isinstance(allocation, Allocation)
    assert {allocation} == {pickle.loads(pickle.dumps(allocation))}
    for name in ("block_ids", "copies", "draft_block_ids", "draft_copies"):
        with pytest.raises(ValueError, match="the groups are full, window: use block_tables"):
            getattr(allocation, name)
    with pytest.raises(ValueError, match="full and window each have blocks of their own"):
        manager.usage()
    with pytest.raises(ValueError, match="group must be one of full, window, got 'model'"):
        manager.usage(group="model")


def test_blocks_behind_the_window_are_given_back_while_the_request_runs():
    manager = manager_of()
    lease = manager.match(prompt(1, 14))
    assert manager.allocate(lease, 14).block_tables["window"] == (0, 1, 2, 3)
    manager.commit(lease, 14)
    assert manager.usage(group="window") == Usage(capacity=8, free=4, cached=2, held=2)
    tables = manager.allocate(lease, 15).block_tables
    assert tables == {"full": (0, 1, 2, 3), "window": (-1, -1, 2, 3)}
    manager.release(lease)
    assert held(manager) == {"full": 0, "window": 0}


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
def test_a_long_sequence_runs_in_a_window_pool_of_three_blocks(eviction, caching):
    layout = mixed_layout(full=16, window=3)
    with Engine(layout, eviction=eviction) as engine:
        engine.manager = CacheManager.from_layout(
            layout, eviction=eviction, enable_prefix_caching=caching
        )
        request = engine.match(prompt(1, 60))
        for end in range(2, 61, 2):
            assert engine.allocate(request, end)
            engine.forward(request, end)
        engine.manager.release(request.lease)
        assert engine.manager.match(prompt(1, 61)).cached_tokens == (60 if caching else 0)


def test_a_hit_holds_only_the_window():
    manager = manager_of()
    serve(manager, prompt(1, 21))
    lease = manager.match(prompt(1, 22))
    assert lease.lookup == Lookup(device_tokens=20, stop=StopReason.LAST_TOKEN)
    assert held(manager) == {"full": 5, "window": 2}
    assert manager.allocate(lease, 22).block_tables["window"] == (-1, -1, -1, 3, 4, 5)


def test_a_hit_is_the_longest_length_at_which_every_group_can_resume():
    """Whichever blocks are lost, the search agrees with trying every length."""
    window, full = mixed_layout().groups
    chunk = replace(full, name="chunk", layers=[3], rule=ChunkRule(12))
    layout = CacheLayout.from_groups([window, replace(full, layers=[1]), chunk])
    manager = CacheManager.from_layout(layout, eviction="lru")
    for choice in range(1 << 10):
        serve(manager, prompt(choice, 21))
        keys = manager._chain(prompt(choice, 21), (), None, None).keys(20)
        lost = {"window": choice % 32, "chunk": choice // 32, "full": 16 * (choice % 3 == 0)}
        for name, bits in lost.items():
            pool = manager._pools[name].device
            pool.discard(pool.blocks_of([key for n, key in enumerate(keys) if bits >> n & 1]))
        want = max(
            length
            for length in range(0, 21, 4)
            if not any(
                lost[group.name] >> block & 1
                for group in layout.groups
                for block in range(group.rule.first_needed(length) // 4, length // 4)
            )
        )
        lease = manager.match(prompt(choice, 21))
        assert lease.cached_tokens == want, lost
        most = 16 if lost["full"] else 20
        stop = "no_checkpoint" if want < most else "last_token" if want == 20 else "never_seen"
        assert lease.lookup.stop == stop
        manager.release(lease)


def test_an_evicted_window_ends_a_hit_that_the_full_group_could_serve():
    manager = manager_of(full=16, window=4)
    serve(manager, prompt(1, 16))
    serve(manager, prompt(2, 16))
    assert manager.match(prompt(1, 17)).lookup == Lookup(stop=StopReason.EVICTED)
    assert held(manager) == {"full": 0, "window": 0}


def test_a_refusal_by_one_group_takes_nothing_from_another():
    manager = manager_of(full=8, window=2)
    lease = manager.match(prompt(1, 12))
    assert manager.allocate(lease, 12) is None
    assert held(manager) == {"full": 0, "window": 0}
    assert manager.allocate(lease, 8)


@pytest.mark.parametrize("tier", TIERS)
def test_every_group_comes_back_from_every_tier(device, tier, tmp_path):
    with Engine(mixed_layout(draft=8), device, tiers=settings(tier, tmp_path)) as engine:
        engine.run(prompt(1, 21))
        push_down(engine, tier)
        request = engine.match(prompt(1, 22))
        engine.finish(request)
        assert request.lease.lookup == Lookup(**{f"{tier}_tokens": 20}, stop=StopReason.LAST_TOKEN)
        gaps = {name: ids.count(-1) for name, ids in request.allocation.block_tables.items()}
        assert gaps == {"full": 0, "window": 3, "mtp": 0}
        assert engine.manager.stats().swapped_in_blocks == (5 + 2 + 5 if tier == "host" else 0)


@pytest.mark.parametrize("allocated", [False, True])
@pytest.mark.parametrize("tier", TIERS)
def test_a_cut_fetches_the_earlier_window(device, tier, allocated, tmp_path):
    with Engine(mixed_layout(), device, tiers=settings(tier, tmp_path)) as engine:
        engine.run(prompt(1, 13))
        engine.run(prompt(1, 21))
        push_down(engine, tier)
        request = engine.match(prompt(1, 22))
        if allocated:
            engine.manager.allocate(request.lease, 22)
        assert engine.manager.cut(request.lease, 10).cached_tokens == 10
        engine.finish(request)
        assert request.lease.cached_tokens == 10
        assert request.allocation.block_tables["window"].count(-1) == 1
        assert held(engine.manager) == {"full": 0, "window": 0}


def test_a_bad_stored_block_falls_back_to_an_earlier_window():
    store, layout = MemoryStore(), mixed_layout()
    with Engine(layout, tiers={"stores": [store]}) as engine:
        engine.run(prompt(1, 17))
        engine.run(prompt(1, 21))
    window_bytes = layout.group("window").block_bytes
    last = [key for key, block in store.blocks.items() if len(block) == window_bytes][-1]
    with Engine(layout, tiers={"stores": [store]}) as engine:
        request = engine.match(prompt(1, 22))
        assert request.lease.cached_tokens == 20
        del store.blocks[last]
        engine.finish(request)
        assert request.lease.lookup == Lookup(remote_tokens=16, stop=StopReason.LOAD_FAILED)
        assert engine.manager.stats().load_errors == 1


@pytest.mark.parametrize(("window", "hit"), [(6, 12), (7, 0)])
def test_stored_blocks_depend_on_the_rule(window, hit):
    store = MemoryStore()
    with Engine(mixed_layout(), tiers={"stores": [store]}) as engine:
        engine.run(prompt(1, 13))
    layout = mixed_layout(full=5, window=6, rule=WindowRule(window))
    with Engine(layout, tiers={"stores": [store]}) as engine:
        assert engine.run(prompt(1, 13)).remote_tokens == hit


def test_a_rule_that_answers_nonsense_is_named_and_nothing_stays_held():
    class Ahead(FullRule):
        def first_needed(self, num_tokens):
            return num_tokens + 4 * (num_tokens > 8)

    manager = manager_of(rule=Ahead())
    lease = manager.match(prompt(1, 9))
    manager.allocate(lease, 9)
    with pytest.raises(ValueError, match=r"Ahead\.first_needed\(\d+\) must be from 0 to"):
        manager.commit(lease, 9)
    manager.release(lease)
    assert held(manager) == {"full": 0, "window": 0}


def test_a_host_budget_covers_every_group():
    layout = mixed_layout(draft=2)
    with CacheTiers(KVCache(layout, framework="numpy"), host_bytes=10_000) as tiers:
        manager = CacheManager.from_layout(layout, tiers=tiers)
        blocks = {manager.usage("host", group=group.name).capacity for group in layout.groups}
        assert blocks == {10_000 // (1024 + 320 + 160)}


def test_tiers_refuse_a_manager_with_other_groups():
    with CacheTiers(KVCache(mixed_layout(), framework="numpy"), num_host_blocks=2) as tiers:
        with pytest.raises(ValueError, match=r"use CacheManager\.from_layout"):
            CacheManager(8, 4, tiers=tiers)
        with pytest.raises(ValueError, match=r"window 7.*window 6"):
            CacheManager.from_layout(mixed_layout(rule=WindowRule(7)), tiers=tiers)
        with pytest.raises(ValueError, match="is 9, but the tiers' cache has 8 in group 'window'"):
            CacheManager.from_layout(mixed_layout(window=9), tiers=tiers)
