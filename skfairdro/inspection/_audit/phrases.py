"""Numbers and pieces of sentences that several parts of a report share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._utils.text import spoken
from skfairdro.inspection._audit.data import Settings
from skfairdro.metrics._criteria import (
    CRITERIA,
    REGRESSION_CRITERIA,
    Criterion,
    DemographicParity,
    MeanParity,
)

_TERMS = {
    "count": "rows",
    "effective_count": "effective rows",
    "auc": "AUC",
    "gap_weighted": "weighted estimate",
    "gap_linear": "linear estimate",
    "cross_fitted_gap": "fit's estimate",
    "base_rate": "observed rate",
    "mean_target": "mean true value",
    "smd": "standardised mean difference",
    "ks": "KS",
    "brier": "Brier score",
    "rmse": "root mean squared error",
    "mae": "mean absolute error",
    "r2": "R squared",
}


@dataclass(frozen=True)
class Outputs:
    """What a kind of model gives. The ``usual`` criterion compares the groups' ``level``.

    ``error`` names its mean mistake. ``scaled`` figures are in units of their own, unlike rates.
    """

    noun: str
    usual: Criterion
    level: str
    error: str
    scaled: bool

    def places(self, values: Any) -> int:
        """The decimal places for figures that stand together."""
        return places_for(values) if self.scaled else 3

    def gap(self, value: float, places: int = 3) -> str:
        """A gap for a sentence: in rates, to so many ``places``."""
        return amount(value) if self.scaled else figure(float(value), places=places)

    def mean(self, value: float) -> str:
        """A rate or a mean for a sentence."""
        return (
            amount(value) if self.scaled else f"{value:.{1 + (0 < min(value, 1 - value) < 0.01)}%}"
        )


DECISIONS = Outputs("decisions", DemographicParity(), "selection_rate", "error_rate", scaled=False)
PREDICTIONS = Outputs("predictions", MeanParity(), "mean_prediction", "mean_loss", scaled=True)


def outputs_of(settings: Settings) -> Outputs:
    """What the model of a report gives."""
    return PREDICTIONS if settings["regression"] else DECISIONS


def by(attribute: str | None, sentence: str) -> str:
    """A sentence of ours, marked as concerning one attribute of several; as it is for None."""
    if attribute is None:
        return sentence
    return f"By “{attribute}”: {sentence[0].lower()}{sentence[1:]}"


def outcome(label: Any, names: Mapping[Any, str] | None) -> str:
    """A class by the name that the user gave it. A bare number is called a class."""
    if names and label in names:
        return f"“{names[label]}”"
    return f"“{label}”" if isinstance(label, str) else f"class {label}"


def term(name: str) -> str:
    """One of our columns or measures, in words."""
    return _TERMS.get(name, spoken(name))


def measure_title(name: str) -> str:
    """A criterion's gap or another measure, in words."""
    criterion = name.removeprefix("one_sided_")
    gap = " gap" * (criterion in CRITERIA or criterion in REGRESSION_CRITERIA)
    return "one-sided " * (criterion != name) + term(criterion) + gap


def places_for(values: Any) -> int:
    """The decimal places that give the largest of some numbers four digits."""
    sizes = np.abs(np.asarray(values, dtype=float))
    largest = sizes[np.isfinite(sizes)].max(initial=0)
    return int(np.clip(3 - math.floor(math.log10(largest)), 0, 10)) if largest else 3


def amount(value: float) -> str:
    """A number in a regressor's units, to four digits."""
    return figure(float(value), places=places_for([value]))


def outwards(values: Any, direction: np.ufunc, places: Any = 3) -> Any:
    """Limits rounded by ``np.ceil`` or ``np.floor``, so that they claim no more than is proved."""
    return direction(np.round(np.multiply(values, 10.0**places), 6)) / 10.0**places


def significant(values: Any, direction: np.ufunc, digits: int) -> Any:
    """The same to some digits, for values that are not negative."""
    first = np.floor(np.log10(np.where(np.greater(values, 0), values, 1)))
    return outwards(values, direction, digits - 1 - first)


def interval(low: float, high: float, places: int = 3) -> str:
    """Two ends, rounded outwards."""
    return f"{figure(low, ROUND_FLOOR, places)} to {figure(high, ROUND_CEILING, places)}"


def figure(value: Any, rounding: str = ROUND_HALF_EVEN, places: int = 3) -> str:
    """A count with separators, a number to some places, or a dash for what is undefined."""
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if not isinstance(value, float):
        return "-" if value is None or value is pd.NA else str(value)
    if not abs(value) < 1e15:
        return "-" if math.isnan(value) else f"{value:.3g}"
    exact = Decimal(f"{value:.{places + 7}f}")
    return f"{exact.quantize(Decimal(10) ** -places, rounding, Context(prec=40)) + 0:,f}"
