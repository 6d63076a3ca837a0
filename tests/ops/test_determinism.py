"""With `deterministic=True` a token's bits depend on its query and its keys alone."""

import numpy as np
import pytest

from .batches import Batch, random_batch
from .cases import BF16, FORMATS, FP8, MLA_DIM, bf16_and_fp8, decode, each
from .checks import assert_matches, assert_same_bits

MODELS = {
    **FORMATS,
    "mla": BF16.but(head_dim=MLA_DIM, num_heads=3),
    "mla_fp8": FP8.but(head_dim=MLA_DIM, num_heads=3),
    "dim64_group3": BF16.but(head_dim=64, num_heads=3, num_kv_heads=1, block_size=16),
    "dim96_fp8": FP8.but(head_dim=96, num_heads=2),
    "dim256": BF16.but(head_dim=256, num_heads=2, num_kv_heads=1),
    "group24_fp8": FP8.but(num_heads=24, num_kv_heads=1),
    "window": BF16.but(window_left=300, block_size=32),
    "window_fp8": FP8.but(window_left=300, softcap=2.0, alibi="linear"),
    "sinks_and_window": BF16.but(head_dim=64, sinks=True, window_left=127),
    "chunks_fp8": FP8.but(chunk_size=300, sinks=True),
    "narrow_v": BF16.but(head_dim=192, narrow_v=128, num_heads=2, num_kv_heads=1),
    "dim40_block48_fp8": FP8.but(head_dim=40, block_size=48),
    "dim512": BF16.but(head_dim=512, num_heads=2, num_kv_heads=1),
    "wide_scales": FP8.but(v_gains=(1e-6, 1e6)),
    "peaked": BF16.but(q_gain=8.0),
    "peaked_fp8": FP8.but(q_gain=8.0),
}


class Prompt:
    """One sequence attended to whole, against which other ways to run its tokens are compared."""

    def __init__(self, backend, base, new, length):
        self.backend, self.first = backend, length - new
        self.batch = random_batch(base.but(seqs=((new, length),), deterministic=True))
        self.arguments = backend.upload(self.batch)
        self.whole = backend.attend(self.arguments)
        assert_matches(self.batch, *self.whole)

    def compare(self, result, rows, what):
        for name, got, want in zip(("output", "LSE"), result, self.whole, strict=True):
            assert_same_bits(got, want[rows], f"{name} {what}, {self.batch.case}")

    def check_chunks(self, *chunks):
        """One call in which each (start, stop) of positions is a sequence over the same blocks."""
        rows = np.concatenate([np.arange(*chunk) for chunk in chunks]) - self.first
        counts = [stop - start for start, stop in chunks]
        step = dict(
            q=self.batch.q[rows],
            block_table=self.batch.block_table.repeat(len(chunks), axis=0),
            seq_lens=np.array([stop for _, stop in chunks], np.int32),
            cu_seqlens_q=np.cumsum([0, *counts]).astype(np.int32) if max(counts) > 1 else None,
        )
        result = self.backend.attend(self.arguments | self.backend.put_all(step))
        self.compare(result, rows, f"of {len(chunks)} chunks from {chunks[0]}")

    def check_among(self, others, new):
        """The last `new` tokens in the middle of other sequences, in other blocks."""
        own, at = self.batch, len(others) // 2
        seqs = (*others[:at], (new, own.case.seqs[0][1]), *others[at:])
        crowd = random_batch(own.case.but(seqs=seqs, seed=1, spare_columns=50))
        q, keys, values = crowd.q.copy(), list(crowd.keys), list(crowd.values or crowd.keys)
        q[crowd.tokens(at)], keys[at], values[at] = (
            own.q[-new:],
            own.keys[0],
            (own.values or own.keys)[0],
        )
        result = self.backend.attend(self.backend.upload(Batch(crowd.case, q, keys, values)))
        what = f"of the last {new} in a batch of {len(seqs)}"
        self.compare([x[crowd.tokens(at)] for x in result], np.s_[-new:], what)


@each("base", MODELS)
@pytest.mark.bf16_products
def test_chunking_and_batching_keep_the_bits(backend, base):
    backend.require(base.but(deterministic=True))
    prompt = Prompt(backend, base.but(num_heads=min(base.num_heads, 4)), 1000, 1000)
    prompt.check_chunks((0, 992))
    prompt.check_chunks((992, 1000))
    prompt.check_chunks((0, 5), (5, 200), (701, 703), (703, 800))
    for position in (0, 63, 64, 500, 999):
        prompt.check_chunks((position, position + 1))
    prompt.check_chunks(*((position, position + 1) for position in range(0, 1000, 7)))
    prompt.check_among(decode(*range(1, 320, 10)), new=1)
    prompt.check_among(((70, 90), *decode(*range(1, 310, 10))), new=8)


@bf16_and_fp8
def test_one_by_one_keeps_the_bits(backend, base):
    prompt = Prompt(backend, base.but(num_heads=2, num_kv_heads=1, head_dim=64), 1000, 1000)
    prompt.check_chunks(*((position, position + 1) for position in range(1000)))


@pytest.mark.sanitize
@each("base", {name: MODELS[name] for name in ("bf16", "bf16_fp8", "mla", "dim64_group3")})
@pytest.mark.bf16_products
def test_long_sequences_keep_the_bits(backend, base):
    """Long enough to be split, with queries on both sides of position 8,192."""
    prompt = Prompt(backend, base.but(num_kv_heads=1, num_heads=min(base.num_heads, 4)), 40, 8212)
    prompt.check_chunks((8211, 8212))
    prompt.check_chunks((8190, 8194))
    prompt.check_chunks(*((position, position + 1) for position in range(8172, 8212, 3)))
    prompt.check_among(((1, 3000), (30, 50)), new=1)


@bf16_and_fp8
def test_a_long_chunk_with_sinks_keeps_the_bits(backend, base):
    """The first chunk is long enough to be split, and the second starts among the queries."""
    case = base.but(num_heads=2, num_kv_heads=1, chunk_size=9001, sinks=True, block_size=48)
    prompt = Prompt(backend, case, 40, 9020)
    prompt.check_chunks((9000, 9001))
    prompt.check_chunks((9001, 9002))
    prompt.check_chunks((8980, 8999), (8999, 9020))


@bf16_and_fp8
@pytest.mark.bf16_products
def test_a_long_window_keeps_the_bits(backend, base):
    """The window is long enough to be split, and its start passes position 1,024."""
    prompt = Prompt(backend, base.but(num_heads=1, num_kv_heads=1, window_left=17_000), 40, 18_044)
    prompt.check_chunks((18_023, 18_024))
    prompt.check_chunks((18_024, 18_025))
    prompt.check_chunks((18_020, 18_030), (18_030, 18_044))
