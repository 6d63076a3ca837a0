"""Made-up activations that depend on the layer, the head and the whole prefix.

A token's *state* hashes its salt and every token up to it. Each head's q, k or v is the row of a
fixed table of normal numbers at (state's index + that layer's and head's offset). So a step costs
one addition and one gather per layer, and gives the same bits on every device.
"""

import hashlib
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np
from numpy.typing import NDArray

from runner.config.schema import ModelShape

States = NDArray[np.uint64]
_INDEX_BITS = 14
_NUM_INDICES = 1 << _INDEX_BITS
_VOCABULARY = 32000


def token_hashes(token_ids: NDArray[Any], positions: NDArray[Any]) -> States:
    """Each token's share of the states: a state is the sum of these, modulo 2**64."""
    x = positions.astype(np.uint64) << np.uint64(32) | token_ids.astype(np.uint64)
    x += np.uint64(0x9E3779B97F4A7C15)  # the constants of SplitMix64
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def prefix_states(token_ids: NDArray[Any], salt: str | None) -> States:
    """`[len(token_ids) + 1]`: the state before any token, then after each."""
    first = np.frombuffer(hashlib.shake_128(repr(salt).encode()).digest(8), "<u8")
    hashes = token_hashes(token_ids, np.arange(len(token_ids)))
    return np.cumsum(np.concatenate([first, hashes]), dtype=np.uint64)


def table_indices(states: States) -> NDArray[np.int32]:
    return (states >> np.uint64(64 - _INDEX_BITS)).astype(np.int32)


def following_tokens(states: States) -> list[int]:
    """What the made-up model says after each state."""
    return [int(state) % _VOCABULARY for state in states]


class Activations:
    """The table and the offsets, on the host. `shape` has this rank's heads."""

    def __init__(self, shape: ModelShape, dtype: str, rank: int, num_layers: int) -> None:
        rng = np.random.default_rng(rank)
        rows = rng.standard_normal((2 * _NUM_INDICES, shape.head_dim), np.float32)
        self.table: NDArray[Any] = rows.astype(dtype)
        q_end = shape.num_heads
        k_end = q_end + shape.num_kv_heads
        v_end = k_end if shape.mla else k_end + shape.num_kv_heads
        self.q, self.k, self.v = slice(0, q_end), slice(q_end, k_end), slice(k_end, v_end)
        # [layers of all groups, heads of q, k and v], distinct as far as there are offsets.
        shuffled = rng.permutation(_NUM_INDICES).astype(np.int32)
        self.offsets = np.resize(shuffled, (num_layers, v_end))

    def rows(self, indices: NDArray[np.int32], layer: int, part: slice, heads: slice) -> Any:
        """`[len(indices), heads, head_dim]` of the part `self.q`, `self.k` or `self.v`."""
        return self.table[indices[:, None] + self.offsets[layer, part][heads]]
