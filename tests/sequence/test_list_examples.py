"""examples/gat.py and examples/neighbourhood.py. tests/integrations checks GAT's numbers."""

import re
import runpy

from manual import ROOT


def run(name):
    return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_the_gat_layer_runs(capsys):
    run("gat.py")
    assert "(10000, 64)" in capsys.readouterr().out


def test_the_relative_bias_is_learned(capsys):
    example, printed = run("neighbourhood.py"), capsys.readouterr().out
    first, *_, last = map(float, re.findall(r"error (\S+)", printed))
    assert last < first / 4
    assert "[(-1, 1), (-1, 1)]" in printed
    assert example["neighbours"](2, 3, 3)[2].tolist() == [-1, -1, -1, 1, 2, -1, 4, 5, -1]
