"""What a GPU engine relies on: its own streams, graphs, and no hidden allocation or wait."""

import numpy as np
import pytest

import fd_ops

from .batches import random_batch
from .cases import BATCHES, BF16, FP8, MLA_DIM, bf16_and_fp8, decode, each
from .checks import assert_matches
from .steps import STEPS, same_shapes
from .writes import Write

pytestmark = pytest.mark.cuda

SPLIT_AND_MIXED = BF16.but(seqs=(*BATCHES["mixed"], (1, 5000)))
DELAY_CYCLES = 200_000_000  # about 0.1 s


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="install torch")


def capture(torch, function):
    """A graph of `function` and its result. Capture fails on a wait or a device allocation."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def overwrite(backend, tensors, arrays):
    for name, array in arrays.items():
        if isinstance(array, np.ndarray):
            tensors[name].copy_(backend.put(array))


@each("steps", STEPS)
@bf16_and_fp8
@pytest.mark.parametrize("planned", [True, False], ids=["planned", "unplanned"])
def test_graph_replays_with_new_lengths(backend, torch, planned, base, steps):
    batches = list(same_shapes(base, steps))
    tensors = backend.put_all(batches[0][1])
    plan = fd_ops.plan_attention(**tensors) if planned else None

    def two_layers():
        if planned:
            fd_ops.plan_attention(**tensors, plan=plan)
        return [fd_ops.attention(**tensors, plan=plan, return_lse=True) for _ in range(2)]

    graph, results = capture(torch, two_layers)
    for step, (batch, arrays) in enumerate(batches):
        overwrite(backend, tensors, arrays)
        graph.replay()
        for layer, result in enumerate(results):
            assert_matches(batch, *map(backend.get, result), when=f"step {step}, layer {layer}:")


def test_graph_replays_a_write_with_new_slots(backend, torch):
    first, second = (Write(FP8.but(seed=seed), rotary_dim=128) for seed in (0, 1))
    second.slots[::4] = -1
    tensors = first.upload(backend)
    graph, _ = capture(torch, lambda: fd_ops.write_cache(**tensors))
    for name, tensor in second.upload(backend).items():
        if isinstance(tensor, torch.Tensor):
            tensors[name].copy_(tensor)
    graph.replay()
    second.check(backend, tensors)


def test_error_inside_a_graph_is_flagged(backend, torch):
    tensors = backend.upload(random_batch(BF16.but(seqs=decode(70))))
    graph, out = capture(torch, lambda: fd_ops.attention(**tensors))
    tensors["block_table"].fill_(-1)
    graph.replay()
    with pytest.raises(ValueError, match="block"):
        fd_ops.check_errors(out)


def test_ops_queue_on_the_current_stream_and_do_not_wait(backend, torch):
    """The true inputs arrive late on a side stream: an op on any other stream reads the false."""
    batch, write = random_batch(SPLIT_AND_MIXED), Write(FP8, rotary_dim=128)
    tensors, written = backend.upload(batch), write.upload(backend)
    late = [(x, x.clone()) for x in (tensors["q"], tensors["seq_lens"], written["k"])]
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        # Loading a kernel and growing the allocator's pool may wait, so both happen beforehand.
        fd_ops.attention(**tensors, return_lse=True)
        fd_ops.write_cache(**write.upload(backend))
        for tensor, _ in late:
            tensor.zero_()
        torch.cuda.synchronize()

        torch.cuda._sleep(DELAY_CYCLES)
        for tensor, true in late:
            tensor.copy_(true)
        fd_ops.write_cache(**written)
        result = fd_ops.attention(**tensors, return_lse=True)
        assert not stream.query(), "an op waited for the stream"
        assert_matches(batch, *map(backend.get, result))
        write.check(backend, written)


def test_streams_run_side_by_side(backend, torch):
    batches = [random_batch(BF16.but(seqs=decode(length, 100))) for length in (6000, 5000)]
    tensors = [backend.upload(batch) for batch in batches]
    streams, results = [torch.cuda.Stream() for _ in batches], []
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(DELAY_CYCLES // 10)
    for side in (0, 1) * 10:
        with torch.cuda.stream(streams[side]):
            results.append((batches[side], fd_ops.attention(**tensors[side])))
    torch.cuda.synchronize()
    for batch, out in results:
        assert_matches(batch, backend.get(out))


@each("head_dim", {"gqa": 128, "mla": MLA_DIM})
def test_attention_does_not_wait_for_a_busy_sm(backend, torch, head_dim):
    """One sequence is cut over every SM, and another stream's kernel holds one of them."""
    case = BF16.but(seqs=decode(70_000), num_heads=32, num_kv_heads=1, head_dim=head_dim)
    batch = random_batch(case)
    tensors, other = backend.upload(batch), torch.cuda.Stream()
    torch.cuda._sleep(1)  # loading a kernel may wait, so both run beforehand
    fd_ops.attention(**tensors)
    torch.cuda.synchronize()

    with torch.cuda.stream(other):
        torch.cuda._sleep(10 * DELAY_CYCLES)
    out = fd_ops.attention(**tensors)
    torch.cuda.current_stream().synchronize()
    assert not other.query(), "attention waited for the other kernel"
    assert_matches(batch, backend.get(out))


