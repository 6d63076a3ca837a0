"""Real checkpoints from the hub."""

import re
from pathlib import Path

import pytest

from fd_ops.integrations.transformers import enable
from tests.integrations.tiny import assert_same, generate, torch, transformers

pytestmark = [pytest.mark.hub, pytest.mark.slow]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
EAGER = dict(dtype=torch.float32, attn_implementation="eager")
TOLERANCE = 2e-3


def test_the_example_of_the_docs():
    page = (Path(__file__).parents[2] / "docs/transformers.md").read_text(encoding="utf-8")
    exec(re.search(r"^```python\n(.*?)^```", page, re.M | re.S)[1], names := {})
    assert "Rome" in names["answer"]
    assert names["handle"].stats().cached_tokens >= 32


def test_smollm2_chats_as_with_eager_attention():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, **EAGER)
    questions = ["What is the capital of France?", "Explain in one sentence why the sky is blue."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    expected = generate(model, **inputs, max_new_tokens=12)
    with enable(model) as handle:
        for hit in (0, 64):
            assert_same(generate(model, **inputs, max_new_tokens=12), expected, TOLERANCE)
            assert handle.stats().cached_tokens == hit
        pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
        (answer,) = pipeline(chats[0], max_new_tokens=12, do_sample=False)
        assert answer["generated_text"][-1]["content"] == "The capital of France is Paris."
        assert handle.stats().cached_tokens == 64 + 32


def test_smolvlm_tells_pictures_apart():
    image = pytest.importorskip("PIL.Image", reason="install pillow")
    draw = pytest.importorskip("PIL.ImageDraw", reason="install pillow")
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, **EAGER)
    question = [{"type": "image"}, {"type": "text", "text": "What color is the circle?"}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True
    )

    def answer(color):
        picture = image.new("RGB", (256, 256), "white")
        draw.Draw(picture).ellipse((40, 40, 216, 216), fill=color)
        return generate(model, **processor(text=text, images=[picture], return_tensors="pt"))

    expected = {color: answer(color) for color in ("red", "blue")}
    with enable(model) as handle:
        for color, hits in [("red", 0), ("blue", 0), ("red", 80)]:
            output = answer(color)
            assert_same(output, expected[color], TOLERANCE)
            assert output.sequences.equal(expected[color].sequences)
            assert color in processor.decode(output.sequences[0, -len(output.logits) :]).lower()
            assert handle.stats().cached_tokens == hits
