"""Exact upper confidence bounds on the gap between binomial rates.

The gap from a rate ``p`` down to a rate ``q`` is ``p - q``, or ``1 - q / p`` for a ratio. Every
bound here covers the true gap with probability at least ``1 - alpha``, whatever the rates and
however few the trials. The proof is in the manual, under "Proof of the confidence test".
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro.metrics._intervals.single import clopper_pearson

_BOX_SHARE = 0.01  # of alpha, spent on confining the two rates to a box
_FINE, _COARSE = 256, 32  # grid steps across that box; any number is valid, more is sharper
_EXTREMES = 48  # highest and lowest rates that are compared pair by pair


class Count(NamedTuple):
    """Successes in some trials: numbers, or arrays of them.

    With ``doubt``, it is known only that the successes are from ``hits`` to ``hits + doubt``.
    ``hits`` must then be the end that gives the larger gap.
    """

    hits: Any
    trials: Any
    doubt: Any = 0

    def at(self, position: int) -> "Count":
        return Count(*(part[position] for part in np.broadcast_arrays(*self)))


def rate_gap(high: ArrayLike, low: ArrayLike, ratio: bool) -> Floats:
    """The gap from ``high`` down to ``low``: it rises with the first and falls with the second."""
    high, low = np.asarray(high, dtype=np.float64), np.asarray(low, dtype=np.float64)
    return 1 - low / np.maximum(high, 1e-300) if ratio else high - low


def pair_bound(
    first: Count, second: Count, alpha: float, ratio: bool = False, steps: int = _FINE
) -> float:
    """Bound the gap from the first rate down to the second, given two independent counts.

    This is Buehler's bound with Berger and Boos's restriction: the largest gap among the pairs of
    rates that lie in a wide confidence box and that give outcomes as fair-looking as the observed
    one a probability above ``alpha``. That probability is monotone in each rate, so one corner of
    a grid cell bounds it on the whole cell, and the grid can only err upwards.
    """
    p, q = (_grid(count, _box_error(alpha), steps) for count in (first, second))
    x, y = _likely_counts(first.trials, p, alpha), _likely_counts(second.trials, q, alpha)
    z = max(-special.ndtri(alpha), 0.0)
    observed = _ordering(first.hits, first.trials, second.hits, second.trials, z, ratio)
    n_worse = _count_leading(
        lambda at: _ordering(x, first.trials, y[at], second.trials, z, ratio) > observed + 1e-12,
        len(x),
        len(y),
    )
    below = np.zeros((len(y) + 1, steps))
    np.cumsum(_binomial(y, second.trials, q[1:]), axis=0, out=below[1:])
    # Outcomes outside x and y are counted as fair-looking, which can only raise the bound.
    as_fair = 1 - _binomial(x, first.trials, p[:-1]).T @ below[n_worse]
    rounding = 1e-13 * (first.trials + second.trials + 1)
    plausible = as_fair + rounding > alpha * (1 - _BOX_SHARE)
    gaps = rate_gap(p[1:, None], q[None, :-1], ratio)
    return float(gaps.max(where=plausible, initial=gaps.min()))


def largest_pair_bound(
    firsts: Count,
    seconds: Count,
    alpha: float,
    ratio: bool = False,
    codes: NDArray[np.integer] | None = None,
    ends: Mask | None = None,
) -> float:
    """Bound the gap between the highest and lowest of two or more rates.

    It is the largest bound over ordered pairs, each at the full ``alpha``: it can be too low only
    if the bound of the one truly worst pair is. ``codes`` are those of the groups, if they are
    subgroups; a pair that may share rows gets half of ``alpha`` for each rate instead.
    ``ends`` says which rates may be the first of a pair, and which the second. Under a shift, a
    group has one count among the ``firsts`` and another among the ``seconds``.
    """
    if len(firsts.trials) < 2 or not firsts.trials.all():
        return 1.0
    high, near_high = (clopper_pearson(*firsts[:2], a)[1] for a in (_box_error(alpha), alpha))
    low, near_low = (clopper_pearson(*seconds[:2], a)[0] for a in (_box_error(alpha), alpha))
    tops, bottoms = np.argsort(-high), np.argsort(low)
    if ends is not None:
        tops, bottoms = tops[ends[0, tops]], bottoms[ends[1, bottoms]]
    # No pair's bound passes the corner of its box.
    best = max(
        rate_gap(high[tops[_EXTREMES:]], low[bottoms[0]], ratio).max(initial=0),
        rate_gap(high[tops[0]], low[bottoms[_EXTREMES:]], ratio).max(initial=0),
    )
    pairs = [(i, j) for i in tops[:_EXTREMES] for j in bottoms[:_EXTREMES] if i != j]
    highs, lows = np.transpose(pairs)
    split = rate_gap(near_high[highs], near_low[lows], ratio)
    corners = rate_gap(high[highs], low[lows], ratio)
    for rank, at in enumerate(np.argsort(-split)):
        i, j = pairs[at]
        if corners[at] <= best:
            continue
        if _may_overlap(codes, i, j):
            best = max(best, split[at])
            continue
        first, second = firsts.at(i), seconds.at(j)
        if rank == 0 or pair_bound(first, second, alpha, ratio, _COARSE) > best:
            best = max(best, pair_bound(first, second, alpha, ratio))
    return float(best)


def largest_gap_floor(
    hits: NDArray[np.int64],
    trials: NDArray[np.int64],
    alpha: float,
    ratio: bool = False,
    codes: NDArray[np.integer] | None = None,
    ends: Mask | None = None,
) -> float:
    """Bound the same gap from below. Any pair could be too high, so they share ``alpha``."""
    first, second = np.ones((2, len(hits)), dtype=bool) if ends is None else ends
    alpha /= first.sum() * second.sum() - (first & second).sum()
    low, high = clopper_pearson(hits, trials, alpha)
    i, j = int(np.where(first, low, -1).argmax()), int(np.where(second, high, 2).argmin())
    if i == j or _may_overlap(codes, i, j):
        return max(float(rate_gap(low[i], high[j], ratio)), 0.0)
    back = pair_bound(Count(hits[j], trials[j]), Count(hits[i], trials[i]), alpha, ratio)
    return 0.0 if back >= 0 else -back / (1 - back) if ratio else -back


def _may_overlap(codes: NDArray[np.integer] | None, i: int, j: int) -> bool:
    """Whether no column tells two subgroups apart; -1 marks a column that one leaves free."""
    if codes is None:
        return False
    return not ((codes[i] != codes[j]) & (codes[i] >= 0) & (codes[j] >= 0)).any()


def _box_error(alpha: float) -> float:
    """The chance that one rate is outside its side of the box."""
    return alpha * _BOX_SHARE / 2


def _grid(count: Count, error: float, steps: int) -> Floats:
    """Rates across the exact interval, closer together where the variance is smaller."""
    lows, highs = clopper_pearson([count.hits, count.hits + count.doubt], count.trials, error)
    low, high = lows.min(), highs.max()
    grid = np.sin(np.linspace(np.arcsin(np.sqrt(low)), np.arcsin(np.sqrt(high)), steps + 1)) ** 2
    grid[0], grid[-1] = low, high
    return grid


def _likely_counts(trials: int, rates: Floats, alpha: float) -> NDArray[np.int64]:
    """The counts that hold nearly all the probability under each of ``rates``."""
    middle = np.clip(0.5, rates[0], rates[-1])
    reach = -special.ndtri(alpha * 1e-3) * (np.sqrt(trials * middle * (1 - middle)) + 1)
    start, stop = trials * rates[0] - reach, trials * rates[-1] + reach
    return np.arange(max(int(start), 0), min(int(stop), trials) + 1)


def _binomial(counts: NDArray[np.int64], trials: int, rates: Floats) -> Floats:
    """Probabilities, a row for each count and a column for each rate."""
    rates = np.clip(rates, 1e-300, 1 - 1e-16)
    ways = -np.log(trials + 1) - special.betaln(counts + 1, trials - counts + 1)
    logs = np.outer(counts, special.logit(rates)) + trials * np.log1p(-rates)
    return np.exp(logs + ways[:, None])


def _ordering(x: ArrayLike, n: int, y: ArrayLike, m: int, z: float, ratio: bool) -> Floats:
    """How unfair an outcome looks: Newcombe's approximate bound, on logarithms for a ratio.

    It rises with ``x`` and falls with ``y``, which is all that the exact bound needs of it.
    """
    p, q = (np.asarray(x) + 0.5) / (n + 1), (np.asarray(y) + 0.5) / (m + 1)
    ends = p, _wilson(p, n + 1, z), q, _wilson(q, m + 1, -z)
    p, above, q, below = map(np.log, ends) if ratio else ends
    return p - q + np.hypot(above - p, q - below)


def _wilson(rate: Floats, trials: int, z: float) -> Floats:
    spread = np.sqrt(rate * (1 - rate) / trials + (z / trials / 2) ** 2)
    return (rate + z * z / trials / 2 + z * spread) / (1 + z * z / trials)


def _count_leading(holds: Callable[[Indices], Mask], n_rows: int, length: int) -> Indices:
    """For each row, how many of ``length`` positions pass a test that only a prefix passes."""
    count = np.zeros(n_rows, dtype=np.intp)
    for power in reversed(range(length.bit_length())):
        further = np.minimum(count + (1 << power), length)
        count = np.where(holds(further - 1), further, count)
    return count
