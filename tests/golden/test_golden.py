import json
import pickle
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from skfairdro._engine._state import FORMAT_VERSION

HERE = Path(__file__).parent
WRITER = runpy.run_path(str(HERE / "write.py"))
FOLDERS = [HERE / f"format_{version}" for version in range(1, FORMAT_VERSION + 1)]
EXPECTED = {folder: json.loads((folder / "expected.json").read_text("utf-8")) for folder in FOLDERS}
MODELS = [
    pytest.param(folder, name, id=f"{folder.name}/{name}")
    for folder in FOLDERS
    for name in EXPECTED[folder]["models"]
]

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def load(folder, name):
    return pickle.loads((folder / f"{name}.pkl").read_bytes())


def rows_and_targets(folder, name):
    return pd.DataFrame(EXPECTED[folder]["rows"]), EXPECTED[folder]["models"][name]["y"]


@pytest.mark.parametrize(("folder", "name"), MODELS)
def test_a_saved_model_still_gives_its_answers(folder, name):
    model, expected = load(folder, name), EXPECTED[folder]["models"][name]["answers"]
    found = WRITER["answers"](model, *rows_and_targets(folder, name))
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        if np.asarray(values).dtype.kind == "f":
            np.testing.assert_allclose(found[key], values, rtol=1e-5, atol=1e-6, err_msg=key)
        else:
            assert found[key] == values


@pytest.mark.parametrize(("folder", "name"), MODELS)
def test_a_saved_model_has_every_parameter_of_this_release(folder, name):
    model = load(folder, name)
    assert clone(model).get_params().keys() == model.get_params().keys()


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_saved_stream_carries_on(folder):
    model, (X, y) = load(folder, "stream"), rows_and_targets(folder, "stream")
    before = model.predict_proba(X)
    model.partial_fit(X, y)
    assert len(model.history_) == 2
    assert 0 < np.abs(model.predict_proba(X) - before).max() < 0.5


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_no_class_has_moved_and_no_solver_lacks_a_setting(folder):
    named = load(folder, "names")  # a pickle finds each class by the path of its module
    assert set(named["classes"]) <= set(WRITER["public_classes"]())
    for solver in named["solvers"]:
        assert vars(solver).keys() == vars(type(solver)()).keys()


def test_the_newest_files_name_every_public_class():
    assert set(load(FOLDERS[-1], "names")["classes"]) == set(WRITER["public_classes"]())
