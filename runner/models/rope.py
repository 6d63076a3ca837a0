"""RoPE tables, with the frequency scalings of the models that we run."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from runner.config.schema import ModelShape
from runner.files.fields import Fields

Frequencies = NDArray[np.float64]
# Keys that config.json keeps beside the scaling's own.
_SHARED_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor")
_ORIGINAL = "original_max_position_embeddings"


def cos_sin_table(shape: ModelShape, max_position: int) -> NDArray[np.float32]:
    """`[max_position, rotary_dim]`: cosines, then sines."""
    frequencies, gain = rope_frequencies(shape)
    # Rounded to float32 as in training, where the product's rounding is part of the model.
    angles = np.outer(np.arange(max_position, dtype=np.float32), frequencies.astype(np.float32))
    table = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
    table *= np.float32(gain)
    return table


def rope_frequencies(
    shape: ModelShape, where: str = "model.rope_scaling"
) -> tuple[Frequencies, float]:
    """Radians per position for each pair of columns, and a factor on cosines and sines."""
    rotary_dim = shape.rotary_dim or shape.head_dim
    plain = shape.rope_theta ** -(np.arange(0, rotary_dim, 2, dtype=np.float64) / rotary_dim)
    options = Fields(shape.rope_scaling or {}, where)
    kind = options.keyword("rope_type", options.raw("type", "default"))
    if kind not in _SCALINGS:
        raise options.error(f"RoPE type {kind!r} is not implemented, only {', '.join(_SCALINGS)}")
    scale, keys = _SCALINGS[kind]
    if unknown := [key for key in options if key not in (*keys, *_SHARED_KEYS)]:
        raise options.error(f"{unknown[0]!r} is not implemented for RoPE type {kind}")
    return scale(plain, options, shape.rope_theta)


def _llama3(plain: Frequencies, options: Fields, theta: float) -> tuple[Frequencies, float]:
    low, high = options.positive("low_freq_factor"), options.positive("high_freq_factor")
    if high <= low:
        raise options.error("high_freq_factor must be above low_freq_factor")
    turns = plain * options.integer(_ORIGINAL) / math.tau
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return plain * (kept + (1 - kept) / options.positive("factor")), 1.0


def _yarn(plain: Frequencies, options: Fields, theta: float) -> tuple[Frequencies, float]:
    factor, length = options.positive("factor"), options.integer(_ORIGINAL)

    def pair_that_turns(times: float) -> float:
        return len(plain) * math.log(length / (times * math.tau)) / math.log(theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = pair_that_turns(options.positive("beta_fast", 32))
    last = pair_that_turns(options.positive("beta_slow", 1))
    if options.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowed = np.clip((np.arange(len(plain)) - first) / max(last - first, 1e-3), 0, 1)
    usual = gain(1)
    if options.raw("mscale", 0) and options.raw("mscale_all_dim", 0):
        usual = gain(options.positive("mscale")) / gain(options.positive("mscale_all_dim"))
    return plain * (1 - slowed + slowed / factor), options.positive("attention_factor", usual)


_Scaling = Callable[[Frequencies, Fields, float], tuple[Frequencies, float]]
_YARN_KEYS = ("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "attention_factor")
_SCALINGS: dict[str, tuple[_Scaling, tuple[str, ...]]] = {
    "default": (lambda plain, options, theta: (plain, 1.0), ()),
    "linear": (
        lambda plain, options, theta: (plain / options.positive("factor"), 1.0),
        ("factor",),
    ),
    "llama3": (_llama3, ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL)),
    "yarn": (_yarn, ("factor", _ORIGINAL, *_YARN_KEYS)),
}
