"""A native Booster is used as it predicts, wherever a frozen model is."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from skfairdro import (
    ConstrainedNNClassifier,
    ConstrainedNNRegressor,
    SmoothedClassifier,
    WDROBoundEstimator,
    audit,
)
from skfairdro.inspection import contributions, gap_contributions, reason_codes
from skfairdro.model_selection import fairness_frontier

lightgbm, xgboost = pytest.importorskip("lightgbm"), pytest.importorskip("xgboost")
RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"income": RNG.normal(size=900), "debt": RNG.normal(size=900)})
ROWS["job"] = pd.Categorical(RNG.choice(["c", "a", "b"], 900), ["c", "a", "b"])
SCORE = ROWS["income"] - ROWS["debt"] + (ROWS["job"] == "a") + RNG.normal(size=900)
TARGETS = {2: (SCORE > 0) * 1, 3: np.digitize(SCORE, [-1, 1]), 0: np.exp(SCORE / 3)}
X, Y, SEX = ROWS[600:], TARGETS[2][600:], {"sensitive_features": np.arange(300) % 2}


def light(n_classes=2, **settings):
    """A Booster that has trees past its best iteration, and its own predictions."""
    y, objective = TARGETS[n_classes], {2: "binary", 3: "multiclass", 0: "gamma"}[n_classes]
    settings = {"objective": objective, "num_class": 1 + 2 * (n_classes == 3)} | settings
    train, stop = lightgbm.Dataset(ROWS[:400], y[:400]), lightgbm.Dataset(ROWS[400:600], y[400:600])
    booster = lightgbm.train(
        {"verbose": -1, "learning_rate": 0.5, "early_stopping_round": 3} | settings,
        train,
        valid_sets=[stop],
        keep_training_booster=True,
    )
    return booster, booster.predict(X)


def extreme(n_classes=2, **settings):
    y, names = TARGETS[n_classes], {2: "binary:logistic", 3: "multi:softprob", 0: "reg:gamma"}
    settings = {"objective": names[n_classes], "num_class": 3 * (n_classes == 3)} | settings
    train, stop, new = (
        xgboost.DMatrix(ROWS[part], y[part], enable_categorical=True)
        for part in (slice(400), slice(400, 600), slice(600, None))
    )
    options = {"evals": [(stop, "stop")], "early_stopping_rounds": 3, "verbose_eval": False}
    booster = xgboost.train({"max_depth": 3, "eta": 0.6} | settings, train, 50, **options)
    return booster, booster.predict(new)


BOTH = pytest.mark.parametrize("train", [light, extreme])


@BOTH
@pytest.mark.parametrize("n_classes", [2, 3, 0])
def test_a_correction_starts_from_the_boosters_own_predictions(train, n_classes):
    booster, own = train(n_classes)
    kind = ConstrainedNNClassifier if n_classes else ConstrainedNNRegressor
    model = clone(kind(None, estimator=FrozenEstimator(booster))).fit(X, TARGETS[n_classes][600:])
    resorted = X.assign(job=X["job"].cat.reorder_categories(["a", "b", "c"]))
    risk = pickle.loads(pickle.dumps(model)).predict_risk(resorted)
    assert np.array_equal(risk[:, 1] if n_classes == 2 else risk, own)


@BOTH
def test_its_constraints_are_kept_and_its_columns_checked(train):
    booster, _ = train(monotone_constraints=[1, -1, 0] if train is light else "(1,-1)")
    model = ConstrainedNNClassifier(None, estimator=booster)
    assert model.fit(X, Y).monotone_["sign"].to_dict() == {"income": 1, "debt": -1}
    with pytest.raises(ValueError, match=r"feature.names"):
        model.fit(X[["debt", "income", "job"]], Y)


@BOTH
def test_it_is_certified_smoothed_and_audited(train):
    booster, own = train()
    robust = WDROBoundEstimator(booster, radius=0.01).fit(X, Y)
    assert np.array_equal(robust.predict_proba(X)[:, 1], own)
    assert np.isfinite(robust.decision_radius(X[:3])["lower"]).all()
    smoothed = SmoothedClassifier(FrozenEstimator(booster), sigma=1e-9, n_samples=4).fit(X, Y)
    assert np.array_equal(smoothed.predict(X[:20]), own[:20] > 0.5)
    report = audit(booster, X, Y, baseline=FrozenEstimator(booster), **SEX)
    assert np.allclose(report.groups["selection_rate"], (own > 0.5).reshape(-1, 2).mean(axis=0))


def test_it_is_explained_and_compared_with_alternatives():
    booster, own = light()
    parts = contributions(booster, X[:3], reference=X[3:4])
    assert np.allclose(parts.sum(axis=1), logit(own[:3]) - logit(own[3]))
    assert len(reason_codes(booster, X[:3], reference=X[3:9], pos_label=1)) == 3
    assert gap_contributions(booster, X[:20], sensitive_features=np.arange(20) % 2).size == 3
    model = ConstrainedNNClassifier(estimator=booster, max_epochs=1)
    for baseline in (None, booster):
        frontier = fairness_frontier(model, X, Y, bounds=[1.0], cv=2, baseline=baseline, **SEX)
        assert frontier.attrs["baseline"]["selection_rate"] == pytest.approx(np.mean(own > 0.5))
    with pytest.raises(ValueError, match="frozen"):
        fairness_frontier(model, X, Y, bounds=[1.0], drop=1, **SEX)


def test_an_objective_of_unknown_meaning_is_named():
    booster = lightgbm.train(
        {"objective": lambda raw, rows: (raw - rows.get_label(), raw * 0 + 1), "verbose": -1},
        lightgbm.Dataset(X, Y),
        2,
    )
    with pytest.raises(ValueError, match="Booster has the objective 'custom'"):
        ConstrainedNNClassifier(None, estimator=booster).fit(X, Y)
    with pytest.raises(ValueError, match=r"estimator must be .* classifier or a Booster with such"):
        ConstrainedNNClassifier(None, estimator=light(0)[0]).fit(X, Y)
