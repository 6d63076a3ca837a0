"""`write_cache`. A bad slot or position raises before anything is written."""

import numpy as np
import paddle

from fd_ops.backends.composed.cache import Paged
from fd_ops.backends.composed.sequences import first
from fd_ops.backends.composed.tensors import Integers, download, overwrite, put, take
from fd_ops.backends.direct import Tensors
from fd_ops.runtime.formats import MLA_HEAD_DIM
from fd_ops.runtime.frameworks import Tensor


def _rotate(x: Tensor, cos_sin: Tensor, interleaved: bool, last: bool) -> Tensor:
    """`cos_sin` is `[tokens, 1, rotary_dim]`. That many columns turn: the first, or the `last`."""
    width = cos_sin.shape[-1]
    start = x.shape[-1] - width if last else 0
    turned = x[..., start : start + width]
    cos, sin = cos_sin.chunk(2, axis=-1)
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    pair = [a * cos - b * sin, b * cos + a * sin]
    turned = paddle.stack(pair, axis=-1 if interleaved else -2).flatten(-2)
    parts = [x[..., :start], turned] if last else [turned, x[..., width:]]
    return turned if width == x.shape[-1] else paddle.concat(parts, axis=-1)


def write_cache(tensors: Tensors, interleaved: bool, slots: Integers) -> None:
    """`tensors` are in the order of csrc/core/arguments.cc; their slots are ignored."""
    k, v, k_cache, v_cache, k_scale, v_scale, _, q, positions, cos_sin = tensors
    num_slots = k_cache.shape[0] * k_cache.shape[2]
    if (i := first((slots < -1) | (slots >= num_slots))) is not None:
        raise ValueError(f"slots[{i}] must be -1 or a slot below {num_slots}, got {slots[i]}")
    live = np.flatnonzero(slots >= 0)
    if not len(live):
        return
    keys = take(k.clone(), live)
    if cos_sin is not None:
        angles = take(cos_sin, _checked_positions(positions, live, cos_sin.shape[0])[:, None])
        mla = k.shape[-1] == MLA_HEAD_DIM
        keys = _rotate(keys, angles, interleaved, last=mla)
        if q is not None:
            queries = q.clone()  # which is contiguous
            put(queries, live, _rotate(take(queries, live), angles, interleaved, last=mla))
            overwrite(q, queries)
    Paged(k_cache, k_scale).write(slots[live], keys, k.dtype)
    if v is not None:
        Paged(v_cache, v_scale).write(slots[live], take(v.clone(), live), k.dtype)


def _checked_positions(tensor: Tensor, live: Integers, limit: int) -> Integers:
    positions = download(tensor)[live]
    if (i := first((positions < 0) | (positions >= limit))) is not None:
        raise ValueError(
            f"positions[{live[i]}] must be a row of cos_sin, from 0 to {limit - 1}, "
            f"got {positions[i]}"
        )
    return positions
