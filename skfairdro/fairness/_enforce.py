"""After training: place the cut and, if a bound is missed, repair the net."""

from dataclasses import replace

import numpy as np

from skfairdro._data.encoder import EncodedTable
from skfairdro._models.incumbent import cross_fitted
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import Predictions
from skfairdro._models.threads import threads_for
from skfairdro._training.extras import Vote
from skfairdro.fairness._auto._multipliers import make_constraint
from skfairdro.fairness._auto._repair import excess, repair
from skfairdro.fairness._heads import find_head
from skfairdro.fairness._task import FairnessTask

_ROUNDS = 12
_TURNS = 4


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

    Rows with out-of-fold scores have two gaps, which are repaired in turn. Where they conflict, the
    out-of-fold one is kept: it is the one that new rows will get.
    """
    if (unseen := cross_fitted(table)) is None or not may_repair:
        return _enforce_on(net, table, task, may_repair, vote)
    net = fallback = _enforce_on(net, unseen, task, True, vote)[0]
    for turn in range(_TURNS):
        net, measured = _enforce_on(net, table, task, True, vote, 0.8**turn)
        if excess(task.comparable, measured) > 0 or not np.ptp(measured.predicted):
            break
        if excess(task.comparable, measure(net, unseen, vote)) <= 0:
            return net, measured
        cutoff = replace(
            task.cutoff, threshold=task.cutoff.as_threshold(net.cut), selection_rate=None
        )
        net, _ = _enforce_on(net, unseen, replace(task, cutoff=cutoff), True, vote, 0.8**turn)
    return fallback, measure(fallback, table, vote)


def _enforce_on(
    net: FittedNet,
    table: EncodedTable,
    task: FairnessTask,
    may_repair: bool,
    vote: Vote | None,
    aim: float = 1.0,
) -> tuple[FittedNet, Predictions]:
    """The same for one set of scores. A repair aims for the share ``aim`` of each bound.

    The repair takes the logits to be linear in the head, as a vote or the user's module need not
    be. So each repair is measured, and repeated with a target a little further inside the bounds.
    """
    with threads_for(net.module):
        net, measured = place_cut(net, table, task, vote)
        if not may_repair or excess(task.comparable, measured) <= 0:
            return net, measured
        if (head := find_head(net, table)) is None:
            return net, measured
        features, linear = head.features(), vote is None and net.architecture.built_in
        for attempt in range(_ROUNDS):
            share = aim * 0.97**attempt
            targets = [make_constraint(c, bound * share) for c, bound in task.comparable]
            start = measured if vote is None else Predictions(vote.scores(net, table))
            change, met = repair(
                targets, features, start, task.cutoff, net.seed + attempt, head.limits(net)
            )
            net, measured = place_cut(head.moved(net, change), table, task, vote)
            # A tighter target would be missed too.
            if excess(task.comparable, measured) <= 0 or (not met and (attempt or linear)):
                break
    return net, measured
