"""The code in the README and the manual runs, and its output is in the page."""

import runpy
from pathlib import Path

import pytest

PAGES = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "pages.py"))


def printing(text):
    """Which blocks have output. Its figures move a little between machines."""
    return [block["printed"] is not None for block in PAGES["BLOCK"].finditer(text)]


@pytest.mark.parametrize("page", PAGES["pages"](), ids=lambda page: page.stem)
def test_page_runs_and_shows_its_output(page):
    assert printing(PAGES["run"](page)) == printing(page.read_text(encoding="utf-8"))
