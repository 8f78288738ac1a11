import math

import cvxpy as cp
import numpy as np
import pytest
import torch
from sklearn.datasets import make_classification, make_regression
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from torch import nn

from skfairdro import WDROBoundEstimator, WDROBoundRegressor
from skfairdro.wdro import per_row_bracket, ridge_worst_case
from skfairdro.wdro._ball import allocate

DUAL = {1: "inf", 2: 2, math.inf: 1}
PAIRINGS = [("log_loss", 1), ("hinge", 1), ("absolute_error", 1), ("squared_error", 2)]


def problem(loss):
    if loss.endswith("error"):
        X, y = make_regression(60, 4, noise=30, bias=5, random_state=0)
        return WDROBoundRegressor, LinearRegression(), X * [1, 2, 0.5, 1], y / 50
    X, y = make_classification(60, 4, n_redundant=0, flip_y=0.2, random_state=0)
    return WDROBoundEstimator, LogisticRegression(), X * [1, 2, 0.5, 1], y


def convex_worst_case(X, y, w, b, loss, radius, norm, label_cost):
    """The dual program of the worst case, minimised over ``w`` and ``b`` if they are variables."""
    price, scores = cp.Variable(), X @ w + b
    constraints = [cp.norm(w, DUAL[norm]) <= price]
    if loss.endswith("error"):
        constraints.append(price >= 1 / label_cost)
        power = 2 if loss == "squared_error" else 1
        mean = cp.norm(scores - y, power) / len(y) ** (1 / power)
    else:
        power, margins = 1, cp.multiply(2 * y - 1, scores)
        of = (lambda m: cp.logistic(-m)) if loss == "log_loss" else lambda m: cp.pos(1 - m)
        losses = of(margins)
        if label_cost < math.inf:
            losses = cp.maximum(losses, of(-margins) - price * label_cost)
        mean = cp.sum(losses) / len(y)
    return cp.Problem(cp.Minimize(mean + radius * price), constraints).solve(cp.CLARABEL) ** power


@pytest.mark.parametrize("label_cost", [math.inf, 0.7])
@pytest.mark.parametrize("norm", [1, 2, math.inf])
@pytest.mark.parametrize(("loss", "order"), PAIRINGS)
def test_linear_bracket_closes_at_the_convex_value(loss, order, norm, label_cost):
    kind, linear, X, y = problem(loss)
    ball = {"radius": 0.1, "norm": norm, "label_cost": label_cost}
    model = kind(linear, loss=loss, order=order, **ball).fit(X, y)
    w, b = (
        cp.Constant(model.estimator_.coef_.ravel()),
        float(np.ravel(model.estimator_.intercept_)[0]),
    )
    expected = convex_worst_case(X, y, w, b, loss, **ball)
    bracket = model.certify(X, y).loss
    found = [bracket.lower, bracket.upper, model.lower_bound_, model.upper_bound_]
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert bracket.closed


@pytest.mark.parametrize(("norm", "label_cost"), [(1, math.inf), (2, 2.0), (math.inf, math.inf)])
@pytest.mark.parametrize(("loss", "order"), PAIRINGS)
def test_linear_training_reaches_the_convex_optimum(loss, order, norm, label_cost):
    kind, _, X, y = problem(loss)
    ball = {"radius": 0.1, "norm": norm, "label_cost": label_cost}
    model = kind(hidden_layer_sizes=(), loss=loss, order=order, feature_scale=None, **ball)
    model.set_params(max_epochs=1, random_state=0)
    expected = convex_worst_case(X, y, cp.Variable(4), cp.Variable(), loss, **ball)
    assert model.fit(X, y).upper_bound_ == pytest.approx(expected, rel=1e-5)


def test_linear_training_reaches_the_convex_optimum_among_three_classes():
    X, y = make_classification(60, 4, n_classes=3, n_clusters_per_class=1, random_state=1)
    model = WDROBoundEstimator(
        radius=0.1, feature_scale=None, hidden_layer_sizes=(), max_epochs=1, random_state=0
    )
    w, b = cp.Variable((4, 3)), cp.Variable((1, 3))
    logits = X @ w + np.ones((60, 1)) @ b
    losses = cp.log_sum_exp(logits, axis=1) - cp.sum(cp.multiply(logits, np.eye(3)[y]), axis=1)
    slope = cp.maximum(*(cp.norm(w[:, j] - w[:, j - 1]) for j in range(3)))
    expected = cp.Problem(cp.Minimize(cp.mean(losses) + 0.1 * slope)).solve(cp.CLARABEL)
    assert model.fit(X, y).upper_bound_ == pytest.approx(expected, rel=1e-5)


def test_softmax_slope_uses_the_labels_present():
    X, y = make_classification(
        90, 5, n_informative=3, n_classes=4, n_clusters_per_class=1, random_state=1
    )
    model = WDROBoundEstimator(LogisticRegression(), radius=0.2).fit(X, y)
    coef = model.estimator_.coef_
    for label in range(4):
        loss = model.certify(X[y == label], y[y == label]).loss
        slope = np.linalg.norm(coef - coef[label], axis=1).max()
        assert loss.upper == pytest.approx(loss.empirical + 0.2 * slope) and loss.closed


