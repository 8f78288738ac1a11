"""After training: place the cut and, if a bound is missed, repair the net's last layer."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skfairdro._engine import Table
from skfairdro._engine._threads import threads_for
from skfairdro.fairness._auto._multipliers import make_term
from skfairdro.fairness._auto._repair import excess, repair
from skfairdro.fairness._auto._term import Point
from skfairdro.fairness._last_layer import LastLayer
from skfairdro.fairness._problem import Problem
from skfairdro.networks import TabularNet

Scores = Callable[[Any, Table], NDArray[np.float64]]
_ROUNDS = 12


def measure(model: Any, table: Table, scores: Scores | None) -> NDArray[np.float64]:
    """The logits that decide: a wrapper's ``scores`` if it has its own, or else the net's."""
    return model._logits(table) if scores is None else scores(model, table)


def enforce(
    model: Any, table: Table, problem: Problem, may_repair: bool, scores: Scores | None = None
) -> NDArray[np.float64]:
    """Move ``model.module_`` and set ``model._cut``; return the logits measured afterwards.

    ``scores`` gives a wrapper's logits in place of the net's. Only a built-in net's are known
    to be linear in the last layer. For the others each repair is measured, and repeated with an
    aim a little further inside the bounds.
    """
    constraints = problem.comparable if may_repair else []
    with threads_for(model.module_):
        layer = LastLayer(model.module_, table) if constraints else None
        if layer is None or not layer.found:
            logits = measure(model, table, scores)
            model._cut = problem.cutoff.cut(logits, problem.weight)
            return logits
        features, logits = layer.read()
        if scores is not None:
            logits = scores(model, table)
        for attempt in range(_ROUNDS):
            model._cut = problem.cutoff.cut(logits, problem.weight)
            if excess(constraints, Point(features, logits, model._cut)) <= 0:
                break
            terms = [make_term(cells, bound * 0.97**attempt) for cells, bound in constraints]
            change, met = repair(terms, features, logits, problem.cutoff, model.seed_ + attempt)
            layer.move(change)
            if scores is None and isinstance(model.module_, TabularNet):
                logits = logits + (features @ change).reshape(logits.shape)
                break
            logits = measure(model, table, scores)
            if not met and attempt:  # a tighter aim would be missed too
                break
        model._cut = problem.cutoff.cut(logits, problem.weight)
    return logits
