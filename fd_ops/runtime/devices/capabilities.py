"""What each kind of device can do, known without its library or a card."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The limits of one kind of device, from `capabilities`.

    The ops cannot tell what an engine uses them for, so it is for the engine to respect the last
    three.

    Attributes:
        model_dtypes: the dtypes that q, k, v and the output can have.
        mixed_dtypes: a cache of floats may have another dtype than the model.
        block_sizes: how many tokens a block can hold.
        head_dims: the sizes that a head can have, MLA aside.
        fp8: a cache can be "block_wise_fp8".
        integer_formats: a cache can be "int8", "k8v4" or "int4".
        mla: a cache can hold MLA's latent vectors, with no V.
        narrow_values: V's head size may be smaller than K's.
        merge_attention: `merge_attention` runs there.
        sparse: `select_tokens` and `sparse_attention` run there.
        graphs: calls can be captured and replayed.
        frameworks: whose tensors can be on the device.
        deterministic: `attention` takes `deterministic=True`.
        move_tokens: `move_tokens` runs there.
        peer_writes: a process can write into another's cache.
        prefix_caching: sequences may share cached blocks.
        speculative_decoding: a step may check drafted tokens.
        chunked_prefill_with_images: a prompt with images may be cut into chunks.
    """

    model_dtypes: tuple[str, ...]
    mixed_dtypes: bool = False
    block_sizes: tuple[int, ...] = (16, 32, 64, 128, 256)
    head_dims: tuple[int, ...] = (64, 96, 128, 256)
    fp8: bool = True
    integer_formats: bool = False
    mla: bool = True
    narrow_values: bool = True
    merge_attention: bool = True
    sparse: bool = False
    graphs: bool = False
    frameworks: tuple[str, ...] = ("paddle",)
    deterministic: bool = True
    move_tokens: bool = True
    peer_writes: bool = True
    prefix_caching: bool = True
    speculative_decoding: bool = True
    chunked_prefill_with_images: bool = True

    def cache_dtypes(self, model_dtype: str) -> tuple[str, ...]:
        """The cache dtypes that go with a model dtype; uint8 is block-wise FP8.

        The integer formats go by name and not by dtype: see `integer_formats`.
        """
        if model_dtype not in self.model_dtypes:
            return ()
        floats = self.model_dtypes if self.mixed_dtypes else (model_dtype,)
        return (*floats, "uint8") if self.fp8 else floats


_BLOCK_SIZES = tuple(range(16, 257, 16))
_HEAD_DIMS = (*range(32, 257, 8), 512)

_TABLE = {
    "cpu": Capabilities(
        model_dtypes=("bfloat16", "float16", "float32"),
        mixed_dtypes=True,
        block_sizes=_BLOCK_SIZES,
        head_dims=_HEAD_DIMS,
        sparse=True,
        integer_formats=True,
        frameworks=("paddle", "torch", "numpy"),
    ),
    "cuda": Capabilities(
        model_dtypes=("bfloat16", "float16"),
        block_sizes=_BLOCK_SIZES,
        head_dims=_HEAD_DIMS,
        integer_formats=True,
        graphs=True,
        sparse=True,
        frameworks=("paddle", "torch"),
    ),
    "xpu": Capabilities(
        model_dtypes=("bfloat16", "float16", "float32"),
        mixed_dtypes=True,
        block_sizes=_BLOCK_SIZES,
        head_dims=_HEAD_DIMS,
        deterministic=False,
        move_tokens=False,
        peer_writes=False,
    ),
    # The block size and the last three are FastDeploy's limits on these cards.
    "iluvatar": Capabilities(
        model_dtypes=("bfloat16", "float16"),
        block_sizes=(16,),
        mla=False,
        narrow_values=False,
        merge_attention=False,
        move_tokens=False,
        prefix_caching=False,
        speculative_decoding=False,
        chunked_prefill_with_images=False,
    ),
}


def capabilities(kind: str) -> Capabilities:
    """The limits of a kind of device."""
    if kind not in _TABLE:
        raise ValueError(f"the device must be one of {', '.join(_TABLE)}, got {kind!r}")
    return _TABLE[kind]
