"""The nets that ``confidence`` tests, and the orders in which it may test them.

The guarantee needs only that the candidates are made without the held-out rows, and that the tests
stop as the two kinds of sequence say. Every estimate here merely makes a pass likelier.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import cache
from typing import cast

import numpy as np
from scipy.special import expit, ndtri

from skfairdro._data.encoder import EncodedTable
from skfairdro._models.incumbent import cross_fitted
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import decide
from skfairdro._training.extras import Vote
from skfairdro._utils.types import Floats, Indices
from skfairdro.fairness._enforce import enforce, measure, place_cut
from skfairdro.fairness._heads import find_head
from skfairdro.fairness._task import FairnessTask
from skfairdro.metrics._cells import RateCells
from skfairdro.metrics._intervals.gaps import gap_upper_bound

_BETWEEN = 7  # candidates from the fairest net to the trained one
_BACK_SHARES = 0.1, 0.2, 0.3, 0.4  # of alpha, that the test of the reverse gap may get
_WINDOW = 0.3  # held-out errors between the gaps that pass either way: room for a candidate or two
# These are in standard errors of the difference between the held-out gap and the training gap.
SURE = 4  # how far inside what passes a candidate lies, if all depends on its passing
_OFFSETS = 1.5 * np.sinh(np.linspace(-2.4, 2.4, 49)) - 0.4  # from there; new rows are less fair
_LEAST_REACH = 1.5

_MOST_ROWS, _MOST_FEATURES = 16_384, 400  # that the direction of a line is estimated from
_STEPS = 0.01 * 1.25 ** np.arange(32)  # along a line, in standard deviations of the logits
_MOST_CHANGED = 1 / 3  # of the decisions, at either end of a line


def fixed_sequence(
    test: Callable[[int], Floats], n_candidates: int, bounds: Floats
) -> tuple[int, Floats]:
    """The last candidate before the first that fails ``test(k) <= bounds``, and its upper bounds.

    Stopping at the first failure keeps the error rate of one test. But a candidate that was kept
    because the next one failed was chosen for its luck, so of it only ``bounds`` may be claimed.
    If the first one fails, it is returned with its figures.
    """
    for index in range(n_candidates):
        upper = test(index)
        if (upper > bounds).any():
            return (index - 1, bounds) if index else (0, upper)
    return n_candidates - 1, upper


def opposed_sequences(
    forward: Callable[[int], float],
    backward: Callable[[int], float],
    n_candidates: int,
    preferred: int,
    bound: float,
) -> tuple[int, float]:
    """The candidate nearest to ``preferred`` that two fixed sequences both pass, and ``bound``.

    ``forward`` bounds a gap from the first candidate on, and ``backward`` the reverse gap from the
    last one down. The error rate is the sum of their two. If the sequences do not meet, a candidate
    that failed is returned with its figure.
    """
    end = next((k for k in range(n_candidates) if forward(k) > bound), n_candidates)
    nearest = max(min(preferred, end - 1), 0)
    failed = next((k for k in reversed(range(nearest, n_candidates)) if backward(k) > bound), -1)
    if (chosen := max(nearest, failed + 1)) < end:
        return chosen, bound
    return (end, forward(end)) if end < n_candidates else (failed, backward(failed))


@dataclass(frozen=True, eq=False)
class Search:
    """The rows that make the candidates, and those that test them.

    Each method gives the net that it chooses, and a limit on the population's gap for each bound.
    The test has passed if none of those is above its bound.
    """

    train: FairnessTask
    table: EncodedTable
    held: FairnessTask
    held_table: EncodedTable
    alpha: float
    vote: Vote | None

    def among(
        self, candidate: Callable[[int], FittedNet], n_candidates: int
    ) -> tuple[FittedNet, Floats]:
        """Test every gap of some nets, in their order."""
        held = on_rates(self.held)

        def test(index: int) -> Floats:
            predicted = measure(candidate(index), self.held_table, self.vote).predicted
            return np.array([gap_upper_bound(cells, predicted, self.alpha) for cells, _ in held])

        chosen, upper = fixed_sequence(test, n_candidates, np.array([bound for _, bound in held]))
        return candidate(chosen), upper

    def up_to(self, accurate: FittedNet, targets: list[float]) -> tuple[FittedNet, Floats]:
        """Test nets that lie evenly from a repair within ``targets`` to the net ``accurate``."""
        tighter = [(c, target) for (c, _), target in zip(self.train.bounds, targets, strict=True)]
        fair, _ = enforce(
            accurate, self.table, replace(self.train, bounds=tighter), True, self.vote
        )
        return self.among(
            lambda index: self._with_cut(fair.towards(accurate, index / (_BETWEEN - 1))), _BETWEEN
        )

    def across(self, net: FittedNet) -> tuple[FittedNet, Floats] | None:
        """Test nets whose one gap runs through zero, from both ends.

        Then some candidate passes whatever the sampling error is. The result is None, and no row is
        tested, if ``net`` is sure to pass as it is, or if there are too few rows or its gap cannot
        be moved far enough.
        """
        ((cells, bound),), ((held, _),) = on_rates(self.train), on_rates(self.held)
        unseen = cross_fitted(self.table) or self.table
        predicted = measure(net, unseen, self.vote).predicted
        training_error = standard_error(cells, predicted)
        error = training_error * np.sqrt(len(self.table) / len(self.held_table))
        spread, limit = np.hypot(error, training_error), as_difference(cells, bound)
        # Against a reference group, a gap has one direction and needs no backward sequence.
        leaders = np.flatnonzero(cells.ends[0, 0] & cells.ends[1, 0, ::-1]).tolist()
        gap, leader = max((_lead(cells, predicted, group), group) for group in leaders)
        back = _back_alpha(self.alpha, limit, error) if len(leaders) == 2 else 0.0
        passing = limit - normal_errors(self.alpha - back) * error
        if gap < passing - SURE * spread or limit < errors_across(self.alpha, 0) * error:
            return None
        line = _Line(net, unseen, self.train, leader)
        if line.changes[0] > min(passing - gap, 0) - _LEAST_REACH * spread:
            return None
        last = max(gap, normal_errors(back) * error - limit + SURE * spread) if back else gap
        # With many rows a candidate is dear, and a step of one error is a small part of the bound.
        offsets = _OFFSETS[:: int(np.clip(limit / error / 4, 1, 4))]
        changes = np.minimum(passing + offsets * spread, last) - gap
        changes = np.union1d(changes.clip(line.changes[0], line.changes[-1]), 0)

        def candidate(index: int) -> FittedNet:
            return self._with_cut(line.at(changes[index])) if changes[index] else net

        @cache
        def decisions(index: int) -> Indices:
            return measure(candidate(index), self.held_table, self.vote).predicted.astype(np.int8)

        leader = held.groups.labels.index(cells.groups.labels[leader])
        ahead, behind = _one_way(held, leader), _one_way(held, 1 - leader)
        chosen, upper = opposed_sequences(
            lambda index: gap_upper_bound(ahead, decisions(index), self.alpha - back),
            lambda index: gap_upper_bound(behind, decisions(index), back) if back else 0.0,
            len(changes),
            int(changes.searchsorted(0)),
            bound,
        )
        return candidate(chosen), np.array([upper])

    def _with_cut(self, net: FittedNet) -> FittedNet:
        floating = self.train.cutoff.floating
        return place_cut(net, self.table, self.train, self.vote)[0] if floating else net


class _Line:
    """The nets that differ from one by a step in the cheapest direction to widen its one gap.

    That is a ridge regression of each row's effect on the gap, weighted towards the boundary.
    ``changes`` rise, and hold the change in the gap at some steps. They come from the regression's
    leave-one-out predictions, so they are about those that new rows get.
    """

    def __init__(
        self, net: FittedNet, table: EncodedTable, task: FairnessTask, leader: int
    ) -> None:
        rows = np.sort(np.random.default_rng(net.seed).permutation(len(table))[:_MOST_ROWS])
        task, table = task.take(rows), table[rows]
        ((cells, _),), head = on_rates(task), find_head(net, table, _MOST_FEATURES)
        assert head is not None
        logits, features = net.predictions(table).logits, head.features(table)
        features, limits = features * head.movable(features), head.limits(net)

        def decisions(scores: Floats) -> Indices:
            return decide(scores, task.cutoff.cut(scores, task.weight))

        before, soft = decisions(logits), expit(logits - net.cut)
        effects, weighted = _effects(cells, before, leader), features.T * (soft * (1 - soft))
        influence = np.linalg.solve(weighted @ features + np.eye(len(weighted)), weighted)
        direction, leverage = influence @ effects, np.einsum("ij,ji->i", features, influence)
        slopes = (features @ direction - leverage * effects) / (1 - leverage)
        steps, gap = {0.0: 0.0}, _lead(cells, before, leader)
        for side in np.outer([-1, 1], _STEPS * logits.std() / max(slopes.std(), 1e-12)):
            for step in side:
                asked = step * direction
                barred = 0 if limits is None else features @ (asked - asked.clip(*limits))
                after = decisions(logits + step * slopes - barred)
                if np.mean(after != before) > _MOST_CHANGED:
                    break
                change = _lead(cells, after, leader) - gap
                if change < min(steps) if step < 0 else change > max(steps):
                    steps[change] = step
        self.changes, self._steps = np.transpose(sorted(steps.items()))
        self._head, self._direction = head, direction[:, None]

    def at(self, change: float) -> FittedNet:
        """The net whose gap is wider by about ``change``."""
        step = np.interp(change, self.changes, self._steps)
        return self._head.moved(self._head.net, step * self._direction)


def on_rates(task: FairnessTask) -> list[tuple[RateCells, float]]:
    """The constraints, which ``check_certifiable`` has shown to be on rates."""
    return cast(list[tuple[RateCells, float]], task.constraints)


def has_one_gap(task: FairnessTask) -> bool:
    """Whether the task compares just one rate, of two groups and two classes."""
    shapes = [(cells.sizes.size, cells.groups.strata.shape) for cells, _ in task.constraints]
    return shapes == [(2, (1, 2))] and task.positive is not None


def _one_way(cells: RateCells, leader: int) -> RateCells:
    """The cells of one gap, in which only the lead of ``leader`` over the other group counts."""
    one_way = copy(cells)
    one_way.ends = np.eye(2, dtype=bool)[[leader, 1 - leader], None]
    return one_way


def _lead(cells: RateCells, predicted: Indices, leader: int) -> float:
    """The signed gap from ``leader`` to the other group; for a ratio, in logarithms."""
    hits, trials = np.reshape(cells.fractions(predicted), (2, 2))
    rates = (hits + 0.5) / (trials + 1)
    values = np.log(rates) if cells.ratio else rates
    return float(values[leader] - values[1 - leader])


def _effects(cells: RateCells, predicted: Indices, leader: int) -> Floats:
    """About how much ``_lead`` grows when each row's decision turns from class 0 to class 1."""
    hits, trials = np.reshape(cells.fractions(predicted), (2, 2, 1)) + 0.5
    first, second = (np.array(cells.row_terms((0, 0), k, None)) for k in (0, 1))
    more_hits, more_trials = second - first
    effects = (more_hits - more_trials * hits / trials) / (hits if cells.ratio else trials)
    effects *= cells.groups.members().toarray()
    return effects[leader] - effects[1 - leader]


