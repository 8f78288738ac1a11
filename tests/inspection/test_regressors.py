"""The audit of a regressor."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

from skfairdro import ConstrainedNNRegressor, WDROBoundRegressor, audit
from skfairdro._data.groups.arguments import GroupData
from skfairdro.inspection import GroupRatesDisplay
from skfairdro.inspection._audit.score_intervals import score_gap_interval
from skfairdro.metrics import MeanParity, ResidualParity, Wasserstein, fairness_gap
from skfairdro.metrics._decisions import Decisions
from skfairdro.metrics._group_options import find_comparisons

pytestmark = pytest.mark.filterwarnings("ignore")


def wages(n, seed=0):
    rng = np.random.default_rng(seed)
    sex = pd.Series(rng.choice(["f", "m"], n), name="sex")
    X = pd.DataFrame({"a": rng.normal(sex == "m"), "b": rng.normal(size=n)})
    return X, 5000 + 400 * (X.a - X.b + rng.normal(size=n)), sex


def test_figures_match_independent_ones():
    X, y, sex = wages(500)
    model = make_pipeline(LinearRegression()).fit(X, y)
    predicted, old = model.predict(X), 5000 + 400 * X.a
    report = audit(model, X, y, sensitive_features=sex, baseline=old, bound=100)
    assert report.performance.value.to_dict() == pytest.approx(
        {
            "rmse": metrics.root_mean_squared_error(y, predicted),
            "mae": metrics.mean_absolute_error(y, predicted),
            "r2": metrics.r2_score(y, predicted),
            "mean_residual": 0,
        },
        abs=1e-9,
    )
    women = report.groups.loc["f"]
    ends = stats.ttest_1samp(predicted[sex == "f"], 0).confidence_interval()
    assert (women.mean_prediction_low, women.mean_prediction_high) == pytest.approx(tuple(ends))
    assert len(report.gaps) == 4
    for name, gap in report.gaps.gap.items():
        given = {"sensitive_features": sex, "constraint": name, "loss": "squared_error"}
        assert gap == pytest.approx(fairness_gap(y, predicted, **given))
        assert report.baseline.baseline[name] == pytest.approx(fairness_gap(y, old, **given))
    assert report.changes.mean_change["f"] == pytest.approx((predicted - old)[sex == "f"].mean())
    assert report.verdicts[["protected", "verdict"]].iloc[0].tolist() == ["f", "fail"]
    assert report.monotone.observed.tolist() == ["rises", "falls"]
    logged = audit(y=y, y_pred=predicted, sensitive_features=sex, constraint="mean_parity")
    pd.testing.assert_frame_equal(logged.gaps, report.gaps)


@pytest.mark.parametrize("criterion", [ResidualParity(), Wasserstein()], ids=repr)
def test_the_upper_limit_covers_the_gap_between_skewed_amounts(criterion):
    rng, group, covered = np.random.default_rng(0), np.arange(1000) < 100, []
    for _ in range(200):
        amounts = rng.lognormal(size=1000) * (1 + group)
        rows = Decisions.read(
            np.zeros(1000), amounts, find_comparisons(GroupData(group)), power=0.0
        )
        cells = rows.cells(criterion)
        low, high = score_gap_interval(cells, rows.proba, cells.gap(None, rows.proba), 0.05)
        covered.append((low <= np.exp(0.5), np.exp(0.5) <= high, high - low < 6))
    assert (np.mean(covered, axis=0) >= [0.975, 0.975, 0.8]).all()


def test_the_bound_is_claimed_for_its_own_groups_and_direction(quick):
    (X, y, sex), (X_new, y_new, sex_new) = wages(1500), wages(1500, seed=1)
    price = MeanParity(higher_is_better=False)
    model = ConstrainedNNRegressor(price, 20, reference_group="m", module="mlp", **quick)
    model.fit(X, y, sensitive_features=sex)
    report = audit(model, X_new, y_new, sensitive_features=sex_new)
    assert report.guarantee == "training rows" and "predicted higher" in report.guarantee_notes[0]
    assert report.verdicts[["gap", "verdict"]].iloc[0].tolist() == [0, "pass"]
    assert (
        np.ptp(report.groups.mean_prediction) > 200 and "It is the prediction" in report.to_html()
    )
    wage = audit(model, X_new, sensitive_features=sex_new, constraint=MeanParity(True), bound=20)
    assert wage.verdicts.verdict.item() == "fail"
    swapped = sex_new.map({"f": "m", "m": "f"})
    assert audit(model, X_new, sensitive_features=swapped).guarantee == "none"
    assert audit(model, X, sensitive_features=sex).verdicts.verdict.item() == "inconclusive"
    few = audit(model, X_new[:40], sensitive_features=sex_new[:40], bound=1e4, min_group_size=1)
    assert "approximate" in few.verdicts.note.item()


def test_the_loss_is_the_models_own_and_so_is_its_bracket(quick):
    X, y, sex = wages(200)
    model = ConstrainedNNRegressor(bound=500, loss="poisson", **quick)
    report = audit(model.fit(X, y, sensitive_features=sex), X, y, sensitive_features=sex)
    expected = metrics.mean_poisson_deviance(y, model.predict(X))
    assert report.performance.value["deviance"] == pytest.approx(expected)
    assert (
        "loss_parity" not in audit(model, X, y, sensitive_features=sex, baseline=X.a).baseline.index
    )
    robust = WDROBoundRegressor(FrozenEstimator(LinearRegression().fit(X, y)), radius=0.1).fit(X, y)
    report = audit(robust, X, y, sensitive_features=sex)
    assert report.shift.upper.iloc[0] == pytest.approx(robust.certify(X, y).loss.upper)
    assert "Under shift" in report.to_html()


@pytest.mark.parametrize("kind", ["attributes", "strata", "proba", "no targets", "one row"])
def test_every_form_renders(kind):
    X, y, sex = wages(120)
    X = X.assign(is_f=1.0 * (sex == "f"))
    model, share = LinearRegression().fit(X, y), 1 / (1 + np.exp(X.a))
    options = {"X": X, "y": y, "sensitive_features": sex, "reference": X, "bound": 50} | {
        "attributes": {
            "sensitive_features": {"sex": sex, "b": X.b > 0},
            "reference_group": {"sex": "m"},
            "sample_weight": np.exp(X.b),
        },
        "strata": {"control_features": X.b > 0, "min_group_size": 30},
        "proba": {"sensitive_features": None, "sensitive_proba": {"f": share, "m": 1 - share}},
        "no targets": {"y": None},
        "one row": {"X": X[:1], "y": y[:1], "sensitive_features": sex[:1]},
    }[kind]
    report = audit(model, baseline=model, **options)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["settings"]["regression"]
    for form in (str(report), report.to_html().partition("<details")[0]):
        assert "Predictions by group" in form
        assert not re.search(r"\bnan\b|None|selection rate", form)
    if kind == "no targets":
        assert report.flips.flipped["sex"] == 120


def test_what_is_a_classifiers_is_refused_by_name():
    X, y, sex = wages(50)
    model = LinearRegression().fit(X, y)
    for change in ({"pos_label": 1}, {"label_names": {}}, {"constraint": "equalized_odds"}):
        with pytest.raises(ValueError, match="classifier"):
            audit(model, X, y, sensitive_features=sex, **change)
    with pytest.raises(ValueError, match="is a regressor"):
        GroupRatesDisplay.from_estimator(model, X, y, sensitive_features=sex)
