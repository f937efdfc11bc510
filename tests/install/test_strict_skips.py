"""In CI a missing tool fails the run, and absent hardware does not."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("source", "is_allowed"),
    [
        ("pytest.importorskip('no_such_package')", False),
        ("def test(): pytest.importorskip('no_such_package')", False),
        ("def test(): pytest.skip('emulating a GPU needs g++')", False),
        ("@pytest.mark.skipif(True, reason='needs clang')\ndef test(): pass", False),
        ("def test(): pytest.skip('needs a GPU: no driver')", True),
        ("@pytest.mark.xfail\ndef test(): assert False", True),
    ],
)
@pytest.mark.parametrize("strict", ["0", "1"])
def test_only_absent_hardware_may_skip(source, is_allowed, strict, tmp_path):
    (tmp_path / "test_it.py").write_text(f"import pytest\n{source}\n")
    (tmp_path / "test_other.py").write_text("def test(): pass\n")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "conftest"],
        cwd=tmp_path,
        env=os.environ
        | {"FASTATTN_TEST_STRICT": strict, "PYTHONPATH": str(Path(__file__).parents[1])},
        capture_output=True,
        text=True,
        check=False,
    )
    fails = strict == "1" and not is_allowed
    assert (result.returncode != 0) == fails, result.stdout + result.stderr
    assert ("only absent hardware may skip" in result.stdout) == fails
