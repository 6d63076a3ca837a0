"""Scattered swaps beside one large pinned copy, and beside a memcpy for each run of blocks."""

import statistics
import time

import numpy as np
import pytest
import torch

import fd_ops

from .copies import ROUNDS, memcpy_per_run, one_memcpy, take_turns
from .data import DEVICE, Step, worst_error
from .test_gpu_attention import TOLERANCE
from .timing import Graph
from .workloads import DECODE

pytestmark = pytest.mark.cuda

TOTAL_BYTES = 256 << 20
NUM_TENSORS = 64
GIBIBYTE = (NUM_TENSORS, 128, 128 << 10)
# Axes from the outermost in: L(ayer), S(ide: K or V), N (block), H(ead), B (token of the block).
CONTIGUOUS = "LSNHB"
VIEWS = {
    "token-major": "LSNBH",
    "K and V in one page": "LNSHB",
    "K and V in one token-major page": "LNSBH",
    "all layers in one page": "NLSHB",
}


def random_bytes(shape):
    return torch.randint(256, shape, dtype=torch.uint8, device=DEVICE)


def in_layers(tensors):
    return [tuple(tensors[i : i + 2]) for i in range(0, NUM_TENSORS, 2)]


class Swaps:
    """Ways to move a random half of the blocks of 32 layers. Mode 0 is out, and 1 is in."""

    def __init__(self, kib):
        self.kib, self.piece = kib, kib << 10
        self.blocks = 2 * TOTAL_BYTES // NUM_TENSORS // self.piece
        rng = np.random.default_rng(0)
        self.ids = [rng.permutation(self.blocks)[: self.blocks // 2] for _ in ("device", "host")]
        shape = (NUM_TENSORS, self.blocks, self.piece)
        self.cache = random_bytes(shape)
        self.tensors, self.original = list(self.cache), self.cache.clone()
        self.scratch = torch.empty(TOTAL_BYTES, dtype=torch.uint8, device=DEVICE)
        self.host = fd_ops.cuda_host_alloc(self.cache.nbytes)
        self.pointers = [self.host + i * self.tensors[0].nbytes for i in range(NUM_TENSORS)]
        self.swapper = fd_ops.BlockSwapper(in_layers(self.tensors), self.blocks)

    def swap_cache_all_layers(self, mode):
        arguments = (self.tensors, self.pointers, self.blocks, *self.ids, 0, mode)
        return lambda: fd_ops.swap_cache_all_layers(*arguments)

    def block_swapper(self, mode):
        if mode:
            return lambda: self.swapper.swap_in(*self.ids)
        return lambda: self.swapper.swap_out(*self.ids, by_layer=True)  # as the host tier does

    def one_pinned_copy(self, mode):
        ends = [self.scratch.data_ptr(), self.host]
        return one_memcpy(*ends[:: -1 if mode else 1], TOTAL_BYTES)

    def memcpy_per_run(self, mode):
        addresses = [tensor.data_ptr() for tensor in self.tensors]
        ends = [(addresses, self.ids[0]), (self.pointers, self.ids[1])]
        source, target = ends[:: -1 if mode else 1]
        return memcpy_per_run(*source, *target, self.piece)


@pytest.fixture(scope="module", params=[8, 16, 32, 128])
def swaps(request):
    made = Swaps(request.param)
    yield made
    made.swapper.close()
    fd_ops.cuda_host_free(made.host)


@pytest.mark.parametrize("mode", [0, 1], ids=["out", "in"])
@pytest.mark.parametrize(
    ("ours", "peer"),
    [
        ("swap_cache_all_layers", "one_pinned_copy"),
        ("block_swapper", "one_pinned_copy"),
        ("swap_cache_all_layers", "memcpy_per_run"),
    ],
)
def test_swap_bandwidth(benchmark, record, swaps, ours, peer, mode):
    getattr(swaps, ours)(0)()
    us, peer_us = take_turns(benchmark, getattr(swaps, ours)(mode), getattr(swaps, peer)(mode))
    target = 0.9 if peer == "one_pinned_copy" else 5 if swaps.kib == 16 else None
    row = dict(section=f"{ours} / {peer}", workload=f"{swaps.kib} KiB {'in' if mode else 'out'}")
    record(us=us, peer=peer, peer_us=peer_us, target=target, gbps=TOTAL_BYTES / us / 1e3, **row)

    getattr(swaps, ours)(0)()
    torch.cuda.synchronize()
    swaps.cache[:, swaps.ids[0]] = 0
    getattr(swaps, ours)(1)()
    torch.cuda.synchronize()
    assert torch.equal(swaps.cache, swaps.original)


class Pages:
    """Llama-3.1-8B's cache with its axes in some order, and swaps of a random half of it."""

    def __init__(self, order, fp8):
        row_bytes = 128 if fp8 else 256
        count = TOTAL_BYTES // (NUM_TENSORS * 8 * 64 * row_bytes)
        sizes = dict(L=NUM_TENSORS // 2, S=2, N=2 * count, H=8, B=64)

        def pool(element_bytes):
            memory = random_bytes([*(sizes[axis] for axis in order), element_bytes])
            return memory.permute(*map(order.index, CONTIGUOUS), 5)

        self.pools = [pool(row_bytes), pool(2)] if fp8 else [pool(row_bytes)]
        parts = [self.pools[0].view(torch.float8_e4m3fn if fp8 else torch.bfloat16)]
        parts += [scales.view(torch.bfloat16)[..., 0] for scales in self.pools[1:]]
        layers = [[side for part in layer for side in part] for layer in zip(*parts, strict=True)]
        self.swapper = fd_ops.BlockSwapper(layers, 2 * count)
        self.nbytes = count * self.swapper.block_bytes
        rng = np.random.default_rng(0)
        self.ids = [rng.permutation(2 * count)[:count] for _ in ("device", "host")]
        self.original = [pool.clone() for pool in self.pools]
        self.swap_out()

    def swap_out(self):
        self.swapper.swap_out(*self.ids, by_layer=True)

    def swap_in(self):
        self.swapper.swap_in(*self.ids)

    def check(self):
        self.swapper.synchronize()
        for pool in self.pools:
            pool[:, :, self.ids[0]] = 0
        self.swap_in()
        self.swapper.close()
        assert all(map(torch.equal, self.pools, self.original))


@pytest.mark.parametrize("direction", ["swap_out", "swap_in"])
@pytest.mark.parametrize("cache", ["bf16", "FP8"])
@pytest.mark.parametrize("view", VIEWS)
def test_swap_of_a_view(benchmark, record, view, cache, direction):
    ours, peer = (Pages(order, cache == "FP8") for order in (VIEWS[view], CONTIGUOUS))
    us, peer_us = take_turns(benchmark, getattr(ours, direction), getattr(peer, direction))
    row = dict(section="swaps of strided caches", workload=f"{view}, {cache}, {direction}")
    gbps = ours.nbytes / us / 1e3
    record(us=us, peer="contiguous", peer_us=peer_us, target=0.95, gbps=gbps, **row)
    ours.check()
    peer.check()


@pytest.mark.parametrize("direction", ["swap_out", "swap_in"])
@pytest.mark.parametrize("name", ["b64x4k", "b8x2k"])
def test_decode_beside_a_swap(benchmark, record, name, direction):
    step = Step(DECODE[name])
    decode = Graph(step.ours(), step.layers)
    original = random_bytes(GIBIBYTE)
    tensors = original.clone()
    swapper, ids = fd_ops.BlockSwapper(in_layers(tensors), 128), np.arange(128)
    if direction == "swap_in":
        swapper.swap_out(ids, ids).synchronize()
        tensors.zero_()
    alone, beside, swap_seconds = [], [], []

    def one_round():
        alone.extend(decode.replay() for _ in range(3))
        start, swap = time.perf_counter(), getattr(swapper, direction)(ids, ids)
        while (seconds := decode.replay()) and not swap.done():  # counts only if wholly overlapped
            beside.append(seconds)
        swap_seconds.append(time.perf_counter() - start)  # too long by up to one replay

    benchmark.pedantic(one_round, rounds=ROUNDS)
    us, alone_us = (statistics.median(times) * 1e6 for times in (beside, alone))
    row = dict(section="decode beside a running swap", workload=f"{name} {direction}")
    gbps = tensors.nbytes / statistics.median(swap_seconds) / 1e9
    record(us=us, peer="alone", peer_us=alone_us, gbps=gbps, **row)

    assert worst_error(decode.result, step.expected()) <= TOLERANCE
    if direction == "swap_out":
        tensors.zero_()
        swapper.swap_in(ids, ids).synchronize()
    assert torch.equal(tensors, original)


@pytest.mark.parametrize("then", ["a swap in", "matrix products"])
def test_work_behind_an_eviction(benchmark, record, then):
    """Blocks are swapped out, and each layer is used again as soon as it can be, or after all."""
    evicted, loaded = random_bytes(GIBIBYTE), random_bytes(GIBIBYTE)
    tensors = loaded.clone()
    layers, ids = in_layers(tensors), np.arange(128)
    swapper = fd_ops.BlockSwapper(layers, 256)
    swapper.swap_out(ids, 128 + ids).synchronize()
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device=DEVICE)

    def run(by_layer):
        swap = swapper.swap_out(ids, ids, by_layer=by_layer)
        if then == "a swap in":
            swapper.swap_in(ids, 128 + ids)
            return
        for layer in range(len(layers)):
            swap.wait(layer)
            matrix @ matrix

    us, peer_us = take_turns(benchmark, lambda: run(True), lambda: run(False))
    row = dict(section="work behind a swap out of 1 GiB", workload=then)
    record(us=us, peer="after all layers", peer_us=peer_us, **row)

    tensors.copy_(evicted)
    run(True)
    swapper.synchronize()
    assert torch.equal(tensors, loaded if then == "a swap in" else evicted)
    tensors.zero_()
    swapper.swap_in(ids, ids).synchronize()
    assert torch.equal(tensors, evicted)
