import pytest

from fd_ops.cache import Image, Lookup, StopReason

from .engine import Engine, prompt, small_layout


def engine_with(ratio, **options):
    return Engine(small_layout(8, num_draft_layers=1, draft_block_ratio=ratio), **options)


@pytest.mark.parametrize("ratio", [0.5, 1, 2])
def test_the_boundary_draft_entry_is_recomputed_for_another_next_token(ratio):
    with engine_with(ratio) as engine:
        engine.run(list(b"wxyzabcde"))
        assert engine.run(list(b"wxyzabcdf")) == Lookup(device_tokens=4, stop=StopReason.DRAFT)
        assert engine.run(list(b"wxyzabcde")).cached_tokens == 8
        assert engine.run(list(b"wxyzabcdf")).cached_tokens == 8


def test_the_next_token_includes_its_image():
    with engine_with(1) as engine:
        engine.run([1, 2, 3, 4, -1], [Image(4, 1, "a")])
        assert engine.run([1, 2, 3, 4, -1], [Image(4, 1, "b")]).cached_tokens == 0


def test_rejected_drafts_are_never_published():
    with engine_with(1) as engine:
        request = engine.match(list(b"abc"))
        engine.allocate(request, 9)  # room for six drafts
        engine.forward(request, 3)
        with pytest.raises(ValueError, match="the sequence has 3 tokens"):
            engine.manager.commit(request.lease, 3, num_draft_tokens=8)
        engine.manager.release(request.lease)
        assert engine.manager.usage().cached == engine.manager.usage("draft").cached == 0


def test_a_request_that_finds_the_draft_pool_empty_runs_without_drafts():
    with engine_with(0.5) as engine:
        first = engine.match(prompt(1, 13))
        engine.allocate(first, 13)
        engine.forward(first, 13)
        second = engine.match(prompt(1, 14))
        engine.finish(second)
        assert first.allocation.draft_block_ids == (0, 1, 2, 3)
        assert (second.lease.cached_tokens, second.allocation.draft_block_ids) == (12, None)


def test_a_request_that_outgrows_the_draft_pool_gives_its_draft_blocks_back():
    with engine_with(0.25) as engine:
        request = engine.match(prompt(1, 7))
        engine.allocate(request, 7)
        engine.forward(request, 7)
        assert engine.allocate(request, 9)
        assert request.allocation.draft_block_ids is None
        assert engine.manager.usage("draft").held == 0
