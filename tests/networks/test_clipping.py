"""The plain net clips outliers, and all that reads the net must know it."""

import copy
import math
import pickle
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from scipy.stats import norm
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from skfairdro import (
    ConstrainedNNClassifier,
    SmoothedClassifier,
    WDROBoundEstimator,
    WDROBoundRegressor,
)
from skfairdro.inspection import contributions

pytestmark = pytest.mark.filterwarnings("ignore:The model (is|predicts)")
QUICK = {"max_epochs": 15, "learning_rate": 0.02, "random_state": 0}
UNITS = {"pay": 10, "late": 1}


def table(n_rows, seed=0):
    """Codes on both sides of pay and above a count of late payments, and none for age."""
    rng = np.random.default_rng(seed)
    pay, late, age = rng.normal(50, 10, n_rows), rng.poisson(0.5, n_rows), rng.normal(size=n_rows)
    score = late - (pay - 50) / 10 + age / 2
    pay[::25], pay[1::25], late[2::40] = 999_999, -9999, 98
    return pd.DataFrame({"pay": pay, "late": late * 1.0, "age": age}), score


X, SCORE = table(500)
Y = (SCORE > 0.5).astype(int)


def net(**options):
    return ConstrainedNNClassifier(
        None, module="mlp", hidden_layer_sizes=(16, 8), **QUICK | options
    )


@pytest.fixture(scope="module")
def fitted():
    return net().fit(X, Y)


def around_the_limits(model):
    """Rows inside, on and past the limits, where a step of the other sign undoes the clip."""
    (low, _, _), (high, most, _) = model.encoder_.limits
    pay = [low - 4, low, 50, high - 3, high + 4, 999_999, np.nan]
    rows = pd.DataFrame(product(pay, [0, most, most + 0.4, 98]), columns=["pay", "late"])
    return rows.assign(age=np.resize([-2.0, 0, 2], len(rows)))


def moved(rows, moves):
    """Every row after every move of pay and late, in their units."""
    copies = rows.iloc[np.arange(len(rows)).repeat(len(moves))].reset_index(drop=True)
    return copies + np.tile(np.c_[moves * [10, 1], np.zeros(len(moves))], (len(rows), 1))


def disc(radius):
    angles, lengths = np.linspace(0, 2 * np.pi, 60), radius * np.linspace(0, 1 - 1e-9, 12)
    return np.outer(lengths, np.exp(1j * angles)).reshape(-1, 1).view(float)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", [SmoothedClassifier, WDROBoundEstimator])
def test_codes_for_missing_values_do_not_hide_the_other_values(kind):
    model, (rows, score) = kind(**QUICK).fit(X, Y), table(300, 1)
    assert roc_auc_score(score > 0.5, model.predict_proba(rows)[:, 1]) > 0.95


@pytest.mark.parametrize("kind", [WDROBoundEstimator, WDROBoundRegressor])
def test_a_code_that_foretells_the_target_is_clipped_too(kind):
    score = np.where(X["pay"] > 999, 9, SCORE / 3)
    y = score if kind is WDROBoundRegressor else score > 0.8
    assert kind(**QUICK | {"max_epochs": 0}).fit(X, y).encoder_.limits[1, 0] < 120


def test_a_class_that_begins_far_in_a_tail_is_not_clipped_away():
    amounts = np.random.default_rng(0).lognormal(0, 2, (600, 1))
    y = amounts[:, 0] > 25
    model = net(max_epochs=40).fit(amounts, y)
    assert roc_auc_score(y, model.decision_function(amounts)) > 0.999


def test_only_the_sides_with_outliers_are_flat_also_after_saving(fitted):
    def slope(model, **far):
        rows = X[:20].assign(**far)
        further = rows.assign(**{name: 2 * value for name, value in far.items()})
        return np.abs(model.decision_function(further) - model.decision_function(rows)).max()

    saved = pickle.loads(pickle.dumps(fitted))
    assert np.array_equal(saved.decision_function(X), fitted.decision_function(X))
    assert slope(saved, pay=1e3) == slope(saved, pay=-1e3) == slope(saved, late=50) == 0
    assert slope(saved, late=-50) > 1 and slope(saved, age=50) > 1
    with pytest.warns(UserWarning, match="'pay' has a few values far from the rest"):
        linear = net().set_params(hidden_layer_sizes=()).fit(X, Y)
    assert slope(linear, pay=2e6) == pytest.approx(2 * slope(linear, pay=1e6))


