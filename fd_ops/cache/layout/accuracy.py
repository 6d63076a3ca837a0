"""What a group's format does to its rows, and finding the layers that it ruins."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fd_ops import reference
from fd_ops.cache.layout.group import LayerGroup
from fd_ops.cache.layout.layout import CacheLayout
from fd_ops.runtime.formats import CacheFormat

# Logits that are off by so much make attention's weights wrong by a factor of 2. The worst layer of
# SmolLM2-135M reaches half of it, in int4.
_RUINED = 0.7


class Sample(NamedTuple):
    """A layer's queries and keys in a short prompt, after RoPE: `[tokens, heads, head_dim]`."""

    q: NDArray[Any]
    k: NDArray[Any]
    scale: float


def as_stored(rows: NDArray[Any], group: LayerGroup, *, values: bool = False) -> NDArray[Any]:
    """Keys, or `values`, as they read back from the group's cache."""
    stored = CacheFormat.named(group.cache_format)
    if group.scale_dtype is None:
        return rows.astype(stored.dtype)
    if not stored.rotated:
        return reference.dequantize(*reference.quantize(rows, group.scale_dtype))
    bits = 8 // (stored.v_packing if values else stored.k_packing)
    data, scales = reference.quantize_integers(rows, bits, group.scale_dtype, values=values)
    return reference.dequantize_integers(data, scales, bits)


def ruined_layers(layout: CacheLayout, samples: Mapping[int, Sample]) -> dict[int, float]:
    """The layers whose logits are far off once their keys are quantised, with that error."""
    errors = {
        layer: _logit_error(sample, group)
        for layer, sample in samples.items()
        if (group := layout.group_of(layer)).quantized and np.isfinite(sample.k).all()
    }
    return {layer: error for layer, error in errors.items() if error > _RUINED}


def _logit_error(sample: Sample, group: LayerGroup) -> float:
    """Its root mean square. The output's error would depend on luck: on which key wins."""
    q, k, scale = sample
    _, num_kv_heads, size = k.shape
    filled = np.pad(k, ((0, 0), (0, 0), (0, group.head_dim - size)))
    off = as_stored(filled, group)[..., :size] - k
    logits = np.einsum("qhgd,khd->qhgk", q.reshape(len(q), num_kv_heads, -1, size), off)
    return scale * float(np.sqrt(logits.var(axis=-1).mean()))  # a shift of all changes nothing


def describe_ruin(layout: CacheLayout, errors: Mapping[int, float]) -> str:
    """The start of a warning about the result of `ruined_layers`."""
    name = CacheFormat.named(layout.group_of(min(errors)).cache_format).name
    return (
        f"{name} ruins the attention of layer{'s' * (len(errors) > 1)} "
        f"{', '.join(map(str, errors))}: on a trial prompt its logits are off by "
        f"{max(errors.values()):.1f}. Keys with a large constant bias, as in Qwen2.5, do that"
    )
