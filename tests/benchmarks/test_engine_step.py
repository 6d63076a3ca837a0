"""What the runner's host adds to a decode step: run this file with `pytest -s`."""

import json
import time

import pytest

import fd_ops
from runner.engine.graphs import DecodeGraphs
from tests.runner.test_replay import engine_for

STEPS = 64


def decoding(overrides, count, length, folder):
    """A replay whose requests have all begun to decode, and can go on for `4 * STEPS` steps."""
    rows = [{"prompt_token_ids": [number] * (length + number % 64)} for number in range(count)]
    (path := folder / "requests.jsonl").write_text("\n".join(map(json.dumps, rows)))
    overrides = [*overrides, "framework=torch", "workload=file", f"workload.path='{path}'"]
    overrides += [f"workload.max_new_tokens={5 * STEPS + count}", f"scheduler.max_num_seqs={count}"]
    # Room for all: recomputing a preempted request would count as idle time.
    blocks = count * -(-(length + 64 + 5 * STEPS + count) // 64)
    overrides += ["cache.block_size=64", f"cache.num_blocks={blocks}"]
    job, engine = engine_for([*overrides, f"task.check_every={count}", "task.check_layers=1"])
    while sum(chunk.decodes for chunk in engine.step().chunks) < count:
        pass
    return job, engine


def idle_capture(work):
    outputs = work()
    return lambda: outputs


def seconds_per_call(call, clock):
    fd_ops.check_errors()
    started = clock()
    for _ in range(STEPS):
        call()
    fd_ops.check_errors()
    return (clock() - started) / STEPS


@pytest.mark.parametrize("count", [32, 256])
def test_host_time(benchmark, count, tmp_path):
    """With graphs that do nothing, so that the model's size does not matter."""
    count, length = (count // 16, 16) if benchmark.disabled else (count, 1024)
    tiny = ["device=cpu", "model=smollm2-135m", "model.num_layers=1", "model.num_heads=1"]
    job, engine = decoding([*tiny, "model.num_kv_heads=1"], count, length, tmp_path)
    forward = engine.computation.forward
    engine.graphs = DecodeGraphs(engine.setup, forward, count, job.table_width, idle_capture)
    rounds = benchmark.pedantic(
        lambda: [seconds_per_call(engine.step, time.thread_time) for _ in range(4)], rounds=1
    )
    benchmark.extra_info["host_ms_per_step"] = milliseconds = 1e3 * min(rounds)
    print(f"\n{count} requests: {milliseconds:.2f} ms of the host for each step")
    assert engine.meter.graph_steps == 4 * STEPS
    engine.close()


@pytest.mark.cuda
@pytest.mark.parametrize("count", [32, 256])
def test_idle_share(benchmark, count, tmp_path):
    """The engine's steps against their graph alone, which is replayed before and after them."""
    count, length = (count // 16, 16) if benchmark.disabled else (count, 1024)
    _, engine = decoding(["device=cuda", "model=llama-3.1-8b"], count, length, tmp_path)
    replay = engine.graphs._graphs[count].replay  # it repeats the last step, to the same effect

    def measure():
        engine.step()
        return [seconds_per_call(call, time.perf_counter) for call in (replay, engine.step, replay)]

    before, step, after = benchmark.pedantic(measure, rounds=1, warmup_rounds=1)
    benchmark.extra_info["idle_share"] = idle = 1 - (before + after) / 2 / step
    print(f"\n{count} requests: {1e3 * step:.2f} ms a step, of which the card idles {idle:.1%}")
    engine.close()
    assert engine.scheduler.preemptions == 0
    assert benchmark.disabled or idle < 0.1
