"""Runner processes for the tests of sharing and disaggregation."""

import json
import os
import select
import subprocess
import sys

import psutil

from fd_ops.transfer.sharing import names
from tests.transfer.helpers import ROOT


class Runner:
    def __init__(self, overrides, folder, prefix):
        self._folder = folder
        self._errors = folder / "stderr"
        command = [*prefix, sys.executable, "-m", "runner", *overrides, f"hydra.run.dir='{folder}'"]
        with self._errors.open("w") as errors:
            self.process = subprocess.Popen(
                command, cwd=ROOT, stdout=subprocess.PIPE, stderr=errors, bufsize=0
            )

    def line(self):
        assert select.select([self.process.stdout], [], [], 180)[0], "the runner hangs"
        line = self.process.stdout.readline().decode()
        assert line, self._errors.read_text()
        return line

    def result(self, status=0):
        self.process.communicate(timeout=300)
        assert self.process.returncode == status, self._errors.read_text()
        return json.loads((self._folder / "result.json").read_text())


def command_line(process):
    """Empty if the process has ended."""
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def shared_names():
    return list(names.SHARED_MEMORY.glob(f"fd_ops.*{os.environ['FD_OPS_NAMESPACE']}*"))
