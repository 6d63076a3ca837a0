"""Layouts as lists of groups, and the texts that identify them."""

import pickle
from dataclasses import asdict, replace

import pytest

from fd_ops.cache import CacheFormat, CacheLayout, DraftRule, FullRule, LayerGroup
from fd_ops.cache.layout.identity import describe_layout, describe_stored

PAGE = {"num_kv_heads": 2, "head_dim": 64, "block_size": 16}
PLAIN = CacheLayout(num_layers=2, num_blocks=10, num_draft_layers=1, draft_block_ratio=0.5, **PAGE)
EVEN = LayerGroup(name="even", layers=[2, 0], num_blocks=8, **PAGE)
ODD = LayerGroup(
    name="odd",
    layers=range(1, 4, 2),
    num_blocks=4,
    num_kv_heads=1,
    head_dim=576,
    block_size=16,
    cache_format="block_wise_fp8",
    scale_dtype="float32",
    mla=True,
)
MIXED = CacheLayout.from_groups([EVEN, ODD])


def test_the_constructor_makes_a_model_group_and_a_draft_group():
    assert PLAIN.groups == (
        LayerGroup(name="model", layers=[0, 1], num_blocks=10, rule=FullRule(), **PAGE),
        LayerGroup(name="draft", layers=[2], num_blocks=5, rule=DraftRule(), **PAGE),
    )
    assert PLAIN.group("model").cache_format == CacheFormat.named("bf16")
    assert CacheLayout(**asdict(PLAIN)) == PLAIN
    assert "groups" not in asdict(PLAIN)
    assert replace(PLAIN, num_blocks=20).group("draft").num_blocks == 10


def test_the_same_groups_make_an_equal_layout_with_the_same_attributes():
    again = CacheLayout.from_groups(PLAIN.groups)
    assert (again, PLAIN, hash(again)) == (PLAIN, again, hash(PLAIN))
    assert {name: getattr(again, name) for name in asdict(PLAIN)} == asdict(PLAIN)
    assert again != MIXED == pickle.loads(pickle.dumps(MIXED))


def test_interleaved_groups_keep_their_shapes():
    assert [MIXED.group_of(layer).name for layer in range(4)] == ["even", "odd"] * 2
    assert [(s.kind, s.layer, s.shape, s.dtype) for s in MIXED.specs()[:4]] == [
        ("key_caches", 0, (8, 2, 16, 64), "bfloat16"),
        ("value_caches", 0, (8, 2, 16, 64), "bfloat16"),
        ("key_caches", 1, (4, 1, 16, 576), "uint8"),
        ("key_cache_scales", 1, (4, 1, 16), "float32"),
    ]
    assert (EVEN.block_bytes, ODD.block_bytes) == (2 * 2 * 2 * 16 * 128, 2 * 16 * 580)
    assert MIXED.nbytes == sum(spec.nbytes for spec in MIXED.specs())
    assert (MIXED.num_layers, MIXED.block_size, MIXED.num_draft_blocks) == (4, 16, 0)


@pytest.mark.parametrize(
    "name", ["num_blocks", "num_kv_heads", "head_dim", "dtype", "scale_dtype", "mla", "quantized"]
)
def test_an_attribute_without_a_single_answer_names_the_groups(name):
    with pytest.raises(ValueError, match=f"no single {name}: even has .*, odd has "):
        getattr(MIXED, name)


def test_fit_keeps_the_proportions():
    assert [group.num_blocks for group in MIXED.fit(3 * MIXED.nbytes).groups] == [24, 12]
    assert [group.num_blocks for group in MIXED.fit(3 * MIXED.nbytes - 1).groups] == [23, 11]
    with pytest.raises(ValueError, match=f"one block takes {MIXED.block_bytes} bytes"):
        MIXED.fit(MIXED.block_bytes - 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers": [1, 2, 3]}, "layer 2 is listed twice"),
        ({"layers": [3]}, "layer 1 is in none"),
        ({"layers": []}, "at least one layer"),
        ({"layers": 2}, r"such as range\(2\)"),
        ({"name": "even"}, "different names"),
        ({"block_size": 32}, "no single block_size"),
        ({"num_blocks": 0}, "num_blocks must be at least 1"),
        ({"cache_format": "fp7"}, "cache_format must be one of"),
        ({"scale_dtype": None}, "scale_dtype of a uint8 cache"),
        ({"rule": "window"}, "rule must be a KeepRule"),
    ],
)
def test_impossible_groups_are_refused(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CacheLayout.from_groups([EVEN, replace(ODD, **changes)])


def test_draft_layers_alone_are_no_layout():
    with pytest.raises(ValueError, match="at least one group whose rule is not optional"):
        CacheLayout.from_groups([replace(EVEN, layers=[0], rule=DraftRule())])


def test_the_descriptions_never_change():
    assert describe_layout(PLAIN) == {
        name: str(value)
        for name, value in asdict(PLAIN).items()
        if name not in ("num_blocks", "draft_block_ratio")
    }
    even = (
        "layers=0,2 rule=full cache_format=bf16 num_kv_heads=2 head_dim=64 block_size=16 "
        "dtype=bfloat16 scale_dtype=None mla=False"
    )
    odd = (
        "layers=1,3 rule=full cache_format=block_wise_fp8 num_kv_heads=1 head_dim=576 "
        "block_size=16 dtype=uint8 scale_dtype=float32 mla=True"
    )
    assert describe_stored(MIXED, ODD, 1, 2) == f"{odd}; {even}; {odd}; rank=1/2"
    assert describe_layout(MIXED)["odd.cache_format"] == "block_wise_fp8"


def test_stored_blocks_depend_on_layers_and_formats_but_not_on_names_counts_or_order():
    def texts(*groups):
        layout = CacheLayout.from_groups(groups)
        return {describe_stored(layout, group, 0, 1) for group in groups}

    twin = replace(EVEN, name="twin", layers=[1, 3])
    variants = [
        texts(EVEN, ODD),
        texts(EVEN, twin),
        texts(EVEN, replace(twin, cache_format="fp16")),
        texts(replace(EVEN, layers=[0, 1]), replace(twin, layers=[2, 3])),
        texts(*PLAIN.groups),
    ]
    assert len(set().union(*variants)) == 10
    assert texts(replace(ODD, name="other", num_blocks=9), EVEN) == variants[0]
    assert texts(*reversed(PLAIN.groups)) == variants[-1]