def test_planned_step_allocates_nothing(backend, torch):
    batch = random_batch(SPLIT_AND_MIXED)
    tensors, written = backend.upload(batch), Write(FP8, rotary_dim=128).upload(backend)
    plan, out = fd_ops.plan_attention(**tensors), backend.nan_output(batch)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    fd_ops.write_cache(**written)
    fd_ops.plan_attention(**tensors, plan=plan)
    fd_ops.attention(**tensors, plan=plan, out=out)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    assert_matches(batch, backend.get(out))


@each("case", {"decode": BF16.but(seqs=decode(5000, 70)), "mixed": SPLIT_AND_MIXED})
def test_each_layer_sees_the_output_of_the_one_before(backend, torch, case):
    """Launches may overlap, yet must not read a query, or reuse scratch, too early."""
    tensors = backend.upload(random_batch(case))
    plan = fd_ops.plan_attention(**tensors)

    def layers(between):
        outputs = [tensors["q"]]
        for _ in range(6):
            outputs.append(fd_ops.attention(**tensors | {"q": outputs[-1]}, plan=plan))
            between()
        return outputs[1:]

    graph, outputs = capture(torch, lambda: layers(lambda: None))
    for out in outputs:
        out.fill_(np.nan)
    graph.replay()
    torch.testing.assert_close(outputs, layers(torch.cuda.synchronize), rtol=0.01, atol=1e-3)


def test_shared_prefixes_of_another_table_are_flagged(backend, torch):
    cache = torch.randn(80, 8, 64, 128, dtype=torch.bfloat16, device="cuda")
    q = torch.randn(4, 32, 128, dtype=torch.bfloat16, device="cuda")
    lens = torch.full((4,), 20 * 64, dtype=torch.int32, device="cuda")
    apart = torch.arange(80, dtype=torch.int32, device="cuda").reshape(4, 20)
    plan = fd_ops.plan_attention(q, cache, cache, apart[:1].repeat(4, 1), lens)
    fd_ops.attention(q, cache, cache, apart, lens, plan=plan)
    with pytest.raises(ValueError, match="plan is stale"):
        fd_ops.check_errors(q)


def test_deterministic_plan_of_a_small_batch_is_small(backend, torch):
    cache = torch.zeros(1, 8, 64, 128, dtype=torch.bfloat16, device="cuda")
    q = torch.zeros(1, 32, 128, dtype=torch.bfloat16, device="cuda")
    table = torch.zeros(1, 131072 // 64, dtype=torch.int32, device="cuda")
    before = torch.cuda.memory_allocated()
    plan = fd_ops.plan_attention(q, cache, cache, table, table[0, :1] + 1, deterministic=True)
    assert 0 < torch.cuda.memory_allocated() - before < 8 << 20
    del plan


def test_fp8_keeps_a_nan(backend, torch):
    k = torch.full((1, 1, 128), torch.nan, dtype=torch.bfloat16, device="cuda")
    caches = torch.zeros(2, 1, 1, 16, 128, dtype=torch.uint8, device="cuda")
    k_scale, v_scale = torch.zeros(2, 1, 1, 16, dtype=torch.bfloat16, device="cuda")
    slots = torch.zeros(1, dtype=torch.int32, device="cuda")
    fd_ops.write_cache(k, torch.ones_like(k), *caches, slots, k_scale=k_scale, v_scale=v_scale)
    assert k_scale[0, 0, 0].isnan()
    assert v_scale[0, 0, 0] > 0
