"""A planted slowdown fails the benchmarks. Their clock counts calls, so no load can upset this."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PLUGIN = """
import os
import fd_ops

calls, write_cache = [0], fd_ops.write_cache
repeats = [int(count) for count in os.environ["REPEATS"].split()]  # in each attempt

def clock():
    calls[0] += 1e-6  # a clock must tick
    return calls[0] / 1000

def counted(**arguments):
    for _ in range(repeats[0] if arguments["k_scale"] is not None else 1):
        calls[0] += 1
        write_cache(**arguments)

def pytest_runtest_teardown(item):
    if "fp8" in item.name and len(repeats) > 1:
        del repeats[0]

fd_ops.write_cache = counted
"""


def test_a_planted_slowdown_is_caught(tmp_path):
    (tmp_path / "planted.py").write_text(PLUGIN)
    baseline = tmp_path / "baseline.json"

    def bench(repeats, *more):
        command = [sys.executable, "-m", "pytest", "tests/benchmarks/test_data_paths.py", *more]
        command += ["-k", "test_write and cpu", f"--baseline={baseline}", "--pause=0"]
        command += ["-p", "planted", "--benchmark-timer=planted.clock", "--benchmark-max-time=0.01"]
        paths = os.pathsep.join([str(tmp_path), *sys.path])
        env = os.environ | {"PYTHONPATH": paths, "REPEATS": str(repeats)}
        env.pop("PYTEST_XDIST_WORKER", None)  # would turn the timing off
        return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)

    first = bench(1)
    assert first.returncode == 0 and "0 compared, 2 newly saved" in first.stdout, first.stdout
    saved = json.loads(baseline.read_text())

    slower = bench(2)
    assert slower.returncode == 1
    assert "100% slower than the baseline: 2 ms against 1 ms" in slower.stdout
    assert "test_write[fp8-cpu]" in slower.stdout and "1 failed, 1 passed" in slower.stdout
    assert json.loads(baseline.read_text()) == saved

    disturbed = bench("2 2 1")
    assert disturbed.returncode == 0 and "2 passed" in disturbed.stdout
    assert "2 rerun" in disturbed.stdout

    assert bench(2, "--renew-baseline").returncode == 0
    assert json.loads(baseline.read_text()) != saved
