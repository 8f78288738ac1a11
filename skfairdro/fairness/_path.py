"""Models for many bounds, at the cost of about three fits.

Nets trained from one seed under different bounds stay in one valley of the loss, so a point between
two of them is a good start for a bound between theirs, and needs at most the last-layer repair.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from torch import nn

from skfairdro._engine import Table
from skfairdro._engine._classifier import probabilities
from skfairdro.fairness._classifier import ConstrainedNNClassifier
from skfairdro.fairness._enforce import enforce
from skfairdro.fairness._problem import Problem

_TRIES, _NEAR = 3, 0.1  # secant steps towards a gap within this share of the bound
_RIDGE = 0.01  # a training error this far above the two ends' means that they share no valley


class _Anchor(NamedTuple):
    model: ConstrainedNNClassifier
    gap: float
    error: float


def has_path(model: Any) -> bool:
    """Whether a repaired net can stand in for a fit of ``model``."""
    return isinstance(model, ConstrainedNNClassifier) and model.repair and model.confidence is None


def fit_path(
    model: ConstrainedNNClassifier, X: Any, y: Any, sensitive_features: Any, bounds: Sequence[float]
) -> Iterator[tuple[float, ConstrainedNNClassifier]]:
    """Yield each of some distinct bounds with a copy of ``model`` fitted under it, in any order."""
    model = clone(model)
    if model.random_state is None:
        model.set_params(random_state=model._draw_seed())

    def fit(bound: float) -> ConstrainedNNClassifier:
        return clone(model).set_params(bound=bound).fit(X, y, sensitive_features=sensitive_features)

    def anchor(fitted: ConstrainedNNClassifier) -> _Anchor:
        error = np.mean(fitted._decide(fitted._logits(table)) != problem.y)
        return _Anchor(fitted, float(np.max(fitted.gap_)), float(error))

    loosest = fit(max(bounds))
    rows, problem = loosest._pose(X, y, None, sensitive_features)
    table = loosest._encode(rows)
    anchors = {max(bounds): anchor(loosest)}
    slack = anchors[max(bounds)].gap
    binding = [bound for bound in bounds if bound < min(max(bounds), slack)]
    if binding:
        halfway = (min(slack, max(bounds)) + min(binding)) / 2
        middle = min(binding, key=lambda bound: abs(bound - halfway))
        anchors |= {bound: anchor(fit(bound)) for bound in {middle, min(binding)}}
    for bound in bounds:
        if bound in anchors:
            yield bound, anchors[bound].model
        elif bound >= slack:
            yield bound, loosest
        else:
            loose = anchors[min(other for other in anchors if other > bound)]
            tight = anchors[max(other for other in anchors if other < bound)]
            yield bound, _between(loose, tight, bound, table, problem) or fit(bound)


def _between(
    loose: _Anchor, tight: _Anchor, bound: float, table: Table, problem: Problem
) -> ConstrainedNNClassifier | None:
    """A net between two others, repaired to meet ``bound``; None if it is no good."""
    if loose.gap <= bound:
        return loose.model
    if not tight.gap <= bound < loose.gap:
        return None
    model = copy.copy(loose.model).set_params(bound=bound)
    model.module_ = copy.deepcopy(loose.model.module_)
    problem = replace(problem, bounds=[(criterion, bound) for criterion, _ in problem.bounds])
    gaps = {0.0: loose.gap, 1.0: tight.gap}  # by the share of the way from loose to tight
    for _ in range(_TRIES):
        start = max(share for share, gap in gaps.items() if gap > bound)
        end = min(share for share, gap in gaps.items() if gap <= bound)
        share = float(np.interp(bound * (1 - _NEAR / 3), [gaps[end], gaps[start]], [end, start]))
        _blend(model.module_, loose.model.module_, tight.model.module_, share)
        logits = enforce(model, table, problem, may_repair=False)
        predicted, proba = model._decide(logits), probabilities(logits)
        gaps[share] = np.max([cells.gap(predicted, proba) for cells, _ in problem.constraints])
        if bound * (1 - _NEAR) <= gaps[share] <= bound:
            break
    if not gaps[share] <= bound:
        logits = enforce(model, table, problem, may_repair=True)
    vars(model).update(problem.verdict(logits, model._cut))
    error = np.mean(model._decide(logits) != problem.y)
    expected = np.interp(bound, [tight.gap, loose.gap], [tight.error, loose.error])
    return model if model.feasible_ and error <= expected + _RIDGE else None


def _blend(module: nn.Module, start: nn.Module, end: nn.Module, share: float) -> None:
    states = (net.state_dict().values() for net in (module, start, end))
    for own, first, last in zip(*states, strict=True):
        if own.is_floating_point():
            own.copy_(first.lerp(last, share))
