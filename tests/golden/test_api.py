"""A call that was valid in a release is valid now, and means the same."""

import json
import runpy
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NOW = runpy.run_path(str(HERE / "write_api.py"))["interface"]()
RELEASES = sorted((HERE / "api").glob("*.json"))
# A default may change only to a value that chooses for the user, and gives the old one wherever
# the call depends on it.
NEW_DEFAULTS = {("module", "'mlp'"): "'auto'", ("hidden_layer_sizes", "(64, 32)"): "'auto'"}
NEW_DEFAULTS |= {("constraint", f"'{name}_parity'"): "'auto'" for name in ("demographic", "mean")}
NEW_DEFAULTS |= {("bound", "0.05"): "'auto'"}


def breaks(old, new):
    """Why a call with the parameters ``old`` may fail or change under ``new``, if it may."""
    if old is None:
        return None
    if new is None:
        return "cannot be called"
    positional = [[p[0] for p in each if p[1].startswith("POSITIONAL")] for each in (old, new)]
    if positional[1][: len(positional[0])] != positional[0]:
        return f"takes {positional[1]} by position, and took {positional[0]}"
    defaults = {name: default for name, _, default in new}
    for name, _, default in old:
        if name not in defaults:
            return f"has lost {name}"
        changed = default is not None and defaults[name] != default
        if changed and NEW_DEFAULTS.get((name, default)) != defaults[name]:
            return f"has {name}={defaults[name]}, and had {default}"
    added = [p for p in new if p[0] not in [name for name, _, _ in old]]
    required = [name for name, kind, default in added if default is None and kind[:3] != "VAR"]
    return f"needs {required}" if required else None


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_released_name_keeps_its_signature(release):
    released = json.loads(release.read_text("utf-8"))
    assert len(released) > 300
    found = {
        name: breaks(old, NOW[name]) if name in NOW else "is gone" for name, old in released.items()
    }
    assert {name: why for name, why in found.items() if why} == {}


@pytest.mark.parametrize(
    ("new", "is_break"),
    [
        ([["x", "POSITIONAL_OR_KEYWORD", "1"], ["y", "KEYWORD_ONLY", "2"]], False),
        ([["y", "POSITIONAL_OR_KEYWORD", "2"], ["x", "POSITIONAL_OR_KEYWORD", "1"]], True),
        ([["x", "POSITIONAL_OR_KEYWORD", "1"], ["y", "KEYWORD_ONLY", None]], True),
        ([["x", "POSITIONAL_OR_KEYWORD", "2"]], True),
        ([["x", "KEYWORD_ONLY", "1"]], True),
        ([], True),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(new, is_break):
    assert bool(breaks([["x", "POSITIONAL_OR_KEYWORD", "1"]], new)) == is_break
