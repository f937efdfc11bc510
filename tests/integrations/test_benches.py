"""The benchmarks that users are told to run do run. Nothing here asserts a speed."""

import json
import sys
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benches import harness, peers
from benches.families import attention, band, gpu
from benches.results import Results
from benches.spec import Target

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


class Event(SimpleNamespace):
    def record(self):
        self.milliseconds = 1e3 * time.perf_counter()

    def synchronize(self):
        assert self.milliseconds


@pytest.mark.parametrize("cupy", ["emulated"], indirect=True)
@pytest.mark.parametrize(
    "work",
    [
        (gpu.softmax, 1000, 0, 32),
        (gpu.softmax, 6000, 0, 32, 5000),
        (gpu.mask, 3, 5),
        (gpu.band, band.Recipe(heads=2, key_dim=5, value_dim=7, taps=3, shift=4, rows=12)),
    ],
    ids=lambda work: work[0].__name__,
)
@pytest.mark.usefixtures("set_threads")
def test_the_gpu_rows_agree_with_their_peers_in_emulation(cupy, monkeypatch, request, work):
    add = partial(monkeypatch.setattr, raising=False)
    add(cupy, "copyto", lambda to, source: np.copyto(to.host, source.host))
    add(cupy.cuda, "Event", Event)
    add(cupy.cuda, "get_elapsed_time", lambda start, end: end.milliseconds - start.milliseconds)
    monkeypatch.setattr(gpu, "TORCH_DEVICE", "cpu")
    monkeypatch.setattr(gpu, "load", lambda name: cupy if name == "cupy" else peers.load(name))
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))

    plan, results = harness.Plan([1], [], seconds=0, with_peers=True), Results()
    harness.run(gpu.row("small", "", Target(1), *work), plan, results)  # raises if any disagrees
    (timing,) = results.timings
    assert any(name.endswith("compiled") for name in timing.peers)
    assert timing.limit_name == "copy"
