"""Users' YAML files: the clean file's result, or file, line and cause."""

import gzip
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config.load import load_config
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
SAVED = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "gzip": gzip.compress(CLEAN.encode()),
    "blank lines": ("\n" + CLEAN.replace("\n", "  \n\n")).encode(),
    "ctrl-z": (CLEAN + "\x1a").encode(),
    "strings": CLEAN.replace("32", "'32'").replace("false", '"False"').encode(),
    "letter case": CLEAN.replace("false", "NO").replace("_global_", "_GLOBAL_").encode(),
    "comments first": ("---\n# Größer.\n# @author A. N. Other\n" + CLEAN).encode(),
    "underscores": CLEAN.replace("1000", "1_000").encode(),
}
ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
GLOBAL = "# @package _global_\n"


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
        (b"cache:\n\tblock_size: 32\n", "2: invalid YAML: found character '\\t'"),
        (b"a: 1\na: 2\n", "2: invalid YAML: found duplicate key"),
        (b"a: 1\nb: caf\xe9\n", "2: the text is not valid UTF-8"),
        (b"a: 1\nb: \x01\n", "2: invalid YAML: special characters"),
        ("a: 1\n---\nb: 2\n", "2: invalid YAML: but found another document"),
        ("\n- a\n", "2: expected lines of `key: value`"),
        ("cache.block_size=32\n", "1: expected lines of `key: value`"),
        ("cache:\n  block_size: 32\n", "1: an experiment starts with the line `# @package"),
        (CLEAN.replace("block_size", "Block_Size"), "6: cache.Block_Size: unknown key; did you"),
        (CLEAN.replace("32", "many"), "6: cache.block_size: Value 'many'"),
        (CLEAN.replace("32", "true"), "6: cache.block_size: Value 'True'"),
        (CLEAN.replace("1000", "1,000"), "9: scheduler.max_num_seqs: Value '1,000'"),
        (CLEAN.replace("1000", "0"), "9: scheduler.max_num_seqs=0: must be"),
        (CLEAN.replace("1000", "0100"), "9: YAML reads 0100 in base 8"),
        (CLEAN.replace("1000", "1:30"), "9: YAML reads 1:30 in base 8 or 60"),
        (CLEAN.replace("1000", "${oops"), "9: "),
        (CLEAN.replace("  - override", "  override"), "2: defaults: must be a list"),
        (CLEAN.replace("override", "overide"), "2: defaults: must be a list"),
        (CLEAN.replace("block_wise_fp8", "fp8"), "2: cache=fp8: must be one of bf16"),
        (GLOBAL + "cache: bf16\n", "2: cache: must hold keys"),
        (GLOBAL + "cache: [bf16]\n", "2: cache: must hold keys"),
        (GLOBAL + "task:\n", "2: task: must hold keys"),
        (GLOBAL + "cache.block_size: 32\n", "2: cache.block_size: write a nested key"),
        ("a: !!python/object/apply:os.getcwd []\n", "1: the tag"),
        ("a: &a [*a]\n", "1: the alias *a"),
        (ALIASES, "5: holds more than 20,000 values"),
        ("a: " + "[" * 100_000, "1: nested more than 32 deep"),
        ("#" * 2_000_000, " is longer than 1,048,576 characters"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_mistake_gets_file_line_and_cause(load, text, message):
    with pytest.raises(RunnerError, match=re.escape(f"mine.yaml:{message}")):
        load(text)


def test_an_override_is_not_blamed_on_the_file(load):
    with pytest.raises(RunnerError, match=r"^scheduler\.max_num_seqs=0"):
        load(CLEAN, "scheduler.max_num_seqs=0")


PIECES = st.sampled_from([*":-[]{}&*!|>'\"#%@?, \n\t0", "${", "???", "null", "<<", ": ", "\n- "])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, len(CLEAN)), st.integers(0, 12), st.lists(PIECES, max_size=3))
def test_fuzzed_text(load, at, dropped, inserted):
    try:
        config = load(CLEAN[:at] + "".join(inserted) + CLEAN[at + dropped :])
    except RunnerError as error:
        assert "\n" not in str(error)
    else:
        assert config.cache.dtype in ("bfloat16", "block_wise_fp8")
