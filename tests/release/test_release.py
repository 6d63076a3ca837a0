"""Code written for a release still runs, and what a release stored still opens."""

import csv
import importlib.util
import json
import pkgutil
import secrets
import shutil
from pathlib import Path

import numpy as np
import pytest

from . import scenarios, surface

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/names.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


def read(path):
    return json.loads(path.read_text())


def cases(pattern):
    """Parametrises `release` and `name` with the keys of a JSON file, or with a folder's items."""
    pairs = [
        pytest.param(path.parent, name, id=f"{path.parent.name}-{name}")
        for path in (release / pattern for release in RELEASES)
        for name in (read(path) if path.is_file() else sorted(p.name for p in path.iterdir()))
    ]
    return pytest.mark.parametrize(("release", "name"), pairs)


def test_the_first_release_is_pinned():
    assert "1300a26" in [release.name for release in RELEASES]


def test_public_names_keep_their_signatures(release):
    assert surface.breaks(read(release / "names.json"), surface.public_names()) == []


@pytest.mark.parametrize("path", surface.DOTTED_PATHS)
def test_paths_in_saved_configurations_resolve(path):
    assert callable(pkgutil.resolve_name(path))


@cases("commands.json")
def test_commands_keep_their_flags(release, name):
    usage = scenarios.python("-m", name, "--help")
    assert f"python -m {name}" in usage
    assert [flag for flag in read(release / "commands.json")[name] if flag not in usage] == []


def test_config_options_keep_their_keys(release):
    recorded = read(release / "config_keys.json")
    common = recorded.pop("")
    for line, keys in scenarios.config_keys(list(recorded)).items():
        assert {*common, *recorded[line]} - keys == set(), line


@cases("result_keys.json")
def test_results_keep_their_keys(release, name, tmp_path, monkeypatch):
    if name == "generate":
        pytest.importorskip("safetensors", reason="pip install 'fd-ops[generate]'")
    monkeypatch.setenv("FD_OPS_NAMESPACE", f"test-{secrets.token_hex(4)}")
    recorded = set(read(release / "result_keys.json")[name])
    assert recorded - scenarios.result_keys(name, tmp_path) == set()


@cases("block_keys.json")
def test_blocks_keep_their_keys(release, name):
    assert scenarios.block_keys(name) == read(release / "block_keys.json")[name] != []


@cases("disk")
def test_a_disk_tier_gives_back_its_bytes(release, name, tmp_path):
    disk = shutil.copytree(release / "disk" / name, tmp_path / "disk")
    lookup, blocks = scenarios.serve_from_disk(name, disk)
    assert lookup.disk_tokens == 8
    assert len(blocks) == {"bf16": 8, "fp8_draft": 24, "mla_rank": 4}[name]
    for label, found in blocks.items():
        assert found == scenarios.noise(label, len(found)).tobytes(), label


@cases("runner_disk")
def test_the_runner_hits_in_its_disk_tier(release, name, tmp_path):
    if name == "generate":
        pytest.importorskip("safetensors", reason="pip install 'fd-ops[generate]'")
    disk = shutil.copytree(release / "runner_disk" / name, tmp_path / "disk")
    result = scenarios.run_with_disk(name, disk, tmp_path).to_dict()
    assert result["status"] == "ok", result["error"]  # replay checks against its reference
    assert (result["prefix_cache"]["disk_tokens"], result["prefix_cache"]["load_errors"]) == (16, 0)
    assert result["requests"][0].get("token_ids") == read(release / "runner_tokens.json")[name]


def test_a_sweep_folder_is_reported_again(release, tmp_path):
    def rows(folder):
        with (folder / "results.csv").open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    folder = shutil.copytree(release / "sweep", tmp_path / "sweep")
    (folder / "results.csv").unlink()
    scenarios.python("-m", "runner.sweeps", folder)
    for old, new in zip(rows(release / "sweep"), rows(folder), strict=True):
        assert {key: new.get(key) for key in old} == old
    assert "refused" in (folder / "report.html").read_text(encoding="utf-8")


def test_a_baseline_is_compared_with(release, tmp_path):
    if not importlib.util.find_spec("pytest_benchmark"):
        pytest.skip("pip install 'fd-ops[test]'")
    baseline = shutil.copy(release / "baseline.json", tmp_path)
    count = len(read(release / "baseline.json")["seconds"])
    assert count and f": {count} compared" in scenarios.bench(baseline)


@pytest.mark.paddle
def test_a_saved_paddle_model_gives_its_outputs(release):
    found = scenarios.run_saved_model(release / "paddle" / "model")
    with np.load(release / "paddle" / "outputs.npz") as recorded:
        assert set(recorded) == set(found)
        for name, want in recorded.items():
            assert (found[name].dtype, found[name].shape) == (want.dtype, want.shape)
            # Kernel sets add in different orders. FP8 bytes differ by 1 or more, or not at all.
            np.testing.assert_allclose(found[name], want, rtol=1e-4, atol=1e-4, err_msg=name)
