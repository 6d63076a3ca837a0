"""The runner as functions, for notebooks and scripts."""

import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from runner.config.errors import hydra_errors
from runner.config.load import compose, load_config, own_hydra, to_config
from runner.errors import RunnerError
from runner.report.result import Result
from runner.sweeps.job import JobRecord, attempt, expand, settings_of
from runner.sweeps.journal import Journal
from runner.sweeps.sweep import Sweep
from runner.tasks import release_memory, run_task

__all__ = ["Result", "RunnerError", "Sweep", "run", "sweep"]


def run(overrides: Sequence[str] = ()) -> Result:
    """Run what `python -m runner` would with these arguments, in this process.

    Raises RunnerError for what it refuses. A run that fails or is interrupted returns what it has,
    and says so in `status`. Files are written only if `hydra.run.dir` is given.
    """
    folder = _output_folder(overrides, "hydra.run.dir")
    with own_hydra():
        if len(expand(compose(overrides, sweep=True).hydra)) > 1:
            raise RunnerError("these overrides make several jobs; use runner.sweep")
        config = to_config(compose(overrides))
    _prepare(folder)
    result = run_task(config)
    release_memory(config, result)
    if folder is not None:
        result.save(folder / "result.json")
    return result


def sweep(overrides: Sequence[str]) -> Sweep:
    """Run what `python -m runner -m` would, one job after the other in this process.

    A refused job is a row, and an interrupt returns the rows so far. Files are written only if
    `hydra.sweep.dir` is given.
    """
    folder = _output_folder(overrides, "hydra.sweep.dir")
    with own_hydra():
        jobs = expand(compose(overrides, sweep=True).hydra)
        search_path = [item for item in overrides if item.startswith("hydra.searchpath=")]
        for job in jobs:
            compose([*search_path, *job])  # a misspelt name stops the sweep before its first job
    _prepare(folder)
    records = [JobRecord(settings_of(job)) for job in jobs]
    with Journal(folder).claim() if folder else nullcontext():
        for number, job in enumerate(jobs):
            records[number] = attempt(records[number], partial(load_config, [*search_path, *job]))
            if records[number].status == "interrupted":
                break
        result = Sweep(records)
        if folder is not None:
            result.save(folder)
    return result


def _prepare(folder: Path | None) -> None:
    """Before the work, whose result would be lost if it could not be saved."""
    if folder is None:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise RunnerError(f"{folder}: cannot hold the results ({error.strerror})") from error


def _output_folder(overrides: Sequence[str], key: str) -> Path | None:
    """Also refuses those of Hydra's own settings that only the command would obey."""
    if isinstance(overrides, str) or not all(isinstance(item, str) for item in overrides):
        raise TypeError(f'overrides must be a list such as ["cache=fp16"], got {overrides!r}')
    if flags := [item for item in overrides if item.startswith("-")]:
        raise RunnerError(f"{flags[0]}: only python -m runner takes flags; -m is runner.sweep")
    with hydra_errors():
        settings = settings_of(overrides)
    for name in settings:
        if name.startswith(("hydra.", "hydra/")) and name not in (key, "hydra.searchpath"):
            raise RunnerError(f"{name}: only python -m runner takes this setting")
    if key not in settings:
        return None
    if "${" in (folder := str(settings[key])):
        raise RunnerError(f"{key}={folder}: only python -m runner fills in ${{...}}")
    return Path(folder).expanduser()
