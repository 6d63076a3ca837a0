"""`python -m runner [overrides]`."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from runner.config.load import hydra_errors, to_config
from runner.config.sources import CONF_DIR, tolerant_yaml
from runner.errors import RunFailed, RunnerError
from runner.summary import printable, summarize
from runner.tasks import run_task

_INTERRUPTED = 130


def main() -> int:
    """Returns the exit status: 1 if the run failed, 2 if it was refused."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of printing them
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # or idle threads spin against the kernels
    try:
        with hydra_errors(), tolerant_yaml():
            _run_job()
    except (RunnerError, RunFailed, OSError) as error:
        print(f"error: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)
        return 1 if isinstance(error, RunFailed) else 2
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


@hydra.main(config_path=str(CONF_DIR), config_name="config", version_base="1.3")
def _run_job(composed: DictConfig) -> None:
    result = run_task(to_config(composed))
    path = Path(HydraConfig.get().runtime.output_dir, "result.json")
    result.save(path)
    print(f"{summarize(result)}\nThe result is in {printable(str(path))}")
    if result.status == "interrupted":
        raise KeyboardInterrupt
    if result.status == "failed":
        raise RunFailed(result.error)
