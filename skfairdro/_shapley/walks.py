"""Interventional Shapley values, from the scores of rows that mix two others.

A *walk* turns one row into another a column at a time, and credits each column with the change in
the score at its step. The value of a column for a row ``x`` is its mean credit, over all orders of
the columns and over all reference rows, in walks that end at ``x``. A column here is a
player of the game, and may stand for several of X.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import comb

from skfairdro._data.containers import slices
from skfairdro._utils.types import Floats, Indices, Mask

_EXACT_MIXTURES = 2**15  # for each explained row
_STEPS = 2**13  # for each explained row, unless that gives too few or too many pairs of walks
_FEWEST_PAIRS, _MOST_PAIRS = 64, 512
_WALKS_TO_A_HUB = 16  # at least
_STEPS_AT_ONCE = 2**15
_ROUGH_PAIRS = 16
_SEED = 0


@dataclass(frozen=True, eq=False)
class Walks:
    """Walks from the rows ``starts`` to the rows ``ends``, the longest first.

    Walk ``i`` changes the columns ``orders[i, :lengths[i]]`` in turn. Its rows agree on the rest.
    """

    starts: Indices
    ends: Indices
    orders: Indices
    lengths: Indices

    @property
    def taken(self) -> Mask:
        """Which entries of ``orders`` are steps."""
        return np.arange(self.orders.shape[1]) < self.lengths[:, None]


class Game(Protocol):
    """A score on mixtures of rows. Rows are known by position, and the reference rows come first.

    ``cells`` has a code for each row and column. Two cells of a column with the same code are
    alike to the score, unless that code is negative.
    """

    cells: Indices

    def along(self, walks: Walks) -> Floats:
        """The score after each step, shaped like ``walks.orders``; anything past a walk's end."""

    def corners(self, starts: Indices, end: int, masks: Mask) -> Floats:
        """For each start and each mask, the score with the masked columns taken from ``end``."""


