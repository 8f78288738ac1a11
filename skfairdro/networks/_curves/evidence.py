"""How large each column's effects are, by the marginal likelihood of an additive model.

A term is a set of coefficients that share a normal prior: the levels of a column, the increments of
a curve or the heights of its spikes. Each is fitted in turn to what the others leave, with the
variance that makes those residuals most likely under a quadratic approximation of the loss.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from skfairdro._utils.types import Floats, Indices
from skfairdro.networks._curves.knots import N_KNOTS

_VARIANCES = np.append(0, np.logspace(-4, 1, 21))[:, None]
_SWEEPS = 3


class Evidence(NamedTuple):
    """The likeliest variance of a term, and how far it raises the log-likelihood above none."""

    variance: float
    gain: float


Term = Callable[[Floats, Floats], tuple[Floats, Evidence]]
"""From each row's residual and curvature to its fitted effect."""


def weigh(gradient: Floats, curvature: Floats) -> tuple[Floats, Evidence]:
    """The posterior means of independent coefficients, and the evidence for their variance."""
    spread = 1 + _VARIANCES * curvature
    gains = (_VARIANCES * gradient**2 / spread - np.log(spread)).sum(axis=1) / 2
    best = gains.argmax()
    variance = _VARIANCES[best, 0]
    return variance * gradient / spread[best], Evidence(float(variance), float(gains[best]))


def _sums(codes: Indices, values: Floats, length: int = 0) -> Floats:
    return np.bincount(codes, values, length).astype(np.float64, copy=False)


def level_term(codes: Indices, present: Floats | float = 1.0) -> Term:
    """A coefficient for each code, in the rows where ``present`` is 1."""

    def fit(residual: Floats, curvature: Floats) -> tuple[Floats, Evidence]:
        sums = (_sums(codes, part * present) for part in (residual, curvature))
        effects, evidence = weigh(*sums)
        return effects[codes] * present, evidence

    return fit


def curve_term(below: Indices, share: Floats) -> Term:
    """An increment for each interval, for rows ``share`` of the way up from the knot ``below``."""

    def sums(values: Floats) -> Floats:
        return _sums(below, values, N_KNOTS - 1)

    def fit(residual: Floats, curvature: Floats) -> tuple[Floats, Evidence]:
        # A row has passed the intervals below its own, and a share of that one.
        passed = np.tri(N_KNOTS - 1, k=-1)
        whole, part, square = sums(curvature), sums(curvature * share), sums(curvature * share**2)
        mean = (whole @ passed + part) / whole.sum()
        passed -= mean
        cross = passed.T * part
        hessian = (passed.T * whole) @ passed + cross + cross.T + np.diag(square)
        sizes, axes = np.linalg.eigh(hessian)
        gradient = sums(residual) @ passed + sums(residual * share)
        along, evidence = weigh(gradient @ axes, sizes.clip(0))
        increments = axes @ along
        return (passed @ increments)[below] + increments[below] * share, evidence

    return fit


def weigh_terms(
    lines: Floats, terms: Sequence[Term], y: Floats, weight: Floats, binary: bool
) -> list[Evidence]:
    """The evidence for each term, beside a linear model on ``lines``.

    ``y`` is 0 or 1 if ``binary``, and otherwise a standardised number.
    """
    lines = np.column_stack([lines, np.ones(len(y))])
    score = np.full(len(y), base_score(y, weight, binary))
    effects = np.zeros((len(terms), len(y)))
    found: list[Evidence] = []
    for _ in range(_SWEEPS if terms else 0):
        residual, curvature = residuals(score, y, weight, binary)
        hessian = (lines.T * curvature) @ lines + np.eye(lines.shape[1])
        score += (lines @ np.linalg.solve(hessian, residual @ lines)).clip(-4, 4)
        found = []
        for term, effect in zip(terms, effects, strict=True):
            residual, curvature = residuals(score, y, weight, binary)
            new, evidence = term(residual + curvature * effect, curvature)
            step = (new - effect).clip(-4, 4)  # Newton's step overshoots for a rare class
            score += step
            effect += step
            found.append(evidence)
    return found


def base_score(y: Floats, weight: Floats, binary: bool) -> float:
    """The best constant score."""
    mean = float(np.average(y, weights=weight))
    return float(logit(np.clip(mean, 1e-4, 1 - 1e-4))) if binary else mean


def residuals(score: Floats, y: Floats, weight: Floats, binary: bool) -> tuple[Floats, Floats]:
    """The first derivative of each row's log-likelihood in its score, and minus the second."""
    if not binary:
        return weight * (y - score), weight
    chance = expit(score)
    return weight * (y - chance), weight * (chance * (1 - chance) + 1e-6)
