"""CPU attention beside torch's unpaged SDPA, and views and odd sizes beside plain caches.

`pytest tests/benchmarks/test_cpu_attention.py -s` prints the figures.
"""

import functools
import math
import statistics
import time
from dataclasses import dataclass, replace

import pytest

import fd_ops
from fd_ops import devices, reference

torch = pytest.importorskip("torch")
sdpa = torch.nn.functional.scaled_dot_product_attention

ROUNDS = 15
SETTLE_SECONDS = 0.02  # torch's OpenMP threads go on spinning for some milliseconds after a call


@dataclass(frozen=True)
class Workload:
    num_seqs: int
    length: int
    prefill: bool
    num_heads: int = 32
    num_kv_heads: int = 8
    head_dim: int = 128
    v_head_dim: int | None = None
    block_size: int = 64
    fp8: bool = False
    deterministic: bool = False
    target: float | None = None  # the least speed-up over the peer

    @property
    def new_tokens(self):
        return self.length if self.prefill else 1

    @property
    def flops(self):
        keys = self.length - (self.new_tokens - 1) / 2
        return 4 * self.num_seqs * self.new_tokens * keys * self.num_heads * self.head_dim


decode = functools.partial(Workload, num_seqs=16, length=2048, prefill=False)
prefill = functools.partial(Workload, num_seqs=1, length=1024, prefill=True)
WORKLOADS = {
    "decode": decode(target=2),
    "decode_fp8": decode(fp8=True),
    "decode_d64": decode(head_dim=64),
    "decode_d96": decode(head_dim=96),
    "decode_d256": decode(head_dim=256),
    "decode_1x32k": decode(num_seqs=1, length=32768, num_heads=8, num_kv_heads=1),
    "decode_1x32k_8_kv_heads": decode(num_seqs=1, length=32768),
    "decode_deterministic": decode(deterministic=True),
    "prefill": prefill(target=1),
    "prefill_fp8": prefill(fp8=True),
    "prefill_d64": prefill(head_dim=64),
    "prefill_d96": prefill(head_dim=96),
    "prefill_d256": prefill(head_dim=256),
    "prefill_deterministic": prefill(deterministic=True),
}
# The axes of [K or V, block, head, token, column], in the order in which they lie in memory.
VIEWS = {
    "token_major": (0, 1, 3, 2, 4),
    "one_page": (1, 0, 2, 3, 4),
    "token_major_page": (1, 0, 3, 2, 4),
    "one_row": (1, 2, 3, 0, 4),
}
VIEW_SLOWDOWN = 1.15  # views should be within 5%; a shared machine adds up to 10%
# An odd size, and the next round one: whole vectors in every kernel set, or a power of two.
SIZES = {
    **{f"d{n}": (dict(head_dim=n), dict(head_dim=n + -n % 32)) for n in (40, 80, 120, 248)},
    "d192_v128": (dict(head_dim=192, v_head_dim=128), dict(head_dim=192)),
    "block48": (dict(block_size=48), dict(block_size=64)),
    "block240": (dict(block_size=240), dict(block_size=256)),
}
SIZE_SLOWDOWN = 1.3


def random_qkv(w):
    """Each is `[num_seqs, tokens, heads, head_dim]` in bfloat16."""
    torch.manual_seed(0)
    shapes = (
        (w.new_tokens, w.num_heads, w.head_dim),
        (w.length, w.num_kv_heads, w.head_dim),
        (w.length, w.num_kv_heads, w.v_head_dim or w.head_dim),
    )
    return [torch.randn(w.num_seqs, *shape).bfloat16() for shape in shapes]


