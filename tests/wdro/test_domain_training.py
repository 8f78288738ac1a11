"""Robust training under ``category_cost`` and ``feature_range``."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch import nn

from skfairdro import ConstrainedNNClassifier, WDROBoundEstimator, WDROBoundRegressor
from skfairdro._data.domain import Domain, Observed
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.points import Points
from skfairdro.wdro._training.adversaries import DomainAdversary, ascend

pytestmark = pytest.mark.filterwarnings("ignore:The model (is|predicts)")

UNITS = {"count": 2.0, "share": 0.5}
COSTS = {"status": 0.5, "job": 1.0}


def form(n_rows=120, seed=0):
    """Whole numbers, fractions and levels, some missing; ``town`` and ``size`` never move."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "town": rng.choice(["north", "south"], n_rows),
            "size": rng.normal(size=n_rows),
            "count": rng.integers(0, 5, n_rows),
            "status": rng.choice(["a", "b", "c"], n_rows),
            "share": rng.random(n_rows),
            "job": [f"job {k}" for k in rng.integers(12, size=n_rows)],
        }
    )
    score = X["count"] / 2 + 2 * X["share"] + (X["status"] == "a") + (X["job"] < "job 3") - 2.7
    X.loc[::9, "share"], X.loc[::11, "status"], X.loc[3, "job"] = np.nan, None, None
    return X, score.to_numpy() + 0.3 * rng.normal(size=n_rows)


@pytest.fixture
def attacks(monkeypatch):
    """Each batch that the adversary is given, the one that it gives, and the training state."""
    seen, prepare = [], DomainAdversary.prepare

    def watch(self, batch, training):
        seen.append((batch, prepare(self, batch, training), training))
        return seen[-1][1]

    monkeypatch.setattr(DomainAdversary, "prepare", watch)
    return seen


def decoded(batch, encoder):
    """A batch in raw units. The code for rare and unseen levels reads as "other"."""
    numbers = batch.numeric[:, : len(encoder.numeric)].double().numpy()
    columns = dict(zip(encoder.numeric, (numbers * encoder.scale + encoder.center).T, strict=True))
    levels = np.array([str(v) for each in encoder.levels for v in ["other", *each]], dtype=object)
    columns |= dict(zip(encoder.categorical, levels[batch.codes.numpy()].T, strict=True))
    return pd.DataFrame({encoder.names[j]: column for j, column in columns.items()})


def moves(attacks):
    """The rows before and after the attacks, and their positions in the training table."""
    encoder = attacks[0][2].table.encoder
    before, after = (
        pd.concat([decoded(seen[side], encoder) for seen in attacks], ignore_index=True)
        for side in (0, 1)
    )
    return before, after, np.concatenate([seen[0].rows for seen in attacks])


def own_module():
    torch.manual_seed(0)
    return nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.Linear(8, 1))


@pytest.mark.parametrize(
    ("kind", "module", "order", "norm", "ranges"),
    [
        (WDROBoundEstimator, "mlp", math.inf, 2, "observed"),
        (WDROBoundEstimator, "curves", math.inf, 1, {"count": (1, 3.5), "share": (0.2, 0.9)}),
        (WDROBoundEstimator, None, 1, 2, "observed"),
        (WDROBoundRegressor, "mlp", 2, math.inf, {"count": (1, 3.5), "share": (0.2, 0.9)}),
    ],
)
def test_no_adversarial_row_leaves_the_domain_or_the_ball(
    attacks, kind, module, order, norm, ranges
):
    X, score = form()
    domain = {"feature_scale": UNITS, "category_cost": COSTS, "feature_range": ranges}
    net = {"module": module or own_module(), "max_epochs": 12, "random_state": 0}
    model = kind(radius=1.2, order=order, norm=norm, **domain, **net)
    model.fit(X, score > 0 if kind is WDROBoundEstimator else score)
    assert model.training_ == "adversarial"
    before, after, rows = moves(attacks)
    assert after[["town", "size"]].equals(before[["town", "size"]])
    np.testing.assert_allclose(after["count"], after["count"].round(), atol=1e-5)
    steps = []
    for name, unit in UNITS.items():
        low, high = (X[name].min(), X[name].max()) if ranges == "observed" else ranges[name]
        steps.append((after[name] - before[name]).abs() / unit)
        assert after[name][steps[-1] > 0].between(low - 1e-5, high + 1e-5).all()
    assert not steps[-1][np.isnan(attacks[0][2].table.values[rows, -1])].any()
    for name, cost in COSTS.items():
        steps.append((after[name] != before[name]) * cost)
        assert {*before[name][steps[-1] > 0], *after[name][steps[-1] > 0]} <= {*X[name].dropna()}
    assert all(step.any() for step in steps)
    distances = np.linalg.norm(steps, norm, axis=0)
    spent = distances.max() if order == math.inf else np.mean(distances**order) ** (1 / order)
    assert 0.8 < spent <= 1.2 * (1.00001 if order == math.inf else 1.02)


def worst_error(model, X, y):
    """The share of rows that are wrong after some change of one answer."""
    changes = [{name: level} for name in ("first", "second") for level in X[name].unique()]
    return np.any([model.predict(X.assign(**change)) != y for change in changes], axis=0).mean()


def answers(n_rows, seed):
    """Two answers that nearly give the label away, and a noisier number that cannot be changed."""
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=n_rows)
    first, second = (np.where(rng.random(n_rows) < 0.9, y, 1 - y) for _ in range(2))
    X = pd.DataFrame({"first": first, "second": second + 2 * rng.integers(8, size=n_rows)})
    return X.astype("category").assign(number=2 * y + rng.normal(size=n_rows)), y


