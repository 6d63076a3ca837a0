"""Made-up activations that depend on the layer, the head and the whole prefix.

A token's *hash* covers its request's scope and every token up to it. Each head's q, k or v is the
row of a fixed table of normal numbers at (hash's index + that layer's and head's offset). So a step
costs one addition and one gather per layer, and gives the same bits on every device.
"""

import hashlib
from collections.abc import Mapping
from itertools import cycle
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np
from numpy.typing import NDArray

from fd_ops.cache import AttentionSpec
from runner.engine.step import Indexer

Hashes = NDArray[np.uint64]
_INDEX_BITS = 14
NUM_INDICES = 1 << _INDEX_BITS
_VOCABULARY = 32000
_SINK_MEAN = 4  # such a sink weighs as much as some thirty keys, so a lost one shows


def token_terms(token_ids: NDArray[Any], positions: NDArray[Any]) -> Hashes:
    """Each token's share of the hashes: a hash is the sum of these, modulo 2**64."""
    x = positions.astype(np.uint64) << np.uint64(32) | token_ids.astype(np.uint64)
    x += np.uint64(0x9E3779B97F4A7C15)  # the constants of SplitMix64
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def prefix_hashes(token_ids: NDArray[Any], scope: object) -> Hashes:
    """`[len(token_ids) + 1]`: the hash before any token, then after each."""
    first = np.frombuffer(hashlib.shake_128(repr(scope).encode()).digest(8), "<u8")
    terms = token_terms(token_ids, np.arange(len(token_ids)))
    return np.cumsum(np.concatenate([first, terms]), dtype=np.uint64)


def table_indices(hashes: Hashes) -> NDArray[np.int32]:
    return (hashes >> np.uint64(64 - _INDEX_BITS)).astype(np.int32)


def following_tokens(hashes: Hashes) -> list[int]:
    """What the made-up model says after each hash."""
    return [each % _VOCABULARY for each in hashes.tolist()]


class Activations:
    """The tables, the offsets and the sinks, on the host."""

    def __init__(self, heads: Mapping[int, AttentionSpec], dtype: str, rank: int) -> None:
        self._heads = heads
        rng = np.random.default_rng(rank)
        sizes = {size for head in heads.values() for size in _sizes(head)}
        rows = rng.standard_normal((2 * NUM_INDICES, max(sizes, default=0)), np.float32)
        self.tables: dict[int, NDArray[Any]] = {n: rows[:, :n].astype(dtype) for n in sizes}
        # By layer, for its heads of q, k and v; distinct as far as there are offsets.
        shuffled = cycle(rng.permutation(NUM_INDICES).tolist())
        self.offsets = {
            layer: np.fromiter(shuffled, np.int32, parts(head).v.stop)
            for layer, head in heads.items()
        }
        # By layer, for its indexer's key, weights and heads of q.
        self.index_offsets = {
            layer: (self.offsets[layer][0] + np.arange(1, count + 3, dtype=np.int32)) % NUM_INDICES
            for layer, head in heads.items()
            if (count := head.index_num_heads)
        }
        self.sinks = {
            layer: rng.normal(_SINK_MEAN, 1, head.num_heads).astype(np.float32)
            for layer, head in heads.items()
            if head.sinks
        }

    def rows(self, indices: NDArray[np.int32], layer: int, part: str, heads: slice) -> Any:
        """`[len(indices), heads, size]` of the part "q", "k" or "v"."""
        head = self._heads[layer]
        table = self.tables[head.v_head_dim if part == "v" else head.head_dim]
        return table[indices[:, None] + self.offsets[layer][getattr(parts(head), part)][heads]]

    def index_rows(self, indices: NDArray[np.int32], layer: int) -> Indexer:
        """The indexer's keys of all these tokens, and its query and weights of the last."""
        head, offsets = self._heads[layer], self.index_offsets[layer]
        assert head.index_head_dim and head.index_num_heads
        rows, weights = self.tables[head.index_head_dim], self.tables[head.index_num_heads]
        tokens = indices[:, None]
        return Indexer(
            q=rows[tokens[-1:] + offsets[2:]],
            k=rows[tokens + offsets[:1]],
            weights=weights[indices[-1:] + offsets[1]],
        )


class Parts(NamedTuple):
    """Where q, k and v lie among a layer's heads."""

    q: slice
    k: slice
    v: slice


def parts(head: AttentionSpec) -> Parts:
    k_end = head.num_heads + head.num_kv_heads
    v_end = k_end if head.mla else k_end + head.num_kv_heads
    return Parts(slice(0, head.num_heads), slice(head.num_heads, k_end), slice(k_end, v_end))


def _sizes(head: AttentionSpec) -> set[int]:
    """Of a layer's rows. An indexer's weights are one row."""
    sizes = (
        head.head_dim,
        not head.mla and head.v_head_dim,
        head.index_head_dim,
        head.index_num_heads,
    )
    return {size for size in sizes if size}
