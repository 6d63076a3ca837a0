"""SmolLM2 on the CPU with n-gram drafts, in turns with plain decoding."""

import json
import statistics

import pytest

from runner.config.load import load_config
from runner.tasks import run_task
from tests.runner.repeating import REPEAT_REQUEST, SMOLLM2

ROUNDS = 3
QUESTION = {"messages": [{"role": "user", "content": "Explain how a rainbow forms."}]}
REQUESTS = {"repeat": REPEAT_REQUEST, "question": QUESTION}


@pytest.mark.hub
@pytest.mark.parametrize("framework", [pytest.param("paddle", marks=pytest.mark.paddle), "torch"])
@pytest.mark.parametrize("name", REQUESTS)
def test_ngram(benchmark, name, framework, tmp_path):
    path = tmp_path / "request.jsonl"
    path.write_text(json.dumps(REQUESTS[name]))
    settings = [*SMOLLM2, f"framework={framework}", "workload=file", f"workload.path='{path}'"]
    settings.append(f"workload.max_new_tokens={8 if benchmark.disabled else 90}")
    plain, drafted = [], []

    def run(results, method):
        results.append(run_task(load_config([*settings, f"speculative={method}"])))

    benchmark.pedantic(
        run, setup=lambda: run(plain, "none") or ((drafted, "ngram"), {}), rounds=ROUNDS
    )
    pairs = list(zip(plain, drafted, strict=True))
    figures = {
        "decode": statistics.median(
            b.decode_tokens_per_s / a.decode_tokens_per_s for a, b in pairs
        ),
        "with_prefill": statistics.median(a.seconds / b.seconds for a, b in pairs),
        "steps": drafted[0].steps,
        "plain_steps": plain[0].steps,
        "accepted": drafted[0].accepted_draft_tokens,
        "proposed": drafted[0].draft_tokens,
    }
    benchmark.extra_info.update(figures)
    print(f"\n{name}, {framework}:", ", ".join(f"{k} {v:.3g}" for k, v in figures.items()))
    assert drafted[0].requests[0].token_ids == plain[0].requests[0].token_ids
    if name == "repeat" and not benchmark.disabled:
        assert figures["decode"] >= 1.5
