"""A sweep under Hydra: what the launching process does first, and what each job does."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from runner.config.errors import hydra_errors
from runner.config.load import to_config
from runner.errors import RunnerError, printable, require
from runner.status import REFUSED, complain, on_ctrl_c
from runner.sweeps.job import JobRecord, attempt, expand, settings_of
from runner.sweeps.journal import Journal

_POLL_SECONDS = 0.25


class SweepStart(Callback):
    """Hydra builds this from conf/config.yaml, and offers no other way to the sweep's folder."""

    journal: ClassVar[Journal | None] = None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            with hydra_errors():
                SweepStart.journal = journal = _begin(config)
        except (RunnerError, OSError) as error:  # Hydra would only warn of it, and go on
            raise SystemExit(complain(error, REFUSED)) from error

        def stop(*_: object) -> None:
            """The jobs end by themselves. Their launcher would kill them, or leave them running."""
            if journal.stopped():
                raise KeyboardInterrupt
            journal.stop()
            os.write(2, b"stopping the jobs; press Ctrl-C again to leave without waiting\n")

        on_ctrl_c(stop)
        if ".submitit_launcher." in config.hydra.launcher._target_:
            # Its local processes inherit the blocked signal. An idle thread takes it for this one.
            threading.Thread(target=threading.Event().wait, daemon=True).start()
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})


def _begin(config: DictConfig) -> Journal:
    hydra = config.hydra
    journal = Journal(Path(hydra.sweep.dir))
    # Other sweepers choose their jobs as they go.
    jobs = expand(hydra) if hydra.sweeper._target_.endswith(".BasicSweeper") else []
    for job in jobs if journal.holds_jobs() else ():  # a typo must not cost their records
        GlobalHydra.instance().config_loader().load_sweep_config(config, job)
    journal.begin([JobRecord(settings_of(job)) for job in jobs])
    _say(f"sweep in {journal.folder}" + (f", jobs 0 to {len(jobs) - 1}" if jobs else ""))
    if jobs and "n_jobs" in hydra.launcher:
        os.environ["TERM"] = "dumb"  # several jobs' progress bars would overwrite each other
        # Ctrl-C kills a joblib worker that never had a job, and joblib then kills the rest.
        workers = require("joblib", "joblib").effective_n_jobs(hydra.launcher.n_jobs)
        hydra.launcher.n_jobs = min(workers, len(jobs))
    return journal


def run_sweep_job(composed: DictConfig) -> None:
    hydra: Any = HydraConfig.get()
    journal, number = Journal(Path(hydra.runtime.cwd, hydra.sweep.dir)), hydra.job.num
    path = Path(hydra.runtime.output_dir, "result.json")
    path.unlink(missing_ok=True)
    if SweepStart.journal is None:  # a worker leaves Ctrl-C to the launching process
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    if journal.stopped():
        return
    job = JobRecord(settings_of(hydra.overrides.task), "unfinished")
    journal.write(number, job)
    try:
        with _stopped_by(journal):
            job = attempt(job, lambda: to_config(composed), path)
    except KeyboardInterrupt:
        job = replace(job, status="interrupted")
    journal.write(number, job)
    _say(f"job {number} {job.status}: {' '.join(hydra.overrides.task)}")


@contextmanager
def _stopped_by(journal: Journal) -> Iterator[None]:
    """Turns the journal's stop mark into a KeyboardInterrupt, and so reaches jobs on any host."""

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
            if journal.stopped():
                return os.kill(os.getpid(), signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    done, watcher = threading.Event(), threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr)
