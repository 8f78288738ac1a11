"""A constraint is shown if the model keeps it, and never if a row can break it."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor

from skfairdro import audit

lightgbm, xgboost = pytest.importorskip("lightgbm"), pytest.importorskip("xgboost")
pytestmark = pytest.mark.filterwarnings("ignore")
SIGNS = [1, -1, 1, 0]
VALUES = np.arange(-3.0, 4)


def light(**settings):
    fixed = {"n_estimators": 30, "min_child_samples": 5, "verbose": -1, "n_jobs": 1}
    return lightgbm.LGBMRegressor(monotone_constraints=SIGNS, **fixed | settings)


def extreme(**settings):
    return xgboost.XGBRegressor(monotone_constraints=tuple(SIGNS), n_estimators=15, **settings)


def shown_and_kept(model, seed, convert=np.asarray, missing=0.1):
    """The columns with a constraint in the report, and those that keep theirs on every row."""
    rng = np.random.default_rng(seed)
    X = rng.choice(VALUES, (1500, 4))
    y = X @ [0.3, -0.3, 0.3, 0] + np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 3] / 2 + (X[:, 2] == 0)
    X[rng.random(X.shape) < missing] = np.nan
    model.fit(convert(X), y + rng.normal(size=1500))
    table = audit(model, convert(X[:40]), sensitive_features=np.arange(40) % 2).monotone
    grid = np.array(list(itertools.product([*VALUES, np.nan], repeat=4)))
    scores = model.predict(convert(grid)).reshape([8] * 4)
    steps = (SIGNS[j] * np.diff(scores.take(range(7), axis=j), axis=j) for j in range(3))
    kept = {j for j, each in enumerate(steps) if each.min() > -1e-6}
    return set(table.index[table.constraint != ""]), kept


@pytest.mark.parametrize(
    "model",
    [
        light(),
        light(monotone_constraints_method="intermediate"),
        extreme(),
        HistGradientBoostingRegressor(max_iter=15, monotonic_cst=SIGNS),
    ],
)
@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
def test_a_constraint_that_is_kept_is_shown(model, convert):
    assert shown_and_kept(model, 0, convert) == ({0, 1, 2}, {0, 1, 2})


def test_a_forest_shows_its_constraints():
    pytest.importorskip("sklearn", "1.9")  # earlier monotone forests may refuse missing values
    forest = RandomForestRegressor(5, monotonic_cst=SIGNS, random_state=0)
    assert shown_and_kept(forest, 0, missing=0)[0] == {0, 1, 2}


@pytest.mark.parametrize(
    ("model", "convert"),
    [
        (light(mc_method="advanced"), np.asarray),
        (light(zero_as_missing=True), np.asarray),
        (light(linear_tree=True), np.asarray),
        (extreme(missing=0.0), np.nan_to_num),
        (extreme(), sparse.csr_matrix),
    ],
)
def test_a_constraint_that_can_break_is_not_shown(model, convert):
    found = [shown_and_kept(model, seed, convert) for seed in range(4)]
    assert all(shown <= kept for shown, kept in found) and any(len(kept) < 3 for _, kept in found)


def test_a_constraint_that_was_set_after_the_fit_is_not_shown():
    X = np.random.default_rng(0).random((3000, 1))
    dip = (X[:, 0] > 0.52) & (X[:, 0] < 0.56)  # too shallow for the trials to find
    model = HistGradientBoostingRegressor(max_iter=30).fit(X, X[:, 0] - 0.02 * dip)
    model.set_params(monotonic_cst=[1])
    table = audit(model, X, sensitive_features=np.arange(3000) % 2).monotone
    assert table.loc[0].tolist() == ["", "rises"]