def as_difference(cells: RateCells, bound: float) -> float:
    """``bound`` on the scale of ``standard_error``, which for a ratio is that of logarithms."""
    return -np.log(max(1 - bound, 1e-3)) if cells.ratio else bound


def normal_errors(alpha: float) -> float:
    """About how many standard errors a limit at this level lies above the gap that was seen."""
    return max(-ndtri(alpha), 0.0)


def errors_across(alpha: float, window: float, back_share: float = 0.5) -> float:
    """The least bound under which opposed sequences overlap by ``window``, in held-out errors."""
    back = back_share * alpha
    return (normal_errors(alpha - back) + normal_errors(back) + window) / 2


def _back_alpha(alpha: float, limit: float, error: float) -> float:
    """The least part of ``alpha`` that will do for the reverse gap; the rest buys accuracy."""
    fits = (
        share for share in _BACK_SHARES if errors_across(alpha, _WINDOW, share) * error <= limit
    )
    return alpha * next(fits, 0.5)


def standard_error(cells: RateCells, predicted: Indices | None = None) -> float:
    """About the standard error of the gap between the two least certain counted cells."""
    hits, trials = _expected_fractions(cells, predicted)
    variances = cells.counted * _row_variance(cells, hits, trials) / np.maximum(trials, 1)
    return float(np.sqrt(np.sort(variances)[..., -2:].sum(axis=-1).max()))


