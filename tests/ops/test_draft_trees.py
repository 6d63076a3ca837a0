"""Decoding by draft trees, from the mask to the move, equals decoding token by token."""

import numpy as np
import pytest

import fd_ops
from fd_ops import reference
from fd_ops.cache import CacheLayout, KVCache

LAYERS, HEADS, KV_HEADS, DIM, BLOCK, VOCABULARY = 2, 4, 2, 64, 16, 50
PROMPT_LENGTHS, NEW_TOKENS, WIDTH = (5, 14, 37), 24, 6
# Node 0 is the sequence's last token. In each path below, the nodes hold the right tokens.
PARENTS = (-1, 0, 0, 1, 2, 2, 4, 5, 7, 7)
PATHS = ([0, 2, 5, 7, 9], [0, 1, 3], [0], [0, 2, 4, 6], [0, 2, 5, 7, 8], [0, 2])


def ancestry(node):
    return [] if node < 0 else [*ancestry(PARENTS[node]), node]


class Model:
    """Each layer's q, k and v mix the token's with the output of the layer before."""

    def __init__(self, backend, cache_dtype):
        rng = np.random.default_rng(0)
        self.backend = backend
        self.embeddings = rng.standard_normal((LAYERS, VOCABULARY, HEADS + 2 * KV_HEADS, DIM))
        angles = np.outer(np.arange(WIDTH * BLOCK), 100.0 ** -np.linspace(0, 1, DIM // 2))
        self.cos_sin = backend.put(np.hstack([np.cos(angles), np.sin(angles)]).astype("float32"))
        self.table = rng.permutation(3 * WIDTH).astype("int32").reshape(3, WIDTH)
        layout = CacheLayout(
            num_layers=LAYERS,
            num_blocks=self.table.size,
            num_kv_heads=KV_HEADS,
            head_dim=DIM,
            block_size=BLOCK,
            dtype=cache_dtype,
            scale_dtype="float16" if cache_dtype == "uint8" else None,
        )
        self.cache = KVCache(layout, framework=backend.framework.name, device=backend.device)

    def slots(self, seq, places):
        return self.table[seq, places // BLOCK] * BLOCK + places % BLOCK

    def forward(self, starts, tokens, depths, masks=None):
        """Writes each sequence's `tokens` from its start on. Returns each one's last outputs."""
        put, counts = self.backend.put, [len(t) for t in tokens]
        slots = [self.slots(s, starts[s] + np.arange(counts[s])) for s in range(len(starts))]
        positions = np.concatenate([start + d for start, d in zip(starts, depths, strict=True)])
        offsets = np.cumsum([0, *counts], dtype="int32")
        out = np.zeros((offsets[-1], HEADS, DIM))
        for embeddings, layer in zip(self.embeddings, self.cache, strict=True):
            qkv = put(
                (embeddings[np.concatenate(tokens)] + np.tile(out, (1, 2, 1))).astype("float16")
            )
            q, k, v = qkv[:, :HEADS], qkv[:, HEADS:-KV_HEADS], qkv[:, -KV_HEADS:]
            rope = dict(q=q, positions=put(positions), cos_sin=self.cos_sin)
            fd_ops.write_cache(k, v, slots=put(np.concatenate(slots)), **vars(layer), **rope)
            result = fd_ops.attention(
                q,
                **vars(layer),
                block_table=put(self.table),
                seq_lens=put(np.int32(starts) + np.int32(counts)),
                cu_seqlens_q=put(offsets),
                tree_mask=None if masks is None else put(np.tile(masks, len(starts))),
            )
            out = self.backend.get(result)
        return np.split(out, offsets[1:-1])

    def prefill(self, texts):
        prompts = [text[:length] for text, length in zip(texts, PROMPT_LENGTHS, strict=True)]
        self.forward([0] * 3, prompts, [np.arange(length) for length in PROMPT_LENGTHS])


def decode_plainly(model, texts):
    model.prefill(texts)
    steps = []
    for step in range(NEW_TOKENS):
        starts = [length + step for length in PROMPT_LENGTHS]
        tokens = [text[start : start + 1] for text, start in zip(texts, starts, strict=True)]
        steps.append(model.forward(starts, tokens, [np.zeros(1, int)] * 3))
    return np.concatenate(steps, axis=1)


def decode_by_trees(model, texts, move=True):
    model.prefill(texts)
    nodes = range(len(PARENTS))
    depths = np.array([len(ancestry(node)) - 1 for node in nodes])
    masks = np.int64([sum(1 << seen for seen in ancestry(node)) for node in nodes])
    outputs = [[] for _ in texts]
    for step in range(NEW_TOKENS):
        if min(map(len, outputs)) >= NEW_TOKENS:
            break
        starts = [n + len(kept) for n, kept in zip(PROMPT_LENGTHS, outputs, strict=True)]
        paths = [np.array(PATHS[(step + seq) % len(PATHS)]) for seq in range(3)]
        trees, source, target = [], [], []
        for seq, (text, start, path) in enumerate(zip(texts, starts, paths, strict=True)):
            wrong = ~np.isin(nodes, path)
            trees.append((text[start + depths] + wrong) % VOCABULARY)
            source.append(model.slots(seq, start + path))
            target.append(model.slots(seq, start + np.arange(len(path))))
        results = model.forward(starts, trees, [depths] * 3, masks)
        for kept, result, path in zip(outputs, results, paths, strict=True):
            kept.extend(result[path])
        if move:
            model.cache.move_tokens(
                *(model.backend.put(np.concatenate(s)) for s in (source, target))
            )
    return np.array([kept[:NEW_TOKENS] for kept in outputs])


def worst_error(got, want):
    rows = zip(np.concatenate(got), np.concatenate(want), strict=True)
    return max(reference.relative_error(*pair) for pair in rows)


# Kernels differ in their last bit, and FP8 can round such a difference to the next code.
@pytest.mark.parametrize(("cache_dtype", "tolerance"), [("float16", 0.005), ("uint8", 0.03)])
def test_trees_give_the_outputs_of_plain_decoding(backend, cache_dtype, tolerance):
    if not backend.capabilities.move_tokens:
        pytest.skip(f"{backend.device.kind} has no move_tokens")
    texts = np.random.default_rng(1).integers(0, VOCABULARY, (3, WIDTH * BLOCK))
    plain = decode_plainly(Model(backend, cache_dtype), texts)
    assert worst_error(decode_by_trees(Model(backend, cache_dtype), texts), plain) < tolerance
    unmoved = decode_by_trees(Model(backend, cache_dtype), texts, move=False)
    assert worst_error(unmoved, plain) > 0.3
