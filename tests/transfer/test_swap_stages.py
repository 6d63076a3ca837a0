"""A swap's layers can be used one by one."""

import numpy as np
import pytest

import fd_ops
from fd_ops.ops import stages
from fd_ops.runtime import blocks

from .helpers import bits, delay, noise

MIB = 1 << 20
ROUNDS = range(1, 11)  # later ones reuse the memory in which the kernel counts
QUEUEING_S = 0.005  # so that a round's work is queued before any of it runs


@pytest.fixture
def by_layer(monkeypatch):
    monkeypatch.setattr(stages, "_MIN_STAGE_BYTES", 1)


def layers_of(arrays):
    return [[blocks.describe(array, "layer")] for array in arrays]


@pytest.mark.parametrize(
    ("counts", "ends"),
    [
        ((0, 0), [7]),
        ((1, 0), [4, 7]),
        ((2, 0), [2, 4, 7]),
        ((4, 1), [1, 2, 3, 4, 5, 7]),
        ((0, 4), [6, 7]),
    ],
)
def test_small_layers_share_a_stage(counts, ends):
    arrays = np.empty((7, 1, MIB), np.uint8)
    assert stages.Layers([layers_of(arrays[:5]), layers_of(arrays[5:])]).stage_ends(counts) == ends


def test_layers_that_share_memory_are_one_stage():
    a, b = np.empty((2, 2, 4 * MIB), np.uint8)
    assert stages.Layers([layers_of([a, b])]).stage_ends([1]) == [1, 2]
    assert stages.Layers([layers_of([a, b, a[1:]])]).stage_ends([1]) == [3]


@pytest.mark.parametrize(("model", "draft"), [(1, 1), (1, 0), (0, 1), (0, 0)])
def test_a_swap_may_leave_layers_out(framework, device, by_layer, model, draft):
    data = [noise((2, size), "uint8", size) for size in (5, 4096, 9001, 32)]
    a, b, c, d = tensors = [framework.from_numpy(array, device) for array in data]
    layers = [[None], [a, b], [], [c]]
    swapper = fd_ops.BlockSwapper(layers, 1, draft_layers=[[d], []], num_host_draft_blocks=1)
    swapper.swap_out([0], [0], draft_device_ids=[0], draft_host_ids=[0], by_layer=True)
    swap = swapper.swap_in(
        [1] * model, [0] * model, draft_device_ids=[1] * draft, draft_host_ids=[0] * draft
    )
    for layer, tensor, old in zip((1, 1, 3, 4), tensors, data, strict=True):
        swap.wait(layer)
        moved = draft if tensor is d else model
        np.testing.assert_array_equal(bits(tensor), old[[0, 0 if moved else 1]])
    swapper.close()


class Cache:
    """16 layers of 64 blocks, with twice as many on the host."""

    def __init__(self, framework, device, block_bytes):
        self.layers = framework.zeros((16, 64, block_bytes), "uint8", device)
        self.swapper = fd_ops.BlockSwapper([[layer] for layer in self.layers], 128)
        self.ids = np.arange(64)

    def fill_host(self, value):
        for host_id in self.ids:
            self.swapper.host_block(host_id)[:] = value

    def host_holds(self, host_ids, value):
        return all((self.swapper.host_block(host_id) == value).all() for host_id in host_ids)

    def read(self, swap):
        seen = self.layers.new_empty(self.layers.shape)
        for layer, tensor in enumerate(self.layers):
            swap.wait(layer)
            seen[layer] = tensor
        return seen


@pytest.fixture(params=[48, 5000, 1 << 16])
def cache(request, framework, device, by_layer):
    made = Cache(framework, device, request.param)
    with made.swapper:
        yield made


@pytest.mark.cuda
def test_a_layer_is_whole_once_it_has_been_waited_for(cache, device):
    for value in ROUNDS:
        cache.fill_host(value)
        delay(device, QUEUEING_S)
        assert (cache.read(cache.swapper.swap_in(cache.ids, cache.ids)) == value).all()


@pytest.mark.cuda
def test_a_layer_may_be_overwritten_once_it_has_been_waited_for(cache, device):
    for value in ROUNDS:
        delay(device, QUEUEING_S)
        cache.layers[:] = value
        swap = cache.swapper.swap_out(cache.ids, cache.ids, by_layer=True)
        for layer, tensor in enumerate(cache.layers):
            swap.wait(layer)
            tensor[:] = 0
        assert cache.host_holds(cache.ids, value)


@pytest.mark.cuda
def test_a_plain_swap_out_is_waited_for_as_a_whole(cache, device):
    for value in ROUNDS:
        delay(device, QUEUEING_S)
        cache.layers[:] = value
        cache.swapper.swap_out(cache.ids, cache.ids).wait(0)
        cache.layers[:] = 0
        assert cache.host_holds(cache.ids, value)


@pytest.mark.cuda
@pytest.mark.parametrize("staged", [False, True])
def test_opposed_swaps_of_a_block_keep_their_order_in_every_layer(cache, device, staged):
    ids, swapper = cache.ids, cache.swapper
    for value in ROUNDS:
        cache.fill_host(100 + value)
        delay(device, QUEUEING_S)
        cache.layers[:] = value
        swapper.swap_out(ids, 64 + ids, by_layer=staged)
        swapper.swap_in(ids, ids)
        swapper.swap_out(ids[::-1], ids, by_layer=staged)
        assert (cache.read(swapper.swap_in(ids, 64 + ids)) == value).all()
        assert cache.host_holds(ids, 100 + value)


@pytest.mark.cuda
@pytest.mark.parametrize("beside", [None, "eviction"])
def test_the_first_layer_does_not_wait_for_the_last(framework, device, beside):
    first, last = (framework.zeros((1, mib * MIB), "uint8", device) for mib in (8, 512))
    seen = first.new_zeros(2, 16)
    with fd_ops.BlockSwapper([[first], [last]], 2) as swapper:
        for value in (1, 2):  # the first round loads the kernels
            swapper.host_block(0)[:] = value
            delay(device, 0.5)
            if beside == "eviction":
                swapper.swap_out([0], [1], by_layer=True)
            swapper.swap_in([0], [0])
            swapper.wait(0)
            seen[0], seen[1] = first[0, -16:], last[0, -16:]
    assert seen.tolist() == [[2] * 16, [1] * 16]
