import json

import numpy as np
import psutil
import pytest

from fd_ops.cache.manager.leases.state import LeaseState
from fd_ops.transfer import CacheReceiver
from fd_ops.transfer.link import ipc
from runner.config.load import load_config
from runner.disaggregation import child
from runner.engine.loop import Engine
from runner.errors import RunnerError
from runner.tasks import run_task
from tests.runner.processes import command_line
from tests.transfer.helpers import Children
from tests.transfer.hosts import TOKEN, mooncake_master, two_hosts
from tests.transfer.test_mooncake_store import client

TASK = ["task=disaggregate", "task.check_layers=3"]
COMMON = list(range(500, 540))
ROWS = [{"prompt_token_ids": COMMON + list(range(n, 2 * n))} for n in (60, 9, 24, 33)]
ROWS += [{"prompt_token_ids": [7]}]
SMOLLM2 = [
    "model=smollm2-135m",
    "framework=torch",
    "device=cpu",
    "cache=fp32",
    "cache.block_size=16",
]


@pytest.mark.parametrize(
    "settings",
    [
        ["scheduler.max_num_batched_tokens=24"],
        pytest.param(
            ["cache=block_wise_fp8", "speculative.num_extra_cache_layer=1"], marks=pytest.mark.slow
        ),
        pytest.param(["model=deepseek-v3", "model.head_dim=576"], marks=pytest.mark.slow),
        pytest.param(["cache=k8v4"], marks=pytest.mark.slow),
    ],
    ids=["chunked", "fp8", "mla", "k8v4"],
)
def test_replay_is_verified_on_the_decode_side(run, small, workload, settings):
    result = run(TASK, small, settings, workload(ROWS))
    assert (result.status, result.error) == ("ok", None)
    assert [request.cached_tokens for request in result.requests] == [0, 32, 32, 32, 0]
    transfer = result.transfer
    assert (transfer.requests, transfer.blocks, transfer.skipped_blocks) == (4, 7 + 2 + 2 + 3, 6)
    assert not transfer.recomputed
    assert result.checked_rows == 30


@pytest.mark.slow
def test_a_tight_cache_with_a_host_tier_and_images(run, small, workload):
    rng = np.random.default_rng(0)
    image = {"mm_positions": [{"offset": 20, "length": 20}], "mm_hashes": ["a"]}
    rows = [
        {"prompt_token_ids": [n % 3] * 20 + [-1] * 20 + rng.integers(99, size=n).tolist()}
        | {"multimodal_inputs": image}
        for n in range(9)
    ]
    settings = ["cache.num_blocks=8", "cache.num_host_blocks=9", "model.enable_mm=true"]
    result = run(TASK, small, settings, "cache.disable_chunked_mm_input=true", workload(rows, 40))
    assert (result.status, len(result.requests), result.transfer.requests) == ("ok", 9, 9)
    assert result.preemptions
    assert 20 in [request.cached_tokens for request in result.requests]  # in a block's middle


@pytest.mark.slow
def test_a_layer_that_is_not_sent_fails_the_run(run, small, workload, monkeypatch):
    skip = (
        f"from {ipc.__name__} import IpcOutgoing as T; send = T.send; "
        "T.send = lambda self, layer, runs: layer == 1 or send(self, layer, runs); "
    )
    monkeypatch.setattr(child, "_MAIN", skip + child._MAIN)
    result = run(TASK, small, workload(ROWS))
    assert result.status == "failed"
    assert "layer 1 is" in result.error


def test_a_prefill_process_that_stalls_and_wakes_is_a_warning(
    run, small, workload, monkeypatch, caplog
):
    children, stop, step = [], child.PrefillChild.stop, Engine.step

    def step_then_stall(engine):
        batch = step(engine)
        if not children:
            everyone = psutil.Process().children()
            children.extend(p for p in everyone if child._MAIN in command_line(p))
            children[0].suspend()
        return batch

    def wake_then_stop(prefill, patience=None):
        children[0].resume()
        return stop(prefill)  # with the patience to hear its last words

    monkeypatch.setattr(Engine, "step", step_then_stall)
    monkeypatch.setattr(child.PrefillChild, "stop", wake_then_stop)
    options = ["task.timeout_s=2", "scheduler.max_num_seqs=1", "cache.num_blocks=64"]
    result = run(TASK, small, workload(ROWS), options)
    assert (result.status, result.error, len(result.requests)) == ("ok", None, 5)
    assert result.transfer.recomputed
    assert "the prefill role gave up: the decode role is lost" in caplog.text


def test_ctrl_c_in_the_manager_while_a_prompt_arrives_leaves_a_result(
    run, small, workload, monkeypatch
):
    request = CacheReceiver.request

    def interrupt(*_):
        raise KeyboardInterrupt

    def await_arrival_then_interrupt(receiver, *arguments, **options):
        request(receiver, *arguments, **options)
        with receiver._lock:
            assert receiver._lock.wait_for(lambda: receiver._events, 120)
        monkeypatch.setattr(LeaseState, "match", interrupt)

    monkeypatch.setattr(CacheReceiver, "request", await_arrival_then_interrupt)
    result = run(TASK, small, workload(ROWS))
    assert (result.status, result.requests) == ("interrupted", [])


