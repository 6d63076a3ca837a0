"""Attention over every shape of model, cache and batch."""

import numpy as np
import pytest

from .cases import (
    BATCHES,
    BF16,
    BLOCK_SIZES,
    FP8,
    HEAD_DIMS,
    MLA_DIM,
    bf16_and_fp8,
    decode,
    decode_and_mixed,
    each,
    every_batch,
    every_format,
    gqa_and_mla,
)


@pytest.mark.parametrize(
    "seqs",
    [
        pytest.param(seqs, id=name, marks=pytest.mark.sanitize if name == "mixed" else ())
        for name, seqs in BATCHES.items()
    ],
)
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@every_format
@pytest.mark.bf16_products
def test_formats_and_head_sizes(backend, base, head_dim, seqs):
    backend.check(base.but(head_dim=head_dim, seqs=seqs))


@pytest.mark.sanitize
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@bf16_and_fp8
def test_a_batch_that_only_looks_like_drafts(backend, base, head_dim):
    """Its tokens are a multiple of its sequences, from which a GPU chooses one launch."""
    backend.check(base.but(head_dim=head_dim, seqs=((1, 900), (15, 200))))


@decode_and_mixed
@gqa_and_mla
@pytest.mark.parametrize("block_size", [size for size in BLOCK_SIZES if size != BF16.block_size])
@bf16_and_fp8
def test_block_sizes(backend, base, block_size, head_dim, seqs):
    backend.check(base.but(block_size=block_size, head_dim=head_dim, seqs=seqs))


@each("seqs", {"decode": decode(3, 130, 515), "mixed": ((1, 200), (2, 70), (37, 101), (5, 5))})
@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads"),
    [(1, 1), (12, 12), (16, 8), (9, 3), (40, 8), (24, 4), (28, 4), (8, 1), (18, 2), (64, 4),
     (17, 1), (48, 2), (32, 1), (64, 1), (71, 1), (128, 1)],
)  # fmt: skip
@bf16_and_fp8
def test_head_ratios(backend, base, num_heads, num_kv_heads, seqs):
    backend.check(base.but(num_heads=num_heads, num_kv_heads=num_kv_heads, seqs=seqs))


@pytest.mark.sanitize
@each("seqs", {"decode": decode(3, 130, 1100), "draft": ((2, 200), (1, 70), (7, 101))})
@pytest.mark.parametrize("num_heads", [5, 16, 40, 128])
@bf16_and_fp8
def test_mla_head_counts(backend, base, num_heads, seqs):
    backend.check(base.but(head_dim=MLA_DIM, num_heads=num_heads, scale=192**-0.5, seqs=seqs))


@pytest.mark.sanitize
@pytest.mark.parametrize("new", [2, 4, 8, 16, 33])
@bf16_and_fp8
def test_equal_numbers_of_new_tokens(backend, base, new):
    backend.check(base.but(seqs=tuple((new, length) for length in (new, 65, 130, 1025))))


@each(
    "changes",
    {
        "one": dict(seqs=decode(20_011)),
        "few": dict(seqs=decode(9000, 3, 4097, 8192)),
        "drafts": dict(seqs=((4, 8194), (3, 5000))),
        "small_blocks": dict(seqs=decode(12_345), head_dim=64, block_size=16),
        "wide_heads": dict(seqs=decode(5000), head_dim=256, block_size=256),
        "large_group": dict(seqs=decode(6000, 70), num_heads=40, num_kv_heads=1),
        "mla": dict(seqs=decode(6001, 900), head_dim=MLA_DIM, num_heads=16),
        "chunk": dict(seqs=((150, 5000),), num_heads=4, num_kv_heads=1),
        "chunk_and_decode": dict(seqs=((1, 7000), (67, 3000), (1, 2), (2, 4100))),
    },
)
@bf16_and_fp8
def test_long_sequences(backend, base, changes):
    backend.check(base.but(**changes))


