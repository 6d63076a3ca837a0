"""Checking replayed outputs against the float64 reference, which never sees the cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from fd_ops import reference
from runner.config.schema import ReplayTask
from runner.engine.batch import Chunk
from runner.errors import RunFailed
from runner.job import Job
from runner.tasks.activations import Activations, prefix_states, table_indices

TOLERANCE = 0.005  # relative L2, against the reference rounded as the cache rounds
_MAX_KEY_NUMBERS = 1 << 20  # in one check; a longer sequence has fewer of its KV heads checked


class Verifier:
    """A request's last prompt token and its very last token between them read all of its blocks."""

    def __init__(self, job: Job, task: ReplayTask, activations: Activations) -> None:
        self.checked_rows = 0
        self.max_error = 0.0
        self.max_kernel_error = 0.0
        self._job = job
        self._task = task
        self._activations = activations
        self._cos_sin = job.cos_sin
        self._threads = ThreadpoolController()

    def wants(self, chunk: Chunk) -> bool:
        request = chunk.sequence.request
        ends = chunk.end == len(request.token_ids) or chunk.sequence.finished
        return ends and request.index % self._task.check_every == 0

    def check(self, chunk: Chunk, output_of: Callable[[int], NDArray[Any]]) -> None:
        """`output_of(layer)` is the chunk's last row, `[num_heads, v_head_dim]`."""
        request, shape = chunk.sequence.request, self._job.shape
        states = prefix_states(chunk.sequence.tokens[: chunk.end], request.cache_salt)
        indices = table_indices(states[1:])
        for _ in range(min(self._task.check_layers, shape.num_layers)):
            turn, layer = divmod(self.checked_rows, shape.num_layers)
            self.checked_rows += 1
            # BLAS threads would go on spinning into the next timed step.
            with self._threads.limit(limits=1, user_api="blas"):
                error = self._compare(indices, layer, turn + layer, output_of(layer))
            if error > TOLERANCE:
                raise RunFailed(
                    f"wrong attention output: request {request.request_id!r}, position "
                    f"{chunk.end - 1}, layer {layer} is {error:.3g} from the reference "
                    f"(at most {TOLERANCE})"
                )

    def _compare(self, indices: NDArray[np.int32], layer: int, turn: int, got: Any) -> float:
        shape, source = self._job.shape, self._activations
        count = max(1, _MAX_KEY_NUMBERS // (len(indices) * shape.head_dim))
        first = turn * count % shape.num_kv_heads if count < shape.num_kv_heads else 0
        group = shape.num_heads // shape.num_kv_heads
        kv_heads, heads = slice(first, first + count), slice(first * group, (first + count) * group)
        positions = np.arange(len(indices))
        q = self._rotate(source.rows(indices[-1:], layer, source.q, heads), positions[-1:])
        k = self._rotate(source.rows(indices, layer, source.k, kv_heads), positions)
        v = None if shape.mla else source.rows(indices, layer, source.v, kv_heads)
        exact = self._attend(q, k, v)
        rounded = self._attend(
            q.astype(self._job.dtype), self._stored(k), None if v is None else self._stored(v)
        )
        error = reference.relative_error(got[heads], rounded)
        self.max_error = max(self.max_error, reference.relative_error(got[heads], exact))
        self.max_kernel_error = max(self.max_kernel_error, error)
        return error

    def _rotate(self, x: NDArray[Any], positions: NDArray[Any]) -> NDArray[np.float32]:
        shape = self._job.shape
        return reference.rope(x, positions, self._cos_sin, shape.rope_style, last=shape.mla)

    def _stored(self, x: NDArray[Any]) -> NDArray[Any]:
        layout = self._job.layout
        if layout.scale_dtype is None:
            return x.astype(layout.dtype)
        return reference.dequantize(*reference.quantize(x, layout.scale_dtype))

    def _attend(self, q: NDArray[Any], k: NDArray[Any], v: NDArray[Any] | None) -> NDArray[Any]:
        values = k[..., : self._job.shape.v_head_dim] if v is None else v
        return reference.dense_attention(q, k, values)[0][0]
