"""Hostile inputs for attention, in NumPy, with the answer that the reference gives.

Blocks are shuffled. Every slot, scale and table entry that no query may read holds NaN or junk.
"""

import functools
from dataclasses import dataclass

import numpy as np

from fd_ops import reference

FP8_NAN = 0x7F
K, V = 0, 1  # sides
POOL_ROWS = 2053


@dataclass(frozen=True)
class Rows:
    """Keys or values as a cache stores them: `[..., head_dim]`, and any scales `[...]`."""

    data: np.ndarray
    scales: np.ndarray | None
    bits: int | None = None  # in an integer format

    def __getitem__(self, index):
        return Rows(
            self.data[index], None if self.scales is None else self.scales[index], self.bits
        )

    def __setitem__(self, index, rows):
        self.data[index] = rows.data
        if self.scales is not None:
            self.scales[index] = rows.scales

    def decoded(self):
        if self.scales is None:
            return self.data.astype(np.float64)
        if self.bits:
            return reference.dequantize_integers(self.data, self.scales, self.bits)
        return reference.dequantize(self.data, self.scales)


def encode(x, case, side=K):
    x = np.asarray(x, np.float32)
    if bits := case.bits[side]:
        scale_dtype = case.scale_dtype or case.dtype
        return Rows(*reference.quantize_integers(x, bits, scale_dtype, values=side == V), bits)
    if case.fp8:
        return Rows(*reference.quantize(x, case.scale_dtype or case.dtype, case.dtype))
    return Rows(x.astype(case.cache_dtype), None)


def filled_cache(case, num_blocks, nan=True, head_dim=None, side=K):
    """One cache tensor and its scales, all NaN or all zero."""
    bits = case.bits[side]
    columns = (head_dim or case.head_dim) // (2 if bits == 4 else 1)
    shape = (num_blocks, case.num_kv_heads, case.block_size, columns)
    value, code = (np.nan, FP8_NAN) if nan else (0, 0)
    if case.scaled:
        scales = np.full(shape[:-1], value, case.scale_dtype or case.dtype)
        return Rows(np.full(shape, code, case.cache_dtype), scales, bits)
    return Rows(np.full(shape, np.array(value, case.cache_dtype)), None)


def cache_arguments(k_cache, v_cache):
    """The keyword arguments that every op takes for a cache; `v_cache` is None for MLA."""
    v_data, v_scale = (v_cache.data, v_cache.scales) if v_cache else (None, None)
    return dict(k_cache=k_cache.data, k_scale=k_cache.scales, v_cache=v_data, v_scale=v_scale)


def named_format(case):
    return {"cache_format": case.cache_format} if case.cache_format else {}


def sinks(num_heads):
    """From one that outweighs thousands of keys to one that a single key outweighs, and none."""
    values = np.linspace(9, -2, num_heads, dtype=np.float32)
    values[2::5] = -np.inf
    return values


def options(case):
    """The keyword arguments that `fd_ops.attention` and the reference share."""
    slopes = 2.0 ** np.linspace(-1, -9, case.num_heads, dtype=np.float32)
    names = ("scale", "causal", "window_left", "window_right", "chunk_size", "softcap")
    return {name: getattr(case, name) for name in names} | dict(
        alibi_slopes=slopes if case.alibi else None,
        use_sqrt_alibi=case.alibi == "sqrt",
        sinks=sinks(case.num_heads) if case.sinks else None,
    )


