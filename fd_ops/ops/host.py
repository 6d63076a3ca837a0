"""FastDeploy's functions for host memory and for swaps that return when done."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fd_ops import frameworks
from fd_ops.devices import Device
from fd_ops.ops import blocks
from fd_ops.ops.current_device import current_device
from fd_ops.ops.memory import HostBuffer, Route, check_integer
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
    described = [blocks.dense(tensor, f"tensors[{i}]") for i, tensor in enumerate(tensors)]
    device = blocks.common_device(described, "tensors")
    if device.kind != "cpu" and device_id != device.index:
        raise ValueError(
            f"device_id must be {device.index}, where the tensors are, got {device_id}"
        )

    on_device = [tensor.blocks for tensor in described]
    on_host = [
        array._replace(address=check_integer(ptr, f"cpu_ptrs[{i}]", 0), num_blocks=max_cpu_blocks)
        for i, (array, ptr) in enumerate(zip(on_device, cpu_ptrs, strict=True))
    ]
    # Held to the end, in case another thread frees them meanwhile.
    held = [_buffer_of(array, f"cpu_ptrs[{i}]", device) for i, array in enumerate(on_host)]

    ends = [(on_device, gpu_ids, "gpu_ids"), (on_host, cpu_ids, "cpu_ids")]
    (src, src_ids, src_name), (dst, dst_ids, dst_name) = ends[:: -1 if mode else 1]
    ids = (blocks.as_ids(src_ids, src_name), blocks.as_ids(dst_ids, dst_name))
    stream = Stream.current(frameworks.of(tensors[0]), device)
    stream.copy(route, [(blocks.copy_table(src, dst), *ids)], (src_name, dst_name))
    stream.synchronize()
    del held


def _buffer_of(array: blocks.BlockArray, name: str, device: Device) -> HostBuffer:
    buffer = _buffers.get(array.address)
    if buffer is None:
        around = (b for b in list(_buffers.values()) if 0 <= array.address - b.address < b.nbytes)
        buffer = next(around, None)
    if buffer is None:
        raise ValueError(f"{name} ({array.address:#x}) is not from cuda_host_alloc, or was freed")
    room = buffer.address + buffer.nbytes - array.address
    if array.num_blocks * array.block_bytes > room:
        raise ValueError(
            f"{name} has room for {room // array.block_bytes} blocks of {array.block_bytes} bytes, "
            f"but max_cpu_blocks is {array.num_blocks}"
        )
    if device.kind not in ("cpu", buffer.device.kind):
        raise ValueError(
            f"{name} was allocated for the {buffer.device.kind} device, but the tensors are on "
            f"{device.kind}: call set_device before cuda_host_alloc"
        )
    return buffer
