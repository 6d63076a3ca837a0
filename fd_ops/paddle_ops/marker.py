"""Telling `paddle.jit.to_static` to call a function as it is, without importing Paddle."""

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _NoTransform:
    """Answers as the options that `paddle.jit.marker.unified` attaches to a function."""

    def need_transform(self, mode: object) -> bool:
        return False

    def need_capture_control_flow(self) -> bool:
        return False


def unified(function: _Function) -> _Function:
    """Mark a function that works on static values too, so that it stays one node of the graph."""
    function.___jit_transform_options___ = _NoTransform()  # type: ignore[attr-defined]
    return function
