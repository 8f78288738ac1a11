"""ConstrainedNNRegressor, and the metrics of a regressor's predictions."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from onnxruntime import InferenceSession
from scipy.stats import wasserstein_distance
from sklearn import config_context
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression
from sklearn.metrics import mean_tweedie_deviance
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from skfairdro import ConstrainedNNClassifier, ConstrainedNNRegressor, WDROBoundRegressor, to_onnx
from skfairdro._training.losses import HalfDeviance, Loss
from skfairdro.export import onnx_inputs
from skfairdro.inspection import scorecard
from skfairdro.metrics import MeanParity, fairness_gap, fairness_scorer, group_rates

POWERS = {"squared_error": 0, "poisson": 1, "tweedie": 1.5}
CRITERIA = ["mean_parity", "residual_parity", "loss_parity", "wasserstein"]


@pytest.fixture
def claims(people):
    """Amounts that are often zero, and larger in group a than X can explain."""
    X, _, group = people
    rate = np.exp((X["hours"] - 41) / 14 + (X["age"] - 44) / 60 + 0.4 * (group == "a"))
    return X, 100.0 * np.random.default_rng(1).poisson(rate), group


def regressor(*args, **options):
    return ConstrainedNNRegressor(*args, **({"max_epochs": 20, "random_state": 0} | options))


def by_hand(constraint, y, predicted, group, power=0, weight=None):
    weight = np.ones(len(y)) if weight is None else weight
    parts = [(y[group == g], predicted[group == g], weight[group == g]) for g in "ab"]
    if constraint == "wasserstein":
        return wasserstein_distance(parts[0][1], parts[1][1], parts[0][2], parts[1][2])
    statistic = {
        "mean_parity": lambda y, p, w: np.average(p, weights=w),
        "residual_parity": lambda y, p, w: np.average(p - y, weights=w),
        "loss_parity": lambda y, p, w: mean_tweedie_deviance(y, p, power=power, sample_weight=w),
    }[constraint]
    return abs(statistic(*parts[0]) - statistic(*parts[1]))


@pytest.mark.filterwarnings("ignore:The model is nearly constant")
@pytest.mark.parametrize("loss", POWERS)
@pytest.mark.parametrize("constraint", CRITERIA)
def test_each_bound_is_met_and_matches_a_calculation_by_hand(claims, constraint, loss):
    X, y, group = claims
    weight = np.random.default_rng(2).uniform(0.2, 2, len(y))
    free = regressor(None, loss=loss).fit(X, y, weight).predict(X)
    bound = by_hand(constraint, y, free, group, POWERS[loss], weight) / 2
    model = regressor(constraint, bound, loss=loss).fit(X, y, weight, group)
    predicted = model.predict(X)
    gap = by_hand(constraint, y, predicted, group, POWERS[loss], weight)
    assert model.feasible_ and gap <= bound and model.gap_ == pytest.approx(gap)
    options = {"sensitive_features": group, "sample_weight": weight}
    measured = fairness_gap(y, predicted, constraint=constraint, loss=loss, **options)
    assert measured == pytest.approx(gap)
    assert -fairness_scorer(constraint)(model, X, y, **options) == pytest.approx(gap)


@pytest.mark.parametrize("power", [0, 1, 1.3])
def test_the_training_loss_is_half_of_scikit_learns_deviance(power):
    scores, y = torch.tensor([[-1.0, 0.2, 1.5], [0.0, 2.0, 0.5]], dtype=torch.float64)
    loss, mean = HalfDeviance(power), scores.exp() if power else scores
    expected = mean_tweedie_deviance(y, mean, power=power) / 2
    assert loss.rows(scores, y).mean().item() == pytest.approx(expected)
    assert torch.allclose(loss.gradient(scores, y), Loss.gradient(loss, scores, y))


def test_a_linear_net_finds_the_best_fair_linear_model(claims):
    X, y, group = claims
    X = X[["age", "hours"]]
    model = regressor(bound=20, margin=None, module="mlp", hidden_layer_sizes=(), max_epochs=60)
    model.fit(X, y, None, group)
    centred = (X - X.mean()).to_numpy()
    inverse = np.linalg.inv(centred.T @ centred)
    free, apart = (
        inverse @ centred.T @ y,
        centred[group == "a"].mean(0) - centred[group == "b"].mean(0),
    )
    best = free - inverse @ apart * (apart @ free - 20) / (apart @ inverse @ apart)
    least = np.mean((y - y.mean() - centred @ best) ** 2)
    assert apart @ free > 40 and least <= np.mean((y - model.predict(X)) ** 2) < 1.01 * least


@pytest.mark.parametrize(("factor", "offset"), [(1e-7, 0), (1e3, 1e12)])
def test_the_units_of_y_do_not_matter(claims, factor, offset):
    X, y, group = claims
    plain = regressor(bound=10).fit(X, y, None, group)
    other = regressor(bound=10 * factor).fit(X, y * factor + offset, None, group)
    assert other.feasible_
    assert np.abs((other.predict(X) - offset) / factor - plain.predict(X)).mean() < 2


@pytest.mark.parametrize("constraint", ["mean_parity", "wasserstein"])
def test_a_published_solver_narrows_the_gap_by_itself(claims, constraint):
    X, y, group = claims
    model = regressor(constraint, 25, solver="ssl_alm", repair=False, max_epochs=40)
    with warnings.catch_warnings(action="ignore"):
        model.fit(X, y, None, group)
    free = regressor(None).fit(X, y).predict(X)
    assert model.gap_ < 0.6 * by_hand(constraint, y, free, group)


def test_a_tight_bound_under_tweedie_does_not_run_away():
    rng = np.random.default_rng(0)
    group = rng.random(4000) < 0.3
    X = np.c_[group + rng.normal(0, 0.6, 4000), rng.normal(size=4000)]
    y = (rng.random(4000) < 0.06) * rng.exponential(np.exp(X[:, 1] - group), 4000)
    model = regressor(bound=0.002, loss="tweedie", max_epochs="auto").fit(X, y, None, group)
    assert model.feasible_ and model.history_["multiplier"].max() < 20
    constant = mean_tweedie_deviance(y, np.full(len(y), y.mean()), power=1.5)
    assert mean_tweedie_deviance(y, model.predict(X), power=1.5) < 0.92 * constant


def test_attributes_references_and_strata(claims):
    X, y, group = claims
    sensitive = pd.DataFrame({"group": group, "old": X["age"] > 55})
    model = regressor(
        MeanParity(higher_is_better=False),
        {"group": 15, "old": 5},
        reference_group={"group": "b", "old": True},
    ).fit(X, y, None, sensitive, control_features=X["job"])
    price = pd.Series(model.predict(X))
    by_group, by_age = (price.groupby([X["job"], sensitive[c]]).mean().unstack() for c in sensitive)
    assert model.feasible_ and model.gap_["old"] == 0 and (by_age[True] > by_age[False] + 5).all()
    assert model.gap_["group"] == pytest.approx((by_group["a"] - by_group["b"]).max())


def test_the_metrics_recognise_quantities(claims):
    X, y, group = claims
    predicted = 3.3 * X["hours"].to_numpy()
    for constraint in CRITERIA:
        gap = fairness_gap(y, predicted, sensitive_features=group, constraint=constraint)
        assert gap == pytest.approx(by_hand(constraint, y, predicted, group))
    for constraint in ("mean_parity", "wasserstein"):
        gap = fairness_gap(None, predicted, sensitive_features=group, constraint=constraint)
        assert gap == pytest.approx(by_hand(constraint, y, predicted, group))
    table = group_rates(y, predicted, sensitive_features=group, loss="squared_error")
    expected = pd.Series(predicted - y).groupby(group).mean()
    np.testing.assert_allclose(table["mean_residual"], expected)


def test_a_search_scores_any_regressor(claims):
    X, y, group = claims
    search = GridSearchCV(
        make_pipeline(regressor(max_epochs=5)),
        {"constrainednnregressor__bound": [10, 500]},
        scoring=fairness_scorer("mean_parity"),
        cv=2,
    )
    with config_context(enable_metadata_routing=True):
        assert search.fit(X, y, sensitive_features=group).best_index_ == 0
    line = LinearRegression().fit(X[["hours"]], y)
    score = fairness_scorer("loss_parity")(line, X[["hours"]], y, sensitive_features=group)
    assert -score == pytest.approx(by_hand("loss_parity", y, line.predict(X[["hours"]]), group))


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_monotone_after_repair_saving_and_export(claims, loss):
    X, y, group = claims
    model = regressor(bound=3, loss=loss, monotonic_cst={"age": -1}).fit(X, y, None, group)
    copy = pickle.loads(pickle.dumps(model))
    swept = np.array([copy.predict(X.assign(age=age)) for age in range(10, 80, 3)])
    assert copy.feasible_ and np.diff(swept, axis=0).max() < 1e-9
    session = InferenceSession(to_onnx(model).SerializeToString())
    np.testing.assert_allclose(session.run(None, onnx_inputs(session, X))[0], model.predict(X))


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_an_incumbent_is_corrected_only_if_it_must_be(claims, loss):
    X, y, group = claims
    X = X.astype({"job": "category"})
    boosted = HistGradientBoostingRegressor(loss=loss, max_iter=15, max_depth=2)
    model = regressor(bound=15, loss=loss, estimator=boosted, cv=3).fit(X, y, None, group)
    assert model.feasible_ and model.cross_fitted_gap_ <= 15
    assert model.gap_ == pytest.approx(by_hand("mean_parity", y, model.predict(X), group))
    assert np.corrcoef(model.predict(X), model.estimator_.predict(X))[0, 1] > 0.5
    loose = regressor(bound=500, loss=loss, estimator=FrozenEstimator(boosted.fit(X, y)))
    np.testing.assert_allclose(loose.fit(X, y, None, group).predict(X), boosted.predict(X))


@pytest.mark.parametrize(("loss", "link"), [("squared_error", np.positive), ("poisson", np.log)])
def test_the_scorecard_adds_up_to_the_prediction(claims, loss, link):
    X, y = claims[0][["hours"]], claims[1]
    model = regressor(None, loss=loss, module="mlp", hidden_layer_sizes=(), max_epochs=3).fit(X, y)
    intercept, slope, _ = scorecard(model)["coefficient"]
    np.testing.assert_allclose(intercept + slope * X["hours"], link(model.predict(X)))


def test_a_stream_is_finished_without_targets(claims):
    X, y, group = claims
    model = regressor(bound=10)
    for rows in np.array_split(np.arange(len(y)), 3) * 4:
        model.partial_fit(X.iloc[rows], y[rows], sensitive_features=group[rows])
    model.enforce_bound(X, sensitive_features=group)
    assert model.feasible_ and by_hand("mean_parity", y, model.predict(X), group) <= 10


@pytest.mark.parametrize("module", ["curves", "mlp"])
@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_no_shift_beats_the_bracket_around_a_fair_regressor(claims, module, loss):
    X, y, group = (part[:150] for part in claims)
    fair = regressor(bound=40, loss=loss, module=module, min_group_size=5)
    scale = {"hours": 1}
    model = WDROBoundRegressor(fair, 2.0, order=np.inf, feature_scale=scale)
    model.fit(X, y, sensitive_features=group)
    shifted = [model.predict(X.assign(hours=X["hours"] + step)) for step in np.linspace(-2, 2, 41)]
    worst = np.square(np.array(shifted) - y).max(axis=0).mean()
    assert model.empirical_loss_ == pytest.approx(np.mean((model.predict(X) - y) ** 2))
    assert 0.95 * worst < model.lower_bound_ and worst <= model.upper_bound_ * (1 + 1e-9)
    assert np.isfinite(model.upper_bound_) == (loss == "squared_error")


@pytest.mark.parametrize(
    ("options", "shift", "message"),
    [
        ({"constraint": "demographic_parity"}, 0, "classifier's decisions"),
        ({"loss": "poisson"}, -1, "negative values"),
        ({"loss": "gamma"}, 0, "loss"),
        ({"power": 1.2}, 0, "power applies to loss='tweedie'"),
        ({"loss": "tweedie", "power": 2}, 0, "power"),
        ({"reference_group": "a"}, 0, "higher_is_better"),
        ({"reference_group": "a", "constraint": "wasserstein"}, 0, "neither direction"),
        ({}, np.nan, "NaN"),
    ],
)
def test_refusals(claims, options, shift, message):
    X, y, group = claims
    with pytest.raises(ValueError, match=message):
        regressor(**options).fit(X, y + shift, None, group)


def test_a_classifier_refuses_a_regressors_criterion(people):
    with pytest.raises(ValueError, match="compares a regressor's predictions"):
        ConstrainedNNClassifier("mean_parity").fit(people[0], people[1], None, people[2])


def test_the_repair_spares_the_rows_of_a_rare_level():
    rng = np.random.default_rng(0)
    group, rows = rng.random(9000) < 0.5, np.arange(9000)
    X = pd.DataFrame({"x": group + rng.normal(0, 2, 9000), "kind": "usual"})
    X.loc[(rows % 3 == 1) & group & (rows < 90), "kind"] = "rare"
    y = rng.poisson(np.exp(X["x"] / 4))
    model = regressor(
        None, loss="poisson", max_epochs=5, module="mlp", hidden_layer_sizes=(), learning_rate=0.05
    )
    before = model.fit(X, y).predict(X)
    model.set_params(constraint="mean_parity", bound=0.2).enforce_bound(X, y, None, group)
    assert model.feasible_ and np.abs(np.log(model.predict(X) / before)).max() < 1
