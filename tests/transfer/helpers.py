"""Child processes, and tensors with known contents."""

import json
import os
import select
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from fd_ops import frameworks
from fd_ops.devices import Device
from fd_ops.transfer import shared_zeros
from fd_ops.transfer.sharing import names
from tests import stand_in

ROOT = Path(__file__).parents[2]
# Each value that the generator yields is printed, and the next line of input is sent to it.
DRIVER = """
import importlib, json, os, sys
out, sys.stdout = os.fdopen(os.dup(1), "w"), sys.stderr
os.dup2(2, 1)
folder, module, name, arguments = json.loads(sys.argv[1])
sys.path.append(folder)
steps, reply = getattr(importlib.import_module(module), name)(*arguments), None
try:
    while True:
        print(json.dumps(steps.send(reply)), file=out, flush=True)
        reply = json.loads(sys.stdin.readline() or sys.exit())
except StopIteration:
    pass
"""


class Child:
    def __init__(self, function, arguments, prefix=()):
        module = function.__module__
        folder = Path(function.__code__.co_filename).parents[module.count(".")]
        call = json.dumps([folder, module, function.__name__, arguments], default=str)
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-c", DRIVER, call],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=ROOT,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            bufsize=0,
        )

    def read(self, timeout=120):
        """The next value that it yields."""
        assert select.select([self.process.stdout], [], [], timeout)[0], "the child hangs"
        line = self.process.stdout.readline()
        assert line, f"the child ended with status {self.process.wait()}"
        return json.loads(line)

    def tell(self, value=None):
        self.process.stdin.write(json.dumps(value).encode() + b"\n")

    def ask(self, value=None):
        self.tell(value)
        return self.read()

    def finish(self):
        self.process.stdin.close()
        assert self.process.wait(60) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()


class Children(list):
    def spawn(self, function, *arguments, prefix=()):
        self.append(Child(function, arguments, prefix))
        return self[-1]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for child in self:
            child.kill()
        names.sweep()


def native_framework(device):
    return stand_in.native_framework(Device.parse(device).kind)


def eventually(condition, timeout=10):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def noise(shape, dtype, seed):
    """Any bits, NaNs included."""
    dtype = frameworks.numpy_dtype(dtype)
    data = np.random.default_rng(seed).bytes(int(np.prod(shape)) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape).copy()


def bits(tensor):
    """The tensor as [blocks, bytes], on the host."""
    return frameworks.of(tensor).to_numpy(tensor).view(np.uint8).reshape(tensor.shape[0], -1)


def shareable_zeros(shape, dtype, device):
    if Device.parse(device).kind == "cpu":
        return shared_zeros(shape, dtype, "numpy")
    return frameworks.get(native_framework(device)).zeros(shape, dtype, device)


def overwrite(tensor, array):
    framework = frameworks.of(tensor)
    tensor[:] = framework.from_numpy(array, framework.describe(tensor).device)


def delay(device, seconds=0.1):
    """Holds up the current stream of a GPU."""
    if Device.parse(device).kind == "cuda":
        import torch

        torch.cuda._sleep(int(seconds * 1.5e9))


def shared_files(text):
    return sorted(path.name for path in Path("/dev/shm").glob(f"fd_ops.*{text}*"))
