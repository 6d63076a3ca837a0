"""What the two attention back ends declare. vLLM refuses a model that needs anything else."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.kv_cache_interface import AttentionSpec

from fd_ops.integrations.vllm import pages
from fd_ops.integrations.vllm.layers import Impl, MlaImpl
from fd_ops.integrations.vllm.step import Builder, MlaBuilder
from fd_ops.runtime.devices import Capabilities, capabilities, is_built
from fd_ops.runtime.formats import MLA_HEAD_DIM


def _limits() -> Capabilities:
    return capabilities(current_platform.device_type)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class _Paged(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", pages.FP8]

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return list(_limits().block_sizes)

    @classmethod
    def supports_dtype(cls, dtype: torch.dtype) -> bool:
        return _name(dtype) in _limits().model_dtypes

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability is None or capability.major >= 8

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return _limits().deterministic

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        *others: Any,
    ) -> str | None:
        if use_mla != cls.is_mla():
            return f"select {'FD_OPS_MLA' if use_mla else 'FD_OPS'} for this model"
        if current_platform.is_rocm() or not is_built(current_platform.device_type):
            return f"fd-ops was not built for this device ({current_platform.device_name})"
        stored = _limits().cache_dtypes(_name(dtype))
        if kv_cache_dtype in ("float16", "bfloat16") and kv_cache_dtype not in stored:
            return f"a {kv_cache_dtype} cache needs a model of that dtype"
        if kv_cache_dtype in ("fp8", "fp8_e4m3", "fp8_e5m2"):
            return f"fd-ops has a scale for each token: use --kv-cache-dtype {pages.FP8}"
        return None

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        if not spec.kv_quant_mode.is_per_token_head:
            return spec
        row_bytes = pages.fp8_row_bytes(spec.head_size, spec.head_size_v)
        return replace(spec, state_content_bytes=row_bytes)


class Backend(_Paged):
    """`--attention-backend FD_OPS`"""

    @staticmethod
    def get_name() -> str:
        return "FD_OPS"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(_limits().head_dims)

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v <= head_size and cls.supports_head_size(head_size_v)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_alibi_sqrt(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True


class MlaBackend(_Paged):
    """`--attention-backend FD_OPS_MLA`"""

    @staticmethod
    def get_name() -> str:
        return "FD_OPS_MLA"

    @staticmethod
    def get_impl_cls() -> type[MlaImpl]:
        return MlaImpl

    @staticmethod
    def get_builder_cls() -> type[MlaBuilder]:
        return MlaBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [MLA_HEAD_DIM]

    @classmethod
    def is_mla(cls) -> bool:
        return True
