import signal

import pytest

import fd_ops
from fd_ops import frameworks
from runner.config.load import load_config
from runner.engine.loop import Engine
from runner.errors import RunnerError
from runner.setup.job import prepare_job
from tests.runner.processes import shared_names

FP8_WITH_DRAFT = ["cache=block_wise_fp8", "speculative.num_extra_cache_layer=1"]
RANK = ["parallel.tensor_parallel_size=2", "parallel.rank=1"]
ROWS = [{"prompt_token_ids": list(range(n, n + 40))} for n in range(3)]


@pytest.mark.parametrize(
    "stop", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGTERM]
)
def test_a_runner_uses_the_servers_cache(start, run, small, workload, device, stop):
    settings = [*small, *FP8_WITH_DRAFT, *RANK]
    server = start(["task=cache_server", "cache.num_blocks=7", *settings])
    assert "ready: 16 tensors" in server.line()

    result = run(settings, workload(ROWS), "cache.attach=true")
    assert (result.status, result.layers[0].key_shape) == ("ok", [7, 1, 16, 64])
    framework = frameworks.get(result.framework)
    like, name = framework.empty((0,), "bfloat16", device), "key_cache_scales_2_rank1.device0"
    assert framework.to_numpy(fd_ops.share_external_data_(like, name, [7, 1, 16], True)).any()
    fd_ops.unset_data_ipc(like, name, True, False)

    server.process.send_signal(stop)
    assert name in server.result()["names"]
    assert not shared_names()


@pytest.mark.slow
def test_what_cannot_attach_is_refused_and_a_dead_server_ends_the_run(
    start,
    run,
    small,
    workload,
    monkeypatch,
):
    attached = [*small, *workload(ROWS), "cache.attach=true"]
    with pytest.raises(RunnerError, match=r"cache\.attach=true: .*start task=cache_server"):
        run(attached)
    server = start(["task=cache_server", "cache.num_blocks=7", *small])
    server.line()
    with pytest.raises(FileExistsError, match="held by live process"):
        run(small, "task=cache_server", "cache.num_blocks=1")
    for override, message in [
        ("cache=fp16", "shared as bfloat16"),
        ("cache.num_blocks=8", "the server decides the size, 7 blocks"),
        ("workload.max_new_tokens=200", "gives 7 blocks"),
    ]:
        with pytest.raises(RunnerError, match=message):
            run(attached, override)
    other_engine = prepare_job(load_config(attached)).new_cache()
    with pytest.raises(RunnerError, match="held by live process"):
        run(attached)
    other_engine.clear()

    step = Engine.step

    def step_then_kill(engine):
        batch = step(engine)
        server.process.kill()
        server.process.wait()
        return batch

    monkeypatch.setattr(Engine, "step", step_then_kill)
    result = run(attached)
    assert (result.status, result.steps) == ("failed", 1)
    assert "the cache server has ended" in result.error
