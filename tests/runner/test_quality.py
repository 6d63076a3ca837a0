"""task=quality, and the warning about keys with a large bias."""

import copy
import json

import numpy as np
import pytest

import runner
from runner.errors import RunnerError
from runner.quality.scores import Scores, sensitive_layers
from tests.runner import test_generate
from tests.runner.test_generate import tiny_prompts, torch

tiny = test_generate.tiny  # the fixture
PROMPTS = tiny_prompts()[:3]


@pytest.fixture
def real(run, workload, device):
    def run_checkpoint(task, folder, *overrides):
        rows = workload([{"prompt_token_ids": ids} for ids in PROMPTS])
        limits = ["cache.block_size=16", "scheduler.max_num_batched_tokens=90"]
        where = [f"device={device.kind}", f"model.path='{folder}'", "framework=torch"]
        return run(f"task={task}", rows, limits, where, *overrides)

    return run_checkpoint


@pytest.fixture(scope="module")
def biased(tiny, tmp_path_factory):
    """Layer 0 has large biases in the channels of q and k that RoPE hardly turns."""
    model = copy.deepcopy(tiny("qwen2")[1])
    attention = model.model.layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        projection.bias.data.view(-1, 64)[:, [30, 31, 62, 63]] += torch.tensor([200, 250, 300, 400])
    folder = tmp_path_factory.mktemp("biased")
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", ["llama", "qwen3-windows"])
def test_an_exact_cache_costs_nothing_and_has_the_perplexity_of_transformers(
    run, workload, tiny, name
):
    folder, model = tiny(name)
    rows = workload([{"prompt_token_ids": ids} for ids in PROMPTS])
    options = ["task=quality", "cache=fp32", "device=cpu", "scheduler.max_num_batched_tokens=90"]
    result = run(options, rows, f"model.path='{folder}'", "framework=numpy")
    with torch.no_grad():
        losses = [model(x := torch.tensor([p]), labels=x).loss * (len(p) - 1) for p in PROMPTS[1:]]
    assert result.perplexity == pytest.approx(np.exp(float(sum(losses)) / 231), rel=1e-4)
    assert (result.positions, result.kl_divergence, result.top1_agreement) == (234, 0, 1)
    assert result.perplexity == result.exact_perplexity
    assert (result.layer_errors, result.override) == ([0, 0], None)


def test_a_prompt_may_fill_the_models_positions(run, workload, tiny):
    rows = workload([{"prompt_token_ids": [5] * 512}])
    options = ["task=quality", "cache=fp32", "device=cpu", "framework=numpy"]
    assert run(options, rows, f"model.path='{tiny('llama')[0]}'").positions == 512


def test_fewer_bits_cost_more(real, tiny):
    results = [real("quality", tiny("llama")[0], f"cache={c}") for c in ("int8", "k8v4", "int4")]
    scales = 8 if results[0].model_dtype == "float32" else 4
    assert [r.cache_bytes_per_token for r in results] == [4 * (n + scales) for n in (128, 96, 64)]
    assert 0 < 10 * results[0].kl_divergence < results[1].kl_divergence < results[2].kl_divergence
    assert len({result.exact_perplexity for result in results}) == 1
    assert all(0.05 < error < 0.25 for error in results[2].layer_errors)
    stored = json.loads(json.dumps(results[0].to_dict()))
    assert (stored["groups"][0]["cache_format"], stored["sensitive_layers"]) == ("int8", [])
    assert f"'{stored['override']}'" in str(results[0]) and "worst tenth" in str(results[0])


@pytest.mark.parametrize("cache", ["block_wise_fp8", "int8"])
def test_a_large_key_bias_is_found_and_its_override_cures_it(real, biased, cache, caplog):
    ruined = real("quality", biased, f"cache={cache}")
    assert (ruined.sensitive_layers, ruined.override) == ([0], "cache.exact_layers=[0]")
    assert ruined.layer_errors[1] < 0.08 and ruined.layer_errors[0] > 0.15
    cured = real("quality", biased, f"cache={cache}", ruined.override)
    assert cured.layer_errors == [0, ruined.layer_errors[1]]
    assert cured.cache_bytes_per_token > ruined.cache_bytes_per_token
    assert cured.kl_divergence < ruined.kl_divergence / 5

    assert real("generate", biased, f"cache={cache}", ruined.override).status == "ok"
    assert "ruins" not in caplog.text
    real("generate", biased, f"cache={cache}")
    assert f"{cache} ruins the attention of layer 0:" in caplog.text
    assert "Add 'cache.exact_layers=[0]'" in caplog.text


@pytest.mark.paddle
def test_paddle_measures_the_same(real, tiny, device):
    if device.kind != "cpu":
        pytest.skip("Paddle is for the CPU here")
    options = "quality", tiny("llama")[0], "cache=k8v4"
    ours, theirs = real(*options), real(*options, "framework=paddle")
    assert theirs.kl_divergence == pytest.approx(ours.kl_divergence, rel=0.05)


def test_the_divergence_is_of_the_exact_model_from_the_chosen():
    scores = Scores()
    scores.add(
        np.log([[0.9, 0.1], [0.3, 0.7]]) + 5, np.log([[0.4, 0.6], [0.3, 0.7]]), np.array([0])
    )
    assert scores.figures() == pytest.approx(
        dict(
            positions=2,
            kl_divergence=(0.9 * np.log(0.9 / 0.4) + 0.1 * np.log(0.1 / 0.6)) / 2,
            top1_agreement=0.5,
            perplexity=1 / 0.4,
            exact_perplexity=1 / 0.9,
        )
    )


@pytest.mark.parametrize(
    ("errors", "layers"),
    [([0.1, 0.12, 0.3, 0], [2]), ([0.9, 1.1], [0, 1]), ([0.001, 0.001, 0.01], []), ([], [])],
)
def test_which_layers_stand_out(errors, layers):
    assert sensitive_layers(errors) == layers


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("cache.exact_layers=[3]", r"cache.exact_layers=\[3\]: .*0 to 2, got 3"),
        ("cache.exact_layers=[-1]", "must be a list of layer numbers"),
        ("cache=int4 model.head_dim=80", "int4 needs keys whose head size is a multiple of 32"),
        ("cache=k8v4 model=deepseek-v3 model.head_dim=576", "MLA takes only int8, got k8v4"),
        ("cache.exact_layers=4", r"cache.exact_layers=\[4\]: .*0 to 2, got 4"),
        ("cache=int4 device=iluvatar", "cache=int4: iluvatar has no integer formats"),
        ("cache=int8 device=xpu task=capacity", "cache=int8: xpu has no integer formats"),
    ],
)
def test_refusals(run, small, overrides, message):
    with pytest.raises(RunnerError, match=message):
        run(small, overrides.split())


def test_a_sweep_charts_quality_against_bytes(tiny, workload, tmp_path):
    rows = workload([{"prompt_token_ids": PROMPTS[1]}])
    options = ["task=quality", f"model.path='{tiny('llama')[0]}'", "device=cpu", "framework=numpy"]
    sweep = runner.sweep([*options, *rows, "cache=int8,int4", f"hydra.sweep.dir='{tmp_path}/s'"])
    assert [row["status"] for row in sweep.rows()] == ["ok", "ok"]
    page = (tmp_path / "s" / "report.html").read_text(encoding="utf-8")
    assert 'alt="KL divergence in nats against cache per token"' in page
