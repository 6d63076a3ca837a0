"""task=generate: greedy decoding with a real checkpoint, as proof that the cache is right."""

from __future__ import annotations

from typing import Any

import numpy as np

from runner.config.schema import Config, GenerateTask, NgramSpeculative
from runner.engine.batch import Batch, Sequence
from runner.engine.computation import Computation, last_rows
from runner.engine.serving import Run, run_engine
from runner.engine.step import Step
from runner.errors import RunFailed
from runner.models.decoder import Decoder
from runner.models.tensor_math import math_of
from runner.models.weights import EMBEDDING, HEAD, read_weights, weight_shapes
from runner.report.result import GeneratedRequest, RequestResult, ServingResult
from runner.setup.job import Job, prepare_job
from runner.speculative.ngram import NgramDrafter
from runner.workload.tokenizer import CheckpointTokenizer


def generate(config: Config) -> ServingResult:
    assert isinstance(config.task, GenerateTask)
    return generate_job(prepare_job(config), config.task)


def generate_job(job: Job, task: GenerateTask, run: Run = run_engine) -> ServingResult:
    tokenizer = job.tokenizer
    assert isinstance(tokenizer, CheckpointTokenizer)

    def with_text(result: RequestResult, sequence: Sequence) -> GeneratedRequest:
        token_ids = sequence.generated.tolist()
        text = tokenizer.decode(token_ids) if tokenizer.available else None
        return GeneratedRequest(**vars(result), token_ids=token_ids, text=text)

    return run(job, Generate(job, ignore_eos=task.ignore_eos), with_text)


class Generate(Computation):
    def __init__(self, job: Job, *, ignore_eos: bool = False) -> None:
        checkpoint, config = job.model.checkpoint, job.model.decoder
        assert checkpoint is not None and config is not None
        self._framework = job.framework
        self.stop_tokens = frozenset() if ignore_eos else checkpoint.stop_tokens()
        if isinstance(job.config.speculative, NgramSpeculative):
            self.drafter = NgramDrafter(job.config.speculative)
        math, weights = math_of(job.framework.name), {}
        shapes = weight_shapes(job.shape, config)
        for name, array in read_weights(checkpoint.weight_files(), shapes):
            projects = array.ndim == 2 and name != EMBEDDING
            weights[name] = job.upload(math.lay_out(array) if projects else array, job.dtype)
            if name == EMBEDDING and config.tied_embeddings:
                weights[HEAD] = job.upload(math.lay_out(array), job.dtype)
        self.decoder = Decoder(job.shape, config, weights, math, job.dtype)

    def forward(self, step: Step) -> tuple[Any, Any]:
        """Each output row's best next token, and the sum of its logits to show an overflow."""
        hidden = self.decoder.hidden_states(step.indices.inputs, step.attend)
        logits = self.decoder.logits(last_rows(step, self.decoder.math, hidden))
        return logits.argmax(-1), self.decoder.math.cast(logits, "float32").sum(-1)

    def next_tokens(self, batch: Batch, outputs: tuple[Any, Any]) -> list[int]:
        tokens, sums = (self._framework.to_numpy(x)[: len(batch.output_rows)] for x in outputs)
        if not np.isfinite(sums).all():
            raise RunFailed(
                f"the logits are not finite with model.dtype={self.decoder.dtype}: "
                "the weights are damaged, or the model needs the range of bfloat16"
            )
        return list(tokens.tolist())
