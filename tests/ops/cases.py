"""Descriptions of attention calls: small, hashable, and printed when a test fails."""

import dataclasses
from dataclasses import dataclass

import pytest

MLA_DIM, MLA_V_DIM = 576, 512
HEAD_DIMS = (64, 96, 128, 256, MLA_DIM)
BLOCK_SIZES = (16, 32, 64, 128, 256)
WORTHWHILE_SAVING = 12 << 20  # bytes; CUDA shares no prefix that saves less than 8 MiB


@dataclass(frozen=True)
class Case:
    seqs: tuple = ()  # (new tokens, length) of each sequence
    num_heads: int = 8
    num_kv_heads: int = 2
    head_dim: int = 128
    narrow_v: int | None = None  # V's head size, if it is smaller
    block_size: int = 64
    dtype: str = "bfloat16"
    cache_dtype: str = "bfloat16"
    cache_format: str | None = None  # an integer format, whose cache_dtype is int8
    scale_dtype: str | None = None  # the model dtype
    scale: float | None = None
    causal: bool = True
    window_left: int = -1
    window_right: int = -1
    chunk_size: int | None = None
    sinks: bool = False
    softcap: float = 0.0
    alibi: str | None = None  # "linear" or "sqrt"
    tree: bool = False
    deterministic: bool = False
    padding: int = 0  # query tokens after the last sequence
    spare_columns: int = 2  # of the block table
    shared: tuple = ()  # (sequences, tokens): they have the same leading blocks
    q_gain: float = 1.0
    k_gains: tuple = (0.5, 1.5)  # bounds of each quantised token's log-uniform magnitude
    v_gains: tuple = (0.3, 3.0)
    seed: int = 0

    def but(self, **changes):
        """A copy with changes. MLA has one KV head."""
        case = dataclasses.replace(self, **changes)
        return dataclasses.replace(case, num_kv_heads=1) if case.mla else case

    def worth_sharing(self):
        """A copy with enough KV heads, at the same ratio, for a device to exploit `shared`."""
        tokens = max((len(seqs) - 1) * tokens for seqs, tokens in self.shared)
        saving = max(1, tokens) * self.head_dim * (2 if self.scaled else 4)
        heads = 1 if self.mla else min(-(-WORTHWHILE_SAVING // saving), 16)
        return self.but(num_kv_heads=heads, num_heads=heads * self.num_heads // self.num_kv_heads)

    @property
    def mla(self):
        return self.head_dim == MLA_DIM

    @property
    def scaled(self):
        return self.cache_dtype in ("uint8", "int8")

    @property
    def fp8(self):
        return self.cache_dtype == "uint8"

    @property
    def bits(self):
        """Of K and of V in an integer format."""
        return {"int8": (8, 8), "k8v4": (8, 4), "int4": (4, 4), None: (None, None)}[
            self.cache_format
        ]

    @property
    def v_head_dim(self):
        return MLA_V_DIM if self.mla else self.narrow_v or self.head_dim

    def __repr__(self):
        fields = [f for f in dataclasses.fields(self) if f.name != "seqs"]
        shape = {"num_heads", "num_kv_heads", "head_dim", "block_size"}
        shown = [f.name for f in fields if f.name in shape or getattr(self, f.name) != f.default]
        seqs = self.seqs if len(self.seqs) <= 12 else f"<{len(self.seqs)} sequences>"
        return f"Case(seqs={seqs}, {', '.join(f'{n}={getattr(self, n)!r}' for n in shown)})"


def decode(*lengths):
    return tuple((1, int(length)) for length in lengths)


BF16 = Case()
FORMATS = {
    "bf16": BF16,
    "bf16_fp8": BF16.but(cache_dtype="uint8"),
    "fp16": BF16.but(dtype="float16", cache_dtype="float16"),
    "fp16_fp8": BF16.but(dtype="float16", cache_dtype="uint8"),
    "fp32": BF16.but(dtype="float32", cache_dtype="float32"),
}
FP8 = FORMATS["bf16_fp8"]
INTEGER_FORMATS = {
    name: BF16.but(cache_dtype="int8", cache_format=name) for name in ("int8", "k8v4", "int4")
}

# The kinds of batch for which devices have different kernels, with lengths around tile edges.
BATCHES = {
    "decode": decode(1, 15, 64, 65, 257, 700),
    "draft": ((4, 4), (3, 66), (2, 129), (4, 515), (5, 300)),
    "prefill": ((130, 130), (70, 333)),
    "mixed": ((1, 515), (131, 200), (0, 0), (3, 64), (1, 1), (19, 19), (0, 40), (1, 128)),
}


def each(name, values):
    """Parametrizes `name` over a dict, whose keys become the test ids."""
    return pytest.mark.parametrize(name, list(values.values()), ids=list(values))


every_format = each("base", FORMATS)
bf16_and_fp8 = each("base", {"bf16": BF16, "fp8": FP8})
every_batch = each("seqs", BATCHES)
decode_and_mixed = each("seqs", {name: BATCHES[name] for name in ("decode", "mixed")})
gqa_and_mla = each("head_dim", {"gqa": 128, "mla": MLA_DIM})
