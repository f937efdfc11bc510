"""The Python examples in the README and the manual, which run in order, one namespace to a page."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HEAVY_IMPORT = re.compile(
    r"^\s*(import|from) .*\b(torch|transformers|fastattn\.models)\b", re.MULTILINE
)


class Example(NamedTuple):
    page: Path
    line: int  # of the opening fence
    code: str


def examples_in(page, language="python"):
    text = page.read_text(encoding="utf-8")
    return [
        Example(page, text.count("\n", 0, block.start(1)), block[1])
        for block in re.finditer(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    ]


def offline_examples(page):
    """Those that need neither PyTorch, transformers nor the hub."""
    return [example for example in examples_in(page) if not HEAVY_IMPORT.search(example.code)]


OFFLINE_PAGES = [page for page in PAGES if offline_examples(page)]
HEAVY_PAGES = [page for page in PAGES if examples_in(page) != offline_examples(page)]


def each_page(pages, select):
    """Run a test on the examples that `select` takes from each page."""
    return pytest.mark.parametrize(
        "examples", [pytest.param(select(page), id=page.name) for page in pages]
    )


def run_examples(examples):
    assert examples
    namespace = {"__name__": "__main__"}
    for page, line, code in examples:
        exec(compile("\n" * line + code, str(page), "exec"), namespace)  # with true line numbers
