"""The smallest change to a last layer that brings the exact gaps within their bounds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.linalg import solve_triangular

from skfairdro._engine._classifier import probabilities
from skfairdro.fairness._auto._bands import Floats, shortest_move
from skfairdro.fairness._auto._term import Point, Term
from skfairdro.fairness._cutoff import Cutoff
from skfairdro.metrics._cells import Cells

_DAMPING = 0.8
_ROUND = 25
_NEAR_SHARE = 0.04
_METRIC_ROWS = 4096


def excess(constraints: Sequence[tuple[Cells, float]], point: Point) -> float:
    """How far the worst gap is above its bound; infinite if one is undefined.

    A gap exactly at a positive bound counts as above it, so that no rounding can make it so.
    """
    over = [cells.gap(point.predicted, point.proba) - b * (1 - 1e-9) for cells, b in constraints]
    return float(np.nan_to_num(over, nan=np.inf).max())


def repair(
    terms: Sequence[Term], features: Floats, logits: Floats, cutoff: Cutoff, seed: int
) -> Floats:
    """A change of shape (n_features, n_outputs) to the weights that give ``logits``.

    Each step takes the exact gaps, the derivatives of smoothed ones, and the move that would
    close them at the least cost in loss. Rates move in jumps, so the aim goes further inside the
    bound as steps fail, and small tables get more rounds, each from a disturbed start. A model
    that predicts one class is the last resort. If no bound can be met, the closest is returned.
    """
    rng = np.random.default_rng(seed)
    weight = terms[0].weight
    whiten = _whitening(features, logits, weight)
    n_outputs = 1 if logits.ndim == 1 else logits.shape[1]
    change = best = np.zeros((features.shape[1], n_outputs))
    best_rank = (np.inf, np.inf)
    for step in range(_ROUND * int(np.clip(500_000 // logits.size, 3, 40))):
        moved = logits + (features @ change).reshape(logits.shape)
        point = Point(features, moved, cutoff.cut(moved, weight), cutoff.floating)
        over = excess([(term.cells, term.bound) for term in terms], point)
        constant = point.predicted.min() == point.predicted.max()
        if over <= 0 and (not constant or not step):
            return change
        if (rank := (over > 0, over)) < best_rank:
            best, best_rank = change, rank
        rounds, within = divmod(step, _ROUND)
        if constant and over <= 0 or within == _ROUND - 1 and rounds >= 2:
            change = whiten @ rng.normal(size=change.shape) * 0.02 * np.sqrt(rounds / change.size)
            continue
        point = replace(point, blur=_blur(moved, point.cut) * 2 ** (rounds % 3 - (rounds > 5)))
        slack = min(0.01 * 1.3 ** (within + 4 * min(rounds, 2)), 0.6)
        bands = [band for term in terms for band in term.bands(point, term.bound * (1 - slack))]
        if not bands:
            break
        white = [replace(band, slopes=_apply(band.slopes, whiten)) for band in bands]
        move = whiten @ shortest_move(white).reshape(n_outputs, -1).T * _DAMPING
        size = np.sqrt(np.mean(np.square(features[:: len(features) // _METRIC_ROWS + 1] @ move)))
        change = change + move * min(1, max(2 * point.blur, 0.2) / max(size, 1e-300))
    return best


def _apply(slopes: Floats, whiten: Floats) -> Floats:
    return (slopes.reshape(len(slopes), -1, len(whiten)) @ whiten).reshape(len(slopes), -1)


def _whitening(features: Floats, logits: Floats, weight: Floats) -> Floats:
    """A basis in which the loss rises as the squared length of a change, to second order."""
    sample = slice(None, None, len(features) // _METRIC_ROWS + 1)
    features, proba = features[sample], probabilities(logits[sample])
    curvature = (weight[sample] + 0.01) * (1.01 - np.square(proba).sum(axis=1))
    hessian = (features.T * curvature) @ features / len(features)
    ridge = 1e-4 * np.diag(hessian) + 1e-6 * np.diag(hessian).mean()
    factor = np.linalg.cholesky(hessian + np.diag(ridge))
    return solve_triangular(factor, np.eye(len(factor)), lower=True).T


def _blur(logits: Floats, cut: float) -> float:
    """A width that leaves a fixed share of the rows, and at least 30, close to a boundary."""
    sample = logits[:: len(logits) // _METRIC_ROWS + 1]
    if logits.ndim == 1:
        margins = np.abs(sample - cut)
    else:
        margins = np.diff(np.partition(sample, -2, axis=1)[:, -2:]).ravel()
    share = min(max(_NEAR_SHARE, 30 / len(logits)), 0.5)
    return max(float(np.quantile(margins, share)), 1e-3 * float(margins.mean()), 1e-9)
