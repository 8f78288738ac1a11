"""After training: place the cut, and repair the net if it misses an aim."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from skfairdro._data.encoder import EncodedTable
from skfairdro._models.incumbent import ScoredTable, cross_fitted
from skfairdro._models.modules import threads_for
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import Predictions
from skfairdro._training.extras import Vote
from skfairdro._utils.types import Array, Indices
from skfairdro.fairness._auto._multipliers import make_constraint
from skfairdro.fairness._auto._repair import excess, repair
from skfairdro.fairness._directions import Directions
from skfairdro.fairness._heads import Head, find_head
from skfairdro.fairness._margin import Aim
from skfairdro.fairness._task import FairnessTask

_ROUNDS = 12
_LONG = 0.15  # of the decisions, that a repair changes
_CLEARLY = 0.8  # of the errors of predicting one class
_MOST_COST = 0.05  # the share by which out-of-fold errors may grow, to meet the other gap too


class _View(NamedTuple):
    """Some rows as the net scores them, or as one ``member`` of it scores each."""

    table: EncodedTable
    member: Indices | None = None


def _unseen(table: EncodedTable, task: FairnessTask) -> _View | None:
    """The rows as they are scored by models that have not learnt them, if there are any."""
    if (folds := cross_fitted(table)) is None and task.left_out is None:
        return None
    return _View(folds or table, task.left_out)


def measure(
    net: FittedNet, table: EncodedTable, vote: Vote | None, member: Indices | None = None
) -> Predictions:
    """The predictions for ``table``, by the code of ``predict``: the net's, or a wrapper's."""
    if vote is not None:
        return Predictions(np.zeros(len(table)), net.cut, votes=vote.decide(net, table))
    return net.predictions(table) if member is None else net.member_predictions(table, member)


def measure_unseen(
    net: FittedNet, table: EncodedTable, task: FairnessTask, vote: Vote | None
) -> Predictions | None:
    """The same for the rows as unseen ones, if they can be scored so."""
    view = _unseen(table, task)
    return None if view is None else measure(net, view.table, vote, view.member)


def _placed(
    net: FittedNet, views: Sequence[_View], task: FairnessTask, vote: Vote | None
) -> tuple[FittedNet, Predictions]:
    """``net`` with the task's cut on the first view, and its predictions for all in turn."""
    if vote is None:
        logits = [measure(net, table, None, member).logits for table, member in views]
        net = replace(net, cut=task.cutoff.cut(logits[0], task.weight))
        return net, Predictions(np.concatenate(logits), net.cut, task.regression, link=net.link)
    scores = vote.scores(net, views[0].table) if task.cutoff.floating else np.empty(0)
    net = replace(net, cut=task.cutoff.cut(scores, task.weight))
    votes = np.concatenate([vote.decide(net, view.table) for view in views])
    return net, Predictions(np.zeros(len(votes)), net.cut, votes=votes)


def _cuts_out_of_fold(table: EncodedTable, task: FairnessTask) -> bool:
    """Whether a selection rate is met on out-of-fold scores, which are spread as new rows' are."""
    return task.selects_new_rows and cross_fitted(table) is not None


def place_cut(
    net: FittedNet, table: EncodedTable, task: FairnessTask, vote: Vote | None = None
) -> tuple[FittedNet, Predictions]:
    """``net`` with the cut that the task asks for on these rows, and its predictions then."""
    if not _cuts_out_of_fold(table, task):
        return _placed(net, [_View(table)], task, vote)
    net, _ = _placed(net, [_View(cross_fitted(table) or table)], task, vote)
    return net, measure(net, table, vote)


def aims_of(task: FairnessTask, point: Predictions) -> list[Aim]:
    """What the task asks of a model that predicts ``point`` for the rows that steer it."""
    return [Aim.at(cells, bound, task.margin, point) for cells, bound in task.comparable]


def steering(
    net: FittedNet, table: EncodedTable, task: FairnessTask, vote: Vote | None = None
) -> tuple[FittedNet, Predictions]:
    """The same as ``place_cut``, for the rows that steer: unseen ones, if there are any."""
    return _placed(net, [_unseen(table, task) or _View(table)], task, vote)


def enforce(
    net: FittedNet,
    table: EncodedTable,
    task: FairnessTask,
    may_repair: bool,
    vote: Vote | None = None,
) -> tuple[FittedNet, Predictions]:
    """A net that meets the task's aims if a repair can make it, and its predictions.

    Rows that can be scored as unseen have two gaps. That one is brought inside the bound by its
    margins, and then one repair is to meet both. Where they conflict, the unseen one is kept: it is
    the one that new rows will get.
    """
    with threads_for(net.module):
        if not may_repair or not task.comparable:
            return place_cut(net, table, task, vote)
        own, unseen = _View(table), _unseen(table, task)
        net, before = steering(net, table, task, vote)
        aims = aims_of(task, before)
        plain = [aim.on_given_rows() for aim in aims]
        net, before = _steered(net, unseen or own, before, task, aims, vote)
        if unseen is None:  # a tolerance for noise must not leave the given rows outside the bound
            tolerant = any(np.min(aim.margins) < 0 for aim in aims)
            return _repair(net, [own], before, task, [*aims, *plain] * tolerant, vote)
        kept, measured = place_cut(net, table, task, vote)
        met = excess(plain, measured) <= 0
        if excess(aims, before) > 0 or (met and kept.cut == net.cut):
            return kept, measured
        sides = [(own, plain), (unseen, aims)][:: -1 if _cuts_out_of_fold(table, task) else 1]
        net, after = _repair_both(net, sides, task, vote)
        if after is not None and _as_good(after[sides[0][0] is own], before, task):
            return net, measure(net, table, vote)
        return kept, measured


