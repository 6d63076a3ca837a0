"""Views into larger tensors, as a fused QKV projection and a persistent block table give."""

import numpy as np
import pytest

import fd_ops

from .batches import random_batch
from .cases import bf16_and_fp8, every_batch, gqa_and_mla
from .checks import assert_matches, assert_same_bits
from .writes import Write

# Where `[tokens, heads, head_dim]` lies in a parent with four more heads and 64 more columns.
VIEWS = {
    "token_stride": (np.s_[:, 3:-1], (0, 4, 0)),
    "head_stride": (np.s_[:, 3:-1, 32:-32], (0, 4, 64)),
}
every_view = pytest.mark.parametrize("view", VIEWS)


class Embedded:
    """An array on the device, as a view of a parent that holds NaN elsewhere."""

    def __init__(self, backend, array, view):
        self.backend, (self.index, margin) = backend, VIEWS[view]
        self.before = np.full(np.add(array.shape, margin), np.nan, array.dtype)
        self.before[self.index] = array
        self.parent = backend.put(self.before)
        self.view = self.parent[self.index]

    def contents(self):
        """The view's contents, provided that nothing around it has changed."""
        after = self.backend.get(self.parent)
        self.before[self.index] = after[self.index]
        assert_same_bits(after, self.before, "memory around a view")
        return after[self.index]


@every_batch
@gqa_and_mla
@every_view
@bf16_and_fp8
def test_attention_on_views(backend, base, view, head_dim, seqs):
    batch = random_batch(base.but(seqs=seqs, head_dim=head_dim))
    arguments = backend.upload(batch)
    q = Embedded(backend, batch.q, view)
    out = Embedded(backend, np.full_like(batch.q[..., : batch.case.v_head_dim], np.nan), view)
    table = backend.put(np.pad(batch.block_table, ((0, 0), (1, 2)), constant_values=-7))[:, 1:-2]
    fd_ops.attention(**arguments | dict(q=q.view, block_table=table), out=out.view)
    assert_matches(batch, out.contents())
    assert_same_bits(q.contents(), batch.q, "q")


@pytest.mark.sanitize
@gqa_and_mla
@every_view
@bf16_and_fp8
def test_write_cache_on_views(backend, base, view, head_dim):
    write = Write(base.but(head_dim=head_dim), rotary_dim=64)
    tensors = write.upload(backend)
    views = {x: Embedded(backend, getattr(write, x), view) for x in "qkv" if tensors[x] is not None}
    fd_ops.write_cache(**tensors | {x: embedded.view for x, embedded in views.items()})
    write.check(backend, tensors | {x: backend.put(e.contents()) for x, e in views.items()})
