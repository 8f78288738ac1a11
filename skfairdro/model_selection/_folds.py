"""The folds of a frontier: a model for each bound, and what it does on the test rows."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import check_scoring, make_scorer
from sklearn.model_selection import FixedThresholdClassifier, StratifiedGroupKFold, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils.parallel import Parallel, delayed

from skfairdro._data.containers import take_rows
from skfairdro._data.groups.arguments import GroupData
from skfairdro._data.groups.columns import parts_a_person
from skfairdro._estimator.correction.checks import score_methods
from skfairdro._estimator.correction.fitting import remembering
from skfairdro._estimator.correction.parameters import FitParameters
from skfairdro._estimator.routing import route
from skfairdro._models.blank import BlankColumns, WithholdColumns
from skfairdro._models.boosters import as_estimator
from skfairdro._models.stack import ModelStack, Role, is_sampler
from skfairdro._models.verdict import FairnessRequest
from skfairdro._utils.text import Held, quietly, warn
from skfairdro._utils.types import Array, Estimator, Floats, Indices, LibraryModel
from skfairdro._utils.validation import draw_seed
from skfairdro.fairness._cutoff import Cutoff
from skfairdro.fairness._path import fit_path, for_each_attribute, has_path
from skfairdro.metrics._criteria import Criterion

Bound = float | tuple[float, ...]
"""One bound for every attribute, or one for each of those that the model's ``bound`` names."""

BASELINE: Bound = ()
"""Where a fold keeps the outcome of the baseline."""

Split = tuple[Indices, Indices]
Result = TypeVar("Result")
_FIGURE = re.compile(r"(?<![\w=.'])\d[\d,.]*")  # but not a setting, or a part of a name


@dataclass(frozen=True)
class Outcome:
    """One model on one fold's test rows. ``proba`` is kept only if a criterion needs it."""

    scores: dict[str, float]
    predicted: Array
    proba: Floats | None


@dataclass(frozen=True)
class Fold:
    """The outcome at each bound and, if asked for, all rows' ``sensitive_columns``."""

    outcomes: dict[Bound, Outcome]
    classes: Array
    sensitive_features: Any


def loosest_bound(estimator: Estimator, criteria: Sequence[Criterion]) -> float | None:
    """A bound under which a correction changes nothing; None if the model is no bare correction."""
    stack = ModelStack.of(estimator, fitted=False)
    if stack.fair is not stack.outer or getattr(stack.outer.model, "estimator", None) is None:
        return None
    return 1.0 if any(criterion.on_decisions for criterion in criteria) else 1e6


def find_request(estimator: Estimator) -> tuple[str, FairnessRequest]:
    """The parameter that sets the bound, and the fairness parameters beside it."""
    stack = ModelStack.of(estimator, fitted=False)
    if stack.fair is None or not is_classifier(stack.fair.model):
        raise TypeError(
            "estimator must be a ConstrainedNNClassifier, alone, inside a wrapper or as the last "
            f"step of a Pipeline; got {type(stack.outer.model).__name__}."
        )
    return f"{stack.fair.prefix}bound", stack.request


def split_rows(cv: Any, X: Any, y: Any, people: Indices | None) -> list[Split]:
    """The training rows and the test rows of each fold. No row is tested twice."""
    labels = pd.factorize(np.asarray(y).ravel())[0]
    positions = np.arange(len(labels))
    if people is not None and (cv is None or isinstance(cv, Integral)):
        cv = StratifiedGroupKFold(5 if cv is None else cv)
    parts = check_cv(cv, labels, classifier=True).split(X, labels, people)
    splits = [(positions[train], positions[test]) for train, test in parts]
    if not splits or np.bincount(np.concatenate([test for _, test in splits])).max() > 1:
        raise ValueError(
            "cv must give test folds that share no row, since their predictions are pooled. Use "
            "KFold, StratifiedKFold or a single split, not a repeated or shuffle splitter."
        )
    if parts_a_person(people, splits):
        raise ValueError(
            "cv puts rows with the same id in groups on both sides of a fold. Pass a number of "
            "folds, or a splitter such as GroupKFold."
        )
    return splits