def test_a_code_that_is_too_large_to_step_back_from_is_certified_too():
    rows = X.replace(999_999, 1e300)
    model = WDROBoundEstimator(**QUICK | {"max_epochs": 3}).fit(rows, Y)
    assert model.empirical_loss_ < model.lower_bound_ <= model.upper_bound_ < 0.5


def test_contributions_add_up_to_the_score_of_a_clipped_row(fitted):
    rows = around_the_limits(fitted)[::5]
    found = contributions(fitted, rows, reference=X[:9])
    rest = fitted.decision_function(rows) - found.sum(axis=1)
    np.testing.assert_allclose(rest, fitted.decision_function(X[:9]).mean())


def test_a_sparse_table_is_clipped_as_a_dense_one(fitted):
    model = net().fit(rows := sparse.csr_array(X.to_numpy()), Y)
    np.testing.assert_allclose(model.decision_function(rows), fitted.decision_function(X))


@pytest.mark.filterwarnings("ignore:Column 0 has a few values")
def test_a_regressor_follows_a_long_tail_that_its_target_follows():
    rng = np.random.default_rng(0)
    amounts = rng.lognormal(0, 2, 500)
    rows = np.c_[amounts, X["pay"]]
    y = amounts / 5 + X["pay"].where(X["pay"].between(0, 99), 50)
    model = WDROBoundRegressor(**QUICK | {"max_epochs": 40}).fit(rows, y)
    assert r2_score(y, model.predict(rows)) > 0.9
    assert model.predict([[2 * amounts.max(), 50]]) > 1.3 * y.max()


def test_gradients_by_hand_are_those_of_autograd(fitted):
    plain, hooked = (copy.deepcopy(fitted).set_params(warm_start=True, max_epochs=2) for _ in "ab")
    hooked.module_.stem.register_forward_hook(lambda *_: None)
    first, second = (model.fit(X, Y).decision_function(X) for model in (plain, hooked))
    np.testing.assert_allclose(first, second, atol=1e-3)


def test_a_warm_start_names_a_column_that_has_moved_past_its_limits(fitted):
    model = copy.deepcopy(fitted).set_params(warm_start=True, max_epochs=1)
    with pytest.warns(UserWarning, match="Column 'pay' lies far outside"):
        model.fit(X.assign(pay=X["pay"] * 12), Y)


MODELS = {
    "net": lambda fitted: fitted,
    "scaled": lambda _: make_pipeline(StandardScaler().set_output(transform="pandas"), net()),
    "correction": lambda _: net(estimator=DecisionTreeClassifier(max_depth=1), cv=2),
}


@pytest.mark.parametrize(
    ("name", "max_splits"), [("net", None), ("net", 1000), ("scaled", 500), ("correction", 2000)]
)
def test_no_move_across_a_limit_beats_a_bound(fitted, name, max_splits):
    model, rows = MODELS[name](fitted), around_the_limits(fitted)
    model = model if model is fitted else model.fit(X, Y)
    ball = WDROBoundEstimator(FrozenEstimator(model), 1, order=math.inf, feature_scale=UNITS)
    ball.set_params(handle_unknown="ignore").fit(X[:30], Y[:30])
    logits = model.decision_function(moved(rows, disc(1))).reshape(len(rows), -1)
    for y in (0, 1):
        worst = np.logaddexp(0, (1 - 2 * y) * logits).max(axis=1).mean()
        found = ball.certify(rows, np.full(len(rows), y), max_splits=max_splits)
        assert worst <= found.loss.upper and found.loss.lower == pytest.approx(worst, rel=0.02)
        assert found.loss.upper < (1.03 if max_splits else 1.4) * worst
        assert ((logits > 0) != y).any(axis=1).mean() <= found.error.upper + 1e-12
    if max_splits:
        radii = ball.decision_radius(rows, max_splits=max_splits)
        for index, (label, lower) in radii[["label", "lower"]].iterrows():
            assert (model.predict(moved(rows.loc[[index]], disc(min(lower, 1e6)))) == label).all()
        assert (radii["lower"] > 0.8 * radii["upper"]).mean() > 0.7


