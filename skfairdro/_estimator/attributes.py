"""The attributes that a fit sets on every estimator."""

from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._estimator.prefixed import PrefixedParameters
from skfairdro._models.net import FittedNet
from skfairdro._models.stack import DescribedModel, describe
from skfairdro._models.verdict import FairnessResult
from skfairdro._training.checkpoint import Carried
from skfairdro._utils.types import Array

_WITHOUT_RESULT = (
    "on fairness until it has fitted a fair estimator itself. Around a frozen one, read that "
    "estimator's attributes, or measure this model's predictions with fairness_gap."
)


def declared(path: str) -> Any:
    """A fitted attribute that is read from the estimator's ``ModelInfo``, so it is never stale."""

    def read(model: DescribedModel) -> Any:
        part, _, rest = path.partition(".")
        if (value := getattr(describe(model), part)) is None:
            cause = _WITHOUT_RESULT if part == "result" else "until it is fitted."
            raise AttributeError(f"{type(model).__name__} has no {part} {cause}")
        value = attrgetter(rest)(value) if rest else value
        return value.copy() if isinstance(value, np.ndarray | pd.Series | pd.DataFrame) else value

    return property(read, doc=":meta private:")


class FittedState(PrefixedParameters):
    """What a fit sets. It is declared here, since a dataclass would take it for parameters."""

    _net: FittedNet | None = None
    _fairness: FairnessResult | None = None
    _carried: Carried = Carried()  # replaced, never changed
    estimator: Any
    classes_: Array  # absent from a regressor
    seed_: int
    history_: pd.DataFrame
    n_iter_: int

    encoder_ = declared("encoder")
    module_ = declared("net.module")
    gap_ = declared("result.gap")
    cross_fitted_gap_ = declared("result.cross_fitted_gap")
    cross_fitted_interval_ = declared("result.cross_fitted_interval")
    feasible_ = declared("result.feasible")
    coverage_ = declared("result.coverage")
    groups_ = declared("result.groups")

    @property
    def _classes(self) -> Array | None:
        return getattr(self, "classes_", None)

    @property
    def _epochs_done(self) -> int:
        return len(self.history_) if hasattr(self, "history_") else 0
