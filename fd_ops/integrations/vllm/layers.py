"""What vLLM's attention layers call to write their cache and to attend."""

from typing import Any

import torch
from vllm import envs
from vllm.config import CompilationMode, get_current_vllm_config
from vllm.v1.attention.backend import AttentionImpl, AttentionType, MLAAttentionImpl

from fd_ops.integrations.vllm import pages
from fd_ops.integrations.vllm.step import Arguments, MlaStep, Options, Step
from fd_ops.ops.write import write_cache


class Impl(AttentionImpl[Step]):
    """One layer. vLLM fixes the arguments, of which several only the back end has to check."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        use_alibi_sqrt: bool = False,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = scale, kv_cache_dtype, sinks
        self.options = Options(
            scale=scale,
            deterministic=envs.VLLM_BATCH_INVARIANT,
            window_left=sliding_window - 1 if sliding_window else -1,
            softcap=logits_soft_cap or 0.0,
            alibi_slopes=None if alibi_slopes is None else tuple(map(float, alibi_slopes)),
            use_sqrt_alibi=use_alibi_sqrt,
        )

    def split(self, layer: Any, kv_cache: torch.Tensor) -> Arguments:
        return pages.split(kv_cache, self.head_size, layer.head_size_v)

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        count = slot_mapping.shape[0]
        write_cache(key[:count], value[:count], slots=slot_mapping, **self.split(layer, kv_cache))

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: Step | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet
            return output.zero_()
        count, cache = attn_metadata.num_actual_tokens, self.split(layer, kv_cache)
        # Converted on each call, because weights can be loaded anew at any time.
        sinks = None if self.sinks is None else self.sinks.data.float()
        attn_metadata.attend(self.options, query[:count], cache, out=output[:count], sinks=sinks)
        return output


class MlaImpl(MLAAttentionImpl[MlaStep]):
    """Attends to the latents themselves, in prefill too."""

    supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        sinks: torch.Tensor | None = None,
        **unused: Any,
    ) -> None:
        if sinks is not None:  # vLLM does not ask an MLA back end whether it has them
            raise ValueError("FD_OPS_MLA has no attention sinks")
        if kv_cache_dtype == pages.FP8 and _compiler_writes_latents():
            raise ValueError(
                f"vLLM's fused write of the latents cannot store {pages.FP8}: "
                "set -cc.pass_config.fuse_rope_kvcache_cat_mla=false"
            )
        self.num_heads, self.head_size = num_heads, head_size
        self.scale, self.kv_cache_dtype = scale, kv_cache_dtype
        self.options = Options(scale, envs.VLLM_BATCH_INVARIANT, v_head_dim=kv_lora_rank)

    def split(self, layer: Any, kv_cache: torch.Tensor) -> Arguments:
        return pages.split(kv_cache.unsqueeze(1), self.head_size, 0)

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        *static_quantisation: Any,
    ) -> None:
        if kv_cache.numel():
            latents = torch.cat((kv_c_normed.unsqueeze(1), k_pe), -1)[: slot_mapping.shape[0]]
            write_cache(latents, None, slots=slot_mapping, **self.split(None, kv_cache))

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: MlaStep,
        layer: Any,
    ) -> tuple[torch.Tensor, None]:
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        return attn_metadata.attend(self.options, q, self.split(layer, kv_c_and_k_pe_cache)), None


def _compiler_writes_latents() -> bool:
    """This pass puts vLLM's own kernel in place of `do_kv_cache_update`, and asks no back end."""
    compiler = get_current_vllm_config().compilation_config
    fused: bool = compiler.pass_config.fuse_rope_kvcache_cat_mla
    return fused and compiler.mode == CompilationMode.VLLM_COMPILE
