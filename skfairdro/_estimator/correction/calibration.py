"""Putting an estimator's outputs on a scale on which a correction can move them."""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit

from skfairdro._models.incumbent import LEAST_PROBABILITY, Incumbent
from skfairdro._models.predictions import probabilities
from skfairdro._utils.types import Floats, Indices

_HIGHEST_FLOOR = 0.01
_SIZES = 0.1, 8.0  # the least and the greatest root mean square of scaled margins


def calibrated(incumbent: Incumbent, outputs: Floats, y: Indices, weight: Floats) -> Incumbent:
    """``incumbent`` with the floor or the scale that suits these rows. No decision changes."""
    if incumbent.method == "predict_proba":
        return replace(
            incumbent, floor=min(probability_floor(outputs), expit(-abs(incumbent.cut)) / 2)
        )
    if incumbent.method == "decision_function":
        return replace(incumbent, scale=margin_scale(incumbent.as_scores(outputs), y, weight))
    return incumbent


def probability_floor(proba: Floats) -> float:
    """What a probability of zero stands for: half the smallest step of a model that counts."""
    if proba.all():
        return LEAST_PROBABILITY
    highest = min(_HIGHEST_FLOOR, 0.1 / proba.shape[1])
    return float(np.clip(proba.min(where=proba > 0, initial=1) / 2, LEAST_PROBABILITY, highest))


def margin_scale(margins: Floats, y: Indices, weight: Floats) -> float:
    """The factor that makes ``margins`` the likeliest logits of the labels."""
    centred = margins if margins.ndim == 1 else margins - margins.mean(axis=1, keepdims=True)
    size = np.sqrt(np.mean(centred**2)) or 1.0

    def loss(log_size: float) -> float:
        proba = probabilities(np.exp(log_size) / size * centred)[np.arange(len(y)), y]
        return -weight @ np.log(proba.clip(LEAST_PROBABILITY))

    return float(np.exp(minimize_scalar(loss, bounds=np.log(_SIZES), method="bounded").x) / size)