def run_all(jobs: Iterable[Callable[[], Result]], n_jobs: int | None, held: Held) -> list[Result]:
    """The result of each job. Our own warnings go to ``held``, also from other processes."""
    done = Parallel(n_jobs=n_jobs)(delayed(_with_warnings)(job) for job in jobs)
    held += (warning for _, own in done for warning in own)
    return [result for result, _ in done]


def _with_warnings(job: Callable[[], Result]) -> tuple[Result, Held]:
    held: Held = []
    with quietly(held):
        return job(), held


def warn_once(held: Held) -> None:
    """Give each warning that says something new. Folds differ in their figures and details."""
    said: set[str] = set()
    for message, category in sorted(held, key=lambda warning: -warning[0].count(". ")):
        points = {_FIGURE.sub("", each.partition(": ")[0]) for each in message.split(". ")}
        if not points <= said:
            warn(message, category)
        said |= points


def measure(
    model: LibraryModel, X: Any, y: Any, scoring: dict[str, Any], with_proba: bool
) -> Outcome:
    """What a fitted model does on some test rows."""
    predictions: list[Array] = []

    def keep(_: Any, predicted: Array) -> float:
        predictions.append(predicted)
        return 0.0

    # Scorers share one call to predict, so the predictions are collected as one more score.
    scores = check_scoring(model, scoring={**scoring, "gap": make_scorer(keep)})(model, X, y)
    return Outcome(scores, predictions.pop(), model.predict_proba(X) if with_proba else None)


def run_fold(
    estimator: Estimator,
    data: tuple[Any, Any, GroupData],
    split: Split,
    bounds: Sequence[Bound],
    scoring: dict[str, Any],
    *,
    with_proba: bool,
    with_groups: bool,
    parameters: FitParameters,
    baseline: Estimator | None = None,
) -> Fold:
    """Fit on one part of ``data``, which is X, y and the groups, and measure on the other."""
    train, test = split
    X_test, y_test = take_rows(data[0], test), take_rows(data[1], test)
    outcomes, measured = {}, None
    X, y, groups = take_rows(data[0], train), take_rows(data[1], train), data[2].take(train)
    parameters = parameters.take(train)
    passed = {f"estimator__{k}": v for k, v in parameters.keywords.items() if refits(estimator)}
    for bound, model in _fit_all(clone(estimator), X, y, groups, bounds, passed):
        stack = ModelStack.of(model)
        if stack.outer.model is not measured:  # bounds that do not bind share a model
            outcome = measure(model, X_test, y_test, scoring, with_proba)
        outcomes[bound], measured = outcome, stack.outer.model
    if baseline is not None:
        other, request = fit_incumbent(clone(baseline), X, y, parameters), stack.request
        if request.selection_rate is not None:
            other = at_rate(other, request.selection_rate, request.pos_label, X_test, y_test)
        outcomes[BASELINE] = measure(other, X_test, y_test, scoring, with_proba)
    columns = stack.sensitive_features(data[0]) if with_groups else None
    return Fold(outcomes, model.classes_, columns)


def refits(estimator: Estimator) -> bool:
    """Whether a model fits the estimator that it corrects."""
    fair = ModelStack.of(estimator, fitted=False).fair
    return fair is not None and is_refitted(as_estimator(fair.model.estimator))


def is_refitted(model: Any) -> bool:
    """Whether there is a model, and ``fit`` changes it."""
    if isinstance(model, FixedThresholdClassifier):
        return is_refitted(model.estimator)
    return model is not None and not isinstance(model, FrozenEstimator)


def fit_incumbent(model: LibraryModel, X: Any, y: Any, parameters: FitParameters) -> LibraryModel:
    """Fit ``model``. The ``parameters`` pass by a cut-off, and by the steps that hide columns."""
    if not parameters.keywords or not is_refitted(model):
        return model.fit(X, y)
    if isinstance(model, FixedThresholdClassifier):
        inner = fit_incumbent(model.estimator, X, y, parameters)
        return model.set_params(estimator=FrozenEstimator(inner)).fit(X, y)
    if isinstance(model, Pipeline) and isinstance(step := model[0], BlankColumns | WithholdColumns):
        rows = step.fit_transform(X)
        if isinstance(step, WithholdColumns):
            parameters = parameters.with_tables(X, step.transform)
        fit_incumbent(model[1], rows, y, parameters)
        return model
    return model.fit(X, y, **route(model, parameters.keywords))


