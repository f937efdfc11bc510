"""The Python examples in the README and the manual, which run in order, one namespace to a page."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
HEAVY_IMPORT = re.compile(
    r"^\s*(import|from) .*\b(torch|transformers|fastattn\.models)\b", re.MULTILINE
)
HEAVY_PAGES = [page for page in PAGES if HEAVY_IMPORT.search(page.read_text(encoding="utf-8"))]


def run_examples(page, *, heavy):
    """`heavy` includes the examples that need PyTorch, transformers or the hub."""
    text = page.read_text(encoding="utf-8")
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "an example is indented or not closed"
    namespace = {"__name__": "__main__"}
    for block in blocks:
        if heavy or not HEAVY_IMPORT.search(block[1]):
            blank_lines = "\n" * text.count("\n", 0, block.start(1))  # for true line numbers
            exec(compile(blank_lines + block[1], str(page), "exec"), namespace)
