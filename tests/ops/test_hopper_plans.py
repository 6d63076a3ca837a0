"""How an H100 divides a batch between its two attention kernels, and among their blocks."""

import pytest

import fd_ops

from .batches import random_batch
from .cases import BF16, FP8, INTEGER_FORMATS, MLA_DIM, decode, each
from .checks import assert_matches
from .plans import assert_counters_are_reset, header_of, queued_seqs
from .steps import same_shapes
from .test_shared_prefix import SHARING

pytestmark = [pytest.mark.cuda, pytest.mark.sanitize]

BASES = {"bf16": BF16, "fp8": FP8, "int8": INTEGER_FORMATS["int8"]}
DECODES = decode(*range(2050, 2066))


@pytest.fixture(autouse=True)
def on_hopper(kernels):
    if kernels != "sm90":
        pytest.skip("the other cards have one attention kernel")


@pytest.fixture
def blocks():
    """Of the Hopper kernel's grid, for the tests whose batches are made to fit it."""
    count = pytest.importorskip("torch").cuda.get_device_properties(0).multi_processor_count
    if count != 132:
        pytest.skip("needs a card with 132 SMs")
    return count


def planned_and_checked(backend, batch, arguments, plan=None):
    """The plan, after it has served two layers."""
    plan = fd_ops.plan_attention(**arguments, plan=plan)
    for layer in range(2):
        result = backend.attend(arguments, plan=plan, out=backend.nan_output(batch))
        assert_matches(batch, *result, when=f"layer {layer}:")
        assert_counters_are_reset(backend, plan)
    return plan


def header_for(backend, case):
    batch = random_batch(case)
    return header_of(backend, planned_and_checked(backend, batch, backend.upload(batch)))


def test_a_refreshed_plan_moves_the_decodes_from_kernel_to_kernel(backend):
    mixed = dict(seqs=(*DECODES, (100, 700)))
    sharing = dict(mixed, shared=((tuple(range(16)), 2048),))
    drafts = dict(seqs=(*((7, length) for _, length in DECODES), (4, 700)))
    prompt = dict(seqs=((116, 700), *[(0, 0)] * 16))
    steps = mixed, sharing, drafts, prompt, mixed
    plan, headers = None, []
    for batch, arrays in same_shapes(BF16.but(num_heads=16, num_kv_heads=8), steps):
        plan = planned_and_checked(backend, batch, backend.put_all(arrays), plan)
        headers.append(header_of(backend, plan))
    assert [i for i, header in enumerate(headers) if header.hopper_shares] == [0, 4]
    assert [i for i, header in enumerate(headers) if header.mma_shares] == [1, 2]
    assert [i for i, header in enumerate(headers) if header.num_shared] == [1]


@each("base", BASES)
@pytest.mark.parametrize("sharing", ["with_prefill", "queries_inside_the_prefix"])
def test_a_prefix_that_saves_enough_keeps_the_mma_kernel(backend, base, sharing):
    case = base.but(**SHARING[sharing], num_heads=64, num_kv_heads=16)
    assert header_for(backend, case).num_shared > 0


def test_padding_is_no_reason_to_leave_the_mma_kernel(backend):
    case = BF16.but(seqs=(*DECODES, (2, 9)), num_heads=32, num_kv_heads=8, padding=9)
    assert header_for(backend, case).mma_shares > 0


@pytest.mark.parametrize("deterministic", [False, True])
def test_long_decodes_get_the_blocks_that_a_short_prompt_leaves(backend, deterministic):
    seqs = (*decode(*range(8100, 8114)), (70, 70))
    case = BF16.but(seqs=seqs, num_heads=128, num_kv_heads=8, deterministic=deterministic)
    header = header_for(backend, case)
    assert header.num_wide > 0 and header.hopper_shares > 100


def test_so_many_decodes_that_a_second_kernel_plans_them(backend):
    case = BF16.but(seqs=(*decode(*range(200, 400)), (300, 2000)), num_heads=32, num_kv_heads=8)
    assert header_for(backend, case).hopper_shares > 0


@each("base", BASES)
def test_decodes_leave_blocks_to_a_chunk(backend, base):
    alone = base.but(seqs=decode(4000, 5000, 6000), num_heads=64, num_kv_heads=2)
    beside = header_for(backend, alone.but(seqs=(*alone.seqs, (24, 6000))))
    assert beside.num_wide + beside.num_widened > 0
    assert 0 < beside.hopper_shares < header_for(backend, alone).hopper_shares / 2


