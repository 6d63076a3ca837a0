"""`write_cache` beside a plain copy: the ratio is its share of the card's copy bandwidth."""

import numpy as np
import pytest
import torch

import fd_ops
from fd_ops import reference

from .data import DEVICE, count_layers, int32, random_layer
from .timing import Graph, gpu_benchmark, race
from .workloads import uniform

pytestmark = [pytest.mark.cuda, gpu_benchmark]

PROMPT = 4096
NUM_TOKENS = 4 * PROMPT
COPY_BYTES = 1 << 30
WRITES = {
    "rope_fp8": dict(fp8=True, with_q=True, target=0.8),
    "rope_fp8_without_q": dict(fp8=True, with_q=False, target=0.8),
    "rope_bf16": dict(fp8=False, with_q=True, target=None),
}


def shared_arguments(workload):
    """Whole prompts, whose tokens fill shuffled blocks in order."""
    size, half = workload.block_size, workload.head_dim // 2
    blocks = np.random.default_rng(0).permutation(NUM_TOKENS // size)
    angles = torch.arange(PROMPT)[:, None] * 5e5 ** -(torch.arange(half) / half)
    return dict(
        slots=int32((blocks[:, None] * size + np.arange(size)).ravel()),
        positions=int32(np.arange(NUM_TOKENS) % PROMPT),
        cos_sin=torch.cat([angles.cos(), angles.sin()], dim=1).to(DEVICE),
    )


def layer_arguments(workload, with_q):
    """Slices of a fused QKV, and a cache that they fill."""
    heads = [workload.num_heads, workload.num_kv_heads, workload.num_kv_heads]
    fused = torch.randn(
        NUM_TOKENS, sum(heads), workload.head_dim, dtype=torch.bfloat16, device=DEVICE
    )
    q, k, v = fused.split(heads, dim=1)
    cache = random_layer(workload, NUM_TOKENS // workload.block_size)
    return dict(q=q if with_q else None, k=k, v=v, **cache.arguments())


def moved_bytes(layer):
    """Read plus written. Only q is both; the indices and the RoPE table are not counted."""
    return sum(x.nbytes * (2 if name == "q" else 1) for name, x in layer.items() if x is not None)


def key_error(workload, shared, layer):
    """The stored keys of every 61st token against the reference's, rounded in the same way."""
    slots, positions, k = (
        x[::61].cpu() for x in (shared["slots"], shared["positions"], layer["k"])
    )
    at = np.s_[slots.long() // workload.block_size, :, slots.long() % workload.block_size]
    want = reference.rope(k.float().numpy(), positions.numpy(), shared["cos_sin"].cpu().numpy())
    if not workload.fp8:
        return reference.relative_error(
            layer["k_cache"][at].float().cpu().numpy(), want.astype("bfloat16")
        )
    got = layer["k_cache"][at].cpu().numpy(), layer["k_scale"][at].float().cpu().numpy()
    want = reference.quantize(want, "bfloat16")
    return reference.relative_error(reference.dequantize(*got), reference.dequantize(*want))


@pytest.mark.parametrize("name", WRITES)
def test_write_cache(benchmark, record, name):
    fp8, with_q, target = WRITES[name].values()
    workload = uniform(NUM_TOKENS // PROMPT, PROMPT, new=PROMPT, fp8=fp8)
    shared, layers = shared_arguments(workload), [layer_arguments(workload, with_q)]
    size = moved_bytes(layers[0])
    layers += [layer_arguments(workload, with_q) for _ in range(count_layers(size) - 1)]
    ours = Graph(lambda layer: fd_ops.write_cache(**layer, **shared), layers)

    # One large copy, its time scaled to the bytes of one write. Inside a graph `copy_` goes to
    # the copy engine, which is a fifth slower than a kernel.
    source, destination = torch.randn(2, COPY_BYTES // 4, device=DEVICE)
    copy = Graph(lambda x: torch.neg(x, out=destination), [source], calls=2 * COPY_BYTES / size)
    race(benchmark, ours, copy)

    fd_ops.check_errors(source)
    us, error = ours.microseconds, key_error(workload, shared, layers[-1])
    row = dict(section="write_cache", workload=name, target=target, gbps=size / us / 1e3)
    record(us=us, peer="copy", peer_us=copy.microseconds, error=error, **row)
    assert error == 0
