"""An engine that gets each request at its arrival time."""

from dataclasses import replace

from runner.config.schema import TimedTask
from runner.engine.batch import Batch
from runner.engine.calibration import fit_rates
from runner.engine.loop import Engine
from runner.engine.work import Work, WorkCounter
from runner.report.serving import ServingResult
from runner.report.timing import percentile
from runner.setup.job import Job
from runner.workload.arrivals import arrivals
from runner.workload.reader import read_requests


class Pacer:
    """Time is that of the engine's steps. An idle engine skips to the next arrival."""

    def __init__(self, job: Job, task: TimedTask, engine: Engine) -> None:
        requests = read_requests(job.config.workload, job.tokenizer, quiet=True)
        self._arrivals = arrivals(task, job.survey, requests)
        self._next = next(self._arrivals, None)
        self._engine = engine
        self._idle_s = 0.0
        self._counter = WorkCounter(job.model.spec, job.layout)
        self._steps: list[tuple[Work, float]] = []

    def step(self) -> Batch | None:
        """Like `Engine.step`."""
        started = self._engine.meter.seconds
        self._add_arrived()
        while (batch := self._engine.step()) is None:
            if self._next is None:
                return None
            self._idle_s = self._next.time_s - self._engine.meter.seconds
            self._add_arrived()
        self._steps.append(
            (self._counter.count(batch.chunks), self._engine.meter.seconds - started)
        )
        return batch

    def _add_arrived(self) -> None:
        now = self._engine.meter.seconds
        # In this order, the arrival that the engine skipped to has waited exactly 0.
        while self._next is not None and (waited := self._idle_s - (self._next.time_s - now)) >= 0:
            self._engine.scheduler.add(self._next.request).arrived_at = now - waited
            self._next = next(self._arrivals, None)

    def conclude(self, result: ServingResult) -> ServingResult:
        """Adds what the requests waited, and the rates. Steps with drafts have no such rates."""
        waits = [(each.queue_s or 0) + each.time_to_first_token_s for each in result.requests]
        return replace(
            result,
            ttft_p50_s=percentile(waits, 50),
            ttft_p99_s=percentile(waits, 99),
            rates=fit_rates(self._steps) if result.speculative == "none" else None,
        )
