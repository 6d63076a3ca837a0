"""One budget for all groups, with the shapes of real models. No tensors are allocated."""

import random
from dataclasses import replace

import numpy as np
import pytest

from fd_ops.cache import (
    CacheLayout,
    CacheManager,
    ChunkRule,
    LayerGroup,
    PageTensor,
    StateRule,
    WindowRule,
)
from fd_ops.cache.manager.eviction.lru import LruPolicy
from fd_ops.cache.manager.eviction.shared import SharedPolicy
from fd_ops.cache.manager.pools.pins import name_of

from .engine import Engine, compute, hybrid_layout, mixed_layout, prompt, serve


def attention(name, layers, num_kv_heads, head_dim, **options):
    page = dict(num_kv_heads=num_kv_heads, head_dim=head_dim, block_size=16)
    return LayerGroup(name=name, layers=layers, **page | options)


def windowed(full, window, size):
    """`full` and `window` are each a number of layers, KV heads and a head size."""
    first = attention("full", range(full[0]), *full[1:])
    layers = range(full[0], full[0] + window[0])
    second = attention("window", layers, *window[1:], rule=WindowRule(size))
    return CacheLayout.from_groups([first, second])


GPT_OSS = windowed((18, 8, 64), (18, 8, 64), 128)
GEMMA_4 = windowed((10, 4, 512), (50, 16, 256), 1024)
STEP = windowed((12, 8, 128), (33, 8, 128), 512)
DELTA = [PageTensor("conv", (8192, 3), "bfloat16"), PageTensor("ssm", (32, 128, 128), "float32")]
QWEN_3_5 = CacheLayout.from_groups(
    [
        attention("full", range(10), 2, 256),
        LayerGroup(
            name="state", layers=range(10, 40), rule=StateRule(), tensors=DELTA, block_size=16
        ),
    ]
)
GIB = 1 << 30


def held_bytes(manager, layout):
    return sum(manager.usage(group=g.name).held * g.block_bytes for g in layout.groups)


def test_a_long_gpt_oss_request_holds_about_half_of_what_full_layers_would():
    length, step = 128 << 10, 2048
    all_full = length * 36 * 2 * 8 * 64 * 2
    layout = GPT_OSS.fit(int(0.52 * all_full))
    manager = CacheManager.from_layout(layout)
    lease, peak = manager.match(np.arange(length)), 0
    for end in range(step, length + 1, step):
        assert manager.allocate(lease, end)
        peak = max(peak, held_bytes(manager, layout))
        manager.commit(lease, end)
    print(f"{peak / all_full:.2%} in a step, {held_bytes(manager, layout) / all_full:.2%} after it")
    assert 0.5 * all_full < held_bytes(manager, layout) < peak <= 0.52 * all_full


@pytest.mark.parametrize("layout", [GPT_OSS, GEMMA_4, STEP, QWEN_3_5])
def test_memory_follows_the_traffic(layout):
    """Short requests need mostly windows or states, and a long one mostly full blocks."""
    layout = layout.fit(2 * GIB)
    manager = CacheManager.from_layout(layout)
    longest = int(0.4 * layout.nbytes / layout.bytes_per_token)
    while manager.can_fit(longest + 512, 256):
        longest += 512
    for turn in range(2):
        leases = [manager.match(prompt(1000 * turn, 60))]
        while manager.allocate(leases[-1], 60):
            manager.commit(leases[-1], 60)
            leases.append(manager.match(prompt(1000 * turn + len(leases), 60)))
        assert held_bytes(manager, layout) > 0.93 * layout.nbytes
        for lease in leases:
            manager.release(lease)

        lease = manager.match(np.arange(longest) + 7 + turn)
        compute(manager, lease, longest, 256)
        assert held_bytes(manager, layout) > 0.75 * layout.nbytes
        manager.release(lease)


def test_uneven_numbers_of_layers_need_no_padding_layers():
    assert STEP.fit(GIB).padding == GEMMA_4.fit(GIB).padding == 0


def test_a_large_state_leaves_blocks_small():
    layout = QWEN_3_5.fit(4 * GIB)
    manager = CacheManager.from_layout(layout)
    compute(manager, lease := manager.match(prompt(1, 12)), 12)
    assert held_bytes(manager, layout) == layout.bytes_per_sequence + 16 * layout.bytes_per_token
    manager.release(lease)
    assert [serve(manager, prompt(2, 40)).cached_tokens for _ in range(2)] == [0, 32]


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
def test_blocks_that_windows_passed_through_do_not_push_out_prefixes(eviction):
    """The windows pass through four times the budget, but all that is worth keeping fits."""
    layout = GEMMA_4.fit(32 * GIB)
    manager = CacheManager.from_layout(layout, eviction=eviction)
    prompts = [np.arange(16_001) + 100_000 * number for number in range(10)]
    for tokens in prompts:
        compute(manager, lease := manager.match(tokens), len(tokens), 2048)
        manager.release(lease)
    assert [manager.peek(tokens).cached_tokens for tokens in prompts] == [16_000] * 10


