"""After training: place the cut, repair the net if a bound is missed, and give the verdict."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning

from skfairdro._data.encoder import EncodedTable
from skfairdro._models.incumbent import ScoredTable, cross_fitted
from skfairdro._models.modules import threads_for
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import Predictions
from skfairdro._models.verdict import FairnessResult
from skfairdro._training.extras import Vote
from skfairdro._utils.text import warn
from skfairdro._utils.types import Floats
from skfairdro.fairness._auto._multipliers import make_constraint
from skfairdro.fairness._auto._repair import excess, repair
from skfairdro.fairness._heads import find_head
from skfairdro.fairness._task import FairnessTask
from skfairdro.metrics._cells import Cells

_ROUNDS = 12
_MOST_COST = 0.05  # the share by which out-of-fold errors may grow, to meet the other gap too
_FREEZE = "Fit the estimator on other rows, and pass it as a FrozenEstimator."


def measure(net: FittedNet, table: EncodedTable, vote: Vote | None) -> Predictions:
    """The predictions for ``table``, by the code of ``predict``: the net's, or a wrapper's."""
    if vote is None:
        return net.predictions(table)
    return Predictions(np.zeros(len(table)), net.cut, votes=vote.decide(net, table))


def place_cut(
    net: FittedNet, table: EncodedTable, task: FairnessTask, vote: Vote | None = None
) -> tuple[FittedNet, Predictions]:
    """``net`` with the cut that the task asks for on these rows, and its predictions then."""
    if vote is None:
        measured = net.predictions(table)
        cut = task.cutoff.cut(measured.logits, task.weight)
        return replace(net, cut=cut), replace(measured, cut=cut)
    scores = vote.scores(net, table) if task.cutoff.floating else np.empty(0)
    net = replace(net, cut=task.cutoff.cut(scores, task.weight))
    return net, measure(net, table, vote)


def enforce(
    net: FittedNet,
    table: EncodedTable,
    task: FairnessTask,
    may_repair: bool,
    vote: Vote | None = None,
) -> tuple[FittedNet, Predictions]:
    """A net that meets the task's bounds if a repair can make it, and its predictions.

    Rows with out-of-fold scores have two gaps, and one repair is to meet both. Where they conflict,
    the out-of-fold one is kept: it is the one that new rows will get.
    """
    if (unseen := cross_fitted(table)) is None or not may_repair:
        return _enforce_on(net, table, task, task.comparable, may_repair, vote)
    assert isinstance(table, ScoredTable)
    kept, before = _enforce_on(net, unseen, task, task.comparable, True, vote)
    if excess(task.comparable, before) <= 0:
        twice, n_rows = task.take(np.tile(np.arange(len(table)), 2)), len(table)
        first = np.arange(2 * n_rows) < n_rows
        own, other = (replace(twice, weight=twice.weight * half) for half in (first, ~first))
        bounds = [*own.comparable, *other.comparable]
        net, both = _enforce_on(kept, table.followed_by(unseen), own, bounds, True, vote)
        if excess(bounds, both) <= 0 and _as_good(both.predicted[n_rows:], before, task):
            return net, measure(net, table, vote)
    return kept, measure(kept, table, vote)


def _as_good(predicted: NDArray[Any], before: Predictions, task: FairnessTask) -> bool:
    """Whether ``predicted`` errs little more than ``before`` did, beyond what chance explains."""
    errors = np.array([before.predicted, predicted]) - task.y
    old, new = task.weight * (errors**2 if before.regression else errors != 0)
    chance = 2 * np.std(new - old) / np.sqrt(len(old))
    return bool(new.mean() <= (1 + _MOST_COST) * old.mean() + chance)


def _enforce_on(
    net: FittedNet,
    table: EncodedTable,
    task: FairnessTask,
    bounds: list[tuple[Cells, float]],
    may_repair: bool,
    vote: Vote | None,
) -> tuple[FittedNet, Predictions]:
    """The same for some ``bounds`` on the rows as they are scored, at the task's cut-off.

    The repair takes the logits to be linear in the head, as a vote or the user's module need not
    be. So each repair is measured, and repeated with a target a little further inside the bounds.
    """
    with threads_for(net.module):
        net, measured = place_cut(net, table, task, vote)
        if not may_repair or excess(bounds, measured) <= 0:
            return net, measured
        if (head := find_head(net, table)) is None:
            return net, measured
        features, linear = head.features(), vote is None and net.architecture.built_in
        for attempt in range(_ROUNDS):
            targets = [make_constraint(c, bound * 0.97**attempt) for c, bound in bounds]
            start = measured if vote is None else Predictions(vote.scores(net, table))
            change, met = repair(
                targets, features, start, task.cutoff, net.seed + attempt, head.limits(net)
            )
            net, measured = place_cut(head.moved(net, change), table, task, vote)
            # A tighter target would be missed too.
            if excess(bounds, measured) <= 0 or (not met and (attempt or linear)):
                break
    return net, measured


def needs_no_correction(
    net: FittedNet, table: EncodedTable, task: FairnessTask, vote: Vote | None
) -> bool:
    """Whether a net that has not left zero meets the bounds, on every set of scores."""

    def is_met(rows: ScoredTable) -> bool:
        if vote is not None:
            return excess(task.comparable, place_cut(net, rows, task, vote)[1]) <= 0
        cut = task.cutoff.cut(rows.scores, task.weight)
        own = Predictions(rows.scores, cut, net.classes is None, link=net.link)
        return excess(task.comparable, own) <= 0

    if not isinstance(table, ScoredTable):
        return False
    return is_met(table) and (table.cross_fitted is None or is_met(table.cross_fitted))


def full_verdict(
    task: FairnessTask,
    net: FittedNet,
    table: EncodedTable,
    measured: Predictions,
    vote: Vote | None = None,
    upper: Floats | None = None,
) -> FairnessResult:
    """``task.verdict``, in which the gaps on any out-of-fold scores must meet the bounds too."""
    result = task.verdict(net, table, measured, upper)
    if net.incumbent is None:
        return result
    unseen = cross_fitted(table)
    crossed = None if unseen is None else task.verdict(net, unseen, measure(net, unseen, vote))
    return _joined(result, crossed, "frozen" if net.incumbent.frozen else "fitted")


def _joined(result: FairnessResult, crossed: FairnessResult | None, kind: str) -> FairnessResult:
    others = (crossed and crossed.parts) or {}
    parts = result.parts and {
        name: _joined(part, others.get(name), kind) for name, part in result.parts.items()
    }
    result = replace(result, parts=parts, incumbent=kind)
    if crossed is None:
        return result
    feasible = result.feasible and crossed.feasible
    return replace(result, feasible=feasible, cross_fitted_gap=crossed.gap)


def warn_of_misses(task: FairnessTask, result: FairnessResult, advice: str) -> None:
    """Say if a bound was missed, by ``gap_`` or by ``cross_fitted_gap_``."""
    if result.cross_fitted_gap is None:
        return task.warn_of_result(result, advice)
    gaps = zip(task.constraints, np.ravel(result.cross_fitted_gap), strict=False)
    missed = [(c, bound, gap) for (c, bound), gap in gaps if c.defined and not gap <= bound]
    for cells, bound, gap in missed:
        warn(
            f"The gap in {task.name(cells)} is {gap:.4g} on the estimator's out-of-fold scores "
            f"(cross_fitted_gap_), which misses bound={bound:g}. {advice}",
            ConvergenceWarning,
        )
    conflict = (
        "The bound is met on out-of-fold scores (cross_fitted_gap_), which are closer to what new "
        f"rows get: the estimator scores its own training rows differently. {_FREEZE}"
    )
    return task.warn_of_result(result, advice if missed else conflict)
