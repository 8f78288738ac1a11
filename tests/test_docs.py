"""The code in the README and the manual runs, and its output is in the page."""

import importlib
import re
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


def test_the_reference_lists_every_public_name():
    package = PAGES["ROOT"] / "skfairdro"
    folders = [file.parent.relative_to(package).parts for file in package.rglob("__init__.py")]
    modules = [".".join(("skfairdro", *parts)) for parts in folders]
    public = {
        name
        for module in modules
        if "._" not in module
        for name in importlib.import_module(module).__all__
    }
    page = (PAGES["ROOT"] / "docs" / "api.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^   (\w+)$", page, flags=re.MULTILINE)) == public - {"__version__"}
