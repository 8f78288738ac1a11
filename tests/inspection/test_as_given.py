"""The model is asked about the user's own rows, and its answers are read for what they are."""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from skfairdro import ConstrainedNNClassifier, audit
from skfairdro.inspection import CurvesDisplay, contributions, scorecard

lightgbm, xgboost = pytest.importorskip("lightgbm"), pytest.importorskip("xgboost")
pytestmark = pytest.mark.filterwarnings("ignore")
BOOSTING = {"n_estimators": 10, "n_jobs": 1, "verbosity": 0}


def light(**settings):
    return lightgbm.LGBMClassifier(**BOOSTING | {"verbosity": -1} | settings)


def assert_adds_up(model, X, reference):
    def score(rows):
        if hasattr(model, "decision_function"):
            return model.decision_function(rows)
        return model.predict_proba(rows)[:, 1]

    found = contributions(model, X, reference=reference)
    assert found.abs().to_numpy().max() > 0.01
    np.testing.assert_allclose(found.sum(axis=1), score(X) - score(reference).mean(), atol=1e-6)
    return found


def test_columns_in_another_order_are_matched_or_refused(people):
    X, y, sex = people
    model, turned, given = light().fit(X, y), X[["b", "a"]], {"sensitive_features": sex}
    for call in (
        lambda: audit(model, turned, **given),
        lambda: audit(make_pipeline(model), pl.from_pandas(turned), **given),
        lambda: audit(X=turned, y_pred=y, baseline=model, **given),
        lambda: contributions(model, turned[:2], reference=turned),
    ):
        with pytest.raises(ValueError, match="same order"):
            call()
    expected = audit(model, X, reference=X, pos_label=1, **given)
    for rows in (X, X.to_numpy()):
        found = audit(model, rows, reference=turned, pos_label=1, **given)
        assert found.drift.psi.tolist() == [0, 0] and found.gaps.equals(expected.gaps)


def test_margins_are_not_read_as_probabilities(people):
    X, y, sex = people
    raw = xgboost.XGBClassifier(objective="binary:logitraw", **BOOSTING).fit(X, y)
    with pytest.raises(ValueError, match="does not give probabilities"):
        audit(raw, X, y, sensitive_features=sex)
    with pytest.raises(ValueError, match="does not give probabilities"):
        contributions(raw, X[:2], reference=X)
    report = audit(LogisticRegression().fit(X, y), X, y, sensitive_features=sex, baseline=raw)
    assert report.performance.baseline.dropna().index.tolist() == ["accuracy"]


