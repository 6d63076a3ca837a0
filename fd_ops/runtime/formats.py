"""The formats in which a cache can store its keys and values."""

from __future__ import annotations

from dataclasses import dataclass

MLA_HEAD_DIM = 576  # a key of this size is MLA's latent, which holds the value too
MLA_VALUE_DIM = 512


@dataclass(frozen=True)
class CacheFormat:
    """How a row, the key or value of one token and head, is stored.

    The ops take a format, or its name, as `cache_format=`. Get a format with `named` or `of_dtype`:
    the kernels serve no others.

    - "fp32", "fp16" and "bf16" store floats.
    - "block_wise_fp8" stores a row as E4M3 codes and one scale.
    - "int8", "k8v4" (8 bits for keys, 4 for values) and "int4" rotate a row, which evens out its
      channels, and store it as integers and one scale. An 8-bit row needs a head size that is a
      multiple of 16, and a 4-bit row a multiple of 32. Of these, MLA can use only "int8".

    Attributes:
        name: what `cache_format=` and the runner's `cache=` call it.
        dtype: the dtype of the cache's tensors.
        scaled: each row has a scale, in `k_scale` and `v_scale`.
        alias: another dtype that the tensors may have, with the same bits.
        rotated: it is one of the integer formats. They all keep their bytes in int8 tensors, so
            a call that names no format is refused.
        k_packing: the values in one element of `k_cache`: 2 for 4 bits. The tensor's last axis is
            `head_dim // k_packing`.
        v_packing: the same for `v_cache`.
    """

    name: str
    dtype: str
    scaled: bool = False
    alias: str | None = None
    rotated: bool = False
    k_packing: int = 1
    v_packing: int = 1

    @classmethod
    def named(cls, name: CacheFormat | str) -> CacheFormat:
        """The format with this name. A `CacheFormat` is returned as it is.

        Raises:
            ValueError: there is no such format. The message lists those that there are.
        """
        return FORMATS[format_number(name) - 1]

    @classmethod
    def of_dtype(cls, dtype: str) -> CacheFormat:
        """The format that a cache of this dtype has when none is named.

        Raises:
            ValueError: no format has this dtype to itself.
        """
        unnamed = [known for known in FORMATS if not known.rotated]
        for known in unnamed:
            if dtype in (known.dtype, known.alias or known.dtype):
                return known
        dtypes = ", ".join(known.dtype for known in unnamed)
        raise ValueError(f"dtype must be one of {dtypes}, got {dtype!r}")


# In the order of FdCacheFormat (csrc/include/fd_ops/types.h).
FORMATS = (
    CacheFormat("fp32", "float32"),
    CacheFormat("fp16", "float16"),
    CacheFormat("bf16", "bfloat16"),
    CacheFormat("block_wise_fp8", "uint8", scaled=True, alias="float8_e4m3fn"),
    CacheFormat("int8", "int8", scaled=True, rotated=True),
    CacheFormat("k8v4", "int8", scaled=True, rotated=True, v_packing=2),
    CacheFormat("int4", "int8", scaled=True, rotated=True, k_packing=2, v_packing=2),
)


def format_number(cache_format: CacheFormat | str) -> int:
    """How the compiled ops are told a format: its row counted from 1. 0 goes by the dtype."""
    for number, known in enumerate(FORMATS, 1):
        # Told apart, because torch.compile cannot compare a format with text.
        if cache_format == (known if isinstance(cache_format, CacheFormat) else known.name):
            return number
    names = ", ".join(known.name for known in FORMATS)
    raise ValueError(f"cache_format must be one of {names}, got {cache_format!r}")


def numbered_format(number: int) -> CacheFormat | None:
    """The format that `format_number` gave this number, if any."""
    return FORMATS[number - 1] if 1 <= number <= len(FORMATS) else None
