"""`python -m runner [overrides]`."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from runner.config.load import hydra_errors, to_config
from runner.config.overrides import for_hydra
from runner.config.sources import CONF_DIR, tolerant_yaml
from runner.errors import RunnerError
from runner.interrupts import Interrupt, pressed
from runner.report.capacity import CHART_NAME, CapacityResult
from runner.report.summary import printable, summarize
from runner.sweeps.journal import Journal
from runner.sweeps.launch import SweepStart, run_sweep_job
from runner.tasks import run_task

_FAILED, _REFUSED, _INTERRUPTED = 1, 2, 130


def main() -> int:
    """Returns the exit status."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of printing them
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # generated text, in an ASCII locale
    sys.argv[1:] = for_hydra(sys.argv[1:])
    Interrupt().install()
    status = _guarded(_launch)
    if (journal := SweepStart.journal) is None or not (journal.started() or journal.stopped()):
        return status
    return max(status, report_sweep(journal))


def _launch() -> int:
    statuses = [0]

    @hydra.main(config_path=str(CONF_DIR), config_name="config", version_base="1.3")
    def launch(composed: DictConfig) -> None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            run_sweep_job(composed)  # perhaps on another host
        else:
            # Hydra would add lines of its own to an error that passed through it.
            statuses.append(_guarded(lambda: _run_job(composed)))

    try:
        with tolerant_yaml(), hydra_errors():
            launch()
    except Exception as error:
        if isinstance(error, ValueError) and " --" in str(error):  # flags that exclude each other
            return _report(error, _REFUSED)
        if SweepStart.journal is None or isinstance(error, RunnerError):
            raise
        # Jobs keep their errors to themselves, so this is the launcher's: a killed job, say.
        cause = str(error).strip().partition("\n")[0]
        return _report(f"the launcher gave up: {type(error).__name__}: {cause}", _FAILED)
    if SweepStart.refusal is not None:
        raise SweepStart.refusal
    return max(statuses)


def _run_job(composed: DictConfig) -> int:
    path = Path(HydraConfig.get().runtime.output_dir, "result.json")
    path.unlink(missing_ok=True)  # an earlier run's must not pass for this one's
    result = run_task(to_config(composed))
    try:
        result.save(path)
    finally:
        print(summarize(result))
    print(f"The result is in {printable(str(path))}")
    if isinstance(result, CapacityResult) and len(result.sizes) > 1:
        print(f"Its chart is {CHART_NAME}, in the same folder")
    if result.status == "interrupted":
        return _INTERRUPTED
    return _report(result.error, _FAILED) if result.status == "failed" else 0


def report_sweep(journal: Journal) -> int:
    """Print the table of the jobs so far, write the report, and return the exit status."""

    def report() -> int:
        sweep = journal.read()
        print(sweep)
        sweep.save(journal.folder)
        print(f"results.csv and report.html are in {printable(str(journal.folder))}")
        statuses = {row["status"] for row in sweep.rows()}
        if journal.stopped() or "interrupted" in statuses:
            return _INTERRUPTED
        if statuses == {"refused"}:
            return _report("every job was refused", _REFUSED)
        return 0 if statuses <= {"ok", "refused"} else _FAILED

    return _guarded(report)


def _guarded(step: Callable[[], int]) -> int:
    try:
        return step()
    except (RunnerError, OSError) as error:
        if pressed():  # this may be what a library made of the KeyboardInterrupt
            return _report(str(error) or "interrupted", _INTERRUPTED)
        return _report(error, _REFUSED)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _INTERRUPTED


def _report(error: object, status: int) -> int:
    print(f"error: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)
    return status
