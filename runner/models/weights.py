"""The tensors of a dense decoder: which there must be, and loading them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fd_ops.frameworks import numpy_dtype
from runner.config.schema import ModelShape
from runner.errors import RunnerError, require
from runner.models.hf_config import DecoderConfig

Shapes = dict[str, tuple[int, ...]]
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def weight_shapes(shape: ModelShape, config: DecoderConfig) -> Shapes:
    """Every tensor that the decoder uses, by its name in the checkpoint."""
    hidden, inner = config.hidden_size, config.intermediate_size
    q_width, kv_width = shape.num_heads * shape.head_dim, shape.num_kv_heads * shape.head_dim
    projections = {
        "self_attn.q_proj": (q_width, hidden, config.qkv_bias),
        "self_attn.k_proj": (kv_width, hidden, config.qkv_bias),
        "self_attn.v_proj": (kv_width, hidden, config.qkv_bias),
        "self_attn.o_proj": (hidden, q_width, config.output_bias),
        "mlp.gate_proj": (inner, hidden, config.mlp_bias),
        "mlp.up_proj": (inner, hidden, config.mlp_bias),
        "mlp.down_proj": (hidden, inner, config.mlp_bias),
    }
    layer: Shapes = {f"{n}_layernorm.weight": (hidden,) for n in ("input", "post_attention")}
    if config.qk_norm:
        layer |= {f"self_attn.{n}_norm.weight": (shape.head_dim,) for n in "qk"}
    for name, (outputs, inputs, bias) in projections.items():
        layer[f"{name}.weight"] = (outputs, inputs)
        if bias:
            layer[f"{name}.bias"] = (outputs,)
    shapes: Shapes = {EMBEDDING: (config.vocab_size, hidden), "model.norm.weight": (hidden,)}
    if not config.tied_embeddings:
        shapes[HEAD] = shapes[EMBEDDING]
    for index in range(shape.num_layers):
        shapes |= {f"model.layers.{index}.{name}": dims for name, dims in layer.items()}
    return shapes


def count_parameters(shapes: Shapes) -> int:
    """As loaded: a tied embedding is held a second time as the head."""
    return sum(math.prod(dims) for dims in (shapes | {HEAD: shapes[EMBEDDING]}).values())


def read_weights(files: list[Path], shapes: Shapes) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield exactly `shapes`. Any other tensor is a feature that we would silently leave out."""
    safetensors = require("safetensors")
    numpy_dtype("bfloat16")  # teaches NumPy the name that safetensors asks it for
    missing = set(shapes)
    for path in files:
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                for name in filter(lambda name: not _redundant(name, shapes), file.keys()):
                    _check(path, name, file.get_slice(name), shapes)
                    missing.discard(name)
                    yield name, file.get_tensor(name)
        except (safetensors.SafetensorError, OSError) as error:
            raise RunnerError(f"{path}: cannot be read ({error})") from error
    if missing:
        raise RunnerError(f"{files[0].parent}: the weights lack {min(missing)}")


def _redundant(name: str, shapes: Shapes) -> bool:
    return name.endswith("rotary_emb.inv_freq") or (name == HEAD and HEAD not in shapes)


def _check(path: Path, name: str, stored: Any, shapes: Shapes) -> None:
    if name not in shapes:
        raise RunnerError(f"{path}: holds {name}, which config.json does not account for")
    if tuple(stored.get_shape()) != shapes[name]:
        raise RunnerError(
            f"{path}: {name} is {stored.get_shape()}, but config.json implies {list(shapes[name])}"
        )
    if stored.get_dtype() not in ("F32", "F16", "BF16"):
        raise RunnerError(f"{path}: {name} is {stored.get_dtype()}; only floats are implemented")