def paged_cache(w, k, v):
    """Keyword arguments for a cache that holds `k` and `v` in shuffled blocks."""
    num_blocks = w.num_seqs * math.ceil(w.length / w.block_size)
    rows = (num_blocks, w.num_kv_heads, w.block_size)
    dtype = torch.uint8 if w.fp8 else k.dtype
    cache = {
        "k_cache": torch.zeros(*rows, k.shape[-1], dtype=dtype),
        "v_cache": torch.zeros(*rows, v.shape[-1], dtype=dtype),
    }
    if w.fp8:
        cache |= {name: torch.zeros(rows, dtype=k.dtype) for name in ("k_scale", "v_scale")}
    table = torch.randperm(num_blocks, dtype=torch.int32).view(w.num_seqs, -1)
    positions = torch.arange(w.length)
    slots = (
        table[:, positions // w.block_size] * w.block_size + positions % w.block_size
    ).flatten()
    fd_ops.write_cache(k.flatten(0, 1), v.flatten(0, 1), slots=slots, **cache)
    return cache | {"block_table": table}


def our_call(w, q, k, v):
    q = q.flatten(0, 1)
    return functools.partial(
        fd_ops.attention,
        q,
        seq_lens=torch.full((w.num_seqs,), w.length, dtype=torch.int32),
        cu_seqlens_q=torch.arange(w.num_seqs + 1, dtype=torch.int32) * w.new_tokens,
        deterministic=w.deterministic,
        out=q.new_empty(*q.shape[:2], v.shape[-1]),
        **paged_cache(w, k, v),
    )


def peer_call(w, q, k, v, prefill_dtype=torch.float32):
    """SDPA's result in the shape of `q`. Decode is in bfloat16."""
    k, v = (x.transpose(1, 2).contiguous() for x in (k, v))
    if w.prefill:
        q, k, v = (x.to(prefill_dtype) for x in (q.transpose(1, 2).contiguous(), k, v))
        return lambda: sdpa(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
    # A KV head's query heads as the rows of one query: far faster than enable_gqa.
    packed = q.view(w.num_seqs, w.num_kv_heads, -1, w.head_dim)
    return lambda: sdpa(packed, k, v).reshape(q.shape)


def time_in_turns(benchmark, ours, peer):
    """Median seconds of both calls, alternated so that they meet the same machine."""
    peer_seconds = []

    def run_peer():
        start = time.perf_counter()
        peer()
        peer_seconds.append(time.perf_counter() - start)
        time.sleep(SETTLE_SECONDS)

    benchmark.pedantic(ours, setup=run_peer, rounds=ROUNDS)
    if benchmark.disabled:
        pytest.skip("timing is disabled")
    return benchmark.stats.stats.median, statistics.median(peer_seconds)


@pytest.mark.benchmark(group="cpu attention")
@pytest.mark.parametrize("name", WORKLOADS)
def test_attention_beside_sdpa(benchmark, name):
    w = WORKLOADS[name]
    q, k, v = random_qkv(w)
    ours, peer = our_call(w, q, k, v), peer_call(w, q, k, v)
    # The peer reads the unquantised cache, and E4M3 keeps four significant bits.
    error = reference.relative_error(ours().float().view(q.shape), peer().float())
    assert error < (2**-4 if w.fp8 else 0.005)

    seconds, peer_seconds = time_in_turns(benchmark, ours, peer)
    speedup = peer_seconds / seconds
    figures = {
        "speedup": speedup,
        "peer_ms": peer_seconds * 1e3,
        "gb_per_s": 2 * k.numel() * (1 if w.fp8 else 2) / seconds / 1e9,
        "gflop_per_s": w.flops / seconds / 1e9,
    }
    benchmark.extra_info.update(figures)
    print(f"\n{name}:", *(f"{key}={value:.2f}" for key, value in figures.items()))
    assert w.target is None or speedup >= w.target


def with_kernels(name, call):
    devices.select_kernels("cpu", name)
    try:
        call()
    finally:
        devices.select_kernels("cpu", devices.kernel_sets("cpu")[0])


def read_cache(call):
    """Reads K and V once, from end to end, with next to no arithmetic."""
    return [call.keywords[name].view(torch.int64).sum() for name in ("k_cache", "v_cache")]


@pytest.mark.benchmark(group="cpu attention")
@pytest.mark.parametrize("name", ["decode", "decode_deterministic", "prefill"])
def test_each_kernel_set_beside_sdpa(benchmark, name):
    """By the least processor time of each call, so give both libraries one thread."""
    w = WORKLOADS[name]
    qkv = random_qkv(w)
    ours = our_call(w, *qkv)
    sets = [each for each in devices.kernel_sets("cpu") if each != "portable"]
    calls = {each: functools.partial(with_kernels, each, ours) for each in sets}
    calls |= {"sdpa": peer_call(w, *qkv), "reading": functools.partial(read_cache, ours)}
    if w.prefill:
        calls["sdpa_bf16"] = peer_call(w, *qkv, torch.bfloat16)
    least = dict.fromkeys(calls, math.inf)

    def take_turns():
        for each, call in calls.items():
            start = time.process_time()
            call()
            least[each] = min(least[each], time.process_time() - start)
            time.sleep(SETTLE_SECONDS)

    benchmark.pedantic(take_turns, rounds=ROUNDS)
    if benchmark.disabled:
        pytest.skip("timing is disabled")
    benchmark.extra_info.update(least)
    for each, seconds in least.items():
        print(f"\n{name}, {each}: ms={seconds * 1e3:.1f} speedup={least['sdpa'] / seconds:.2f}")
    like_torch = torch.backends.cpu.get_cpu_capability().lower()
    for each in {devices.kernel_sets("cpu")[0], like_torch}.intersection(sets):
        assert w.target is None or least["sdpa"] / least[each] >= w.target, each


def slowdown(benchmark, call, usual):
    """The time of `call` over that of `usual`, which take turns.

    It is by the wall clock, since Linux adds a running worker's processor time only at its ticks.
    """
    seconds = {call: [], usual: []}

    def run(which):
        start = time.perf_counter()
        which()
        seconds[which].append(time.perf_counter() - start)

    benchmark.pedantic(lambda: run(call), setup=lambda: run(usual), rounds=4 * ROUNDS)
    if benchmark.disabled:
        pytest.skip("timing is disabled")
    pairs = zip(seconds[call], seconds[usual], strict=True)
    ratio = statistics.median(a / b for a, b in pairs)  # neighbours meet the same machine
    benchmark.extra_info["slowdown"] = ratio
    print(f"\n{benchmark.name}: slowdown={ratio:.2f}")
    return ratio


def viewed(call, order):
    """`call` on a copy of its K and V that lies in memory in this order."""
    both = torch.stack([call.keywords["k_cache"], call.keywords["v_cache"]])
    k, v = both.permute(order).contiguous().permute([order.index(axis) for axis in range(5)])
    return functools.partial(call, k_cache=k, v_cache=v, out=torch.empty_like(call.args[0]))


@pytest.mark.benchmark(group="cpu attention")
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["decode", "decode_fp8", "decode_1x32k_8_kv_heads", "prefill"])
def test_a_view_beside_a_contiguous_cache(benchmark, name, view):
    w = WORKLOADS[name]
    call = our_call(w, *random_qkv(w))
    # Both are copied, so that they get the same kind of memory.
    contiguous, strided = viewed(call, (0, 1, 2, 3, 4)), viewed(call, VIEWS[view])
    assert torch.equal(strided(), contiguous())
    assert slowdown(benchmark, strided, contiguous) <= VIEW_SLOWDOWN


@pytest.mark.benchmark(group="cpu attention")
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("w", [decode(num_seqs=4), prefill(length=256)], ids=["decode", "prefill"])
def test_an_odd_size_beside_the_next_round_one(benchmark, w, fp8, size):
    workloads = (replace(w, fp8=fp8, **sizes) for sizes in SIZES[size])
    odd, usual = (our_call(each, *random_qkv(each)) for each in workloads)
    assert slowdown(benchmark, odd, usual) <= SIZE_SLOWDOWN
