"""Times kernels inside CUDA graphs, by the GPU's clock, taking turns.

A graph holds one call per layer, and a time is a replay divided by the number of calls. The
contenders alternate because a busy card lowers its clock.
"""

import statistics
import time

import pytest
import torch

ROUNDS = 25
CLEARED_BYTES_PER_SECOND = 2e11  # at least
_clock = [0.0]


def gpu_seconds():
    """pytest-benchmark's timer: each replay advances it by the GPU time of one call."""
    return _clock[0]


gpu_benchmark = pytest.mark.benchmark(timer=gpu_seconds, group="gpu")


def _free_unused_memory():
    """As a capture would. For some time afterwards kernels get a seventh less from memory."""
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((reserved - torch.cuda.memory_reserved()) / CLEARED_BYTES_PER_SECOND)


class Graph:
    """`kernel(layer)` for each layer. After a replay, `result` is what the last call returned."""

    def __init__(self, kernel, layers, calls=None):
        self._inputs = kernel, layers  # the graph holds only their addresses
        self._calls, self._microseconds = calls or len(layers), []
        kernel(layers[0])
        _free_unused_memory()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            for layer in layers:
                self.result = None  # every call may reuse the output of the one before
                self.result = kernel(layer)
        self._graph.replay()

    def replay(self):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        self._graph.replay()
        stop.record()
        stop.synchronize()
        seconds = start.elapsed_time(stop) / 1e3 / self._calls
        _clock[0] += seconds
        self._microseconds.append(seconds * 1e6)
        return seconds

    def trial(self):
        """The best of a few replays, to choose among graphs. The median leaves them out."""
        seconds = min(self.replay() for _ in range(3))
        self._microseconds.clear()
        return seconds

    @property
    def microseconds(self):
        return statistics.median(self._microseconds)


def race(benchmark, ours, *others):
    """Hands our replays to pytest-benchmark, with one of each other graph before every round."""

    def replay_others():
        for graph in others:
            graph.replay()

    benchmark.pedantic(ours.replay, setup=replay_others, rounds=ROUNDS)
