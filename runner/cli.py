"""`python -m runner [overrides]`."""

import io
import os
import signal
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from runner.config import CONF_DIR
from runner.config.errors import hydra_errors
from runner.config.load import to_config
from runner.config.overrides import for_hydra
from runner.config.own_files import check_own_files
from runner.errors import RunnerError, printable
from runner.report.capacity import CHART_NAME, CapacityResult
from runner.status import FAILED, INTERRUPTED, complain, guarded, on_ctrl_c
from runner.sweeps.launch import SweepStart, run_sweep_job
from runner.tasks import run_task


def main() -> int:
    """Returns the exit status."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of printing them
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # generated text, in an ASCII locale
    sys.argv[1:] = for_hydra(sys.argv[1:])
    on_ctrl_c(signal.default_int_handler)
    status = guarded(_launch)
    if (journal := SweepStart.journal) is None or not (journal.started() or journal.stopped()):
        return status
    return max(status, guarded(journal.report))


def _launch() -> int:
    statuses = [0]

    @hydra.main(config_path=str(CONF_DIR), config_name="config", version_base="1.3")
    def launch(composed: DictConfig) -> None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            run_sweep_job(composed)  # perhaps on another host
        else:
            # Hydra would add lines of its own to an error that passed through it.
            statuses.append(guarded(lambda: _run_job(composed)))

    try:
        with hydra_errors():
            check_own_files(sys.argv[1:])
            launch()
    except Exception as error:
        if SweepStart.journal is None or isinstance(error, RunnerError):
            raise
        # Jobs keep their errors to themselves, so this is the launcher's: a killed job, say.
        cause = str(error).strip().partition("\n")[0]
        return complain(f"the launcher gave up: {type(error).__name__}: {cause}", FAILED)
    return max(statuses)


def _run_job(composed: DictConfig) -> int:
    path = Path(HydraConfig.get().runtime.output_dir, "result.json")
    path.unlink(missing_ok=True)  # an earlier run's must not pass for this one's
    result = run_task(to_config(composed))
    try:
        result.save(path)
    finally:
        print(result)
    print(f"The result is in {printable(str(path))}")
    if isinstance(result, CapacityResult) and len(result.sizes) > 1:
        print(f"Its chart is {CHART_NAME}, in the same folder")
    if result.status == "interrupted":
        return INTERRUPTED
    return complain(result.error, FAILED) if result.status == "failed" else 0
