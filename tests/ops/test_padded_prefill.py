"""Wide tiles whose rows are shorter than their kernel's."""

import pytest

from .batches import random_batch
from .cases import FORMATS, FP8, each

pytestmark = pytest.mark.cuda

SEQS = (170, 501), (1, 300), (30, 200), (0, 0), (210, 210)
ODD = FORMATS["bf16"].but(seqs=SEQS, num_heads=32, padding=3, head_dim=120)
CODES = FP8.but(seqs=SEQS, padding=3, head_dim=120)
CASES = {
    **{f"dim{dim}": ODD.but(head_dim=dim) for dim in (72, 120, 248)},
    **{f"fp8_dim{dim}": CODES.but(head_dim=dim) for dim in (40, 120, 248)},
    "dim192_104": ODD.but(head_dim=192, narrow_v=104),
    "fp8_dim200_72": CODES.but(head_dim=200, narrow_v=72),
    "window": ODD.but(window_left=201, block_size=48),
    "deterministic": ODD.but(seqs=((100, 2100),), num_heads=128, deterministic=True),
}


@pytest.mark.sanitize
@each("case", CASES)
def test_matches_the_reference(backend, case):
    backend.check(case)


@each("case", {"bf16": ODD, "fp8": CODES})
def test_bad_block_is_flagged(backend, case):
    tensors = backend.upload(random_batch(case))
    tensors["block_table"][0, 2] = 2**30
    with pytest.raises(ValueError, match="block"):
        backend.attend(tensors)
