"""Decode steps as CUDA graphs, one for each padded batch size."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fd_ops.devices import Device
from runner.engine.batch import Indices
from runner.engine.step import AttentionSetup, Step

Forward = Callable[[Step], Any]
# Records a function's device work; the result does that work again and returns its outputs.
Capture = Callable[[Callable[[], Any]], Callable[[], Any]]
_VECTORS = 4  # inputs, positions, slots and seq_lens


def graph_sizes(max_num_seqs: int) -> list[int]:
    """1, 2, 4, 8, 12, 16, 24, 32, 48 and so on, ending with `max_num_seqs`."""
    powers = [1 << bit for bit in range(max_num_seqs.bit_length())]
    sizes = {*powers, *(power * 3 // 2 for power in powers if power >= 8), max_num_seqs}
    return sorted(size for size in sizes if size <= max_num_seqs)


def cuda_capture(device: Device) -> Capture:
    """Captures with torch. The graphs share their memory, since only one runs at a time."""
    torch = importlib.import_module("torch")
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device.index)

    def capture(work: Callable[[], Any]) -> Callable[[], Any]:
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a copy by any other thread would spoil the capture.
        recording = torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")
        with torch.cuda.device(device.index), recording:
            outputs = work()

        def replay() -> Any:
            graph.replay()
            return outputs

        return replay

    return capture


class _Graph(NamedTuple):
    buffer: Any  # int32: the graph's indices, one after the other
    replay: Callable[[], Any]
    plan: Any  # kept alive, because the graph holds its addresses


class DecodeGraphs:
    """Each graph reads its indices from one fixed buffer, and refreshes its own plan from them."""

    def __init__(
        self,
        setup: AttentionSetup,
        forward: Forward,
        max_num_seqs: int,
        table_width: int,
        capture: Capture,
    ) -> None:
        self._setup = setup
        self._table_width = table_width
        self._torch = importlib.import_module("torch")
        # Largest first, so that the smaller graphs fit in the memory that it took.
        sizes = reversed(graph_sizes(max_num_seqs))
        self._graphs = {size: self._record(size, forward, capture) for size in sizes}

    def run(self, indices: Indices) -> Any:
        """Run a batch with one token for each sequence. The outputs end in padding rows."""
        count, width = indices.block_table.shape
        size = min(size for size in self._graphs if size >= count)
        packed = self._padding(size)
        views = self._views(packed, size)
        for view, values in zip(views[:_VECTORS], indices[:_VECTORS], strict=True):
            view[:count] = values
        views.block_table[:count, :width] = indices.block_table
        graph = self._graphs[size]
        graph.buffer.copy_(self._torch.from_numpy(packed))
        return graph.replay()

    def _record(self, size: int, forward: Forward, capture: Capture) -> _Graph:
        cache = self._setup.cache
        buffer = cache.framework.from_numpy(self._padding(size), cache.device)
        indices = self._views(buffer, size)
        # An eager run allocates the plan and loads the kernels, which a capture must not do.
        warm_up = Step(self._setup, indices)
        forward(warm_up)
        replay = capture(lambda: forward(Step(self._setup, indices, plan=warm_up.plan)))
        return _Graph(buffer, replay, warm_up.plan)

    def _padding(self, size: int) -> Any:
        """Rows that write nothing and see nothing."""
        packed = np.zeros(size * (_VECTORS + self._table_width), np.int32)
        self._views(packed, size).slots[:] = -1
        return packed

    def _views(self, packed: Any, size: int) -> Indices:
        inputs, positions, slots, seq_lens = packed[: _VECTORS * size].reshape(_VECTORS, size)
        block_table = packed[_VECTORS * size :].reshape(size, self._table_width)
        return Indices(inputs, positions, slots, seq_lens, block_table)
