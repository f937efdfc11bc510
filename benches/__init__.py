"""Benchmarks of fastattn beside its peers and the machine's limits: `python -m benches --help`.

`families/` says what to measure, in the terms of `spec`. `harness` checks each row and races its
contestants with `timing`. `results` saves what it finds, and `report` and `plot` show it.
"""
