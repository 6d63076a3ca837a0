"""Eviction on the real traffic of `--chat-trace` and `--agent-trace`. Run it with `pytest -s`."""

import json
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from xopen import xopen

from fd_ops.cache import CacheManager
from runner.config.load import load_config
from runner.tasks import run_task
from tests.cache.engine import serve

BLOCK_SIZE = 512  # of the traces' ids
# By blocks: the least multiple of LRU's hits that `adaptive` must reach.
TARGETS = {
    "chat": {1000: 1.71, 3000: 1.97, 10_000: 1.09, 30_000: 1.0},
    "agent": {2000: 1.8, 4000: 1.2, 8000: 1.0},
}


def path_of(config, name):
    return config.getoption(f"{name}_trace") or pytest.skip(f"needs --{name}-trace")


def rows_of(path):
    with xopen(path) as lines:
        return list(map(json.loads, lines))


def capacity(path, sizes, eviction="adaptive", block_size=BLOCK_SIZE):
    """The runner's hit ratio at each size. Its clock follows the timestamps."""
    options = ["task=capacity", "task.ceiling=false", "workload=file", f"workload.path='{path}'"]
    options += [f"task.num_blocks={list(sizes)}", f"cache.block_size={block_size}"]
    result = run_task(load_config([*options, f"cache.eviction={eviction}"]))
    return np.array([point.hit_token_ratio for point in result.sizes])


def replay(rows, num_blocks, eviction="adaptive", timed=True):
    """The bare manager's hit ratio, on the timestamps or on the default clock."""
    row = rows[0]
    options = {"clock": lambda: row["timestamp"] / 1000} if timed else {}
    manager = CacheManager(num_blocks, BLOCK_SIZE, eviction=eviction, **options)
    for row in rows:
        serve(manager, np.int32(row["hash_ids"]).repeat(BLOCK_SIZE)[: row["input_length"]])
    return manager.stats().hit_token_ratio


def gains(title, sizes, lru, adaptive):
    for size, theirs, ours in zip(sizes, lru, adaptive, strict=True):
        print(f"\n{title}, {size:,} blocks: lru {theirs:.4f}, adaptive {ours:.4f}", end="")
        print(f" ({ours / theirs:.3f}x)", end="")
    return np.divide(adaptive, lru)


@pytest.mark.parametrize("name", TARGETS)
def test_adaptive_beside_lru(pytestconfig, name):
    path, targets = path_of(pytestconfig, name), TARGETS[name]
    ratios = (capacity(path, targets, eviction) for eviction in ("lru", "adaptive"))
    assert all(gains(name, targets, *ratios) >= list(targets.values()))


def test_a_cache_that_holds_nearly_all_loses_nothing(pytestconfig):
    """One long prompt that hits or misses is 0.2% of the hits."""
    path, sizes = path_of(pytestconfig, "chat"), (33_000, 35_000, 36_000, 37_000, 40_000, 50_000)
    ratios = (capacity(path, sizes, eviction) for eviction in ("lru", "adaptive"))
    ample = gains("chat", sizes, *ratios)
    assert ample.min() > 0.995 and ample.mean() > 0.999


@pytest.mark.parametrize("name", TARGETS)
def test_a_replay_at_full_speed_loses_little(pytestconfig, name):
    """The default clock then tells only how fast this machine is."""
    rows, targets = rows_of(path_of(pytestconfig, name)), TARGETS[name]
    ratios = ([replay(rows, size, e, timed=False) for size in targets] for e in ("lru", "adaptive"))
    least = 0.98 * np.array(list(targets.values()))
    assert all(gains(f"{name} at full speed", targets, *ratios) >= least)


@pytest.mark.parametrize(("num_blocks", "least"), [(375, 1.6), (1000, 1.1)])
def test_an_eighth_of_the_conversations_is_enough_to_learn_from(pytestconfig, num_blocks, least):
    rows = rows_of(path_of(pytestconfig, "chat"))
    shares = [[row for row in rows if row["hash_ids"][:2][-1] % 8 == n] for n in range(8)]
    ratios = ([np.mean([replay(s, num_blocks, e) for s in shares])] for e in ("lru", "adaptive"))
    assert gains("chat in eighths", [num_blocks], *ratios) >= least


def peak_gib(path, block_size):
    capacity(path, [10_000 * BLOCK_SIZE // block_size], block_size=block_size)
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


@pytest.mark.parametrize(("block_size", "limit_s"), [(512, 15), (64, 60)])
def test_cost_of_the_whole_chat_trace(benchmark, pytestconfig, block_size, limit_s):
    path, started = path_of(pytestconfig, "chat"), time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        gib = benchmark.pedantic(process.submit(peak_gib, path, block_size).result, rounds=1)
    seconds = time.perf_counter() - started
    print(f"\nblocks of {block_size}: {seconds:.1f} s, {gib:.2f} GiB")
    assert benchmark.disabled or (seconds < limit_s and gib < 2)
