"""With --no-skips, which CI uses, no test is left out because a package is missing."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("options", "summary"), [([], "3 skipped"), (["--no-skips"], "1 failed, 1 skipped, 1 error")]
)
def test_only_skips_for_something_installable_fail(tmp_path, options, summary):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent')\n")
    (tmp_path / "test_functions.py").write_text(
        "import pytest\n"
        "def test_package(): pytest.skip('pip install absent')\n"
        "def test_hardware(): pytest.skip('needs a card')\n"
    )
    command = [sys.executable, "-m", "pytest", "--continue-on-collection-errors", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert f"= {summary} in " in done.stdout
