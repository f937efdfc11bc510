"""The benchmarks that users are told to run do run. Nothing here asserts a speed."""

import json
import sys

from benches.families import attention

from commands import CHECKOUT, run

PNG = b"\x89PNG"


def bench(*arguments):
    return run(sys.executable, "-m", "benches", *arguments, cwd=CHECKOUT)


def test_the_scaling_plot(tmp_path):
    saved, plot = tmp_path / "run.json", tmp_path / "scaling.png"
    bench("attention", "--scaling", "--threads=1,2", "--seconds=0", "--json", saved, "--plot", plot)
    points = [(x["row"], x["threads"]) for x in json.loads(saved.read_text())["scaling"]]
    assert points == [(row.name, threads) for row in attention.ROWS for threads in (1, 2)]
    assert plot.read_bytes().startswith(PNG)


def test_a_saved_run_is_shown_again_whole_or_in_part(tmp_path):
    saved, plot = tmp_path / "run.json", tmp_path / "ratios.png"
    printed = bench("utterance", "sinks", "--seconds=0", "--json", saved)
    assert bench("--replay", saved) == printed
    part = bench("band", "--replay", saved, "--plot", plot)
    assert ("utterance" in part, "sinks" in part) == (True, False)
    assert plot.read_bytes().startswith(PNG)
    saved.write_text(saved.read_text().replace('"utterance"', '"elsewhere"'))
    assert "| elsewhere |" in bench("--replay", saved)
