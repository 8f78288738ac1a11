"""What the criteria and the losses mean for a regressor."""

from typing import Any

import numpy as np
from scipy.special import xlogy

from skfairdro._utils.types import Floats
from skfairdro._utils.validation import check_parameters, number, options
from skfairdro.metrics._criteria import (
    Criterion,
    LevelCriterion,
    LossParity,
    MeanCriterion,
    RateCriterion,
)

DEFAULT_POWER = 1.5
_POWERS = {"squared_error": 0.0, "poisson": 1.0}
_RULES = {"loss": options(*_POWERS, "tweedie"), "power": number(1, 2, "()")}


def loss_power(loss: Any, power: Any) -> float:
    """The power of the Tweedie deviance that the parameters ``loss`` and ``power`` ask for."""
    check_parameters(_RULES, {"loss": loss, "power": power})
    if loss != "tweedie" and power != DEFAULT_POWER:
        raise ValueError(f"power applies to loss='tweedie' only, and loss is {loss!r}.")
    return _POWERS.get(loss, float(power))


def deviance(y: Floats, mean: Floats, power: float) -> Floats:
    """Each row's Tweedie deviance, for a power of 0 or from 1 to below 2."""
    if power == 0:
        return np.square(y - mean)
    if power == 1:
        return 2 * (xlogy(y, y / mean) - y + mean)
    a, b = 1 - power, 2 - power
    return 2 * (y**b / (a * b) - y * mean**a / a + mean**b / b)


class DevianceParity(MeanCriterion):
    """What ``"loss_parity"`` means for a regressor: the same mean deviance of ``power``."""

    name = "loss_parity"
    directions = (-1,)

    def __init__(self, power: float) -> None:
        self.power = power

    def row_values(self, y: Any, proba: Floats) -> Floats:
        return deviance(y, proba[:, 0], self.power)

    def row_slopes(self, y: Any, proba: Floats) -> Floats:
        return 2 * (proba - y[:, None]) / proba**self.power


def suited(criterion: Criterion, power: float | None) -> Criterion:
    """``criterion`` for a regressor with a loss of ``power``, or with None for a classifier."""
    if power is None:
        if isinstance(criterion, LevelCriterion):
            raise ValueError(
                f"{criterion.name} compares a regressor's predictions, and these are classes. Use "
                "a criterion such as demographic_parity."
            )
        return criterion
    if isinstance(criterion, RateCriterion):
        raise ValueError(
            f"{criterion.name} compares a classifier's decisions. For a regressor, use "
            "mean_parity, residual_parity, loss_parity or wasserstein."
        )
    is_loss = getattr(type(criterion), "row_values", None) is LossParity.row_values
    return DevianceParity(power) if is_loss else criterion  # a subclass may have values of its own


def check_targets(y: Floats, power: float, name: str) -> None:
    """Refuse targets for which the loss is not defined."""
    if power and (y < 0).any():
        raise ValueError(
            f"{name} has negative values, such as {y.min():g}, which the Poisson and Tweedie "
            "losses cannot take. Use loss='squared_error'."
        )
