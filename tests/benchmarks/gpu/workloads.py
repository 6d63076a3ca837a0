"""The shapes that are timed, and the least work that each needs."""

import dataclasses
from dataclasses import dataclass

import numpy as np

MLA_DIM, MLA_V_DIM = 576, 512
MOST_DRAFT_TOKENS = 16  # up to so many new tokens, the peers' ways to decode may win


@dataclass(frozen=True)
class Workload:
    seqs: tuple  # (new tokens, length) of each sequence
    num_heads: int = 32
    num_kv_heads: int = 8
    head_dim: int = 128
    narrow_v: int | None = None  # the size of V, if it is not that of K
    block_size: int = 64
    dtype: str = "bfloat16"
    fp8: bool = False
    window_left: int = -1
    shared: int = 0  # leading tokens whose blocks all sequences have in common

    but = dataclasses.replace

    @property
    def mla(self):
        return self.head_dim == MLA_DIM

    @property
    def v_head_dim(self):
        return MLA_V_DIM if self.mla else self.narrow_v or self.head_dim

    @property
    def kind(self):
        if self.mla:
            return "MLA"
        phase = "prefill" if max(new for new, _ in self.seqs) > MOST_DRAFT_TOKENS else "decode"
        return f"{phase}, {'FP8' if self.fp8 else 'bf16'}"

    @property
    def cache_bytes(self):
        """What has to be read once, scales included."""
        reach = self.window_left if self.window_left >= 0 else np.inf
        tokens = sum(min(length, reach + new) for new, length in self.seqs)
        tokens -= self.shared * (len(self.seqs) - 1)
        dims = [self.head_dim] if self.mla else [self.head_dim, self.v_head_dim]
        return tokens * self.num_kv_heads * sum(dim + 2 if self.fp8 else 2 * dim for dim in dims)

    @property
    def flops(self):
        seen = np.concatenate([np.arange(length - new, length) + 1 for new, length in self.seqs])
        if self.window_left >= 0:
            seen = seen.clip(max=self.window_left + 1)
        return 2 * int(seen.sum()) * self.num_heads * (self.head_dim + self.v_head_dim)


def uniform(num_seqs, length, new=1, **shape):
    return Workload(((new, length),) * num_seqs, **shape)


def mla(num_seqs, length, num_heads, **shape):
    return uniform(num_seqs, length, num_heads=num_heads, num_kv_heads=1, head_dim=MLA_DIM, **shape)


def in_fp8(workloads):
    return {f"{name}_fp8": workload.but(fp8=True) for name, workload in workloads.items()}


RAGGED = np.random.default_rng(0).lognormal(7, 1.2, 128).clip(16, 65536)
DECODE = {
    "b64x4k": uniform(64, 4096),
    "b256x1k": uniform(256, 1024),
    "b1x32k": uniform(1, 32768),
    "b8x2k": uniform(8, 2048),
    "ragged128": Workload(tuple((1, int(length)) for length in RAGGED)),
    "ernie21b": uniform(64, 4096, num_heads=20, num_kv_heads=4),
    "ernie300b_tp8": uniform(128, 8192, num_heads=8, num_kv_heads=1),
    "verify4": uniform(64, 4096, new=4),
}
DECODE_FP8 = in_fp8(DECODE)
PREFILL = uniform(4, 4096, new=4096)
CHUNK = uniform(1, 16384, new=2048)
REFERENCE = {
    **DECODE,
    **DECODE_FP8,
    "shared8k": uniform(64, 8192 + 256, shared=8192),
    "mla_h16": mla(128, 4096, 16),
    "mla_h128": mla(128, 4096, 128),
    "prefill4x4k": PREFILL,
    "chunk2k_of_16k": CHUNK,
    "prefill4x4k_fp8": PREFILL.but(fp8=True),
    "mixed": Workload(CHUNK.seqs + DECODE["b64x4k"].seqs),
}

