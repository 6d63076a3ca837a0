"""Every layer's write and attention on made-up activations."""

import numpy as np
from numpy.typing import NDArray

from runner.config.schema import ReplayTask
from runner.engine.batch import MODEL, Batch
from runner.engine.computation import Computation, last_rows
from runner.engine.step import Step
from runner.models.tensor_math import math_of
from runner.replay.activations import Activations, following_tokens, table_indices
from runner.replay.states import RunningStates
from runner.replay.verifier import Outputs, Verifier
from runner.report.serving import ReplayResult, ServingResult
from runner.setup.job import Job


class Replay(Computation):
    """The host hashes each token's prefix to an index; the device turns that into q, k and v."""

    def __init__(self, job: Job, task: ReplayTask) -> None:
        self._layers = {group.name: group.layers for group in job.layout.groups}
        self._math = math_of(job.framework.name)
        self._shape = job.shape
        rank = job.config.parallel.rank
        self._activations = Activations(job.shape, job.dtype, rank, job.layout.total_layers)
        self._table = job.upload(self._activations.table)
        self._offsets = [job.upload(offsets) for offsets in self._activations.offsets]
        self.states = RunningStates()
        self._next_tokens: list[int] = []
        self.verifier = Verifier(job, task, self._activations)

    def inputs(self, batch: Batch) -> NDArray[np.int32]:
        states = self.states.advance(batch)
        self._next_tokens = following_tokens(states[batch.output_rows])
        return table_indices(states)

    def forward(self, step: Step, group: str = MODEL) -> Outputs:
        parts, indices = self._activations, step.indices.inputs.reshape([-1, 1])
        fused = [indices.shape[0], -1, self._shape.head_dim]
        outputs = {}
        for layer in self._layers[group]:
            rows = (indices + self._offsets[layer]).reshape([-1])
            qkv = self._math.take(self._table, rows).reshape(fused)
            v = None if self._shape.mla else qkv[:, parts.v]
            out = step.attend(layer, qkv[:, parts.q], qkv[:, parts.k], v)
            outputs[layer] = last_rows(step, self._math, out)
        return outputs

    def next_tokens(self, batch: Batch, outputs: Outputs) -> list[int]:
        return self._next_tokens

    def inspect(self, batch: Batch, outputs: Outputs) -> None:
        for chunk, first in zip(batch.chunks, batch.first_outputs, strict=True):
            if self.verifier.wants(chunk):
                tokens = chunk.sequence.tokens[: chunk.end]
                self.verifier.check(chunk, tokens, outputs, first + len(chunk.drafts))

    def conclude(self, result: ServingResult) -> ReplayResult:
        verifier = self.verifier
        return ReplayResult(
            **vars(result),
            checked_rows=verifier.checked_rows,
            max_error=verifier.max_error if verifier.checked_rows else None,
            max_kernel_error=verifier.max_kernel_error if verifier.checked_rows else None,
        )
