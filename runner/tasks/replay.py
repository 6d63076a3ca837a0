"""task=replay: a workload through every layer's write and attention, without weights."""

from __future__ import annotations

from functools import partial

import numpy as np
from numpy.typing import NDArray

from runner.config.schema import Config, MtpSpeculative, NgramSpeculative, ReplayTask
from runner.engine.batch import Batch
from runner.engine.computation import Computation, last_rows
from runner.engine.serving import Run, run_engine
from runner.engine.step import Step
from runner.models.tensor_math import math_of
from runner.replay.activations import Activations, following_tokens, table_indices
from runner.replay.states import RunningStates
from runner.replay.verifier import Outputs, Verifier
from runner.report.result import ReplayResult
from runner.setup.job import Job, prepare_job
from runner.speculative.mtp import SeededMtp
from runner.speculative.ngram import NgramDrafter


def replay(config: Config) -> ReplayResult:
    assert isinstance(config.task, ReplayTask)
    return replay_job(prepare_job(config), config.task)


def replay_job(job: Job, task: ReplayTask, run: Run = run_engine) -> ReplayResult:
    computation = Replay(job, task)
    served = run(job, computation, lambda result, _: result)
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
        self._math = math_of(job.framework.name)
        self._shape = job.shape
        self._activations = Activations(
            job.shape, job.dtype, job.config.parallel.rank, job.layout.num_draft_layers
        )
        self._table = job.upload(self._activations.table)
        self._offsets = [job.upload(offsets) for offsets in self._activations.offsets]
        self._states = RunningStates()
        self._next_tokens: list[int] = []
        self.verifier = Verifier(job, task, self._activations)
        options = job.config.speculative
        if isinstance(options, NgramSpeculative):
            self.drafter = NgramDrafter(options)
        elif isinstance(options, MtpSpeculative):
            layers = range(job.shape.num_layers, job.layout.total_layers)
            self.drafter = SeededMtp(
                options, self._states, partial(self._run, layers), self.verifier
            )

    def inputs(self, batch: Batch) -> NDArray[np.int32]:
        states = self._states.advance(batch)
        self._next_tokens = following_tokens(states[batch.output_rows])
        return table_indices(states)

    def forward(self, step: Step) -> Outputs:
        return self._run(range(self._shape.num_layers), step)

    def _run(self, layers: range, step: Step) -> Outputs:
        parts, indices = self._activations, step.indices.inputs.reshape([-1, 1])
        fused = [indices.shape[0], -1, self._shape.head_dim]
        outputs = {}
        for layer in layers:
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
                self.verifier.check(chunk, outputs, first + len(chunk.drafts))
