import copy
import inspect
import json
import pickle
import runpy
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
import skops.io
from matplotlib import pyplot
from packaging.version import Version
from sklearn.base import clone
from sklearn.exceptions import InconsistentVersionWarning

from skfairdro import ConstrainedNNClassifier, ConstrainedNNRegressor, SmoothedClassifier, audit
from skfairdro._estimator.saving.state import FORMAT_VERSION
from skfairdro.export import onnx_inputs

HERE = Path(__file__).parent
WRITER = runpy.run_path(str(HERE / "write.py"))
FOLDERS = [HERE / f"format_{version}" for version in range(1, FORMAT_VERSION + 1)]
EXPECTED = {folder: json.loads((folder / "expected.json").read_text("utf-8")) for folder in FOLDERS}
MODELS = [
    pytest.param(folder, name, id=f"{folder.name}/{name}")
    for folder in FOLDERS
    for name in EXPECTED[folder]["models"]
]
COMPOSED = {
    folder: json.loads((folder / "expected.json").read_text("utf-8"))
    for folder in (each / "compositions" for each in FOLDERS)
}
COMPOSITIONS = [
    pytest.param(folder, name, id=f"{folder.parent.name}/{name}")
    for folder in COMPOSED
    for name in COMPOSED[folder]["uses"]
]


def prints(model):
    try:
        return bool(repr(model))
    except AttributeError as error:
        if not type(error.obj).__module__.startswith("sklearn."):
            raise
        return False


