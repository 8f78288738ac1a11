"""Try to break every bracket: witnesses are recomputed, and linear programs attack the bounds."""

import math
from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from xgboost import XGBClassifier

from skfairdro import ConstrainedNNClassifier, WDROBoundEstimator
from skfairdro.metrics import fairness_gap

BALLS = st.fixed_dictionaries(
    {
        "radius": st.sampled_from([0.003, 0.1, 2.0]),
        "order": st.sampled_from([1, 1.3, 2, 3, math.inf]),
        "norm": st.sampled_from([1, 2, math.inf]),
        "label_cost": st.sampled_from([math.inf, 0.5]),
        "feature_scale": st.sampled_from([None, "std", {0: 0.1, 1: 7.0}]),
    }
)
NETS = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 10_000),
        "widths": st.sampled_from([(), (4,), (9, 5)]),
        "activation": st.sampled_from([nn.ReLU, nn.Tanh]),
    }
)
LOSSES = st.sampled_from(
    [(2, "log_loss"), (3, "log_loss"), (2, "hinge"), (3, "hinge")]
    + [(0, "squared_error"), (0, "absolute_error")] * 2
)


@pytest.mark.filterwarnings("ignore:The worst case is infinite")
@settings(max_examples=30)
@given(net=NETS, ball=BALLS, task=LOSSES, weighted=st.booleans(), accurate=st.booleans())
def test_loss_and_error_brackets_hold(reference, net, ball, task, weighted, accurate):
    n_classes, loss = task
    model, X, y = reference.random_problem(n_classes=n_classes, loss=loss, **net, **ball)
    if accurate and n_classes:
        y[n_classes:] = model.fit(X, y).predict(X)[n_classes:]
    weight = np.arange(len(y)) % 4 / 12 if weighted else np.full(len(y), 1 / len(y))
    reference.assert_brackets_hold(model.fit(X, y, sample_weight=weight), X, y, weight)


def our_net(module, **options):
    short = {"max_epochs": 15, "learning_rate": 0.05, "random_state": 0}
    return ConstrainedNNClassifier(None, module=module, hidden_layer_sizes=(5,), **short, **options)


class Written(nn.Module):
    """A net as people write one, with constants, a loop, skip connections and in-place steps."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.first, self.last = nn.Linear(2, 4), nn.Linear(5, 1)
            self.blocks = nn.ModuleList([nn.Linear(4, 4) for _ in range(2)])
        self.register_buffer("center", torch.tensor([0.3, -0.2]))
        self.double()

    def forward(self, x):
        hidden = torch.tanh(self.first((x.view(len(x), -1) - self.center) / 0.5))
        for block in self.blocks:
            hidden = hidden + nn.functional.dropout(block(hidden), 0.1, self.training).relu_()
        return self.last(torch.cat([hidden, x[:, :1]], dim=1)).squeeze(-1)


NET_READERS = {
    "traced": ConstrainedNNClassifier(
        None, module=Written(), max_epochs=15, learning_rate=0.05, random_state=0
    ),
    "linear": make_pipeline(StandardScaler(), LogisticRegression()),
    "perceptron": MLPClassifier((6, 4), solver="lbfgs", alpha=1, max_iter=30, random_state=0),
    "our net": our_net("mlp"),
    "our curves": our_net("curves"),
}
TREE_READERS = {
    "scikit-learn's trees": GradientBoostingClassifier(n_estimators=8, random_state=0),
    "LightGBM": LGBMClassifier(n_estimators=8, n_jobs=1, verbose=-1),
    "XGBoost": XGBClassifier(n_estimators=5, max_depth=3, n_jobs=1),
    "correction": our_net("mlp", estimator=GradientBoostingClassifier(n_estimators=8), cv=2),
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("feature_range", [None, {0: (-2, 2), 1: (-2, 2)}], ids=["free", "ranges"])
@pytest.mark.parametrize("name", NET_READERS | TREE_READERS)
def test_brackets_hold_for_every_reader_and_region(reference, name, feature_range):
    """Free moves of a net are bounded on balls, and all others on boxes."""
    rng = np.random.default_rng(0)
    X, weight = rng.uniform(-2, 2, (200, 2)), np.arange(1, 9) / 36
    y = 1 * (X[:, 0] + np.sin(2 * X[:, 1]) + rng.normal(size=200) / 2 > 0)
    fitted = FrozenEstimator(clone((NET_READERS | TREE_READERS)[name]).fit(X, y))
    splits = None if name in NET_READERS and not feature_range else 300
    X, y = X[:8], y[:8]
    for order, norm, label_cost in [(1, 2, math.inf), (2, 1, 1.5), (math.inf, math.inf, math.inf)]:
        ball = {"order": order, "norm": norm, "label_cost": label_cost}
        model = WDROBoundEstimator(fitted, 0.4, feature_range=feature_range, **ball)
        model.fit(X, y, sample_weight=weight)
        rtol = 1e-5 if name == "XGBoost" else 1e-7  # its probabilities are float32
        found, best = reference.assert_brackets_hold(
            model, X, y, weight, rtol=rtol, max_splits=splits
        )
        assert found.loss.empirical < best["loss"] and found.error.reason is None
        if name == "correction" and not feature_range and order < math.inf:
            assert "No Lipschitz constant covers this model" in found.loss.reason
        else:
            assert found.loss.upper < math.inf


def worst_gap_on_grid(reference, model, X, y, groups, constraint, per_group):
    """One linear program for each rate, ordered pair of groups and budget."""
    points, _, moved = reference.grid_of_moves(model, X, y, model.radius)
    predicted = model.predict(points).reshape(moved.shape)
    gaps = []
    for label in model.classes_[-1:] if len(model.classes_) == 2 else model.classes_:
        hit, within = predicted == label, [y == label, y != label]
        if constraint != "equalized_odds":
            within = [np.ones(len(y), dtype=bool)]
        if constraint == "error_parity":
            hit = predicted != y[:, None]
        for rows in within:
            for a, b in permutations(np.unique(groups), 2):
                high, low = rows & (groups == a), rows & (groups == b)
                values = hit * (high / high.sum() - low / low.sum())[:, None]
                budgets = groups * 3 + y * (len(within) - 1) if per_group else 0 * groups
                gap = 0.0
                for budget in np.unique(budgets[high | low]):
                    owned = budgets == budget
                    weight = np.full(owned.sum(), 1 / owned.sum())
                    gap += reference.best_transport(
                        values[owned] * owned.sum(), moved[owned], weight, model.radius, model.order
                    )
                gaps.append(gap)
    return max(gaps)


@settings(max_examples=10)
@given(
    net=NETS,
    ball=BALLS,
    shape=st.sampled_from([(2, 2), (2, 3), (3, 2)]),
    constraint=st.sampled_from(["demographic_parity", "equalized_odds", "error_parity"]),
    per_group=st.booleans(),
)
def test_gap_bracket_holds(reference, net, ball, shape, constraint, per_group):
    n_classes, n_groups = shape
    ball["label_cost"] = math.inf
    model, X, y = reference.random_problem(n_classes=n_classes, n_rows=12, **net, **ball)
    groups = np.arange(len(y)) // n_classes % n_groups
    asked = {"sensitive_features": groups, "constraint": constraint, "per_group": per_group}
    gap = model.fit(X, y).certify(X, y, **asked).gap

    def measure(X, y, groups, weight=None):
        options = {"sensitive_features": groups, "constraint": constraint, "sample_weight": weight}
        return fairness_gap(y, model.predict(X), **options)

    witness = gap.witness
    assert gap.empirical == pytest.approx(measure(X, y, groups))
    assert gap.lower == pytest.approx(
        measure(witness.X, witness.y, groups[witness.source], witness.weight)
    )
    budgets = groups * 3 + y * (constraint == "equalized_odds") if per_group else 0 * groups
    for budget in np.unique(budgets):
        reference.assert_in_ball(model, X, y, witness, model.radius, rows=budgets == budget)
    best = worst_gap_on_grid(reference, model, X, y, groups, constraint, per_group)
    assert best <= gap.upper + 1e-7


@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_many_rows_are_bracketed_as_their_distinct_ones_are(reference, order):
    """Past a few thousand rows, only some are attacked and the dual's price comes from a pilot."""
    model, X, y = reference.random_problem(0, 2, (9, 5), n_rows=100, radius=0.05, order=order)
    y[2:] = model.fit(X, y).predict(X)[2:]
    groups, copies = np.arange(100) % 2, np.tile(np.arange(100), 50)
    few = model.certify(X, y, sensitive_features=groups)
    many = model.certify(X[copies], y[copies], sensitive_features=groups[copies])
    for small, large in [(few.loss, many.loss), (few.error, many.error), (few.gap, many.gap)]:
        assert large.lower <= small.upper + 1e-12 and small.lower <= large.upper + 1e-12
        rise = small.lower - small.empirical
        assert large.upper == pytest.approx(small.upper, abs=0.05 * rise)
        assert large.lower == pytest.approx(small.lower, abs=0.1 * rise)


