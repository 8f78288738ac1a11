"""Saying so when a fitted model is of no use, and what is likely to be the cause."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import numpy as np
from sklearn.metrics import r2_score

from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.movement import Movement
from skfairdro._utils.settings import holding
from skfairdro._utils.text import warn
from skfairdro._utils.types import Array, Floats, Indices

_FEWEST_ROWS = 50  # below this, chance explains too much
_RARE = 0.7  # times an equal share of the rows
_UNUSED = ContextVar("unused", default=False)


def decisions_unused(unused: bool) -> AbstractContextManager[None]:
    """Say for a while whether classifiers are fitted for their scores alone."""
    return holding(_UNUSED, unused)


def warn_if_useless(
    predicted: Array,
    y: Array,
    weight: Floats,
    classes: list[Any],
    causes: Sequence[str],
    chosen_cut: bool = False,
    remedy: str = "",
) -> None:
    """Warn of predictions for the training rows that are no better than a constant.

    ``classes`` is empty for a regressor. With a ``chosen_cut``, or class weights, the user has
    given up accuracy on purpose, and only predictions that ignore the class are of no use.
    ``remedy`` is what this estimator offers for a rare class.
    """
    if classes and _UNUSED.get():
        return
    finding = (
        _of_classes(predicted, y, weight, classes, chosen_cut)
        if classes
        else _of_numbers(predicted, y, weight)
    )
    if finding is not None:
        least = np.bincount(y, weight).min() / weight.sum() if classes else 1.0
        rare = [f"a class is rare{remedy and f' ({remedy})'}"] * bool(
            least * len(classes) < _RARE and classes
        )
        likely = "; or ".join([*causes, *rare, "X says little about y"])
        warn(f"The model {finding}. The likely cause: {likely}.")


def _of_classes(
    predicted: Indices, y: Indices, weight: Floats, classes: list[Any], chosen_cut: bool
) -> str | None:
    shares, given = (np.bincount(v, weight, len(classes)) / weight.sum() for v in (y, predicted))
    commonest = classes[given.argmax()]
    if np.count_nonzero(shares) < 2:
        return None
    if np.count_nonzero(given) == 1:
        return f"predicts one class, {commonest!r}, for every training row, so it is of no use"
    if len(y) < _FEWEST_ROWS:
        return None
    if not chosen_cut and 1 - given.max() < min((1 - shares.max()) / 10, 0.02):
        return f"is nearly constant: {given.max():.2%} of the training rows get {commonest!r}"
    hits = np.bincount(y, weight * (predicted == y), len(classes)) / weight.sum()
    # The sum of the recalls is 1 for any predictions that ignore the class.
    informed = (hits[shares > 0] / shares[shares > 0]).sum() - 1
    if informed <= 0 or (not chosen_cut and hits.sum() <= shares.max()):
        return (
            f"is no better than the majority class: it is right on {hits.sum():.1%} of the "
            f"training rows, against {shares.max():.1%}"
        )
    return None


def _of_numbers(predicted: Floats, y: Floats, weight: Floats) -> str | None:
    if (
        len(y) < _FEWEST_ROWS
        or not np.ptp(y)
        or r2_score(y, predicted, sample_weight=weight) > 0.005
    ):
        return None
    return "is nearly constant, or no better than the mean of y, on the training rows"


def large_moves(movement: Movement, encoder: ColumnEncoder, size: float, name: str) -> list[str]:
    """The parameter ``name`` as a cause, if moves of its ``size`` rival a column's spread."""
    ratios = (
        size * movement.scale / np.where(encoder.std > 0, encoder.std, np.inf)[movement.columns]
    )
    if ratios.max(initial=0) < 0.2:
        return []
    return [
        f"{name}={size:g} is {ratios.max():.3g} times the standard deviation of column "
        f"{movement.names[ratios.argmax()]!r} (lower it, or set feature_scale)"
    ]
