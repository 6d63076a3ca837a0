"""An op lets go of the interpreter's lock while it computes."""

import threading

import numpy as np
import pytest

import fd_ops

from .arguments import ATTENTION, CACHE, NUMPY, ints, ones, upload


def test_other_threads_run_during_a_call(framework):
    tokens = 1024
    prefill = {
        "q": ones(tokens, 32, 64),
        "block_table": np.zeros((1, tokens // 16), "int32"),
        "seq_lens": ints(tokens),
        "cu_seqlens_q": ints(0, tokens),
        "v_cache": ones(*CACHE),
    }
    arguments = upload(framework, ATTENTION | prefill)
    out = framework.zeros((tokens, 32, 64), "float32")
    watched = NUMPY.wrap(framework.describe(out).address, out.shape, "float32", "cpu", out)[..., 0]
    half_written = False
    for _ in range(20):
        watched[:] = 0
        worker = threading.Thread(target=lambda: fd_ops.attention(**arguments, out=out))
        worker.start()
        while worker.is_alive() and not half_written:
            # tolist holds the lock throughout, so it would see a locked call whole or not at all.
            values = watched[::16].tolist()
            half_written = min(map(min, values)) == 0 < max(map(max, values))
        worker.join()
        if half_written:
            return
    pytest.fail("the output was never seen half written")
