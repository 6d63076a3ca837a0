"""What slow and faulty stores do to the manager's callers: run this file with `pytest -s`."""

import itertools
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from fd_ops.cache import CacheLayout, CacheManager, CacheTiers, DiskStore, KVCache
from tests.cache.engine import Engine, Request, motley_layout, prompt, serve
from tests.cache.tier_setups import MemoryStore, held
from tests.transfer.helpers import eventually

LIMIT_MS = 50
LAYOUT = CacheLayout(num_layers=1, num_blocks=256, num_kv_heads=1, head_dim=64, block_size=16)


class Timed:
    """A manager that notes its longest call."""

    def __init__(self, manager):
        self._manager, self.longest_ms, self.calls = manager, 0, 0

    def __getattr__(self, name):
        def call(*args, **kwargs):
            started = time.perf_counter()
            result = getattr(self._manager, name)(*args, **kwargs)
            self.longest_ms = max(self.longest_ms, 1e3 * (time.perf_counter() - started))
            self.calls += 1
            return result

        return call


class SlowStore:
    """It has most blocks. Each call takes `delay` seconds, or for ever."""

    tier = "remote"

    def __init__(self, delay):
        self.delay, self.ended = delay, threading.Event()

    def contains(self, keys):
        self.ended.wait(self.delay)
        return [key[0] > 15 for key in keys]

    def get(self, keys, buffers):
        self.ended.wait(self.delay)
        return len(keys)

    def put(self, keys, buffers):
        self.ended.wait(self.delay)

    def close(self):
        pass


def rss_mib():
    return psutil.Process().memory_info().rss / 2**20