def _repair_both(
    net: FittedNet, sides: list[tuple[_View, list[Aim]]], task: FairnessTask, vote: Vote | None
) -> tuple[FittedNet, list[Array] | None]:
    """One repair for two views, each with its aims; and if it meets all, the decisions on each."""
    views, n_rows = [view for view, _ in sides], len(task.weight)
    twice, both = task.take(np.tile(np.arange(n_rows), 2)), list[Aim]()
    for (_, aims), half in zip(sides, np.eye(2).repeat(n_rows, axis=1), strict=True):
        bounds = replace(twice, weight=twice.weight * half).comparable
        both += [aim._replace(cells=cells) for aim, (cells, _) in zip(aims, bounds, strict=True)]
    net, after = _placed(net, views, task, vote)
    net, after = _repair(net, views, after, task, both, vote)
    return net, np.split(after.predicted, 2) if excess(both, after) <= 0 else None


def _steered(
    net: FittedNet,
    view: _View,
    before: Predictions,
    task: FairnessTask,
    aims: list[Aim],
    vote: Vote | None,
) -> tuple[FittedNet, Predictions]:
    """``_repair`` on the rows that steer.

    With few unknowns, a long repair tends to slide towards deciding alike for everyone. So it is
    tried again without that freedom, and given up if it would still leave the model of no use.
    """

    def changed(found: tuple[FittedNet, Predictions]) -> float:
        return float(np.mean(found[1].predicted != before.predicted))

    tried = [_repair(net, [view], before, task, aims, vote)]
    if view.member is None or task.regression:
        return tried[0]
    if changed(tried[0]) > _LONG:
        tried.append(_repair(net, [view], before, task, aims, vote, shifts=False))
    useful = [found for found in tried if not _is_ruined(found[1], before, task)]
    return min(
        useful, key=lambda f: (max(excess(aims, f[1]), 0), changed(f)), default=(net, before)
    )


def _is_ruined(after: Predictions, before: Predictions, task: FairnessTask) -> bool:
    """Whether a classifier that was clearly better than the commonest class is now no better."""
    if task.y is None or task.request.has_cut_off:
        return False
    blind = task.weight.sum() - np.bincount(task.y, task.weight).max()
    old, new = (task.weight @ (each.predicted != task.y) for each in (before, after))
    return bool(old < _CLEARLY * blind and new >= blind)


def _as_good(predicted: Array, before: Predictions, task: FairnessTask) -> bool:
    """Whether ``predicted`` errs little more than ``before`` did, beyond what chance explains."""
    if task.y is None:
        return True
    errors = np.array([before.predicted, predicted]) - task.y
    old, new = task.weight * (errors**2 if before.regression else errors != 0)
    chance = 2 * np.std(new - old) / np.sqrt(len(old))
    return bool(new.mean() <= (1 + _MOST_COST) * old.mean() + chance)


def _repair(
    net: FittedNet,
    views: Sequence[_View],
    measured: Predictions,
    task: FairnessTask,
    aims: list[Aim],
    vote: Vote | None,
    shifts: bool = True,
) -> tuple[FittedNet, Predictions]:
    """From a net and its predictions for ``views``, those of one that meets ``aims`` on them.

    The repair takes the logits to be linear in the head, as a vote or the user's module need not
    be. So each repair is measured, and repeated with a target a little further inside the bounds.
    """
    if excess(aims, measured) <= 0 or (head := _head(net, views, measured, task, shifts)) is None:
        return net, measured
    features = np.vstack([head.features_of(*view) for view in views])
    linear = vote is None and net.architecture.built_in
    for attempt in range(_ROUNDS):
        targets = [make_constraint(aim.tightened(0.97**attempt)) for aim in aims]
        if vote is not None:
            measured = Predictions(np.concatenate([vote.scores(net, v.table) for v in views]))
        how = task.cutoff, net.seed + attempt, head.limits(net), isinstance(head, Directions)
        change, met = repair(targets, features, measured, *how)
        net, measured = _placed(head.moved(net, change), views, task, vote)
        # A tighter target would be missed too.
        if excess(aims, measured) <= 0 or (not met and (attempt or linear)):
            break
    return net, measured


def _head(
    net: FittedNet, views: Sequence[_View], measured: Predictions, task: FairnessTask, shifts: bool
) -> Head | None:
    for (table, member), logits in zip(views, np.split(measured.logits, len(views)), strict=True):
        if member is not None:
            return Directions(
                net, table, member, task.comparable, replace(measured, logits=logits), shifts
            )
    return find_head(net, views[0].table)


def needs_no_correction(
    net: FittedNet, table: EncodedTable, task: FairnessTask, vote: Vote | None
) -> bool:
    """Whether a net that has not left zero meets the aims, on every set of scores."""

    def predictions(rows: ScoredTable) -> Predictions:
        if vote is not None:
            return _placed(net, [_View(rows)], task, vote)[1]
        cut = task.cutoff.cut(rows.scores, task.weight)
        return Predictions(rows.scores, cut, net.classes is None, link=net.link)

    if not isinstance(table, ScoredTable):
        return False
    unseen = predictions(table.cross_fitted or table)
    if excess(aims_of(task, unseen), unseen) > 0:
        return False
    return excess([Aim(*pair) for pair in task.comparable], predictions(table)) <= 0
