"""`generate` works as before, refuses clearly, and never leaves a block held."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fd_ops.cache import CacheStats, DiskStore
from fd_ops.cache.manager.leases.state import LeaseState
from fd_ops.integrations.transformers import enable
from tests.integrations.tiny import (
    COMMON,
    Pair,
    assert_same,
    build,
    generate,
    padded,
    tokens,
    torch,
    transformers,
)

PROMPT = padded([tokens(40)])


@pytest.fixture
def pair():
    pair = Pair(build("llama"))
    with pair.handle:
        yield pair


class Streamer:
    def __init__(self, action=lambda: None):
        self.seen, self.action = [], action

    def put(self, value):
        self.seen += value.flatten().tolist()
        if len(self.seen) == 43:
            self.action()

    def end(self):
        self.seen.append("end")


def test_transformers_is_imported_only_when_used():
    code = "import sys, fd_ops; fd_ops.integrations.transformers.enable; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers"} & set(modules)


def test_a_hit_is_not_computed_again(pair):
    pair.check(**PROMPT)
    widths = []
    pair.model.model.layers[0].mlp.register_forward_hook(lambda _, x, y: widths.append(y.shape[1]))
    assert pair.check(**PROMPT, max_new_tokens=3) == 32
    assert widths == [8, 1, 1]
    assert isinstance(pair.handle.stats(), CacheStats)


@pytest.mark.parametrize(
    "options",
    [
        dict(do_sample=True, num_return_sequences=3),
        dict(do_sample=True, top_p=0.8, temperature=2.0),
        dict(use_cache=False),
        dict(guidance_scale=2.0),
        dict(prefill_chunk_size=18),
    ],
    ids=lambda options: "-".join(options),
)
def test_options_of_generate(pair, options):
    pair.check(**PROMPT, **options)
    assert pair.check(**PROMPT, **options) >= 16


def test_a_long_prompt_fits_where_only_windows_do():
    model = build("qwen3", layer_types=["sliding_attention"] * 2, max_position_embeddings=1 << 14)
    with enable(model, memory_bytes=5000 * 1024):  # a token has 1 KiB
        ours = generate(model, **padded([tokens(9000)]))
    # Two windows of 20 reach back 38 tokens.
    positions = torch.arange(8950, 9000)[None]
    eager = generate(model, **padded([tokens(9000)[-50:]]), position_ids=positions)
    torch.testing.assert_close(ours.logits, eager.logits, atol=2e-4, rtol=0)


def test_hidden_states_cover_the_whole_prompt(pair):
    pair.check(**PROMPT)
    assert pair.check(**PROMPT, output_hidden_states=True) == 0
    expected = generate(pair.eager, **PROMPT, output_hidden_states=True).hidden_states
    torch.testing.assert_close(pair.output.hidden_states, expected, atol=2e-4, rtol=0)


def test_streamers_and_plain_outputs(pair):
    streamer = Streamer()
    output = pair.model.generate(PROMPT["input_ids"], max_new_tokens=5, streamer=streamer)
    assert output.equal(pair.eager.generate(**PROMPT, max_new_tokens=5))
    assert streamer.seen == [*output[0].tolist(), "end"]


def test_the_returned_cache_can_be_passed_back(pair):
    pair.check(**PROMPT, max_new_tokens=10)
    cache, next_turn = pair.output.past_key_values, pair.output.sequences[0].tolist() + tokens(4)
    assert pair.check(**padded([next_turn]), past_key_values=cache) == 48


def test_threads_take_turns(pair):
    prompts = [padded([tokens(40, seed)]) for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(lambda prompt: generate(pair.model, **prompt), prompts))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_same(output, generate(pair.eager, **prompt), pair.tolerance)


def test_direct_calls_keep_their_results(pair):
    pair.check(**PROMPT)
    assert pair.model(**PROMPT).logits.equal(pair.eager(**PROMPT).logits)


def test_a_compiled_forward(pair):
    pair.model.forward = torch.compile(pair.model.forward, backend="eager")
    assert [pair.check(**PROMPT, max_new_tokens=2) for _ in range(2)] == [0, 32]
    torch.compiler.reset()
    pair.model.forward = torch.compile(pair.model.forward, backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="leave out fullgraph"):
        generate(pair.model, **PROMPT)
    assert not pair.held()


def test_disable_undoes_everything():
    model = build("llama")
    model.set_attn_implementation("sdpa")
    attributes = [set(vars(module)) for module in model.modules()]
    with enable(model) as handle:
        generate(model, **PROMPT)
        with pytest.raises(ValueError, match="already enabled"):
            enable(model)
    handle.disable()
    assert attributes == [set(vars(module)) for module in model.modules()]
    assert model.config._attn_implementation == "sdpa"
    assert generate(model, **PROMPT).past_key_values.get_seq_length() == 45
    assert handle.stats().lookups == 1
    model.train()(**PROMPT, labels=PROMPT["input_ids"]).loss.backward()
    assert Pair(model.eval()).check(**PROMPT) == 0


@pytest.mark.parametrize("family", ["llama", "bamba"])
def test_a_store_serves_another_copy_of_the_same_weights_only(family, tmp_path):
    for scale, expected in [(1, 0), (1, 32), (2, 0)]:
        torch.manual_seed(0)
        model = build(family)
        model.get_input_embeddings().weight.data *= scale
        pair = Pair(model, stores=[DiskStore(tmp_path, 1 << 26)])
        with pair.handle:
            assert pair.check(**PROMPT) == pair.handle.stats().disk_tokens == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(output_attentions=True), "attention weights"),
        (dict(past_key_values=transformers.DynamicCache()), "no cache"),
        (dict(cache_implementation="static"), "no cache"),
        (dict(attention_mask=torch.ones(1, 50).triu(1)), "whole conversation"),
        (dict(attention_mask=torch.zeros(1, 40)), "only zeros"),
        (padded([tokens(40), tokens(30)], "right") | dict(prefill_chunk_size=16), "in one piece"),
        (padded([tokens(4000, seed) for seed in range(2)]), "larger memory_bytes"),
    ],
)
def test_refused_calls(pair, options, message):
    with pytest.raises((NotImplementedError, ValueError, MemoryError), match=message):
        generate(pair.model, **PROMPT | options)
    assert not pair.held()
    pair.check(**PROMPT)


def test_training_weights_and_masks_are_refused_in_direct_calls(pair):
    ids = PROMPT["input_ids"]
    with pytest.raises(NotImplementedError, match="attention weights"):
        pair.model(ids, output_attentions=True)
    with pytest.raises(NotImplementedError, match="mask"):
        pair.model(ids, attention_mask=torch.zeros(1, 1, 40, 40))
    pair.model.train()
    for call in (pair.model, pair.model.generate):
        with pytest.raises(NotImplementedError, match="training"):
            call(ids)


def test_a_window_that_only_the_cache_has_is_never_crossed():
    pair = Pair(build("llama", sliding_window=45))
    pair.check(**PROMPT, max_new_tokens=6)
    with pytest.raises(NotImplementedError, match="window of 45 tokens"):
        generate(pair.model, **PROMPT, max_new_tokens=7)


def test_an_assistant_on_fd_ops_is_refused(pair):
    with pytest.raises(NotImplementedError, match="only the main model"):
        generate(pair.eager, **PROMPT, assistant_model=pair.model)


def test_a_model_can_be_saved_but_not_copied(pair, tmp_path):
    pair.model.save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(generate(saved, **PROMPT), generate(pair.model, **PROMPT), pair.tolerance)
    with pytest.raises(TypeError, match="disable fd-ops first"):
        copy.deepcopy(pair.model)


def test_a_model_that_was_converted_is_refused(pair):
    with pytest.raises(RuntimeError, match="enable it again"):
        generate(pair.model.bfloat16(), **PROMPT)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("bloom", {}, "AttentionInterface"),
        ("gemma3_text", dict(use_bidirectional_attention=True), "mask"),
        ("recurrent_gemma", dict(num_hidden_layers=3), "outside its cache"),
        ("bart", {}, "encoder-decoder"),
    ],
)
def test_refused_models_stay_as_they_were(family, changes, message):
    config = transformers.AutoConfig.for_model(family, **COMMON | changes)
    if family == "bart":
        config.update(dict(decoder_layers=1, encoder_ffn_dim=8, decoder_ffn_dim=8))
    auto = "AutoModelForSeq2SeqLM" if family == "bart" else "AutoModelForCausalLM"
    model = getattr(transformers, auto).from_config(config)
    before = model.config._attn_implementation
    with pytest.raises(NotImplementedError, match=message):
        enable(model)
    assert model.training and "generate" not in vars(model)
    assert model.config._attn_implementation == before


def test_a_model_that_works_on_its_cached_keys_is_refused():
    class Centring:
        def __init__(self, cache):
            self.cache = cache

        def update(self, k, v, *args, **kwargs):
            k, v = self.cache.update(k, v, *args, **kwargs) if self.cache is not None else (k, v)
            return k, v - v.mean(dim=2, keepdim=True)

    def centre(module, args, kwargs):
        name = "cache" if "cache" in kwargs else "past_key_values"
        return args, kwargs | {name: Centring(kwargs[name])}

    model = build("llama")
    model.model.layers[0].self_attn.register_forward_pre_hook(centre, with_kwargs=True)
    with pytest.raises(NotImplementedError, match="off those of eager attention"):
        enable(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(block_size=24), "block_size must be"),
        (dict(cache_format="int3"), "cache_format must be"),
        (dict(memory_bytes=100), "only 100 were given"),
        (dict(host_bytes=100), "host_bytes"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        enable(build("llama"), **options)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["between steps", "between layers"])
@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_an_exception_leaves_no_block_held_or_half_written(family, where, error):
    def fail(*_):
        raise error

    pair = Pair(build(family))
    layer = pair.model.model.layers[1]
    hook = layer.register_forward_pre_hook(fail if where == "between layers" else lambda *_: None)
    with pytest.raises(error):
        generate(pair.model, **PROMPT, streamer=Streamer(fail))
    hook.remove()
    assert not pair.held()
    assert pair.check(**PROMPT) == (32 if where == "between steps" else 0)


def test_ctrl_c_inside_the_manager_empties_the_cache(pair, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LeaseState, "commit", interrupt)
        generate(pair.model, **PROMPT)
    assert not pair.held()
    assert [pair.check(**PROMPT) for _ in range(2)] == [0, 32]
