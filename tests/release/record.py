"""Pins a release: writes what it promises and stores into tests/release/COMMIT/.

    PYTHONPATH=RELEASE python tests/release/record.py

RELEASE is a clean, built checkout. The tests open every such folder. Never record one again to make
a test pass: users hold files like these.
"""

import itertools
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import paddle
import scenarios
import surface


def save(path, entries):
    """One line for each entry."""
    lines = [
        f"{json.dumps(key)}: {json.dumps(value, default=sorted)}" for key, value in entries.items()
    ]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_config(path):
    """Few command lines, which between them choose every option of every group."""
    conf = scenarios.ROOT / "conf"
    groups = {
        group.name: [f"{group.name}={option.stem}" for option in sorted(group.glob("*.yaml"))]
        for group in sorted(conf.iterdir())
        if group.is_dir() and group.name != "hydra"
    }
    lines = [" ".join(filter(None, row)) for row in itertools.zip_longest(*groups.values())]
    keys = scenarios.config_keys(lines)
    common = set.intersection(*keys.values())
    save(path, {"": common} | {line: found - common for line, found in keys.items()})


def record_sweep(folder, scratch):
    """Without Hydra's own files and the logs, which name paths and which nothing reads again."""
    settings = [*scenarios.TINY, "device=cpu", "framework=numpy", "workload.max_requests=1"]
    settings += ["task=replay,capacity", "cache.block_size=16,48"]  # replay refuses 48
    scenarios.python("-m", "runner", "-m", *settings, f"hydra.sweep.dir='{scratch}'")
    unread = shutil.ignore_patterns(".hydra", "*.log", "multirun.yaml", "report.html")
    shutil.copytree(scratch, folder, ignore=unread)


def record_model(folder):
    specs = [
        paddle.static.InputSpec([None, *array.shape[1:]], array.dtype.name, name)
        for name, array in scenarios.model_inputs().items()
    ]
    function = paddle.jit.to_static(scenarios.model, input_spec=specs, full_graph=True)
    paddle.jit.save(function, str(folder / "model"))
    np.savez_compressed(folder / "outputs.npz", **scenarios.run_saved_model(folder / "model"))


def main(scratch):
    def new_folder():
        return Path(tempfile.mkdtemp(dir=scratch))

    git = ["git", "-C", scenarios.ROOT, "rev-parse", "--short=7", "HEAD"]
    folder = Path(__file__).resolve().parent / subprocess.check_output(git, text=True).strip()
    folder.mkdir()
    save(folder / "names.json", surface.public_names())
    flags = {
        command: set(re.findall(r"--[a-z][a-z-]+", scenarios.python("-m", command, "--help")))
        for command in surface.COMMANDS
    }
    save(folder / "commands.json", flags)
    record_config(folder / "config_keys.json")
    results = {task: scenarios.result_keys(task, new_folder()) for task in scenarios.TASKS}
    save(folder / "result_keys.json", results)
    save(folder / "block_keys.json", {p: scenarios.block_keys(p) for p in scenarios.PROMPTS})
    for tier in scenarios.TIERS:
        scenarios.serve_from_disk(tier, folder / "disk" / tier, write=True)
    tokens = {}
    for name in scenarios.RUNNER_TIERS:
        result = scenarios.run_with_disk(name, folder / "runner_disk" / name, new_folder())
        assert result.status == "ok", result.error
        tokens[name] = result.to_dict()["requests"][0].get("token_ids")
    save(folder / "runner_tokens.json", tokens)
    for lock in folder.glob("*disk/*/*/lock"):
        lock.unlink()
    record_sweep(folder / "sweep", new_folder())
    scenarios.bench(folder / "baseline.json")
    record_model(folder / "paddle")
    print(f"recorded {folder}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
