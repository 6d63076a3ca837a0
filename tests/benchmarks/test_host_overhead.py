"""Host time of one planned attention call, with the launch and the output's allocation.

The batch is so small that the kernel takes next to no time. On a GPU the calls of a round are only
queued, and the queue drains between rounds. The targets are 15 µs on torch tensors and 25 µs as a
Paddle op.
"""

import numpy as np
import pytest

import fd_ops
from fd_ops import frameworks

CALLS_PER_ROUND = 100
TARGET_US = {"torch": 15, "paddle": 25}


@pytest.mark.benchmark(group="host overhead of 100 planned calls")
@pytest.mark.parametrize("cache_dtype", ["bfloat16", "uint8"])
@pytest.mark.parametrize("name", frameworks.NAMES)
def test_planned_call(benchmark, device, name, cache_dtype):
    pytest.importorskip(name)
    framework = frameworks.get(name)
    if not framework.supports(device):
        pytest.skip(f"this {name} has no {device}")
    q = framework.zeros((1, 1, 128), "bfloat16", device)
    k_cache, v_cache = (framework.zeros((2, 1, 16, 128), cache_dtype, device) for _ in "kv")
    k_scale, v_scale = (
        framework.zeros((2, 1, 16), "bfloat16", device) if cache_dtype == "uint8" else None
        for _ in "kv"
    )
    table = framework.from_numpy(np.array([[0, 1]], "int32"), device)
    lengths = framework.from_numpy(np.array([1], "int32"), device)
    plan = fd_ops.plan_attention(
        q, k_cache, v_cache, table, lengths, k_scale=k_scale, v_scale=v_scale
    )

    def calls():
        for _ in range(CALLS_PER_ROUND):
            out = fd_ops.attention(
                q, k_cache, v_cache, table, lengths, k_scale=k_scale, v_scale=v_scale, plan=plan
            )
        return out

    out = benchmark.pedantic(
        calls, setup=lambda: framework.synchronize(device), rounds=200, warmup_rounds=5
    )
    assert not framework.to_numpy(out).any()
    if benchmark.stats:
        benchmark.extra_info["us_per_call"] = benchmark.stats["median"] / CALLS_PER_ROUND * 1e6
        benchmark.extra_info["target_us"] = TARGET_US.get(name)
