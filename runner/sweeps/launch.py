"""A sweep under Hydra: what the launching process does first, and what each job does."""

from __future__ import annotations

import importlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from runner.config.load import to_config
from runner.errors import RunnerError, printable
from runner.interrupts import Interrupt
from runner.sweeps.job import JobRecord, attempt, expand, settings_of
from runner.sweeps.journal import Journal

_POLL_SECONDS = 0.25


class SweepStart(Callback):
    """Hydra builds this from conf/config.yaml, and offers no other way to the sweep's folder."""

    journal: ClassVar[Journal | None] = None
    refusal: ClassVar[RunnerError | None] = None  # Hydra makes a callback's error a mere warning

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            self._begin(config)
        except RunnerError as error:
            SweepStart.refusal = error

    def _begin(self, config: DictConfig) -> None:
        hydra = config.hydra
        journal = Journal(Path(hydra.sweep.dir))
        with suppress(HydraException, OSError):  # the sweeper meets the same error, and raises it
            # Other sweepers choose their jobs as they go.
            jobs = expand(hydra) if hydra.sweeper._target_.endswith(".BasicSweeper") else []
            for job in jobs if journal.holds_jobs() else ():  # a typo must not cost their records
                GlobalHydra.instance().config_loader().load_sweep_config(config, job)
            journal.begin([JobRecord(settings_of(job)) for job in jobs])
            SweepStart.journal = journal
            _say(f"sweep in {journal.folder}" + (f", jobs 0 to {len(jobs) - 1}" if jobs else ""))
            if "n_jobs" in hydra.launcher:
                _start_resource_trackers()
            if _has_workers(hydra):
                _StopJobs(journal).install()
                os.environ["TERM"] = (
                    "dumb"  # several jobs' progress bars would overwrite each other
                )
            if jobs and "n_jobs" in hydra.launcher:
                # Ctrl-C kills a joblib worker that never had a job, and joblib then kills the rest.
                wanted = hydra.launcher.n_jobs
                workers = wanted if wanted >= 0 else len(os.sched_getaffinity(0)) + 1 + wanted
                hydra.launcher.n_jobs = max(1, min(workers, len(jobs)))


def _start_resource_trackers() -> None:
    """Joblib would do this later, and starting one unblocks SIGINT for the workers after it."""
    for package in ("multiprocessing", "joblib.externals.loky.backend"):
        importlib.import_module(f"{package}.resource_tracker").ensure_running()


class _StopJobs(Interrupt):
    """Lets the jobs end by themselves. Their launcher would kill them, or leave them running."""

    def __init__(self, journal: Journal) -> None:
        super().__init__()
        self._journal = journal

    def install(self) -> None:
        """Children inherit the blocked signal, so a terminal's Ctrl-C passes them by.

        A thread that only waits takes it for this process.
        """
        super().install()
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})

    def first(self) -> None:
        self._journal.stop()
        os.write(2, b"stopping the jobs; press Ctrl-C again to leave without waiting\n")


def run_sweep_job(composed: DictConfig) -> None:
    hydra: Any = HydraConfig.get()
    journal, number = Journal(Path(hydra.runtime.cwd, hydra.sweep.dir)), hydra.job.num
    path = Path(hydra.runtime.output_dir, "result.json")
    path.unlink(missing_ok=True)
    if journal.stopped():
        return
    job = JobRecord(settings_of(hydra.overrides.task), "unfinished")
    journal.write(number, job)
    try:
        with _stopped_by(journal) if _has_workers(hydra) else nullcontext():
            job = attempt(job, lambda: to_config(composed), path)
    except KeyboardInterrupt:
        job = replace(job, status="interrupted")
    journal.write(number, job)
    _say(f"job {number} {job.status}: {' '.join(hydra.overrides.task)}")
    if job.status == "interrupted":
        journal.stop()
        if not _has_workers(hydra):
            raise KeyboardInterrupt


@contextmanager
def _stopped_by(journal: Journal) -> Iterator[None]:
    """Turns the journal's stop mark into a Ctrl-C, which then reaches jobs on any host."""
    interrupt, done = Interrupt(), threading.Event()

    def watch() -> None:
        while not done.wait(_POLL_SECONDS) and interrupt.first_at is None:
            if journal.stopped():
                signal.pthread_kill(main, signal.SIGINT)

    main, watcher = threading.get_ident(), threading.Thread(target=watch, daemon=True)
    previous = signal.signal(signal.SIGINT, interrupt)
    watcher.start()
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # an idle worker waits for its launcher
        done.set()
        watcher.join()
        if isinstance(previous, Interrupt):  # the job ran in the launching process after all
            signal.signal(signal.SIGINT, previous)


def _has_workers(hydra: DictConfig) -> bool:
    return not hydra.launcher._target_.endswith(".BasicLauncher")


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr)
