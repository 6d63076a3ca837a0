"""Telling `paddle.jit.to_static` how to treat a function, without importing Paddle."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class _Marker:
    """Stands in for the options that `paddle.jit.marker.unified` attaches to a function."""

    transformed_by: tuple[str, ...]

    def __call__(self, function: _Function) -> _Function:
        function.___jit_transform_options___ = self  # type: ignore[attr-defined]
        return function

    def need_transform(self, mode: Flag) -> bool:
        return mode.name in self.transformed_by

    def need_capture_control_flow(self) -> bool:
        return False


# Both tracers call the function as it is, with static values in place of tensors.
unified = _Marker(())
# The bytecode tracer (SOT) steps into the function. It loses track of tensors that enter or leave a
# unified function inside a dataclass, so plans are taken apart and put together under its eyes.
inlined = _Marker(("SOT",))
