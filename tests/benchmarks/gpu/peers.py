"""FlashInfer 0.6.18's kernels, and cuDNN's, on the tensors of a step.

Each builder takes a step whose sequences have equally many new tokens, plans outside the timed
region, and returns a function of the layer. In FP8 they read our codes with a scale of 1.
"""

import warnings

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .data import DEVICE, int32, offsets
from .timing import Graph
from .workloads import MOST_DRAFT_TOKENS

WORKSPACE_BYTES = 512 << 20


def best_peer(flashinfer, step):
    """The names of the fastest kernel for each uniform part, and a graph of them in turn."""
    chosen = [_fastest(flashinfer, part) for part in step.uniform_parts()]
    graph = Graph(lambda layer: [kernel(layer) for _, kernel in chosen], step.layers)
    return "+".join(name for name, _ in chosen), graph


def _fastest(flashinfer, step):
    trials = []
    for name, build in _candidates(step).items():
        try:
            kernel = build(flashinfer, step)
            graph = Graph(kernel, step.layers)
        except Exception as failure:  # the others may still run, and the warning names this one
            warnings.warn(f"FlashInfer's {name} did not run: {failure!r:.300}", stacklevel=1)
            continue
        trials.append((graph.trial(), name, kernel))
    assert trials, "none of FlashInfer's kernels ran; --no-peers times ours alone"
    return min(trials)[1:]


def _candidates(step):
    if step.workload.mla:
        return {"mla": _mla}
    builders = {"fa2": _fa2}
    if step.new_tokens[0] <= MOST_DRAFT_TOKENS:
        builders["xqa"] = _xqa
    elif not step.workload.fp8:
        builders["fa3"] = _fa3
    if step.workload.shared:
        builders["cascade"] = _cascade
    return builders


def _workspace():
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=DEVICE)


def _pages(step, blocks, lengths):
    """FlashInfer's block table: row offsets, block ids, and the tokens in each last block."""
    last = (np.array(lengths) - 1) % step.workload.block_size + 1
    return offsets(map(len, blocks)), int32(np.concatenate(blocks)), int32(last)


def _shape(step):
    w = step.workload
    return w.num_heads, w.num_kv_heads, w.head_dim, w.block_size


def _dtypes(step):
    return dict(q_data_type=step.q.dtype, kv_data_type=step.layers[0].k.dtype)


def _prefill_wrapper(flashinfer, step, backend):
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), "HND", backend=backend)
    pages, causal = _pages(step, step.blocks, step.lengths), step.new_tokens[0] > 1
    wrapper.plan(offsets(step.new_tokens), *pages, *_shape(step), causal=causal, **_dtypes(step))
    return lambda layer: wrapper.run(step.q, (layer.k, layer.v))


def _fa2(flashinfer, step):
    return _prefill_wrapper(flashinfer, step, "fa2")


def _fa3(flashinfer, step):
    return _prefill_wrapper(flashinfer, step, "fa3")


def _xqa(flashinfer, step):
    w, new = step.workload, step.new_tokens[0]
    table, mask = step.block_table(), None
    if new > 1:  # a causal row of 32 bits per draft token, as two uint16
        rows = np.tile((2 << np.arange(new, dtype=np.uint32)) - 1, (len(table), 1))
        mask = int32(rows[..., None]).view(torch.uint16)
    fixed = (
        _workspace(),
        table,
        int32(step.lengths),
        table.shape[1] * w.block_size,
        w.head_dim**-0.5,
    )
    return lambda layer: flashinfer.decode.xqa_batch_decode_with_kv_cache(
        step.q, (layer.k, layer.v), *fixed, kv_layout="HND", q_len_per_req=new, mask=mask
    )


def _cascade(flashinfer, step):
    shared = step.workload.shared
    common = shared // step.workload.block_size
    prefix = _pages(step, [step.blocks[0][:common]], [shared])
    suffixes = _pages(step, [blocks[common:] for blocks in step.blocks], step.lengths)
    queries = [offsets([len(step.q)]), offsets(step.new_tokens)]
    levels = [list(pair) for pair in zip(prefix, suffixes, strict=True)]
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, _workspace(), "HND")
    wrapper.plan(queries, *levels, *_shape(step), **_dtypes(step))
    return lambda layer: wrapper.run(step.q, (layer.k, layer.v))


def _mla(flashinfer, step):
    w = step.workload
    widths = [w.v_head_dim, w.head_dim - w.v_head_dim]  # the latent, then the rotated columns
    row_offsets, block_ids, _ = _pages(step, step.blocks, step.lengths)
    tables = offsets(step.new_tokens), row_offsets, block_ids, int32(step.lengths)
    causal, dtypes = False, _dtypes(step).values()
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(), backend="fa3")
    wrapper.plan(*tables, w.num_heads, *widths, w.block_size, causal, w.head_dim**-0.5, *dtypes)
    q = [part.contiguous() for part in step.q.split(widths, dim=-1)]
    return lambda layer: wrapper.run(*q, *layer.k[:, 0].split(widths, dim=-1))


def unpaged_cudnn(step):
    """Whole prompts of one length, gathered beforehand: what prefill can reach without paging."""
    table, layer = step.block_table().long(), step.layers[-1]
    q = step.q.unflatten(0, (len(table), -1)).transpose(1, 2)
    k, v = (cache[table].transpose(1, 2).flatten(2, 3) for cache in (layer.k, layer.v))

    def kernel(_):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=True, enable_gqa=True
            )

    return Graph(kernel, step.layers)
