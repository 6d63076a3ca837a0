"""Keys or values in a layer's cache: scattering new ones, and gathering them in float32."""

import math

import numpy as np
import paddle

from fd_ops.backends.composed import fp8
from fd_ops.backends.composed.tensors import Integers, put, take
from fd_ops.runtime.frameworks import Tensor


class Paged:
    """A `[num_blocks, num_kv_heads, block_size, head_dim]` tensor, and its scales if it has any."""

    def __init__(self, data: Tensor, scales: Tensor | None) -> None:
        _, num_heads, self.block_size, _ = data.shape
        self.heads = np.arange(num_heads)
        self.rows = _Rows(data)
        self.scales = None if scales is None else _Rows(scales)

    def write(self, slots: Integers, x: Tensor, model_dtype: paddle.dtype) -> None:
        """Stores float32 `[len(slots), num_kv_heads, head_dim]`."""
        blocks, offsets = np.divmod(slots[:, None], self.block_size)
        if self.scales is not None:
            x, scales = fp8.quantize(x, self.scales.pieces.dtype, model_dtype)
            self.scales.put((blocks, self.heads, offsets), scales)
        self.rows.put((blocks, self.heads, offsets), x)

    def read(self, blocks: Integers, positions: Integers) -> Tensor:
        """`[batch, num_kv_heads, keys, head_dim]` for `[batch, keys]` tokens."""
        where = (blocks[:, None], self.heads[:, None], positions[:, None] % self.block_size)
        x = self.rows.take(where)
        return x if self.scales is None else fp8.decode(x) * self.scales.take(where)


class _Rows:
    """A tensor's rows, or its scales, by block, head and offset in the block.

    Paddle would copy a strided tensor whole to read from it, and overrun it to write. So the memory
    that the tensor spans is indexed instead, as a contiguous matrix of equal pieces of rows.
    """

    def __init__(self, tensor: Tensor) -> None:
        row_size = math.prod(tensor.shape[3:])
        last = np.subtract(tensor.shape[:3], 1)
        strides = np.where(last > 0, tensor.get_strides()[:3], 0)
        width = math.gcd(row_size, *strides)
        self.steps = strides // width
        self.in_row = np.arange(row_size // width)
        if tensor.is_contiguous():
            self.pieces = tensor.reshape([-1, width])
        else:
            count = int(last @ self.steps) + len(self.in_row)
            self.pieces = tensor.as_strided([count, width], [width, 1], tensor.offset)
        if tensor.dtype == paddle.float8_e4m3fn:
            self.pieces = self.pieces.view("uint8")

    def take(self, where: tuple[Integers, ...]) -> Tensor:
        return take(self.pieces, self._pieces_at(where)).flatten(-2)

    def put(self, where: tuple[Integers, ...], values: Tensor) -> None:
        indices = self._pieces_at(where).ravel()
        put(self.pieces, indices, values.reshape([len(indices), -1]))

    def _pieces_at(self, where: tuple[Integers, ...]) -> Integers:
        first = np.stack(np.broadcast_arrays(*where), axis=-1) @ self.steps
        return np.asarray(first[..., None] + self.in_row)
