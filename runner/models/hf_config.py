"""Reading a Hugging Face config.json. What would change the result unseen is refused."""

from pathlib import Path
from typing import Any

from msgspec import Struct, field, structs

from runner.config.schema import ModelShape, check_ranges
from runner.errors import blaming
from runner.files.objects import Object, read_object
from runner.files.records import Count, Positive, convert, keyword, plain
from runner.models.rope import rope_frequencies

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


# Model families have different names for one setting. The first that a file has counts.
_NAMES = {
    "head_dim": ("head_dim", "kv_channels", "dim_head"),
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
}


class _Kind(Struct):
    layer_types: tuple[str, ...] = ("full_attention",)
    position_embedding_type: str = "rope"
    is_causal: bool = True


class _Attention(Struct):
    num_hidden_layers: Count
    num_attention_heads: Count
    rope_theta: Positive = 1e4
    rope_interleave: bool | None = None
    rope_parameters: Object = field(default_factory=dict)  # from transformers 5 on
    rope_scaling: Object = field(default_factory=dict)


class _Heads(Struct):
    num_key_value_heads: Count | None = None
    hidden_size: Count | None = None
    head_dim: Count | None = None
    v_head_dim: Count | None = None
    rotary_dim: Count | None = None
    partial_rotary_factor: Positive = 1


class _Latent(Struct):
    kv_lora_rank: Count
    qk_rope_head_dim: Count


class DecoderConfig(Struct, frozen=True):
    """What a dense decoder needs besides its shape."""

    hidden_size: Count
    intermediate_size: Count
    vocab_size: Count
    max_position: Count = field(name="max_position_embeddings")
    norm_eps: Positive = field(name="rms_norm_eps", default=1e-6)
    tied_embeddings: bool = field(name="tie_word_embeddings", default=False)
    qkv_bias: bool = field(name="attention_bias", default=False)
    mlp_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False


def read_config(path: Path) -> Object:
    """The language model's values; those in `text_config` take precedence over outer ones.

    What the functions below cannot use of them is a ValueError.
    """
    with blaming(path):
        values = plain(read_object(path))
        values |= convert(values.get("text_config", {}), Object)
        values["model_type"] = keyword(str(values.get("model_type", "")))
        return _DEFAULTS.get(values["model_type"], {}) | values


def model_shape(config: Object) -> ModelShape:
    kind = config["model_type"]
    config = config | {
        k: config[n] for k, names in _NAMES.items() for n in names[::-1] if n in config
    }
    _refuse_other_attention(config)
    keys = convert(config, _Attention)
    rope = _rope_options(config, keys)
    if "kv_lora_rank" in config:
        latent = convert(config, _Latent)
        v_head_dim, rotary_dim = latent.kv_lora_rank, latent.qk_rope_head_dim
        num_kv_heads, head_dim = 1, v_head_dim + rotary_dim
    else:
        heads = convert(config | rope, _Heads)
        num_kv_heads = heads.num_key_value_heads or keys.num_attention_heads
        v_head_dim, head_dim = None, _head_dim(heads, keys.num_attention_heads)
        rotary_dim = heads.rotary_dim or int(head_dim * min(heads.partial_rotary_factor, 2))
    interleaved = keys.rope_interleave
    if interleaved is None:
        interleaved = kind in _INTERLEAVED_TYPES or kind.startswith(_INTERLEAVED_FAMILIES)
    shape = ModelShape(
        num_layers=keys.num_hidden_layers,
        num_heads=keys.num_attention_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        v_head_dim=v_head_dim,
        rotary_dim=rotary_dim,
        rope_style="interleaved" if interleaved else "neox",
        rope_theta=convert(config | rope, _Attention).rope_theta,
        rope_scaling=rope or None,
    )
    check_ranges(shape)
    rope_frequencies(shape)
    return shape


def decoder_config(config: Object) -> DecoderConfig:
    kind = config["model_type"]
    if kind not in _DEFAULTS or any(_is_set(config, key) for key in _EXPERT_KEYS):
        raise ValueError(
            f"model_type is {kind!r}, but task=generate runs dense models of type "
            f"{', '.join(_DEFAULTS)}; task=replay takes any shape"
        )
    if "quantization_config" in config:
        raise ValueError("quantization_config is set, but quantised weights are not implemented")
    if (activation := keyword(str(config.get("hidden_act", "silu")))) not in ("silu", "swish"):
        raise ValueError(f"hidden_act {activation!r} is not implemented, only silu")
    if kind == "ernie4_5":
        config = config | dict.fromkeys(("attention_bias", "mlp_bias"), config.get("use_bias", 0))
    stated = convert(config, DecoderConfig)
    return structs.replace(
        stated,
        qk_norm=kind == "qwen3",
        qkv_bias=stated.qkv_bias or kind == "qwen2",
        output_bias=stated.qkv_bias and kind != "qwen2",
    )


def _is_set(config: Object, key: str) -> bool:
    return bool(value := config.get(key)) and str(value).lower() not in ("false", "0")


def _head_dim(heads: _Heads, num_heads: int) -> int:
    head_dim, rest = divmod(heads.hidden_size or 0, num_heads)
    if heads.head_dim is None and (rest or not head_dim):
        raise ValueError("hidden_size is no multiple of num_attention_heads; give head_dim")
    head_dim = heads.head_dim or head_dim
    if heads.v_head_dim not in (None, head_dim):
        raise ValueError("v_head_dim differs from head_dim, which is implemented only for MLA")
    return head_dim


def _rope_options(config: Object, keys: _Attention) -> Object:
    options: Object = {}
    for part in map(dict, (keys.rope_parameters, keys.rope_scaling)):
        if "type" in part:
            part.setdefault("rope_type", part.pop("type"))
        options |= part
    if keyword(str(options.get("rope_type"))) == "yarn":
        length = config.get("max_position_embeddings")
        options.setdefault("original_max_position_embeddings", length)
    return options


def _refuse_other_attention(config: Object) -> None:
    found = {key: what for key, what in _UNIMPLEMENTED.items() if _is_set(config, key)}
    keys = convert(config, _Kind)
    if set(keys.layer_types) != {"full_attention"}:
        found["layer_types"] = "layers without full attention"
    if keyword(keys.position_embedding_type) not in ("rope", "rotary"):
        found["position_embedding_type"] = "positions other than RoPE"
    if not keys.is_causal:
        raise ValueError("is_causal is false, but the runner implements only causal models")
    # Qwen's files name a window that stays off until use_sliding_window is set.
    usually = {"use_sliding_window": not config["model_type"].startswith("qwen")}
    if _is_set(config, "sliding_window") and _is_set(usually | config, "use_sliding_window"):
        found["sliding_window"] = "sliding windows"
    for key, what in found.items():
        raise ValueError(f"{key} is set, but the runner does not implement {what}")
