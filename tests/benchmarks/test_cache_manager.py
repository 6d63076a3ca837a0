"""The manager's cost, and the tiers' time to first token: run this file with `pytest -s`."""

import gc
import itertools
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from fd_ops.cache import CacheLayout, CacheManager, ChunkRule, EventFeed, LayerGroup, WindowRule
from tests.cache.engine import Engine, compute, serve, small_layout, state_group
from tests.cache.tier_setups import MemoryStore, StallingStore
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


def layout_of(kind, num_blocks, num_tail_blocks):
    page = dict(num_kv_heads=1, head_dim=64, block_size=BLOCK_SIZE, num_blocks=num_blocks)
    full = LayerGroup(name="model", layers=[0], **page)
    tail = replace(full, name="tail", layers=[1], num_blocks=num_tail_blocks)
    state = state_group([1], rows=255, num_blocks=num_tail_blocks // 8)  # four blocks large
    tails = {
        "window": replace(tail, rule=WindowRule(512)),
        "chunk": replace(tail, rule=ChunkRule(512)),
        "state": replace(state, block_size=BLOCK_SIZE),
    }
    layout = CacheLayout.from_groups([full, *(tails[name] for name in tails if name in kind)])
    return layout.fit(layout.nbytes) if "one budget" in kind else layout


@pytest.fixture
def capacity(benchmark):
    """Walking the test process's own objects takes a full collection over 100 ms."""
    gc.collect()
    gc.freeze()
    yield 2000 if benchmark.disabled else 10**6
    gc.unfreeze()


class Pauses:
    """The longest of each call, by the wall clock, so that waits for other threads count too."""

    def __init__(self, manager, prompts, salts=(None,), step=1 << 20):
        self.manager, self.prompts, self.longest = manager, prompts, Counter()
        self.salts, self.step = itertools.cycle(salts), step

    def timed(self, call, *arguments, **options):
        started = time.perf_counter()
        result = call(*arguments, **options)
        milliseconds = 1e3 * (time.perf_counter() - started)
        self.longest[call.__name__] = max(self.longest[call.__name__], milliseconds)
        return result

    def serve_until(self, done):
        manager, timed = self.manager, self.timed
        while not done():
            lease = timed(manager.match, tokens := next(self.prompts), cache_salt=next(self.salts))
            while lease.computed_tokens < len(tokens):
                end = lease.step_end(min(len(tokens), lease.computed_tokens + self.step))
                timed(manager.allocate, lease, end)
                timed(manager.commit, lease, end)
            timed(manager.release, lease)

    def serve_during(self, call, *arguments):
        with ThreadPoolExecutor(1) as thread:
            self.serve_until((job := thread.submit(call, *arguments)).done)
        job.result()

    def evict(self, count):
        self.serve_until(lambda: self.manager.stats().evicted_blocks > count)

    def check(self, benchmark, scenario):
        """Then the cache is collected, reset to the same identity, and partly filled again."""

        def measure():
            scenario()
            self.timed(gc.collect)
            wanted = self.manager.usage(group="model").cached // 10
            self.timed(self.manager.reset, "weights")
            self.serve_until(lambda: self.manager.usage(group="model").cached > wanted)

        benchmark.pedantic(measure, rounds=1)
        benchmark.extra_info["longest_ms"] = self.longest
        times = ", ".join(f"{call} {ms:.1f} ms" for call, ms in self.longest.items())
        print(f"\n{benchmark.name}: {times}")
        assert benchmark.disabled or max(self.longest.values()) < 50


@pytest.mark.parametrize("kind", ["lru", "adaptive", "adaptive, state, one budget"])
def test_no_call_pauses_at_a_million_blocks(benchmark, capacity, kind):
    layout = layout_of(kind, capacity, capacity // 10)
    manager = CacheManager.from_layout(layout, eviction=kind.split(",")[0])
    pauses = Pauses(manager, conversations(capacity))
    pauses.check(benchmark, lambda: pauses.evict(capacity))


def test_a_million_requests_of_one_block(benchmark, capacity):
    prompts = (np.full(BLOCK_SIZE, name, np.int32) for name in itertools.count())
    pauses = Pauses(CacheManager(capacity, BLOCK_SIZE), prompts)
    pauses.check(benchmark, lambda: pauses.evict(capacity // 20))


def test_a_million_blocks_with_a_follower_that_asks_for_them_again(benchmark, capacity):
    feed = EventFeed(len)
    manager = CacheManager(capacity, BLOCK_SIZE, eviction="lru", events=feed)
    pauses = Pauses(manager, conversations(capacity))

    def scenario():
        pauses.evict(capacity // 2)
        assert feed.flush(600)
        pauses.timed(feed.resend)
        pauses.serve_during(feed.flush, 600)

    pauses.check(benchmark, scenario)


def test_a_million_blocks_with_a_follower_that_hangs(benchmark, capacity):
    gate = threading.Event()
    feed = EventFeed(lambda _: gate.wait())
    manager = CacheManager(capacity, BLOCK_SIZE, eviction="lru", events=feed)
    pauses = Pauses(manager, conversations(capacity))
    try:
        pauses.check(benchmark, lambda: pauses.evict(3 * capacity))
    finally:
        gate.set()
    assert feed.flush(600)


class ForgetfulStore(MemoryStore):
    def put(self, keys, buffers):
        pass


def test_a_million_blocks_with_a_store(benchmark, capacity):
    """The prompts after the reset have the keys of blocks that are not freed yet."""
    layout = small_layout(capacity, num_layers=1, block_size=BLOCK_SIZE)
    with Engine(layout, tiers={"stores": [ForgetfulStore()]}) as engine:
        pauses = Pauses(engine.manager, conversations(capacity))

        def scenario():
            pauses.evict(0)
            pauses.prompts = conversations(capacity)

        pauses.check(benchmark, scenario)


class HungStore(StallingStore):
    def purge(self, salt_id):
        pass


@pytest.mark.parametrize("traffic", ["whole prompts", "salted, block by block"])
def test_a_million_blocks_that_wait_for_a_hung_store(benchmark, capacity, traffic):
    """Most of the cache waits. Then a tenant is purged, and the store is given up."""
    store = HungStore()
    store.stall("put")
    layout = small_layout(capacity, num_layers=1, block_size=BLOCK_SIZE)
    with Engine(layout, tiers={"stores": [store], "store_timeout": 3600}) as engine:
        manager, (writes,) = engine.manager, engine.tiers._stores.writes
        options = dict(salts="abb", step=BLOCK_SIZE) if "salted" in traffic else {}
        pauses = Pauses(manager, conversations(capacity), **options)

        def scenario():
            # The put that hangs must have none of the tenant's blocks, or the purge would raise.
            pauses.serve_until(lambda: manager.usage().cached)
            assert store.entered.wait(60)
            pauses.serve_until(lambda: manager.usage().free < capacity // 5)
            pauses.timed(gc.collect)
            pauses.serve_during(manager.purge, "b")
            pauses.serve_until(lambda: manager.usage().free < capacity // 5)
            writes.timeout, first_put = 0.01, store._resumed
            store.stall("put")
            first_put.set()  # the next one has the short time limit
            pauses.serve_during(engine.tiers.flush)
            assert manager.stats().save_errors > capacity // 2

        try:
            pauses.check(benchmark, scenario)
        finally:
            store.resume()


class Decoding:
    """Requests of different lengths near `context`."""

    def __init__(self, manager, context, count, one_prefix):
        self.manager, self.leases, self.batch = manager, [], None
        for number in range(count):
            tokens = np.full(context + number % BLOCK_SIZE, context + number, np.int32)
            if one_prefix:
                tokens[: context - 2 * BLOCK_SIZE] = context
            self.leases.append(manager.match(tokens))
            compute(manager, self.leases[-1], len(tokens), step=4096)

    def batched(self):
        self.batch, starved = self.manager.advance(dict.fromkeys(self.leases, 7), reuse=self.batch)
        assert not starved

    def single(self):
        manager, ends = self.manager, {}
        for lease in self.leases:
            manager.append(lease, [7])
            ends[lease] = lease.computed_tokens + 1
            assert manager.allocate(lease, ends[lease])
        self.batch = manager.batch(ends, reuse=self.batch)
        for lease, end in ends.items():
            manager.commit(lease, end)

    def milliseconds(self, calls):
        """Of CPU time for a step, over as many as give every request a new block."""
        started = time.process_time()
        for _ in range(BLOCK_SIZE):
            getattr(self, calls)()
        return 1e3 * (time.process_time() - started) / BLOCK_SIZE


def decoding(kind, contexts, count):
    """So many requests for each context, in one cache that has to evict for each new block."""
    blocks = count * sum(context // BLOCK_SIZE + 64 for context in contexts)
    manager = CacheManager.from_layout(layout_of(kind, blocks, 64 * count * len(contexts)))
    runs = [Decoding(manager, context, count, "one prefix" in kind) for context in contexts]
    names = itertools.count(-1, -1)
    while free := manager.usage(group="model").free:
        serve(manager, np.full(min(free, 4 * TURN_BLOCKS) * BLOCK_SIZE, next(names), np.int32))
    return runs


KINDS = ["full", "window", "chunk", "state", "window, one budget", "state, one budget"]


@pytest.mark.parametrize("kind", [*KINDS, "window, one prefix", "state, one budget, one prefix"])
def test_a_decode_step_costs_the_same_at_any_length(benchmark, kind):
    """A larger cache costs more at any length, so the two lengths are compared in the same one."""
    contexts, count, turns = ((64, 256), 4, 1) if benchmark.disabled else ((1024, 65536), 512, 9)
    runs = decoding(kind, contexts[:1], count) + decoding(kind, contexts, count)

    def measure():
        rounds = {
            calls: [[run.milliseconds(calls) for run in runs] for _ in range(turns)]
            for calls in ("single", "batched")
        }
        return {calls: np.median(times, axis=0).tolist() for calls, times in rounds.items()}

    costs = benchmark.pedantic(measure, rounds=1)
    benchmark.extra_info["milliseconds_per_step"] = costs
    for calls, (small, short, long) in costs.items():
        times = f"{short:.2f} ms at 1k tokens, {long:.2f} at 64k; {small:.2f} in a cache for 1k"
        print(f"\n{kind}, {calls}: {times}", end="")
    if not benchmark.disabled:
        assert all(long < 1.3 * short for _, short, long in costs.values())
        assert max(costs["batched"]) < 0.5
        assert all(np.divide(costs["single"], costs["batched"]) > 8)


def test_a_store_that_is_set_aside_slows_no_step(benchmark, capacity):
    store, (context, count) = StallingStore(), (64, 4) if benchmark.disabled else (1024, 512)
    store.stall("contains")
    layout = small_layout(capacity, num_layers=1, block_size=BLOCK_SIZE)
    with Engine(layout, tiers={"stores": [store], "store_timeout": 0.01}) as engine:
        run = Decoding(engine.manager, context, count, one_prefix=False)
        engine.tiers.flush()
        cost = np.median(
            benchmark.pedantic(lambda: [run.milliseconds("batched") for _ in range(9)])
        )
        store.resume()
    print(f"\n{cost:.2f} ms for a step, with {capacity:,} blocks")
    assert engine.manager.stats().save_errors > 0
    assert benchmark.disabled or cost < 0.5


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