def rows_for_one_error(cells: RateCells, predicted: Indices | None, bound: float) -> Floats:
    """For each group, the rows at which the gap's standard error would be as large as ``bound``."""
    hits, trials = _expected_fractions(cells, predicted)
    needed = 2 * _row_variance(cells, hits, trials) / as_difference(cells, bound) ** 2
    rows = cells.groups.totals(cells.weight)
    usual = (trials.sum(axis=-1, keepdims=True) + 1) / (rows.sum() + 1)
    trials_a_row = (trials + 2 * usual) / (rows + 2)
    return (needed / trials_a_row).max(axis=(0, 1))


def _expected_fractions(cells: RateCells, predicted: Indices | None) -> Floats:
    """Hits and trials. For want of a useful model, those of one between perfect and blind."""
    if predicted is not None and predicted.min() < predicted.max():
        return np.array(cells.fractions(predicted))
    perfect = cells.confusion(cells.y)
    prior = perfect.sum(axis=(1, 2), keepdims=True) / perfect[0].sum()
    prior = np.full(2, 0.5) if cells.by_own_class else prior
    confusion = (perfect + perfect.sum(axis=-1, keepdims=True) * prior) / 2
    return np.stack([rate.fraction(confusion) for rate in cells.criterion.rates], axis=2)


def _row_variance(cells: RateCells, hits: Floats, trials: Floats) -> Floats:
    """The variance that one trial adds to the gap, if all groups had the pooled rate."""
    rate = (hits.sum(axis=-1, keepdims=True) + 1) / (trials.sum(axis=-1, keepdims=True) + 2)
    return (1 - rate) / rate if cells.ratio else rate * (1 - rate)
