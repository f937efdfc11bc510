"""The manual's examples that run offline. tests/integrations has the others."""

import pytest

from manual import PAGES, run_examples


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.usefixtures("set_threads")
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page, heavy=False)
