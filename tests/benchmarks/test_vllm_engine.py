"""vLLM's engine under CUDA graphs, with our back end and with FlashAttention. Run it with `-s`.

The model is small and random. vLLM's compiler and its other kernels are off, so that only attention
differs, and so that this runs with few of vLLM's binaries.
"""

import importlib.util
import time

import pytest

VOCABULARY, NUM_SEQS, LENGTH, NEW_TOKENS = 1024, 64, 8192, 256
SHAPE = dict(hidden_size=1024, intermediate_size=1024, num_hidden_layers=4, head_dim=128)
SHAPE |= dict(num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=16384)
NATIVE = ("rms_norm", "fused_add_rms_norm", "rotary_embedding", "rotary_embedding_query_only")
WARM_UPS = ("jit_warmup", "cutedsl_warmup", "flashinfer_autotune")
ENGINE = {
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_model_len": LENGTH + 512,
    "max_num_seqs": NUM_SEQS,
    "max_num_batched_tokens": 8192,
    "kv_cache_memory_bytes": 10 << 30,
    "gpu_memory_utilization": 0.05,
    "compilation_config": {"mode": 0, "custom_ops": ["none"], "cudagraph_mode": "FULL_DECODE_ONLY"},
    "kernel_config": {f"enable_{name}": False for name in WARM_UPS}
    | {"ir_op_priority": {name: ["native"] for name in NATIVE}},
}


@pytest.fixture
def model(tmp_path, monkeypatch):
    if not importlib.util.find_spec("vllm"):
        pytest.skip("needs vLLM: pip install '.[vllm]'")
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.04, **SHAPE)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    # Loaded anew, since the cast has rounded RoPE's frequencies too.
    return transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).to("cuda")


def prompts(num_seqs, length):
    import torch

    return torch.randint(VOCABULARY, (num_seqs, length)).tolist()


def generate(llm, batch, count):
    """The new tokens, and the seconds that they took."""
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
    started = time.perf_counter()
    results = llm.generate([{"prompt_token_ids": each} for each in batch], greedy, use_tqdm=False)
    return [list(each.outputs[0].token_ids) for each in results], time.perf_counter() - started


def worst_gap(model, batch, answers):
    """How far a chosen token's logit is below the best, in float32 and after the same tokens."""
    import torch

    gaps = []
    for prompt, answer in zip(batch, answers, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answer[:-1]], device="cuda")).logits[0]
        logits = logits[-len(answer) :]
        gaps += (logits.amax(-1) - logits[range(len(answer)), answer]).tolist()
    return max(gaps)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("backend", "cache_dtype", "tie"),
    [("FLASH_ATTN", "auto", 0.15), ("FD_OPS", "auto", 0.15), ("FD_OPS", "fp8_per_token_head", 1.0)],
)
def test_tokens_and_their_rate(model, tmp_path, backend, cache_dtype, tie):
    from vllm import LLM

    from ..vllm.stack import stop

    llm = LLM(str(tmp_path), attention_backend=backend, kv_cache_dtype=cache_dtype, **ENGINE)
    ragged = [prompts(1, length)[0] for length in (1, 17, 100, 300, 700, 1500)]
    gap = worst_gap(model, ragged, generate(llm, ragged, 32)[0])
    print(f"\n{backend}, {cache_dtype}: the worst token is {gap:.3f} below the best")
    generate(llm, prompts(NUM_SEQS, 200), 4)
    [prefix] = prompts(1, LENGTH)
    batches = {
        "long": prompts(NUM_SEQS, LENGTH),
        "shared": [prefix + own for own in prompts(NUM_SEQS, 8)],
        "short": prompts(4, 200),
    }
    for name, batch in batches.items():
        cold, cached, whole = (generate(llm, batch, count)[1] for count in (1, 1, 1 + NEW_TOKENS))
        prefill, decode = sum(map(len, batch)) / cold, len(batch) * NEW_TOKENS / (whole - cached)
        print(f"{name}: prefill {prefill:,.0f} tokens/s, decode {decode:,.0f} tokens/s")
    stop(llm)
    assert gap < tie