@pytest.mark.parametrize("delay", [1, None], ids=["one second", "never"])
def test_other_threads_go_on(benchmark, delay):
    """Two threads make blocking calls. A third serves prefetched requests, and is timed."""
    store, seconds = SlowStore(delay), 0.1 if benchmark.disabled else 10
    tiers = CacheTiers(KVCache(LAYOUT, framework="numpy"), stores=[store])
    manager = CacheManager.from_layout(LAYOUT, identity="m", tiers=tiers, eviction="lru")
    timed, names = Timed(manager), itertools.count()

    def blocking():
        while not store.ended.wait(0.01):
            serve(manager, prompt(next(names), 100))

    def serve_for(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            tokens = prompt(next(names), 200)
            serve(timed, tokens, range(20), prefetched=timed.prefetch(tokens, timeout=0.05))
            time.sleep(0.002)  # the forward pass
        return rss_mib()

    with tiers, ThreadPoolExecutor(2) as threads:
        others = [threads.submit(blocking) for _ in range(2)]
        try:
            early, late = benchmark.pedantic(lambda: [*map(serve_for, [seconds] * 2)], rounds=1)
        finally:
            store.ended.set()
    assert not any(other.exception() for other in others)
    print(
        f"\nlongest of {timed.calls:,} calls: {timed.longest_ms:.1f} ms; {early:.0f} MiB after "
        f"{seconds} s, {late:.0f} MiB after {2 * seconds} s; {manager.stats().save_errors:,} "
        "blocks not saved"
    )
    assert benchmark.disabled or (timed.longest_ms < LIMIT_MS and late - early < 8)


def test_no_request_waits_for_a_sweep(benchmark, tmp_path):
    count, size = 300 if benchmark.disabled else 200_000, LAYOUT.block_bytes + 56
    for number in range(count):
        folder = tmp_path / "fd-ops-blocks-v1" / f"{number % 256:02x}"
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / f"{number}.kv", "wb") as file:
            file.truncate(size)
    DiskStore(tmp_path, 2 * count * size)  # which counts them
    store = DiskStore(tmp_path, (count + 100) * size)
    with CacheTiers(KVCache(LAYOUT, framework="numpy"), stores=[store]) as tiers:
        timed = Timed(CacheManager.from_layout(LAYOUT, identity="m", tiers=tiers))

        def requests():
            for name in range(120 if benchmark.disabled else 300):
                serve(timed, prompt(name, 17))
                time.sleep(0.01)

        benchmark.pedantic(requests, rounds=1)
    print(f"\nlongest call beside a sweep of {count:,} files: {timed.longest_ms:.1f} ms")
    assert timed.stats().save_errors == 0
    assert benchmark.disabled or timed.longest_ms < LIMIT_MS


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
def test_reset_makes_no_long_pause(benchmark, eviction):
    count = 10 if benchmark.disabled else 1000
    manager = CacheManager(1000 * count, 16, eviction=eviction)
    for name in range(count):
        serve(manager, np.full(16_000, name))
    timed = Timed(manager)
    benchmark.pedantic(timed.reset, ["v2"], rounds=1)
    reset_ms, timed.longest_ms = timed.longest_ms, 0
    assert manager.usage().free == 1000 * count
    for name in range(count // 10):
        assert serve(timed, np.full(16_000, name)).cached_tokens == 0
    print(f"\n{eviction}: reset {reset_ms:.1f} ms, longest later call {timed.longest_ms:.1f} ms")
    assert benchmark.disabled or max(reset_ms, timed.longest_ms) < LIMIT_MS


class Faulty:
    """Now and then a call raises, lags, outlasts the timeout, or fills its buffers with junk."""

    def __init__(self, store, timeout):
        self.tier, self.close = store.tier, store.close
        self.store, self.timeout, self.faults = store, timeout, Counter()
        self._rng = random.Random(0)

    def _fault(self):
        weights = {"none": 945, "error": 20, "lag": 20, "junk": 14, "hang": 1}
        (fault,) = self._rng.choices(list(weights), list(weights.values()))
        self.faults[fault] += 1
        if fault == "error":
            raise OSError("injected")
        time.sleep({"lag": 0.1, "hang": 1.5}.get(fault, 0) * self.timeout)
        return fault

    def contains(self, keys):
        self._fault()
        return self.store.contains(keys)

    def get(self, keys, buffers):
        if self._fault() != "junk":
            return self.store.get(keys, buffers)
        count = self.store.get(keys[: len(keys) // 2], buffers[: len(keys) // 2])
        for buffer in buffers[count:]:
            buffer[:] = 0x5A
        return count

    def put(self, keys, buffers):
        self._fault()
        self.store.put(keys, buffers)


def one_request(engine, rng):
    """The engine checks every entry that a step reads."""
    manager, salt = engine.manager, rng.choice("ab")
    tokens = [t for _ in range(rng.randint(1, 4)) for t in prompt(rng.randrange(4), 7)]
    prefetch = None
    if rng.random() < 0.5:
        prefetch = manager.prefetch(tokens, cache_salt=salt, timeout=rng.choice([0.002, 0.2]))
        prefetch.wait()
    lease = manager.match(tokens, cache_salt=salt, prefetched=prefetch)
    request = Request(tokens, (), (engine.identity, salt), lease)
    if rng.random() < 0.1:
        manager.cut(lease, rng.randrange(len(tokens)))
    for _ in range(rng.randrange(7)):
        if lease.computed_tokens == len(tokens):
            engine.append(request, [rng.randrange(2)])
        if not engine.allocate(request, end := lease.step_end(len(tokens))):
            break
        if (end := lease.step_end(end)) and engine.allocate(request, end):  # the hit may be shorter
            engine.forward(request, end)
    if lease.computed_tokens == len(tokens):
        decode_in_batches(engine, request, [rng.randrange(2) for _ in range(rng.randrange(10))])
    manager.release(lease)


def decode_in_batches(engine, request, tokens):
    batch = None
    for token in tokens:
        batch, starved = engine.manager.advance({request.lease: token}, reuse=batch)
        if starved:
            return
        request.tokens.append(token)
        engine.write_batch([request], batch)


def test_soak(benchmark, request, tmp_path):
    timeout, end = 0.5, time.monotonic() + request.config.getoption("soak", 3)
    stores = [Faulty(s, timeout) for s in (DiskStore(tmp_path, 100_000), MemoryStore())]
    tiers = {"num_host_blocks": 8, "stores": stores, "store_timeout": timeout}
    engine = Engine(motley_layout().fit(200_000), tiers=tiers, eviction="adaptive")

    def work(seed):
        rng = random.Random(seed)
        while time.monotonic() < end:
            one_request(engine, rng)
            if rng.random() < 0.02 and (path := next(tmp_path.glob("*/??/*.kv"), None)):
                with open(path, "ab") as file:
                    os.truncate(file.fileno(), 60)

    with engine, ThreadPoolExecutor(8) as threads:
        benchmark.pedantic(lambda: list(threads.map(work, range(8))), rounds=1)
        engine.tiers.flush()
        savers = [saver for mover in engine.tiers._movers.values() for saver in mover._savers]
        eventually(lambda: all(sorted(s._free) == list(range(s._num_slots)) for s in savers))
        assert not held(engine)
        engine.evict_all()  # which needs all the memory
    stats = engine.manager.stats()
    print(f"\n{stats}\nfaults: {stores[0].faults + stores[1].faults}")
    assert stats.lookups
