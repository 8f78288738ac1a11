"""The smoothing and WDRO wrappers around a fair estimator with the options of fair lending."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator
from skfairdro._models.stack import describe

WRAPPERS = {
    "smoothing": lambda inner: SmoothedClassifier(inner, n_samples=15, random_state=0),
    "wdro": lambda inner: WDROBoundEstimator(inner, random_state=0),
}
both = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def rows(n=600, seed=0):
    rng = np.random.default_rng(seed)
    group = rng.integers(2, size=n)
    X = pd.DataFrame(rng.normal(size=(n, 3)), columns=["a", "b", "c"])
    X["a"] += group - 0.5
    return X, (X["a"] + 2 * X["b"] + rng.logistic(size=n) > 0).to_numpy().astype(int), group


def fair(**settings):
    quick = {"hidden_layer_sizes": (), "max_epochs": 10, "learning_rate": 0.05, "cv": 2}
    return ConstrainedNNClassifier(**quick | {"module": "mlp", "random_state": 0} | settings)


def spread(predicted, group):
    return np.ptp(pd.Series(predicted).groupby(np.asarray(group)).mean())


@both
def test_the_bound_around_an_estimator_is_on_the_wrappers_own_decisions(wrap):
    X, y, group = rows()
    boosting = HistGradientBoostingClassifier(max_iter=10, max_depth=2, learning_rate=0.5)
    model = wrap(fair(estimator=boosting)).fit(X, y, sensitive_features=group)
    assert model.gap_ == pytest.approx(spread(model.predict(X), group))
    assert model.feasible_ and max(model.gap_, model.cross_fitted_gap_) <= 0.05
    assert spread(model.estimator_.estimator_.predict(X), group) > 0.1


@pytest.mark.parametrize("freeze", [False, True])
def test_a_radius_moves_the_estimator_as_well_as_the_correction(freeze):
    X, y, group = rows()
    line = LogisticRegression().fit(*rows(seed=1)[:2])
    inner = fair(estimator=FrozenEstimator(line), bound=0.9)
    inner = FrozenEstimator(inner.fit(X, y, sensitive_features=group)) if freeze else inner
    model = SmoothedClassifier(inner, sigma=0.5, n_samples=15, random_state=0)
    found = model.fit(X, y, sensitive_features=group).certify(X[:60], n_samples=2000)
    distance = np.abs(line.decision_function(X[:60])) / np.linalg.norm(line.coef_)
    assert (found["radius"] <= distance).all()
    assert (found["radius"] > np.minimum(distance, 1) - 0.25).all()


@pytest.mark.parametrize("module", ["curves", "mlp"])
@pytest.mark.parametrize("freeze", [False, True])
def test_a_correction_of_zero_has_the_worst_case_of_its_estimator(module, freeze):
    X, y, group = rows(300)
    line = LogisticRegression().fit(*rows(seed=1)[:2])
    inner = fair(estimator=FrozenEstimator(line), bound=0.9, module=module)
    inner = FrozenEstimator(inner.fit(X, y, sensitive_features=group)) if freeze else inner
    found, exact = (
        WDROBoundEstimator(each, radius=0.1, feature_scale={"b": 1})
        .fit(X, y, sensitive_features=group)
        .certify(X, y, sensitive_features=group, max_splits=5000)
        for each in (inner, FrozenEstimator(line))
    )
    assert found.loss.upper < np.inf
    for name in ("loss", "error", "gap"):
        ours, theirs = getattr(found, name), getattr(exact, name)
        assert ours.empirical < ours.lower <= theirs.upper + 1e-9
        assert ours.upper >= theirs.lower - 1e-9


@pytest.mark.parametrize(
    ("wrapper", "option"),
    [
        (SmoothedClassifier, {"adversarial": True}),
        (SmoothedClassifier, {"eigenvalue_penalty": 0.1}),
        (WDROBoundEstimator, {"training": "lipschitz"}),
    ],
)
def test_an_estimator_cannot_be_trained_for_robustness(wrapper, option):
    X, y, group = rows(100)
    with pytest.raises(ValueError, match=f"{next(iter(option))} cannot apply: the net only corr"):
        wrapper(fair(estimator=LogisticRegression()), **option).fit(X, y, sensitive_features=group)


@both
@pytest.mark.parametrize("routing", [False, True])
def test_strata_and_bounds_by_attribute_are_passed_on(wrap, routing):
    X, y, group = rows()
    groups, stratum = pd.DataFrame({"sex": group, "age": X["b"] > 0}), X["c"] > 0
    model = wrap(fair(bound={"sex": 0.08, "age": 0.9}))
    with sklearn.config_context(enable_metadata_routing=routing):
        model.fit(X, y, sensitive_features=groups, control_features=stratum)
    predicted = model.predict(X)
    for name in groups:
        gaps = [spread(predicted[part], groups[name][part]) for part in (stratum, ~stratum)]
        assert model.gap_[name] == pytest.approx(max(gaps))
    assert model.feasible_ and model.cross_fitted_gap_ is None


@both
def test_probabilities_and_x_val_are_passed_on(wrap):
    (X, y, group), (X_val, _, group_val) = rows(), rows(2000, seed=1)
    second = expit(2 * (2 * group - 1 + np.random.default_rng(1).normal(size=len(y))))
    model = wrap(fair()).fit(X, y, sensitive_proba=pd.DataFrame({"f": 1 - second, "m": second}))
    assert model.gap_ == pytest.approx(abs(np.polyfit(second, model.predict(X), 1)[0]))
    model = wrap(fair(confidence=0.9, bound=0.2, estimator=LogisticRegression()))
    model.fit(X, y, sensitive_features=group, X_val=X_val, sensitive_features_val=group_val)
    tested = describe(model).result.validation
    assert model.feasible_ and tested.gap == pytest.approx(spread(model.predict(X_val), group_val))


@both
def test_a_frozen_model_refuses_them_by_name(wrap):
    X, y, group = rows(200)
    inner = FrozenEstimator(fair().fit(X, y, sensitive_features=group))
    with pytest.raises(TypeError, match="control_features"):
        wrap(inner).fit(X, y, sensitive_features=group, control_features=X["c"] > 0)


@pytest.mark.parametrize(
    ("settings", "given", "way"),
    [
        ({}, {}, None),
        ({"bound": {"sex": 0.1}}, {}, "The gap for sex is between the groups of “sex”"),
        ({"reference_group": 0}, {}, "than the reference “0”"),
        ({}, {"control_features": np.arange(300) % 2}, "within each stratum"),
        ({}, {"sensitive_features": None, "sensitive_proba": ...}, "from sensitive_proba"),
    ],
)
def test_a_gap_under_shift_says_what_it_compares(settings, given, way):
    X, y, group = rows(300)
    groups = pd.DataFrame({"sex": group})
    if "sensitive_proba" in given:
        given = given | {"sensitive_proba": pd.DataFrame(0.1 + 0.8 * np.eye(2)[group])}
    model = WDROBoundEstimator(fair(pos_label=1, **settings), training=None)
    model.fit(X, y, **{"sensitive_features": groups} | given)
    found = model.certify(X, y, sensitive_features=groups)
    expected = spread(model.predict(X), group) if given else model.gap_
    assert found.gap.empirical == pytest.approx(np.max(expected))
    notes = " ".join(found.notes)
    assert (way or "") in notes and ("It is not the model's gap_" in notes) == bool(given)