def load(folder, name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        saved = pickle.loads((folder / f"{name}.pkl").read_bytes())
    for found in (each.message for each in caught):
        written = getattr(found, "original_sklearn_version", "0")
        if Version(written) > Version(sklearn.__version__):
            pytest.skip("scikit-learn cannot open its own estimators from a later version")
    if hasattr(saved, "get_params") and not prints(saved):
        assert any(isinstance(each.message, InconsistentVersionWarning) for each in caught)
        pytest.skip("scikit-learn cannot read the parameters of its own estimator of that version")
    return saved


def rows_and_targets(folder, name):
    return pd.DataFrame(EXPECTED[folder]["rows"]), EXPECTED[folder]["models"][name]["y"]


def use(folder, name, saved):
    X, score = pd.DataFrame(COMPOSED[folder]["rows"]), pd.Series(COMPOSED[folder]["score"])
    return WRITER["uses"](name, saved, lambda other: load(folder, other), X, score)


def assert_answers(found, expected):
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        if np.asarray(values).dtype.kind == "f":
            np.testing.assert_allclose(found[key], values, rtol=1e-5, atol=1e-6, err_msg=key)
        else:
            assert found[key] == values


@pytest.mark.parametrize(("folder", "name"), MODELS)
def test_a_saved_model_still_gives_its_answers(folder, name):
    model, expected = load(folder, name), EXPECTED[folder]["models"][name]["answers"]
    found = WRITER["answers"](model, *rows_and_targets(folder, name))
    assert_answers(found, expected)


@pytest.mark.parametrize(("folder", "name"), MODELS)
def test_a_saved_model_has_every_parameter_of_this_release(folder, name):
    model = load(folder, name)
    assert set(inspect.signature(type(model)).parameters) <= set(vars(model))
    X, _ = rows_and_targets(folder, name)
    assert not hasattr(clone(model), "n_features_in_")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_fair_model_from_before_the_margin_opens_without_one(folder):
    saved = [load(folder, name) for name in EXPECTED[folder]["models"]]
    saved += [getattr(each, name, None) for each in saved for name in ("estimator", "estimator_")]
    fair = [m for m in saved if isinstance(m, ConstrainedNNClassifier | ConstrainedNNRegressor)]
    assert {clone(each).margin for each in fair} == {None if folder in FOLDERS[:3] else "auto"}
    # The margin of a smoothed classifier is another thing: a lead in votes.
    assert {each.margin for each in saved if isinstance(each, SmoothedClassifier)} == {0.1}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("folder", COMPOSED, ids=lambda folder: folder.parent.name)
@pytest.mark.parametrize("name", ["smoothed_foreign", "robust_frozen", "unseen_levels"])
def test_a_clone_of_a_saved_model_is_fitted_to_the_same_kind_of_net(folder, name):
    saved, X = load(folder, name), pd.DataFrame(COMPOSED[folder]["rows"])
    again = clone(saved).fit(X, np.greater(COMPOSED[folder]["score"], 0.5))
    if hasattr(saved, "module_"):
        assert type(again.module_.stem) is type(saved.module_.stem)
    assert np.mean(again.predict(X) == saved.predict(X)) > 0.8


@pytest.mark.parametrize(("folder", "name"), COMPOSITIONS)
def test_a_saved_composition_still_gives_its_answers(folder, name):
    expected = COMPOSED[folder]
    if name in ("certificate", "report") and pd.__version__ < expected["pandas"][0]:
        pytest.skip("pandas cannot open the frames of a later major version")
    both = use(folder, name, load(folder, name)), dict(expected["uses"][name])
    if name == "certificate":  # its table is kept, and the sentences below it may be reworded
        for each in both:
            each["text"] = [line for line in each["text"].splitlines() if not line.endswith(".")]
    if name == "report" and "summary" in both[1]:
        assert load(folder, name).details["summary"] == both[1].pop("summary")
        both[1]["gaps"] = [row | {"one_sided": False} for row in both[1]["gaps"]]
    assert_answers(*both)


@pytest.mark.parametrize("folder", COMPOSED, ids=lambda folder: folder.parent.name)
@pytest.mark.parametrize("name", ["stream_auto", "stream_ssl_alm", "stream_pbm"])
def test_the_golden_streams_depend_on_the_carried_state(folder, name):
    forgetful = load(folder, name)
    forgetful._carried["methods"].clear()
    found, expected = use(folder, name, forgetful), COMPOSED[folder]["uses"][name]
    assert np.abs(np.subtract(found["predict_proba"], expected["predict_proba"])).max() > 1e-3


@pytest.mark.parametrize("folder", COMPOSED, ids=lambda folder: folder.parent.name)
def test_a_saved_report_still_prints(folder):
    if pd.__version__ < COMPOSED[folder]["pandas"][0]:
        pytest.skip("pandas cannot open the frames of a later major version")
    report = load(folder, "report")
    assert "Under shift" in str(report) and "Under shift" in report.to_html()


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_saved_stream_carries_on(folder):
    model, (X, y) = load(folder, "stream"), rows_and_targets(folder, "stream")
    before = model.predict_proba(X)
    model.partial_fit(X, y)
    assert len(model.history_) == 2
    assert 0 < np.abs(model.predict_proba(X) - before).max() < 0.5


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_every_named_class_is_found_and_no_solver_lacks_a_setting(folder):
    named = load(folder, "names")  # a pickle finds each class by the path of its module
    assert set(named["classes"]) <= set(WRITER["public_classes"]())
    for solver in named["solvers"]:
        assert vars(solver).keys() == vars(type(solver)()).keys()


def test_the_newest_files_name_every_public_class():
    assert set(load(FOLDERS[-1], "names")["classes"]) == set(WRITER["public_classes"]())


RELEASE = runpy.run_path(str(HERE / "write_7312188.py"))
THEN = json.loads((RELEASE["FOLDER"] / "expected.json").read_text("utf-8"))
ROWS = pd.DataFrame(THEN["rows"])
PEOPLE, HIRED, GROUP = ROWS[["hours", "job", "name"]], ROWS["y"], ROWS["group"].to_numpy()


def released(name):
    if name in ("corrected", "refitted") and pd.__version__ < THEN["pandas"][0]:
        pytest.skip("pandas cannot open the frames of a later major version")
    return load(RELEASE["FOLDER"], name)


@pytest.mark.parametrize("name", THEN["answers"])
def test_a_model_with_rare_levels_or_a_guessed_class_keeps_its_answers(name):
    model = released(name)
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_answers(RELEASE["answers"](each, PEOPLE, HIRED), THEN["answers"][name])


def test_a_correction_opens_without_its_probe_and_with_its_own_copy_of_the_estimator():
    model = released("corrected")
    before = model.predict_proba(PEOPLE)
    model.estimator.estimator.fit(PEOPLE, 1 - HIRED)
    np.testing.assert_array_equal(model.predict_proba(PEOPLE), before)
    assert model.feasible_ and b"probe" not in pickle.dumps(model)
    assert audit(model, PEOPLE, sensitive_features=GROUP).guarantee == "training rows"


def test_a_correction_whose_estimator_had_been_refitted_claims_nothing():
    model = released("refitted")
    assert not model.feasible_
    assert audit(model, PEOPLE, sensitive_features=GROUP).guarantee == "none"


def test_a_stream_without_groups_carries_on():
    with pytest.warns(UserWarning, match="without a bound"):
        model = clone(released("no_groups")).fit(PEOPLE[["hours"]], HIRED)
    assert (
        model.bound == "auto"
        and len(released("no_groups").partial_fit(PEOPLE, HIRED).history_) == 2
    )


def test_an_onnx_file_of_the_release_is_fed_as_its_model_is():
    session = pytest.importorskip("onnxruntime").InferenceSession(RELEASE["FOLDER"] / "rare.onnx")
    rows = PEOPLE[-40:].assign(job=PEOPLE["job"].str.upper())
    found = session.run(None, onnx_inputs(session, rows))[1]
    np.testing.assert_allclose(found, THEN["answers"]["rare"]["predict_proba"])


RESULTS = runpy.run_path(str(HERE / "write_results.py"))
RESULTS_FOLDER = HERE / "format_2" / "results"
RESULTS_THEN = json.loads((RESULTS_FOLDER / "expected.json").read_text("utf-8"))
with_frames = pytest.mark.skipif(
    pd.__version__ < RESULTS_THEN["pandas"][0],
    reason="pandas cannot open the frames of a later major version",
)


@with_frames
@pytest.mark.parametrize("name", RESULTS_THEN["uses"])
def test_a_saved_result_display_or_bare_net_still_gives_its_answers(name):
    saved = load(RESULTS_FOLDER, name)
    for each in (saved, pickle.loads(pickle.dumps(saved))):
        found = RESULTS["use"](name, copy.copy(each), partial(load, RESULTS_FOLDER))
        np.testing.assert_allclose(found, RESULTS_THEN["uses"][name], rtol=1e-5, atol=1e-6)
    pyplot.close("all")


def test_a_skops_file_of_the_release_opens():
    path = RESULTS_FOLDER / "model.skops"
    model = skops.io.load(path, trusted=skops.io.get_untrusted_types(file=path))
    np.testing.assert_allclose(RESULTS["use"]("model", model, None), RESULTS_THEN["uses"]["model"])


@with_frames
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("path", "expected"), RESULTS_THEN["fingerprints"].items())
def test_a_saved_model_keeps_the_fingerprint_that_filed_reports_print(path, expected):
    model = load(HERE, path.removesuffix(".pkl"))
    assert RESULTS["fingerprint"](pickle.loads(pickle.dumps(model))) == expected
