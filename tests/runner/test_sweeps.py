"""Sweeps: their rows, their report, and the command under each launcher."""

import csv
import json
import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import suppress
from html.parser import HTMLParser
from pathlib import Path

import psutil
import pytest

import runner
from runner.config import CONF_DIR
from runner.sweeps import job as sweep_job
from tests.runner.processes import command_line

SMALL = ["device=cpu", "framework=numpy", "model.num_layers=1", "workload.max_new_tokens=2"]
SHORT = [*SMALL, "workload.max_requests=3"]
ENDLESS = [*SMALL, "scheduler.max_num_seqs=1", "workload.num_conversations=2000"]
LAUNCHERS = {
    "basic": [],
    "joblib": ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"],
    "submitit": ["hydra/launcher=submitit_local"],
}
EACH_LAUNCHER = [
    "basic",
    *(pytest.param(n, marks=pytest.mark.slow) for n in ("joblib", "submitit")),
]
HOSTILE = '=HYPERLINK("x")<img src=x onerror=alert(1)>$a^$\x1b[2J[red]'


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def bar_widths(self):
        return [attrs["style"] for _, attrs in self.tags if attrs.get("class") == "bar"]


def read_csv(folder):
    with (folder / "results.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_rows_table_and_charts_agree(tmp_path):
    sweep = runner.sweep([*SHORT, "cache=bf16,fp32", "cache.block_size=40,64"])
    sweep.save(tmp_path)
    frame, rows, page = sweep.to_dataframe(), read_csv(tmp_path), Page(tmp_path)
    assert frame["status"].tolist() == [row["status"] for row in rows] == 2 * ["refused", "ok"]
    assert frame["cache.block_size"].tolist() == [40, 64, 40, 64]
    assert [row["cache_bytes"] for row in rows] == ["", "2162688", "", "4325376"]
    for shown in (str(sweep), page.text):
        assert shown.count("refused: cache.block_size=40: cpu takes") == 2
        assert "4.125 MiB" in shown
    assert "width: 50.0%, width: 100.0%" in ", ".join(page.bar_widths())  # of memory
    assert "Cache memory: at best 2.062 MiB, with cache=bf16." in page.text


def test_a_crash_is_a_row(monkeypatch):
    run_task = sweep_job.run_task
    monkeypatch.setattr(sweep_job, "run_task", lambda c: 1 / c.workload.seed and run_task(c))
    rows = runner.sweep([*SHORT, "workload.seed=0,1"]).rows()
    assert [row["status"] for row in rows] == ["failed", "ok"]
    assert rows[0]["error"].startswith("ZeroDivisionError")


def test_names_stay_text_and_the_page_needs_nothing_else(tmp_path):
    names = f"model.name='{HOSTILE}','模型'"
    sweep = runner.sweep(["task=capacity", "task.num_blocks=[20,99]", names, SHORT[-1]])
    sweep.save(tmp_path)
    shown, page = HOSTILE.replace("\x1b", "\\x1b"), Page(tmp_path)
    assert [row["model.name"] for row in read_csv(tmp_path)] == 2 * [f"'{shown}"] + 2 * ["模型"]
    assert shown in str(sweep) and shown in page.text
    assert sweep.rows()[0]["model.name"] == HOSTILE
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    assert [attrs["src"][:14] for _, attrs in page.tags if "src" in attrs] == ["data:image/png"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.stem, marks=() if path.stem == "eviction" else pytest.mark.slow)
        for path in sorted((CONF_DIR / "experiment").iterdir())
    ],
)
def test_every_experiment_runs(name, workload):
    rows = [{"input_length": 1024, "hash_ids": [0, n]} for n in (1, 2, 3)]
    sweep = runner.sweep([f"experiment={name}", *SMALL, *workload(rows)])
    assert len({row["job"] for row in sweep.rows()}) > 1
    assert {row["status"] for row in sweep.rows()} == {"ok"}


