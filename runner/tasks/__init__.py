"""The tasks: each is a function from a `Config` to a `Result`."""

from __future__ import annotations

from collections.abc import Callable

from runner.config.schema import Config
from runner.errors import RunnerError
from runner.result import Result
from runner.tasks.cache_server import cache_server
from runner.tasks.capacity import capacity
from runner.tasks.disaggregate import disaggregate
from runner.tasks.generate import generate
from runner.tasks.replay import replay

__all__ = ["run_task"]

_TASKS: dict[str, Callable[[Config], Result]] = {
    "replay": replay,
    "generate": generate,
    "capacity": capacity,
    "cache_server": cache_server,
    "disaggregate": disaggregate,
}


def run_task(config: Config) -> Result:
    """Raises RunnerError for what it refuses. A run that started and failed is a `Result`."""
    try:
        return _TASKS[config.task.name](config)
    except KeyboardInterrupt:  # while loading: a task that has figures returns them itself
        model = config.model.path or config.model.name
        return Result(task=config.task.name, model=model, status="interrupted")
    except (MemoryError, RuntimeError) as error:
        # Free memory was checked, but another process can take it. Torch raises a RuntimeError.
        if not isinstance(error, MemoryError) and type(error).__name__ != "OutOfMemoryError":
            raise
        raise RunnerError(
            "out of memory; lower cache.num_blocks, cache.memory_fraction "
            "or scheduler.max_num_batched_tokens"
        ) from error
