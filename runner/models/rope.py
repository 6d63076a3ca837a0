"""RoPE tables, with the frequency scalings of the models that we run."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from runner.config.schema import ModelShape
from runner.files.records import Count, Positive, convert, keyword, plain

Frequencies = NDArray[np.float64]


def cos_sin_table(shape: ModelShape, max_position: int) -> NDArray[np.float32]:
    """`[max_position, rotary_dim]`: cosines, then sines."""
    frequencies, gain = rope_frequencies(shape)
    # Rounded to float32 as in training, where the product's rounding is part of the model.
    angles = np.outer(np.arange(max_position, dtype=np.float32), frequencies.astype(np.float32))
    table = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
    table *= np.float32(gain)
    return table


def rope_frequencies(shape: ModelShape) -> tuple[Frequencies, float]:
    """Radians per position for each pair of columns, and a factor on cosines and sines."""
    rotary_dim = shape.rotary_dim or shape.head_dim
    unscaled = shape.rope_theta ** -(np.arange(0, rotary_dim, 2, dtype=np.float64) / rotary_dim)
    options = plain(shape.rope_scaling or {})
    kind = keyword(str(options.get("rope_type", options.get("type", "default"))))
    if kind not in _SCALINGS:
        raise ValueError(f"RoPE type {kind!r} is not implemented, only {', '.join(_SCALINGS)}")
    known = ("rope_type", "type", "rope_theta", "partial_rotary_factor")
    if unknown := [k for k in options if k not in (*known, *_SCALINGS[kind].__struct_fields__)]:
        raise ValueError(f"{unknown[0]!r} is not implemented for RoPE type {kind}")
    return convert(options, _SCALINGS[kind]).scale(unscaled, shape.rope_theta)


class _Scaling(Struct):
    def scale(self, unscaled: Frequencies, theta: float) -> tuple[Frequencies, float]:
        return unscaled, 1.0


class _Linear(_Scaling):
    factor: Positive

    def scale(self, unscaled: Frequencies, theta: float) -> tuple[Frequencies, float]:
        return unscaled / self.factor, 1.0


class _Llama3(_Linear):
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Count

    def scale(self, unscaled: Frequencies, theta: float) -> tuple[Frequencies, float]:
        low, high = self.low_freq_factor, self.high_freq_factor
        if high <= low:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        turns = unscaled * self.original_max_position_embeddings / math.tau
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return unscaled * (kept + (1 - kept) / self.factor), 1.0


class _Yarn(_Linear):
    original_max_position_embeddings: Count
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    truncate: bool = True
    mscale: Annotated[float, Meta(ge=0, le=1e9)] = 0
    mscale_all_dim: Annotated[float, Meta(ge=0, le=1e9)] = 0
    attention_factor: Positive | None = None

    def scale(self, unscaled: Frequencies, theta: float) -> tuple[Frequencies, float]:
        pairs, length = len(unscaled), self.original_max_position_embeddings
        first, last = (
            pairs * math.log(length / (turns * math.tau)) / math.log(theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        slowed = np.clip((np.arange(pairs) - first) / max(last - first, 1e-3), 0, 1)
        weights = (self.mscale, self.mscale_all_dim)
        own, shared = (
            1 + 0.1 * weight * math.log(max(self.factor, 1))
            for weight in (weights if all(weights) else (1, 0))
        )
        return unscaled * (1 - slowed + slowed / self.factor), self.attention_factor or own / shared


_SCALINGS: dict[str, type[_Scaling]] = {
    "default": _Scaling,
    "linear": _Linear,
    "llama3": _Llama3,
    "yarn": _Yarn,
}