def shapley_values(game: Game, reference_scores: Floats, rows: Iterable[int]) -> Floats:
    """A value for each of ``rows`` and each column: exact if that is cheap, or else estimated.

    What is asked of ``game`` for one row does not depend on the others, not even in the shape of a
    batch, which would change the rounding.
    """
    n_reference, n_columns = len(reference_scores), game.cells.shape[1]
    if n_reference * 2**n_columns <= _EXACT_MIXTURES:
        return exact_values(game, n_reference, rows)
    n_pairs = min(max(_STEPS // (2 * n_columns), _FEWEST_PAIRS), _MOST_PAIRS)
    return estimated_values(game, reference_scores, rows, n_pairs)


def rough_values(game: Game, reference_scores: Floats, rows: Iterable[int]) -> Floats:
    """The same estimate from few walks, with many rows in a batch. It serves to count reasons."""
    rng, ends = np.random.default_rng(_SEED), np.fromiter(rows, np.intp)
    hubs, shares, first_leg = _hubs(game, reference_scores, _ROUGH_PAIRS, rng)
    n_columns, second_legs = game.cells.shape[1], []
    size = max(1, _STEPS_AT_ONCE // (2 * len(hubs) * n_columns))
    for part in np.split(ends, np.arange(size, len(ends), size)):
        orders = random_orders(len(part) * len(hubs), n_columns, rng)
        starts, stops = np.tile(hubs, 2 * len(part)), np.tile(part.repeat(len(hubs)), 2)
        found = credits(game, reference_scores, starts, stops, np.vstack([orders, orders[:, ::-1]]))
        second_legs.append(shares @ found.reshape(2, len(part), len(hubs), n_columns).mean(axis=0))
    return first_leg + np.vstack(second_legs)


def exact_values(game: Game, n_reference: int, rows: Iterable[int]) -> Floats:
    """Shapley's formula, over every set of columns and every reference row."""
    n_columns = game.cells.shape[1]
    bits = 1 << np.arange(n_columns)
    masks = (np.arange(2**n_columns)[:, None] & bits) > 0
    without = np.nonzero(~masks.T)[1].reshape(n_columns, -1)
    weights = 1 / (n_columns * comb(n_columns - 1, masks.sum(axis=1)[without]))
    worths = (game.corners(np.arange(n_reference), row, masks).mean(axis=0) for row in rows)
    return np.array([(weights * (v[without + bits[:, None]] - v[without])).sum(1) for v in worths])


def estimated_values(
    game: Game, reference_scores: Floats, rows: Iterable[int], n_pairs: int
) -> Floats:
    """The mean credits of walks in two legs: from each reference row to a hub, and on to the row.

    The hubs are ``n_pairs`` reference rows, spread evenly over the ranks of the score. The first
    leg is the same for every row, so it is walked once. Through it the values sum to the score
    less the mean over the whole reference, and are exact for an additive score. The second leg is
    walked in a random order and in its reverse, which together split an interaction of two columns
    exactly.
    """
    rng, n_columns = np.random.default_rng(_SEED), game.cells.shape[1]
    hubs, shares, first_leg = _hubs(game, reference_scores, n_pairs, rng)
    orders = random_orders(len(hubs), n_columns, rng)
    orders = np.vstack([orders, orders[:, ::-1]])
    hubs, shares = np.tile(hubs, 2), np.tile(shares, 2) / 2
    second_legs = (
        credits(game, reference_scores, hubs, np.full(len(hubs), row), orders) for row in rows
    )
    return np.array([first_leg + (shares[:, None] * leg).sum(axis=0) for leg in second_legs])


def _hubs(
    game: Game, reference_scores: Floats, n_pairs: int, rng: np.random.Generator
) -> tuple[Indices, Floats, Floats]:
    """The hubs, the share of the reference that each stands for, and the credits up to them."""
    n_columns = game.cells.shape[1]
    ranked = np.argsort(reference_scores, kind="stable")
    if len(ranked) <= n_pairs:  # each is its own hub
        hubs = np.tile(ranked, -(-n_pairs // len(ranked)))
        shares, first_leg = np.full(len(hubs), 1 / len(hubs)), np.zeros(n_columns)
    else:
        sizes = np.bincount(np.arange(len(ranked)) * n_pairs // len(ranked))
        hubs, shares = ranked[sizes.cumsum() - sizes + rng.integers(sizes)], sizes / len(ranked)
        # A small reference is walked more than once, lest the luck of its orders show.
        times = -(-_WALKS_TO_A_HUB * n_pairs // len(ranked))
        starts = rng.permutation(ranked.repeat(times))
        first_leg = _mean_credits(game, reference_scores, starts, hubs.repeat(sizes * times), rng)
    return hubs, shares, first_leg


def _mean_credits(
    game: Game, scores: Floats, starts: Indices, ends: Indices, rng: np.random.Generator
) -> Floats:
    """The mean credits of many walks, each in an order of its own."""
    n_columns = game.cells.shape[1]
    total, size = np.zeros(n_columns), max(1, _STEPS_AT_ONCE // n_columns)
    for part in slices(len(starts), size):
        orders = random_orders(len(starts[part]), n_columns, rng)
        total += credits(game, scores, starts[part], ends[part], orders).sum(axis=0)
    return total / len(starts)


def random_orders(n_orders: int, n_columns: int, rng: np.random.Generator) -> Indices:
    """Orders of the columns, one a row."""
    return rng.permuted(np.tile(np.arange(n_columns), (n_orders, 1)), axis=1)


def credits(game: Game, scores: Floats, starts: Indices, ends: Indices, orders: Indices) -> Floats:
    """Each column's credit in each walk, given the ``scores`` of the rows where walks start.

    A column on which a walk's two rows agree takes no step, and gets exactly nothing.
    """
    cells = game.cells[starts]
    idle = np.take_along_axis((cells == game.cells[ends]) & (cells >= 0), orders, axis=1)
    orders = np.take_along_axis(orders, np.argsort(idle, axis=1, kind="stable"), axis=1)
    lengths = (~idle).sum(axis=1)
    longest = np.argsort(-lengths, kind="stable")
    walks = Walks(starts[longest], ends[longest], orders[longest], lengths[longest])
    changes = np.diff(game.along(walks), axis=1, prepend=scores[walks.starts, None])
    result = np.empty(orders.shape)
    result[longest[:, None], walks.orders] = np.where(walks.taken, changes, 0.0)
    return result
