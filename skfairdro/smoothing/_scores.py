"""A continuous score that decides as the vote does, from the base's logits under each draw."""

import numpy as np

from skfairdro._models.incumbent import LEAD
from skfairdro._utils.types import Array, Floats, Indices
from skfairdro.networks._architecture import as_logits

_EPSILON = np.finfo(np.float64).eps
_CERTAIN = -np.log(_EPSILON) - 1e-9  # the size that BlackBox gives the logit of 0 or 1


def median_logit(logits: Array) -> Floats:
    """Of two classes' (rows, draws), the logit that is above a cut if most draws' logits are."""
    middle = (logits.shape[1] - 1) // 2
    return np.partition(logits, middle, axis=1)[:, middle].astype(np.float64)


def deciding_logits(logits: Array, counts: Array) -> Floats:
    """One logit a row from (rows, draws), or one a class from (rows, classes, draws).

    Of several classes, each trails the best of a draw by some amount, which is zero where it wins.
    Its logit is the amount that a majority of the draws stay within or, if the winner of the vote
    has fewer ``counts``, as many as that. So it is zero for the winner and negative for the rest.
    """
    if logits.ndim == 2:
        return median_logit(logits)
    with np.errstate(invalid="ignore"):
        behind = logits.max(axis=1, keepdims=True) - logits
    behind.sort(axis=2)
    enough = np.minimum(counts.max(axis=1), logits.shape[2] // 2 + 1)
    return -behind[np.arange(len(counts)), :, enough - 1].astype(np.float64)


def share_logits(counts: Array) -> Floats:
    """The logits of the shares of the vote. A share of zero counts as a tiny one."""
    return as_logits(np.log(np.maximum(counts / counts.max(axis=1, keepdims=True), _EPSILON)))


def shares_where_certain(logits: Floats, counts: Array, cut: float) -> Floats:
    """``logits``, with those of the shares where a probability of 0 or 1 says no more than a label.

    A fully grown tree gives no others.
    """
    return np.where(np.abs(logits) >= _CERTAIN, share_logits(counts) + cut, logits)


def agreeing(leads: Floats, winners: Indices) -> Floats:
    """``leads`` over the cut or over the best class, with ``winners`` strictly ahead.

    Ties, rounding, and a base whose labels do not follow its scores can leave a lead on the wrong
    side of zero. It goes just across, and such leads keep their order.
    """
    side = 2.0 * winners - 1 if leads.ndim == 1 else -1.0
    distance = np.nan_to_num(side * leads)
    leads = side * np.maximum(distance, LEAD / (1 - np.minimum(distance, 0)))
    if leads.ndim > 1:
        leads[np.arange(len(leads)), winners] = 0
    return leads
