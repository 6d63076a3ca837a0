"""The back ends, called by vLLM's own layers on vLLM's own pages, against the exact reference."""

import itertools
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from vllm.config import CompilationMode
from vllm.model_executor.layers.attention import ChunkedLocalAttention, MLAAttention
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.kv_cache_layout import KVCacheLayout

import fd_ops
from fd_ops import reference
from fd_ops.integrations.vllm import faults, step

from .stack import HEADS, KV_HEADS, MAX_LEN, MAX_SEQS, Stack, engine_config, layer, make_layers

FP8 = "fp8_per_token_head"
TOLERANCES = {"auto": 0.005, FP8: 0.06}
FORMATS = pytest.mark.parametrize("cache_dtype", list(TOLERANCES))
SLOPES = [2.0**-head for head in range(1, HEADS + 1)]
SINKS = np.linspace(-1, 6, HEADS).round()
NOTHING = range(0)
# Prompts, one of them in chunks; decodes beside a chunk; decodes alone; three drafts each, of which
# some are rejected and their slots written again.
STEPS = [
    [range(70), range(200), range(1)],
    [range(70, 71), range(200, 333), range(1, 2)],
    [range(71, 72), range(333, 334), range(2, 3)],
    [range(72, 76), range(334, 338), range(3, 7)],
    [range(73, 77), range(338, 342), range(5, 9)],
]


class Traffic:
    """Random inputs for each layer, sequence and position, and what attention makes of them.

    `exact` holds each layer's options for the reference.
    """

    def __init__(self, stack, exact):
        self.stack, self.exact = stack, exact
        torch.manual_seed(0)
        self.data = [
            [torch.randn(MAX_SEQS, MAX_LEN, *shape).bfloat16() for shape in self.shapes(each)]
            for each in stack.layers
        ]

    def shapes(self, layer):
        return (HEADS, layer.head_size), (KV_HEADS, layer.head_size), (KV_HEADS, layer.head_size_v)

    def inputs(self, spans, num_tokens=0):
        rows = [(seq, position) for seq, span in enumerate(spans) for position in span]
        seqs, positions = torch.tensor(rows + rows[:1] * (num_tokens - len(rows))).T
        return [[x[seqs, positions].to(self.stack.device) for x in each] for each in self.data]

    def expected(self, number, q, k, v):
        return reference.dense_attention(q, k, v, **self.exact[number])[0]

    def check(self, spans, outputs, tolerance=None):
        tolerance = tolerance or TOLERANCES[self.stack.config.cache_config.cache_dtype]
        starts = [0, *itertools.accumulate(map(len, spans))]
        for number, (data, output) in enumerate(zip(self.data, outputs, strict=True)):
            for seq, span in filter(lambda pair: pair[1], enumerate(spans)):
                q, k, v = (x[seq, : span.stop].float().numpy() for x in data)
                want = self.expected(number, q[span.start :], k, v).reshape(len(span), -1)
                got = output[starts[seq] : starts[seq + 1]].float().cpu().numpy()
                assert reference.relative_error(got, want) < tolerance, (number, seq, span)
        fd_ops.check_errors()

    def step(self, spans, num_tokens=0, **options):
        """`num_tokens` pads the inputs alone, as vLLM's piecewise graphs do."""
        outputs = self.stack.run(
            self.stack.prepare(spans, **options), self.inputs(spans, num_tokens)
        )
        self.check(spans, outputs)
        return outputs

    def play(self):
        for spans in STEPS:
            self.step(spans)


@pytest.fixture
def traffic(tmp_path, device):
    """`traffic((layer, its options for the reference), ...)`"""

    def make(*layers, layout="LBNHC", **options):
        makers, exact = zip(*layers, strict=True)
        return Traffic(
            Stack(engine_config(tmp_path, **options), makers, device.kind, layout), exact
        )

    return make


FULL = layer(), {}
WINDOW = layer(per_layer_sliding_window=40), {"window_left": 39}