def test_bounds_cover_all_pairs_of_many_groups(reference):
    model, X, y = reference.random_problem(1, 2, (), n_rows=1600, radius=1e-4)
    groups = np.arange(1600) % 40
    gap = model.fit(X, y).certify(X, y, sensitive_features=groups).gap
    rates = np.bincount(groups, model.predict(X))
    for pair in zip(np.argsort(rates)[:3], np.argsort(-rates)[:3], strict=True):
        rows = np.isin(groups, pair)  # a twentieth of the weight has the whole budget
        found = model.certify(X[rows], y[rows], 20e-4, sensitive_features=groups[rows])
        assert found.gap.lower <= gap.upper + 1e-9
    assert gap.closed


@pytest.mark.parametrize("order", [1, math.inf])
def test_witness_stays_within_budget_when_moves_round(reference, order):
    X, y = make_classification(60, n_features=4, random_state=0)
    X = X + 1e13  # moves round to thousandths
    model = WDROBoundEstimator(radius=0.05, order=order, max_epochs=20, random_state=0).fit(X, y)
    certificate = model.certify(X, y)
    for bracket in (certificate.loss, certificate.error):
        reference.assert_in_ball(model, X, y, bracket.witness, 0.05)
    assert certificate.loss.lower > certificate.loss.empirical


def test_confidence_covers_the_population(reference):
    model, X, y = reference.random_problem(3, 2, (), n_rows=4000, radius=0.02)
    y[400:] = model.fit(X, y).predict(X)[400:]
    groups, rng = (X[:, 0] > 0.3) * 1, np.random.default_rng(0)
    options = {"per_group": True, "method": "fast"}
    truth = model.certify(X, y, sensitive_features=groups, **options)
    plain = widened = 0
    for rows in rng.integers(4000, size=(20, 150)):
        found = model.certify(
            X[rows], y[rows], sensitive_features=groups[rows], confidence=0.9, **options
        )
        for bracket, whole in [(found.error, truth.error), (found.gap, truth.gap)]:
            plain += bracket.sample_upper < whole.lower
            widened += bracket.upper < whole.lower
    assert found.error.upper == pytest.approx(
        found.error.sample_upper + (math.log(10) / 300) ** 0.5
    )
    assert widened <= 4 < plain
    assert found.loss.upper == math.inf and "unbounded" in found.loss.reason
