"""Attention beside its peers, on other shapes and layouts, and the price of options.

A missed speed target is reported in the table. An error above the tolerance fails the row.
"""

import pytest
import torch

import fd_ops

from .data import TOLERANCE, Layer, Step, worst_error
from .peers import best_peer, unpaged_cudnn
from .report import PADDED_SECTION, RANDOM_FP8_SECTION, RANDOM_SECTION, RANDOM_SECTIONS
from .timing import Graph, gpu_benchmark, race
from .workloads import (
    DECODE,
    DECODE_FP8,
    NEIGHBOURS,
    PADDED,
    PREFILL,
    RANDOM,
    RANDOM_FP8,
    REFERENCE,
    RIVAL_DECODE,
    RIVAL_FP8,
    RIVAL_MLA,
    RIVAL_OTHERS,
    RIVAL_PREFILL,
    WITH_SINKS,
)

pytestmark = [pytest.mark.cuda, gpu_benchmark]

TARGETS = {  # the peer's time over ours
    **dict.fromkeys([*DECODE, *DECODE_FP8], 0.98),
    "shared8k": 4.0,
    "mla_h16": 1.0,
    "mla_h128": 1.0,
    "prefill4x4k": 1.1,
    "chunk2k_of_16k": 1.1,
    "prefill4x4k_fp8": 1.7,
    "mixed": 1.1,
}
SECTIONS = dict.fromkeys(DECODE, "decode beside FlashInfer") | dict.fromkeys(
    DECODE_FP8, "FP8 beside FlashInfer"
)
BESIDE_RIVALS = {
    "decode beside FA3": RIVAL_DECODE,
    "prefill beside FA3": RIVAL_PREFILL,
    "beside FlashMLA": RIVAL_MLA,
    "FP8 beside their bf16": RIVAL_FP8,
    "others beside FA3": RIVAL_OTHERS,
    RANDOM_SECTION: RANDOM,
    RANDOM_FP8_SECTION: RANDOM_FP8,
}
RIVAL_TARGETS = {  # any other is 0.98
    "verify8_fp8": 1.55,
    "prefill4x4k_fp8": 0.92,
    "d256_prefill2x8k_fp8": 0.92,
    "mla_h128_fp8": 0.7,
    **dict.fromkeys(RANDOM | RANDOM_FP8, 0.9),
}
VIEWED = ["b64x4k", "b8x2k", "dim64", "dim96"]
DETERMINISTIC_DECODE_TARGET = 1 / 1.15
PLANNING_LIMIT_US = 20


def report(record, step, ours, sinks=None, **row):
    """Records the row, with the error of the output that the timed graph itself produced."""
    fd_ops.check_errors(step.q)
    us, error = ours.microseconds, worst_error(ours.result, step.expected(sinks=sinks))
    rates = dict(gbps=step.workload.cache_bytes / us / 1e3, tflops=step.workload.flops / us / 1e6)
    record(us=us, error=error, **rates, **row)
    assert error <= TOLERANCE


@pytest.mark.parametrize("name", REFERENCE)
def test_reference(benchmark, record, flashinfer, name):
    step = Step(REFERENCE[name])
    row = dict(
        section=SECTIONS.get(name, "shared prefix, MLA, prefill"),
        workload=name,
        kind=step.workload.kind,
    )
    ours = Graph(step.ours(), step.layers)
    if flashinfer:
        peer_name, peer = best_peer(flashinfer, step)
        race(benchmark, ours, peer)
        out = torch.cat([part.flatten() for part in peer.result])
        row |= dict(peer=f"FlashInfer {peer_name}", peer_us=peer.microseconds, target=TARGETS[name])
        row["peer_error"] = worst_error(out, step.expected(scaled=False))
    else:
        race(benchmark, ours)
    report(record, step, ours, **row)


def race_rival(benchmark, record, step, rivals, deterministic=False, **row):
    ours = Graph(step.ours(deterministic=deterministic), step.layers)
    name, rival = rivals.best_rival(step, deterministic)
    race(benchmark, ours, rival)
    report(record, step, ours, peer=name, peer_us=rival.microseconds, **row)
    assert worst_error(rival.result, step.expected(scaled=False)) <= TOLERANCE


@pytest.mark.parametrize(
    ("section", "name"),
    [pytest.param(part, name, id=name) for part, names in BESIDE_RIVALS.items() for name in names],
)
def test_rivals(benchmark, record, rivals, section, name):
    step = Step(BESIDE_RIVALS[section][name])
    row = dict(section=section, workload=name, target=RIVAL_TARGETS.get(name, 0.98))
    if section not in RANDOM_SECTIONS:
        row["kind"] = step.workload.kind
    race_rival(benchmark, record, step, rivals, **row)


