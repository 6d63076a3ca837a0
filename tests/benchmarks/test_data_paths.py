"""Write, swap, prefix lookup and transfer on each device, for `make bench` to watch."""

import secrets

import numpy as np
import pytest

import fd_ops
from fd_ops import reference
from fd_ops.cache import CacheLayout, CacheManager, KVCache
from fd_ops.transfer import CacheReceiver, CacheSender, Channel, SharedCache
from tests.cache.engine import serve
from tests.transfer.ends import events, send
from tests.transfer.helpers import Children, bits, native_framework, noise, overwrite

SHAPE = dict(num_layers=8, num_blocks=64, num_kv_heads=8, head_dim=128)
FORMATS = {"bf16": {}, "fp8": dict(dtype="uint8", scale_dtype="bfloat16")}
BLOCKS = np.random.default_rng(0).permutation(64)[:32]
NUM_TOKENS = 64 * len(BLOCKS)


def new_cache(device, name="bf16", kind=KVCache):
    layout = CacheLayout(**SHAPE, **FORMATS[name])
    return kind(layout, framework=native_framework(device), device=device)


def fill(cache):
    for seed, (spec, tensor) in enumerate(cache.tensors()):
        overwrite(tensor, noise(spec.shape, spec.dtype, seed))
    return cache


def checksums(cache):
    return [int(bits(tensor)[BLOCKS].sum()) for _, tensor in cache.tensors()]


def time_on_device(benchmark, cache, call):
    def call_and_wait():
        call()
        cache.framework.synchronize(cache.device)

    benchmark(call_and_wait)


@pytest.mark.benchmark(group="write 2,048 tokens with RoPE")
@pytest.mark.parametrize("name", FORMATS)
def test_write(benchmark, device, name):
    cache, rng = new_cache(device, name), np.random.default_rng(0)
    k = rng.standard_normal((NUM_TOKENS, 8, 128), "float32")
    positions = np.arange(NUM_TOKENS)
    angles = np.outer(positions, 5e5 ** -np.linspace(0, 1, 64, endpoint=False))
    cos_sin = np.hstack([np.cos(angles), np.sin(angles)]).astype("float32")
    slots = BLOCKS[positions // 64] * 64 + positions % 64
    host = dict(slots=slots, positions=positions, cos_sin=cos_sin)
    arguments = {key: cache.framework.from_numpy(value, device) for key, value in host.items()}
    arguments |= {key: cache.framework.from_numpy(k, device, "bfloat16") for key in "kv"}
    time_on_device(benchmark, cache, lambda: fd_ops.write_cache(**arguments, **vars(cache[0])))

    stored = cache.framework.to_numpy(cache[0].k_cache)[BLOCKS]
    if name == "fp8":
        stored = reference.dequantize(stored, cache.framework.to_numpy(cache[0].k_scale)[BLOCKS])
    want = reference.rope(k, positions, cos_sin)
    error = reference.relative_error(stored.swapaxes(1, 2).reshape(k.shape), want)
    assert error < (2**-4 if name == "fp8" else 2**-7)


@pytest.mark.benchmark(group="move 64 MiB of scattered blocks")
@pytest.mark.parametrize("direction", ["swap_out", "swap_in"])
def test_swap(benchmark, device, direction):
    cache, host_ids = fill(new_cache(device)), np.arange(len(BLOCKS))
    want = checksums(cache)
    with fd_ops.BlockSwapper([(c.k_cache, c.v_cache) for c in cache], len(BLOCKS)) as swapper:
        swapper.swap_out(BLOCKS, host_ids).synchronize()
        swap = getattr(swapper, direction)
        time_on_device(benchmark, cache, lambda: swap(BLOCKS, host_ids).synchronize())
        for _, tensor in cache.tensors():
            tensor[:] = 0
        swapper.swap_in(BLOCKS, host_ids).synchronize()
    assert checksums(cache) == want


def decode_side(device):
    """Asks for a prompt each time it is told to, and once told "check" answers with checksums."""
    cache = new_cache(fd_ops.devices.Device.parse(device), kind=SharedCache)
    channel = Channel.listen()
    yield channel.address
    receiver = CacheReceiver(cache, channel)
    while (yield None) != "check":
        receiver.request("prompt", NUM_TOKENS, BLOCKS)
        events(receiver, 1)
    yield checksums(cache)


@pytest.mark.benchmark(group="move 64 MiB of scattered blocks")
def test_transfer_to_another_process(benchmark, device, monkeypatch):
    monkeypatch.setenv("FD_OPS_NAMESPACE", f"benchmark-{secrets.token_hex(4)}")
    cache = fill(new_cache(device))
    with Children() as children:
        child = children.spawn(decode_side, str(device))
        channel = Channel.connect(child.read())
        child.tell()
        with CacheSender(cache, channel) as sender:
            child.read()

            def transfer():
                child.tell()
                [order] = events(sender, 1)
                send(sender, order, BLOCKS, NUM_TOKENS, range(len(cache)))
                sender.finish(order)
                child.read()

            time_on_device(benchmark, cache, transfer)
            assert child.ask("check") == checksums(cache)


@pytest.mark.benchmark(group="a prompt of 32,768 tokens through the manager")
@pytest.mark.parametrize("hit", [True, False], ids=["hit", "miss"])
def test_prefix_cache(benchmark, hit):
    manager, tokens = CacheManager(1024, 64), np.arange(32_768, dtype=np.int32)

    def request():
        tokens[0] += not hit
        serve(manager, tokens)

    request()
    benchmark(request)
    stats = manager.stats()
    assert stats.cached_tokens == hit * (stats.lookups - 1) * (len(tokens) - 64)
