"""The manual's pages with examples that need PyTorch, transformers or the hub."""

import pytest

from manual import HEAVY_PAGES, each_page, examples_in, run_examples


@each_page(HEAVY_PAGES, examples_in)
@pytest.mark.usefixtures("set_threads")
def test_examples_run(examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(examples)
