"""The runner and the caches as a notebook uses them."""

import json
import subprocess
import sys
from dataclasses import make_dataclass, replace
from pathlib import Path

import hydra
import pytest
from hydra.core.global_hydra import GlobalHydra

import runner
from fd_ops import frameworks
from fd_ops.cache import CacheLayout, CacheManager, KVCache

SHORT = ["workload.max_requests=3", "workload.max_new_tokens=2"]
CAPACITY = ["task=capacity", "workload.max_requests=10"]
HOSTILE = "<script>alert(1)</script>\x1b[2J"
IMPORTS = """
import logging, os, pkgutil, random, signal, sys, threading, warnings
import numpy as np
import hydra, rich.progress, zmq  # what these do to a process is theirs
def state():
    return (
        dict(os.environ), os.getcwd(), list(sys.path), sys.stdout, sys.excepthook,
        list(logging.root.handlers), logging.root.level, list(warnings.filters),
        [signal.getsignal(number) for number in signal.Signals], threading.active_count(),
        random.getstate(), np.random.get_state()[1].tolist(), np.geterr(),
    )
before = state()
import fd_ops.cache, fd_ops.transfer, runner
for package in (fd_ops, fd_ops.cache, fd_ops.transfer, runner):
    [getattr(package, name) for name in package.__all__]
assert state() == before
assert not {"paddle", "torch", "matplotlib", "pandas"} & set(sys.modules)
runner.run(["framework=numpy", "model.num_layers=1", "workload.max_requests=1"])
assert state() == before and not os.listdir()
"""


def test_neither_importing_nor_running_changes_the_process(tmp_path):
    subprocess.run([sys.executable, "-c", IMPORTS], check=True, cwd=tmp_path)


def test_runs_do_not_affect_each_other(small):
    first, fp8, again = (
        runner.run([*small, *SHORT, *more]) for more in ([], ["cache=block_wise_fp8"], [])
    )
    assert fp8.cache_bytes < 0.55 * first.cache_bytes
    for key in ("cache_bytes", "max_error", "prefix_cache"):
        assert getattr(again, key) == getattr(first, key)


def test_memory_is_given_back_between_jobs(small, device):
    framework = frameworks.get(small[-1].partition("=")[2])
    large = [*small, *SHORT, "cache.num_blocks=8000"]
    runner.run(large)
    before = framework.memory_allocated(device)
    rows = runner.sweep([*large, "workload.seed=1,2,3"]).rows()
    assert framework.memory_allocated(device) - before < rows[0]["cache_bytes"] / 10


def test_a_callers_own_hydra_is_left_alone(tmp_path):
    (tmp_path / "theirs.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        assert runner.run(CAPACITY).status == "ok"
        assert hydra.compose("theirs").answer == 42
    assert not GlobalHydra().is_initialized()


def test_a_result_shows_itself_and_becomes_a_frame(small, workload, tmp_path):
    rows = [{"request_id": name, "prompt_token_ids": list(range(40))} for name in ("a", HOSTILE)]
    result = runner.run([*small, *workload(rows), f"hydra.run.dir={tmp_path}/out"])
    frame = result.to_dataframe()
    assert frame[["request_id", "cached_tokens"]].values.tolist() == [["a", 0], [HOSTILE, 32]]
    assert "40.0% of prompt tokens" in str(result)
    assert "40.0% of prompt tokens" in result._repr_html_()
    result.save(tmp_path / "new/result.json")
    for folder in ("out", "new"):
        assert json.loads((tmp_path / folder / "result.json").read_text()) == result.to_dict()


def test_a_new_statistic_of_the_manager_is_no_result_key():
    result = runner.run(CAPACITY)
    stats = result.prefix_cache
    grown = make_dataclass("Grown", ["novel"], bases=(type(stats),), frozen=True, kw_only=True)
    assert replace(result, prefix_cache=grown(**vars(stats), novel=1)).to_dict() == result.to_dict()


def test_a_results_keys_keep_their_order(small):
    """A sweep's columns follow it, and scripts may read them by position."""
    stored = json.loads(
        (Path(__file__).parents[1] / "release/1300a26/sweep/0/result.json").read_text()
    )
    assert [key for key in runner.run([*small, *SHORT]).to_dict() if key in stored] == list(stored)


def test_a_capacity_result_shows_its_curve():
    result = runner.run([*CAPACITY, "task.num_blocks=[16,1000]"])
    assert result.to_dataframe()["num_blocks"].tolist() == [16, 1000]
    assert 'src="data:image/png' in result._repr_html_()


@pytest.mark.parametrize(("served", "lookups"), [(4, [4]), (14, [10]), (24, [10, 10])])
def test_an_interrupted_capacity_run_keeps_what_it_has(monkeypatch, served, lookups):
    match, budget = CacheManager.match, iter(range(served))

    def match_until_interrupted(*arguments, **options):
        if next(budget, None) is None:
            raise KeyboardInterrupt
        return match(*arguments, **options)

    monkeypatch.setattr(CacheManager, "match", match_until_interrupted)
    result = runner.run([*CAPACITY, "task.num_blocks=[100,200,300]"])
    assert result.status == "interrupted"
    assert [size.prefix_cache.lookups for size in result.sizes] == lookups


@pytest.mark.parametrize(
    ("call", "overrides", "message"),
    [
        ("run", ["cache=bf16,fp16"], "use runner.sweep"),
        ("run", ["experiment=fp8_vs_bf16"], "use runner.sweep"),
        ("run", ["-m"], "-m is runner.sweep"),
        ("run", ["cache.colour=red"], "cache.colour: unknown key"),
        ("run", ["cache.block_size"], "expected key=value"),
        ("sweep", ["cache=bf16,fp9"], "cache=fp9: must be one of"),
        ("sweep", ["cache.block_size=range(16,16)"], "no values to sweep over"),
        ("sweep", ["hydra/launcher=joblib"], "only python -m runner"),
    ],
)
def test_mistakes(call, overrides, message):
    with pytest.raises(runner.RunnerError, match=message):
        getattr(runner, call)(overrides)


@pytest.mark.parametrize("call", ["run", "sweep"])
def test_a_folder_that_cannot_hold_the_results_is_refused_at_once(monkeypatch, tmp_path, call):
    monkeypatch.delattr(CacheManager, "match")
    (tmp_path / "file").touch()
    with pytest.raises(runner.RunnerError, match="file: cannot hold the results"):
        getattr(runner, call)([*CAPACITY, f"hydra.{call}.dir={tmp_path}/file"])


def test_one_string_is_not_taken_for_a_list():
    with pytest.raises(TypeError, match="must be a list"):
        runner.run("cache=fp16")


def test_a_cache_shows_its_layout():
    shape = dict(num_layers=2, num_blocks=8, num_kv_heads=2, head_dim=64, block_size=16)
    layout = CacheLayout(**shape, dtype="uint8", scale_dtype="float16", num_draft_layers=1)
    cache = KVCache(layout, framework="numpy")
    for shown in (repr(cache), cache._repr_html_()):
        assert "99 KiB of block-wise FP8" in shown
        assert "[8, 2, 16] float16" in shown
    cache.clear()
    assert "cleared" in repr(cache)


def test_a_manager_shows_its_occupancy():
    manager = CacheManager(10, 4)
    lease = manager.match(range(13))
    manager.allocate(lease, 13)
    manager.commit(lease, 13)
    manager.release(lease)
    manager.allocate(manager.match(range(5)), 5)
    for shown in (repr(manager), manager._repr_html_()):
        assert "2 held, 2 cached, 6 free of 10 blocks" in shown
        assert "22.2% of 18 prompt tokens" in shown