class Command:
    """`python -m runner` as a terminal's foreground job."""

    def __init__(self, folder, *arguments):
        self.folder, self.mark = folder, f"test-{secrets.token_hex(4)}"
        self.process = subprocess.Popen(
            [sys.executable, "-m", "runner", *arguments, f"hydra.sweep.dir={folder}"],
            env=os.environ | {"FD_OPS_NAMESPACE": self.mark},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def finish(self):
        self.stdout, self.stderr = self.process.communicate(timeout=120)
        return self.process.returncode

    def statuses(self):
        paths = sorted(self.folder.glob(".jobs/*.json"))
        return [json.loads(path.read_text())["status"] for path in paths]

    def processes(self):
        found = psutil.process_iter(["environ"])
        return [p for p in found if self.mark in (p.info["environ"] or {}).values()]

    def shared_memory(self):
        paths = (Path(m.path) for process in self.processes() for m in process.memory_maps())
        return {path for path in paths if path.match("/dev/shm/fd_ops*")}


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture
def start(tmp_path):
    commands = []

    def start_command(*arguments):
        commands.append(Command(tmp_path, *arguments))
        return commands[-1]

    yield start_command
    for process in (p for command in commands for p in command.processes()):
        with suppress(psutil.NoSuchProcess):  # it was already ending
            process.kill()


@pytest.mark.parametrize("launcher", EACH_LAUNCHER)
def test_every_launcher_gives_the_same_report(start, tmp_path, launcher):
    (tmp_path / ".jobs").mkdir()
    (tmp_path / ".jobs/7.json").write_text("of an earlier sweep in this folder")
    command = start("-m", *SHORT, "cache.block_size=40,64", *LAUNCHERS[launcher])
    assert command.finish() == 0, command.stderr
    refused, ran = read_csv(tmp_path)
    assert refused["error"].startswith("cache.block_size=40: cpu takes")
    result = json.loads((tmp_path / "1/result.json").read_text())
    assert float(ran["max_error"]) == result["max_error"]
    assert (ran["cache_bytes"], ran["prefix_cache.device_tokens"]) == ("2162688", "1024")
    assert refused["error"] in command.stdout and refused["error"] in Page(tmp_path).text


@pytest.mark.parametrize("launcher", EACH_LAUNCHER)
def test_ctrl_c_leaves_a_report_and_no_process(start, tmp_path, launcher):
    command = start("-m", *ENDLESS, "workload.max_requests=1,4000", *LAUNCHERS[launcher])
    wait_until(lambda: command.statuses() == ["ok", "unfinished"])
    os.killpg(command.process.pid, signal.SIGINT)
    assert command.finish() == 130
    assert [row["status"] for row in read_csv(tmp_path)] == ["ok", "interrupted"]
    assert "Traceback" not in command.stderr
    wait_until(lambda: not command.processes(), 10)


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0, 0.3])
def test_ctrl_c_while_workers_start_leaves_a_report(start, tmp_path, delay):
    command = start("-m", *ENDLESS, "workload.max_requests=3999,4000", *LAUNCHERS["joblib"])
    wait_until(lambda: any("popen_loky" in str(command_line(p)) for p in command.processes()))
    time.sleep(delay)
    os.killpg(command.process.pid, signal.SIGINT)
    assert command.finish() == 130, command.stderr
    assert {row["status"] for row in read_csv(tmp_path)} <= {"not run", "interrupted"}
    wait_until(lambda: not command.processes(), 10)


@pytest.mark.slow
def test_ctrl_c_ends_a_sweep_of_cache_servers(start, tmp_path):
    command = start("-m", *SHORT, "task=cache_server", "cache=bf16,fp16")
    assert command.process.stdout.readline().startswith("The cache is ready")
    command.process.send_signal(signal.SIGINT)
    assert command.finish() == 130
    assert [row["status"] for row in read_csv(tmp_path)] == ["ok", "not run"]


def test_a_key_of_one_choice_refuses_only_the_others():
    overrides = [*SHORT, "speculative=none,mtp", "speculative.acceptance_rate=0.5"]
    refused, ran = runner.sweep(overrides).rows()
    assert refused["error"] == "speculative.acceptance_rate: this key needs speculative=mtp"
    assert (ran["status"], ran["seeded_acceptance_rate"]) == ("ok", 0.5)


