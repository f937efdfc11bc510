"""Runs code in a new interpreter, for what happens at import or could hang the test run."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import fastattn

# Defines compute(), a call large enough to take the whole team.
WORKLOAD = """
import numpy as np
import fastattn
from fastattn import _kernels

x = np.sin(np.arange(1_000_000, dtype=np.float32))

def compute():
    return fastattn.sequence_softmax(x, lengths=[1000] * 1000)
"""


def run_python(*pieces, succeeds=True, **variables):
    """Run the pieces of code in order. Return stdout, or stderr if the run is meant to fail."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "FASTATTN_"))}
    result = subprocess.run(
        [sys.executable, "-c", "\n".join(map(textwrap.dedent, pieces))],
        cwd=Path(fastattn.__file__).parents[1],
        env=inherited | variables,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
    return (result.stdout if succeeds else result.stderr).strip()