@FORMATS
@pytest.mark.parametrize("layout", KVCacheLayout.__members__)
def test_every_layout(traffic, layout, cache_dtype):
    traffic(FULL, FULL, layout=layout, kv_cache_dtype=cache_dtype).play()


@FORMATS
def test_layers_that_differ_in_every_option(traffic, device, cache_dtype):
    sinks = torch.nn.Parameter(torch.zeros(HEADS, dtype=torch.bfloat16, device=device.kind))
    mixed = traffic(
        FULL,
        WINDOW,
        (layer(scale=0.05), {"scale": 0.05}),
        (layer(logits_soft_cap=1.5), {"softcap": 1.5}),
        (layer(alibi_slopes=SLOPES), {"alibi_slopes": SLOPES}),
        (
            layer(alibi_slopes=SLOPES, use_alibi_sqrt=True),
            {"alibi_slopes": SLOPES, "use_sqrt_alibi": True},
        ),
        (layer(sinks=sinks, per_layer_sliding_window=40), {"sinks": SINKS, "window_left": 39}),
        kv_cache_dtype=cache_dtype,
    )
    sinks.data.copy_(torch.tensor(SINKS))  # weights are loaded after their layers are made
    assert len(mixed.stack.groups) > 1
    mixed.play()


def test_windows_in_one_group_with_full_layers(traffic):
    one_group = traffic(FULL, WINDOW, disable_hybrid_kv_cache_manager=True)
    assert len(one_group.stack.groups) == 1
    one_group.play()


def test_chunked_local_attention(traffic):
    traffic((layer(ChunkedLocalAttention, attention_chunk_size=64), {"chunk_size": 64})).play()


@pytest.mark.parametrize("fast_prefill", [False, True])
def test_a_layer_that_reads_the_cache_of_another(traffic, fast_prefill):
    reader = layer(kv_sharing_target_layer_name="model.layers.0.attn"), {}
    pair = traffic(FULL, reader, kv_sharing_fast_prefill=fast_prefill)
    pair.data[1][1:] = pair.data[0][1:]
    pair.play()


@FORMATS
@pytest.mark.parametrize(("k_size", "v_size"), [(128, 128), (72, 72), (192, 128)])
def test_head_sizes(traffic, cache_dtype, k_size, v_size):
    traffic((layer(head_size=k_size, head_size_v=v_size), {}), kv_cache_dtype=cache_dtype).play()


@FORMATS
@pytest.mark.parametrize("block_size", [64, 512])
def test_large_blocks(traffic, cache_dtype, block_size):
    traffic(FULL, block_size=block_size, kv_cache_dtype=cache_dtype).play()


def test_queries_that_see_later_tokens(traffic):
    both_ways = {"causal": False, "window_left": 39, "window_right": 39}
    drafter = traffic((FULL[0], {"causal": False}), (WINDOW[0], both_ways))
    drafter.step([range(100), range(7)], causal=False)
    with pytest.raises(NotImplementedError, match="cannot mix causal"):
        drafter.step([range(100), range(7)], causal=torch.tensor([True, False]))


def test_a_shared_prefix(traffic):
    shared = traffic((layer(head_size=128), {}))
    shared.stack.share_prefix(896)
    for x in shared.data[0]:
        x[:, :896] = x[0, :896].clone()
    shared.step([range(896)])
    shared.step([range(896, 900)] * MAX_SEQS)
    shared.step([range(900, 901)] * MAX_SEQS)


def test_padded_inputs(traffic):
    traffic(FULL).step([range(20), range(3)], num_tokens=32)


@FORMATS
def test_a_copy_of_a_page_is_complete(traffic, cache_dtype):
    """Connectors move pages as bytes, and know nothing of scales."""
    moved = traffic(FULL, kv_cache_dtype=cache_dtype, layout="LBHNC")
    moved.step([range(16)])
    [pages], [table] = moved.stack.pages.values(), moved.stack.tables
    pages[table[1, 0]] = pages[table[0, 0]]
    pages[table[0, 0]] = 0
    for x in moved.data[0]:
        x[1] = x[0]
    moved.step([range(1), range(16, 17)])


