"""Giving back a finished run's memory, for a process that goes on to another."""

from __future__ import annotations

import gc

from fd_ops import frameworks
from fd_ops.devices import Device
from runner.config.schema import Config
from runner.report.result import Result
from runner.report.serving import ServingResult


def release_memory(config: Config, result: Result) -> None:
    """The engine frees its cache itself. Weights and activations outlive it in reference cycles."""
    gc.collect()
    if isinstance(result, ServingResult):
        frameworks.get(result.framework).empty_cache(Device(result.device, config.device.index))
    frameworks.get("numpy").empty_cache("cpu")
