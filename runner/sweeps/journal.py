"""The files through which a sweep's processes talk, whichever hosts they are on."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path

import filelock

from runner.errors import RunnerError, blaming, printable
from runner.files.objects import read_object
from runner.files.records import convert
from runner.status import FAILED, INTERRUPTED
from runner.sweeps.job import JobRecord
from runner.sweeps.sweep import Sweep

_FORMAT_VERSION = 1


class Journal:
    """A record for each job in FOLDER/.jobs, and a mark that asks all of them to stop."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self._jobs = self.folder / ".jobs"
        self._stop = self._jobs / "stop"
        self._lock = filelock.FileLock(self.folder / ".lock", timeout=0)

    def claim(self) -> AbstractContextManager[object]:
        """Keeps other sweeps out of the folder, for a `with` block or as long as this journal."""
        try:
            return self._lock.acquire()
        except filelock.Timeout as error:
            message = "another sweep is running there; choose another hydra.sweep.dir"
            raise RunnerError(f"{self.folder}: {message}") from error

    def begin(self, jobs: Sequence[JobRecord]) -> None:
        """Claims the folder, and forgets any earlier sweep in it."""
        self._jobs.mkdir(parents=True, exist_ok=True)
        self.claim()
        for path in (self._stop, *self._paths()):
            path.unlink(missing_ok=True)
        for number, job in enumerate(jobs):
            self.write(number, job)

    def write(self, number: int, job: JobRecord) -> None:
        partial = self._jobs / f"{number}.partial"
        values = {"format_version": _FORMAT_VERSION} | asdict(job)
        partial.write_text(json.dumps(values), encoding="utf-8")
        partial.replace(partial.with_suffix(".json"))

    def report(self) -> int:
        """Print the table of the jobs so far, write the report, and return the exit status."""
        if not self.holds_jobs():
            raise RunnerError(f"{self.folder}: holds no sweep")
        sweep = Sweep([_read_record(path) for path in self._paths()])
        print(sweep)
        sweep.save(self.folder)
        print(printable(f"results.csv and report.html are in {self.folder}"))
        statuses = {row["status"] for row in sweep.rows()}
        if self.stopped() or "interrupted" in statuses:
            return INTERRUPTED
        if statuses == {"refused"}:
            raise RunnerError("every job was refused")
        return 0 if statuses <= {"ok", "refused"} else FAILED

    def holds_jobs(self) -> bool:
        return bool(self._paths())

    def started(self) -> bool:
        return any(_read_record(path).status != "not run" for path in self._paths())

    def stop(self) -> None:
        self._stop.touch()

    def stopped(self) -> bool:
        return self._stop.exists()

    def _paths(self) -> list[Path]:
        paths = (path for path in self._jobs.glob("*.json") if path.stem.isdecimal())
        return sorted(paths, key=lambda path: int(path.stem))


def _read_record(path: Path) -> JobRecord:
    with blaming(f"{path}: is not a job's record"):
        values = read_object(path)
        if values.get("format_version") != _FORMAT_VERSION:
            raise ValueError(f"its format is not version {_FORMAT_VERSION}")
        return convert(values, JobRecord)
