"""A CUDA plan's first bytes, as csrc/cuda/attention/common/plan.h lays them out."""

from collections import namedtuple

import numpy as np

Header = namedtuple(
    "Header", "num_shared num_wide num_widened mma_shares hopper_shares prefix_stride runs"
)


def header_of(backend, plan):
    return Header(*backend.get(plan.buffer[:36]).view(np.int32)[2:])


def assert_counters_are_reset(backend, plan):
    assert not backend.get(plan.buffer[128:152]).any()
