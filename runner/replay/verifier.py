"""Checking replayed outputs against the float64 reference, which never sees the cache."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from fd_ops import reference
from runner.config.schema import ReplayTask
from runner.engine.batch import Chunk
from runner.errors import RunFailed
from runner.replay.activations import Activations, prefix_states, table_indices
from runner.setup.job import Job

Outputs = dict[int, Any]  # by layer: a tensor [output rows, num_heads, v_head_dim]
TOLERANCE = 0.005  # relative L2, against the reference rounded as the cache rounds
_MAX_KEY_NUMBERS = 1 << 20  # in one check; a longer sequence has fewer of its KV heads checked


class Verifier:
    """A request's last prompt token and its very last token between them read all of its blocks."""

    def __init__(self, job: Job, task: ReplayTask, activations: Activations) -> None:
        self.max_error = 0.0
        self.max_kernel_error = 0.0
        self._job = job
        self._task = task
        self._activations = activations
        self._threads = ThreadpoolController()
        self._checked: Counter[int] = Counter()  # rows, by the first layer of their pool

    @property
    def checked_rows(self) -> int:
        return self._checked.total()

    def wants(self, chunk: Chunk) -> bool:
        request = chunk.sequence.request
        ends = chunk.end in (len(request.token_ids), request.max_cached_tokens)
        return ends and request.index % self._task.check_every == 0

    def wants_drafts(self, chunk: Chunk) -> bool:
        """Entries that are not kept are checked once, in a request's first step with drafts."""
        request = chunk.sequence.request
        return chunk.start == len(request.token_ids) and request.index % self._task.check_every == 0

    def check(self, chunk: Chunk, tokens: NDArray[np.int32], outputs: Outputs, row: int) -> None:
        """`row` should follow from `tokens`. A draft layer's entries are one token ahead."""
        request, first = chunk.sequence.request, min(outputs)
        lookahead = self._job.layout.group_of(first).rule.lookahead
        indices = table_indices(prefix_states(tokens, request.cache_salt)[1 + lookahead :])
        for _ in range(min(self._task.check_layers, len(outputs))):
            turn, offset = divmod(self._checked[first], len(outputs))
            self._checked[first] += 1
            layer = first + offset
            got = self._job.framework.to_numpy(outputs[layer])[row]
            # BLAS threads would go on spinning into the next timed step.
            with self._threads.limit(limits=1, user_api="blas"):
                error = self._compare(indices, layer, turn + layer, got)
            if error > TOLERANCE:
                raise RunFailed(
                    f"wrong attention output: request {request.request_id!r}, position "
                    f"{len(indices) - 1}, layer {layer} is {error:.3g} from the reference "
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
        return reference.rope(x, positions, self._job.cos_sin, shape.rope_style, last=shape.mla)

    def _stored(self, x: NDArray[Any]) -> NDArray[Any]:
        layout = self._job.layout
        if layout.scale_dtype is None:
            return x.astype(layout.dtype)
        return reference.dequantize(*reference.quantize(x, layout.scale_dtype))

    def _attend(self, q: NDArray[Any], k: NDArray[Any], v: NDArray[Any] | None) -> NDArray[Any]:
        values = k[..., : self._job.shape.v_head_dim] if v is None else v
        return reference.dense_attention(q, k, values)[0][0]
