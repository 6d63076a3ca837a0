import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fd_ops
from fd_ops import frameworks
from fd_ops.cache import CacheLayout, KVCache
from fd_ops.ops import stages

from .helpers import bits, delay, noise, overwrite

FP8_WITH_DRAFT = CacheLayout(
    num_layers=3,
    num_blocks=12,
    num_kv_heads=2,
    head_dim=64,
    block_size=16,
    dtype="uint8",
    scale_dtype="bfloat16",
    num_draft_layers=1,
    draft_block_ratio=0.5,
)


@pytest.fixture
def host():
    pointers = []
    yield lambda size: pointers.append(fd_ops.cuda_host_alloc(size)) or pointers[-1]
    for pointer in pointers:
        fd_ops.cuda_host_free(pointer)


def host_bytes(pointer, num_blocks, block_bytes):
    return frameworks.get("numpy").wrap(pointer, (num_blocks, block_bytes), "uint8", "cpu", None)


@pytest.mark.parametrize(
    ("block", "dtype", "count"),
    [
        ((2, 16, 64), "bfloat16", 5),
        ((3, 16), "float16", 5),  # scales
        ((1, 64, 576), "uint8", 3),
        ((1, 3, 7), "uint8", 9),  # no alignment at all
        ((1, 257, 4), "float32", 9),  # just over the kernel's unit of work
        ((1, 16), "float32", 3000),  # more ids than a kernel's parameters hold
    ],
)
def test_swap_all_layers_moves_the_named_blocks_and_no_other(
    framework, device, host, block, dtype, count
):
    rng, num_blocks = np.random.default_rng(0), count + 4
    tensors = [
        framework.from_numpy(noise((num_blocks, *block), dtype, i), device) for i in range(4)
    ]
    before = [bits(tensor) for tensor in tensors]
    pointers = [host(2 * before[0].nbytes) for _ in tensors]
    on_host = [host_bytes(p, 2 * num_blocks, before[0].shape[1]) for p in pointers]
    for array in on_host:
        array[:] = 0
    out, back, slots = (rng.permutation(n * num_blocks)[:count].tolist() for n in (1, 1, 2))

    fd_ops.swap_cache_all_layers(tensors, pointers, 2 * num_blocks, out, slots, 0, 0)
    for array, old in zip(on_host, before, strict=True):
        np.testing.assert_array_equal(array[slots], old[out])
        assert not np.delete(array, slots, axis=0).any()

    fd_ops.swap_cache_all_layers(tensors, pointers, 2 * num_blocks, back, slots, 0, 1)
    for tensor, old in zip(tensors, before, strict=True):
        old[back] = old[out]
        np.testing.assert_array_equal(bits(tensor), old)


@pytest.mark.parametrize("name", ["torch", pytest.param("paddle", marks=pytest.mark.paddle)])
def test_swap_takes_each_frameworks_tensors(name, host):
    data = noise((4, 2, 16, 64), "bfloat16", 0)
    tensor, pointer = frameworks.get(name).from_numpy(data), host(data.nbytes)
    fd_ops.swap_cache_all_layers([tensor], [pointer], 4, [3], [1], 0, 0)
    fd_ops.swap_cache_all_layers([tensor], [pointer], 4, [0], [1], 0, 1)
    np.testing.assert_array_equal(bits(tensor), bits(data[[3, 1, 2, 3]]))