class Batch:
    """`q`, and each sequence's `keys` and `values` (Rows; values are unused for MLA), paged."""

    def __init__(self, case, q, keys, values, tree_mask=None):
        self.case, self.keys, self.values, self.tree_mask = case, keys, values, tree_mask
        self.q = np.asarray(q).astype(case.dtype)
        self.seq_lens = np.array([length for _, length in case.seqs], np.int32)
        self.cu_seqlens_q = np.cumsum([0, *(new for new, _ in case.seqs)]).astype(np.int32)
        self.block_table, self.num_blocks = _shuffled_table(case)
        self.k_cache = self._paged(keys, case.head_dim, K)
        self.v_cache = None if case.mla else self._paged(values, case.v_head_dim, V)

    def _paged(self, sequences, head_dim, side):
        cache = filled_cache(self.case, self.num_blocks, head_dim=head_dim, side=side)
        size = self.case.block_size
        for seq, rows in enumerate(sequences):
            positions = np.arange(_first_block(self.case, seq) * size, self.seq_lens[seq])
            cache[self.block_table[seq, positions // size], :, positions % size] = rows[positions]
        return cache

    def tokens(self, seq):
        return slice(*self.cu_seqlens_q[seq : seq + 2])

    def arguments(self):
        """Keyword arguments of `fd_ops.attention`."""
        case = self.case
        one_each = not case.padding and all(new == 1 for new, _ in case.seqs)
        return dict(
            q=self.q,
            block_table=self.block_table,
            seq_lens=self.seq_lens,
            cu_seqlens_q=None if one_each else self.cu_seqlens_q,
            tree_mask=self.tree_mask,
            v_head_dim=case.v_head_dim if case.mla else None,
            deterministic=case.deterministic,
            **named_format(case),
            **cache_arguments(self.k_cache, self.v_cache),
            **options(case),
        )

    @functools.cached_property
    def expected(self):
        """The reference's output and LSE."""
        case = self.case
        out = np.zeros((len(self.q), case.num_heads, case.v_head_dim))
        lse = np.full(out.shape[:2], sinks(case.num_heads) if case.sinks else -np.inf, np.float64)
        for seq in range(len(case.seqs)):
            tokens, k = self.tokens(seq), self.keys[seq].decoded()
            v = k[..., : case.v_head_dim] if case.mla else self.values[seq].decoded()
            tree_mask = None if self.tree_mask is None else self.tree_mask[tokens]
            out[tokens], lse[tokens] = reference.dense_attention(
                self.q[tokens], k, v, tree_mask=tree_mask, **options(case)
            )
        return out, lse


def _first_block(case, seq):
    """Blocks before this one lie wholly left of every query's window or chunk."""
    new, length = case.seqs[seq]
    position = max(0, length - max(new, 1))
    window = 0 if case.window_left < 0 else position - case.window_left
    chunk = position - position % case.chunk_size if case.chunk_size else 0
    return max(window, chunk) // case.block_size


def _shuffled_table(case):
    """The block table and the number of blocks. Block 0 is never used, so it stays NaN."""
    rng = np.random.default_rng(case.seed)
    counts = np.array([-(-length // case.block_size) for _, length in case.seqs], int)
    num_blocks, columns = (
        int(counts.sum()) + 2,
        np.arange(counts.max(initial=1) + case.spare_columns),
    )
    junk = rng.choice([-1, 0, num_blocks, 2**31 - 1, -(2**31)], (len(counts), len(columns)))
    used = columns < counts[:, None]
    table = junk.copy()
    table[used] = 1 + rng.permutation(num_blocks - 1)[: counts.sum()]
    for (first, *others), tokens in case.shared:
        table[others, : tokens // case.block_size] = table[first, : tokens // case.block_size]
    used &= columns >= np.array([_first_block(case, seq) for seq in range(len(counts))])[:, None]
    return np.where(used, table, junk).astype(np.int32), num_blocks


@functools.cache
def _pool(head_dim, dtype, bits):
    """Normal rows to draw from, since drawing is far cheaper than generating and rounding."""
    rows = np.random.default_rng(head_dim).standard_normal((POOL_ROWS, head_dim), np.float32)
    if bits:
        return Rows(*reference.quantize_integers(rows, bits, "float32"), bits)
    return (
        Rows(*reference.quantize(rows, "float32"))
        if dtype == "uint8"
        else Rows(rows.astype(dtype), None)
    )


def _random_rows(rng, case, head_dim, gains, side=K):
    """Each sequence's tokens."""
    pool, sequences = _pool(head_dim, case.cache_dtype, case.bits[side]), []
    for _, length in case.seqs:
        rows = pool[rng.integers(POOL_ROWS, size=(length, case.num_kv_heads))]
        if case.scaled:
            scales = rows.scales * np.exp(rng.uniform(*np.log(gains), rows.scales.shape))
            rows = Rows(rows.data, scales.astype(case.scale_dtype or case.dtype), rows.bits)
        sequences.append(rows)
    for (first, *others), tokens in case.shared:
        for seq in others:
            sequences[seq][:tokens] = sequences[first][:tokens]
    return sequences


def _random_tree(rng, case):
    """Each new token sees itself and its ancestors in a random forest."""
    masks = []
    for new, _ in case.seqs:
        start = len(masks)
        for node in range(new):
            parent = int(rng.integers(-1, node))
            masks.append(1 << node | (masks[start + parent] if parent >= 0 else 0))
    return np.array(masks + [2**64 - 1] * case.padding, np.uint64).view(np.int64)


@functools.lru_cache(maxsize=4)  # a case runs on each kernel set in turn
def random_batch(case):
    """Shared between tests: do not modify it."""
    rng = np.random.default_rng(case.seed + 1)
    num_tokens = sum(new for new, _ in case.seqs)
    shape = (num_tokens + case.padding, case.num_heads, case.head_dim)
    q = rng.standard_normal(shape, np.float32) * case.q_gain
    q[num_tokens:] = np.nan
    keys = _random_rows(rng, case, case.head_dim, case.k_gains)
    values = None if case.mla else _random_rows(rng, case, case.v_head_dim, case.v_gains, V)
    return Batch(case, q, keys, values, _random_tree(rng, case) if case.tree else None)