@pytest.mark.parametrize("layout", [hybrid_layout(), mixed_layout()], ids=["states", "window"])
def test_a_full_cache_keeps_the_newest_requests_whole(layout):
    layout = layout.fit(200_000)
    manager = CacheManager.from_layout(layout, eviction="lru")
    for name in range(150):
        serve(manager, prompt(name, 41))
    hits = [manager.peek(prompt(name, 41)).cached_tokens for name in range(150)]
    each = sum((10, 2 - g.rule.stateful)[bool(g.rule.span)] * g.block_bytes for g in layout.groups)
    fitting = layout.nbytes // each
    assert hits.count(40) >= 0.8 * fitting
    assert set(hits[-(fitting // 2) :]) == {40}


def test_the_host_tier_is_one_budget_too(device):
    layout = hybrid_layout().fit(hybrid_layout().bytes_for(61))
    with Engine(layout, device, tiers={"host_bytes": 40_000}) as engine:
        for count, length, group in [(80, 5, "state"), (16, 61, "full")]:
            for name in range(count):
                engine.run(prompt(100 * length + name, length))
            cached = engine.manager.usage("host", group=group).cached
            assert 0.6 * 40_000 < cached * layout.group(group).block_bytes <= 40_000
            earlier = prompt(100 * length + count * 3 // 4 - 1, length)
            assert engine.run(earlier).host_tokens == length - 1


def test_a_sequence_runs_in_the_budget_that_is_said_to_fit():
    rng = random.Random(0)
    for _ in range(60):
        rule = rng.choice([WindowRule, ChunkRule])(rng.randint(2, 160))
        full, window = windowed(*[(rng.randint(1, 7), 1, 64) for _ in range(2)], 1).groups
        layout = CacheLayout.from_groups([full, replace(window, rule=rule)])
        length, step = rng.randint(1, 800), rng.choice([5, 16, 100])
        manager = CacheManager.from_layout(layout.fit(layout.bytes_for(length, step)))
        assert manager.can_fit(length, step) and not manager.can_fit(length + 1000, step)
        compute(manager, manager.match(prompt(1, length)), length, step)


def test_no_room_now_is_told_from_never():
    manager = CacheManager(4, 4)
    manager.allocate(first := manager.match(prompt(1, 5)), 5)
    assert manager.allocate(second := manager.match(prompt(2, 16)), 16) is None
    assert manager.can_fit(16) and not manager.can_fit(17)
    manager.release(first)
    assert manager.allocate(second, 16)


def test_a_sequence_that_is_in_its_own_way_runs_once_it_is_matched_again():
    """Its 8 cached full blocks took turns with another request's, and lie in 4 slabs of the 5."""
    full, window = windowed((1, 1, 64), (5, 1, 64), 1).groups
    layout = CacheLayout.from_groups([full, replace(window, rule=ChunkRule(16))])
    manager = CacheManager.from_layout(layout.fit(5 * window.block_bytes))
    leases = [manager.match(prompt(name, 148)) for name in (1, 2)]
    for end in range(16, 129, 16):
        for lease in leases:
            compute(manager, lease, end)
    for lease in leases:
        manager.release(lease)

    assert manager.can_fit(148, 10)
    compute(manager, lease := manager.match(prompt(1, 148)), 138)
    assert manager.allocate(lease, 148) is None
    manager.release(lease)
    compute(manager, manager.match(prompt(1, 148)), 148, 10)


@pytest.mark.parametrize("wrong", [None, b"short", bytes(32)])
def test_a_shared_policy_that_names_no_ranked_block_stops_the_manager(wrong):
    class Faulty(LruPolicy):
        def evict(self, count):
            return [wrong] * count

    manager = CacheManager.from_layout(mixed_layout().fit(50_000), eviction=Faulty)
    with pytest.raises(RuntimeError, match=r"policy's evict\(\d+\) must return"):
        for name in range(200):
            serve(manager, prompt(name, 8))
    assert manager.stopped


def test_messages_call_a_shared_policy_by_its_own_name():
    assert name_of(SharedPolicy(LruPolicy(4)).new_share(owner=None)) == "LruPolicy"
