"""Reading a Hugging Face config.json. What would change the result unseen is refused."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from runner.config.schema import ModelShape, check_ranges
from runner.errors import RunnerError
from runner.files.fields import Fields
from runner.files.json_stream import line_of_key, read_object
from runner.models.rope import rope_frequencies

_T = TypeVar("_T")
# What transformers assumes for a key that a file of this model type leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": {"max_position_embeddings": 32768},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128},
    "ernie4_5": {
        "max_position_embeddings": 131072,
        "head_dim": 128,
        "num_key_value_heads": 2,
        "rope_theta": 5e5,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    },
}
_INTERLEAVED_FAMILIES = ("ernie4_5", "deepseek_v", "cohere", "kimi", "helium")
_INTERLEAVED_TYPES = ("glm", "glm4")  # but not glm4_moe
_UNIMPLEMENTED = {
    "attn_logit_softcapping": "capped attention logits",
    "attention_chunk_size": "chunked local attention",
    "dual_chunk_attention_config": "dual chunk attention",
    "attention_window_size": "sliding windows",
    "attention_multiplier": "another scale of the attention logits",
    "query_pre_attn_scalar": "another scale of the attention logits",
    "clip_qkv": "clipped queries, keys and values",
    "use_bidirectional_attention": "attention to later tokens",
    "alibi": "ALiBi",
    "index_topk": "sparse attention",
    "index_topk_blocks": "sparse attention",
    "keep_window_size": "sparse attention",
    "num_random_blocks": "sparse attention",
    "block_configs": "layers of different shapes",
    "num_key_value_heads_per_layer": "layers of different shapes",
    "num_kv_shared_layers": "layers that share a cache",
    "cross_attention_layers": "cross-attention",
    "is_encoder_decoder": "cross-attention",
    "multi_query": "Falcon's way of counting KV heads",
    "new_decoder_architecture": "Falcon's way of counting KV heads",
    "full_attention_interval": "layers without full attention",
    "attn_type_list": "layers without full attention",
    "linear_attn_config": "layers without full attention",
    "mamba_d_state": "state-space layers",
    "conv_l_cache": "convolution layers",
    "attn_layer_period": "layers without attention",
    "hybrid_override_pattern": "layers without attention",
    "no_rope_layers": "layers without RoPE",
    "rope_interleaved": "a RoPE style that differs from the model type's",
}
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """What a dense decoder needs besides its shape."""

    hidden_size: int
    intermediate_size: int
    vocab_size: int
    max_position: int
    norm_eps: float
    tied_embeddings: bool
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool


def read_config(path: Path) -> Fields:
    """The language model's fields; those in `text_config` take precedence over outer ones."""
    outer = Fields(read_object(path), str(path))
    values = outer.as_dict()
    if "text_config" in outer:
        values |= outer.child("text_config").as_dict()
    kind = Fields(values, str(path)).keyword("model_type", "")
    return Fields(_DEFAULTS.get(kind, {}) | values, str(path))


def _naming_the_line(read: Callable[[Fields], _T]) -> Callable[[Fields], _T]:
    """An error that starts with a key gets the line on which the file has that key."""

    @wraps(read)
    def read_with_lines(config: Fields) -> _T:
        try:
            return read(config)
        except RunnerError as error:
            cause = str(error).removeprefix(f"{config.where}: ")
            key = re.split(r"[ =\[]", cause, maxsplit=1)[0].rpartition(".")[2]
            line = line_of_key(Path(config.where), key, preferably_after="text_config")
            if line is None or cause.endswith("is missing"):
                raise
            raise RunnerError(f"{config.where}:{line}: {cause}") from error

    return read_with_lines