@pytest.mark.parametrize("module", ["mlp", "curves", None])
def test_training_against_changes_of_level_lowers_the_worst_error(module):
    (X, y), new = answers(400, 0), answers(400, 1)
    options = {"radius": 1, "order": math.inf, "feature_scale": {}, "max_epochs": 25}
    options |= {"module": module or own_module(), "category_cost": {"first": 1, "second": 1}}
    options |= {"learning_rate": 0.02, "random_state": 0}
    plain, robust = (
        worst_error(WDROBoundEstimator(training=training, **options).fit(X, y), *new)
        for training in (None, "auto")
    )
    assert robust < 0.22 < plain - 0.03  # the number alone gives 0.16


def test_a_regressor_is_trained_against_changes_of_level():
    X, y = answers(400, 0)
    options = {"radius": 1, "order": math.inf, "norm": math.inf, "feature_scale": {}}
    options |= {"category_cost": {"first": 1, "second": 1}, "max_epochs": 25, "random_state": 0}
    worst = []
    for training in (None, "auto"):
        model = WDROBoundRegressor(training=training, **options).fit(X, y)
        levels = itertools.product(X["first"].unique(), X["second"].unique())
        errors = [model.predict(X.assign(first=a, second=b)) - y for a, b in levels]
        worst.append(np.square(errors).max(axis=0).mean())
    assert worst[1] < 0.5 * worst[0]


def test_rows_that_confidence_holds_out_give_no_range_and_no_level(attacks):
    X, score = form(600)
    fair = ConstrainedNNClassifier(bound=0.5, confidence=0.9, max_epochs=2, random_state=0)
    domain = {"feature_scale": UNITS, "category_cost": COSTS, "feature_range": "observed"}
    model = WDROBoundEstimator(fair, 3, order=math.inf, **domain)
    model.fit(X, score > 0, sensitive_features=X.index % 2)
    assert model.feasible_ and model.training_ == "adversarial"
    held = ~X["size"].isin(attacks[0][2].table.values[:, 0])
    first = moves(attacks)[1]
    attacks.clear()
    X.loc[held, ["count", "share", "status"]] = 9, 5.0, "new"
    model.fit(X, score > 0, sensitive_features=X.index % 2)
    assert held.any() and moves(attacks)[1].equals(first)


def test_a_float_column_of_whole_numbers_is_whole_only_if_observed(attacks):
    X, score = form()
    X = sparse.csr_array(X[["count", "size"]].to_numpy())
    for ranges, whole in [("observed", True), ({0: (0, 4)}, False)]:
        attacks.clear()
        options = {"feature_scale": {0: 1}, "feature_range": ranges, "max_epochs": 2}
        WDROBoundEstimator(radius=1.5, order=math.inf, **options).fit(X, score > 0)
        before, after, _ = moves(attacks)
        assert (after[0] - before[0]).abs().max() == pytest.approx(1 if whole else 1.5, abs=1e-5)


@pytest.mark.parametrize("order", [1, 2])
def test_a_small_budget_buys_a_few_whole_steps_levels_or_labels(attacks, order):
    X, score = form(200)
    domain = {"feature_scale": {"count": 1}, "category_cost": {"status": 1}, "label_cost": 1}
    options = {"feature_range": "observed", "max_epochs": 20, "random_state": 0}
    WDROBoundEstimator(radius=0.1, order=order, **domain, **options).fit(X, score > 0)
    before, after, _ = moves(attacks)
    labels = np.concatenate([batch.y != moved.y for batch, moved, _ in attacks])
    lengths = np.hypot(after["count"] - before["count"], after["status"] != before["status"])
    assert np.mean((lengths + labels) ** order) == pytest.approx(0.1**order, rel=0.25)


@pytest.mark.parametrize("norm", [1, 2, math.inf])
def test_numeric_moves_gain_nearly_what_the_best_allowed_point_does(norm):
    rng = np.random.default_rng(0)
    own = rng.integers(5, size=(200, 3)).astype(float)
    encoder = ColumnEncoder.fit(own)
    observed = Observed.of(own, encoder, None, unread=False)
    domain = Domain.resolve(encoder, None, None, "observed", observed)
    points = Points(None, domain, [], own, domain.low, domain.high, np.zeros(3, bool), [], [])
    gradients, budgets = rng.normal(size=own.shape), rng.choice([1, 1.5, 3], 200)
    found = ascend(points, np.arange(200), own, gradients, budgets, norm) - own
    assert (np.linalg.norm(found, norm, axis=1) <= budgets + 1e-9).all()
    every = np.array(list(itertools.product(range(5), repeat=3)))[:, None] - own
    within = np.linalg.norm(every, norm, axis=2) <= budgets
    best = ((every * gradients).sum(axis=2) * within).max(axis=0)
    assert (found * gradients).sum() > 0.97 * best.sum()


@pytest.mark.parametrize("training", ["lipschitz", "gradient"])
def test_a_penalty_on_slopes_is_refused_with_changes_of_level(training):
    X, score = form()
    model = WDROBoundEstimator(training=training, hidden_layer_sizes=(), max_epochs=1)
    with pytest.raises(
        ValueError, match=f"training='{training}' cannot be combined with category_c"
    ):
        model.set_params(category_cost=COSTS).fit(X, score > 0)
    model.set_params(category_cost=None, feature_range="observed").fit(X, score > 0)
    assert model.training_ == training


def test_a_table_without_numbers_is_trained_and_bounded():
    X, score = form()
    model = WDROBoundEstimator(radius=0.1, category_cost=COSTS, max_epochs=3, random_state=0)
    model.fit(X[["town", "status", "job"]], score > 0)
    assert model.empirical_loss_ < model.lower_bound_ <= model.upper_bound_ < math.inf
