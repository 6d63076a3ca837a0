"""What each kind of device can do, known without its library or a card."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The limits of one kind of device."""

    model_dtypes: tuple[str, ...]  # of q, k, v and the output
    mixed_dtypes: bool = False  # a float cache may differ from the model dtype
    block_sizes: tuple[int, ...] = (16, 32, 64, 128, 256)
    head_dims: tuple[int, ...] = (64, 96, 128, 256)
    fp8: bool = True
    mla: bool = True
    graphs: bool = False  # calls can be captured and replayed
    frameworks: tuple[str, ...] = ("paddle",)  # whose tensors can be there
    deterministic: bool = True
    move_tokens: bool = True
    peer_writes: bool = True  # a process can write into another's cache
    # What an engine may do there. The ops cannot tell, so it is for the engine to refuse.
    prefix_caching: bool = True
    speculative_decoding: bool = True
    chunked_prefill_with_images: bool = True

    def cache_dtypes(self, model_dtype: str) -> tuple[str, ...]:
        """The cache dtypes that go with a model dtype; uint8 is block-wise FP8."""
        if model_dtype not in self.model_dtypes:
            return ()
        floats = self.model_dtypes if self.mixed_dtypes else (model_dtype,)
        return (*floats, "uint8") if self.fp8 else floats


_TABLE = {
    "cpu": Capabilities(
        model_dtypes=("bfloat16", "float16", "float32"),
        mixed_dtypes=True,
        frameworks=("paddle", "torch", "numpy"),
    ),
    "cuda": Capabilities(
        model_dtypes=("bfloat16", "float16"), graphs=True, frameworks=("paddle", "torch")
    ),
    "xpu": Capabilities(
        model_dtypes=("bfloat16", "float16", "float32"),
        mixed_dtypes=True,
        deterministic=False,
        move_tokens=False,
        peer_writes=False,
    ),
    # The block size and the last three are FastDeploy's limits on these cards.
    "iluvatar": Capabilities(
        model_dtypes=("bfloat16", "float16"),
        block_sizes=(16,),
        mla=False,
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
