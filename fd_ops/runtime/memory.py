"""A device library's memory functions (csrc/include/fd_ops/memory.h), and pinned host memory."""

from __future__ import annotations

import enum
import functools
import weakref
from typing import Any

from fd_ops import _native
from fd_ops.runtime.devices import Device


class Route(enum.IntEnum):
    DEVICE_TO_HOST = 0
    HOST_TO_DEVICE = 1
    DEVICE_TO_DEVICE = 2


@functools.cache
def memory_of(kind: str) -> _native.Memory:
    return _native.Memory(kind)


def memory_for(function: str, device: Device, needs: str) -> _native.Memory:
    """`device`'s memory functions, if it has the one that the public `function` needs."""
    memory = memory_of(device.kind)
    if not memory.has(needs):
        raise NotImplementedError(f"{function} is not available on the {device.kind} device")
    return memory


class HostBuffer:
    """Host memory that `device` can copy to and from. It is freed with its last reference.

    `np.asarray` gives its bytes, and such a view counts as a reference.
    """

    def __init__(self, nbytes: int, device: Device, flags: int = 0) -> None:
        memory = memory_for("cuda_host_alloc", device, "host_alloc")
        self.nbytes = nbytes
        self.device = device
        self.address: int = 0
        if nbytes:
            self.address = memory.host_alloc(device.index, nbytes, flags)
            free = weakref.finalize(self, memory.host_free, device.index, self.address, nbytes)
            free.atexit = False

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = (self.address, False)
        return {"version": 3, "shape": (self.nbytes,), "typestr": "|u1", "data": data}
