"""CPU attention beside torch's unpaged SDPA: `pytest tests/benchmarks/test_cpu_attention.py -s`."""

import functools
import statistics
import time
from dataclasses import dataclass

import pytest

import fd_ops
from fd_ops import reference

torch = pytest.importorskip("torch")
sdpa = torch.nn.functional.scaled_dot_product_attention

BLOCK_SIZE = 64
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
}
VIEW_SLOWDOWN = 1.15  # views should be within 5%; a shared machine adds up to 10%


def random_heads(w, tokens, heads):
    """`[num_seqs, tokens, heads, head_dim]` in bfloat16."""
    return torch.randn(w.num_seqs, tokens, heads, w.head_dim).bfloat16()


def paged_cache(w, k, v):
    """Keyword arguments for a cache that holds `k` and `v` in shuffled blocks."""
    num_blocks = w.num_seqs * w.length // BLOCK_SIZE
    shape = (num_blocks, w.num_kv_heads, BLOCK_SIZE, w.head_dim)
    dtype = torch.uint8 if w.fp8 else k.dtype
    cache = {name: torch.zeros(shape, dtype=dtype) for name in ("k_cache", "v_cache")}
    if w.fp8:
        cache |= {name: torch.zeros(shape[:-1], dtype=k.dtype) for name in ("k_scale", "v_scale")}
    table = torch.randperm(num_blocks, dtype=torch.int32).view(w.num_seqs, -1)
    slots = (table[..., None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten()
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
        out=torch.empty_like(q),
        **paged_cache(w, k, v),
    )


def peer_call(w, q, k, v):
    """SDPA's result in the shape of `q`: float32 for prefill, bfloat16 for decode."""
    k, v = (x.transpose(1, 2).contiguous() for x in (k, v))
    if w.prefill:
        q, k, v = q.transpose(1, 2).contiguous().float(), k.float(), v.float()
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
    torch.manual_seed(0)
    q = random_heads(w, w.new_tokens, w.num_heads)
    k, v = (random_heads(w, w.length, w.num_kv_heads) for _ in range(2))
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


def viewed(call, order):
    """`call` on a copy of its K and V that lies in memory in this order."""
    both = torch.stack([call.keywords["k_cache"], call.keywords["v_cache"]])
    k, v = both.permute(order).contiguous().permute([order.index(axis) for axis in range(5)])
    return functools.partial(call, k_cache=k, v_cache=v, out=torch.empty_like(call.args[0]))


@pytest.mark.benchmark(group="cpu attention")
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["decode", "decode_fp8", "prefill"])
def test_a_view_beside_a_contiguous_cache(benchmark, name, view):
    w = WORKLOADS[name]
    torch.manual_seed(0)
    q = random_heads(w, w.new_tokens, w.num_heads)
    call = our_call(w, q, *(random_heads(w, w.length, w.num_kv_heads) for _ in range(2)))
    # Both are copied, so that they get the same kind of memory.
    contiguous, strided = viewed(call, (0, 1, 2, 3, 4)), viewed(call, VIEWS[view])
    assert torch.equal(strided(), contiguous())
    seconds = {strided: [], contiguous: []}

    def run(call):
        start = time.process_time()
        call()
        seconds[call].append(time.process_time() - start)

    benchmark.pedantic(lambda: run(strided), setup=lambda: run(contiguous), rounds=4 * ROUNDS)
    if benchmark.disabled:
        pytest.skip("timing is disabled")
    pairs = zip(seconds[strided], seconds[contiguous], strict=True)
    slowdown = statistics.median(a / b for a, b in pairs)  # neighbours meet the same machine
    benchmark.extra_info["slowdown"] = slowdown
    print(f"\n{name}, {view}: slowdown={slowdown:.2f}")
    assert slowdown <= VIEW_SLOWDOWN
