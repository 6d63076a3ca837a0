"""Errors that kernels flag on a device, where a call cannot wait for them."""

from fd_ops import _native
from fd_ops.runtime.devices import Device
from fd_ops.runtime.frameworks import Tensor, of
from fd_ops.runtime.frameworks.registry import in_use


def check_errors(like: Tensor | None = None) -> None:
    """Wait for the device, and raise `ValueError` for the first bad value that a kernel met.

    A GPU kernel skips a length, block id, slot or position that is out of range and raises a flag,
    which this reports and clears. On the CPU the op itself raises.

    Args:
        like: a tensor on the device to check, whose framework's current stream is waited for.
            None waits for all streams of every device on which an op has run.
    """
    if like is not None:
        framework = of(like, "like")
        device = framework.describe(like).device
        _native.check_errors(device.kind, device.index, framework.current_stream(device))
        return
    for kind, index in _native.used_devices():
        for framework in in_use():
            if framework.supports(Device(kind, index)):
                framework.synchronize(Device(kind, index))
        _native.check_errors(kind, index, 0)