@pytest.mark.parametrize("name", ["prefill4x4k", "prefill4x4k_fp8"])
def test_deterministic_prefill_beside_rival(benchmark, record, rivals, name):
    step = Step(REFERENCE[name])
    row = dict(section="deterministic beside FA3", workload=name, target=0.9)
    race_rival(benchmark, record, step, rivals, deterministic=True, **row)


@pytest.mark.parametrize("name", [*VIEWED, *(f"{name}_fp8" for name in VIEWED), "prefill4x4k"])
@pytest.mark.parametrize("layout", ["token_major", "in_one_page"])
def test_views(benchmark, record, layout, name):
    step = Step((REFERENCE | NEIGHBOURS)[name])
    views = list(map(getattr(Layer, layout), step.layers))
    ours, contiguous = Graph(step.ours(), views), Graph(step.ours(), step.layers)
    race(benchmark, ours, contiguous)
    row = dict(section=layout.replace("_", " "), workload=name, target=0.95)
    report(record, step, ours, peer="contiguous", peer_us=contiguous.microseconds, **row)


@pytest.mark.parametrize("name", WITH_SINKS)
def test_sinks(benchmark, record, name):
    step = Step(WITH_SINKS[name])
    sinks = 3 * torch.randn(step.workload.num_heads, device=step.q.device)
    ours, without = Graph(step.ours(sinks=sinks), step.layers), Graph(step.ours(), step.layers)
    race(benchmark, ours, without)
    row = dict(section="sinks", workload=name, target=0.98)
    report(record, step, ours, sinks, peer="without", peer_us=without.microseconds, **row)


@pytest.mark.parametrize("name", PADDED)
def test_padded_heads(benchmark, record, name):
    step, larger = map(Step, PADDED[name])
    ours, peer = Graph(step.ours(), step.layers), Graph(larger.ours(), larger.layers)
    race(benchmark, ours, peer)
    row = dict(section=PADDED_SECTION, workload=name, target=1 / 1.3)
    report(
        record, step, ours, peer=f"dim{larger.workload.head_dim}", peer_us=peer.microseconds, **row
    )


def test_unpaged_prefill(benchmark, record, pytestconfig):
    if pytestconfig.getoption("no_peers"):
        pytest.skip("--no-peers")
    step = Step(PREFILL)
    ours, peer = Graph(step.ours(), step.layers), unpaged_cudnn(step)
    race(benchmark, ours, peer)
    row = dict(section="beside an unpaged kernel", workload="prefill4x4k")
    report(record, step, ours, peer="cudnn", peer_us=peer.microseconds, **row)


@pytest.mark.parametrize("name", [*DECODE, "b64x4k_fp8", "b8x2k_fp8", "mla_h16", "prefill4x4k"])
def test_deterministic(benchmark, record, name):
    step = Step(REFERENCE[name])
    ours, default = (Graph(step.ours(deterministic=on), step.layers) for on in (True, False))
    race(benchmark, ours, default)
    target = None if step.workload == PREFILL else DETERMINISTIC_DECODE_TARGET
    row = dict(section="deterministic=True", workload=name, target=target)
    report(record, step, ours, peer="default", peer_us=default.microseconds, **row)


@pytest.mark.parametrize(
    "name",
    ["b64x4k", "b256x1k", "b512x200", "b1x32k", "ragged128", "shared8k", "mla_h128", "mixed"],
)
def test_planning(benchmark, record, name):
    step = Step((REFERENCE | NEIGHBOURS)[name], num_layers=1)
    arguments = step.arguments() | step.layers[0].arguments()
    plan = fd_ops.plan_attention(**arguments)
    ours = Graph(lambda _: fd_ops.plan_attention(**arguments, plan=plan), range(32))
    race(benchmark, ours)
    limit = PLANNING_LIMIT_US if max(step.new_tokens) == 1 else None
    record(section="plan_attention", workload=name, us=ours.microseconds, limit_us=limit)
    assert worst_error(fd_ops.attention(**arguments, plan=plan), step.expected()) <= TOLERANCE


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_neighbours(benchmark, record, name):
    step = Step(NEIGHBOURS[name])
    ours = Graph(step.ours(), step.layers)
    race(benchmark, ours)
    report(record, step, ours, section="neighbours", workload=name)
