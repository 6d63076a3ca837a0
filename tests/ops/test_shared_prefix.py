"""Sequences whose block tables start alike, which a device may attend to as one matrix."""

import pytest

from .cases import BF16, FORMATS, HEAD_DIMS, bf16_and_fp8, decode, each

ONE_GROUP = dict(seqs=decode(*range(1025, 1325, 25)), shared=((tuple(range(12)), 1024),))
SHARING = {
    "one_group": ONE_GROUP,
    "pair": dict(seqs=decode(257, 400), shared=(((0, 1), 256),)),
    "shortest": dict(seqs=decode(*range(257, 290)), shared=((tuple(range(33)), 256),)),
    "many_pairs": dict(
        seqs=decode(*range(513, 529)),
        shared=tuple(((i, i + 8), 512) for i in range(8)),
        num_heads=2,
    ),
    "long": dict(
        seqs=decode(4097, 4200, 4160, 5000, 4161, 4100, 4300, 4111),
        shared=((tuple(range(8)), 4096),),
        num_kv_heads=1,
    ),
    "large_group": dict(
        seqs=decode(*range(513, 583)),
        shared=((tuple(range(70)), 512),),
        num_heads=5,
        num_kv_heads=1,
    ),
    "adjacent_groups": dict(
        seqs=decode(*range(2050, 2056), 77, *range(260, 340, 10), *range(1030, 1035)),
        shared=((tuple(range(6)), 2048), (tuple(range(7, 15)), 256), (tuple(range(15, 20)), 1024)),
    ),
    "interleaved_groups": dict(
        seqs=decode(*range(1030, 1210, 10)),
        shared=((tuple(range(0, 18, 3)), 1024), (tuple(range(1, 18, 3)), 768)),
    ),
    "nested": dict(
        seqs=decode(*range(2100, 2106), *range(1100, 1106)),
        shared=((tuple(range(12)), 512), ((0, 1, 2, 3), 2048), ((6, 8, 9, 11), 1024)),
    ),
    "one_leaves_early": dict(
        seqs=decode(*range(1100, 1109), 70),
        shared=((tuple(range(10)), 64), (tuple(range(9)), 1024)),
    ),
    "nothing_of_their_own": dict(seqs=decode(*[1024] * 8, 1025), shared=((tuple(range(9)), 1024),)),
    "small_blocks": dict(
        seqs=decode(*range(1080, 1090)), shared=((tuple(range(10)), 1072),), block_size=16
    ),
    "odd_blocks": dict(
        seqs=decode(*range(1057, 1157, 10)), shared=((tuple(range(10)), 1056),), block_size=48
    ),
    "large_blocks": dict(ONE_GROUP, block_size=256),
    "drafts": dict(
        seqs=tuple((1 + i % 4, 1026 + 9 * i) for i in range(10)), shared=((tuple(range(10)), 1024),)
    ),
    "queries_inside_the_prefix": dict(seqs=((4, 1025),) * 8, shared=((tuple(range(8)), 1024),)),
    "with_prefill": dict(
        seqs=(
            *decode(1100, 1030, 1200, 1025),
            (100, 1124),
            (0, 1030),
            (70, 70),
            *decode(1111, *range(1026, 1034)),  # an H100 seeks it among 16 sequences or more
        ),
        shared=(((0, 1, 2, 3, 4, 5, *range(7, 16)), 1024),),
        padding=3,
    ),
}


@each("sharing", SHARING)
@bf16_and_fp8
def test_sharing(backend, base, sharing):
    backend.check(base.but(**sharing).worth_sharing())


def test_a_group_that_goes_on_past_sequence_1024(backend):
    """CUDA looks for shared prefixes among the first 1,024 sequences only."""
    seqs, group = decode(*[3] * 1000, *range(1025, 1065)), tuple(range(1000, 1040))
    case = BF16.but(seqs=seqs, shared=((group, 1024),), head_dim=64, block_size=16)
    backend.check(case)


@pytest.mark.sanitize
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@each("base", {name: FORMATS[name] for name in ("bf16", "fp16_fp8")})
def test_head_sizes(backend, base, head_dim):
    backend.check(base.but(head_dim=head_dim, **ONE_GROUP).worth_sharing())


@each(
    "options",
    {
        "window": dict(window_left=500),
        "sinks": dict(sinks=True),
        "chunk_inside_the_prefix": dict(chunk_size=700),
        "chunk_around_the_prefix": dict(chunk_size=1060),
        "narrow_v": dict(head_dim=192, narrow_v=128),
        "odd_head_size": dict(head_dim=72, cache_dtype="uint8"),
        "head_size_512": dict(head_dim=512),
        "softcap": dict(softcap=1.5),
        "alibi": dict(alibi="sqrt"),
        "not_causal": dict(causal=False),
        "tree": dict(tree=True),
        "deterministic": dict(deterministic=True),
    },
)
@pytest.mark.parametrize("name", ["one_group", "drafts"])
def test_options(backend, name, options):
    backend.check(BF16.but(**SHARING[name], **options).worth_sharing())
