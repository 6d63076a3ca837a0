"""The CPU library's threads: how many there are, fork, concurrent callers, the caller's state."""

import ctypes
import hashlib
import multiprocessing
import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fd_ops

from .batches import random_batch
from .cases import FORMATS
from .checks import assert_matches

# Enough work for many threads, most of it in one sequence, which they have to split.
CASE = FORMATS["bf16"].but(seqs=((1, 9000), (20, 2100), (1, 5)), head_dim=64, deterministic=True)


def digest():
    out, lse = fd_ops.attention(**random_batch(CASE).arguments(), return_lse=True)
    return hashlib.sha256(out.tobytes() + lse.tobytes()).hexdigest()


def count_workers():
    names = (path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
    return sum(name == "fd_ops\n" for name in names)


def report():
    """What a fresh process prints."""
    batch = random_batch(CASE.but(deterministic=False))
    assert_matches(batch, fd_ops.attention(**batch.arguments()))
    print(digest(), count_workers())


def run_fresh(threads, prelude="pass"):
    code = f"{prelude}; from tests.ops.test_cpu_threads import report; report()"
    return subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"FD_OPS_NUM_THREADS": threads},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.mark.parametrize("threads", [1, 3, pytest.param(7, marks=pytest.mark.slow)])
def test_thread_count_keeps_the_bits(threads):
    result = run_fresh(str(threads))
    assert result.stdout.split() == [digest(), str(threads - 1)], result.stderr


def test_affinity_mask_limits_the_threads():
    result = run_fresh("", "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])")
    assert result.stdout.split() == [digest(), "0"], result.stderr


@pytest.mark.parametrize(
    "threads", ["0", *(pytest.param(x, marks=pytest.mark.slow) for x in ("4.5", "many"))]
)
def test_bad_thread_count(threads):
    last_line = run_fresh(threads).stderr.splitlines()[-1]
    assert last_line.startswith("ValueError")
    assert "FD_OPS_NUM_THREADS" in last_line and repr(threads) in last_line


def test_concurrent_callers():
    want = digest()
    with ThreadPoolExecutor(4) as callers:
        assert set(callers.map(lambda _: digest(), range(40))) == {want}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_while_another_thread_uses_the_pool():
    want = digest()
    with ThreadPoolExecutor(1) as caller:
        for _ in range(5):
            busy = caller.map(lambda _: digest(), range(10))
            child = multiprocessing.get_context("fork").Process(
                target=lambda: os._exit(digest() != want)
            )
            child.start()
            child.join(60)
            child.kill()
            assert child.exitcode == 0
            assert set(busy) == {want}


def test_callers_floating_point_mode_is_neither_used_nor_changed():
    torch = pytest.importorskip("torch", reason="install torch")
    tiny = np.float32(1e-40)
    k = np.full((1, 1, 64), tiny)
    k_cache, v_cache = np.zeros((2, 1, 1, 16, 64), np.float32)
    no_turn = np.repeat(np.float32([[1, 0]]), 32, axis=1)
    zero = np.zeros(1, np.int32)
    digest()
    assert tiny * np.float32(2) > 0

    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        fd_ops.write_cache(k, k, k_cache, v_cache, zero, positions=zero, cos_sin=no_turn)
        still_flushing = tiny * np.float32(2) == 0
    finally:
        torch.set_flush_denormal(False)
    assert still_flushing
    assert k_cache[0, :, 0].tobytes() == k.tobytes()


@pytest.mark.parametrize(
    "shapes",
    [bytes(64), struct.pack("B15x16H16B", 1, 24, *[0] * 15, 5, *[0] * 15)],
    ids=["released", "5_rows_of_24_bytes"],
)
def test_callers_amx_registers_keep_their_shapes(tmp_path, shapes):
    if "amx" not in fd_ops.devices.kernel_sets("cpu"):
        pytest.skip("needs a CPU with AMX")
    source = """void put(void* shapes) { asm("ldtilecfg (%0)" : : "r"(shapes)); }
                void get(void* shapes) { asm("sttilecfg (%0)" : : "r"(shapes)); }"""
    path = tmp_path / "amx.so"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", path], input=source, text=True, check=True)
    amx, found = ctypes.CDLL(path), ctypes.create_string_buffer(64)
    batch = random_batch(CASE.but(seqs=((20, 20),)))  # too small for the workers

    amx.put(shapes)
    out = fd_ops.attention(**batch.arguments())
    amx.get(found)
    amx.put(bytes(64))
    assert found.raw == shapes
    assert_matches(batch, out)