@FORMATS
def test_batch_invariance(traffic, monkeypatch, cache_dtype):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    exact = traffic(FULL, kv_cache_dtype=cache_dtype)
    [whole] = exact.step([range(700)])
    [chunk] = exact.step([range(333, 700), range(50)])
    [token] = exact.step([range(699, 700), range(50, 51)])
    assert torch.equal(chunk[:367], whole[333:])
    assert torch.equal(token[0], whole[699])


def test_the_builder_plans_once_for_each_kind_of_layer(traffic):
    model = traffic(FULL, FULL, FULL, (layer(scale=0.05), {"scale": 0.05}))
    with mock.patch.object(step, "plan_attention", wraps=fd_ops.plan_attention) as planner:
        metadata = model.stack.prepare(STEPS[0])
        assert planner.call_count == 2
        model.check(STEPS[0], model.stack.run(metadata, model.inputs(STEPS[0])))
        assert planner.call_count == 2


def test_a_skipped_index_is_logged_by_a_later_step(traffic, device, monkeypatch):
    monkeypatch.setattr(faults, "_EVERY_S", 0)
    monkeypatch.setattr(faults, "_log", log := mock.Mock())
    model = traffic(FULL)
    model.step([range(5)])
    log.error.assert_not_called()
    if device.kind == "cpu":  # whose ops raise at once, and leave no flag
        monkeypatch.setattr(faults, "check_errors", mock.Mock(side_effect=ValueError("slots[0]")))
    else:
        model.stack.tables[0][0, 0] = model.stack.cache.num_blocks
        model.stack.run(model.stack.prepare([range(5)]), model.inputs([range(5)]))
        torch.cuda.synchronize()
    model.stack.prepare([range(5, 6)])
    [call] = log.error.call_args_list
    assert "slots[" in str(call.args[1])


def test_a_drafter_may_change_the_lengths_in_place(traffic):
    model = traffic(FULL)
    model.step([range(300)])
    metadata = model.stack.prepare([range(5, 6)])
    model.stack.prepare([range(300, 301)])
    [[group]] = model.stack.groups
    group.update_draft_decode_metadata(metadata)
    model.check([range(300, 301)], model.stack.run(metadata, model.inputs([range(300, 301)])))


# The number of tokens, the batch that is captured, and those that are replayed.
GRAPHS = {
    "decode": (
        4,
        [range(1)] * 4,
        [[range(n, n + 1), range(9, 10), range(2 * n, 2 * n + 1), NOTHING] for n in (3, 150)],
    ),
    "verification": (
        16,
        [range(4)] * 4,
        [[range(n, n + 4), range(290, 294), NOTHING, NOTHING] for n in (3, 150)],
    ),
    "mixed": (
        128,
        [range(32)] * 4,
        [[range(300, 301), range(n, 120), range(7, 8), NOTHING] for n in (0, 119)],
    ),
}


def check_graphs(model, device):
    """All graphs are captured, into one pool, before any is replayed. The CPU runs each anew."""
    stack, graphs = model.stack, []
    assert stack.graphs.min_cg_support is AttentionCGSupport.ALWAYS
    model.step([range(301)] * 3)
    pool = torch.cuda.graph_pool_handle() if device.kind == "cuda" else None
    for num_tokens, captured, replayed in GRAPHS.values():
        shape = {"num_tokens": num_tokens, "longest": 1 if num_tokens == 4 else num_tokens}
        inputs = model.inputs(captured)
        metadata = stack.prepare(captured, **shape, for_cudagraph_capture=True)
        graph = outputs = None
        if pool:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool):
                outputs = stack.run(metadata, inputs)
        graphs += [(spans, shape, inputs, graph, outputs) for spans in replayed]
    for spans, shape, inputs, graph, outputs in graphs:
        with mock.patch.object(step, "plan_attention", side_effect=AssertionError):
            metadata = stack.prepare(spans, **shape)
        new = model.inputs(spans, shape["num_tokens"])
        for target, source in zip(itertools.chain(*inputs), itertools.chain(*new), strict=True):
            target.copy_(source)
        if graph:
            graph.replay()
        model.check(spans, outputs or stack.run(metadata, inputs))