def test_offsets_beyond_32_bits(framework, device, host):
    shape, ids = (32770, 8, 64, 128), [32767, 32768, 32769]
    cache, data = framework.empty(shape, "uint8", device), noise((3, *shape[1:]), "uint8", 0)
    overwrite(cache[32767:], data)
    pointer = host(data.nbytes)
    fd_ops.swap_cache_all_layers([cache], [pointer], 3, ids, [0, 1, 2], 0, 0)
    fd_ops.swap_cache_all_layers([cache], [pointer], 3, ids, [2, 1, 0], 0, 1)
    np.testing.assert_array_equal(bits(cache[32767:]), bits(data[::-1]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(gpu_ids=[0, 4]), ValueError, r"gpu_ids\[1\] is 4, but there are 4 blocks"),
        (dict(gpu_ids=[0, -1]), ValueError, r"gpu_ids\[1\] is -1"),
        (dict(gpu_ids=[0, 2**32]), ValueError, r"gpu_ids\[1\] is 4294967296"),
        (dict(cpu_ids=[0, 2]), ValueError, r"cpu_ids\[1\] is 2, but there are 2 blocks"),
        (dict(gpu_ids=[1, 1]), ValueError, "gpu_ids must not repeat"),
        (dict(gpu_ids=[1]), ValueError, "equally long"),
        (dict(gpu_ids=[0.0, 1.5]), TypeError, "gpu_ids must be a flat list of integers"),
        (dict(max_cpu_blocks=3), ValueError, "room for 2 blocks"),
        (dict(cpu_ptrs=[4096]), ValueError, "not from cuda_host_alloc"),
        (dict(cpu_ptrs=[-1]), ValueError, r"cpu_ptrs\[0\] \(-0x1\) is not from"),
        (dict(cpu_ptrs=[2**64]), ValueError, r"\(0x10000000000000000\) is not from"),
        (dict(cpu_ptrs=[1.0]), TypeError, r"cpu_ptrs\[0\] must be an integer"),
        (dict(max_cpu_blocks=2**63 - 1), ValueError, "room for 2 blocks"),
        (dict(cpu_ptrs=[]), ValueError, "must have 1 pointers"),
        (dict(mode=2), ValueError, "mode must be from 0 to 1"),
    ],
)
def test_a_bad_swap_changes_nothing(framework, device, host, change, error, message):
    data = noise((4, 2, 16), "float32", 0)
    tensor = framework.from_numpy(data, device)
    good = dict(cpu_ptrs=[host(256)], max_cpu_blocks=2, gpu_ids=[0, 1], cpu_ids=[0, 1], mode=1)
    with pytest.raises(error, match=message):
        fd_ops.swap_cache_all_layers([tensor], device_id=0, **good | change)
    np.testing.assert_array_equal(bits(tensor), bits(data))


def test_a_pointer_may_be_anywhere_inside_an_allocation(framework, device, host):
    data = noise((2, 16), "uint8", 0)
    tensor, start = framework.from_numpy(data, device), host(64)

    def swap_out(offset):
        fd_ops.swap_cache_all_layers([tensor], np.array([start + offset]), 1, [1], [0], 0, 0)

    swap_out(48)
    np.testing.assert_array_equal(host_bytes(start, 4, 16)[3], data[1])
    with pytest.raises(ValueError, match="room for 0 blocks"):
        swap_out(49)
    for outside in (-1, 64):
        with pytest.raises(ValueError, match="not from cuda_host_alloc"):
            swap_out(outside)
    with pytest.raises(ValueError, match="not from cuda_host_alloc"):
        fd_ops.cuda_host_free(start + 16)


def test_host_memory_is_freed_once(framework, device):
    pointer = fd_ops.cuda_host_alloc(64)
    fd_ops.cuda_host_free(pointer)
    with pytest.raises(ValueError, match="already freed"):
        fd_ops.cuda_host_free(pointer)
    with pytest.raises(ValueError, match="was freed"):
        tensor = framework.zeros((1, 16), "float32", device)
        fd_ops.swap_cache_all_layers([tensor], [pointer], 1, [0], [0], 0, 0)
    with pytest.raises((MemoryError, RuntimeError)):
        fd_ops.cuda_host_alloc(1 << 60)


@pytest.fixture(params=["whole", "by layer"])
def staging(request, monkeypatch):
    if request.param == "by layer":
        monkeypatch.setattr(stages, "_MIN_STAGE_BYTES", 1)


def filled_swapper(framework, device):
    cache = KVCache(FP8_WITH_DRAFT, framework=framework.name, device=device)
    for seed, (spec, tensor) in enumerate(cache.tensors()):
        overwrite(tensor, noise(spec.shape, spec.dtype, seed))
    layers = [(c.k_cache, c.v_cache, c.k_scale, c.v_scale) for c in cache]
    return cache, fd_ops.BlockSwapper(
        layers[:3], 5, draft_layers=layers[3:], num_host_draft_blocks=2
    )


