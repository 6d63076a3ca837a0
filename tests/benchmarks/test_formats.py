"""The table of docs/formats.md. `pytest tests/benchmarks/test_formats.py -s` prints its figures."""

import inspect
import json
import textwrap
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest

import fd_ops
import runner
from fd_ops.cache import CacheLayout, KVCache, LayerGroup

FP8 = "block_wise_fp8"
FORMATS = ("bf16", FP8, "int8", "k8v4", "int4")
LICENSE = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
CODE = inspect.getsource(textwrap)


def chat(*names):
    """Questions about Python, answered from its language reference."""
    turn = "<|im_start|>user\nWhat does {} do?<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n"
    return "".join(turn.format(name, " ".join(topics[name].split())[:900]) for name in names)


TEXTS = {
    "python_reference": [topics[name][:3500] for name in ("objects", "execmodel")],
    "apache_license": [LICENSE[:4000], LICENSE[4000:8000]],
    "python_code": [CODE[:3500], CODE[7000:11000]],
    "chat": [chat("assert", "raise", "del", "global"), chat("for", "return", "with", "import")],
}
ROUNDS = 15


def attention_call(name, num_seqs, length, new_tokens):
    """32 heads over 8 KV heads of 128, in bfloat16."""
    rng, blocks = np.random.default_rng(0), num_seqs * length // 64
    page = dict(num_kv_heads=8, head_dim=128, scale_dtype=None if name == "bf16" else "bfloat16")
    group = LayerGroup(name="model", layers=[0], num_blocks=blocks, cache_format=name, **page)
    layer = vars(KVCache(CacheLayout.from_groups([group]), framework="numpy")[0])
    q = rng.standard_normal((max(length, num_seqs), 32, 128), np.float32).astype("bfloat16")
    for first in range(0, blocks * 64, length):
        fd_ops.write_cache(q[:, :8], q[:, 8:16], slots=first + np.arange(length), **layer)
    batch = dict(
        block_table=rng.permutation(blocks).astype(np.int32).reshape(num_seqs, -1),
        seq_lens=np.full(num_seqs, length, np.int32),
        cu_seqlens_q=np.arange(num_seqs + 1, dtype=np.int32) * new_tokens,
    )
    return lambda: fd_ops.attention(q[: num_seqs * new_tokens], **batch, **layer)


@pytest.mark.benchmark(group="formats")
@pytest.mark.parametrize("shape", [(16, 2048, 1), (1, 1024, 1024)], ids=["decode", "prefill"])
def test_cpu_speed(benchmark, shape):
    """The formats take turns, and each counts its best time."""
    if benchmark.disabled:
        pytest.skip("timing is disabled")
    calls = {name: attention_call(name, *shape) for name in FORMATS}
    seconds = dict.fromkeys(FORMATS, np.inf)

    def take_turns():
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            seconds[name] = min(seconds[name], time.perf_counter() - start)

    benchmark.pedantic(take_turns, rounds=ROUNDS)
    speeds = {name: seconds["bf16"] / seconds[name] for name in FORMATS}
    benchmark.extra_info.update(speeds)
    print("\nspeed against bf16:", *(f"{name}={speed:.2f}" for name, speed in speeds.items()))
    if shape[2] > 1:
        assert min(speeds[name] for name in FORMATS[2:]) >= 0.9 * speeds[FP8]


def quality(prompts, path):
    """`task=quality`'s result for each format."""
    path.write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))
    options = ["task=quality", "model=smollm2-135m", "device=cpu", "framework=numpy"]
    options += ["workload=file", f"workload.path='{path}'"]
    return {name: runner.run([*options, f"cache={name}"]) for name in FORMATS}


@pytest.mark.hub
@pytest.mark.benchmark(group="formats")
def test_quality(benchmark, tmp_path):
    """k8v4 is judged on the mean over the texts, since it is so close to FP8.

    Two equally good roundings differ by a tenth or more on one text, by chance.
    """
    if benchmark.disabled:
        pytest.skip("timing is disabled")
    texts = benchmark.pedantic(
        lambda: [quality(prompts, tmp_path / "prompts.json") for prompts in TEXTS.values()],
        rounds=1,
    )
    ratios = {}
    print("\ntexts:", *TEXTS)
    for name in FORMATS:
        divergences = [text[name].kl_divergence for text in texts]
        ratios[name] = np.divide(divergences, [text[FP8].kl_divergence for text in texts])
        agreement = np.mean([text[name].top1_agreement for text in texts])
        benchmark.extra_info[name] = dict(zip(TEXTS, divergences, strict=True))
        print(
            f"{name}: KL {np.mean(divergences):.2g}, {ratios[name].round(2)} times FP8's; "
            f"same top token {agreement:.1%}"
        )
    assert ratios["int8"].max() <= 0.2
    assert ratios["k8v4"].mean() <= 1
    assert ratios["int4"].max() <= 10