# Near the reference workloads, so that a heuristic which suits only those would show.
_BASE = uniform(48, 3000)
_DECODE_NEIGHBOURS = {
    "b1x2k": uniform(1, 2048),
    "b3x20k": uniform(3, 20_000),
    "b17x5k": uniform(17, 5000),
    "b512x200": uniform(512, 200),
    **{f"group{group}": _BASE.but(num_heads=8 * group) for group in (1, 2, 7, 16)},
    "dim64": _BASE.but(head_dim=64),
    "dim96": _BASE.but(head_dim=96),
    "dim256": _BASE.but(head_dim=256, num_heads=16, num_kv_heads=4),
    "dim192_128": _BASE.but(head_dim=192, narrow_v=128),
    "dim512": _BASE.but(head_dim=512, num_kv_heads=4),
    "block16": _BASE.but(block_size=16),
    "block48": _BASE.but(block_size=48),
    "fp16": _BASE.but(dtype="float16"),
    "window1k": _BASE.but(window_left=1023),
    "verify8": uniform(48, 3000, new=8),
    "shared2k": uniform(24, 2048 + 500, shared=2048),
    "mla_h64": mla(48, 3000, 64),
}
_PREFILL = uniform(3, 3000, new=3000)
NEIGHBOURS = {
    **_DECODE_NEIGHBOURS,
    **in_fp8(_DECODE_NEIGHBOURS),
    "prefill32x300": uniform(32, 300, new=300),
    "chunk128_of_8k": uniform(4, 8192, new=128),
    "prefill_group1": _PREFILL.but(num_heads=16, num_kv_heads=16),
    "prefill_group7": _PREFILL.but(num_heads=28, num_kv_heads=4),
    "prefill_dim64": _PREFILL.but(head_dim=64),
    "prefill_dim256": _PREFILL.but(head_dim=256, num_heads=16, num_kv_heads=4),
    "prefill_dim512": _PREFILL.but(head_dim=512, num_kv_heads=4),
    "prefill_block16": _PREFILL.but(block_size=16),
    "prefill_fp16": _PREFILL.but(dtype="float16"),
    "prefill_window1k": _PREFILL.but(window_left=1023),
}


def prompts(lengths, **shape):
    return Workload(tuple((int(length), int(length)) for length in lengths), **shape)


# The head shapes of gpt-oss, MiMo, Qwen3.5 and Gemma.
_DIM64 = dict(num_heads=64, head_dim=64)
_DIM192 = dict(head_dim=192, narrow_v=128)
_DIM256 = dict(num_heads=16, num_kv_heads=2, head_dim=256)
_DIM256_WINDOW = dict(num_heads=16, head_dim=256, block_size=32, window_left=1023)
_SHORT = np.random.default_rng(0).lognormal(5.5, 1, 24).clip(8, 2048)
_TURNS = (300, 100_000), (1500, 60_000), (40, 30_000), (200, 120_000)


def _named(*names):
    return {name: (REFERENCE | NEIGHBOURS)[name] for name in names}


