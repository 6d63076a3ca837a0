"""Bad values inside tensors: the CPU raises at once, an accelerator at the next `check_errors`."""

import numpy as np
import pytest

import fd_ops

from .batches import random_batch
from .cases import BF16, FP8, MLA_DIM, decode, each
from .writes import Write

pytestmark = pytest.mark.sanitize

# Sequence 1 fills its row of the table, and is the last, so an overrun leaves the tensor.
SMALL = BF16.but(block_size=16, spare_columns=0)
CASES = {
    "decode": SMALL.but(seqs=decode(9, 32)),
    "fp8": SMALL.but(seqs=decode(9, 32), cache_dtype="uint8"),
    "prefill": SMALL.but(seqs=((1, 9), (150, 160))),
    "mla": SMALL.but(seqs=decode(9, 32), head_dim=MLA_DIM),
    "deterministic": SMALL.but(seqs=((1, 9), (3, 32)), deterministic=True),
}


def assert_refused(backend, batch, name, index, value, match):
    """Attention with one bad value is an error, and leaves nothing behind for the next call."""
    arguments, bad = backend.upload(batch), getattr(batch, name).copy()
    bad[index] = value
    with pytest.raises(ValueError, match=match):
        backend.attend(arguments | {name: backend.put(bad)})
    backend.check_batch(batch)


@each("case", CASES)
def test_length_outruns_the_table(backend, case):
    for length in (case.seqs[1][1] + 1, 2**31 - 1, -1):
        assert_refused(backend, random_batch(case), "seq_lens", 1, length, "seq_lens|length")


@each("case", CASES)
def test_live_block_id_out_of_range(backend, case):
    batch = random_batch(case)
    for block in (-1, batch.num_blocks, 2**31 - 1):
        assert_refused(backend, batch, "block_table", (1, 1), block, "block")


def test_bad_block_id_in_a_shared_prefix(backend):
    case = BF16.but(seqs=decode(*range(1030, 1038)), shared=((tuple(range(8)), 1024),))
    batch = random_batch(case.worth_sharing())
    assert_refused(backend, batch, "block_table", np.s_[:, 3], 2**30, "block")


@each(
    "fault", {"falls": (1, 12), "too_many": (2, 4000), "negative": (1, -3), "starts_late": (0, 1)}
)
def test_bad_cu_seqlens_q(backend, fault):
    batch = random_batch(BF16.but(seqs=((4, 4100), (5, 4200))))
    assert_refused(backend, batch, "cu_seqlens_q", *fault, "cu_seqlens_q")


def test_tree_mask_covers_at_most_64_tokens(backend):
    batch = random_batch(BF16.but(seqs=((64, 100), (1, 100)), tree=True))
    assert_refused(backend, batch, "cu_seqlens_q", 1, 65, "tree_mask")


@each("case", {"bf16": BF16, "fp8": FP8})
@pytest.mark.parametrize(
    ("name", "value"),
    [("slots", -2), ("slots", Write.NUM_SLOTS), ("slots", 2**32), ("positions", -1),
     ("positions", Write.MAX_POSITION), ("positions", 2**32)],
)  # fmt: skip
def test_bad_slot_or_position(backend, case, name, value):
    write = Write(case, num_tokens=9, rotary_dim=64, index_dtype="int64")
    getattr(write, name)[4] = value
    tensors = write.upload(backend)
    with pytest.raises(ValueError, match=name[:-1]):
        fd_ops.write_cache(**tensors)
        fd_ops.check_errors(tensors["k"])
    # The CPU and the XPU write nothing at all, and a GPU skips the token.
    write.slots[slice(None) if backend.device.kind in ("cpu", "xpu") else 4] = -1
    write.check(backend, tensors, skip=("slots",))
