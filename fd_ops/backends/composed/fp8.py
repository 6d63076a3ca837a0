"""Block-wise FP8 by float32 and int32 arithmetic, by the rule in write_cache.h."""

import ml_dtypes
import numpy as np
import paddle

from fd_ops.backends.composed.tensors import upload
from fd_ops.runtime.frameworks import Tensor

_LARGEST = 448.0
_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def decode(codes: Tensor) -> Tensor:
    """The float32 values of codes of any dtype."""
    flat = paddle.gather(upload(_VALUES, codes), codes.astype("int32").flatten())
    return flat.reshape(codes.shape)


def quantize(
    x: Tensor, scale_dtype: paddle.dtype, model_dtype: paddle.dtype
) -> tuple[Tensor, Tensor]:
    """The codes (int32) and the scales (float32) of the rows of `x`."""
    absmax = x.abs().max(axis=-1, keepdim=True)
    # Tensors, because Paddle divides by a number by multiplying with its reciprocal.
    scales = (absmax / paddle.full_like(absmax, _LARGEST)).clip(min=2.0**-126)
    scales = _round_up(scales, scale_dtype)
    largest = paddle.full_like(scales, paddle.finfo(model_dtype).max)
    scales = paddle.where(scales * _LARGEST > largest, scales.maximum(largest / 256), scales)
    codes = _encode(x * (paddle.ones_like(scales) / scales))
    used = absmax > 0
    return codes * used.astype("int32"), (scales * used.astype("float32")).squeeze(-1)


def _round_up(x: Tensor, dtype: paddle.dtype) -> Tensor:
    if dtype == paddle.float32:
        return x
    if dtype == paddle.bfloat16:
        return _round_mantissa_up(x, 16)
    x = x.clip(max=65504.0)
    subnormal = (x * 2.0**24).ceil() * 2.0**-24
    return paddle.where(x < 2.0**-14, subnormal, _round_mantissa_up(x, 13))


def _round_mantissa_up(x: Tensor, dropped_bits: int) -> Tensor:
    unit = _integer(1 << dropped_bits, x)
    return ((x.view("int32") + unit - _integer(1, x)) // unit * unit).view("float32")


def _encode(x: Tensor) -> Tensor:
    """Adding 2^20 times its own power of two rounds a value to 3 bits of mantissa, ties to even."""
    magnitude = x.abs().clip(max=_LARGEST)
    exponent_unit = _integer(1 << 23, x)
    exponent = magnitude.clip(min=2.0**-6).view("int32") // exponent_unit
    offset = (exponent + _integer(20, x)) * exponent_unit
    steps = (magnitude + offset.view("float32")).view("int32") - offset
    negative = (x.view("int32") < _integer(0, x)).astype("int32")
    return (exponent - _integer(127 - 6, x)) * _integer(8, x) + steps + negative * _integer(128, x)


def _integer(value: int, like: Tensor) -> Tensor:
    """Paddle takes a plain number through float32, which would lose the low bits."""
    return upload(np.array([value], np.int32), like)
