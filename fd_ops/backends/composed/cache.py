"""Keys or values in a layer's cache: scattering new ones, and gathering them in float32."""

from dataclasses import dataclass

import numpy as np

from fd_ops.backends.composed import fp8
from fd_ops.backends.composed.tensors import Integers, put, take
from fd_ops.runtime.frameworks import Tensor


@dataclass(frozen=True)
class Paged:
    data: Tensor  # [num_blocks, num_kv_heads, block_size, head_dim]
    scales: Tensor | None

    def write(self, slots: Integers, x: Tensor) -> None:
        """Stores float32 `[len(slots), num_kv_heads, head_dim]`."""
        _, num_heads, block_size, head_dim = self.data.shape
        blocks, offsets = np.divmod(slots.repeat(num_heads), block_size)
        where, x = (
            (blocks, np.tile(np.arange(num_heads), len(slots)), offsets),
            x.reshape([-1, head_dim]),
        )
        if self.scales is not None:
            x, scales = fp8.quantize(x, self.scales.dtype)
            put(self.scales, where, scales)
        put(self.data, where, x)

    def read(self, blocks: Integers, positions: Integers) -> Tensor:
        """`[batch, num_kv_heads, keys, head_dim]` for `[batch, keys]` tokens."""
        _, num_heads, block_size, head_dim = self.data.shape
        heads = np.arange(num_heads)[:, None]
        rows = (blocks[:, None] * num_heads + heads) * block_size + positions[:, None] % block_size
        x = take(self.data.reshape([-1, head_dim]), rows)
        if self.scales is None:
            return x
        return fp8.decode(x) * take(self.scales.reshape([-1, 1]), rows)
