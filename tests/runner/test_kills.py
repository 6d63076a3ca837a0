"""Either role of task=disaggregate is killed at seeded points, and the other must cope."""

import itertools
import os
import signal
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import runner.tasks.disaggregate  # noqa: F401  (or each fork would import it again)
from fd_ops.transfer import Channel
from fd_ops.transfer.link import link
from runner.config.load import load_config
from runner.engine import serving
from runner.tasks import run_task
from tests.transfer.helpers import Children, eventually

SETTINGS = ["task=disaggregate", "device=cpu", "framework=numpy", "cache.block_size=16"]
SETTINGS += ["model.num_layers=2", "model.num_heads=2", "model.head_dim=64", "task.check_layers=2"]
SETTINGS += [
    "scheduler.max_num_batched_tokens=24",
    "scheduler.max_num_seqs=2",
    "cache.num_blocks=7",
]
ROWS = [{"prompt_token_ids": [1] * 16 + list(range(n, 2 * n))} for n in (30, 9, 20)]


def victims(overrides, greeted):
    """Given (address, n), runs the role in a fork that dies at the n-th call or return in the
    transfer code, on any thread, once the two roles have met. Yields whether it died, and if not,
    how many such points there were. The survivor makes the file `greeted` after its handshake."""
    config, report = load_config(overrides), None
    while True:
        address, fatal = yield report
        read, write = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                own = replace(config, task=replace(config.task, peer=address))
                count = _run_until(own, fatal, Path(greeted))
                os.write(write, str(count).encode())
            finally:
                os._exit(0)
        os.close(write)
        report = os.WIFSIGNALED(os.waitpid(pid, 0)[1]), int(os.read(read, 32) or 0)
        os.close(read)


def _run_until(config, fatal, greeted):
    points, met = itertools.count(1), threading.Event()

    def watch(frame, event, _):
        code = frame.f_code
        if event == "return" and code is link.Link._connect.__code__:
            eventually(greeted.exists)  # or our last message of the handshake may die with us
            met.set()
        relevant = "fd_ops/transfer" in code.co_filename or "disaggregation" in code.co_filename
        if relevant and met.is_set() and event in ("call", "return") and next(points) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    threading.setprofile(watch)
    sys.setprofile(watch)
    run_task(config)
    return next(points)


@pytest.mark.parametrize(
    ("victim", "survivor", "kills"),
    [
        ("prefill", "decode", 5),
        pytest.param("prefill", "decode", 50, marks=pytest.mark.slow),
        pytest.param("decode", "prefill", 50, marks=pytest.mark.slow),
    ],
)
def test_killing_one_role(workload, monkeypatch, tmp_path, victim, survivor, kills):
    settings = [*SETTINGS, *workload(ROWS, 2)]
    config = load_config([*settings, f"task.role={survivor}", "task.listen=0"])
    listen, build_cache, managers = Channel.listen, serving.build_cache, []
    connect, greeted = link.Link._connect, tmp_path / "greeted"

    def connect_and_tell(*arguments):
        connect(*arguments)
        greeted.touch()

    def keep_manager(job):
        built = build_cache(job)
        managers.append(built[1])
        return built

    def run_with_kill_at(point):
        def listen_and_start_victim(*arguments, **options):
            channel = listen(*arguments, **options)
            other.tell([channel.address, point])
            return channel

        monkeypatch.setattr(Channel, "listen", listen_and_start_victim)
        greeted.unlink(missing_ok=True)
        result = run_task(config)
        assert managers.pop().usage().held == 0
        return result, *other.read()

    monkeypatch.setattr(serving, "build_cache", keep_manager)
    monkeypatch.setattr(link.Link, "_connect", connect_and_tell)
    with Children() as children:
        other = children.spawn(victims, [*settings, f"task.role={victim}"], str(greeted))
        other.read()
        result, killed, num_points = run_with_kill_at(0)
        assert (result.status, result.transfer.requests, killed) == ("ok", 3, False)

        disturbed = 0
        for point in np.random.default_rng(0).choice(num_points, kills, replace=False).tolist():
            result, _, _ = run_with_kill_at(point + 1)
            if survivor == "decode":  # every output is compared with the reference
                assert (result.status, result.checked_rows) == ("ok", 12), point
                assert result.transfer.requests + len(result.transfer.recomputed) <= 3
                disturbed += bool(result.transfer.recomputed)
            else:
                assert result.status == "ok" or "the decode role is lost" in result.error, point
                disturbed += result.status == "failed"
        assert disturbed > kills / 2
