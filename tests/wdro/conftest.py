"""Independent references for the brackets: losses, transport costs and linear programs."""

import math
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.optimize import linprog
from scipy.special import logsumexp
from torch import nn

from skfairdro import WDROBoundEstimator, WDROBoundRegressor


def row_losses(model, X, y):
    """Each row's loss, from the model's public outputs alone."""
    y = np.asarray(y)
    if model.loss.endswith("error"):
        return np.abs(model.predict(X) - y) ** (2 if model.loss == "squared_error" else 1)
    if not hasattr(model, "decision_function"):
        return -np.log(model.predict_proba(X)[y[:, None] == model.classes_])
    logits = model.decision_function(X)
    logits = np.column_stack([0 * logits, logits]) if logits.ndim == 1 else logits
    own = y[:, None] == model.classes_
    leads = logits - logits[own][:, None]
    return (leads + ~own).max(axis=1) if model.loss == "hinge" else logsumexp(leads, axis=1)


def distances(model, X, y, new_X, new_y):
    """What it costs to take each row and label to a new one."""
    names = list(model.feature_scale_)
    take = (lambda t: t[names].to_numpy(float)) if hasattr(X, "columns") else lambda t: t[:, names]
    moves = np.nan_to_num(take(new_X) - take(X)) / list(model.feature_scale_.values())
    changed = np.abs(new_y - y) if model.loss.endswith("error") else new_y != y
    label = np.where(changed > 0, model.label_cost, 0) * changed
    return np.linalg.norm(moves, model.norm, axis=1) + label


def assert_in_ball(model, X, y, witness, radius, weight=None, rows=None):
    """The witness keeps each row's weight, and moves ``rows`` (or all) by at most the radius."""
    weight = np.ones(len(y)) if weight is None else np.asarray(weight)
    assert (witness.weight > 0).all()
    np.testing.assert_allclose(
        np.bincount(witness.source, witness.weight, len(y)), weight / weight.sum(), atol=1e-14
    )
    source = X.iloc[witness.source] if hasattr(X, "iloc") else X[witness.source]
    moved = distances(model, source, np.asarray(y)[witness.source], witness.X, witness.y)
    np.testing.assert_allclose(moved, witness.distance, rtol=1e-6, atol=1e-12)
    some = slice(None) if rows is None else rows[witness.source]
    if model.order == math.inf:
        assert moved[some].max() <= radius
    else:
        assert np.average((moved[some] / radius) ** model.order, weights=witness.weight[some]) <= 1


def best_transport(values, moved, weight, radius, order):
    """The linear program: row i sends its weight to options j, worth ``values[i, j]`` in all."""
    n_rows, n_options = values.shape
    allowed = moved <= radius if order == math.inf else np.isfinite(moved)
    costs = np.where(allowed, 0 if order == math.inf else (moved / radius) ** order, 0)
    result = linprog(
        -(values * weight[:, None]).ravel(),
        A_ub=(costs * weight[:, None]).reshape(1, -1),
        b_ub=[1],
        A_eq=sparse.kron(sparse.eye(n_rows), np.ones((1, n_options))),
        b_eq=np.ones(n_rows),
        bounds=np.column_stack([np.zeros(allowed.size), allowed.ravel()]),
    )
    assert result.success
    return -result.fun


def grid_of_moves(model, X, y, radius):
    """Each of a few rows in the plane at many points and labels: points, labels and distances."""
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    circle /= np.linalg.norm(circle, model.norm, axis=1, keepdims=True)
    lengths = radius * np.append(np.geomspace(0.1, 300, 20), 1 - 1e-9)
    moves = np.vstack([[0, 0], *np.multiply.outer(lengths, circle)])
    moves = moves * [model.feature_scale_[0], model.feature_scale_[1]]
    if model.label_cost == math.inf:
        labels = y[:, None]
    elif model.loss.endswith("error"):
        labels = y[:, None] + radius / model.label_cost * np.array([0, -0.9, 0.9])
    else:
        labels = np.tile(model.classes_, (len(y), 1))
    shape = len(y), len(moves) * labels.shape[1]
    source = np.repeat(np.arange(len(y)), shape[1])
    points = X[source] + np.tile(moves, (labels.size, 1))
    for j, ends in (model.feature_range or {}).items():
        points[:, j] = points[:, j].clip(*ends)
    labels = np.repeat(labels.ravel(), len(moves))
    return points, labels, distances(model, X[source], y[source], points, labels).reshape(shape)


def wrong(model, X, y):
    return 1.0 * (model.predict(X) != y)


def assert_brackets_hold(model, X, y, weight, options=None, rtol=1e-7, **asked):
    """Each witness attains its lower end, and no plan over ``options`` beats an upper end.

    Returns the certificate, and what the best plan attains of the loss and of the error.
    """
    certificate = model.certify(X, y, sample_weight=weight, **asked)
    points, labels, moved = options or grid_of_moves(model, X, y, model.radius)
    best = {}
    for name, measure in {"loss": row_losses, "error": wrong}.items():
        if (bracket := getattr(certificate, name)) is None:
            continue
        witness, slack = bracket.witness, rtol * (name == "error")
        assert bracket.empirical == pytest.approx(weight @ measure(model, X, y), rel=10 * rtol)
        assert bracket.empirical <= bracket.lower <= bracket.upper
        assert_in_ball(model, X, y, witness, model.radius * (1 + 1e-12), weight)
        attained = witness.weight @ measure(model, witness.X, witness.y)
        assert bracket.lower == pytest.approx(attained, rel=rtol)
        values = measure(model, points, labels).reshape(moved.shape)
        best[name] = best_transport(values, moved, weight, model.radius, model.order)
        assert best[name] <= bracket.upper * (1 + rtol) + slack
    assert best["loss"] <= model.upper_bound_ * (1 + rtol)
    assert model.empirical_loss_ <= model.lower_bound_ <= certificate.loss.upper * (1 + 1e-9)
    return certificate, best


def random_problem(seed, n_classes, widths, activation=nn.ReLU, n_rows=8, **options):
    """An untrained float64 net on a few rows in the plane. No classes means a regressor."""
    rng = np.random.default_rng(seed)
    sizes, layers = [2, *widths, n_classes if n_classes > 2 else 1], []
    for n_inputs, n_outputs in pairwise(sizes):
        layer = nn.Linear(n_inputs, n_outputs, dtype=torch.float64)
        layer.weight.data = torch.tensor(rng.normal(size=(n_outputs, n_inputs)))
        layer.bias.data = torch.tensor(rng.normal(size=n_outputs))
        layers += [layer, activation()]
    X = rng.normal(size=(n_rows, 2))
    net = nn.Sequential(*layers[:-1])
    net[-1].bias.data -= net(torch.tensor(X)).detach().mean(dim=0)  # so that decisions differ
    y = np.arange(n_rows) % n_classes if n_classes else rng.normal(size=n_rows)
    kind = WDROBoundEstimator if n_classes else WDROBoundRegressor
    return kind(module=net, max_epochs=0, **options), X, y


@pytest.fixture(scope="session")
def reference():
    """The functions above."""
    return SimpleNamespace(
        row_losses=row_losses,
        assert_in_ball=assert_in_ball,
        assert_brackets_hold=assert_brackets_hold,
        best_transport=best_transport,
        grid_of_moves=grid_of_moves,
        random_problem=random_problem,
    )
