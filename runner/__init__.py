"""Puts a cache configuration under traffic: `python -m runner`, `runner.run` or `runner.sweep`.

The names below are public. The modules are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.api import Result, RunnerError, Sweep, run, sweep

__all__ = ["Result", "RunnerError", "Sweep", "run", "sweep"]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `python -m runner` can set up its process first."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("runner.api"), name)


def __dir__() -> list[str]:
    return __all__