def at_rate(
    model: LibraryModel, rate: float, pos_label: Any, X: Any, y: Any, outputs: Array | None = None
) -> LibraryModel:
    """The model with the cut-off that brings these rows nearest to a selection ``rate``.

    ``outputs`` stand in for those of its scores.
    """
    labels = model.classes_.tolist()
    positive = len(labels) - 1 if pos_label is None else labels.index(pos_label)
    outputs = getattr(model, score_methods(model, False)[0])(X) if outputs is None else outputs
    scores = outputs[:, positive] if outputs.ndim == 2 else outputs * (1 if positive else -1)
    cut = Cutoff(0.5, rate, positive=1).cut(scores, np.ones(len(scores)))
    fixed = FixedThresholdClassifier(
        FrozenEstimator(model), threshold=cut, pos_label=labels[positive]
    )
    return fixed.fit(X, y)


def _fit_all(
    estimator: LibraryModel,
    X: Any,
    y: Any,
    groups: GroupData,
    bounds: Sequence[Bound],
    passed: dict[str, Any],
) -> Iterator[tuple[Bound, LibraryModel]]:
    """A fitted model for each bound. A Pipeline's transformers are fitted once, and shared."""
    if isinstance(estimator, Pipeline):
        *head, (name, last) = estimator.steps
        for _, step in head:
            if is_sampler(step):
                X, y, groups = _resampled(step, X, y, groups)
            elif step not in (None, "passthrough"):
                X = Pipeline([("step", step)]).fit_transform(X, y)
        for bound, model in _fit_all(last, X, y, groups, bounds, passed):
            yield bound, type(estimator)([*head, (name, model)])
        return
    if has_path(estimator) and (numbers := [b for b in bounds if isinstance(b, float)]):
        yield from fit_path(estimator, X, y, groups, numbers)
        bounds = [bound for bound in bounds if bound not in numbers]
    yield from _fit_each(estimator, X, y, groups, bounds, passed)


def _fit_each(
    estimator: LibraryModel,
    X: Any,
    y: Any,
    groups: GroupData,
    bounds: Sequence[Bound],
    passed: dict[str, Any],
) -> Iterator[tuple[Bound, LibraryModel]]:
    """A fit for each bound. The estimator that a net corrects is fitted once, and shared."""
    name, request = find_request(estimator)
    stack = ModelStack.of(estimator, fitted=False)
    around = takewhile(lambda nested: nested is not stack.fair, stack)
    # Another library's wrapper may vary more than the bound, as a search does.
    ours = all(nested.info.role is not Role.FOREIGN for nested in around)
    fits: dict[str, Any] | None = {} if ours else None
    if ours and estimator.random_state is None:  # confidence then holds out the same rows
        estimator = clone(estimator).set_params(random_state=draw_seed(None))
    for bound in bounds:
        asked = (
            for_each_attribute(bound, request.bound)
            if isinstance(bound, float)
            else dict(zip(request.bound, bound, strict=True))
        )
        with remembering(fits):
            model = clone(estimator).set_params(**{name: asked}).fit(X, y, **groups.given, **passed)
        yield bound, model


def _resampled(
    sampler: LibraryModel, X: Any, y: Any, groups: GroupData
) -> tuple[Any, Any, GroupData]:
    """The rows that a sampler gives, with their groups."""
    X, y = sampler.fit_resample(X, y)
    if not groups.given:
        return X, y, groups
    if (rows := getattr(sampler, "sample_indices_", None)) is None:
        raise ValueError(
            f"The sampler {type(sampler).__name__} makes new rows, whose groups are not known. "
            "Use one that repeats or drops rows, or class_weight in its place."
        )
    index = getattr(X, "index", range(len(rows)))
    parts = (
        part.set_axis(index) if isinstance(part, pd.DataFrame | pd.Series) else part
        for part in groups.take(rows)
    )
    return X, np.asarray(y), GroupData(*parts)