def test_linear_error_and_gap_are_exact():
    _, linear, X, y = problem("log_loss")
    model = WDROBoundEstimator(linear, radius=0.05).fit(X, y)
    certificate = model.certify(X, y, sensitive_features=np.arange(60) % 3)
    assert certificate.error.closed and certificate.gap.closed
    assert certificate.error.empirical < certificate.error.lower < 1


def test_missing_cells_lower_a_rows_own_constant():
    _, _, X, y = problem("absolute_error")
    X[:30, 1:] = np.nan
    model = WDROBoundRegressor(
        loss="absolute_error", order=1, feature_scale=None, hidden_layer_sizes=(), max_epochs=1
    )
    loss = model.fit(X, y).certify(X[:30], y[:30], 0.5).loss
    slope = np.diff(model.predict(X[:1] + np.array([[0], [1]])))[0]
    assert loss.upper == pytest.approx(loss.empirical + 0.5 * abs(slope)) and loss.closed


def test_squared_error_below_order_two_is_infinite():
    _, linear, X, y = problem("squared_error")
    with pytest.warns(UserWarning, match="worst case is infinite:"):
        model = WDROBoundRegressor(linear, order=1).fit(X, y)
    assert model.upper_bound_ == math.inf and model.lower_bound_ > 1e4 * model.empirical_loss_


def one_row_model(layers, **options):
    """A net on one column from (weights, biases) pairs, with ReLUs between them."""
    modules = []
    for weight, bias in layers:
        linear = nn.Linear(len(weight[0]), len(bias), dtype=torch.float64)
        linear.weight.data, linear.bias.data = (
            torch.tensor(weight).double(),
            torch.tensor(bias).double(),
        )
        modules += [linear, nn.ReLU()]
    model = WDROBoundEstimator(module=nn.Sequential(*modules[:-1]), max_epochs=0, **options)
    return model.fit([[0.0], [1.0]], [0, 1])


def test_a_change_of_label_is_priced_at_the_row():
    """The loss plus radius times slope would give 0.107."""
    loss = one_row_model([([[1]], [0])], radius=0.1, label_cost=1).certify([[5.0]], [1]).loss
    assert (loss.lower, loss.upper) == pytest.approx((0.5067153, 0.5067153))
    assert set(loss.witness.y) == {0, 1}


def test_a_gradient_norm_is_not_a_rows_constant():
    """The gradient at the row would give an upper bound of 0.0074, and a lower one of 5.69."""
    loss = one_row_model([([[1]], [0])], radius=0.1).certify([[5.0]], [1]).loss
    assert (loss.lower, loss.upper) == pytest.approx((0.1067153, 0.1067153))
    clip = one_row_model([([[1], [1]], [1, -1]), ([[1, -1]], [-1])], radius=10)
    assert clip.certify([[0.0]], [1]).loss.lower == pytest.approx(math.log(1 + math.e))


def test_per_row_bracket_holds_the_linear_program(reference):
    slopes, steps = np.array([0.5, 1.0, 3.0]), np.tile(np.linspace(0, 50, 101), (3, 1))
    losses, weight = np.array([1.0, 0.0, 2.0]), np.array([0.5, 0.3, 0.2])
    lower, upper = per_row_bracket(losses, slopes, 0.4, sample_weight=weight)
    best = reference.best_transport(
        losses[:, None] + slopes[:, None] * steps, steps, weight, 0.4, 1
    )
    assert lower == pytest.approx(weight @ (losses + 0.4 * slopes))
    assert lower < best == pytest.approx(upper)


def test_ridge_worst_case_is_attained_and_never_beaten(reference):
    _, _, X, y = problem("squared_error")
    X, y, rng = X[:6], y[:6], np.random.default_rng(0)
    coef = Ridge(alpha=6 * 0.3, fit_intercept=False).fit(X, y).coef_
    normal, rows = np.append(coef, -1), np.column_stack([X, y])[:, None]
    moves = np.vstack([0 * normal, 300 * normal, *rng.normal(size=(200, 5))])
    costs = np.linalg.norm(moves, axis=1) * np.linalg.norm(2 * rows + moves, axis=2)
    best = reference.best_transport(
        ((rows + moves) @ normal) ** 2, costs, np.full(6, 1 / 6), 0.3, 1
    )
    worst = ridge_worst_case(X, y, coef, 0.3)
    assert worst * (1 - 1e-4) <= best <= worst * (1 + 1e-9)
    assert all(ridge_worst_case(X, y, coef + step, 0.3) > worst for step in 0.01 * moves[2:9, :4])


@pytest.mark.parametrize("seed", range(5))
def test_allocation_solves_its_linear_program_and_the_dual(reference, seed):
    rng = np.random.default_rng(seed)
    values, weight = rng.normal(size=(12, 6)).round(1), rng.dirichlet(np.ones(12))
    costs = np.column_stack([np.zeros(12), rng.integers(0, 9, size=(12, 5))])
    plan, rows = allocate(values, costs, weight), np.arange(12)

    def mean(table):
        mixed = plan.share * table[rows, plan.dear] + (1 - plan.share) * table[rows, plan.cheap]
        return weight @ mixed

    best = reference.best_transport(values, costs, weight, 1, 1)
    assert mean(costs) <= 1 + 1e-12 and mean(values) == pytest.approx(best)
    assert plan.price + weight @ (values - plan.price * costs).max(axis=1) == pytest.approx(best)