@pytest.mark.slow
def test_jobs_may_change_their_folder_and_a_typo_keeps_their_records(tmp_path):
    command = [sys.executable, "-m", "runner", "-m", *SHORT, "hydra.sweep.dir=relative"]
    subprocess.run([*command, "cache=bf16,fp16", "hydra.job.chdir=true"], cwd=tmp_path, check=True)
    assert subprocess.run([*command, "cache=bf16,fp4"], cwd=tmp_path).returncode == 2
    subprocess.run([sys.executable, "-m", "runner.sweeps", tmp_path / "relative"], check=True)
    assert [row["status"] for row in read_csv(tmp_path / "relative")] == ["ok", "ok"]


@pytest.mark.slow
def test_ctrl_c_leaves_no_prefill_process_or_shared_memory(start, tmp_path):
    options = ["task=disaggregate", "workload.max_requests=4000", "cache.num_blocks=200"]
    command = start(*ENDLESS, *options, f"hydra.run.dir={tmp_path}")
    assert command.process.stderr.readline().startswith("disaggregate: ")  # its progress
    shared = command.shared_memory()
    assert shared and len(command.processes()) == 2
    os.killpg(command.process.pid, signal.SIGINT)
    assert command.finish() == 130
    assert json.loads((tmp_path / "result.json").read_text())["status"] == "interrupted"
    assert not command.processes() and not any(path.exists() for path in shared)


@pytest.mark.slow
def test_jobs_that_the_signal_does_not_reach_stop_too(start, tmp_path):
    """As on a cluster, only the launching process gets the Ctrl-C."""
    command = start("-m", *ENDLESS, "workload.seed=1,2,3", *LAUNCHERS["joblib"])
    wait_until(lambda: command.statuses()[:2] == 2 * ["unfinished"])
    command.process.send_signal(signal.SIGINT)
    assert command.finish() == 130
    assert [row["status"] for row in read_csv(tmp_path)] == [*2 * ["interrupted"], "not run"]


@pytest.mark.slow
def test_the_report_can_be_made_after_the_command_was_killed(start, tmp_path):
    command = start("-m", *ENDLESS, "workload.max_requests=1,4000,2")
    wait_until(lambda: command.statuses()[:2] == ["ok", "unfinished"])
    command.process.kill()
    command.finish()
    assert subprocess.run([sys.executable, "-m", "runner.sweeps", tmp_path]).returncode == 1
    assert [row["status"] for row in read_csv(tmp_path)] == ["ok", "unfinished", "not run"]


def test_a_folder_takes_one_sweep_at_a_time(start, tmp_path):
    def files():
        return {p: p.read_bytes() for p in tmp_path.rglob("*") if p.suffix in (".json", ".yaml")}

    first = start("-m", *ENDLESS, "workload.max_requests=4000")
    wait_until(lambda: first.statuses() == ["unfinished"])
    before = files()
    second = start("-m", *SHORT, "cache=bf16,fp16")
    assert second.finish() == 2
    assert second.stderr.startswith(f"error: {tmp_path}: another sweep is running there")
    with pytest.raises(runner.RunnerError, match="another sweep is running"):
        runner.sweep([*SHORT, f"hydra.sweep.dir={tmp_path}"])
    assert files() == before
    first.process.kill()
    first.finish()
    assert runner.sweep([*SHORT, f"hydra.sweep.dir={tmp_path}"]).rows()[0]["status"] == "ok"


@pytest.mark.slow
def test_a_sweep_in_which_nothing_ran_is_a_refusal(start):
    command = start("+experiment=host_cache")
    assert command.finish() == 2
    assert "refused: workload.path is required" in command.stdout


@pytest.mark.slow
def test_a_sweep_over_no_values_is_a_refusal(start):
    assert start("-m", "cache=glob(z*)").finish() == 2


@pytest.mark.slow
def test_help_lists_every_group_and_choice(start):
    command = start("--help")
    assert command.finish() == 0
    for group in (path for path in CONF_DIR.iterdir() if path.is_dir() and path.name != "hydra"):
        choices = ", ".join(sorted(path.stem for path in group.iterdir()))
        assert f"\n{group.name}: {choices}\n" in command.stdout
