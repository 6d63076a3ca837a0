"""Arrays of equal blocks, and scattered copies between them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fd_ops.runtime import frameworks
from fd_ops.runtime.devices import Device
from fd_ops.runtime.frameworks.dtypes import ITEM_SIZES

Ids = NDArray[np.int64]
CopyTable = NDArray[np.int64]  # [tensors, 7], as CopyRow in csrc/python/checked_group.h
CopyGroup = tuple[CopyTable, Ids, Ids]  # with the source ids, then the destination ids


class BlockArray(NamedTuple):
    """Block i is the `block_bytes` bytes at `address + i * stride`."""

    address: int
    num_blocks: int
    block_bytes: int
    stride: int


class Dense(NamedTuple):
    """A contiguous tensor whose first axis is the block id."""

    address: int
    shape: tuple[int, ...]
    dtype: str
    device: Device

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]

    @property
    def blocks(self) -> BlockArray:
        block_bytes = math.prod(self.shape[1:]) * ITEM_SIZES[self.dtype]
        return BlockArray(self.address, self.shape[0], block_bytes, block_bytes)


def dense(tensor: Any, name: str) -> Dense:
    """Describes the argument `name`, which must be contiguous."""
    found = frameworks.of(tensor, name).describe(tensor)
    shape = tuple(found.shape)
    if not shape or 0 in shape:
        raise ValueError(f"{name} must have at least one axis and one element, got {list(shape)}")
    if found.dtype not in ITEM_SIZES:
        raise TypeError(f"{name} must be one of {', '.join(ITEM_SIZES)}, got {found.dtype}")
    for axis, (size, stride) in enumerate(zip(shape, found.strides, strict=True)):
        if size > 1 and stride != math.prod(shape[axis + 1 :]):
            raise ValueError(
                f"{name} must be contiguous, got shape {list(shape)} "
                f"with strides {list(found.strides)}"
            )
    if found.read_only:
        raise ValueError(f"{name} must be writable, got a read-only array")
    return Dense(found.address, shape, found.dtype, found.device)


def common_device(tensors: Iterable[Dense], name: str) -> Device:
    found = {tensor.device for tensor in tensors}
    if len(found) != 1:
        listed = " and ".join(sorted(map(str, found))) or "no tensor"
        raise ValueError(f"{name} must be tensors on one device, got {listed}")
    return found.pop()


def as_ids(ids: Any, name: str) -> Ids:
    """A private copy of a list, array or tensor of block ids."""
    if not isinstance(ids, (Sequence, np.ndarray)):
        ids = frameworks.of(ids, name).to_numpy(ids)
    array = np.asarray(ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(
            f"{name} must be a flat list of integers, got {array.dtype} {list(array.shape)}"
        )
    return array.astype(np.int64)


def copy_table(sources: Iterable[BlockArray], targets: Iterable[BlockArray]) -> CopyTable:
    rows = []
    for src, dst in zip(sources, targets, strict=True):
        if src.block_bytes != dst.block_bytes:
            raise ValueError(
                f"blocks of {src.block_bytes} bytes cannot be copied to blocks of {dst.block_bytes}"
            )
        counts = (src.num_blocks, dst.num_blocks)
        rows.append((src.address, dst.address, src.stride, dst.stride, src.block_bytes, *counts))
    return np.array(rows, np.int64).reshape(-1, 7)


def side_by_side(arrays: Sequence[BlockArray], address: int, num_blocks: int) -> list[BlockArray]:
    """Arrays like `arrays` in one buffer, so that all the parts of a block are contiguous."""
    stride = sum(array.block_bytes for array in arrays)
    packed = []
    for array in arrays:
        packed.append(BlockArray(address, num_blocks, array.block_bytes, stride))
        address += array.block_bytes
    return packed
