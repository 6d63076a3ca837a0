"""FastDeploy's functions for host memory and for swaps that return when done."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fd_ops import _native, frameworks
from fd_ops.devices import Device
from fd_ops.ops import blocks
from fd_ops.ops.current_device import current_device
from fd_ops.ops.memory import HostBuffer, Route
from fd_ops.ops.scalars import check_integer
from fd_ops.ops.streams import Stream

__all__ = ["cuda_host_alloc", "cuda_host_free", "swap_cache_all_layers"]

_buffers: dict[int, HostBuffer] = {}  # by address


def cuda_host_alloc(size: int, flags: int = 0) -> int:
    """The address of `size` bytes of host memory, pinned if the current device is a GPU.

    `flags` are those of `cudaHostAlloc`. A size of 0 gives the address 0.
    """
    size, flags = check_integer(size, "size", 0), check_integer(flags, "flags", 0, 7)
    buffer = HostBuffer(size, current_device(), flags)
    if size:
        _buffers[buffer.address] = buffer
    return buffer.address


def cuda_host_free(ptr: int) -> None:
    """Frees memory from `cuda_host_alloc`, once no swap is using it. The address 0 is ignored."""
    if check_integer(ptr, "ptr", 0) and _buffers.pop(int(ptr), None) is None:
        raise ValueError(f"ptr {ptr:#x} is not from cuda_host_alloc, or was already freed")


def swap_cache_all_layers(
    tensors: Sequence[Any],
    cpu_ptrs: Sequence[int],
    max_cpu_blocks: int,
    gpu_ids: Sequence[int],
    cpu_ids: Sequence[int],
    device_id: int,
    mode: int,
) -> None:
    """Copies blocks of every tensor to the host (`mode` 0) or back (1), and returns when done.

    `cpu_ptrs[i]` points into memory from `cuda_host_alloc`, at `max_cpu_blocks` blocks shaped like
    those of `tensors[i]`. The copy is one launch on the framework's current stream.
    """
    route = Route(check_integer(mode, "mode", 0, 1))
    max_cpu_blocks = check_integer(max_cpu_blocks, "max_cpu_blocks", 0)
    check_integer(device_id, "device_id", 0)
    if len(tensors) != len(cpu_ptrs):
        raise ValueError(f"cpu_ptrs must have {len(tensors)} pointers, got {len(cpu_ptrs)}")
    if not len(tensors):
        return
    framework = frameworks.of(tensors[0], "tensors[0]")
    rows, kind, index = _native.describe_blocks(framework._calls._bridge, list(tensors))
    device, (addresses, num_blocks, block_bytes) = Device(kind, index), rows.T
    if device.kind != "cpu" and device_id != device.index:
        raise ValueError(
            f"device_id must be {device.index}, where the tensors are, got {device_id}"
        )

    # Held to the end, in case another thread frees them meanwhile.
    held = _buffers_of(cpu_ptrs, max_cpu_blocks, block_bytes.tolist(), device)

    on_device = (addresses, num_blocks, gpu_ids, "gpu_ids")
    on_host = (np.array(cpu_ptrs, np.int64), np.full(len(rows), max_cpu_blocks), cpu_ids, "cpu_ids")
    ends = (on_host, on_device) if mode else (on_device, on_host)
    starts, counts, ids, names = zip(*ends, strict=True)
    table = np.stack([*starts, block_bytes, block_bytes, block_bytes, *counts], axis=1)
    stream = Stream.current(framework, device)
    src_ids, dst_ids = map(blocks.as_ids, ids, names)
    stream.copy(route, [(table, src_ids, dst_ids)], names)
    stream.synchronize()
    del held


def _buffers_of(
    pointers: Sequence[int], num_blocks: int, block_bytes: list[int], device: Device
) -> list[HostBuffer]:
    """The allocations in which the pointers have room for their blocks."""
    held: list[HostBuffer] = []
    for index, (pointer, size) in enumerate(zip(pointers, block_bytes, strict=True)):
        if type(pointer) is not int:
            pointer = check_integer(pointer, f"cpu_ptrs[{index}]", 0)
        if not held or not 0 <= pointer - held[-1].address < held[-1].nbytes:
            held.append(_buffer_at(pointer, index, device))
        room = (held[-1].address + held[-1].nbytes - pointer) // size
        if num_blocks > room:
            raise ValueError(
                f"cpu_ptrs[{index}] has room for {room} blocks of {size} bytes, "
                f"but max_cpu_blocks is {num_blocks}"
            )
    return held


def _buffer_at(pointer: int, index: int, device: Device) -> HostBuffer:
    around = (b for b in list(_buffers.values()) if 0 <= pointer - b.address < b.nbytes)
    buffer = _buffers.get(pointer) or next(around, None)
    if buffer is None:
        raise ValueError(
            f"cpu_ptrs[{index}] ({pointer:#x}) is not from cuda_host_alloc, or was freed"
        )
    if device.kind not in ("cpu", buffer.device.kind):
        raise ValueError(
            f"cpu_ptrs[{index}] was allocated for the {buffer.device.kind} device, but the tensors "
            f"are on {device.kind}: call set_device before cuda_host_alloc"
        )
    return buffer
