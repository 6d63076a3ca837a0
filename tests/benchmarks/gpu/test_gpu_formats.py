"""Attention over the integer formats, beside the same workload in FP8."""

import copy

import numpy as np
import pytest
import torch

import fd_ops
from fd_ops import reference

from .data import DEVICE, TOLERANCE, Layer, Step, worst_error
from .timing import Graph, gpu_benchmark, race
from .workloads import NEIGHBOURS, REFERENCE

pytestmark = [pytest.mark.cuda, gpu_benchmark]

BITS = {"int8": (8, 8), "k8v4": (8, 4), "int4": (4, 4)}  # of K and of V
TARGETS = {  # FP8's time over ours
    "b64x4k": {"int8": 0.92, "k8v4": 1.1, "int4": 1.3},
    "prefill4x4k": dict.fromkeys(BITS, 0.9),
}
OTHERS = [
    "b8x2k",
    "verify4",
    "dim64",
    "dim256",
    "chunk2k_of_16k",
    "chunk128_of_8k",
    "prefill32x300",
]


def quantized(layer, cache_format):
    """What `write_cache` makes of a bfloat16 layer."""
    blocks, heads, size, dim = layer.k.shape
    codes = [
        torch.empty(blocks, heads, size, dim * bits // 8, dtype=torch.int8, device=DEVICE)
        for bits in BITS[cache_format]
    ]
    stored = Layer(*codes, *(layer.k.new_empty(blocks, heads, size) for _ in codes))
    k, v = (x.transpose(1, 2).flatten(0, 1) for x in layer[:2])
    slots = torch.arange(len(k), device=DEVICE)
    fd_ops.write_cache(k, v, slots=slots, cache_format=cache_format, **stored.arguments())
    return stored


def decoded(codes, scales, bits):
    codes = codes.view(torch.uint8)
    if bits == 4:
        steps = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).float() - 8
        levels = steps * (steps.abs() + 8)
    else:
        levels = codes.float() - 128
    dim = levels.shape[-1]
    axes = reference.dequantize_integers(np.eye(dim, dtype=np.uint8) + 128, np.ones(dim), 8)
    return levels * scales.float()[..., None] @ torch.as_tensor(axes, device=DEVICE).float()


@pytest.mark.parametrize("name", [*TARGETS, *OTHERS])
@pytest.mark.parametrize("cache_format", BITS)
def test_beside_fp8(benchmark, record, cache_format, name):
    workload = (REFERENCE | NEIGHBOURS)[name]
    fp8 = Step(workload.but(fp8=True))
    step = Step(workload, num_layers=len(fp8.layers))
    step.layers = [quantized(layer, cache_format) for layer in step.layers]
    ours = Graph(step.ours(cache_format=cache_format), step.layers)
    peer = Graph(fp8.ours(), fp8.layers)
    race(benchmark, ours, peer)

    fd_ops.check_errors(step.q)
    exact, last = copy.copy(step), step.layers[-1]
    exact.layers = [Layer(*map(decoded, last[:2], last[2:], BITS[cache_format]), None, None)]
    error = worst_error(ours.result, exact.expected())
    row = dict(section=cache_format, workload=name, target=TARGETS.get(name, {}).get(cache_format))
    record(us=ours.microseconds, peer="FP8", peer_us=peer.microseconds, error=error, **row)
    assert error <= TOLERANCE
