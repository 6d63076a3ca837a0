"""The manager's cost, and the tiers' time to first token: run this file with `pytest -s`."""

import itertools
import time

import numpy as np
import pytest

from fd_ops.cache import CacheManager
from tests.cache.engine import serve
from tests.runner.tier_runs import from_each_tier, smollm2_prompts

BLOCK_SIZE, TURN_BLOCKS = 16, 32
REQUESTS, TURNS = 3000, 20


def conversations(capacity):
    """Each request repeats a recent one and adds a turn, or starts anew."""
    rng, names = np.random.default_rng(0), itertools.count()
    recent = [[] for _ in range(capacity // (8 * TURN_BLOCKS))]
    while True:
        turns = recent[rng.integers(len(recent))]
        if len(turns) == 3:
            turns.clear()
        turns.append(next(names))
        yield np.repeat(np.array(turns, np.int32), TURN_BLOCKS * BLOCK_SIZE)


def costs_in_turns(capacity, eviction):
    """CPU microseconds a block for match, allocate, commit and release, once the cache is full."""
    manager = CacheManager(capacity, BLOCK_SIZE, eviction=eviction)
    prompts = conversations(capacity)
    while manager.usage().free > TURN_BLOCKS:
        serve(manager, next(prompts))
    # Long enough to include the periodic work of the policy, whose period grows with the cache.
    for _ in range(TURNS):
        batch = list(itertools.islice(prompts, max(REQUESTS, capacity // 100) // TURNS))
        started = time.process_time()
        for tokens in batch:
            serve(manager, tokens)
        yield 1e6 * (time.process_time() - started) * BLOCK_SIZE / sum(map(len, batch))


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
def test_cost_per_block_is_flat(benchmark, eviction):
    sizes = (10**4,) if benchmark.disabled else (10**4, 10**5, 10**6)

    def measure():
        turns = list(zip(*(costs_in_turns(size, eviction) for size in sizes), strict=True))
        return dict(zip(sizes, np.mean(turns, axis=0).tolist(), strict=True))

    costs = benchmark.pedantic(measure, rounds=1)
    benchmark.extra_info["microseconds_per_block"] = costs
    print(f"\n{eviction}:", ", ".join(f"{size:,} blocks {us:.1f} us" for size, us in costs.items()))
    assert benchmark.disabled or costs[10**6] < 1.5 * costs[10**4]


def first_tokens(benchmark, *arguments):
    results = benchmark.pedantic(from_each_tier, arguments, rounds=1)
    times = {tier: 1e3 * result.time_to_first_token_s for tier, result in results.items()}
    benchmark.extra_info["time_to_first_token_ms"] = times
    print("\ntime to first token:", ", ".join(f"{tier} {ms:.1f} ms" for tier, ms in times.items()))
    return results, times


@pytest.mark.hub
@pytest.mark.parametrize("cache", ["bf16", "block_wise_fp8"])
def test_smollm2_first_token(benchmark, device, cache, tmp_path):
    options = ["task=generate", "model=smollm2-135m", f"device={device.kind}", "framework=torch"]
    options += [f"cache={cache}", "workload.max_new_tokens=24", "deterministic=true"]
    length, blocks = (70, 2) if benchmark.disabled else (1000, 16)
    results, times = first_tokens(benchmark, options, *smollm2_prompts(length), blocks, tmp_path)
    assert all(result.token_ids == results["off"].token_ids for result in results.values())
    assert benchmark.disabled or max(times, key=times.get) == "off"


@pytest.mark.cuda
@pytest.mark.parametrize("cache", ["bf16", "block_wise_fp8"])
def test_llama_replay_first_token(benchmark, cache, tmp_path_factory):
    """Replay has no weights, so `off` is only attention: read the tiers against `device`."""
    options = ["model=llama-3.1-8b", "device=cuda", "framework=torch", f"cache={cache}"]
    options += ["workload.max_new_tokens=1", "task.check_layers=1", "task.check_every=3"]
    run = options, [1] * 8190, [*range(8190)], 128
    from_each_tier(*run, tmp_path_factory.mktemp("warm-up"))  # a kernel is loaded at its first use
    _, times = first_tokens(benchmark, *run, tmp_path_factory.mktemp("timed"))
    assert benchmark.disabled or times["device"] < times["off"]
