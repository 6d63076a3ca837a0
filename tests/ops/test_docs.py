"""The examples of docs/ops.md run, one after the other, as one script."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.paddle
def test_the_examples_run(tmp_path):
    page = (Path(__file__).parents[2] / "docs/ops.md").read_text()
    examples = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert examples
    script = tmp_path / "examples.py"  # to_static reads a function's source from its file
    script.write_text("\n".join(examples))
    subprocess.run([sys.executable, script], check=True)
