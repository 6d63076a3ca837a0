"""`python -m runner [overrides]`."""

from __future__ import annotations

import io
import os
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from runner.config.load import hydra_errors, to_config
from runner.config.sources import CONF_DIR, tolerant_yaml
from runner.errors import RunnerError
from runner.summary import printable, summarize
from runner.tasks import run_task

_FAILED, _REFUSED, _INTERRUPTED = 1, 2, 130


def main() -> int:
    """Returns the exit status."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of printing them
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # or idle threads spin against the kernels
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # generated text, in an ASCII locale
    statuses = [0]

    @hydra.main(config_path=str(CONF_DIR), config_name="config", version_base="1.3")
    def launch(composed: DictConfig) -> None:
        statuses.append(_run_job(composed))

    try:
        with hydra_errors(), tolerant_yaml():
            launch()
    except (RunnerError, OSError) as error:
        return _report(error, _REFUSED)
    except KeyboardInterrupt:
        return _INTERRUPTED
    return max(statuses)


def _run_job(composed: DictConfig) -> int:
    """Errors are reported here, because Hydra adds lines of its own to any that pass it."""
    path = Path(HydraConfig.get().runtime.output_dir, "result.json")
    try:
        path.unlink(missing_ok=True)  # an earlier run's must not pass for this one's
        result = run_task(to_config(composed))
        try:
            result.save(path)
        finally:
            print(summarize(result))
    except (RunnerError, OSError) as error:
        return _report(error, _REFUSED)
    print(f"The result is in {printable(str(path))}")
    if result.status == "interrupted":
        raise KeyboardInterrupt
    return _report(result.error, _FAILED) if result.status == "failed" else 0


def _report(error: object, status: int) -> int:
    print(f"error: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)
    return status
