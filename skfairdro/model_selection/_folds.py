"""One fold of a frontier: a model for each bound, and what it does on the test rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.metrics import check_scoring, make_scorer
from sklearn.pipeline import Pipeline

from skfairdro._data.containers import take_rows
from skfairdro._models.stack import ModelStack, is_sampler
from skfairdro._models.verdict import FairnessRequest
from skfairdro._utils.types import Estimator, Floats, Indices
from skfairdro.fairness._path import fit_path, has_path


@dataclass(frozen=True)
class Outcome:
    """One model on one fold's test rows. ``proba`` is kept only if a criterion needs it."""

    scores: dict[str, float]
    predicted: NDArray[Any]
    proba: Floats | None


@dataclass(frozen=True)
class Fold:
    """The outcome at each bound and, if asked for, all rows' ``sensitive_columns``."""

    outcomes: dict[float, Outcome]
    classes: NDArray[Any]
    sensitive_features: Any


def find_request(estimator: Estimator) -> tuple[str, FairnessRequest]:
    """The parameter that sets the bound, and the fairness parameters beside it."""
    stack = ModelStack.of(estimator, fitted=False)
    if stack.fair is None:
        raise TypeError(
            "estimator must be a ConstrainedNNClassifier, alone, inside a wrapper or as the last "
            f"step of a Pipeline; got {type(stack.outer.model).__name__}."
        )
    return f"{stack.fair.prefix}bound", stack.request


def run_fold(
    estimator: Estimator,
    data: tuple[Any, Any, Any],
    split: tuple[Indices, Indices],
    bounds: Sequence[float],
    scoring: dict[str, Any],
    *,
    with_proba: bool,
    with_groups: bool,
) -> Fold:
    """Fit on one part of ``data``, which is X, y and the groups, and measure on the other."""
    train, test = split
    X_test, y_test = take_rows(data[0], test), take_rows(data[1], test)
    predictions: list[NDArray[Any]] = []

    def keep(_: Any, predicted: NDArray[Any]) -> float:
        predictions.append(predicted)
        return 0.0

    # Scorers share one call to predict, so the predictions are collected as one more score.
    scorer = check_scoring(estimator, scoring={**scoring, "gap": make_scorer(keep)})
    outcomes, measured = {}, None
    X, y, groups = (take_rows(part, train) for part in data)
    for bound, model in _fit_all(clone(estimator), X, y, groups, bounds):
        stack = ModelStack.of(model)
        if stack.outer.model is not measured:  # bounds that do not bind share a model
            proba = model.predict_proba(X_test) if with_proba else None
            outcome = Outcome(scorer(model, X_test, y_test), predictions.pop(), proba)
        outcomes[bound], measured = outcome, stack.outer.model
    groups = stack.sensitive_features(data[0]) if with_groups else None
    return Fold(outcomes, model.classes_, groups)


def _fit_all(
    estimator: Estimator, X: Any, y: Any, sensitive_features: Any, bounds: Sequence[float]
) -> Iterator[tuple[float, Any]]:
    """A fitted model for each bound. A Pipeline's transformers are fitted once, and shared."""
    if isinstance(estimator, Pipeline):
        *head, (name, last) = estimator.steps
        for _, step in head:
            if is_sampler(step):
                X, y, sensitive_features = _resampled(step, X, y, sensitive_features)
            elif step not in (None, "passthrough"):
                X = Pipeline([("step", step)]).fit_transform(X, y)
        for bound, model in _fit_all(last, X, y, sensitive_features, bounds):
            yield bound, type(estimator)([*head, (name, model)])
    elif has_path(estimator):
        yield from fit_path(estimator, X, y, sensitive_features, bounds)
    else:
        name, _ = find_request(estimator)
        for bound in bounds:
            model = clone(estimator).set_params(**{name: bound})
            yield bound, model.fit(X, y, sensitive_features=sensitive_features)


def _resampled(sampler: Any, X: Any, y: Any, sensitive_features: Any) -> tuple[Any, Any, Any]:
    """The rows that a sampler gives, with their groups."""
    X, y = sampler.fit_resample(X, y)
    if sensitive_features is None:
        return X, y, None
    if (rows := getattr(sampler, "sample_indices_", None)) is None:
        raise ValueError(
            f"The sampler {type(sampler).__name__} makes new rows, whose groups are not known. "
            "Use one that repeats or drops rows, or class_weight in its place."
        )
    groups = take_rows(sensitive_features, rows)
    if isinstance(groups, pd.DataFrame | pd.Series):
        groups = groups.set_axis(getattr(X, "index", range(len(rows))))
    return X, np.asarray(y), groups