@_naming_the_line
def model_shape(config: Fields) -> ModelShape:
    _refuse_other_attention(config)
    num_heads = config.integer("num_attention_heads")
    rope = _rope_options(config)
    if "kv_lora_rank" in config:
        v_head_dim, rotary_dim = config.integer("kv_lora_rank"), config.integer("qk_rope_head_dim")
        num_kv_heads, head_dim = 1, v_head_dim + rotary_dim
    else:
        num_kv_heads = config.integer("num_key_value_heads", num_heads)
        v_head_dim, head_dim = None, _head_dim(config, num_heads)
        rotary_dim = _rotary_dim(config, rope, head_dim)
    kind = config.keyword("model_type", "")
    interleaved = kind in _INTERLEAVED_TYPES or kind.startswith(_INTERLEAVED_FAMILIES)
    theta = config.positive(_first_of(config, "rope_theta", "rotary_emb_base"), 1e4)
    shape = ModelShape(
        num_layers=config.integer("num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        v_head_dim=v_head_dim,
        rotary_dim=rotary_dim,
        rope_style="interleaved" if config.flag("rope_interleave", interleaved) else "neox",
        rope_theta=rope.positive("rope_theta", theta),
        rope_scaling=rope.as_dict() or None,
    )
    try:
        check_ranges(shape)
    except RunnerError as error:
        raise config.error(str(error)) from error
    rope_frequencies(shape, config.where)
    return shape


@_naming_the_line
def decoder_config(config: Fields) -> DecoderConfig:
    kind = config.keyword("model_type")
    if kind not in _DEFAULTS or any(config.is_set(key) for key in _EXPERT_KEYS):
        raise config.error(
            f"model_type is {kind!r}, but task=generate runs dense models of type "
            f"{', '.join(_DEFAULTS)}; task=replay takes any shape"
        )
    if "quantization_config" in config:
        raise config.error("quantization_config is set, but quantised weights are not implemented")
    if (activation := config.keyword("hidden_act", "silu")) not in ("silu", "swish"):
        raise config.error(f"hidden_act {activation!r} is not implemented, only silu")
    attention_bias = config.flag("use_bias" if kind == "ernie4_5" else "attention_bias")
    return DecoderConfig(
        hidden_size=config.integer("hidden_size"),
        intermediate_size=config.integer("intermediate_size"),
        vocab_size=config.integer("vocab_size"),
        max_position=config.integer("max_position_embeddings"),
        norm_eps=config.positive("rms_norm_eps", 1e-6),
        tied_embeddings=config.flag("tie_word_embeddings"),
        qk_norm=kind == "qwen3",
        qkv_bias=attention_bias or kind == "qwen2",
        output_bias=attention_bias and kind != "qwen2",
        mlp_bias=config.flag("use_bias" if kind == "ernie4_5" else "mlp_bias"),
    )


def stop_tokens(config: Fields) -> frozenset[int]:
    if "eos_token_id" not in config:
        return frozenset()
    if isinstance(config.raw("eos_token_id"), list):
        return frozenset(config.integers("eos_token_id", np.int32).tolist())
    return frozenset([config.integer("eos_token_id", minimum=0)])


def _first_of(config: Fields, *keys: str) -> str:
    """Model families have different names for one setting."""
    return next((key for key in keys if key in config), keys[0])


def _head_dim(config: Fields, num_heads: int) -> int:
    if (key := _first_of(config, "head_dim", "kv_channels", "dim_head")) in config:
        head_dim = config.integer(key)
    else:
        head_dim, rest = divmod(config.integer("hidden_size"), num_heads)
        if rest:
            raise config.error("hidden_size is no multiple of num_attention_heads; give head_dim")
    if config.integer("v_head_dim", head_dim) != head_dim:
        raise config.error("v_head_dim differs from head_dim, which is implemented only for MLA")
    return head_dim


def _rotary_dim(config: Fields, rope: Fields, head_dim: int) -> int:
    share = config.positive(_first_of(config, "partial_rotary_factor", "rotary_pct"), 1)
    share = rope.positive("partial_rotary_factor", share)
    return config.integer("rotary_dim", int(head_dim * min(share, 2)))


def _rope_options(config: Fields) -> Fields:
    """Transformers 5 writes rope_parameters; earlier releases wrote rope_scaling."""
    values: dict[str, Any] = {}
    for key in ("rope_parameters", "rope_scaling"):
        if key in config:
            part = config.child(key).as_dict()
            if "type" in part:
                part.setdefault("rope_type", part.pop("type"))
            values |= part
    if Fields(values, config.where).keyword("rope_type", "default") == "yarn":
        length = config.integer("max_position_embeddings")
        values.setdefault("original_max_position_embeddings", length)
    return Fields(values, config.where)


def _refuse_other_attention(config: Fields) -> None:
    found = {key: what for key, what in _UNIMPLEMENTED.items() if config.is_set(key)}
    if "layer_types" in config and set(config.labels("layer_types")) != {"full_attention"}:
        found["layer_types"] = "layers without full attention"
    if config.keyword("position_embedding_type", "rope") not in ("rope", "rotary"):
        found["position_embedding_type"] = "positions other than RoPE"
    if not config.flag("is_causal", True):
        raise config.error("is_causal is false, but the runner implements only causal models")
    # Qwen's files name a window that stays off until use_sliding_window is set.
    qwen = config.keyword("model_type", "").startswith("qwen")
    if config.is_set("sliding_window") and config.flag("use_sliding_window", not qwen):
        found["sliding_window"] = "sliding windows"
    for key, what in found.items():
        raise config.error(f"{key} is set, but the runner does not implement {what}")
