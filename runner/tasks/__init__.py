"""The tasks: each module has a function of its own name, from a `Config` to a `Result`."""

import gc
import importlib

from fd_ops import frameworks
from fd_ops.devices import Device
from runner.config.schema import Config
from runner.errors import RunnerError
from runner.report.result import Result
from runner.report.serving import ServingResult

_SHARED = {"replay": "serve", "generate": "serve"}  # these differ only in their computation


def run_task(config: Config) -> Result:
    """Raises RunnerError for what it refuses. A run that started and failed is a `Result`."""
    name = _SHARED.get(config.task.name, config.task.name)
    try:
        # Imported when it is wanted, so that no command waits for what only another needs.
        return getattr(importlib.import_module(f"{__name__}.{name}"), name)(config)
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


def release_memory(config: Config, result: Result) -> None:
    """For a process that goes on: weights and activations outlive a run in reference cycles."""
    gc.collect()
    if isinstance(result, ServingResult):
        frameworks.get(result.framework).empty_cache(Device(result.device, config.device.index))
    frameworks.get("numpy").empty_cache("cpu")
