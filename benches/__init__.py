"""Benchmarks of fastattn beside its peers and the machine's limits: `python -m benches --help`.

`families/` says what to measure, in the terms of `spec`. `harness` checks each row and races its
contestants with `timing`; `report` and `plot` show the results.
"""
