"""A cache that is larger than what `reset` frees at once."""

import math

import pytest

from fd_ops.cache.manager.pools import leftovers

from .engine import Engine, mixed_layout, prompt, serve
from .follower import Follower
from .tier_setups import LAYOUTS, MemoryStore, held


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("identity", ["weights", "new weights"])
@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
def test_it_is_empty_at_once_and_all_its_room_can_be_used(layout, identity, eviction, monkeypatch):
    monkeypatch.setattr(leftovers, "_STEP", 1)
    with Engine(layout, tiers={"num_host_blocks": 8}, eviction=eviction) as engine:
        manager = engine.manager
        for name in range(12):
            engine.run(prompt(name, 13))
        running = engine.match(prompt(11, 13))
        engine.compute(running)
        manager.reset(identity)
        assert any(pool.device.index for pool in manager._pools.values())
        engine.identity = "whatever they are called, the weights have changed"
        engine.answer(running, [1, 2, 3, 4])
        manager.release(running.lease)
        for group in layout.groups:
            for tier in ("device", "host"):
                usage = manager.usage(tier, group=group.name)
                assert usage.free == usage.capacity
        hits = [engine.run(prompt(name, 13)).cached_tokens for name in (11, 10, 11, 10)]
        assert hits == [0, 0, 12, 12]
        engine.evict_all()
        assert not held(engine)


def test_what_a_slab_has_gained_since_is_evicted_as_usual_when_it_changes_groups(monkeypatch):
    monkeypatch.setattr(leftovers.Leftovers, "free", lambda *_: None)  # as in a large cache
    with Engine(mixed_layout().fit(50_000), tiers={"num_host_blocks": 8}) as engine:
        manager, pool = engine.manager, engine.manager._pools["full"]
        serve(manager, prompt(0, 9))
        manager.reset("new weights")
        serve(manager, prompt(1, 13))
        pool.device.surrender(pool.device.lightest(pool.capacity))
        stats = manager.stats()
        assert (stats.evicted_blocks, stats.swapped_out_blocks) == (3, 3)
        assert manager.peek(prompt(1, 13)).host_tokens == 12


@pytest.mark.parametrize("identities", [["weights"], ["new weights", "weights"]])
def test_with_stores_an_earlier_identity_finds_nothing_in_memory(identities, monkeypatch):
    monkeypatch.setattr(leftovers, "_STEP", 1)
    with Engine(
        LAYOUTS["dense"], tiers={"num_host_blocks": 8, "stores": [MemoryStore()]}
    ) as engine:
        for name in range(7):
            engine.run(prompt(name, 13))
        engine.tiers.flush()
        for identity in identities:
            engine.manager.reset(identity)
        assert engine.manager._pools["model"].device.index
        assert [engine.manager.peek(prompt(n, 13)).remote_tokens for n in range(7)] == [12] * 7


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_blocks_that_take_the_keys_of_leftovers_stay_cached_and_have_events(layout, monkeypatch):
    monkeypatch.setattr(leftovers, "_STEP", 1)
    follower, tiers = Follower(), {"num_host_blocks": 8, "stores": [MemoryStore()]}
    with Engine(layout, tiers=tiers, events=follower.feed) as engine:
        manager, pools = engine.manager, engine.manager._pools
        for _ in range(2):
            manager.reset("weights")
            request = engine.match(prompt(0, 5))
            engine.compute(request)
            engine.answer(request, [1, 2, 3, 4])
            manager.release(request.lease)
        for pool in pools.values():
            pool._left_on_device.free(math.inf)
        assert manager.peek(request.tokens).device_tokens == 8
        follower.catch_up()
        assert set(follower.blocks) == {
            (name, "device", key)
            for name, pool in pools.items()
            for key in pool.device.index.as_dict()
        }