def test_scales_and_draft_layers_come_back(framework, device, staging):
    cache, swapper = filled_swapper(framework, device)
    before = [bits(tensor) for _, tensor in cache.tensors()]
    swapper.swap_out([11, 2], [4, 0], draft_device_ids=[5], draft_host_ids=[1]).wait()
    for _, tensor in cache.tensors():
        tensor[:] = 0
    swap = swapper.swap_in([1, 7], [4, 0], draft_device_ids=[3], draft_host_ids=[1])
    for (spec, tensor), old in zip(cache.tensors(), before, strict=True):
        swap.wait(spec.layer)
        want = np.zeros_like(old)
        targets, sources = ([1, 7], [11, 2]) if spec.layer < 3 else ([3], [5])
        want[targets] = old[sources]
        np.testing.assert_array_equal(bits(tensor), want)
    assert swap.done()
    assert swapper.block_bytes == FP8_WITH_DRAFT.block_bytes
    assert swapper.draft_block_bytes == FP8_WITH_DRAFT.draft_block_bytes


def test_a_host_block_is_its_layers_in_turn_and_outlives_the_swapper(framework, device, staging):
    cache, swapper = filled_swapper(framework, device)
    want = np.concatenate([bits(t)[6] for spec, t in cache.tensors() if spec.layer < 3])
    delay(device)
    swapper.swap_out([6], [3])
    block = swapper.host_block(3)
    np.testing.assert_array_equal(block, want)
    swapper.close()
    np.testing.assert_array_equal(block, want)
    with pytest.raises(RuntimeError, match="closed"):
        swapper.swap_in([0], [0])


def test_a_bad_draft_id_moves_no_layer(framework, device, staging):
    cache, swapper = filled_swapper(framework, device)
    before = bits(cache[0].k_cache)
    with pytest.raises(ValueError, match=r"device_ids\[0\] is 6, but there are 6 blocks"):
        swapper.swap_in([0], [0], draft_device_ids=[6], draft_host_ids=[0])
    swapper.synchronize()
    np.testing.assert_array_equal(bits(cache[0].k_cache), before)


def test_a_swap_does_not_race_with_compute(framework, device):
    tensor = framework.zeros((2, 1 << 22), "uint8", device)
    swapper = fd_ops.BlockSwapper([[tensor]], 1)
    delay(device)
    tensor[0] = 7
    swapper.swap_out([0], [0])
    swapper.wait(0)
    tensor[0] = 9
    assert (swapper.host_block(0) == 7).all()


def test_swaps_of_the_same_block_keep_their_order(framework, device):
    data = noise((2, 1 << 24), "uint8", 0)
    tensor = framework.from_numpy(data, device)
    with fd_ops.BlockSwapper([[tensor]], 2) as swapper:
        delay(device)
        swapper.swap_out([0, 1], [0, 1])
        swapper.swap_in([0], [1])
        swapper.swap_in([1], [0])
        swapper.swap_out([1], [1])
        np.testing.assert_array_equal(swapper.host_block(1), data[0])
    np.testing.assert_array_equal(bits(tensor), data[::-1])


@pytest.mark.cuda
def test_swaps_do_not_hold_up_the_caller(framework, device, staging):
    _, swapper = filled_swapper(framework, device)
    for seconds in (0.01, 1.0):  # CUDA may wait for the device to load a kernel at its first use
        swapper.synchronize()
        delay(device, seconds)
        swaps = swapper.swap_out([0], [0]), swapper.swap_in([1], [0])
        swapper.wait(0)
    assert not any(swap.done() for swap in swaps)
    swapper.synchronize()
    assert all(swap.done() for swap in swaps)


def test_threads_swap_side_by_side(framework, device):
    data = noise((8, 4096), "uint8", 0)
    tensor = framework.from_numpy(data, device)
    swapper, start = fd_ops.BlockSwapper([[tensor]], 4), threading.Barrier(4)

    def move(block):
        start.wait()
        for _ in range(50):
            swapper.swap_out([block], [block])
            swapper.swap_in([4 + block], [block])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(move, range(4)))
    swapper.synchronize()
    np.testing.assert_array_equal(bits(tensor)[4:], data[:4])
