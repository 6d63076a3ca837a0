"""What an engine's loop asks of the manager besides blocks. Blocks have 4 tokens."""

import ast
import runpy
from pathlib import Path

import pytest

from fd_ops import frameworks
from fd_ops.cache import CacheManager, Image, KVCache, Lookup, StopReason

from .engine import compute, hybrid_layout, mixed_layout, prompt, serve

EXAMPLE = Path(__file__).parents[2] / "examples/continuous_batching.py"


def test_a_batch_of_a_decode_and_a_prefill():
    manager = CacheManager.from_layout(mixed_layout())
    compute(manager, old := manager.match(prompt(1, 10)), 9)
    ends = {old: 10, manager.match(prompt(2, 5)): 5}
    for lease, end in ends.items():
        manager.allocate(lease, end)
    batch = manager.batch(ends)
    assert batch.positions.tolist() == [9, 0, 1, 2, 3, 4]
    assert (batch.seq_lens.tolist(), batch.cu_seqlens_q.tolist()) == ([10, 5], [0, 1, 6])
    assert batch.block_tables["full"].tolist() == [[0, 1, 2], [3, 4, -1]]
    assert batch.block_tables["window"].tolist() == [[-1, 1, 2], [3, 4, -1]]
    assert batch.slots["window"].tolist() == [9, 12, 13, 14, 15, 16]


def test_prepare_copies_a_checkpoint_and_zeroes_a_new_state(framework, device):
    cache = KVCache(hybrid_layout().fit(20_000), framework=framework, device=device)
    manager, to_numpy = CacheManager.from_layout(cache.layout), frameworks.get(framework).to_numpy
    serve(manager, prompt(1, 4))
    ssm = cache[2].tensors["ssm"]
    for block in range(len(ssm)):
        ssm[block] = block + 1.0
    (checkpoint,) = manager._pools["state"].device.index.as_dict().values()
    ends = {manager.match(prompt(name, 6)): 6 for name in (1, 2)}
    for lease in ends:
        manager.allocate(lease, 6)
    batch = cache.prepare(manager.batch(ends))
    assert frameworks.of(batch.slots["full"]).name == framework
    states = to_numpy(ssm)[to_numpy(batch.state_blocks["state"])]
    assert [set(state.flat) for state in states] == [{checkpoint + 1}, {0}]


def test_the_draft_layers_have_a_batch_of_their_own():
    manager = CacheManager(8, 4, num_draft_blocks=8)
    manager.allocate(lease := manager.match(prompt(1, 6)), 8)
    manager.commit(lease, 6, num_draft_tokens=3)
    assert manager.batch({lease: 5}, draft=True).slots["draft"].tolist() == [3, 4]
    assert manager.batch({lease: 7}, starts={lease: 6}, draft=True).positions.tolist() == [6]


@pytest.mark.parametrize("drafts_first", [False, True])
def test_a_copy_is_never_made_over_what_a_step_has_written(drafts_first):
    manager = CacheManager(8, 4, num_draft_blocks=8)
    manager.allocate(parent := manager.match(prompt(1, 6)), 6)
    manager.commit(parent, 6, num_draft_tokens=5)
    manager.allocate(lease := manager.fork(parent), 8)
    if drafts_first:
        assert manager.batch({lease: 6}, draft=True).copies == {"draft": ((1, 2),)}
    for _ in range(2):  # a batch may be built again
        groups = set(manager.batch({lease: 7}).copies)
        assert groups == ({"model"} if drafts_first else {"model", "draft"})
    assert manager.batch({lease: 8}, starts={lease: 7}).copies == {}
    assert manager.batch({lease: 7}, starts={lease: 6}, draft=True).copies == {}


@pytest.mark.parametrize(
    ("end", "options", "message"),
    [
        (9, {}, "ends at 9, but room is allocated for 8"),
        (5, {}, "end must be at least 6"),
        (6, {"draft": True}, "runs without draft layers"),
    ],
)
def test_a_step_that_has_no_blocks_is_refused(end, options, message):
    manager = CacheManager(8, 4)
    compute(manager, lease := manager.match(prompt(1, 12)), 5)
    with pytest.raises(ValueError, match=message):
        manager.batch({lease: end}, **options)


def test_the_arguments_of_a_step_are_checked():
    manager = CacheManager.from_layout(layout := hybrid_layout())
    manager.allocate(lease := manager.match(prompt(1, 12)), 12)
    for ends, starts in [([lease], None), ({lease: 4}, [0])]:
        with pytest.raises(TypeError, match="must map each lease to a length"):
            manager.batch(ends, starts=starts)
    with pytest.raises(TypeError, match=r"must come from CacheManager\.batch, got dict"):
        KVCache(layout, framework="numpy").prepare({})
    with pytest.raises(TypeError, match="limit must be an integer"):
        lease.step_end(4.5)
    with pytest.raises(ValueError, match="limit must be at least 0"):
        lease.step_end(-1)


def test_peek_holds_nothing_and_leaves_the_order_of_eviction():
    manager = CacheManager(5, 4, eviction="lru")
    for name in (1, 2):
        serve(manager, prompt(name, 8))
    before = manager.usage(), manager.stats()
    assert manager.peek(prompt(1, 9)) == Lookup(device_tokens=8, stop=StopReason.LAST_TOKEN)
    assert manager.peek(prompt(1, 9), cache_salt="other").cached_tokens == 0
    assert (manager.usage(), manager.stats()) == before
    serve(manager, prompt(3, 12))
    assert [manager.peek(prompt(name, 9)).cached_tokens for name in (1, 2)] == [0, 8]


def test_appended_images_enter_the_keys():
    manager, image = CacheManager(8, 4), Image(5, 2, "a")
    lease = manager.match(prompt(1, 5))
    with pytest.raises(ValueError, match="starts before the new tokens"):
        manager.append(lease, [0] * 3, images=[Image(4, 2, "a")])
    manager.append(lease, [0] * 3, images=[image])
    compute(manager, lease, 8)
    tokens = prompt(1, 5) + [0] * 4
    assert [manager.peek(tokens, images=each).cached_tokens for each in ([image], [])] == [8, 4]


def test_the_example_gives_the_same_tokens_with_hits_and_preemption():
    example = runpy.run_path(str(EXAMPLE))
    generate, prompts = example["generate"], [[*range(40), *[user] * 9] for user in range(6)]
    alone = [generate([tokens], 100, step_tokens=100)[0][0] for tokens in prompts]
    assert len({tuple(tokens[49:]) for tokens in alone}) == len(prompts)
    together, stats = generate(prompts, 100)
    assert together == alone and stats.cached_tokens >= 4 * 32
    crowded, stats = generate(prompts, 100, example["LAYOUT"].bytes_for(100, 20), 20)
    assert crowded == alone and stats.lookups > len(prompts)
    with pytest.raises(ValueError, match="can never fit"):
        generate(prompts, 10_000)


def test_the_example_is_short_and_uses_public_names():
    text = EXAMPLE.read_text()
    nodes = list(ast.walk(ast.parse(text)))
    assert len(text.splitlines()) < 60
    assert {n.module for n in nodes if isinstance(n, ast.ImportFrom)} == {"fd_ops.cache"}
    assert not any(n.attr.startswith("_") for n in nodes if isinstance(n, ast.Attribute))
