"""What a fair fit does differently when its net corrects an estimator."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from torch import nn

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

_MOST_GUIDES = 4
_FREEZE = "Fit the estimator on other rows, and pass it as a FrozenEstimator."


def check_options(parameters: Mapping[str, Any], stream: bool) -> None:
    """Refuse the ``parameters`` that cannot go with their ``estimator``."""
    reasons = {
        "monotonic_cst": "the corrected scores would not keep those signs. Leave one of them out",
        "class_weight": "the net follows its scores, not the labels. Set it on the estimator",
    }
    for name, reason in reasons.items():
        if parameters.get(name) is not None:
            raise ValueError(f"{name} cannot be combined with estimator: {reason}.")
    if isinstance(parameters["module"], nn.Module):
        raise ValueError(
            "Your own module cannot be combined with estimator: a correction has to start at "
            "zero. Name a built-in net."
        )
    frozen = isinstance(parameters["estimator"], FrozenEstimator)
    if not frozen and (stream or parameters["warm_start"]):
        raise ValueError(
            f"{'partial_fit' if stream else 'warm_start=True'} cannot be combined with an "
            f"estimator that is not frozen: its folds need all the rows at once. {_FREEZE}"
        )


def group_guides(task: FairnessTask) -> list[Floats]:
    """Membership of the largest groups: a correction needs the columns that foretell it."""
    columns = [each for groups in task.comparisons.values() for each in _memberships(groups)]
    in_turn = chain.from_iterable(zip_longest(*columns))
    return [guide for guide in in_turn if guide is not None][:_MOST_GUIDES]


def _memberships(groups: Groups) -> list[list[Floats]]:
    """For each column, each row's share in its largest groups, less one that the others imply."""
    if groups.estimated:
        shares = group_probabilities(groups)
        return [list(shares.T[np.argsort(-shares.sum(axis=0))[:-1]])]
    found = []
    for codes in groups.atom_codes[groups.atoms].T[::-1] if groups.n_atoms else ():
        counts = np.bincount(codes[groups.atoms >= 0])
        largest = np.argsort(-counts)[: max(np.count_nonzero(counts) - 1, 0)][:_MOST_GUIDES]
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
