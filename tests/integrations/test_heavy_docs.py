"""The manual's pages with examples that need PyTorch, transformers or the hub."""

import pytest

from manual import HEAVY_PAGES, run_examples


@pytest.mark.parametrize("page", HEAVY_PAGES, ids=lambda page: page.name)
@pytest.mark.usefixtures("set_threads")
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page, heavy=True)