def test_a_prefill_process_that_cannot_start_is_reported(run, small, workload, monkeypatch):
    monkeypatch.setattr(child, "_MAIN", "raise SystemExit('no luck')")
    with pytest.raises(RunnerError, match="the prefill role: no luck"):
        run(TASK, small, workload(ROWS))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task.role=decode"], "needs either task.listen or task.peer"),
        (["task.peer=127.0.0.1:1"], "needs task.role"),
        (["task.role=decode", "task.listen=nowhere"], "task.listen=nowhere: an address must"),
        (["task.role=prefill", "task.listen=0", "task.connect_timeout_s=0.05"], "no decode role"),
        (["task.role=decode", "task.listen=0", "task.connect_timeout_s=0.05"], "no peer has"),
    ],
)
def test_refusals(run, small, workload, overrides, message):
    with pytest.raises(RunnerError, match=message):
        run(TASK, small, workload(ROWS), overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cache.block_size=32"], "block_size is"),
        (["parallel.tensor_parallel_size=2"], "of 2"),
    ],
)
@pytest.mark.slow
def test_roles_that_differ_are_refused(start, run, small, workload, overrides, message):
    prefill = start([*TASK, *small, "task.role=prefill", "task.listen=0", *overrides])
    with pytest.raises(RunnerError, match=message):
        run(TASK, small, workload(ROWS), "task.role=decode", f"task.peer={address_of(prefill)}")
    assert prefill.process.wait(60) == 2


def address_of(runner):
    return runner.line().split()[-1]


@pytest.mark.slow
def test_a_prompt_that_prefill_refuses_is_computed_by_decode(start, run, small, workload):
    limits = ["scheduler.enable_chunked_prefill=false", "scheduler.max_num_batched_tokens=80"]
    prefill = start([*TASK, *small, "task.role=prefill", "task.listen=0", *limits])
    result = run(
        TASK, small, workload(ROWS), "task.role=decode", f"task.peer={address_of(prefill)}"
    )
    assert (result.status, result.transfer.requests) == ("ok", 3)
    assert "a prompt of 100 tokens exceeds" in result.transfer.recomputed["0"]
    assert prefill.result()["transfer"]["blocks"] == result.transfer.blocks


@pytest.fixture
def hosts(monkeypatch):
    monkeypatch.setenv("MC_FORCE_TCP", "1")
    monkeypatch.setenv("FD_OPS_TOKEN", TOKEN)
    with two_hosts() as pair:
        yield pair


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """The overrides of a workload for SmolLM2, and its tokens in one process."""
    log = " ".join(f"On day {day} the river stood at {day * 7 % 31} feet." for day in range(12))
    rows = [{"prompt": log}, {"prompt": log[:300]}, {"prompt": "The capital of France is"}]
    path = tmp_path_factory.mktemp("smollm2") / "workload.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    settings = [*SMOLLM2, "workload=file", f"workload.path='{path}'", "workload.max_new_tokens=8"]
    settings += ["scheduler.max_num_batched_tokens=72"]
    alone = run_task(load_config(["task=generate", *settings]))
    tokens = [request.token_ids for request in alone.requests]
    return ["task=disaggregate", "task.compute=generate", *settings], tokens


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_gives_the_same_tokens_over_shared_memory(run, smollm2):
    overrides, tokens = smollm2
    result = run(overrides)
    assert [request.token_ids for request in result.requests] == tokens
    assert (result.transfer.requests, result.transfer.recomputed) == (3, {})
    assert result.transfer.skipped_blocks


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_gives_the_same_tokens_between_two_hosts(start, hosts, smollm2, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    overrides, tokens = [*smollm2[0], "task.transport=mooncake"], smollm2[1]
    address = f"{hosts[0].ip}:5555"
    prefill = start([*overrides, "task.role=prefill", f"task.listen={address}"], hosts[0].prefix)
    decode = start([*overrides, "task.role=decode", f"task.peer={address}"], hosts[1].prefix)
    result = decode.result()
    assert [request["token_ids"] for request in result["requests"]] == tokens
    assert result["transfer"] == prefill.result()["transfer"]
    assert (result["transfer"]["requests"], result["transfer"]["transport"]) == (3, "mooncake")


@pytest.mark.slow
def test_two_hosts_share_one_prefix_cache(start, hosts, workload):
    settings = ["model.num_layers=3", "cache.block_size=16", "device=cpu", "framework=numpy"]
    with mooncake_master(hosts[0]) as (_, address), Children() as children:
        children.spawn(client, address, 64 << 20, prefix=hosts[0].prefix).read()  # lends the memory
        settings += [
            f"cache.mooncake_master={address}",
            "cache.mooncake_gib=0",
            *workload(ROWS[:1]),
        ]
        first, second = (start(settings, host.prefix).result() for host in hosts)
    assert [each["prefix_cache"]["remote_tokens"] for each in (first, second)] == [0, 96]
    assert second["checked_rows"]
