"""What is done once with a release and again by the tests, through public names only.

The recorded folders depend on these inputs: add new ones, and change none.
"""

import hashlib
import json
import math
import os
import secrets
import subprocess
import sys
from pathlib import Path

import numpy as np
import yaml

import fd_ops
import runner
from fd_ops.cache import CacheLayout, CacheManager, CacheTiers, DiskStore, Image, KVCache

ROOT = Path(fd_ops.__file__).parents[1]


def noise(label, count):
    """Bytes that no release of NumPy changes."""
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(count), np.uint8).copy()


def floats(label, *shape):
    return noise(label, math.prod(shape)).reshape(shape).astype("float32") / 128 - 1


def python(*arguments):
    env = {name: value for name, value in os.environ.items() if name != "PYTEST_XDIST_WORKER"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def key_paths(value, prefix=""):
    """Nested keys joined with dots; `[]` stands for the items of a list."""
    if isinstance(value, list | tuple):
        return {path for item in value for path in key_paths(item, f"{prefix[:-1]}[].")}
    if not isinstance(value, dict):
        return set()
    nested = (key_paths(item, f"{prefix}{key}.") for key, item in value.items())
    return {prefix + key for key in value}.union(*nested)


# Tiers and keys through fd_ops.cache.

SHAPE = dict(num_layers=2, num_blocks=8, num_kv_heads=2, head_dim=32, block_size=4)
FP8_WITH_DRAFT = dict(dtype="uint8", scale_dtype="bfloat16", num_draft_layers=1)
TIERS = {  # a layout, and its rank
    "bf16": (SHAPE, {}),
    "fp8_draft": (SHAPE | FP8_WITH_DRAFT, {}),
    "mla_rank": (SHAPE | dict(num_kv_heads=1, mla=True), dict(rank=1, tensor_parallel_size=2)),
}
PROMPT = list(range(100, 109))  # two full blocks
PROMPTS = {
    "tokens": (PROMPT, {}),
    "extreme_tokens": ([0, -1, 2**31 - 1, -(2**31), 7], {}),
    "salt": (PROMPT, dict(cache_salt="tenant-\u00e9")),
    "empty_salt": (PROMPT, dict(cache_salt="")),
    "images": ([5, -1, -1, -1, -1, -1, 6, 7, -1], dict(images=[(1, 5, "a"), (8, 1, "b")])),
}


def serve(tier, store, prompt="tokens", write=False):
    """Returns a prompt's lookup, and the bytes of its full blocks in every tensor."""
    (shape, rank), (tokens, options) = TIERS[tier], PROMPTS[prompt]
    options = options | dict(images=[Image(*image) for image in options.get("images", ())])
    layout = CacheLayout(**shape)
    cache, drafts, blocks = KVCache(layout, framework="numpy"), layout.num_draft_blocks, {}
    with CacheTiers(cache, stores=[store], **rank) as tiers:
        manager = CacheManager(8, 4, num_draft_blocks=drafts, identity="model@1", tiers=tiers)
        lease = manager.match(tokens, **options)
        allocation = manager.allocate(lease, len(tokens))
        tiers.wait()
        for layer in range(len(cache)):
            ids = allocation.block_ids if layer < layout.num_layers else allocation.draft_block_ids
            for kind in ("k_cache", "v_cache", "k_scale", "v_scale"):
                if (tensor := getattr(cache[layer], kind)) is None:
                    continue
                for place, block_id in enumerate(ids[: len(tokens) // 4]):
                    label, block = f"layer {layer} {kind} block {place}", tensor[block_id]
                    if write:
                        raw = noise(label, block.nbytes)
                        block[...] = raw.view(block.dtype).reshape(block.shape)
                    blocks[label] = block.tobytes()
        manager.commit(lease, len(tokens), num_draft_tokens=len(tokens) if drafts else 0)
        lookup = lease.lookup
        manager.release(lease)
    return lookup, blocks


def serve_from_disk(tier, folder, write=False):
    return serve(tier, DiskStore(folder, 1 << 20), write=write)


class KeyLog:
    """A store that holds nothing, and notes the keys that it is given."""

    tier = "remote"

    def __init__(self):
        self.keys = []

    def contains(self, keys):
        return [False] * len(keys)

    def get(self, keys, buffers):
        return 0

    def put(self, keys, buffers):
        self.keys += [key.hex() for key in keys]

    def close(self):
        pass


def block_keys(prompt):
    serve("fp8_draft", log := KeyLog(), prompt)
    return sorted(log.keys)


# The runner.

HOST = ["device=cpu", "framework=numpy", "cache.block_size=16"]
TINY = ["model.num_layers=1", "model.num_heads=2", "model.num_kv_heads=1", "model.head_dim=64"]
RUNNER_TIERS = {
    "replay_bf16": TINY,
    "replay_fp8_mtp": ["model=llama-3.1-8b", *TINY, "cache=block_wise_fp8", "speculative=mtp"],
    "replay_mla": ["model=deepseek-v3", *TINY[:2], "cache=block_wise_fp8"],
    "generate": ["task=generate"],
}
TASKS = ("replay", "generate", "capacity", "disaggregate", "cache_server")


def one_request(folder):
    path = folder / "workload.jsonl"
    path.write_text(json.dumps({"prompt_token_ids": list(range(20))}))
    return ["workload=file", f"workload.path='{path}'", "workload.max_new_tokens=3"]


def checkpoint(folder):
    """A tiny Llama. Its file is written by hand, because stored blocks depend on its digest."""
    shapes = {"model.embed_tokens": (32, 64), "model.norm": (64,), "lm_head": (32, 64)}
    shapes |= {f"model.layers.0.{name}_layernorm": (64,) for name in ("input", "post_attention")}
    shapes |= {f"model.layers.0.self_attn.{name}_proj": (64, 64) for name in "qkvo"}
    shapes |= {f"model.layers.0.mlp.{name}_proj": (64, 64) for name in ("gate", "up", "down")}
    header, data = {}, b""
    for name, shape in shapes.items():
        start, data = len(data), data + (floats(name, *shape) / 2).tobytes()
        header[f"{name}.weight"] = dict(dtype="F32", shape=shape, data_offsets=[start, len(data)])
    text = json.dumps(header).encode().ljust(2048)
    config = dict(model_type="llama", vocab_size=32, hidden_size=64, intermediate_size=64)
    config |= dict(num_hidden_layers=1, num_attention_heads=1, max_position_embeddings=64)
    (folder := folder / "tiny").mkdir()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "config.json").write_text(json.dumps(config))
    return [f"model.path='{folder}'"]


def run_with_disk(name, disk, scratch):
    model = checkpoint(scratch) if name == "generate" else []
    settings = [*RUNNER_TIERS[name], *model, *HOST, *one_request(scratch)]
    return runner.run([*settings, f"cache.disk_path='{disk}'"])


def result_keys(task, scratch):
    """The keys of the task's result.json."""
    settings = [f"task={task}", *HOST, *one_request(scratch), f"hydra.run.dir='{scratch}'"]
    settings += checkpoint(scratch) if task == "generate" else TINY
    if task == "cache_server":
        env = os.environ | {"FD_OPS_NAMESPACE": f"release-{secrets.token_hex(4)}"}
        command = [sys.executable, "-m", "runner", *settings]
        with subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE) as server:
            try:
                server.stdout.readline()  # it is ready
            finally:
                server.terminate()
            server.communicate(timeout=60)
    else:
        runner.run(settings)
    result = json.loads((scratch / "result.json").read_text())
    assert result["status"] == "ok", result["error"]
    return key_paths(result)


_SHOW_CONFIGS = """
import runpy, sys
for line in sys.argv[1:]:
    sys.argv[1:] = [*line.split(), "--cfg", "job"]
    print("---")
    try:
        runpy.run_module("runner", run_name="__main__")
    except SystemExit as stop:
        assert not stop.code, line
"""


def config_keys(lines):
    """The keys that `python -m runner LINE --cfg job` shows, for each line, from one process."""
    configs = yaml.safe_load_all(python("-c", _SHOW_CONFIGS, *lines))
    return dict(zip(lines, map(key_paths, configs), strict=True))


def bench(baseline):
    """Two quick benchmarks against a baseline. Its times are another machine's, so any will do."""
    arguments = ["tests/benchmarks/test_data_paths.py", "-k", "test_prefix_cache"]
    arguments += [f"--baseline={baseline}", "--slowdown=inf", "--benchmark-max-time=0.01"]
    return python("-m", "pytest", "-p", "no:cacheprovider", *arguments)


# A static Paddle model.


def model_inputs():
    caches = {f"{side}_cache": noise(side, 4096).reshape(4, 1, 16, 64) % 100 for side in "kv"}
    scales = {f"{side}_scale": floats(f"{side} scale", 4, 1, 16) / 50 + 0.03 for side in "kv"}
    return dict(
        q=floats("q", 2, 2, 64),
        k=floats("new k", 2, 1, 64),
        v=floats("new v", 2, 1, 64),
        **caches,
        **scales,
        table=np.int32([[2, 0], [1, 3]]),
        lens=np.int32([5, 30]),
        slots=np.int32([36, 61]),
        cos_sin=floats("cos_sin", 32, 64),
    )


def model(q, k, v, k_cache, v_cache, k_scale, v_scale, table, lens, slots, cos_sin):
    """Each op changes an output, so one that is dropped or moved shows."""
    batch, scales = (q, k_cache, v_cache, table, lens), dict(k_scale=k_scale, v_scale=v_scale)
    plan = fd_ops.plan_attention(*batch, **scales, window_left=20)
    before = fd_ops.attention(*batch, **scales, window_left=20, plan=plan)
    rope = dict(q=q, positions=lens - 1, cos_sin=cos_sin)
    fd_ops.write_cache(k, v, k_cache, v_cache, slots, **scales, **rope)
    written = fd_ops.attention(*batch, **scales, window_left=20, plan=plan)
    fd_ops.move_tokens(
        [k_cache], [v_cache], slots, slots - 2, k_scales=[k_scale], v_scales=[v_scale]
    )
    moved, lse = fd_ops.attention(*batch, **scales, softcap=30.0, return_lse=True)
    return before, written, moved, lse


def run_saved_model(prefix):
    """The outputs, and the written and moved tokens as they are left in the caller's caches."""
    import paddle

    fd_ops.register_paddle_ops()
    inputs = {name: paddle.to_tensor(x, place="cpu") for name, x in model_inputs().items()}
    results = paddle.jit.load(str(prefix))(*inputs.values())
    names = ("before", "written", "moved", "lse")
    outputs = {name: result.numpy() for name, result in zip(names, results, strict=True)}
    for name in ("k_cache", "v_cache", "k_scale", "v_scale"):
        outputs[name] = inputs[name].numpy()[[2, 2, 3, 3], 0, [2, 4, 11, 13]]
    return outputs
