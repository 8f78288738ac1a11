"""What a fair fit does differently when its net corrects an estimator."""

from dataclasses import replace
from itertools import chain, zip_longest

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from skfairdro._data.encoder import EncodedTable
from skfairdro._data.groups.membership import Groups
from skfairdro._data.groups.probabilities import group_probabilities
from skfairdro._models.incumbent import ScoredTable, cross_fitted
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import Predictions
from skfairdro._models.verdict import FairnessResult
from skfairdro._training.extras import Vote
from skfairdro._utils.text import warn
from skfairdro._utils.types import Floats
from skfairdro.fairness._auto._repair import excess
from skfairdro.fairness._enforce import measure, place_cut
from skfairdro.fairness._task import FairnessTask

_MOST_GROUPS = 4
_FREEZE = "Fit the estimator on other rows, and pass it as a FrozenEstimator."


def largest_memberships(task: FairnessTask) -> list[Floats]:
    """Each row's share in the largest groups: a correction needs the columns that foretell it."""
    columns = [column for each in task.comparisons for column in _memberships(each.groups)]
    in_turn = chain.from_iterable(zip_longest(*columns))
    return [shares for shares in in_turn if shares is not None][:_MOST_GROUPS]


def _memberships(groups: Groups) -> list[list[Floats]]:
    """For each column, each row's share in its largest groups, less one that the others imply."""
    if groups.estimated:
        shares = group_probabilities(groups)
        return [list(shares.T[np.argsort(-shares.sum(axis=0))[:-1]])]
    found = []
    for codes in groups.atom_codes[groups.atoms].T[::-1] if groups.n_atoms else ():
        counts = np.bincount(codes[groups.atoms >= 0])
        largest = np.argsort(-counts)[: max(np.count_nonzero(counts) - 1, 0)][:_MOST_GROUPS]
        found.append([((codes == code) & (groups.atoms >= 0)) * 1.0 for code in largest])
    return found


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
