"""task=replay: a workload through every layer's write and attention, without weights."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from runner.config.schema import Config, ReplayTask
from runner.engine.batch import Batch, Chunk, Sequence
from runner.engine.computation import Computation, last_rows
from runner.engine.step import Step
from runner.job import Job, prepare_job
from runner.result import ReplayResult
from runner.tasks.activations import (
    Activations,
    following_tokens,
    prefix_states,
    table_indices,
    token_hashes,
)
from runner.tasks.serving import build_engine, serve
from runner.tasks.verifier import Verifier
from runner.tensor_math import math_of


def replay(config: Config) -> ReplayResult:
    assert isinstance(config.task, ReplayTask)
    job = prepare_job(config)
    computation = Replay(job, config.task)
    served = serve(job, build_engine(job, computation))
    verifier = computation.verifier
    return ReplayResult(
        **vars(served),
        checked_rows=verifier.checked_rows,
        max_error=verifier.max_error if verifier.checked_rows else None,
        max_kernel_error=verifier.max_kernel_error if verifier.checked_rows else None,
    )


class Replay(Computation):
    """The host hashes each token's prefix to an index; the device turns that into q, k and v."""

    def __init__(self, job: Job, task: ReplayTask) -> None:
        self._framework = job.framework
        self._math = math_of(job.framework.name)
        self._shape = job.shape
        self._activations = Activations(job.shape, job.dtype, job.config.parallel.rank)
        self._table = job.upload(self._activations.table)
        self._offsets = [job.upload(offsets) for offsets in self._activations.offsets]
        # Where each sequence's latest chunk ended and its state there, so that a step hashes only
        # its own tokens.
        self._latest: WeakKeyDictionary[Sequence, tuple[int, np.uint64]] = WeakKeyDictionary()
        self.verifier = Verifier(job, task, self._activations)

    def inputs(self, batch: Batch) -> NDArray[np.int32]:
        hashes = token_hashes(batch.token_ids, batch.positions)
        sums, starts = np.cumsum(hashes), batch.offsets[:-1]
        before = np.array([self._state_before(chunk) for chunk in batch.chunks], np.uint64)
        states = sums + (before - sums[starts] + hashes[starts])[batch.owners]
        for chunk, state in zip(batch.chunks, states[batch.offsets[1:] - 1], strict=True):
            self._latest[chunk.sequence] = chunk.end, state
        return table_indices(states)

    def _state_before(self, chunk: Chunk) -> np.uint64:
        sequence = chunk.sequence
        end, state = self._latest.get(sequence, (-1, np.uint64(0)))
        if end != chunk.start:
            state = prefix_states(sequence.tokens[: chunk.start], sequence.request.cache_salt)[-1]
        return state

    def forward(self, step: Step) -> list[Any]:
        """For each layer, the output of each sequence's last token."""
        parts, indices = self._activations, step.indices.inputs.reshape([-1, 1])
        fused = [indices.shape[0], -1, self._shape.head_dim]
        outputs = []
        for layer, offsets in enumerate(self._offsets):
            qkv = self._math.take(self._table, (indices + offsets).reshape([-1])).reshape(fused)
            v = None if self._shape.mla else qkv[:, parts.v]
            out = step.attend(layer, qkv[:, parts.q], qkv[:, parts.k], v)
            outputs.append(last_rows(step, self._math, out))
        return outputs

    def next_tokens(self, batch: Batch, outputs: list[Any]) -> list[int]:
        return following_tokens(np.array([self._latest[c.sequence][1] for c in batch.chunks]))

    def inspect(self, batch: Batch, outputs: list[Any]) -> None:
        for row, chunk in enumerate(batch.chunks):
            if self.verifier.wants(chunk):
                self._check(chunk, row, outputs)

    def _check(self, chunk: Chunk, row: int, outputs: list[Any]) -> None:
        self.verifier.check(chunk, lambda layer: self._framework.to_numpy(outputs[layer])[row])
