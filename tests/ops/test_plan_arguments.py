"""A plan refuses a call that it was not made for."""

import numpy as np
import pytest

import fd_ops
from fd_ops import devices

from .arguments import ATTENTION, CACHE, FP8, caches, ints, ones, upload


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": ones(2, 8, 64)}, "num_heads=4, but this call has 8"),
        ({"q": ones(2, 4, 64, dtype="float16")}, "q dtype=float32, but this call has float16"),
        ({"block_table": ints([0, 1, 0], [2, 3, 0])}, "block_table width=2"),
        ({"cu_seqlens_q": ints(0, 1, 2)}, "cu_seqlens_q given=False, but this call has True"),
        (FP8, "cache_format=fp32, but this call has block_wise_fp8"),
        ({"window_left": 4}, "window_left=-1"),
        ({"chunk_size": 8}, "chunk_size=0, but this call has 8"),
        ({"v_cache": ones(4, 2, 16, 32)}, "v_head_dim=64, but this call has 32"),
        ({"scale": 0.5}, "scale=0.125, but this call has 0.5"),
        ({"deterministic": True}, "deterministic=False"),
    ],
)
def test_a_plan_serves_only_its_own_call(framework, change, message):
    plan = fd_ops.plan_attention(**upload(framework, ATTENTION))
    with pytest.raises(ValueError, match=f"plan was made for {message}"):
        fd_ops.attention(**upload(framework, ATTENTION | change), plan=plan)
    fd_ops.attention(**upload(framework, ATTENTION | caches(9, 2, 16, 64)), plan=plan)


def test_a_plan_serves_only_its_kernel_set():
    names = devices.kernel_sets("cpu")
    if len(names) == 1:
        pytest.skip("this CPU has one kernel set")
    plan = fd_ops.plan_attention(**ATTENTION)
    devices.select_kernels("cpu", names[-1])
    try:
        with pytest.raises(ValueError, match="plan was made for kernel set"):
            fd_ops.attention(**ATTENTION, plan=plan)
    finally:
        devices.select_kernels("cpu", names[0])
    fd_ops.attention(**ATTENTION, plan=plan)


def test_a_plan_takes_another_batch_while_it_fits(framework):
    def batch(size):
        lengths = np.full(size, 9, "int32")
        sequences = {"block_table": np.zeros((size, 2), "int32"), "seq_lens": lengths}
        tensors = {"q": ones(size, 4, 64), "v_cache": ones(*CACHE)}
        return upload(framework, ATTENTION | sequences | tensors)

    plan = fd_ops.plan_attention(**batch(8))
    assert fd_ops.plan_attention(**batch(3), plan=plan) is plan
    small = fd_ops.AttentionPlan(plan.buffer[:8], plan.signature)
    with pytest.raises(ValueError, match="plan is too small"):
        fd_ops.plan_attention(**batch(8), plan=small)
    out = fd_ops.attention(**batch(3), plan=plan)
    np.testing.assert_allclose(framework.to_numpy(out), 1, atol=1e-6)
