import hashlib
import struct

import numpy as np
import pytest

from fd_ops.cache import CacheManager, Image
from fd_ops.cache.manager.keys import KeyChain, root_key

from .engine import prompt, serve


def keys(tokens, images=(), salt=None, block_size=16, identity="weights", adapter=None):
    chain = KeyChain(block_size, tokens, images, salt, adapter=adapter)
    chain.start(root_key(identity, block_size))
    return chain.keys(len(tokens))


def test_keys_follow_the_documented_encoding():
    """Stored blocks are found by these bytes, from any process and any release."""

    def digest(*fields):
        encoded = (tag.encode() + struct.pack("<Q", len(value)) + value for tag, value in fields)
        return hashlib.sha256(b"".join(encoded)).digest()

    root = digest(("F", b"fd-ops block key 1"), ("B", struct.pack("<q", 2)), ("W", b"weights"))
    start = digest(("R", root), ("S", b"tenant"))
    first = digest(("P", start), ("T", struct.pack("<2i", 5, 6)))
    image = ("O", struct.pack("<2q", 3, 1)), ("I", b"cat")
    second = digest(("P", first), ("T", struct.pack("<2i", 7, -1)), *image)
    assert keys([5, 6, 7, -1, 8], [Image(3, 1, "cat")], "tenant", 2) == [first, second]
    start = digest(("R", root), ("S", b"tenant"), ("A", b"sql"))
    adapted = digest(("P", start), ("T", struct.pack("<2i", 5, 6)))
    assert keys([5, 6], (), "tenant", 2, adapter="sql") == [adapted]


def test_only_requests_with_the_same_adapter_share_blocks():
    manager, tokens = CacheManager(16, 16), prompt(1, 17)
    scopes = [{}, {"adapter": "a"}, {"adapter": ""}, {"cache_salt": "a"}]
    scopes += [{"adapter": "a", "cache_salt": "b"}, {"adapter": "b", "cache_salt": "a"}]
    assert [serve(manager, tokens, **scope).cached_tokens for scope in scopes] == [0] * 6
    assert [manager.peek(tokens, **scope).cached_tokens for scope in scopes] == [16] * 6
    with pytest.raises(TypeError, match="adapter must be a string, got 3"):
        manager.match(tokens, adapter=3)


def test_fields_do_not_run_together():
    manager, tokens = CacheManager(16, 16), [-1] * 33
    serve(manager, tokens, cache_salt="ab", images=[Image(0, 16, "c")])
    assert serve(manager, tokens, cache_salt="a", images=[Image(0, 16, "bc")]).cached_tokens == 0
    assert serve(manager, tokens, cache_salt="ab", images=[Image(0, 16, "c")]).cached_tokens == 32


def test_every_input_changes_the_key():
    tokens = [-1] * 16
    variants = [
        keys(tokens),
        keys([*tokens[1:], 0]),
        keys(tokens, salt=""),
        keys(tokens, salt="a"),
        keys(tokens, identity="a"),
        keys(tokens, [Image(0, 8, "a")]),
        keys(tokens, [Image(1, 8, "a")]),
        keys(tokens, [Image(0, 9, "a")]),
        keys(tokens, [Image(0, 8, "b")]),
        keys(tokens, [Image(0, 8, "a"), Image(8, 8, "b")]),
        keys(tokens, [Image(0, 8, "b"), Image(8, 8, "a")]),
    ]
    assert len({variant[0] for variant in variants}) == len(variants)


@pytest.mark.parametrize(
    ("start", "end", "blocks"), [(0, 16, {0}), (15, 17, {0, 1}), (16, 32, {1})]
)
def test_an_image_enters_the_blocks_that_it_overlaps(start, end, blocks):
    plain = keys(prompt(0, 48))
    with_image = keys(prompt(0, 48), [Image(start, end - start, "a")])
    entered = set()
    for block, key in enumerate(with_image):
        # The key that this block would have after the same parent, with no image of its own.
        chain = KeyChain(16, prompt(0, 48), (), None)
        chain.known += with_image[:block]
        if key != (chain.keys(48)[block] if block else plain[0]):
            entered.add(block)
    assert entered == blocks


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint16", ">i4"])
def test_arrays_and_lists_have_the_same_keys(dtype):
    assert keys(np.arange(64).astype(dtype)[::2]) == keys(list(range(0, 64, 2)))


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ([], {}, "at least one token"),
        ([1.5], {}, "token_ids must be integers"),
        ("text", {}, "token_ids must be integers"),
        ([2**31], {}, "fit in 32 bits"),
        (np.array([2**32 + 1]), {}, "fit in 32 bits"),
        (np.zeros(3), {}, "integer array, got float64"),
        (np.zeros((1, 3), int), {}, "one-dimensional"),
        ([1, 2], {"images": [Image(1, 2, "a")]}, "ends after the last of the 2 tokens"),
        ([1, 2], {"images": [(0, 1, "a")]}, "Image objects"),
        ([1, 2], {"cache_salt": 7}, "cache_salt must be a string"),
    ],
)
def test_bad_prompts_are_refused(tokens, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CacheManager(4, 4).match(tokens, **options)


@pytest.mark.parametrize("arguments", [(-1, 1, "a"), (0, 0, "a"), (0, 1, ""), (0.5, 1, "a")])
def test_bad_images_are_refused(arguments):
    with pytest.raises((TypeError, ValueError), match="an image's"):
        Image(*arguments)
