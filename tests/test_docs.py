"""The Python examples in the README and the manual run, in order, one namespace to a page."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# Examples that need these packages, or the hub, belong to tests/integrations.
HEAVY_IMPORT = re.compile(
    r"^\s*(import|from) .*\b(torch|transformers|fastattn\.models)\b", re.MULTILINE
)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.usefixtures("set_threads")
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "an example is indented or not closed"
    namespace = {"__name__": "__main__"}
    for block in blocks:
        if not HEAVY_IMPORT.search(block[1]):
            blank_lines = "\n" * text.count("\n", 0, block.start(1))  # for true line numbers
            exec(compile(blank_lines + block[1], str(page), "exec"), namespace)
