"""The same calls with the tensors of each framework that runs on the CPU."""

import pytest

import fd_ops
from fd_ops.devices import Device

from .backend import Backend
from .batches import random_batch
from .cases import BATCHES, BF16, FP8, MLA_DIM, decode, each, every_format
from .checks import assert_matches
from .test_paged_attn import check_paged_attn
from .writes import Write


@pytest.fixture(params=["numpy", "torch", "paddle"])
def backend(request):
    pytest.importorskip(request.param)
    return Backend(request.param, Device("cpu", 0))


@every_format
def test_formats(backend, base):
    Write(base, rotary_dim=64, index_dtype="int64").run(backend)
    backend.check(base.but(seqs=BATCHES["mixed"]))


@each(
    "case",
    {
        "mla": FP8.but(seqs=BATCHES["decode"], head_dim=MLA_DIM),
        "tree": BF16.but(seqs=BATCHES["draft"], tree=True, deterministic=True),
        "options": BF16.but(
            seqs=BATCHES["draft"],
            causal=False,
            window_left=9,
            window_right=1,
            softcap=2.0,
            alibi="sqrt",
            scale=0.2,
        ),
        "empty": BF16,
    },
)
def test_arguments_arrive(backend, case):
    backend.check(case)


def test_plan_and_result_kinds(backend):
    batch = random_batch(BF16.but(seqs=decode(900, 3)))
    arguments = backend.upload(batch)
    plan = fd_ops.plan_attention(**arguments)
    plan = fd_ops.plan_attention(**arguments, plan=plan)
    out, lse = fd_ops.attention(**arguments, plan=plan, return_lse=True)
    assert type(out) is type(lse) is type(arguments["q"])
    assert_matches(batch, backend.get(out), backend.get(lse))


def test_paged_attn(backend):
    check_paged_attn(backend, BF16.but(seqs=decode(1, 0, 70), alibi="linear"), write=True)