@pytest.mark.parametrize("order", [1, 2])
def test_far_moves_are_bounded_and_their_witness_is_real(fitted, order):
    ball = WDROBoundEstimator(FrozenEstimator(fitted), 0.1, order=order, feature_scale=UNITS)
    rows = around_the_limits(fitted).dropna()
    y = np.arange(len(rows)) % 2
    loss = ball.fit(X[:30], Y[:30]).certify(rows, y).loss

    def losses(rows, y):
        return np.logaddexp(0, (1 - 2 * y) * fitted.decision_function(rows))

    witness = loss.witness
    assert witness.weight @ losses(witness.X, witness.y) == pytest.approx(loss.lower)
    moves = np.vstack([disc(radius)[60:] for radius in (3, 100)])
    gains = losses(moved(rows, moves), y.repeat(len(moves))).reshape(len(rows), -1)
    share = np.minimum(len(rows) * (0.1 / np.linalg.norm(moves, axis=1)) ** order, 1)
    best = loss.empirical + ((gains - losses(rows, y)[:, None]) * share).max() / len(rows)
    assert best <= loss.upper and best - loss.empirical < 1.1 * (loss.lower - loss.empirical)


def test_a_clipped_column_that_reaches_the_net_twice_is_bounded_on_balls_alone():
    twice = make_column_transformer(("passthrough", ["pay"]), (StandardScaler(), ["pay", "late"]))
    pipeline = make_pipeline(twice, net()).fit(X, Y)
    moves = {"feature_scale": UNITS, "order": math.inf, "feature_direction": {"pay": -1}}
    model = WDROBoundEstimator(FrozenEstimator(pipeline), 0, **moves).fit(X, Y)
    rows, steps = X[2:22], disc(0.5)
    steps = steps[steps[:, 0] <= 0]
    scores = pipeline.decision_function(moved(rows, steps)).reshape(len(rows), -1)
    worst = np.logaddexp(0, (1 - 2 * Y[2:22, None]) * scores).max(axis=1).mean()
    loss = model.certify(rows, Y[2:22], 0.5).loss
    assert loss.empirical < worst <= loss.upper < 1.5 * worst


def test_noise_is_added_before_the_clip(fitted):
    """The cut lies just inside the flat part, where noise added afterwards would split the vote."""
    rows = around_the_limits(fitted)
    tied = copy.deepcopy(fitted)
    edge = rows[rows["pay"] == 999_999].assign(late=98.0, age=0.0)[:1]
    with torch.no_grad():
        tied.module_.body[-1].bias -= tied.decision_function(edge)[0] - 1e-3
    rows = pd.concat([rows.assign(age=0.0), edge], ignore_index=True)
    model = SmoothedClassifier(FrozenEstimator(tied), 1.0, feature_scale=UNITS, random_state=0)
    model.set_params(handle_unknown="ignore", n_samples=2000).fit(X, Y)
    noise = norm.ppf(np.random.default_rng(0).random((2000, 2)))
    expected = tied.predict(moved(rows, noise)).reshape(len(rows), -1).mean(axis=1)
    np.testing.assert_allclose(model.vote_shares(rows)[:, 1], expected, atol=0.06)
    assert expected[-1] == 1 and (np.abs(expected - 0.5) < 0.45).sum() > 3
    for index, (label, radius) in model.certify(rows, 2000)[["label", "radius"]].iterrows():
        if radius > 0.3:
            edges = moved(rows.loc[[index]], disc(radius - 0.1)[-60::6])
            assert (model.predict(edges) == label).all()
