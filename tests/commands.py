"""Running programs as a user would, with every download at its locked version."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
LOCK = CHECKOUT / "requirements/lock.txt"
# A forced OpenBLAS kernel would crash an emulated older CPU.
NOT_INHERITED = ("PYTHONPATH", "FASTATTN_", "OMP_", "OPENBLAS_")


def constrained_by(path):
    """Variables, unlike flags, reach pip's build environments. Newer pips read the second there."""
    return dict.fromkeys(["PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"], path.as_uri())


def run(*command, cwd, succeeds=True, **variables):
    """Return the command's stdout, or its stderr if it is meant to fail."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(NOT_INHERITED)}
    result = subprocess.run(
        command,
        cwd=cwd,
        env=inherited | constrained_by(LOCK) | variables,
        capture_output=True,
        text=True,
        timeout=1800,
        check=False,
    )
    assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
    return result.stdout if succeeds else result.stderr


def program(name, package):
    return shutil.which(name) or pytest.skip(f"needs {name} (Debian's {package})")
