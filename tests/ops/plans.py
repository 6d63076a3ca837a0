"""A CUDA plan's first bytes, as csrc/cuda/attention/common/plan.h lays them out."""

from collections import namedtuple

import numpy as np

Header = namedtuple(
    "Header", "num_shared num_wide num_widened mma_shares hopper_shares prefix_stride runs"
)


def header_of(backend, plan):
    return Header(*backend.get(plan.buffer[:36]).view(np.int32)[2:])


def queued_seqs(backend, plan, narrow_pieces):
    """The sequence of each wide piece. The queue follows the room for so many narrow ones."""
    start, size = 256 + 64 * narrow_pieces, 64 * header_of(backend, plan).num_wide
    return backend.get(plan.buffer[start : start + size]).view(np.int32)[::16].tolist()


def assert_counters_are_reset(backend, plan):
    assert not backend.get(plan.buffer[128:152]).any()
