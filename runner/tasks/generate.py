"""task=generate: greedy decoding with a real checkpoint, as proof that the cache is right."""

from __future__ import annotations

from runner.config.schema import Config, GenerateTask, NgramSpeculative
from runner.engine.batch import Sequence
from runner.engine.generate import Generate
from runner.engine.serving import Run, run_engine
from runner.report.serving import GeneratedRequest, RequestResult, ServingResult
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

    computation = Generate(job, ignore_eos=task.ignore_eos)
    if isinstance(job.config.speculative, NgramSpeculative):
        computation.drafter = NgramDrafter(job.config.speculative)
    return run(job, computation, with_text)
