"""Finding a framework by its name or by one of its tensors."""

import importlib
import importlib.util
import sys
import warnings

from fd_ops.runtime.frameworks.base import Framework, Tensor

NAMES = ("paddle", "torch", "numpy")  # in the order that "auto" prefers

_PACKAGES = {"paddle": "paddlepaddle (or paddlepaddle-gpu)", "torch": "torch", "numpy": "numpy"}
_BY_NAME: dict[str, Framework] = {}
_BY_TYPE: dict[type, Framework] = {}


def installed() -> tuple[str, ...]:
    """The names of the frameworks that can be imported, without importing any."""
    return tuple(name for name in NAMES if importlib.util.find_spec(name))


def get(name: str = "auto") -> Framework:
    """The framework "paddle", "torch" or "numpy"; "auto" is the first of them that is installed."""
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name == "auto":
        return get(installed()[0])
    if name not in NAMES:
        raise ValueError(f"the framework must be auto, {', '.join(NAMES)}, got {name!r}")
    if name not in installed():
        raise ValueError(f"the framework {name} is not installed: pip install {_PACKAGES[name]}")
    with warnings.catch_warnings():
        # Importing Paddle gives this advice, which concerns a build tool that we do not use.
        warnings.filterwarnings("ignore", "No ccache found")
        _BY_NAME[name] = importlib.import_module(f"{__package__}._{name}").FRAMEWORK
    return _BY_NAME[name]


def of(tensor: Tensor, argument: str = "tensor") -> Framework:
    """The framework that a tensor belongs to. An error calls the tensor `argument`."""
    return _BY_TYPE.get(type(tensor)) or _find(tensor, argument)


def in_use() -> list[Framework]:
    """The frameworks that have been asked for so far, by name or by a tensor."""
    return list(_BY_NAME.values())


def _find(tensor: Tensor, argument: str) -> Framework:
    for name in reversed(NAMES):
        # Nobody holds a tensor of a framework that has not been imported.
        if sys.modules.get(name) and get(name).owns(tensor):
            return _BY_TYPE.setdefault(type(tensor), get(name))
    raise TypeError(
        f"{argument} must be a Paddle, torch or NumPy tensor, got {type(tensor).__name__}"
    )
