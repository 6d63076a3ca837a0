"""The kinds of device: what each can do, and the compiled library that serves it."""

from fd_ops.runtime.devices.capabilities import Capabilities, capabilities
from fd_ops.runtime.devices.device import KINDS, Device
from fd_ops.runtime.devices.library import (
    available,
    device_count,
    is_built,
    kernel_sets,
    select_kernels,
)

__all__ = [
    "KINDS",
    "Capabilities",
    "Device",
    "available",
    "capabilities",
    "device_count",
    "is_built",
    "kernel_sets",
    "select_kernels",
]
