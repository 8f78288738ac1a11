"""A score against the held-out fairness gap, over many bounds."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier
from sklearn.model_selection import StratifiedGroupKFold, check_cv
from sklearn.utils.parallel import Parallel, delayed

from skfairdro._data.containers import check_aligned
from skfairdro._data.groups.arguments import GroupData
from skfairdro._data.groups.columns import parts_a_person, read_people
from skfairdro._models.verdict import FairnessRequest
from skfairdro._utils.settings import cpu_by_default
from skfairdro._utils.types import Estimator, Indices
from skfairdro._utils.validation import number, or_by_attribute, sequence
from skfairdro.fairness._task import pair_bounds
from skfairdro.metrics._cells import RateCells
from skfairdro.metrics._criteria import Criterion, is_binomial
from skfairdro.metrics._decisions import Decisions
from skfairdro.metrics._gaps import warn_of_omissions
from skfairdro.metrics._group_options import find_comparisons
from skfairdro.metrics._intervals.gaps import gap_interval
from skfairdro.model_selection._folds import (
    BASELINE,
    Bound,
    Fold,
    find_request,
    loosest_bound,
    run_fold,
)

_COLUMNS = ["bound", "gap", "gap_low", "gap_high"]
_RATE = "selection_rate"
_ALPHA = 0.05
_RESAMPLES = 100


@cpu_by_default()
def fairness_frontier(
    estimator: Estimator,
    X: Any,
    y: Any,
    *,
    sensitive_features: Any = None,
    control_features: Any = None,
    sensitive_proba: Any = None,
    groups: Any = None,
    bounds: Iterable[float | Mapping[Any, float]],
    scoring: Any = "accuracy",
    cv: Any = None,
    n_jobs: int | None = None,
    baseline: Estimator | None = None,
) -> pd.DataFrame:
    """Cross-validate a model under many bounds: what does each level of fairness cost?

    The gap is measured once, on the out-of-fold predictions of all rows together; a mean of
    per-fold gaps would be biased upwards. Each fold trains under three of the bounds and starts
    the others from those nets. With ``confidence``, ``repair=False``, a wrapper or a dict of
    bounds, each gets a fit of its own. So does the correction of a model's ``estimator``, but that
    estimator is fitted and cross-fitted only once a fold.

    Parameters
    ----------
    estimator : estimator
        A :class:`~skfairdro.ConstrainedNNClassifier`: alone, inside a smoothing or WDRO wrapper,
        or as the last step of a Pipeline. Its criterion and group settings define the gap.
    X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
        The inputs.
    y : array-like of shape (n_samples,)
        The labels.
    sensitive_features : array-like of shape (n_samples,) or (n_samples, n_columns), optional
        Each row's group. Not needed with ``sensitive_columns``. No metadata routing is needed.
    control_features : array-like of shape (n_samples,) or (n_samples, n_columns), optional
        Each row's stratum. Groups are compared within strata, in the fits and in the gap.
    sensitive_proba : DataFrame of shape (n_samples, n_groups), optional
        In place of ``sensitive_features``. The gaps are then estimates, and have no interval.
    groups : array-like of shape (n_samples,), optional
        As in scikit-learn, an id for the person of each row. No person is then on both sides of a
        fold, the fits get the ids too, and the intervals allow for a person's rows being alike.
    bounds : list of float or dict
        The values to try for ``bound``. Each applies to all of the estimator's criteria. Dicts by
        sensitive column must all name the same ones. A number applies to each of those, or to each
        that the estimator's own ``bound`` names.
    scoring : str, callable, list or dict, default="accuracy"
        One or several scikit-learn scores.
    cv : int, splitter or list of splits, optional
        By default five stratified folds, not shuffled, which keep any ``groups`` whole. No row
        may be in two test folds.
    n_jobs : int, optional
        How many folds to run at once, through joblib.
    baseline : estimator, optional
        The incumbent: a classifier to cross-validate on the same folds, which a
        ``FrozenEstimator`` leaves as it is. It decides by its own ``predict``, whatever the
        ``threshold`` of ``estimator``, so wrap it in a ``FixedThresholdClassifier`` if you deploy
        another cut-off. Only a ``selection_rate`` is matched, as nearly as tied scores allow. The
        default is the model that ``estimator`` corrects, if there is one, and that does follow the
        ``threshold`` or ``selection_rate`` of ``estimator``.

    Returns
    -------
    DataFrame
        A row for each of ``bounds``, in order. ``gap`` is the held-out gap, the largest if there
        are several criteria or attributes, and ``gap_low`` and ``gap_high`` are an approximate 95%
        interval for it on the population. An attribute that is compared on its own has a column
        too, such as ``gap_sex``. Each score, a mean over folds weighted by their sizes, has a
        column under its name (``score`` for a callable). With two classes, ``selection_rate`` is
        the share of the held-out rows that get the favourable outcome. If there is an incumbent,
        ``attrs["baseline"]`` is a dict of its figures, which
        :class:`~skfairdro.inspection.FrontierDisplay` marks.

    See Also
    --------
    best_within : Let a search pick the best model within a gap.

    Examples
    --------
    >>> from skfairdro import ConstrainedNNClassifier
    >>> from skfairdro.datasets import load_acs_income
    >>> from skfairdro.model_selection import fairness_frontier
    >>> acs = load_acs_income("OK")
    >>> frontier = fairness_frontier(
    ...     ConstrainedNNClassifier(max_epochs=4, random_state=0), acs.data, acs.target,
    ...     sensitive_features=acs.sensitive["SEX"], bounds=[0.02, 0.2], cv=2)
    >>> list(frontier)
    ['bound', 'gap', 'gap_low', 'gap_high', 'accuracy', 'selection_rate']
    >>> frontier["gap"].is_monotonic_increasing
    True
    """
    parameter, request = find_request(estimator)
    given, scorers = _check_bounds(bounds), _name_scores(scoring)
    if by_attribute := next((bound for bound in given if isinstance(bound, dict)), None):
        estimator = clone(estimator).set_params(**{parameter: by_attribute})
        request = replace(request, bound=by_attribute)
    asked: list[Bound] = [
        tuple(bound[name] for name in request.bound) if isinstance(bound, dict) else bound
        for bound in given
    ]
    criteria = [c for c, _ in pair_bounds(request.constraint, np.hstack(asked).max())]
    if not criteria:
        raise ValueError("The estimator has constraint=None, so there is no bound to vary.")
    data = GroupData(sensitive_features, control_features, sensitive_proba, groups)
    check_aligned(X=X, y=y, **data.given)
    _check_groups(request, data)
    splits = _split(cv, X, y, read_people(groups))
    if baseline is not None and not (hasattr(baseline, "fit") and is_classifier(baseline)):
        raise TypeError(f"baseline must be a classifier; got {type(baseline).__name__}.")
    loosest = loosest_bound(estimator, criteria) if baseline is None else None
    distinct = list(dict.fromkeys(asked if loosest is None else [*asked, loosest]))
    folds = Parallel(n_jobs=n_jobs)(
        delayed(run_fold)(
            estimator,
            (X, y, data),
            split,
            distinct,
            scorers,
            with_proba=not all(criterion.on_decisions for criterion in criteria),
            # One fold's transformers read every row's group, so that all get the same labels.
            with_groups=not data.has_groups and index == 0,
            baseline=baseline,
        )
        for index, split in enumerate(splits)
    )
    if not data.has_groups:
        data = data._replace(sensitive_features=folds[0].sensitive_features)
    rows = np.concatenate([test for _, test in splits])
    y, data = np.asarray(y)[rows], data.take(rows)
    comparisons = find_comparisons(data, **request.group_options)
    own = [f"gap_{each.name}" for each in comparisons if each.name is not None]
    if taken := sorted({*own} & {*_COLUMNS, *scorers}):
        raise ValueError(f"Two columns would be named {taken[0]!r}. Rename that attribute.")
    points: dict[Bound, list[float]] = {}
    for bound in folds[0].outcomes:
        answers = _pool(folds, bound) | {"pos_label": request.pos_label, "groups": data.groups}
        pooled = Decisions.read(y, comparisons=comparisons, criteria=criteria, **answers)
        gaps = np.max(
            [[_gap(pooled.within(each), c, not points) for each in comparisons] for c in criteria],
            axis=0,
        )
        scores = [[fold.outcomes[bound].scores[name] for name in scorers] for fold in folds]
        means = np.average(scores, axis=0, weights=[len(test) for _, test in splits])
        rate = {} if _RATE in scorers else _selection_rate(pooled)
        points[bound] = [*gaps.max(axis=0), *gaps[: len(own), 0], *means, *rate.values()]
    table = [[shown, *points[bound]] for shown, bound in zip(given, asked, strict=True)]
    frontier = pd.DataFrame(table, columns=[*_COLUMNS, *own, *scorers, *rate])
    if (point := points.get(BASELINE if loosest is None else loosest)) is not None:
        frontier.attrs["baseline"] = dict(zip(frontier.columns[1:], map(float, point), strict=True))
    return frontier


def _check_bounds(bounds: Any) -> list[Any]:
    """Each bound as a float, or as a dict of floats."""
    listable = isinstance(bounds, Iterable) and not isinstance(bounds, Mapping)
    listed = list(bounds) if listable else bounds
    sequence(or_by_attribute(number(0))).check("bounds", listed)
    if not listed:
        raise ValueError("bounds is empty; pass the bounds to try, such as [0.01, 0.05, 0.1].")
    if len({frozenset(bound) for bound in listed if isinstance(bound, Mapping)}) > 1:
        raise ValueError("The dicts in bounds must all name the same attributes.")
    return [
        {name: float(v) for name, v in b.items()} if isinstance(b, Mapping) else float(b)
        for b in listed
    ]


def _name_scores(scoring: Any) -> dict[str, Any]:
    if isinstance(scoring, Mapping):
        named = dict(scoring)
    else:
        listed = scoring if isinstance(scoring, list | tuple) else [scoring]
        named = {item if isinstance(item, str) else "score": item for item in listed}
    if not named or not named.keys().isdisjoint(_COLUMNS):
        raise ValueError(f"scoring must name scores other than {_COLUMNS}; got {list(named)}.")
    return named


def _check_groups(request: FairnessRequest, data: GroupData) -> None:
    if data.has_groups:
        find_comparisons(data, **request.group_options)
    elif request.sensitive_columns is None:
        raise ValueError(
            "There are no groups to compare. Pass sensitive_features, or set the estimator's "
            "sensitive_columns."
        )


def _split(cv: Any, X: Any, y: Any, people: Indices | None) -> list[tuple[Indices, Indices]]:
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


def _pool(folds: list[Fold], bound: Bound) -> dict[str, Any]:
    """The answers of all folds at one bound, as if one model had given them."""
    outcomes = [fold.outcomes[bound] for fold in folds]
    classes = np.unique(np.concatenate([fold.classes for fold in folds]))
    blocks = [
        pd.DataFrame(outcome.proba, columns=fold.classes).reindex(columns=classes, fill_value=0.0)
        for outcome, fold in zip(outcomes, folds, strict=True)
        if outcome.proba is not None
    ]
    return {
        "y_pred": np.concatenate([outcome.predicted for outcome in outcomes]),
        "y_proba": np.vstack(blocks) if blocks else None,
        "classes": classes,
    }


def _selection_rate(decisions: Decisions) -> dict[str, float]:
    """The share of the rows with the favourable outcome; nothing for more than two classes."""
    if decisions.positive is None:
        return {}
    return {_RATE: float(np.mean(decisions.predicted == decisions.positive))}


def _gap(decisions: Decisions, criterion: Criterion, warn: bool) -> tuple[float, float, float]:
    """The gap and its interval: binomial for shares of rows, and otherwise by the bootstrap."""
    cells, predicted = decisions.cells(criterion), decisions.predicted
    gap = cells.gap(predicted, decisions.proba)
    if warn or np.isnan(gap):
        warn_of_omissions(cells, gap)
    if np.isnan(gap) or cells.groups.estimated:
        return gap, np.nan, np.nan
    if isinstance(cells, RateCells) and is_binomial(criterion):
        return gap, *gap_interval(cells, predicted, _ALPHA)
    people = np.arange(len(predicted)) if decisions.people is None else decisions.people
    rng, n_people = np.random.default_rng(0), people.max() + 1
    weights = (rng.exponential(size=n_people)[people] for _ in range(_RESAMPLES))
    samples = (replace(decisions, weight=weight) for weight in weights)
    resampled = [rows.cells(criterion).gap(predicted, decisions.proba) for rows in samples]
    reach = float(np.quantile(np.abs(np.subtract(resampled, gap)), 1 - _ALPHA))
    return gap, max(gap - reach, 0.0), gap + reach
