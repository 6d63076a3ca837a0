"""Timing by the host's clock, and the baseline of one memcpy for each run of blocks."""

import ctypes
import functools
import statistics
import subprocess
import tempfile
import time

import numpy as np
import torch

ROUNDS = 25
# Compiled, so that the baseline does not pay for Python.
LOOP = """
typedef int (*Copy)(long dst, long src, long bytes, void* stream);
int loop(Copy copy, const long* rows, long count) {
  int failed = 0;
  for (; count--; rows += 3) failed |= copy(rows[0], rows[1], rows[2], 0);
  return failed;
}"""


def wall_microseconds(call):
    """From the call's start until the device is idle."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def take_turns(benchmark, ours, peer):
    """The median microseconds of each."""
    times = [], []
    ours(), peer()
    benchmark.pedantic(
        lambda: times[0].append(wall_microseconds(ours)),
        setup=lambda: times[1].append(wall_microseconds(peer)),
        rounds=ROUNDS,
    )
    return [statistics.median(each) for each in times]


@functools.cache
def _loop():
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/loop.so"]
        subprocess.run(command, input=LOOP.encode(), check=True)
        loop = ctypes.CDLL(command[-1]).loop
    return functools.partial(loop, ctypes.CDLL("libcuda.so.1").cuMemcpyAsync)


def memcpy_per_run(sources, src_ids, targets, dst_ids, block_bytes):
    """A call that copies each run of consecutive ids, in each pair of addresses, on its own."""
    breaks = np.flatnonzero((np.diff(dst_ids) != 1) | (np.diff(src_ids) != 1)) + 1
    starts = np.concatenate([[0], breaks])
    runs = np.stack([dst_ids[starts], src_ids[starts], np.diff(starts, append=len(dst_ids))], 1)
    bases = [(target, source, 0) for target, source in zip(targets, sources, strict=True)]
    rows = np.concatenate([runs.astype(np.int64) * block_bytes + base for base in bases])

    def call():
        assert _loop()(ctypes.c_void_p(rows.ctypes.data), ctypes.c_long(len(rows))) == 0

    return call


def one_memcpy(source, target, nbytes):
    first = np.zeros(1, np.int64)
    return memcpy_per_run([source], first, [target], first, nbytes)
