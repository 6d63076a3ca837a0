"""Compiling the shim: once, whole or not at all, and never for another Paddle."""

import dataclasses
import os
import shlex
import subprocess
import sys

import pytest

pytest.importorskip("paddle", reason="install paddlepaddle")

from fd_ops.runtime import paddle_shim

SHIM = paddle_shim.Shim.for_installed_paddle()
FIRST_USE = """
import fd_ops, paddle
from fd_ops.runtime.paddle_shim import Shim, cache_folder
Shim.ensure_built = lambda shim: shim.build_in(cache_folder())  # ignore ahead-of-time
k = paddle.ones([1, 1, 64])
k_cache, v_cache = paddle.zeros([2, 1, 1, 16, 64])
fd_ops.write_cache(k, k, k_cache, v_cache, paddle.zeros([1], "int32"))
assert float(k_cache.sum()) == 64
"""


def compiler(tmp_path, script):
    """A value for CXX that runs a shell script."""
    (tmp_path / "cxx.sh").write_text(script)
    return shlex.join(["sh", str(tmp_path / "cxx.sh")])


@pytest.mark.slow
def test_ranks_that_start_together_compile_once(tmp_path):
    log = tmp_path / "compilations"
    environment = os.environ | {
        "FD_OPS_CACHE_DIR": str(tmp_path / "a cache"),
        "CXX": compiler(tmp_path, f'echo once >> "{log}"; exec g++ "$@"'),
    }
    ranks = [subprocess.Popen([sys.executable, "-c", FIRST_USE], env=environment) for _ in range(3)]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    assert log.read_text() == "once\n"


def test_a_failed_compilation_leaves_no_library(tmp_path, monkeypatch):
    script = 'for last; do :; done; echo half > "$last"; echo "disk full" >&2; exit 1'
    monkeypatch.setenv("CXX", compiler(tmp_path, script))
    with pytest.raises(RuntimeError, match="disk full"):
        SHIM.build_in(tmp_path / "cache")
    assert [path for path in (tmp_path / "cache").iterdir() if path.suffix != ".lock"] == []


def test_without_a_compiler_only_a_prebuilt_shim_serves(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("FD_OPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(paddle_shim, "LIBRARIES", tmp_path)
    with pytest.raises(RuntimeError, match=r"python -m fd_ops\.paddle_ops"):
        SHIM.ensure_built()
    (tmp_path / SHIM.file_name).touch()
    assert SHIM.ensure_built() == tmp_path / SHIM.file_name


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RuntimeError, match="set FD_OPS_CACHE_DIR"):
        SHIM.build_in(tmp_path / "file" / "cache")


def test_the_name_changes_with_paddle_and_with_the_source(tmp_path, monkeypatch):
    changes = ({}, {"version": "9.0"}, {"commit": "other"}, {"cuda": not SHIM.cuda})
    names = [dataclasses.replace(SHIM, **change).file_name for change in changes]
    monkeypatch.setattr(paddle_shim, "_SOURCES", tmp_path)
    (tmp_path / "core").mkdir()
    for text in ("int a;", "int b;"):
        (tmp_path / "core/ops.h").write_text(text)
        names.append(SHIM.file_name)
    assert len(set(names)) == len(names)
