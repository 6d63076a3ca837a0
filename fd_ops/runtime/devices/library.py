"""The compiled library of each kind of device. It is loaded at first use."""

from fd_ops import _native


def is_built(kind: str) -> bool:
    """Whether this installation has the library, whatever cards are present."""
    return _native.is_built(kind)


def device_count(kind: str) -> int:
    """How many such devices the ops can use: 0 without the library, a driver or a card."""
    return _native.device_count(kind) if is_built(kind) else 0


def available(kind: str) -> bool:
    """Whether the ops can run on this kind of device here."""
    return device_count(kind) > 0


def kernel_sets(kind: str) -> tuple[str, ...]:
    """The kernel sets that this machine can run, best first. The best is the default."""
    return tuple(_native.kernel_sets(kind))


def select_kernels(kind: str, name: str) -> None:
    """Use one of `kernel_sets(kind)` in the whole process. A plan serves the set that made it."""
    _native.select_kernels(kind, name)
