"""Runs the ops on one device with one framework's tensors, from and to NumPy."""

import dataclasses

import numpy as np
import pytest

import fd_ops
from fd_ops import devices, frameworks

from .batches import random_batch
from .cases import BLOCK_SIZES
from .checks import assert_matches


class Backend:
    def __init__(self, framework, device):
        self.framework, self.device = frameworks.get(framework), device
        self.capabilities = devices.capabilities(device.kind)
        if device.kind == "iluvatar":  # its kernels take more than the table promises
            self.capabilities = dataclasses.replace(self.capabilities, block_sizes=BLOCK_SIZES)

    def require(self, case):
        """Skips the test if the device's capability table rules `case` out."""
        missing = missing_capability(self.capabilities, case)
        if missing:
            pytest.skip(f"{self.device.kind} has no {missing}")

    def put(self, array):
        return self.framework.from_numpy(array, self.device)

    def put_all(self, arguments):
        return {k: self.put(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}

    def get(self, tensor):
        """The tensor's contents, once the device has finished and has flagged no error."""
        fd_ops.check_errors(tensor)
        return self.framework.to_numpy(tensor)

    def upload(self, batch):
        self.require(batch.case)
        return self.put_all(batch.arguments())

    def nan_output(self, batch):
        """An output in which unwritten rows show, and no earlier answer lingers."""
        case = batch.case
        return self.put(
            np.full((len(batch.q), case.num_heads, case.v_head_dim), np.nan, case.dtype)
        )

    def attend(self, arguments, **extra):
        """The output and the LSE."""
        out, lse = fd_ops.attention(**(arguments | extra), return_lse=True)
        return self.get(out), self.get(lse)

    def check_batch(self, batch):
        arguments = self.upload(batch)
        assert_matches(batch, *self.attend(arguments, out=self.nan_output(batch)))
        assert_matches(batch, self.get(fd_ops.attention(**arguments)), when="without LSE and out:")

    def check(self, case):
        """Compares attention with the reference on random data."""
        self.require(case)
        self.check_batch(random_batch(case))


def missing_capability(capabilities, case):
    """What `case` needs that the table does not list, or None."""
    present = {
        f"{case.dtype} model over a {case.cache_dtype} cache": (
            ("uint8" if case.scaled else case.cache_dtype) in capabilities.cache_dtypes(case.dtype)
        ),
        f"format {case.cache_format}": capabilities.integer_formats or not case.cache_format,
        "deterministic attention": capabilities.deterministic or not case.deterministic,
        "V narrower than K": capabilities.narrow_values or not case.narrow_v,
        f"block size {case.block_size}": case.block_size in capabilities.block_sizes,
        f"head size {case.head_dim}": (
            capabilities.mla if case.mla else case.head_dim in capabilities.head_dims
        ),
    }
    return next((name for name, listed in present.items() if not listed), None)
