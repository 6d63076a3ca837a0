"""Every tracer of torch gives the eager result, and leaves the same bits in the caches."""

import subprocess
import sys

import pytest

import fd_ops
from fd_ops.cache import CacheLayout, KVCache, LayerGroup, WindowRule

torch = pytest.importorskip("torch", reason="install torch")
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore:`torch.jit.* is deprecated"),
    pytest.mark.filterwarnings("error:Dynamo"),
]

HEADS, KV_HEADS, DIM, V_DIM, BLOCKS, BLOCK = 4, 2, 64, 32, 8, 16
FP8 = fd_ops.CacheFormat.named("block_wise_fp8")
INTEGER_PLACES = [k for k in ("cpu", "cuda") if fd_ops.devices.capabilities(k).integer_formats]
SPARSE_PLACES = [kind for kind in ("cpu", "cuda") if fd_ops.devices.capabilities(kind).sparse]


@pytest.fixture
def place(device):
    if device.kind not in ("cpu", "cuda"):
        pytest.skip(f"torch has no {device.kind}")
    torch.compiler.reset()
    return device.kind


def inputs(place, lengths=(20, 5)):
    """The arguments of each step below. Other lengths give other contents."""
    torch.manual_seed(sum(lengths))
    lens = torch.tensor(lengths, dtype=torch.int32)
    table = torch.randperm(BLOCKS, dtype=torch.int32).view(-1, 2)[: len(lens)].clone()
    slots = table[range(len(lens)), (lens - 1) // BLOCK] * BLOCK + (lens - 1) % BLOCK
    qkv = torch.randn(len(lens), HEADS + 2 * KV_HEADS, DIM).bfloat16()
    pages = torch.randn(BLOCKS, 2, BLOCK, KV_HEADS, DIM).bfloat16()
    k_cache = torch.randn(BLOCKS, KV_HEADS, BLOCK, DIM).bfloat16()
    return tuple(x.to(place) for x in (qkv, k_cache, -k_cache, pages, table, lens, slots))


def split(qkv):
    return qkv[:, :HEADS], qkv[:, HEADS:-KV_HEADS], qkv[:, -KV_HEADS:]


def write_and_attend(qkv, k_cache, v_cache, pages, table, lens, slots):
    """Attends before and after the write, so a reordered, merged or dropped op shows."""
    q, k, v = split(qkv)
    before = fd_ops.attention(q, k_cache, v_cache, table, lens)
    fd_ops.write_cache(k, v, k_cache, v_cache, slots)
    return before, fd_ops.attention(q, k_cache, v_cache, table, lens)


def only_write(qkv, k_cache, v_cache, pages, table, lens, slots):
    q, k, v = split(qkv)
    cos_sin = torch.full((32, DIM), 0.5, device=q.device)
    rope = dict(q=q, positions=lens - 1, cos_sin=cos_sin, rope_style="interleaved")
    fd_ops.write_cache(k, v, k_cache, v_cache, slots, **rope, cache_format="bf16")
    return (lens + 1,)


def planned(qkv, k_cache, v_cache, pages, table, lens, slots):
    q, _, _ = split(qkv)
    options = dict(scale=0.2, window_left=9, chunk_size=12, softcap=3.0, sinks=q[0, :, 0].float())
    plan = fd_ops.plan_attention(q, k_cache, v_cache, table, lens, **options)
    first = fd_ops.attention(q, k_cache, v_cache, table, lens, **options, plan=plan)
    fd_ops.plan_attention(q, k_cache, v_cache, table, lens - 1, plan=plan)
    out = torch.zeros_like(first)
    _, lse = fd_ops.attention(
        q, k_cache, v_cache, table, lens - 1, plan=plan, out=out, return_lse=True
    )
    return first, out * 2, lse


def views_and_moves(qkv, k_cache, v_cache, pages, table, lens, slots):
    q, k, v = split(qkv)
    keys, values = pages[:, 0].transpose(1, 2), pages[:, 1, :, :, :V_DIM].transpose(1, 2)
    fd_ops.write_cache(k, v[..., :V_DIM], keys, values, slots)
    fd_ops.move_tokens([keys], [values], slots, slots - 1)
    return fd_ops.attention(q, keys, values, table, lens), pages * 2


def fp8_and_merge(qkv, k_cache, v_cache, pages, table, lens, slots):
    q, k, v = split(qkv)
    codes = [torch.zeros_like(k_cache, dtype=torch.uint8) for _ in "kv"]
    scales = {name: k_cache.new_zeros(k_cache.shape[:3]) for name in ("k_scale", "v_scale")}
    fd_ops.write_cache(k, v, *codes, slots, **scales)
    lists = {f"{name}s": [scale] for name, scale in scales.items()}
    fd_ops.move_tokens(codes[:1], codes[1:], slots, slots - 1, **lists)
    first = fd_ops.attention(q, *codes, table, lens, **scales, return_lse=True, cache_format=FP8)
    second = fd_ops.attention(q, k_cache, v_cache, table, lens, return_lse=True)
    outs, lses = torch.stack([first[0], second[0]]), torch.stack([first[1], second[1]])
    return fd_ops.merge_attention(outs, lses)


def packed_values(qkv, k_cache, v_cache, pages, table, lens, slots):
    """The output is twice as wide as the cache's rows."""
    q, k, v = split(qkv)
    if q.device.type not in INTEGER_PLACES:
        return (lens + 1,)
    k_codes, v_codes = (k_cache.new_zeros(*k_cache.shape[:3], n).char() for n in (DIM, DIM // 2))
    stored = dict(k_scale=k_cache[..., 0] * 0, v_scale=v_cache[..., 0] * 0, cache_format="k8v4")
    fd_ops.write_cache(k, v, k_codes, v_codes, slots, **stored)
    return (fd_ops.attention(q, k_codes, v_codes, table, lens, **stored) + q,)


def only_move(qkv, k_cache, v_cache, pages, table, lens, slots):
    keys, values = pages.permute(1, 0, 3, 2, 4).unbind()
    fd_ops.move_tokens([k_cache, keys], [v_cache, values], slots - 1, slots)
    return (lens + 1,)


def mla(qkv, k_cache, v_cache, pages, table, lens, slots):
    q, latents = qkv.repeat(1, 1, 9), k_cache[:, :1].repeat(1, 1, 1, 9)
    fd_ops.write_cache(q[:, :1], None, latents, None, slots)
    return (fd_ops.attention(q, latents, None, table, lens, v_head_dim=512, scale=0.02),)


def sparse(qkv, k_cache, v_cache, pages, table, lens, slots):
    index_q, index_cache = qkv.repeat(1, 1, 2), k_cache[:, :1].repeat(1, 1, 1, 2)
    fd_ops.write_cache(index_q[:, :1], None, index_cache, None, slots)
    selected = fd_ops.select_tokens(
        index_q, qkv[:, :, 0].float(), index_cache, table, lens, 12, deterministic=True
    )
    arguments = qkv.repeat(1, 2, 9), v_cache[:, :1].repeat(1, 1, 1, 9), selected
    options = dict(scale=0.02, deterministic=True)
    out = fd_ops.sparse_attention(*arguments, **options)
    return selected, out, *fd_ops.sparse_attention(*arguments, **options, return_lse=True)


def fastdeploy(qkv, k_cache, v_cache, pages, table, lens, slots):
    q, k, v = split(qkv)
    attributes = (KV_HEADS, 0.1, BLOCK, 32, True, -1, -1, 0.0, True, False)
    return (fd_ops.paged_attn(q, k_cache, v_cache, table, lens, None, k, v, *attributes),)


STEPS = [
    write_and_attend,
    only_write,
    planned,
    views_and_moves,
    fp8_and_merge,
    packed_values,
    only_move,
    mla,
    fastdeploy,
]


def all_steps(*arguments):
    steps = [*STEPS, sparse] if arguments[0].device.type in SPARSE_PLACES else STEPS
    return tuple(result for step in steps for result in step(*arguments))


class Module(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, *arguments):
        return self.step(*arguments)


def compiled(backend, **options):
    return lambda step, _: torch.compile(step, fullgraph=True, backend=backend, **options)


def exported(step, example, **options):
    return torch.export.export(Module(step), example, **options)


TRACERS = {
    "compile": compiled("aot_eager"),
    "export": lambda step, example: exported(step, example).module(),
    "jit_trace": lambda step, example: torch.jit.trace(step, example, check_trace=False),
    "make_fx": lambda step, example: make_fx(step)(*example),
}
MORE_TRACERS = {
    "inductor": compiled("inductor"),
    "strict_export": lambda step, example: exported(step, example, strict=True).module(),
    "functional_export": lambda *both: exported(*both).run_decompositions().module(),
    "make_fx_fake": lambda step, example: make_fx(step, tracing_mode="fake")(*example),
}


def assert_equal(got, want):
    fd_ops.check_errors()
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def assert_like_eager(step, traced, place, lengths=(31, 18)):
    ours, theirs = inputs(place, lengths), inputs(place, lengths)
    for _ in range(3):  # TorchScript optimises a graph after its first runs
        assert_equal((*traced(*ours), *ours), (*step(*theirs), *theirs))


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("step", STEPS)
def test_a_traced_step_serves_new_inputs(place, step, tracer):
    assert_like_eager(step, TRACERS[tracer](step, inputs(place)), place)


@pytest.mark.slow
@pytest.mark.parametrize("tracer", MORE_TRACERS)
def test_more_tracers(place, tracer):
    assert_like_eager(all_steps, MORE_TRACERS[tracer](all_steps, inputs(place)), place)


def test_one_graph_serves_any_batch(place):
    traced = torch.compile(planned, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_like_eager(planned, traced, place, (31, 18, 2))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_eager(planned, traced, place, (3, 30, 17, 8))


@pytest.mark.parametrize("tracer", TRACERS)
def test_views_as_inputs(place, tracer):
    def arguments(lengths):
        qkv, _, _, pages, *rest = inputs(place, lengths)
        return pages, (qkv, *pages.permute(1, 0, 3, 2, 4), pages.clone(), *rest)

    traced = TRACERS[tracer](write_and_attend, arguments((20, 5))[1])
    (pages, ours), (want, theirs) = arguments((31, 18)), arguments((31, 18))
    assert_equal((traced(*ours), pages), (write_and_attend(*theirs), want))


@pytest.mark.parametrize("tracer", TRACERS)
def test_caches_that_the_step_holds(place, tracer):
    """They are constants of the graph, and equal ones at that."""
    example, later = inputs(place), inputs(place, (31, 18))
    caches = [torch.zeros_like(example[1]) for _ in "kv"]

    def step(qkv, table, lens, slots):
        return write_and_attend(qkv, *caches, None, table, lens, slots)

    traced, results = TRACERS[tracer](step, (example[0], *example[4:])), []
    for run in (traced, traced, traced, step):
        for cache in caches:
            cache.zero_()
        results.append((run(later[0], *later[4:]), torch.stack(caches)))
    assert_equal(results[:3], results[3:] * 3)


def test_a_cache_whose_groups_share_one_budget(place):
    shape = dict(num_kv_heads=KV_HEADS, head_dim=DIM, block_size=BLOCK, cache_format="bf16")
    groups = [
        LayerGroup(name="full", layers=(0,), **shape),
        LayerGroup(name="window", layers=(1,), rule=WindowRule(8), **shape),
    ]
    qkv, _, _, *rest = inputs(place)
    results = []
    for step in (write_and_attend, compiled("aot_eager")(write_and_attend, ())):
        layer = KVCache(
            CacheLayout.from_groups(groups).fit(1 << 18), framework="torch", device=place
        )[1]
        results.append((step(qkv, layer.k_cache, layer.v_cache, *rest), layer.v_cache))
    assert_equal(*results)


@pytest.mark.parametrize("inference", [False, True])
def test_compile_refuses_views_whose_writes_it_would_lose(place, inference):
    def step(k, pages, slots):
        codes, scales = pages[..., :DIM], pages.view(torch.float32)[..., -1]
        fd_ops.write_cache(k, k, codes[0], codes[1], slots, k_scale=scales[0], v_scale=scales[1])

    with torch.inference_mode(inference):
        qkv, *_, slots = inputs(place)
        pages = qkv.new_zeros((2, BLOCKS, KV_HEADS, BLOCK, DIM + 16), dtype=torch.uint8)
        with pytest.raises(RuntimeError, match="views of one memory with different dtypes"):
            compiled("aot_eager")(step, ())(split(qkv)[1], pages, slots)
        assert_like_eager(views_and_moves, compiled("aot_eager")(views_and_moves, ()), place)


def test_a_plan_enters_and_leaves_a_graph(place):
    qkv, k_cache, v_cache, _, table, lens, _ = inputs(place)
    arguments = (split(qkv)[0], k_cache, v_cache, table, lens)
    plan, attend = (
        compiled("aot_eager")(op, ()) for op in (fd_ops.plan_attention, fd_ops.attention)
    )
    want = fd_ops.attention(*arguments)
    assert torch.equal(attend(*arguments, plan=fd_ops.plan_attention(*arguments)), want)
    assert torch.equal(fd_ops.attention(*arguments, plan=plan(*arguments)), want)
    with pytest.raises(ValueError, match="plan was made for chunk_size=4"):
        attend(*arguments, plan=plan(*arguments, chunk_size=4))


@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_parameters_record_no_gradient(place, tracer):
    gain = torch.nn.Parameter(torch.ones((), dtype=torch.bfloat16, device=place))

    def step(qkv, *rest):
        return all_steps(qkv * gain, *rest)

    assert_like_eager(step, TRACERS[tracer](step, inputs(place)), place)


@pytest.mark.parametrize("tracer", ["eager", "make_fx"])
def test_under_a_default_device(place, tracer):
    """It sets a mode, as make_fx does."""

    def step(*arguments):
        with torch.device(place):
            return all_steps(*arguments)

    traced = step if tracer == "eager" else make_fx(step)(*inputs(place))
    assert_like_eager(all_steps, traced, place)


def test_a_swap_of_a_tensor_subclass(place):
    cache = torch.nn.Parameter(inputs(place)[1], requires_grad=False)
    host = fd_ops.cuda_host_alloc(cache[0].nbytes)
    for block, mode in ((3, 0), (5, 1)):
        fd_ops.swap_cache_all_layers([cache], [host], 1, [block], [0], 0, mode)
    fd_ops.cuda_host_free(host)
    assert_equal(cache[5], inputs(place)[1][3])


@pytest.mark.slow
def test_opcheck(place):
    calls = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, op, types, arguments=(), keywords=None):
            if str(op).startswith("fd_ops."):
                calls.append((op, arguments))
                torch.library.opcheck(op, arguments)
            return op(*arguments, **keywords or {})

    graph = make_fx(all_steps)(*inputs(place))
    with Recorder():
        graph(*inputs(place))
    assert len({op for op, _ in calls}) == (9 if place in SPARSE_PLACES else 7)


@pytest.mark.slow
def test_a_saved_program_runs_in_a_new_process(tmp_path):
    torch.export.save(exported(all_steps, inputs("cpu")), tmp_path / "step.pt2")
    arguments = inputs("cpu", (31, 18))
    torch.save(arguments, tmp_path / "inputs")
    script = """
import sys, fd_ops
assert "torch" not in sys.modules
import torch
fd_ops.register_torch_ops()
torch.save(torch.export.load("step.pt2").module()(*torch.load("inputs")), "outputs")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_equal(torch.load(tmp_path / "outputs"), all_steps(*arguments))


@pytest.mark.slow
def test_the_first_call_may_be_a_compiled_one():
    script = """
import torch, fd_ops
merge = torch.compile(fd_ops.merge_attention, fullgraph=True, backend="eager")
assert merge(torch.ones(2, 1, 1, 8), torch.zeros(2, 1, 1))[0].sum() == 8
"""
    subprocess.run([sys.executable, "-c", script], check=True)
