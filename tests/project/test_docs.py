"""The manual's examples that run offline. tests/integrations has the others."""

import re
import runpy

import pytest

from manual import OFFLINE_PAGES, ROOT, each_page, examples_in, offline_examples, run_examples

SUITES = __file__, ROOT / "tests/integrations/test_heavy_docs.py"
# Looser than what the suites run, so that an indented or misspelt fence is noticed.
PYTHON_FENCE = re.compile(r"(```|~~~)\s*py", re.IGNORECASE)


@each_page(OFFLINE_PAGES, offline_examples)
@pytest.mark.usefixtures("set_threads")
def test_examples_run(examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(examples)


def places_run_by(path):
    marks = runpy.run_path(str(path))["test_examples_run"].pytestmark
    (cases,) = [mark.args[1] for mark in marks if mark.name == "parametrize"]
    return {(example.page, example.line) for case in cases for example in case.values[0]}


def test_every_example_is_in_a_suite():
    written = {
        (page, number)
        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
        for number, line in enumerate(page.read_text(encoding="utf-8").splitlines(), 1)
        if PYTHON_FENCE.search(line)
    }
    assert written == set().union(*map(places_run_by, SUITES))


def test_a_broken_example_fails_at_its_line_of_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n\n```python\n1 / x\n```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        run_examples(examples_in(page))
    assert (caught.traceback[-1].path, caught.traceback[-1].lineno + 1) == (page, 6)
