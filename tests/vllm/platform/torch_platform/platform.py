"""vLLM's CPU platform, changed to need no binary and to select a back end as CUDA's does."""

from unittest import mock

from vllm.platforms.cpu import CpuPlatform

CACHE_BYTES = 256 << 20


class TorchPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """There are none."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        """It is the one that needs no Triton."""
        return True

    @classmethod
    def pre_register_and_update(cls, parser=None):
        from vllm.model_executor.layers import utils

        utils.check_cpu_sgl_kernel = lambda *shape: False  # a binary, chosen on CPUs with AMX

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config):
        from vllm.config import CompilationMode

        if vllm_config.compilation_config.backend != "eager":  # inductor is too slow for a test
            vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.parallel_config.worker_cls = "torch_platform.worker.TorchWorker"
        if not vllm_config.cache_config.kv_cache_memory_bytes:
            vllm_config.cache_config.kv_cache_memory_bytes = CACHE_BYTES

    @classmethod
    def check_and_update_config(cls, vllm_config):
        compiler = vllm_config.compilation_config
        asked = compiler.mode, compiler.backend
        # vLLM's own CPU kernels need Triton, and with MLA they can do only whole prompts.
        with (
            mock.patch("vllm.triton_utils.HAS_TRITON", True),
            mock.patch("vllm.config.ModelConfig.use_mla", False),
        ):
            super().check_and_update_config(vllm_config)
        compiler.mode, compiler.backend = asked  # so that the graph is split, as on a GPU

    @classmethod
    def update_block_size_for_backend(cls, vllm_config):
        super(CpuPlatform, cls).update_block_size_for_backend(vllm_config)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        needs = attn_selector_config._asdict()
        backend = selected_backend.get_class()
        if reasons := backend.validate_configuration(device_capability=None, **needs):
            raise ValueError(f"{selected_backend} is not valid for this configuration: {reasons}")
        return selected_backend.get_path()
