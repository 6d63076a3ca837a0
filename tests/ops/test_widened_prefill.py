"""Prompts that are long enough for an H100 to widen their FP8 keys beforehand, and padded ones."""

import pytest

from .batches import random_batch
from .cases import FORMATS, FP8, MLA_DIM, each
from .checks import assert_same_bits

pytestmark = pytest.mark.cuda

# The first and the last are widened, and the others have too few rows.
SEQS = (170, 501), (1, 300), (30, 200), (0, 0), (210, 210)
LONG = FP8.but(seqs=SEQS, num_heads=32, padding=3)
ODD = FORMATS["bf16"].but(seqs=SEQS, num_heads=32, padding=3, head_dim=120)
CASES = {
    **{f"bf16_dim{dim}": ODD.but(head_dim=dim) for dim in (72, 120, 248)},
    "bf16_dim192_104": ODD.but(head_dim=192, narrow_v=104),
    "bf16_window": ODD.but(window_left=201, block_size=48),
    "bf16_deterministic": ODD.but(seqs=((100, 2100),), num_heads=128, deterministic=True),
    **{f"dim{dim}": LONG.but(head_dim=dim) for dim in (40, 64, 96, 128, 256, 512, MLA_DIM)},
    "dim192_128": LONG.but(head_dim=192, narrow_v=128),
    "dim200_72": LONG.but(head_dim=200, narrow_v=72),
    "fp16": FORMATS["fp16_fp8"].but(seqs=SEQS, num_heads=32, scale_dtype="float32"),
    "block48": LONG.but(block_size=48),
    "window": LONG.but(window_left=201, block_size=16),
    "chunks": LONG.but(chunk_size=250, num_heads=64, block_size=16),
    "not_causal": LONG.but(causal=False, softcap=20.0, sinks=True),
    "all_values": LONG.but(v_gains=(1e-6, 1e6), q_gain=6.0),
    "rising_logits": LONG.but(k_gains=(1e-3, 3.0)),
    "huge_queries": LONG.but(q_gain=1e7, k_gains=(1e-11, 2e-7)),
    "deterministic": LONG.but(seqs=((100, 2100),), num_heads=64, deterministic=True),
}


@pytest.mark.sanitize
@each("case", CASES)
def test_matches_the_reference(backend, case):
    backend.check(case)


def test_keys_without_room_in_the_scratch_give_the_same_bits(backend):
    """The scratch holds the first of three equal sequences, and a part of the second."""
    batch = random_batch(FP8.but(seqs=((160, 20_001),), num_heads=64, num_kv_heads=8, head_dim=256))
    tensors = backend.upload(batch)
    out, _ = backend.attend(
        tensors,
        q=tensors["q"].repeat(3, 1, 1),
        block_table=tensors["block_table"].repeat(3, 1),
        seq_lens=tensors["seq_lens"].repeat(3),
        cu_seqlens_q=tensors["cu_seqlens_q"].new_tensor([0, 160, 320, 480]),
    )
    assert_same_bits(out[160:320], out[:160], "partly widened")
    assert_same_bits(out[320:], out[:160], "not widened")


@each("case", {"fp8": LONG, "bf16": ODD})
def test_bad_block_is_flagged(backend, case):
    tensors = backend.upload(random_batch(case))
    tensors["block_table"][0, 2] = 2**30
    with pytest.raises(ValueError, match="block"):
        backend.attend(tensors)
