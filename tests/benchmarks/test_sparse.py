"""Selection beside torch and beside reading its keys, and sparse decoding beside dense MLA.

`pytest tests/benchmarks/test_sparse.py -s --device cpu` prints the figures, and
`--sparse-chart docs/sparse.svg` draws them. A GPU's times are those of graphs, by its own clock.
"""

import functools
import os
import time
from pathlib import Path

import pytest

import fd_ops

torch = pytest.importorskip("torch", reason="install torch")

ROUNDS = 7
BLOCK, TOP_K, INDEX_HEADS, SCALE = 64, 2048, 64, 192**-0.5  # DeepSeek-V3.2's
CONTEXTS = [1024 << n for n in range(8)]
HEADS = (128, 16)  # on one rank, and on each of eight
DECODED_SEQS = {"cpu": 4, "cuda": 32}
SETTLE_SECONDS = 0.02  # torch's OpenMP threads go on spinning for some milliseconds after a call


@pytest.fixture
def place(device):
    if not fd_ops.devices.capabilities(device.kind).sparse:
        pytest.skip(f"{device.kind} has no sparse attention")
    torch.manual_seed(0)
    with torch.device(device.kind):
        yield device.kind


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def shuffled_table(num_seqs, length):
    return torch.randperm(num_seqs * length // BLOCK, dtype=torch.int32).view(num_seqs, -1)


def paged(keys, table, fp8=False):
    """A cache that holds `[num_seqs, length, head_dim]` keys, and its scales."""
    rows = (table.numel(), 1, BLOCK)
    cache = torch.empty(*rows, keys.shape[-1], dtype=torch.uint8 if fp8 else keys.dtype)
    scales = torch.empty(rows) if fp8 else None
    slots = (table[..., None] * BLOCK + torch.arange(BLOCK)).flatten()
    fd_ops.write_cache(keys.flatten(0, 1)[:, None], None, cache, None, slots, k_scale=scales)
    return cache, scales


def stopwatch(place, work):
    """A function that does the work once, and returns its seconds."""
    if place == "cuda":
        from tests.benchmarks.gpu.timing import Graph

        return Graph(lambda _: work(), range(4)).replay

    def timed():
        time.sleep(SETTLE_SECONDS)
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return timed


def race(benchmark, place, contenders):
    """The best milliseconds of each contender, as they take turns."""
    watches = {name: stopwatch(place, work) for name, work in contenders.items()}
    rounds = []
    benchmark.pedantic(lambda: rounds.append([w() for w in watches.values()]), rounds=ROUNDS)
    return dict(
        zip(watches, (1e3 * min(times) for times in zip(*rounds, strict=True)), strict=True)
    )


@pytest.mark.parametrize("cache_format", ["bf16", "block_wise_fp8"])
def test_selection(benchmark, place, cache_format):
    """torch gets its keys unpaged and in bf16, and rounds its scores to bf16."""
    num_seqs, length = (2, 4096) if benchmark.disabled else (64, 65_536)
    q, weights = randn(num_seqs, INDEX_HEADS, 128), randn(num_seqs, INDEX_HEADS)
    keys, table = randn(num_seqs, length, 128), shuffled_table(num_seqs, length)
    cache, scales = paged(keys, table, fp8=cache_format != "bf16")
    lens = torch.full([num_seqs], length, dtype=torch.int32)

    def ours():
        return fd_ops.select_tokens(q, weights, cache, table, lens, TOP_K, k_scale=scales)

    def with_torch():
        return (weights[:, None] @ (q @ keys.mT).relu_())[:, 0].topk(TOP_K, sorted=False).indices

    def read():
        return [x.view(torch.float32).sum() for x in (cache, scales) if x is not None]

    ms = race(benchmark, place, dict(ours=ours, torch=with_torch, read=read))
    benchmark.extra_info.update(ms)
    over_read, speed_up = ms["ours"] / ms["read"], ms["torch"] / ms["ours"]
    print(f"\n{hardware(place)}, {cache_format}:", *(f"{k} {v:.4g} ms," for k, v in ms.items()))
    print(f"{over_read:.2f} times the read, {speed_up:.2f} times as fast as torch")
    positions = with_torch()[0]
    agreed = torch.isin(ours()[0], table[0, positions // BLOCK] * BLOCK + positions % BLOCK)
    assert agreed.float().mean() > 0.9
    if place == "cuda" and not benchmark.disabled:
        assert over_read <= 1.5
        # Only reading bf16 keys takes about a third of torch's time.
        assert speed_up >= 5 or cache_format == "bf16"


def test_decode_against_context(benchmark, place, pytestconfig):
    num_seqs, contexts = (
        (1, CONTEXTS[1:3]) if benchmark.disabled else (DECODED_SEQS[place], CONTEXTS)
    )
    table = shuffled_table(num_seqs, contexts[-1])
    latents, index_cache = (randn(table.numel(), 1, BLOCK, size) for size in (576, 128))
    index_q, weights = randn(num_seqs, INDEX_HEADS, 128), randn(num_seqs, INDEX_HEADS)

    def sparse(q, *sequences):
        slots = fd_ops.select_tokens(index_q, weights, index_cache, *sequences, TOP_K)
        return fd_ops.sparse_attention(q, latents, slots, scale=SCALE)

    contenders = {}
    for heads, context in ((heads, context) for heads in HEADS for context in contexts):
        q = randn(num_seqs, heads, 576)
        sequences = table[:, : context // BLOCK], torch.full([num_seqs], context, dtype=torch.int32)
        given, options = (q, latents, None, *sequences), dict(scale=SCALE, v_head_dim=512)
        plan = fd_ops.plan_attention(*given, **options)
        dense = functools.partial(fd_ops.attention, *given, **options, plan=plan)
        contenders["dense", heads, context] = dense
        contenders["sparse", heads, context] = functools.partial(sparse, q, *sequences)
        if context <= TOP_K:
            torch.testing.assert_close(sparse(q, *sequences), dense(), atol=0.01, rtol=0.02)

    ms = race(benchmark, place, contenders)
    benchmark.extra_info.update({" ".join(map(str, key)): value for key, value in ms.items()})
    title = f"One layer's decode step for {num_seqs} sequences, in bf16\n{hardware(place)}"
    print(f"\n{title}\nheads  context   dense ms  sparse ms")
    for heads, context in (key[1:] for key in ms if key[0] == "dense"):
        times = (f"{ms[kind, heads, context]:10.4g}" for kind in ("dense", "sparse"))
        print(f"{heads:5} {context:8}", *times)
    if path := pytestconfig.getoption("sparse_chart"):
        draw_chart(ms, contexts, title, path)


def hardware(place):
    if place == "cuda":
        return torch.cuda.get_device_name()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(":")[2] for line in lines if line.startswith("model name")), "")
    threads = os.environ.get("FD_OPS_NUM_THREADS", "all")
    return f"CPU:{name}, {fd_ops.devices.kernel_sets('cpu')[0]}, threads: {threads}"


def draw_chart(ms, contexts, title, path):
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    figure.suptitle(title, fontsize=10)
    panels = figure.subplots(1, len(HEADS), sharey=True)
    labels = {"dense": "dense MLA", "sparse": "selection and sparse attention"}
    for axes, heads in zip(panels, HEADS, strict=True):
        for kind, label in labels.items():
            axes.loglog(contexts, [ms[kind, heads, n] for n in contexts], marker="o", label=label)
        axes.set_xticks(contexts, [f"{n >> 10}k" for n in contexts])
        axes.set(title=f"{heads} heads", xlabel="Tokens of context")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Milliseconds")
    panels[-1].legend(frameon=False, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fd-ops"}):
        figure.savefig(path, metadata={"Date": None})
