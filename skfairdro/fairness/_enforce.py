"""After training: place the cut and, if a bound is missed, repair the net's last layer."""

from collections.abc import Callable
from typing import Any

from skfairdro._data.batch import EncodedTable
from skfairdro._models.threads import threads_for
from skfairdro._utils.types import Floats
from skfairdro.fairness._auto._constraint import Linearization
from skfairdro.fairness._auto._multipliers import make_constraint
from skfairdro.fairness._auto._repair import excess, repair
from skfairdro.fairness._heads import LastLayer
from skfairdro.fairness._task import FairnessTask
from skfairdro.networks import TabularNet

Scores = Callable[[Any, EncodedTable], Floats]
_ROUNDS = 12


def measure(model: Any, table: EncodedTable, scores: Scores | None) -> Floats:
    """The logits that decide: a wrapper's ``scores`` if it has its own, or else the net's."""
    return model._logits(table) if scores is None else scores(model, table)


def enforce(
    model: Any,
    table: EncodedTable,
    task: FairnessTask,
    may_repair: bool,
    scores: Scores | None = None,
) -> Floats:
    """Move ``model.module_`` and set ``model._cut``; return the logits measured afterwards.

    ``scores`` gives a wrapper's logits in place of the net's. Only a built-in net's are known
    to be linear in the last layer. For the others each repair is measured, and repeated with an
    aim a little further inside the bounds.
    """
    constraints = task.comparable if may_repair else []
    with threads_for(model.module_):
        layer = LastLayer(model.module_, table) if constraints else None
        if layer is None or not layer.found:
            logits = measure(model, table, scores)
            model._cut = task.cutoff.cut(logits, task.weight)
            return logits
        features, logits = layer.read()
        if scores is not None:
            logits = scores(model, table)
        for attempt in range(_ROUNDS):
            model._cut = task.cutoff.cut(logits, task.weight)
            if excess(constraints, Linearization(features, logits, model._cut)) <= 0:
                break
            terms = [make_constraint(cells, bound * 0.97**attempt) for cells, bound in constraints]
            change, met = repair(terms, features, logits, task.cutoff, model.seed_ + attempt)
            layer.move(change)
            if scores is None and isinstance(model.module_, TabularNet):
                logits = logits + (features @ change).reshape(logits.shape)
                break
            logits = measure(model, table, scores)
            if not met and attempt:  # a tighter aim would be missed too
                break
        model._cut = task.cutoff.cut(logits, task.weight)
    return logits
