"""Models for many bounds, at the cost of about three fits.

Nets trained from one seed under different bounds stay in one valley of the loss, so a point between
two of them is a good start for a bound between theirs, and needs at most the last-layer repair.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import dropwhile, pairwise
from typing import Any, TypeGuard, cast

import numpy as np
from sklearn.base import clone

from skfairdro._data.encoder import EncodedTable
from skfairdro._data.groups.arguments import GroupData
from skfairdro._models.net import FittedNet
from skfairdro._models.stack import describe
from skfairdro._utils.types import Estimator, Indices
from skfairdro._utils.validation import draw_seed, is_auto
from skfairdro.fairness._auto._repair import excess
from skfairdro.fairness._classifier import ConstrainedNNClassifier
from skfairdro.fairness._enforce import aims_of, enforce, steering
from skfairdro.fairness._task import FairnessTask
from skfairdro.fairness._verdict import full_verdict

_TRIES = 3  # secant steps towards the bound
_NEAR = 0.006  # a gap this little inside its aim is close enough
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
    rows, task = loosest._read_task(X, y, None, data)  # noqa: SLF001  # as its fit read them
    net, table = _net(loosest), loosest.encoder_.transform(rows)
    task = task.leaving_out(net) if is_auto(model.solver) else task
    _, point = steering(net, table, task)

    def binds(bound: float) -> bool:
        missed = _largest_gap(loosest) > bound
        return missed or excess(aims_of(_under(task, bound), point), point) > 0

    binding = list(dropwhile(lambda bound: not binds(bound), rest))
    yield from ((bound, loosest) for bound in [first, *rest] if bound not in binding)
    if not binding:
        return
    reached = min(first, _largest_gap(loosest))
    middle = min(binding, key=lambda bound: abs(bound - (reached + binding[-1]) / 2))
    anchors = {first: loosest} | {bound: fit(bound) for bound in dict.fromkeys([middle, rest[-1]])}
    for loose, tight in pairwise(anchors):
        segment = _Segment(anchors[loose], anchors[tight], table, task)
        for bound in binding:
            if tight < bound < loose:
                yield bound, segment.at(bound) or fit(bound)
        yield tight, anchors[tight]


def _largest_gap(model: ConstrainedNNClassifier) -> float:
    return np.ravel(model.gap_).max()


def _net(model: ConstrainedNNClassifier) -> FittedNet:
    return cast(FittedNet, describe(model).net)


def _under(task: FairnessTask, bound: float) -> FairnessTask:
    request = replace(task.request, bound=for_each_attribute(bound, task.request.bound))
    return replace(
        task, bounds=[(criterion, bound) for criterion, _ in task.bounds], request=request
    )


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
        self._ends = _net(loose), _net(tight)
        # What steers the net at each share of the way.
        self._points = {float(k): steering(net, table, task)[1] for k, net in enumerate(self._ends)}
        self._probe = np.arange(0, len(table), len(table) // _PROBE_ROWS + 1)

    def at(self, bound: float) -> ConstrainedNNClassifier | None:
        """A model that meets ``bound``, or None if the line holds no good one."""
        points, table, task = self._points, self._table, _under(self._task, bound)
        aims = aims_of(task, points[0])
        over = {share: excess(aims, point) for share, point in points.items()}
        if over[0] <= 0 and _largest_gap(self._model) <= bound:
            return self._model
        if not over[1] <= 0 < over[0]:
            return None
        for _ in range(_TRIES):
            start = max(share for share in over if over[share] > 0)
            end = min(share for share in over if over[share] <= 0)
            share = float(np.interp(-_NEAR / 2, [over[end], over[start]], [end, start]))
            net, points[share] = steering(self._ends[0].towards(self._ends[1], share), table, task)
            over[share] = excess(aims, points[share])
            if -_NEAR <= over[share] <= 0:
                break
        net, found = enforce(net, table, task, True)
        result = full_verdict(task, net, table, found)
        expected = np.interp(0, [over[1], over[0]], self._errors)
        if not result.feasible or self._error(found.predicted[self._probe]) > expected + _RIDGE:
            return None
        model = object.__new__(type(self._model))  # a shallow copy, without saving its state
        model.__dict__.update(vars(self._model), bound=task.request.bound)
        model._publish(net, result)
        return model

    def _error(self, predicted: Indices) -> float:
        return float(np.mean(predicted != self._task.y[self._probe]))

    @cached_property
    def _errors(self) -> list[float]:
        """The training errors of the tight end and of the loose one."""
        rows = self._table[self._probe]
        return [self._error(net.predictions(rows).predicted) for net in reversed(self._ends)]
