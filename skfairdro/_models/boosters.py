"""A native Booster of LightGBM or XGBoost, as a frozen model of its library's scikit-learn class.

The rest of the package thus never meets one. The classes of a Booster are 0, 1 and so on.
"""

import copy
import json
import re
import sys
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from skfairdro._utils.types import LibraryModel

_LIGHTGBM_CLASSES = "binary", "cross_entropy", "multiclass", "multiclassova"
_LIGHTGBM_NUMBERS = (
    *("regression", "regression_l1", "huber", "fair", "quantile", "mape"),
    *("poisson", "gamma", "tweedie"),
)


def is_booster(model: object) -> bool:
    """Whether ``model`` is a native Booster, frozen or not."""
    model = model.estimator if isinstance(model, FrozenEstimator) else model
    return any(_is_of(name, model) for name in ("lightgbm", "xgboost"))


def as_estimator(model: Any) -> Any:
    """``model`` itself, unless it is a Booster or a Pipeline that ends in one."""
    if isinstance(model, FrozenEstimator):
        if (inner := as_estimator(model.estimator)) is model.estimator:
            return model
        return inner if isinstance(inner, FrozenEstimator) else FrozenEstimator(inner)
    if isinstance(model, Pipeline) and model.steps and is_booster(model.steps[-1][1]):
        *steps, (name, last) = model.steps
        model = copy.copy(model)
        model.steps = [*steps, (name, as_estimator(last))]
        return model
    if _is_of("lightgbm", model):
        return FrozenEstimator(_from_lightgbm(sys.modules["lightgbm"], model))
    if _is_of("xgboost", model):
        return FrozenEstimator(_from_xgboost(sys.modules["xgboost"], model))
    return model


def _is_of(library: str, model: object) -> bool:
    return isinstance(model, getattr(sys.modules.get(library), "Booster", ()))


def _from_lightgbm(library: Any, booster: LibraryModel) -> LibraryModel:
    """LightGBM's classes load no model, so one is fitted on a row a class, and then given this."""
    text = booster.model_to_string()  # up to its best iteration, as it predicts
    found = re.search(r"\nobjective=(\S+)", text.partition("\nTree=")[0])
    objective, width = found[1] if found else "custom", booster.num_model_per_iteration()
    settings = {"n_estimators": 1, "n_jobs": 0, "verbose": -1}  # as many threads as a Booster
    if objective in _LIGHTGBM_CLASSES:
        model = library.LGBMClassifier(objective=objective, num_class=width, **settings)
    elif objective in _LIGHTGBM_NUMBERS:
        model = library.LGBMRegressor(**settings)
    else:
        _refuse(objective)
    names, labels = booster.feature_name(), np.arange(max(width, 2))
    rows: Any = np.zeros((len(labels), len(names)))
    if names != [f"Column_{j}" for j in range(len(names))]:
        rows = pd.DataFrame(rows, columns=names)
    model.fit(rows, labels)
    model._Booster = own = library.Booster(model_str=text)  # noqa: SLF001
    return model.set_params(objective=objective, n_estimators=own.current_iteration())


def _from_xgboost(library: Any, booster: LibraryModel) -> LibraryModel:
    config = booster.save_config()
    objective = json.loads(config)["learner"]["objective"]["name"]
    if objective.startswith(("binary:", "multi:", "reg:logistic")):
        model = library.XGBClassifier()
    elif objective.startswith(("reg:", "count:")):
        model = library.XGBRegressor()
    else:
        _refuse(objective)
    model.load_model(booster.save_raw())
    model.get_booster().load_config(config)  # which has the monotone constraints
    # A Booster predicts with all its trees, where this class would stop at the best.
    model.get_booster().set_attr(best_iteration=None, best_score=None)
    return model


def _refuse(objective: str) -> NoReturn:
    raise ValueError(
        f"The Booster has the objective {objective!r}, so what it predicts is not known to be a "
        "probability or a mean. Wrap it in a scikit-learn estimator of your own that says so."
    )