def test_scores_of_pairs_of_classes_give_no_auc(people):
    X, y, sex = people
    y = y + (X.b > 0.5)
    pairs, each = (SVC(decision_function_shape=shape).fit(X, y) for shape in ("ovo", "ovr"))
    assert "auc" not in audit(pairs, X, y, sensitive_features=sex).performance.index
    expected = roc_auc_score(np.eye(3)[y], each.decision_function(X))
    found = audit(each, X, y, sensitive_features=sex).performance.value["auc"]
    assert found == pytest.approx(expected)
    pairs.fit(X, y > 0)
    assert audit(pairs, X, y > 0, sensitive_features=sex).performance.value["auc"] > 0.8


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, np.asarray])
@pytest.mark.parametrize(
    "types",
    [
        ("float32",) * 2,
        ("int8",) * 2,
        ("float64", "float32"),
        ("float32", "float64"),
        ("int8", "float32"),
        ("float32", "int8"),
    ],
)
def test_contributions_add_up_to_the_answer_in_the_rows_own_types(convert, types):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(18, 70, (400, 3)), columns=list("abc")).assign(c=7)
    y = rng.random(400) < (X.a + X.b) / 140
    model = make_pipeline(StandardScaler(), xgboost.XGBClassifier(**BOOSTING))
    model.fit(convert(X.astype("float32")), y)
    rows, reference = convert(X[:20].astype(types[0])), convert(X[10:60].astype(types[1]))
    assert (assert_adds_up(model, rows, reference).iloc[:, 2] == 0).all()


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, sparse.csr_matrix])
def test_lightgbm_is_asked_about_integers_as_integers(convert):
    steps = np.random.default_rng(0).integers(0, 400, (400, 2))
    X, y = 2**30 + steps, steps.sum(axis=1) > 400
    X = X.astype(np.float32) if convert is sparse.csr_matrix else X
    assert_adds_up(light().fit(X.astype(float), y), convert(X[:20]), convert(X[20:50]))


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csr_array, sparse.csc_array])
def test_xgboost_tells_a_stored_zero_from_an_absent_cell(kind):
    rng = np.random.default_rng(0)
    woman, asked = rng.random((2, 400)) < 0.5
    dense = np.column_stack([np.where(asked, 0, np.nan), rng.uniform(1, 2, 400), 1.0 * woman])
    y, cells = asked & (dense[:, 1] > 1.3) & ~woman, np.nonzero(~np.isnan(dense))
    X = kind((dense[cells], cells))
    model = xgboost.XGBClassifier(**BOOSTING).fit(X, y)
    expected = contributions(model, dense[:9], reference=dense[9:40])
    np.testing.assert_allclose(assert_adds_up(model, X[:9], X[9:40]), expected, atol=1e-6)
    np.testing.assert_allclose(assert_adds_up(model, dense[:9], X[9:40]), expected, atol=1e-6)
    other = np.column_stack([dense[:, :2], ~woman])
    flipped = audit(model, X, sensitive_features=woman).flips.flipped.item()
    assert flipped == (model.predict(dense) != model.predict(other)).sum() > 0


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
@pytest.mark.parametrize("types", [("bool", "int64"), ("float64", "bool"), ("boolean", "int8")])
def test_a_flag_may_be_boolean_on_either_side(people, convert, types):
    X, y, sex = people
    X = X.assign(flag=(sex == "f") & (X.b > 0))
    model = HistGradientBoostingClassifier(max_iter=5).fit(X, y ^ X.flag)
    rows, reference = X[:9].astype({"flag": types[0]}), X[9:40].astype({"flag": types[1]})
    found = assert_adds_up(model, convert(rows), convert(reference))
    np.testing.assert_allclose(found, contributions(model, X[:9], reference=X[9:40]), atol=1e-12)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, np.asarray, sparse.csr_matrix])
def test_every_trial_keeps_the_container_and_the_types(people, convert):
    def form(rows):
        return type(rows), str(list(rows.dtypes) if hasattr(rows, "dtypes") else rows.dtype)

    class Watching(LogisticRegression):
        def decision_function(self, X):
            seen.add(form(X))
            return super().decision_function(X)

    X, y, sex = people
    X, seen = convert((9 * X).assign(f=sex == "f").astype("int8")), set()
    report = audit(Watching().fit(X, y), X, sensitive_features=sex, reference=X, pos_label=1)
    assert len(report.flips) and len(report.reasons) and len(report.monotone)
    assert seen == {form(X)}


def test_threads_leave_the_warning_filters_alone(people):
    class Slow:
        classes_ = np.array([0, 1])

        def decision_function(self, X):
            time.sleep(0.001)  # so that the threads take turns
            return X["a"].to_numpy()

        def predict(self, X):
            return 1 * (self.decision_function(X) > 0)

    X, _, sex = (part[:60] for part in people)
    with warnings.catch_warnings(), ThreadPoolExecutor(4) as pool:
        warnings.resetwarnings()
        list(pool.map(lambda _: audit(Slow(), X, sensitive_features=sex), range(12)))
        assert warnings.filters == []


def test_the_default_device_is_irrelevant(people, quick):
    X, y, sex = people
    model = ConstrainedNNClassifier(module="curves", **quick).fit(X, y, sensitive_features=sex)

    def answers():
        report = audit(model, X, y, sensitive_features=sex, reference=X, pos_label=1)
        curve = CurvesDisplay.from_estimator(model, X).curves["a"]
        plt.close("all")
        return report.reasons, curve, scorecard(model), contributions(model, X[:2], reference=X)

    expected = answers()
    with torch.device("meta"):
        for found, wanted in zip(answers(), expected, strict=True):
            pd.testing.assert_frame_equal(found, wanted)
