"""Eviction on an hour of real chat traffic, which `--chat-trace` names. Run it with `pytest -s`."""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from runner.config.load import load_config
from runner.tasks import run_task

# By blocks of 512 tokens: LRU's hit ratio, and the least multiple of it that `adaptive` must reach.
TARGETS = {1000: (0.0459, 1.6), 3000: (0.0686, 1.6), 10_000: (0.2193, 1.05), 30_000: (0.3371, 0.99)}


@pytest.fixture
def trace(pytestconfig):
    return pytestconfig.getoption("chat_trace") or pytest.skip("needs --chat-trace")


def hit_ratio(trace, num_blocks, block_size=512, eviction="adaptive"):
    options = ["task=capacity", "workload=file", f"workload.path='{trace}'"]
    options += [f"cache.num_blocks={num_blocks}", f"cache.block_size={block_size}"]
    return run_task(load_config([*options, f"cache.eviction={eviction}"])).hit_token_ratio


def peak_gib(trace, block_size):
    hit_ratio(trace, 10_000 * 512 // block_size, block_size)
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


@pytest.mark.parametrize("num_blocks", TARGETS)
def test_adaptive_beside_lru(benchmark, trace, num_blocks):
    expected, gain = TARGETS[num_blocks]
    lru = hit_ratio(trace, num_blocks, eviction="lru")
    adaptive = benchmark.pedantic(hit_ratio, [trace, num_blocks], rounds=1)
    benchmark.extra_info.update(lru=lru, adaptive=adaptive)
    print(f"\n{num_blocks:,} blocks: lru {lru:.4f}, adaptive {adaptive:.4f}")
    assert lru == pytest.approx(expected, abs=0.003)
    assert adaptive >= gain * lru


@pytest.mark.parametrize(("block_size", "limit_s"), [(512, 15), (64, 60)])
def test_cost_of_the_whole_trace(benchmark, trace, block_size, limit_s):
    started = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        gib = benchmark.pedantic(process.submit(peak_gib, trace, block_size).result, rounds=1)
    seconds = time.perf_counter() - started
    print(f"\nblocks of {block_size}: {seconds:.1f} s, {gib:.2f} GiB")
    assert benchmark.disabled or (seconds < limit_s and gib < 2)
