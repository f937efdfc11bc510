"""The benchmarks that users are told to run do run. Nothing here asserts a speed."""

import json
import sys

import pytest

from benches.families import GROUPS, ROWS
from benches.families.runtime import cores
from benches.projection import team_time
from benches.report import render
from benches.results import Results, Scaling

from commands import CHECKOUT, run

PNG = b"\x89PNG"


def bench(*arguments):
    return run(sys.executable, "-m", "benches", *arguments, cwd=CHECKOUT)


def test_scaling(tmp_path):
    saved, plot = tmp_path / "run.json", tmp_path / "scaling.png"
    options = "--scaling", "--threads=2", "--seconds=0", "--json", saved, "--plot", plot
    printed = bench("utterance", "one-entry", "small-step", *options)
    points = json.loads(saved.read_text())["scaling"]
    assert [(x["row"], x["threads"], x["copy_speedup"] is not None) for x in points] == [
        (row, threads, row == "utterance")
        for row in ("utterance", "one-entry")
        for threads in (1, 2)
    ]
    assert all(f"- {term}:" in printed for term in ("time", "speed-up", "spread", "copy"))
    assert "skipped small-step" in printed
    assert plot.read_bytes().startswith(PNG)


def test_the_usual_rows_exist():
    names = [*GROUPS, *(row.name for rows in ROWS.values() for row in rows)]
    assert len(set(names)) == len(names)
    assert set(names) >= {*cores.SWEPT, *cores.PROJECTED}


def test_a_missing_model_is_left_out_with_a_note(tmp_path):
    command = sys.executable, "-m", "benches", "query", "utterance", "--project=4", "--seconds=0"
    printed = run(*command, cwd=CHECKOUT, HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
    assert ("| utterance |" in printed, "skipped query: " in printed) == (True, True)


@pytest.mark.parametrize(("free", "is_busy"), [(3.9, False), (3.0, True), (None, False)])
def test_a_busy_machine_is_named(free, is_busy):
    printed = render(Results(scaling=[Scaling("bert", "", 4, 1e-3, 2.0, 0.0, None, free)]))
    assert ("MACHINE WAS BUSY" in printed, "| busy |" in printed) == (is_busy, is_busy)


@pytest.mark.parametrize(
    ("tasks", "threads", "time"),
    [([1] * 12, 16, 1), ([1] * 18, 16, 2), ([4, 3, 2, 1], 2, 6), ([4, 1, 3, 2], 2, 5), ([], 2, 0)],
)
def test_imaginary_workers_take_tasks_as_the_team_does(tasks, threads, time):
    assert team_time(tasks, threads) == time


def test_a_projection_is_labelled_and_bounded(tmp_path):
    saved, plot = tmp_path / "run.json", tmp_path / "ceilings.png"
    printed = bench("one-entry", "--project=16", "--seconds=0", "--json", saved, "--plot", plot)
    (projection,) = json.loads(saved.read_text())["projections"]
    assert (projection["shared_runs"], projection["target"]) == (1, 10)
    assert 0 < projection["ceiling"] <= 16
    assert "ceiling on 16 cores" in printed
    assert bench("--replay", saved) == printed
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
