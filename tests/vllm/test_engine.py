"""Whole engines give the tokens of transformers, wherever the prompt's blocks come from.

The server and the first `LLM` are those with which docs/vllm.md starts.
"""

import collections
import contextlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
import requests
import torch
import transformers
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from vllm import LLM, SamplingParams
from vllm.compilation.counter import compilation_counter

from .stack import stop

PAGE = (Path(__file__).parents[2] / "docs/vllm.md").read_text()
_, SERVE, CURL, PYTHON = re.findall(r"^```(?:bash|python)\n(.*?)^```", PAGE, re.M | re.S)[:4]
WORDS = shlex.split(SERVE.replace("\\\n", " "))
SMOL, TRANSFER = WORDS[2], WORDS[WORDS.index("--kv-transfer-config") + 1]
HOST, PORT = "127.0.0.1", 8000
NEW_TOKENS = 12
TIE = 0.15  # between the two best logits; from there on, rounding decides
STORY = (
    "{0} keeps bees on a hill above the harbour. Every morning she walks up with a smoker and a "
    "notebook, counts the frames in each hive, and writes down what the weather has done to the "
    "clover. In autumn she sells the honey at the market, beside her brother's stall of apples. "
)


def story(name):
    """More than two blocks, and a continuation that depends on the first."""
    text = STORY.format(name) + STORY.format("Her neighbour") + " ".join(STORY.split()[:12])
    return transformers.AutoTokenizer.from_pretrained(SMOL)(text.format(name)).input_ids


def reference(model, prompt):
    """The greedy tokens up to the first near tie."""
    options = dict(max_new_tokens=NEW_TOKENS, output_logits=True, return_dict_in_generate=True)
    result = model.generate(torch.tensor([prompt]), do_sample=False, **options)
    best, tokens = torch.cat(result.logits).topk(2)
    clear = (best[:, 0] - best[:, 1] >= TIE).cumprod(0).sum()
    assert clear >= NEW_TOKENS // 2, "this prompt would show too little"
    return tokens[:clear, 0].tolist()


class Engine:
    """An engine has `generate`, `metrics`, and `forget`, which empties its device's cache."""

    def cached(self):
        families = text_string_to_metric_families(self.metrics())
        samples = (sample for family in families for sample in family.samples)
        name = "vllm:prompt_tokens_cached_by_source_total"
        return collections.Counter({s.labels["source"]: s.value for s in samples if s.name == name})

    def check(self, prompt, tokens, source, **fields):
        before = self.cached()
        assert self.generate(prompt, **fields)[: len(tokens)] == tokens
        hits = self.cached() - before
        assert list(hits) == ([source] if source else [])
        assert not source or hits[source] > len(prompt) // 2

    def check_cold_then_warm(self, prompt, tokens):
        self.check(prompt, tokens, None)
        self.check(prompt, tokens, "device")
        self.forget()
        self.check(prompt, tokens, "host")


class InProcess(Engine, contextlib.AbstractContextManager):
    def __init__(self, model, **options):
        usual = dict(attention_backend="FD_OPS", kv_offloading_size=1, disable_log_stats=False)
        self.llm = LLM(str(model), kv_transfer_config=json.loads(TRANSFER), **usual | options)

    def __exit__(self, *error):
        stop(vars(self).pop("llm"))

    def generate(self, prompt, **fields):
        greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
        [result] = self.llm.generate({"prompt_token_ids": prompt, **fields}, greedy, use_tqdm=False)
        return list(result.outputs[0].token_ids)

    def metrics(self):
        return generate_latest().decode()

    def forget(self):
        assert self.llm.reset_prefix_cache()


