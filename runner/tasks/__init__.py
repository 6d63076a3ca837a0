"""The tasks: each is a function from a `Config` to a `Result`."""

from __future__ import annotations

from collections.abc import Callable

from runner.config.schema import Config
from runner.result import Result
from runner.tasks.generate import generate
from runner.tasks.replay import replay

__all__ = ["run_task"]

_TASKS: dict[str, Callable[[Config], Result]] = {"replay": replay, "generate": generate}


def run_task(config: Config) -> Result:
    """Raises RunnerError for what it refuses. A run that started and failed is a `Result`."""
    return _TASKS[config.task.name](config)
