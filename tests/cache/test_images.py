from fd_ops.cache import CacheManager, Image, Lookup, StopReason, Usage

from .engine import Engine, prompt, serve, small_layout


def test_fastdeploys_example(device):
    """20 blocks match, the last two on the host; the match ends inside the image."""
    tokens, images = [*prompt(1, 120), *[-1] * 1200, *prompt(2, 120)], [Image(120, 1200, "image1")]
    layout = small_layout(30, block_size=64)
    options = dict(tiers={"num_host_blocks": 8}, disable_chunked_mm_input=True)
    with Engine(layout, device, **options) as engine:
        manager = engine.manager
        first = engine.match(tokens, images)
        engine.allocate(first, 1280)
        engine.forward(first, 1280)
        manager.release(first.lease)
        filler = manager.match([0])
        manager.allocate(filler, 12 * 64)
        manager.release(filler)
        assert (manager.usage().cached, manager.usage("host").cached) == (18, 2)

        request = engine.match(tokens, images)
        assert request.lease.lookup == Lookup(device_tokens=120, stop=StopReason.IMAGE)
        assert manager.usage() == Usage(capacity=30, free=12, cached=16, held=2)
        assert manager.usage("host") == Usage(capacity=8, free=6, cached=2, held=0)
        engine.finish(request)
        table = request.allocation.block_ids
        assert table[0] == 0 and 1 not in table
        assert request.allocation.copies == ((1, table[1]),)
        assert manager.stats().swapped_in_blocks == 0
        assert engine.run(tokens, images).cached_tokens == 1408


def match_after(cached, images, **options):
    manager, tokens = CacheManager(32, 4, **options), [-1] * 30
    lease = manager.match(tokens, images=images)
    manager.allocate(lease, cached)
    manager.commit(lease, cached)
    return manager.match(tokens, images=images)


def test_a_rollback_that_lands_in_another_image_goes_further():
    images = [Image(1, 1, "a"), Image(3, 7, "b"), Image(9, 11, "c")]
    lease = match_after(16, images, disable_chunked_mm_input=True)
    assert lease.lookup == Lookup(device_tokens=3, stop=StopReason.IMAGE)


def test_a_match_may_end_between_adjacent_images():
    images = [Image(2, 6, "a"), Image(8, 10, "b")]
    lease = match_after(16, images, disable_chunked_mm_input=True)
    assert lease.cached_tokens == 8
    assert [lease.boundary(end) for end in (2, 3, 7, 8, 17, 18, 19)] == [2, 2, 2, 8, 8, 18, 19]


def test_images_may_be_split_by_default():
    lease = match_after(16, [Image(2, 20, "a")])
    assert (lease.cached_tokens, lease.boundary(19)) == (16, 19)


def test_a_prompt_that_ends_in_an_image_recomputes_all_of_it():
    manager = CacheManager(8, 4, disable_chunked_mm_input=True)
    lookups = [serve(manager, [-1] * 13, images=[Image(5, 8, "a")]) for _ in range(2)]
    assert lookups[1] == Lookup(device_tokens=5, stop=StopReason.IMAGE)


def test_a_prompt_as_large_as_the_cache_takes_over_the_partly_kept_block():
    with Engine(small_layout(4), disable_chunked_mm_input=True) as engine:
        tokens, images = [-1] * 16, [Image(6, 10, "a")]
        engine.run(tokens, images)
        request = engine.match(tokens, images)
        engine.finish(request)
        assert (request.lease.cached_tokens, request.allocation.copies) == (6, ())


def test_a_partly_kept_block_from_the_host_is_the_requests_own(device):
    options = dict(tiers={"num_host_blocks": 16}, disable_chunked_mm_input=True)
    with Engine(small_layout(6), device, **options) as engine:
        tokens, images = [-1] * 16, [Image(6, 10, "a")]
        engine.run(tokens, images)
        engine.evict_all()
        assert engine.run(tokens, images) == Lookup(host_tokens=6, stop=StopReason.IMAGE)
        assert engine.manager.stats().swapped_in_blocks == 2
