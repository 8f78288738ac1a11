"""Put the two ends of each bracket together, for each radius, and check that they agree."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from skfairdro._utils.types import Floats
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._certificate import Bracket
from skfairdro.wdro._worst_case.box_distances import distances_of
from skfairdro.wdro._worst_case.box_losses import split_losses
from skfairdro.wdro._worst_case.distances import Distances
from skfairdro.wdro._worst_case.error import WorstError
from skfairdro.wdro._worst_case.flips import worst_flips
from skfairdro.wdro._worst_case.gap import WorstGap, worst_of
from skfairdro.wdro._worst_case.gap_request import GapRequest
from skfairdro.wdro._worst_case.loss_lower import lower_losses
from skfairdro.wdro._worst_case.loss_upper import upper_losses
from skfairdro.wdro._worst_case.sample import Sample

_ROUNDING = 1e-6
# Below this many rows, or above this many classes, tuning the constant would outlast training.
_TUNED_FROM_ROWS, _TUNED_TO_CLASSES = 200, 8


def quick_loss_bracket(sample: Sample, ball: Ball) -> Bracket:
    """The bracket that ``fit`` gives: valid for all rows, from a short search."""
    tuned = len(sample) >= _TUNED_FROM_ROWS and sample.view.n_outputs <= _TUNED_TO_CLASSES
    sample = replace(sample, method="auto" if tuned else "fast", local=False)
    return loss_brackets(sample, [ball], thorough=False)[0]


def loss_brackets(sample: Sample, balls: Sequence[Ball], thorough: bool) -> list[Bracket]:
    """The mean loss in each ball. The balls differ only in their radius, which increases."""
    brackets = _losses_as_read(sample, balls, thorough)
    if np.any(error := sample.view.rounding_error):
        brackets = [_with_rounding(bracket, sample, error) for bracket in brackets]
    return _reconciled(brackets)


def _losses_as_read(sample: Sample, balls: Sequence[Ball], thorough: bool) -> list[Bracket]:
    """The same, for the model as it was read."""
    name, empirical = sample.loss.name, sample.empirical
    moving = [ball for ball in balls if ball.radius]
    brackets = [
        Bracket(name, empirical, empirical, empirical, sample.unmoved, empirical)
        for _ in balls[len(moving) :]
    ]
    if moving and sample.splitting:
        free = sample.unrestricted and _losses_as_read(sample.unrestricted, moving, thorough)
        brackets += split_losses(sample, moving, thorough, free or None)
    elif moving:
        uppers = upper_losses(sample, moving, thorough).tolist()
        lowers = lower_losses(sample, moving, thorough)
        for (lower, witness), upper in zip(lowers, uppers, strict=True):
            reason = _why_infinite(sample, moving[0]) if upper == math.inf else None
            brackets.append(Bracket(name, empirical, lower, upper, witness, upper, reason))
    return brackets


def _with_rounding(loss: Bracket, sample: Sample, error: Floats) -> Bracket:
    """The bracket for a real model whose outputs are within ``error`` of those that were read."""
    if sample.loss.squared:
        upper = (math.sqrt(loss.upper) + math.sqrt(sample.weight @ error**2)) ** 2
    else:
        upper = loss.upper + float(sample.weight @ error) * (1 if sample.loss.regression else 2)
    return replace(loss, upper=upper, sample_upper=upper)


def _why_infinite(sample: Sample, ball: Ball) -> str:
    if sample.reason is not None:
        return sample.reason
    if not sample.loss.squared or ball.order >= 2:
        return "The model has no finite Lipschitz constant, which a finite order needs."
    certain = sample.linear or ball.labels_move
    return (
        f"The worst case is infinite{'' if certain else ' unless the predictions are bounded'}: "
        f"squared error grows with the square of a move, and order={ball.order:g} charges less "
        "than that. Use order=2 or more, or loss='absolute_error'."
    )


def without_population_bound(loss: Bracket) -> Bracket:
    """The bracket of a loss when the bounds are to hold around the population."""
    reason = (
        f"{loss.name} is unbounded, so no finite-sample term covers it at any confidence. "
        "loss.sample_upper bounds it around these rows."
    )
    return replace(loss, upper=math.inf, reason=loss.reason or reason)


def decision_brackets(
    sample: Sample,
    balls: Sequence[Ball],
    confidence: float | None,
    request: GapRequest | None,
) -> dict[str, Any]:
    """The error rate, the flips and the gaps in each ball, by the fields of a certificate."""
    away = distances_of(sample)
    error, gaps, boundary = WorstError(away, balls[-1], confidence), [], [away]
    if request is not None:
        own = away if request.sample is sample else distances_of(request.sample)
        shared: dict[int | None, Distances] = {None: own}
        gaps = [
            WorstGap(shared, each, balls[-1], request.per_group, confidence)
            for each in request.gaps
        ]
        boundary += [other for other in shared.values() if other is not away]
    flips = worst_flips(away, balls[-1], confidence)
    for each in boundary:
        each.settle(np.array([ball.radius for ball in balls]))
    curves = [_reconciled(gap.brackets(balls)) for gap in gaps]
    return {
        "error": _reconciled([error.bracket(ball) for ball in balls]),
        "flips": {
            k: _reconciled([each.bracket(ball) for ball in balls]) for k, each in flips.items()
        },
        "gap": [worst_of(each) for each in zip(*curves, strict=True)] or None,
        "gap_by_attribute": (request and dict(zip(request.attributes, curves, strict=False)))
        or None,
    }


def _reconciled(brackets: list[Bracket]) -> list[Bracket]:
    """Let nested balls share their bounds, and never report a bound that a witness beats."""
    for index in range(1, len(brackets)):
        inner = brackets[index - 1]
        if inner.lower > brackets[index].lower:
            brackets[index] = replace(brackets[index], lower=inner.lower, witness=inner.witness)
    for index in reversed(range(len(brackets))):
        bracket, outer = brackets[index], brackets[min(index + 1, len(brackets) - 1)]
        upper = min(bracket.sample_upper, outer.sample_upper)
        if not bracket.lower <= upper + _ROUNDING * (upper + _ROUNDING):
            raise RuntimeError(
                f"A witness has the {bracket.name} {bracket.lower!r}, above the upper bound "
                f"{upper!r}, so no certificate is given. Please report this as a fault."
            )
        brackets[index] = replace(
            bracket,
            sample_upper=max(upper, bracket.lower),
            upper=max(min(bracket.upper, outer.upper), bracket.lower),
        )
    return brackets