class Server(Engine, contextlib.AbstractContextManager):
    url = f"http://{HOST}:{PORT}"

    def __init__(self, model=SMOL, **options):
        """The page's server, with this model and these options on top."""
        command = SERVE.strip().replace(SMOL, str(model))
        for name, value in options.items():
            command += f" --{name.replace('_', '-')} {'' if value is True else value}"
        socket.create_server((HOST, PORT)).close()  # the page's port must be free
        env = os.environ | {"VLLM_SERVER_DEV_MODE": "1"}  # adds /reset_prefix_cache
        env["TIKTOKEN_ENCODINGS_BASE"] = "."  # or a gpt-oss server may download a vocabulary
        self.log = Path("server.log")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                ["bash", "-c", command], stdout=log, stderr=log, env=env, start_new_session=True
            )

    def wait(self):
        while "Application startup complete" not in self.log.read_text():
            assert self.process.poll() is None, "the server has ended"
            time.sleep(0.2)

    def __exit__(self, *error):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        print(log := self.log.read_text())
        for host_tier in re.findall(r"Created mmap file (\S+)", log):  # vLLM kills its engine
            Path(host_tier).unlink(missing_ok=True)

    def generate(self, prompt):
        options = dict(temperature=0, max_tokens=NEW_TOKENS, return_token_ids=True)
        reply = requests.post(f"{self.url}/v1/completions", json={"prompt": prompt, **options})
        return reply.json()["choices"][0]["token_ids"]

    def metrics(self):
        return requests.get(f"{self.url}/metrics").text

    def forget(self):
        requests.post(f"{self.url}/reset_prefix_cache").raise_for_status()


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.hub
@pytest.mark.timeout(900)
def test_smollm2_through_generate_and_serve():
    """Each starts on the disk that the other has left."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        SMOL, dtype=torch.float32, use_kernels=False
    )
    first, second = ((prompt, reference(model, prompt)) for prompt in map(story, ("Ada", "Bea")))
    with InProcess(SMOL) as engine:
        engine.check_cold_then_warm(*first)
    with Server() as server:
        server.wait()
        reply = subprocess.run(["bash", "-c", CURL], capture_output=True, check=True)
        assert "Paris" in json.loads(reply.stdout)["choices"][0]["text"]
        server.check(*first, "disk")
        server.check_cold_then_warm(*second)
    with InProcess(SMOL) as engine:
        engine.check(*second, "disk")


@pytest.mark.hub
def test_the_python_example():
    exec(PYTHON, names := {})
    stop(names["llm"])
    assert "Paris" in names["answer"].outputs[0].text


SMALL = dict(vocab_size=256, hidden_size=128, intermediate_size=64, num_attention_heads=4)
SMALL |= dict(max_position_embeddings=512, initializer_range=0.15, eos_token_id=None)
GPT_OSS = transformers.GptOssConfig(
    **SMALL | {"max_position_embeddings": 131072},
    num_hidden_layers=4,
    num_key_value_heads=2,
    sliding_window=24,
    num_local_experts=4,
    num_experts_per_tok=2,
)
DEEPSEEK = transformers.DeepseekV3Config(
    **SMALL, num_hidden_layers=2, num_key_value_heads=4, q_lora_rank=64, first_k_dense_replace=2
)
LLAMA = transformers.LlamaConfig(**SMALL, num_hidden_layers=2, num_key_value_heads=2)
TINY = dict(dtype="float32", skip_tokenizer_init=True, kv_offloading_size=0.02, block_size=16)
TINY |= dict(max_model_len=256, max_num_batched_tokens=48, max_num_seqs=4)


def random_model(config, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        model.lm_head.weight *= 20  # for fewer near ties
        for name, weight in model.named_parameters():
            if name.endswith("sinks"):
                weight.uniform_(2, 6)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("config", "backend"), [(GPT_OSS, "FD_OPS"), (DEEPSEEK, "FD_OPS_MLA")], ids=["gpt-oss", "mla"]
)
def test_a_tiny_random_model(tmp_path, config, backend):
    """gpt-oss has sinks, and windows in a group of their own. Prompts are computed in chunks."""
    model = random_model(config, folder := tmp_path / "model")
    prompt = torch.randint(256, (100,)).tolist()
    tokens = reference(model, prompt)
    options = TINY | dict(attention_backend=backend)
    with InProcess(folder, **options) as engine:
        engine.check_cold_then_warm(prompt, tokens)
    with InProcess(folder, **options) as engine:
        engine.check(prompt, tokens, None, cache_salt="another user")
        engine.check(prompt, tokens, "disk")
    if config is GPT_OSS:
        with Server(folder, **options) as server:
            another = torch.randint(256, (100,)).tolist()
            expected = reference(model, another)
            server.wait()
            server.check(prompt, tokens, "disk")
            server.check_cold_then_warm(another, expected)


@pytest.mark.parametrize(
    ("config", "backend"), [(LLAMA, "FD_OPS"), (DEEPSEEK, "FD_OPS_MLA")], ids=["llama", "mla"]
)
def test_under_the_compiler(tmp_path, monkeypatch, config, backend):
    """The model is traced once and split around attention, and then serves every size of batch."""
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    model = random_model(config, folder := tmp_path / "model")
    prompt = torch.randint(256, (100,)).tolist()
    tokens = reference(model, prompt)
    compiler = {"mode": 3, "backend": "eager", "compile_sizes": []}
    options = dict(attention_backend=backend, compilation_config=compiler)
    pieces = config.num_hidden_layers + 1
    with (
        compilation_counter.expect(num_graphs_seen=1, num_piecewise_capturable_graphs_seen=pieces),
        InProcess(folder, **TINY, **options) as engine,
    ):
        engine.check_cold_then_warm(prompt, tokens)
