"""A plan serves every layer of a step, and is refreshed in place for the next."""

import numpy as np
import pytest

import fd_ops

from .batches import Batch, random_batch
from .cases import BATCHES, BF16, MLA_DIM, bf16_and_fp8, decode, each
from .checks import assert_matches
from .steps import STEPS, same_shapes

LAYOUTS = {
    "split": dict(seqs=decode(5000, 3, 900)),
    "mixed": dict(seqs=BATCHES["mixed"]),
    "mla": dict(seqs=decode(2000, 70), head_dim=MLA_DIM, num_heads=16),
    "shared": dict(
        seqs=decode(*range(1025, 1033)), shared=((tuple(range(8)), 1024),), num_kv_heads=8
    ),
    "deterministic": dict(seqs=((1, 5000), (20, 30)), deterministic=True),
}


@each("layout", LAYOUTS)
@bf16_and_fp8
def test_one_plan_serves_every_layer(backend, base, layout):
    first = random_batch(base.but(**layout))
    other = random_batch(first.case.but(seed=1))
    second = Batch(first.case, other.q, other.keys, other.values)  # the first's table, other data
    step = backend.upload(first)
    plan = fd_ops.plan_attention(**step)
    assert isinstance(plan, fd_ops.AttentionPlan)
    for layer, batch in enumerate([first, second, first]):
        shared = {name: step[name] for name in ("block_table", "seq_lens", "cu_seqlens_q")}
        result = backend.attend(
            backend.upload(batch) | shared, plan=plan, out=backend.nan_output(batch)
        )
        assert_matches(batch, *result, when=f"layer {layer}:")


@each("steps", STEPS)
@bf16_and_fp8
def test_refreshed_plan_follows_the_batch(backend, base, steps):
    plan = None
    for step, (batch, arrays) in enumerate(same_shapes(base, steps)):
        backend.require(batch.case)
        arguments = backend.put_all(arrays)
        refreshed = fd_ops.plan_attention(**arguments, plan=plan)
        assert plan is None or refreshed is plan
        plan = refreshed
        assert_matches(batch, *backend.attend(arguments, plan=plan), when=f"step {step}:")


def test_plans_are_independent(backend):
    batches = [random_batch(BF16.but(seqs=seqs)) for seqs in (decode(3000, 5), decode(70, 2000))]
    steps = [backend.upload(batch) for batch in batches]
    plans = [fd_ops.plan_attention(**step) for step in steps]
    for batch, step, plan in zip(batches, steps, plans, strict=True):
        assert_matches(batch, *backend.attend(step, plan=plan))


def test_out_is_returned(backend):
    batch = random_batch(BF16.but(seqs=decode(40)))
    out = backend.nan_output(batch)
    assert fd_ops.attention(**backend.upload(batch), out=out) is out


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.parametrize("change", [1, -1, 128, -2900])
@each("seqs", {"decode": decode(70, 3000), "prefill": ((1, 70), (100, 3000))})
def test_stale_plan_is_flagged(backend, seqs, change):
    batch = random_batch(BF16.but(seqs=seqs))
    arguments = backend.upload(batch)
    planned = batch.seq_lens - np.int32([0, max(change, 0)])
    lengths = backend.put(planned)
    plan = fd_ops.plan_attention(**arguments | {"seq_lens": lengths})
    lengths.copy_(backend.put(planned + np.int32([0, change])))
    with pytest.raises(ValueError, match="plan"):
        backend.attend(arguments, seq_lens=lengths, plan=plan)
    fd_ops.plan_attention(**arguments, plan=plan)
    assert_matches(batch, *backend.attend(arguments, plan=plan), when="after the refresh:")
