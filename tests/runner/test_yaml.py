"""Users' YAML files: the clean file's result, or one line with the place and the cause."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config.load import load_config
from runner.config.own_files import check_own_files
from runner.errors import RunnerError

CLEAN = """# @package _global_
defaults:
  - override /cache: block_wise_fp8

cache:
  block_size: 32
  enable_prefix_caching: false
scheduler:
  max_num_seqs: 1000
"""
ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(9)
)
SAVED = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "blank lines": ("\n" + CLEAN.replace("\n", "  \n\n")).encode(),
    "no header": CLEAN.partition("\n")[2].encode(),
    "strings": CLEAN.replace("32", "'32'").replace("false", '"False"').encode(),
    "letter case": CLEAN.replace("false", "NO").replace("_global_", "_GLOBAL_").encode(),
    "comments first": ("---\n# Größer.\n# @author A. N. Other\n" + CLEAN).encode(),
    "underscores": CLEAN.replace("1000", "1_000").encode(),
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my conf é")
    (folder / "experiment").mkdir()

    def load_experiment(data, *overrides):
        data = data if isinstance(data, bytes) else data.encode()
        (folder / "experiment" / "mine.yaml").write_bytes(data)
        return load_config([f"hydra.searchpath=['{folder}']", "experiment=mine", *overrides])

    return load_experiment


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(load, name):
    config = load(SAVED[name])
    assert (config.cache.dtype, config.cache.block_size) == ("block_wise_fp8", 32)
    assert (config.cache.enable_prefix_caching, config.scheduler.max_num_seqs) == (False, 1000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"cache:\n\tblock_size: 32\n", "mine.yaml:2: invalid YAML: found character"),
        (b"a: 1\na: 2\n", "mine.yaml:2: invalid YAML: found duplicate key"),
        (b"a: 1\nb: caf\xe9\n", "mine.yaml: the text is not valid UTF-8; save the file as UTF-8"),
        (CLEAN.encode("utf-16"), "mine.yaml: the text is not valid UTF-8; save the file as UTF-8"),
        (b"a: 1\nb: \x01\n", "mine.yaml: unacceptable character"),
        ("a: 1\n---\nb: 2\n", "mine.yaml:2: invalid YAML: but found another document"),
        ("\n- a\n", "experiment/mine"),
        ("cache.block_size=32\n", "cache.block_size=32: unknown key"),
        (CLEAN.replace("block_size", "Block_Size"), "cache.Block_Size: unknown key; did you"),
        (CLEAN.replace("32", "many"), "cache.block_size: Value 'many'"),
        (CLEAN.replace("32", "true"), "cache.block_size: Value 'True'"),
        (CLEAN.replace("1000", "1,000"), "scheduler.max_num_seqs: Value '1,000'"),
        (CLEAN.replace("1000", "0"), "scheduler.max_num_seqs=0: must be"),
        (CLEAN.replace("1000", "${oops"), "mine.yaml: scheduler.max_num_seqs: "),
        (CLEAN.replace("  - override", "  override"), "Invalid defaults list in 'experiment/mine'"),
        (CLEAN.replace("override", "overide"), "use 'override cache: block_wise_fp8'"),
        (CLEAN.replace("block_wise_fp8", "fp8"), "cache=fp8: must be one of bf16"),
        ("cache: bf16\n", "cache: must hold keys; to choose, put `- override /cache"),
        ("cache: [bf16]\n", "experiment/mine"),
        ("task:\n", "task: must hold keys"),
        ("cache.block_size: 32\n", "cache.block_size: write a nested key"),
        (
            "a: !!python/object/apply:os.getcwd []\n",
            "mine.yaml:1: invalid YAML: could not determine",
        ),
        ("a: &a [*a]\n", "mine.yaml"),
        ("a: " + "[" * 2000, "mine.yaml: is nested more than 32 deep"),
        (ALIAS_BOMB, "mine.yaml: holds more than 20,000 values"),
        pytest.param("#" * 2**20 + "\n", "mine.yaml: is longer than 1,048,576 bytes", id="huge"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_mistake_gets_its_place_and_cause(load, text, message):
    with pytest.raises(RunnerError, match=re.escape(message)):
        load(text)


@pytest.mark.parametrize(
    "form", ["--config-dir {}", "--config-dir={}", "-cd {}", "hydra.searchpath=[file://{}]"]
)
def test_the_limits_hold_however_the_folder_is_named(tmp_path, form):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "mine.yaml").write_text(ALIAS_BOMB)
    with pytest.raises(RunnerError, match=r"mine\.yaml: holds more than"):
        check_own_files(form.format(tmp_path).split())


def test_an_emptied_section_without_choices_offers_none(load):
    with pytest.raises(RunnerError, match=r"^scheduler: must hold keys$"):
        load("scheduler:\n")


PIECES = st.sampled_from([*":-[]{}&*!|>'\"#%@?, \n\t0", "${", "???", "null", "<<", ": ", "\n- "])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, len(CLEAN)), st.integers(0, 12), st.lists(PIECES, max_size=3))
@pytest.mark.slow
def test_fuzzed_text(load, at, dropped, inserted):
    try:
        config = load(CLEAN[:at] + "".join(inserted) + CLEAN[at + dropped :])
    except RunnerError as error:
        assert "\n" not in str(error)
    else:
        assert config.cache.dtype in ("bfloat16", "block_wise_fp8")
