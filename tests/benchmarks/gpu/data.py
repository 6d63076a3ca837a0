"""A workload's tensors on the GPU, and float32 attention over them."""

import copy
import itertools
from typing import NamedTuple

import numpy as np
import torch

import fd_ops

DEVICE = "cuda"
TOLERANCE = 0.005
CYCLED_BYTES = 1 << 30  # far more than L2, so that no layer finds its cache there
MOST_LOGITS = 1 << 28  # that the float32 attention holds at a time


class Layer(NamedTuple):
    k: torch.Tensor  # FP8 is float8_e4m3fn
    v: torch.Tensor | None
    k_scale: torch.Tensor | None
    v_scale: torch.Tensor | None

    def arguments(self):
        is_fp8 = self.k.dtype == torch.float8_e4m3fn
        k, v = (x.view(torch.uint8) if x is not None and is_fp8 else x for x in self[:2])
        return dict(k_cache=k, v_cache=v, k_scale=self.k_scale, v_scale=self.v_scale)

    def token_major(self):
        """A copy in which the heads of a token lie side by side."""
        return Layer(
            *(x if x is None else x.transpose(1, 2).contiguous().transpose(1, 2) for x in self)
        )

    def in_one_page(self):
        """A copy in which a block's keys, values and scales follow one another."""
        tensors = [x for x in self if x is not None]
        pages = torch.cat([x.view(torch.uint8).flatten(1) for x in tensors], dim=1)
        parts = iter(pages.split([x[0].nbytes for x in tensors], dim=1))
        return Layer(
            *(x if x is None else next(parts).view(x.dtype).unflatten(1, x.shape[1:]) for x in self)
        )


def int32(values):
    return torch.as_tensor(np.asarray(values, np.int32), device=DEVICE)


def offsets(counts):
    return int32([0, *itertools.accumulate(counts)])


def count_layers(layer_bytes):
    return int(np.clip(CYCLED_BYTES // layer_bytes, 4, 32))


def random_layer(workload, num_blocks):
    """Normal values. FP8 has a different scale for every token and head."""
    shape = (num_blocks, workload.num_kv_heads, workload.block_size)
    like = dict(dtype=getattr(torch, workload.dtype), device=DEVICE)

    def tensor(dim):
        values = torch.randn(*shape, dim, **like)
        if not workload.fp8:
            return values, None
        return values.to(torch.float8_e4m3fn), torch.empty(shape, **like).uniform_(0.25, 1.75)

    k, k_scale = tensor(workload.head_dim)
    v, v_scale = (None, None) if workload.mla else tensor(workload.v_head_dim)
    return Layer(k, v, k_scale, v_scale)


class Step:
    """One step of a model: queries, each sequence's shuffled `blocks`, and several `layers`."""

    def __init__(self, workload, num_layers=None):
        self.workload = w = workload
        torch.manual_seed(0)
        common = w.shared // w.block_size
        own = [-(-length // w.block_size) - common for _, length in w.seqs]
        ids = np.random.default_rng(1).permutation(common + sum(own))
        prefix, *suffixes, _ = np.split(ids, np.cumsum([common, *own]))
        self.blocks = [np.concatenate([prefix, suffix]) for suffix in suffixes]
        shape = (sum(self.new_tokens), w.num_heads, w.head_dim)
        self.q = torch.randn(shape, dtype=getattr(torch, w.dtype), device=DEVICE)
        num_layers = num_layers or count_layers(w.cache_bytes)
        self.layers = [random_layer(w, len(ids)) for _ in range(num_layers)]

    @property
    def new_tokens(self):
        return [new for new, _ in self.workload.seqs]

    @property
    def lengths(self):
        return [length for _, length in self.workload.seqs]

    def block_table(self):
        table = np.zeros((len(self.blocks), max(map(len, self.blocks))), np.int32)
        for row, blocks in zip(table, self.blocks, strict=True):
            row[: len(blocks)] = blocks
        return int32(table)

    def arguments(self):
        """What `fd_ops.attention` takes besides a layer."""
        w = self.workload
        return dict(
            q=self.q,
            block_table=self.block_table(),
            seq_lens=int32(self.lengths),
            cu_seqlens_q=offsets(self.new_tokens) if max(self.new_tokens) > 1 else None,
            window_left=w.window_left,
            v_head_dim=w.v_head_dim if w.mla else None,
        )

    def ours(self, **options):
        """Our planned attention, as a function of the layer."""
        arguments = self.arguments() | options
        plan = fd_ops.plan_attention(**arguments, **self.layers[0].arguments())
        return lambda layer: fd_ops.attention(**arguments, **layer.arguments(), plan=plan)

    def uniform_parts(self):
        """The runs of sequences with equally many new tokens, as steps over the same memory."""
        seq = token = 0
        for new, run in itertools.groupby(self.workload.seqs, key=lambda pair: pair[0]):
            part, seqs = copy.copy(self), tuple(run)
            part.workload = self.workload.but(seqs=seqs)
            part.blocks = self.blocks[seq : seq + len(seqs)]
            part.q = self.q[token : token + new * len(seqs)]
            seq, token = seq + len(seqs), token + len(part.q)
            yield part

    def expected(self, scaled=True, sinks=None):
        """Each sequence's output for the last layer. Peers have no per-token scales to apply."""
        w, layer = self.workload, self.layers[-1]

        def decoded(cache, scales):
            return cache.float() * scales.float()[..., None] if w.fp8 and scaled else cache.float()

        k_cache = decoded(layer.k, layer.k_scale)
        v_cache = k_cache[..., : w.v_head_dim] if w.mla else decoded(layer.v, layer.v_scale)
        outputs = []
        rows = zip(
            self.q.split(self.new_tokens), self.block_table().long(), self.lengths, strict=True
        )
        for q, blocks, length in rows:
            blocks = blocks[: -(-length // w.block_size)]
            k, v = (x[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for x in (k_cache, v_cache))
            parts, end = [], length - len(q)
            for part in q.split(max(1, MOST_LOGITS // (w.num_heads * length))):
                end += len(part)
                parts.append(_attend(part.float(), k[:, :end], v[:, :end], w.window_left, sinks))
            outputs.append(torch.cat(parts))
        return outputs


def _attend(q, k, v, window_left, sinks):
    """Causal attention of `[new, heads, dim]` over `[kv_heads, length, dim]`."""
    (new, num_heads, head_dim), (num_kv_heads, length, _) = q.shape, k.shape
    rows = (q * head_dim**-0.5).transpose(0, 1).reshape(num_kv_heads, -1, head_dim)
    logits = (rows @ k.transpose(1, 2)).view(num_heads, new, length)
    if new > 1 or window_left >= 0:
        visible = torch.ones(new, length, dtype=torch.bool, device=DEVICE).tril(length - new)
        if window_left >= 0:
            visible = visible.triu(length - new - window_left)
        logits.masked_fill_(~visible, -torch.inf)
    weights = logits.softmax(-1)
    if sinks is not None:
        weights *= (logits.logsumexp(-1, keepdim=True) - sinks[:, None, None]).sigmoid()
    out = weights.view(num_kv_heads, -1, length) @ v
    return out.view(num_heads, new, -1).transpose(0, 1)


def worst_error(out, expected):
    """The largest relative L2 error among the sequences; infinite if any value is NaN."""
    outputs = out.reshape(-1, *expected[0].shape[1:]).split([len(want) for want in expected])
    errors = [
        (got - want).norm() / want.norm() for got, want in zip(outputs, expected, strict=True)
    ]
    return torch.stack(errors).nan_to_num(torch.inf, torch.inf).max().item()
