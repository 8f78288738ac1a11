"""Models for many bounds, at the cost of about three fits.

Nets trained from one seed under different bounds stay in one valley of the loss, so a point between
two of them is a good start for a bound between theirs, and needs at most the last-layer repair.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from sklearn.base import clone

from skfairdro._data.batch import EncodedTable
from skfairdro._estimator.classifier import probabilities
from skfairdro._utils.types import Floats
from skfairdro.fairness._classifier import ConstrainedNNClassifier
from skfairdro.fairness._enforce import enforce
from skfairdro.fairness._task import FairnessTask

_TRIES = 3  # secant steps towards the bound
_NEAR = 0.006  # a gap this little inside the bound is close enough
_RIDGE = 0.01  # a training error this far above the two ends' means that they share no valley
_PROBE_ROWS = 8192  # enough to measure that


def has_path(model: Any) -> bool:
    """Whether a repaired net can stand in for a fit of ``model``."""
    return isinstance(model, ConstrainedNNClassifier) and model.repair and model.confidence is None


def fit_path(
    model: ConstrainedNNClassifier, X: Any, y: Any, sensitive_features: Any, bounds: Sequence[float]
) -> Iterator[tuple[float, ConstrainedNNClassifier]]:
    """Yield each of some distinct bounds, loosest first, with a model that was fitted under it."""
    model = clone(model)
    if model.random_state is None:
        model.set_params(random_state=model._draw_seed())

    def fit(bound: float) -> ConstrainedNNClassifier:
        return clone(model).set_params(bound=bound).fit(X, y, sensitive_features=sensitive_features)

    first, *rest = sorted(bounds, reverse=True)
    loosest = fit(first)
    reached = min(first, np.max(loosest.gap_))
    yield from ((bound, loosest) for bound in [first, *rest] if bound >= reached)
    binding = [bound for bound in rest if bound < reached]
    if not binding:
        return
    middle = min(binding, key=lambda bound: abs(bound - (reached + binding[-1]) / 2))
    anchors = {first: loosest} | {bound: fit(bound) for bound in dict.fromkeys([middle, rest[-1]])}
    rows, task = loosest._pose(X, y, None, sensitive_features)
    table = loosest._encode(rows)
    for loose, tight in pairwise(anchors):
        segment = _Segment(anchors[loose], anchors[tight], table, task)
        for bound in binding:
            if tight < bound < loose:
                yield bound, segment.at(bound) or fit(bound)
        yield tight, anchors[tight]


class _Segment:
    """The nets on the line from a loosely to a tightly bounded one."""

    def __init__(self, loose: Any, tight: Any, table: EncodedTable, task: FairnessTask) -> None:
        self._loose, self._tight, self._table, self._problem = loose, tight, table, task
        self._gaps = {0.0: np.max(loose.gap_), 1.0: np.max(tight.gap_)}  # by share of the way
        self._errors: list[float] = []
        self._probe = np.arange(0, len(table), len(table) // _PROBE_ROWS + 1)

    def at(self, bound: float) -> ConstrainedNNClassifier | None:
        """A net that meets ``bound``, or None if the line holds no good one."""
        gaps, table = self._gaps, self._table
        if gaps[0] <= bound:
            return self._loose
        if not gaps[1] <= bound < gaps[0]:
            return None
        task = replace(self._problem, bounds=[(c, bound) for c, _ in self._problem.bounds])
        for _ in range(_TRIES):
            start = max(share for share, gap in gaps.items() if gap > bound)
            end = min(share for share, gap in gaps.items() if gap <= bound)
            share = float(np.interp(bound - _NEAR / 2, [gaps[end], gaps[start]], [end, start]))
            model = self._blend(share).set_params(bound=bound)
            logits = enforce(model, table, task, may_repair=False)
            predicted, proba = model._decide(logits), probabilities(logits)
            gaps[share] = np.max([cells.gap(predicted, proba) for cells, _ in task.constraints])
            if bound - _NEAR <= gaps[share] <= bound:
                break
        if not gaps[share] <= bound:
            logits = enforce(model, table, task, may_repair=True)
        model.__dict__.update(task.verdict(logits, model._cut))
        sound = self._error(model, logits[self._probe]) <= self._expected_error(bound) + _RIDGE
        return model if model.feasible_ and sound else None

    def _blend(self, share: float) -> ConstrainedNNClassifier:
        model: Any = object.__new__(type(self._loose))  # a shallow copy, without saving its state
        model.__dict__.update(vars(self._loose), module_=copy.deepcopy(self._loose.module_))
        ends = model.module_.state_dict().values(), self._tight.module_.state_dict().values()
        for own, other in zip(*ends, strict=True):
            if own.is_floating_point():
                own.lerp_(other, share)
        return model

    def _error(self, model: Any, logits: Floats) -> float:
        return float(np.mean(model._decide(logits) != self._problem.y[self._probe]))

    def _expected_error(self, bound: float) -> float:
        if not self._errors:
            ends, rows = (self._tight, self._loose), self._table[self._probe]
            self._errors = [self._error(end, end._logits(rows)) for end in ends]
        return float(np.interp(bound, [self._gaps[1], self._gaps[0]], self._errors))