RIVAL_DECODE = {
    **_named("b64x4k", "b8x2k", "b1x2k", "verify8"),
    "d64_b64x8k": uniform(64, 8192, **_DIM64),
    "d64_b64_window128": uniform(64, 8192, window_left=127, **_DIM64),
    "d256_b64x8k": uniform(64, 8192, **_DIM256),
    "d192_128_b64x4k": uniform(64, 4096, num_heads=64, num_kv_heads=4, **_DIM192),
}
RIVAL_PREFILL = {
    **_named("prefill4x4k", "prefill32x300", "chunk2k_of_16k", "mixed"),
    "prefill4x4k_block16": PREFILL.but(block_size=16),
    "prefill4x4k_block128": PREFILL.but(block_size=128),
    "prefill1x16k": prompts([16384]),
    "prefill_short_ragged": prompts(_SHORT),
    "agent_turns": Workload(_TURNS),
    "d64_prefill2x8k": prompts([8192] * 2, **_DIM64),
    "d64_prefill_window128": prompts([16384], window_left=127, **_DIM64),
    "d256_prefill2x8k": prompts([8192] * 2, **_DIM256),
    "d256_prefill_window1k": prompts([16384], **_DIM256_WINDOW),
    "d192_128_prefill2x8k": prompts([8192] * 2, num_heads=16, num_kv_heads=16, **_DIM192),
}
RIVAL_MLA = {
    **_named("mla_h16", "mla_h128"),
    "mla_h64_b128x4k": mla(128, 4096, 64),
    "mla_h128_mtp": mla(128, 4096, 128, new=2),
    "mla_h128_b8x9k": mla(8, 9000, 128),
    "mla_h16_b1x64k": mla(1, 65536, 16),
}
_RIVAL_ALL = RIVAL_DECODE | RIVAL_PREFILL | RIVAL_MLA
_ALSO_IN_FP8 = "verify8", "d64_b64x8k", "prefill4x4k", "d256_prefill2x8k", "mla_h16", "mla_h128"
RIVAL_FP8 = in_fp8({name: _RIVAL_ALL[name] for name in _ALSO_IN_FP8})

_NAMED = _RIVAL_ALL | RIVAL_FP8
RIVAL_OTHERS = {name: work for name, work in REFERENCE.items() if name not in _NAMED}

WITH_SINKS = {name: work for name, work in _RIVAL_ALL.items() if name.startswith("d64_")}
_KINDS = {
    "decode": _BASE,
    "verify": NEIGHBOURS["verify8"],
    "chunk": NEIGHBOURS["chunk128_of_8k"],
    "prefill": _PREFILL,
}
PADDED = {  # a head size without a kernel, and the next that has one
    f"{kind}_dim{dim}": (work.but(head_dim=dim), work.but(head_dim=kernel_dim))
    for kind, work in (_KINDS | in_fp8(_KINDS)).items()
    for dim, kernel_dim in [(40, 64), (80, 96), (120, 128), (248, 256)]
}


def random_workload(seed):
    """A ragged bfloat16 batch of any kind and head shape, and a name that describes it."""
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    def lengths(most_seqs, longest_median):
        count, median = np.exp(rng.uniform(np.log([1, 128]), np.log([most_seqs, longest_median])))
        return rng.lognormal(np.log(median), 0.6, round(count)).clip(16).astype(int).tolist()

    new_tokens, chunk = pick(2, 4, 8), pick(64, 256, 1024)
    kinds = {
        "decode": [(1, n) for n in lengths(128, 8192)],
        "verify": [(new_tokens, n) for n in lengths(64, 8192)],
        "prefill": [(n, n) for n in lengths(8, 4096)],
        "chunks": [(chunk, chunk + n) for n in lengths(4, 16384)],
    }
    kinds["mixed"] = kinds["chunks"] + kinds["decode"]
    kind, num_kv_heads = pick(*kinds), pick(1, 2, 4, 8)
    w = Workload(
        tuple(kinds[kind]),
        num_heads=num_kv_heads * pick(1, 2, 4, 5, 7, 8, 12, 16),
        num_kv_heads=num_kv_heads,
        head_dim=pick(64, 96, 128, 128, 256),
        block_size=pick(16, 32, 64, 128, 256),
        window_left=pick(-1, -1, -1, 1023),
    )
    mean = sum(length for _, length in w.seqs) // len(w.seqs)
    heads = f"{w.num_heads}/{num_kv_heads}x{w.head_dim}"
    window = "_window1k" if w.window_left >= 0 else ""
    return f"{kind}{len(w.seqs)}x{mean}_{heads}_block{w.block_size}{window}", w


RANDOM = dict(map(random_workload, range(100)))
RANDOM_FP8 = in_fp8(RANDOM)
