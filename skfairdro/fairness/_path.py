"""Models for many bounds, at the cost of about three fits.

Nets trained from one seed under different bounds stay in one valley of the loss, so a point between
two of them is a good start for a bound between theirs, and needs at most the last-layer repair.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeGuard

import numpy as np
from sklearn.base import clone

from skfairdro._data.encoder import EncodedTable
from skfairdro._data.groups.arguments import GroupData
from skfairdro._models.stack import describe
from skfairdro._utils.types import Estimator, Indices
from skfairdro._utils.validation import draw_seed
from skfairdro.fairness._classifier import ConstrainedNNClassifier
from skfairdro.fairness._enforce import enforce
from skfairdro.fairness._task import FairnessTask

_TRIES = 3  # secant steps towards the bound
_NEAR = 0.006  # a gap this little inside the bound is close enough
_RIDGE = 0.01  # a training error this far above the two ends' means that they share no valley
_PROBE_ROWS = 8192  # enough to measure that


def has_path(model: Estimator) -> TypeGuard[ConstrainedNNClassifier]:
    """Whether a repaired net can stand in for a fit of ``model``."""
    if not isinstance(model, ConstrainedNNClassifier):
        return False
    return model.repair and model.confidence is None and model.estimator is None


def for_each_attribute(bound: float, own: Any) -> Any:
    """``bound`` as a parameter, in place of a model's ``own``, which may name attributes."""
    return dict.fromkeys(own, bound) if isinstance(own, Mapping) else bound


def fit_path(
    model: ConstrainedNNClassifier, X: Any, y: Any, data: GroupData, bounds: Sequence[float]
) -> Iterator[tuple[float, ConstrainedNNClassifier]]:
    """Yield each of some distinct bounds, loosest first, with a model that was fitted under it."""
    model = clone(model)
    if model.random_state is None:
        model.set_params(random_state=draw_seed(None))

    def fit(bound: float) -> ConstrainedNNClassifier:
        asked = for_each_attribute(bound, model.bound)
        return clone(model).set_params(bound=asked).fit(X, y, **data.given)

    first, *rest = sorted(bounds, reverse=True)
    loosest = fit(first)
    reached = min(first, _largest_gap(loosest))
    yield from ((bound, loosest) for bound in [first, *rest] if bound >= reached)
    binding = [bound for bound in rest if bound < reached]
    if not binding:
        return
    middle = min(binding, key=lambda bound: abs(bound - (reached + binding[-1]) / 2))
    anchors = {first: loosest} | {bound: fit(bound) for bound in dict.fromkeys([middle, rest[-1]])}
    rows, task = loosest._read_task(X, y, None, data)  # noqa: SLF001  # as its fit read them
    table = loosest.encoder_.transform(rows)
    for loose, tight in pairwise(anchors):
        segment = _Segment(anchors[loose], anchors[tight], table, task)
        for bound in binding:
            if tight < bound < loose:
                yield bound, segment.at(bound) or fit(bound)
        yield tight, anchors[tight]


def _largest_gap(model: ConstrainedNNClassifier) -> float:
    return np.ravel(model.gap_).max()


class _Segment:
    """The nets on the line from a loosely to a tightly bounded one."""

    def __init__(
        self,
        loose: ConstrainedNNClassifier,
        tight: ConstrainedNNClassifier,
        table: EncodedTable,
        task: FairnessTask,
    ) -> None:
        self._model, self._table, self._task = loose, table, task
        self._ends = [net for end in (loose, tight) if (net := describe(end).net)]
        self._gaps = {0.0: _largest_gap(loose), 1.0: _largest_gap(tight)}  # by share of the way
        self._probe = np.arange(0, len(table), len(table) // _PROBE_ROWS + 1)

    def at(self, bound: float) -> ConstrainedNNClassifier | None:
        """A model that meets ``bound``, or None if the line holds no good one."""
        gaps, table, task = self._gaps, self._table, self._task
        if gaps[0] <= bound:
            return self._model
        if not gaps[1] <= bound < gaps[0]:
            return None
        bounds = [(criterion, bound) for criterion, _ in task.bounds]
        asked = for_each_attribute(bound, task.request.bound)
        task = replace(task, bounds=bounds, request=replace(task.request, bound=asked))
        for _ in range(_TRIES):
            start = max(share for share, gap in gaps.items() if gap > bound)
            end = min(share for share, gap in gaps.items() if gap <= bound)
            share = float(np.interp(bound - _NEAR / 2, [gaps[end], gaps[start]], [end, start]))
            net, found = enforce(self._ends[0].towards(self._ends[1], share), table, task, False)
            gaps[share] = np.max([c.gap(found.predicted, found.proba) for c, _ in task.constraints])
            if bound - _NEAR <= gaps[share] <= bound:
                break
        if not gaps[share] <= bound:
            net, found = enforce(net, table, task, True)
        result = task.verdict(net, table, found)
        expected = np.interp(bound, [gaps[1], gaps[0]], self._errors)
        if not result.feasible or self._error(found.predicted[self._probe]) > expected + _RIDGE:
            return None
        model = object.__new__(type(self._model))  # a shallow copy, without saving its state
        model.__dict__.update(vars(self._model), bound=asked)
        model._publish(net, result)
        return model

    def _error(self, predicted: Indices) -> float:
        return float(np.mean(predicted != self._task.y[self._probe]))

    @cached_property
    def _errors(self) -> list[float]:
        """The training errors of the tight end and of the loose one."""
        rows = self._table[self._probe]
        return [self._error(net.predictions(rows).predicted) for net in reversed(self._ends)]
