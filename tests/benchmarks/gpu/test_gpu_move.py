"""`move_tokens` beside torch's indexing, for accepted paths in a cache shaped like Qwen3-8B's."""

import numpy as np
import pytest

from fd_ops.cache import CacheLayout, KVCache
from fd_ops.devices import Device

from .data import int32
from .timing import Graph, gpu_benchmark, race

pytestmark = [pytest.mark.cuda, gpu_benchmark]

SEQS, BLOCK_SIZE, PATH = 64, 64, np.array([2, 3, 7, 12])
LAYOUT = dict(num_layers=36, num_blocks=SEQS, num_kv_heads=8, head_dim=128, block_size=BLOCK_SIZE)


@pytest.mark.parametrize("scale_dtype", [None, "bfloat16"], ids=["bf16", "fp8"])
def test_move_tokens(benchmark, scale_dtype):
    dtype = "uint8" if scale_dtype else "bfloat16"
    layout = CacheLayout(**LAYOUT, dtype=dtype, scale_dtype=scale_dtype)
    # Together they exceed the L2 cache.
    caches = [KVCache(layout, framework="torch", device=Device("cuda", 0)) for _ in range(4)]
    starts = np.arange(SEQS)[:, None] * BLOCK_SIZE
    source, target = (int32((starts + at).ravel()) for at in (PATH, 1 + np.arange(len(PATH))))
    read, write = (
        np.s_[s.long() // BLOCK_SIZE, :, s.long() % BLOCK_SIZE] for s in (source, target)
    )

    def by_indexing(cache):
        for _, tensor in cache.tensors():
            tensor[write] = tensor[read]

    ours = Graph(lambda cache: cache.move_tokens(source, target), caches)
    peer = Graph(by_indexing, caches)
    race(benchmark, ours, peer)
    benchmark.extra_info.update(us=ours.microseconds, torch_us=peer.microseconds)
    print(f"\n{dtype}: {ours.microseconds:.1f} us, torch {peer.microseconds:.1f} us")
    assert ours.microseconds < peer.microseconds