@pytest.mark.sanitize
@bf16_and_fp8
def test_one_sequence_split_over_the_whole_device(backend, base):
    backend.check(base.but(seqs=decode(9001), num_heads=4, num_kv_heads=1))


@bf16_and_fp8
@pytest.mark.parametrize("num_heads", [1, 3, 4, 5])
def test_odd_and_even_numbers_of_parts(backend, base, num_heads):
    """Peaked, so that a part which is lost or counted twice shows."""
    seqs = decode(*(256 * parts for parts in (4, 5, 6, 9, 31, 33)))
    backend.check(base.but(seqs=seqs, num_heads=num_heads, num_kv_heads=1, q_gain=3.0))


@each(
    "changes",
    {
        "long": dict(seqs=((1100, 1100),), num_heads=4, num_kv_heads=1),
        "tile_edges": dict(seqs=((128, 128), (129, 257), (127, 256), (64, 65), (256, 300))),
        "one_head_each": dict(seqs=((300, 300), (200, 450)), num_heads=3, num_kv_heads=3),
        "more_tiles_than_cores": dict(seqs=((90, 100),) * 9, num_heads=32, num_kv_heads=8),
    },
)
@bf16_and_fp8
def test_prefill(backend, base, changes):
    backend.check(base.but(**changes))


@pytest.mark.parametrize(
    ("num_seqs", "most_new"),
    [(300, 1), pytest.param(1100, 1, marks=pytest.mark.sanitize), (300, 6)],
)
@bf16_and_fp8
def test_many_short_sequences(backend, base, num_seqs, most_new):
    rng = np.random.default_rng(num_seqs)
    new = rng.integers(1, most_new + 1, num_seqs)
    lengths = new + rng.integers(0, 30_000 // num_seqs, num_seqs)
    backend.check(
        base.but(seqs=tuple(zip(new.tolist(), lengths.tolist(), strict=True)), block_size=16)
    )


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("head_dim", "narrow_v"), [*((dim, None) for dim in (64, 80, 96, 120, 128, 256)), (192, 128)]
)
def test_short_and_tall_tiles_of_codes_in_turn(backend, head_dim, narrow_v):
    """Each thread block runs several. The second consumer has no rows of the short ones."""
    rng = np.random.default_rng(head_dim)
    seqs = zip([5, 20] * 80, rng.integers(20, 700, 160).tolist(), strict=True)
    heads = dict(num_heads=16, num_kv_heads=4, head_dim=head_dim, narrow_v=narrow_v)
    backend.check(FP8.but(seqs=tuple(seqs), **heads))


def test_more_than_a_thousand_short_prefills(backend):
    seqs = tuple((3, 3 + seq % 20) for seq in range(1100))
    backend.check(BF16.but(seqs=seqs, num_heads=6, num_kv_heads=1, head_dim=64, block_size=16))


@decode_and_mixed
@pytest.mark.parametrize("spare_columns", [0, 2000])
def test_table_width_is_free(backend, spare_columns, seqs):
    backend.check(BF16.but(seqs=(*seqs, (1, 768)), spare_columns=spare_columns))


@every_batch
@gqa_and_mla
def test_padding_tokens_see_nothing(backend, head_dim, seqs):
    backend.check(BF16.but(seqs=seqs, head_dim=head_dim, padding=37))


@decode_and_mixed
@pytest.mark.parametrize(
    ("dtype", "cache_dtype"),
    [
        ("float32", "bfloat16"),
        ("float32", "float16"),
        ("float32", "uint8"),
        ("bfloat16", "float32"),
        ("bfloat16", "float16"),
        ("float16", "float32"),
        ("float16", "bfloat16"),
    ],
)
@pytest.mark.bf16_products
def test_cache_of_another_dtype(backend, dtype, cache_dtype, seqs):
    backend.check(BF16.but(dtype=dtype, cache_dtype=cache_dtype, seqs=seqs))
