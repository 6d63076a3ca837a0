"""The real engine under arrival times, and the rates that it gives the fleet."""

import json
import random
from dataclasses import asdict

import pytest
from pytest import approx

from runner.engine.calibration import fit_rates
from runner.engine.meter import Meter
from runner.engine.work import Work, WorkCounter
from runner.errors import RunnerError
from runner.fleet.rates import step_seconds
from runner.report.timing import Rates
from tests.runner.conftest import SMALL_MODEL
from tests.runner.fleets import column, row

MODEL = [*SMALL_MODEL, "cache.block_size=16", "scheduler.max_num_batched_tokens=64"]
REPLAY = [*MODEL, "device=cpu", "framework=numpy", "task.check_every=100"]
RATES = Rates(
    prefill_tokens_per_s=1000,
    prefill_step_s=0.02,
    prefill_tflops=1e-3,
    decode_step_s=0.01,
    decode_sequence_s=0.002,
    decode_gb_per_s=0.1,
)


def test_a_request_waits_for_its_time_and_an_idle_engine_does_not(run, workload):
    rows = [row(0, 20, 3600), row(1, 200, 0), row(2, 20, 0)]
    result = run(REPLAY, workload(rows), "task.rate_factor=1")
    late, first, second = column(result, "queue_s")
    assert late == first == 0 < second < result.seconds < 60
    assert result.ttft_p99_s >= second + result.requests[2].time_to_first_token_s
    assert "from arrival" in str(result)
    assert run(REPLAY, workload(rows)).ttft_p50_s is None


def test_skipping_idle_time_leaves_no_rounding_in_the_waits(run, workload, monkeypatch):
    record = Meter.record
    monkeypatch.setattr(
        Meter, "record", lambda meter, batch, _, *more: record(meter, batch, 0.1, *more)
    )
    rows = [row(n, 20, 3600 * n) for n in range(8)]
    assert column(run(REPLAY, workload(rows), "task.rate_factor=1"), "queue_s") == [0] * 8


def test_a_run_at_one_rate_predicts_another_if_steps_keep_to_rates(
    run, workload, monkeypatch, tmp_path
):
    counters, record, count = [], Meter.record, WorkCounter.__init__

    def keep(counter, *arguments):
        count(counter, *arguments)
        counters.append(counter)

    def record_by_rates(meter, batch, seconds, *more):
        record(meter, batch, step_seconds(RATES, counters[-1].count(batch.chunks)), *more)

    monkeypatch.setattr(WorkCounter, "__init__", keep)
    monkeypatch.setattr(Meter, "record", record_by_rates)
    rng = random.Random(0)
    rows = [row(n % 7, rng.randrange(20, 150), None, rng.randrange(1, 20)) for n in range(20)]
    log = workload(rows, "null")
    slow, fast = (run(REPLAY, log, f"task.requests_per_s={rate}") for rate in (2, 6))
    assert asdict(slow.rates) == approx(asdict(RATES))
    slow.save(tmp_path / "result.json")
    predicted = run(
        MODEL, log, "task=fleet", "task.requests_per_s=6", f"task.calibration={tmp_path}"
    )
    assert column(predicted, "queue_s") == approx(column(fast, "queue_s"))
    assert (predicted.ttft_p50_s, predicted.ttft_p99_s) == approx(
        (fast.ttft_p50_s, fast.ttft_p99_s)
    )
    assert fast.ttft_p50_s > 1.2 * slow.ttft_p50_s


def test_what_a_run_cannot_tell_apart_goes_to_the_main_rates():
    prefill, decode = (Work(100, 1e6, 0, 0), 0.11), (Work(0, 0, 1, 1e3), 0.01)
    expected = Rates(prefill_tokens_per_s=1000, prefill_step_s=0.01, decode_step_s=0.01)
    assert asdict(fit_rates([prefill, decode] * 3)) == approx(asdict(expected))
    assert fit_rates([prefill] * 3) is fit_rates([decode] * 3) is fit_rates([]) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rates": None}, "has no measured rates; they come from task=generate"),
        ({"task": "fleet"}, "has no measured rates"),
        ({"tensor_parallel_size": 2}, "had parallel.tensor_parallel_size=2"),
        ({"model": "other"}, "it measured other, but this is model=ernie-4.5-0.3b"),
        ({"rates": asdict(RATES) | {"prefill_tokens_per_s": 0}}, "rates.prefill_tokens_per_s"),
    ],
)
def test_a_calibration_that_does_not_fit_is_refused(run, tmp_path, change, message):
    path = tmp_path / "result.json"
    path.write_text(
        json.dumps(dict(task="generate", model="ernie-4.5-0.3b", rates=asdict(RATES)) | change)
    )
    with pytest.raises(RunnerError, match=message):
        run("task=fleet", f"task.calibration={path}")


@pytest.mark.parametrize(
    ("task", "message"), [("replay", "have no arrival time"), ("disaggregate", "takes neither")]
)
def test_times_that_cannot_be_followed_are_refused(run, task, message):
    with pytest.raises(RunnerError, match=message):
        run(REPLAY, f"task={task}", "task.rate_factor=1")