@FORMATS
def test_graphs_follow_the_batch(traffic, device, cache_dtype):
    alibi = layer(alibi_slopes=SLOPES), {"alibi_slopes": SLOPES}
    check_graphs(traffic(FULL, WINDOW, FULL, alibi, kv_cache_dtype=cache_dtype), device)


class Mla(MLAAttention):
    """DeepSeek-V3's sizes. Its prefill back end is never called, so it needs none."""

    def __init__(self, **place):
        expand = torch.nn.Linear(512, HEADS * 256, bias=False)
        expand.quant_method = None
        expand.weight.data.normal_(std=512**-0.5)
        unused = mock.Mock()
        super().__init__(
            HEADS, 192**-0.5, 128, 64, 128, None, 512, expand, prefill_backend_cls=unused, **place
        )
        self.process_weights_after_loading()

    def forward(self, q, latent, rotated):
        return super().forward(q, latent, rotated, output_shape=(len(q), HEADS * 128))


class MlaTraffic(Traffic):
    def shapes(self, layer):
        return (HEADS, 192), (512,), (1, 64)

    def expected(self, number, q, latent, rotated):
        weight = self.stack.layers[number].kv_b_proj.weight.data.float().cpu().numpy()
        k, v = np.split((latent @ weight.T).reshape(len(latent), HEADS, 256), 2, -1)
        k = np.concatenate([k, rotated.repeat(HEADS, 1)], -1)
        return reference.dense_attention(q, k, v)[0]

    def check(self, spans, outputs):
        """vLLM rounds twice more, as it takes the queries to the latents and the output back."""
        exact = self.stack.config.cache_config.cache_dtype == "auto"
        super().check(spans, outputs, 2 * TOLERANCES["auto"] if exact else None)


@FORMATS
def test_mla(tmp_path, device, cache_dtype):
    config = engine_config(tmp_path, attention_backend="FD_OPS_MLA", kv_cache_dtype=cache_dtype)
    model = MlaTraffic(Stack(config, [Mla], device.kind), None)
    model.play()
    check_graphs(model, device)


def test_fp8_latents_are_refused_if_the_compiler_would_write_them(tmp_path, device):
    config = engine_config(tmp_path, attention_backend="FD_OPS_MLA", kv_cache_dtype=FP8)
    config.compilation_config.mode = CompilationMode.VLLM_COMPILE
    config.compilation_config.pass_config.fuse_rope_kvcache_cat_mla = True
    with pytest.raises(ValueError, match="fuse_rope_kvcache_cat_mla=false"):
        make_layers(config, [Mla], device.kind)


@pytest.mark.parametrize(
    ("maker", "options", "reason"),
    [
        (layer(head_size=20), {}, "head_size not supported"),
        (layer(), {"block_size": 8}, "block_size not supported"),
        (layer(), {"kv_cache_dtype": "fp8"}, f"use --kv-cache-dtype {FP8}"),
        (layer(), {"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype not supported"),
        (layer(attn_type="encoder_only"), {}, "encoder_only not supported"),
        (layer(), {"attention_backend": "FD_OPS_MLA"}, "non-MLA not supported"),
        (Mla, {}, "select FD_OPS_MLA"),
        (partial(Mla, sinks=torch.ones(HEADS)), {"attention_backend": "FD_OPS_MLA"}, "no .* sinks"),
        (partial(Mla, use_sparse=True), {"attention_backend": "FD_OPS_MLA"}, "sparse not supp"),
    ],
)
def test_what_is_not_served_is_refused(tmp_path, device, maker, options, reason):
    with pytest.raises(ValueError, match=reason):
        make_layers(engine_config(tmp_path, **options), [maker], device.kind)