@pytest.mark.parametrize(("short", "on_mma"), [(10, False), (200, True)])
def test_only_many_decodes_of_codes_get_a_kernel_of_their_own(backend, short, on_mma):
    case = FP8.but(seqs=(*decode(*[130] * short), (400, 4000)), num_heads=32, num_kv_heads=8)
    header = header_for(backend, case)
    assert (header.mma_shares > 0, header.hopper_shares > 0) == (on_mma, not on_mma)


@each("base", BASES)
@pytest.mark.parametrize("head_dim", [128, 256, MLA_DIM])
def test_many_large_parts_are_merged_by_the_hopper_kernel(backend, base, head_dim):
    case = base.but(seqs=decode(9000), num_heads=16, num_kv_heads=1, head_dim=head_dim)
    assert header_for(backend, case).hopper_shares > 16


def test_long_rows_of_codes_stay_on_the_mma_kernel_despite_large_parts(backend):
    case = FP8.but(seqs=decode(20_000), num_heads=128, num_kv_heads=8)
    assert header_for(backend, case).mma_shares > 0


@each("base", BASES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(head_dim=64, window_left=300, sinks=True),
        dict(head_dim=112, alibi="linear", softcap=30.0),
        dict(head_dim=256, chunk_size=512),
        dict(tree=True),
        dict(padding=17),
        dict(shared=((tuple(range(16)), 2048),)),
    ],
    ids=lambda options: "-".join(options),
)
def test_a_chunk_among_what_looks_like_drafts(backend, base, options):
    case = base.but(seqs=(*DECODES, (18, 2500)), num_heads=32, num_kv_heads=8, **options)
    header = header_for(backend, case)
    assert header.num_wide > 0 and header.hopper_shares == 0
    assert (header.num_shared > 0) == ("shared" in options)


def test_unequal_chunks_are_cut_to_fill_the_grid_once(backend, blocks):
    case = BF16.but(seqs=((64, 3200), (64, 9200), (64, 11600)), num_heads=32, num_kv_heads=8)
    assert 120 < header_for(backend, case).num_wide <= blocks


def test_a_chunk_beside_many_decodes_is_not_cut_into_several_waves(backend, blocks):
    case = BF16.but(seqs=(*decode(*range(290, 407)), (256, 5960)), num_heads=40, num_kv_heads=8)
    assert 0 < header_for(backend, case).num_wide <= blocks


def test_few_decodes_delay_few_blocks_on_their_way_to_widened_keys(backend, blocks):
    seqs = (*decode(200, 300, 500, 600), (256, 2726), (256, 1024), (256, 2261))
    header = header_for(backend, FP8.but(seqs=seqs, num_heads=64, num_kv_heads=8, head_dim=64))
    assert header.num_widened > 0 and 0 < header.hopper_shares < blocks / 4


def test_one_long_tile_among_many_is_cut_finely(backend):
    header = header_for(
        backend, BF16.but(seqs=((16, 131072), (2048, 2048)), num_heads=8, num_kv_heads=1)
    )
    assert header.num_wide > 128 + 16


@pytest.mark.parametrize(
    ("lengths", "order"),
    [((2048, 4096), (1, 0)), ((2048, 1024, 4096), (1, 2, 0))],
    ids=["longest_first", "the_shortest_lead_what_exceeds_a_wave"],
)
def test_a_short_queue_is_sorted(backend, blocks, lengths, order):
    seqs = tuple((256, length) for length in lengths)  # 64 pieces each, since none is cut
    batch = random_batch(BF16.but(seqs=seqs, num_heads=32, num_kv_heads=8, deterministic=True))
    plan = planned_and_checked(backend, batch, backend.upload(batch))
    queued = queued_seqs(backend, plan, narrow_pieces=blocks + 8 * (len(seqs) + 1))
    assert queued == [seq for seq in order for _ in range(64)]


@each("base", BASES)
@pytest.mark.parametrize("count", [500, 520], ids=["sorted", "too_many_to_sort"])
def test_many_short_tiles_before_a_long_one(backend, base, count):
    seqs = (*((65 + n % 9, 80 + n // 2) for n in range(count)), (70, 9000))
    assert header_for(backend, base.but(seqs=seqs, num_heads=1, num_kv_heads=1)).num_wide > count
