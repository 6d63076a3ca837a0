"""task=replay: a workload through every layer's write and attention, without weights."""

from __future__ import annotations

from runner.config.schema import Config, MtpSpeculative, NgramSpeculative, ReplayTask
from runner.engine.serving import Run, run_engine
from runner.replay.computation import Replay
from runner.report.serving import ReplayResult
from runner.setup.job import Job, prepare_job
from runner.speculative.mtp import SeededMtp
from runner.speculative.ngram import NgramDrafter


def replay(config: Config) -> ReplayResult:
    assert isinstance(config.task, ReplayTask)
    return replay_job(prepare_job(config), config.task)


def drafting_replay(job: Job, task: ReplayTask) -> Replay:
    computation, options = Replay(job, task), job.config.speculative
    if isinstance(options, NgramSpeculative):
        computation.drafter = NgramDrafter(options)
    elif isinstance(options, MtpSpeculative):
        computation.drafter = SeededMtp(options, computation)
    return computation


def replay_job(job: Job, task: ReplayTask, run: Run = run_engine) -> ReplayResult:
    computation = drafting_replay(job, task)
    served = run(job, computation, lambda result, _: result)
    verifier = computation.verifier
    return ReplayResult(
        **vars(served),
        checked_rows=verifier.checked_rows,
        max_error=verifier.max_error if verifier.checked_rows else None,
        max_kernel_error=verifier.max_kernel_error if verifier.checked_rows else None,
    )
