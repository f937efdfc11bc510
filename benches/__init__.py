"""Benchmarks of fastattn beside its peers and the machine's limits: `python -m benches --help`.

`families/` says what to measure, in the terms of `spec`. `harness` checks each row and races its
contestants with `timing`, and `projection` looks ahead to more cores. `results` saves what they
find, and `report` and `plot` show it.
"""

import sys
from pathlib import Path

# After `pip install .` the checkout has no extension, and must not hide the installed package.
_CHECKOUT = Path(__file__).resolve().parents[1]
if not any(_CHECKOUT.glob("fastattn/_kernels.*.so")):
    sys.path.sort(key=lambda folder: Path(folder).resolve() == _CHECKOUT)
