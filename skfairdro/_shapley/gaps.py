"""The difference in mean score between two groups, shared among the columns.

A column's share is its mean credit in walks from a row of the reference group to a row of the
other. The rows are paired so that each starts or ends walks in proportion to its weight, and so the
credits sum to the difference, and are exact for an additive score.
"""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.containers import as_table, indexable, slices, take_rows
from skfairdro._data.groups.membership import Groups
from skfairdro._models.probe import check_columns, require_row_wise
from skfairdro._models.stack import ModelStack
from skfairdro._shapley.players import Players
from skfairdro._shapley.pool import Pool
from skfairdro._shapley.rows import score_method, scores_of, solved, summing_to, without_rounding
from skfairdro._shapley.walks import Game, credits, random_orders
from skfairdro._utils import limits
from skfairdro._utils.types import Array, Classifier, Floats, Indices
from skfairdro.metrics._comparison import Comparison

STEPS = 2**20  # for all the groups together, unless that leaves one too few rows
_FEWEST_ROWS = 64  # of each side
_ENOUGH_WALKS = 2**14  # fewer rows are paired several times
_STEPS_AT_ONCE = 2**16


@dataclass(frozen=True, eq=False)
class _Side:
    """Some rows of X, and each one's share of their weight."""

    rows: Indices
    shares: Floats

    @classmethod
    def of(cls, rows: Array, weight: Floats) -> "_Side":
        rows = rows[weight[rows] > 0]
        return cls(rows, weight[rows] / weight[rows].sum())

    def thinned(self, most: int, scores: Array) -> "_Side":
        """At most ``most`` rows, spread evenly by weight over the ranks of their ``scores``."""
        if len(self.rows) <= most:
            return self
        order = np.argsort(scores[self.rows], kind="stable")
        chosen = self.shares[order].cumsum().searchsorted((np.arange(most) + 0.5) / most)
        return _Side(self.rows[order[chosen]], np.full(most, 1 / most))


def gap_values(
    model: Classifier,
    X: Any,
    comparisons: tuple[Comparison, ...],
    weight: Floats,
    feature_groups: Any,
    steps: int = STEPS,
) -> list[tuple[pd.DataFrame, list[Any]]]:
    """For each comparison, a row for each group but the reference, and each row's reference."""
    score, stack = partial(scores_of, model, score_method(model)), ModelStack.of(model)
    table, X = as_table(X), indexable(X)
    limits.EXPLAINED_COLUMNS.check(table.shape[1], "X")
    players = Players.of(table, feature_groups)
    check_columns(model, X)
    given = score(copy.deepcopy(X))  # the model may work in place
    require_row_wise(lambda rows: score(take_rows(X, rows)), len(given), "model")
    scores, pairs = given.astype(np.float64), [list(_pairs(each, weight)) for each in comparisons]
    if not any(pairs):
        raise ValueError("There are no two groups to compare. Check sensitive_features.")
    n_walks = max(steps // (len(players.names) * sum(map(len, pairs))), 2 * _FEWEST_ROWS)

    def split(groups: Groups, pair: tuple[int, int]) -> Floats:
        start, end = (_Side.of(groups.rows_of(group), weight) for group in pair)
        difference = end.shares @ scores[end.rows] - start.shares @ scores[start.rows]
        start = start.thinned(max(n_walks // 2, n_walks - len(end.rows)), scores)
        end = end.thinned(n_walks - len(start.rows), scores)
        pool = Pool.of(take_rows(X, start.rows), take_rows(X, end.rows))
        solve = partial(_mean_credits, start.shares, end.shares, min(n_walks, _ENOUGH_WALKS))
        found = solved(stack, score, pool, scores[start.rows], players.owns, solve)
        found = without_rounding(found, given)
        return summing_to(np.array([difference]), found, list(range(found.shape[1])))[0]

    return [
        (
            pd.DataFrame(
                [split(each.groups, pair) for pair in own],
                each.labels[[group for _, group in own]],
                players.names,
                dtype=np.float64,
            ),
            [each.groups.labels[reference] for reference, _ in own],
        )
        for each, own in zip(comparisons, pairs, strict=True)
    ]


def _pairs(comparison: Comparison, weight: Floats) -> Iterator[tuple[int, int]]:
    """The reference of each stratum, by default its largest group, with each of its others."""
    groups = comparison.groups
    counted = groups.totals(weight > 0) >= max(comparison.request.min_group_size, 1)
    sizes = groups.totals(weight)[groups.strata].sum(axis=0)
    place = (sizes if groups.reference is None else groups.is_reference[groups.strata[0]]).argmax()
    for stratum in groups.strata:
        if counted[reference := stratum[place]]:
            yield from ((reference, g) for g in stratum if counted[g] and g != reference)


def _mean_credits(
    first: Floats, second: Floats, n_walks: int, game: Game, scores: Floats, _: Iterable[int]
) -> Floats:
    """One row of credits, in walks from rows with the shares ``first`` to those with ``second``."""
    rng, n_players = np.random.default_rng(0), game.cells.shape[1]
    times = max(1, n_walks // (len(first) + len(second)))
    pairings = [_paired(first, second, rng) for _ in range(times)]
    starts, ends, shares = map(np.concatenate, zip(*pairings, strict=True))
    total = np.zeros(n_players)
    for part in slices(len(starts), max(1, _STEPS_AT_ONCE // n_players)):
        orders = random_orders(len(starts[part]), n_players, rng)
        total += shares[part] @ credits(game, scores, starts[part], len(first) + ends[part], orders)
    return total[None] / times


def _paired(
    first: Floats, second: Floats, rng: np.random.Generator
) -> tuple[Indices, Indices, Floats]:
    """Random pairs with shares, of which each row's add up to its own.

    Each side is laid along the unit interval in a random order, and rows that overlap are a pair.
    """
    orders = [rng.permutation(len(side)) for side in (first, second)]
    ends = [side[order].cumsum()[:-1] for side, order in zip((first, second), orders, strict=True)]
    breaks = np.unique(np.concatenate([[0.0, 1.0], *ends]))
    rows = [o[e.searchsorted(breaks[:-1], "right")] for o, e in zip(orders, ends, strict=True)]
    return rows[0], rows[1], np.diff(breaks)
