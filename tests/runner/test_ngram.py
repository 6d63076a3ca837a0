"""speculative=ngram gives the tokens of plain greedy decoding."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config.load import load_config
from runner.engine.batch import Batch, Chunk, Sequence
from runner.engine.drafting import verify
from runner.engine.generate import Generate
from runner.models.decoder import Decoder
from runner.speculative.ngram import NgramDrafter, longest_repeat
from runner.workload.request import Request
from tests.runner.repeating import REPEAT_REQUEST, SMOLLM2
from tests.runner.test_generate import FLOAT32, FP8, HALF, tiny, worst_choice  # noqa: F401

EAGER = ["speculative=ngram", "speculative.min_ngram_size=1"]
# Every token of the tiny vocabulary occurs in it, so there is always a draft, and it is wrong.
ALL_TOKENS = np.random.default_rng(0).permutation(300).tolist()


def sequence_of(tokens):
    ids = np.array(tokens, np.int32)
    return Sequence(Request(index=0, request_id="0", token_ids=ids, max_new_tokens=9, where=""))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(1, 6))
def test_the_longest_and_then_the_latest_repeat_is_found(tokens, max_size):
    repeats = [
        (size, end)
        for size in range(1, max_size + 1)
        for end in range(size, len(tokens))
        if tokens[end - size : end] == tokens[-size:]
    ]
    assert longest_repeat(np.int32(tokens), max_size) == max(repeats, default=(0, 0))


@pytest.mark.parametrize(
    ("context", "drafts"),
    [
        (b"abcdefghij abc", b"defg"),
        (b"xabc1234 yabc5678 xabc", b"1234"),
        (b"xabc1234 yabc5678 zabc", b"5678"),
        (b"abcabc", b"abca"),
        (b"abcdefghij bc", b""),
        (b"a", b""),
    ],
)
def test_proposals(context, drafts):
    options = load_config(["speculative=ngram", "speculative.min_ngram_size=3"]).speculative
    assert bytes(NgramDrafter(options).propose(sequence_of(list(context)), 4)) == drafts


def test_verification_ends_at_a_wrong_draft_or_a_stop_token():
    drafts = [(1, 2, 3), (), (1, 2, 3), (1, 2, 3), (1, 0, 3)]
    chosen = [1, 2, 3, 4, 5, 6, 2, 3, 4, 1, 7, 3, 4, 1, 0, 3, 4]
    chunks = [Chunk(sequence_of([8, 9]), 1, 2 + len(d), True, True, d) for d in drafts]
    verified, tokens = verify(Batch(chunks, paged=None), chosen, frozenset([0]))
    assert tokens == [4, 5, 6, 7, 0]
    assert [(c.end, c.drafts, c.rejected) for c in verified.chunks] == [
        (5, (1, 2, 3), 0),
        (2, (), 0),
        (2, (), 3),
        (3, (1,), 2),
        (3, (1,), 2),
    ]


@pytest.mark.parametrize(("cache", "margin"), [("bf16", HALF), ("block_wise_fp8", FP8)])
def test_rejected_drafts_leave_no_trace(run, workload, tiny, device, cache, margin):  # noqa: F811
    folder, model = tiny("llama")
    prompts = [ALL_TOKENS, ALL_TOKENS[:290], [3, 4] * 9, [5]]
    result = run(
        ["task=generate", f"model.path='{folder}'", f"device={device.kind}", "framework=torch"],
        [f"cache={cache}", "cache.block_size=16", *EAGER],
        workload([{"prompt_token_ids": ids} for ids in prompts], max_new_tokens=40),
    )
    assert worst_choice(model, prompts, result) < margin
    assert [request.generated_tokens for request in result.requests] == [40] * 4
    assert 0 < result.accepted_draft_tokens < result.draft_tokens / 2


@pytest.mark.parametrize("framework", [pytest.param("paddle", marks=pytest.mark.paddle), "numpy"])
def test_a_tight_cache(run, workload, tiny, framework):  # noqa: F811
    folder, model = tiny("qwen3")
    prompts = [ALL_TOKENS[start : start + 20] for start in (0, 20, 40)]
    result = run(
        ["task=generate", f"model.path='{folder}'", "device=cpu", f"framework={framework}"],
        ["cache=fp32", "cache.block_size=16", "cache.num_blocks=7", *EAGER],
        workload([{"prompt_token_ids": ids} for ids in prompts], max_new_tokens=45),
    )
    assert worst_choice(model, prompts, result) < FLOAT32
    assert result.preemptions
    assert result.accepted_draft_tokens


def record_margins(patch):
    """For each request, how far each of its tokens' logit is ahead of the second best."""
    margins, latest = defaultdict(list), []
    logits, next_tokens = Decoder.logits, Generate.next_tokens

    def keep_logits(self, hidden_states):
        latest[:] = [logits(self, hidden_states)]
        return latest[0]

    def note_margins(self, batch, outputs):
        for chunk, row in zip(batch.chunks, np.sort(latest[0].numpy()), strict=True):
            if chunk.samples:
                margins[chunk.sequence.request.index].append(row[-1] - row[-2])
        return next_tokens(self, batch, outputs)

    patch.setattr(Decoder, "logits", keep_logits)
    patch.setattr(Generate, "next_tokens", note_margins)
    return margins


@pytest.mark.hub
@pytest.mark.paddle
@pytest.mark.parametrize(("cache", "tie"), [("fp32", FLOAT32), ("block_wise_fp8", HALF)])
@pytest.mark.slow
def test_smollm2_gives_the_tokens_of_plain_decoding(run, workload, cache, tie):
    question = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    rows = workload([REPEAT_REQUEST, question, REPEAT_REQUEST], max_new_tokens=24)
    settings = [*SMOLLM2, *rows, "framework=paddle", f"cache={cache}"]
    with pytest.MonkeyPatch.context() as patch:
        margins = record_margins(patch)
        plain = run(settings)
    drafted = run(settings, "speculative=ngram")
    compared = 0
    for index, (want, got) in enumerate(zip(plain.requests, drafted.requests, strict=True)):
        # A product of several rows differs from one row's in the last bit, which can decide a tie.
        ties = (step for step, margin in enumerate(margins[index]) if margin < tie)
        end = next(ties, len(want.token_ids))
        compared += end
        assert got.token_ids[:end] == want.token_ids[:end]
    assert compared > sum(request.generated_tokens for request in plain.requests) / 2
    assert drafted.requests[2].cached_tokens >= 64
    assert drafted.draft_tokens > drafted.accepted_draft_tokens > 16
    assert drafted.steps < plain.steps
