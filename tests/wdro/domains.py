"""Views and provers of a model, random boxes, and every point of a box, for tests."""

import itertools

import numpy as np

from skfairdro._data.domain import Domain, Observed
from skfairdro._data.movement import MovableRows, Movement
from skfairdro._data.points import Points
from skfairdro._models.paths import type_columns
from skfairdro._verify import Boxes, box_prover, view_model


def view_of(model, X, feature_scale=None, regression=False, response="probability"):
    encoder = type_columns(model, X)
    movement = Movement.resolve(encoder, feature_scale, may_be_empty=True)
    return view_model(model, X, encoder, movement, regression, response)


def points_of(model, X, feature_scale=None, category_cost=None, feature_range=None):
    encoder = type_columns(model, X)
    observed = Observed.of(X, encoder, category_cost, unread=True)
    domain = Domain.resolve(encoder, feature_scale, category_cost, feature_range, observed)
    return Points.read(MovableRows.read(X, encoder, domain.movement), encoder, domain)


def prover_of(model, X, regression=False, response="probability", **domain):
    """The model's prover on boxes, and the black box that it must agree with."""
    view = view_of(model, X, domain.get("feature_scale"), regression, response)
    return box_prover(view, points_of(model, X, **domain), X), view.black_box


def random_boxes(points, count, rng):
    """Boxes between the values of two other rows, which need not hold their own row."""
    rows, columns = rng.integers(len(points), size=count), np.arange(points.own.shape[1])
    ends = points.own[rng.integers(len(points), size=(2, count, len(columns))), columns]
    ends = np.sort([points.towards(rows, end) for end in ends], axis=0)
    return Boxes(rows, *ends)


def random_directions(black_box, points, count, rng):
    """One class's lead over another, or either sign of a regressor's output."""
    if black_box.regression:
        return rng.choice([-1.0, 1.0], (count, 1))
    width = black_box.scores(points.write(np.arange(2))).shape[1]
    pairs = np.eye(width)[rng.permuted(np.tile(np.arange(width), (count, 1)), axis=1)]
    return pairs[:, 0] - pairs[:, 1]


def points_in(points, boxes, index, most=6):
    """A grid of allowed points in one box, with its corners and at most ``most`` a column."""
    axes = [
        np.linspace(a, b, most) for a, b in zip(boxes.low[index], boxes.high[index], strict=True)
    ]
    rows = np.full(most, boxes.rows[index])
    axes = points.at_most(rows, np.transpose(axes)).T
    grid = np.array(list(itertools.product(*map(np.unique, axes))))
    return np.full(len(grid), boxes.rows[index]), grid
