"""A score against the held-out fairness gap, over many bounds."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import check_cv
from sklearn.utils.parallel import Parallel, delayed

from skfairdro._data.containers import check_aligned, take_rows
from skfairdro._data.groups.encode import encode_groups
from skfairdro._models.verdict import FairnessRequest
from skfairdro._utils.types import Estimator, Indices
from skfairdro._utils.validation import check_parameters, number, sequence
from skfairdro.fairness._task import pair_bounds
from skfairdro.metrics._cells import RateCells
from skfairdro.metrics._criteria import Criterion, is_binomial
from skfairdro.metrics._decisions import Decisions, read_decisions
from skfairdro.metrics._gap_intervals import gap_interval
from skfairdro.metrics._gaps import warn_of_omissions
from skfairdro.model_selection._folds import Fold, find_request, run_fold

_COLUMNS = ["bound", "gap", "gap_low", "gap_high"]
_ALPHA = 0.05
_RESAMPLES = 100


def fairness_frontier(
    estimator: Estimator,
    X: Any,
    y: Any,
    *,
    sensitive_features: Any = None,
    bounds: Iterable[float],
    scoring: Any = "accuracy",
    cv: Any = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Cross-validate a model under many bounds: what does each level of fairness cost?

    The gap is measured once, on the out-of-fold predictions of all rows together; a mean of
    per-fold gaps would be biased upwards. Each fold trains under three of the bounds and starts
    the others from those nets. With ``confidence``, ``repair=False`` or a wrapper, every bound
    gets a fit of its own.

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
    bounds : list of float
        The values to try for ``bound``. Each applies to all of the estimator's criteria.
    scoring : str, callable, list or dict, default="accuracy"
        One or several scikit-learn scores.
    cv : int, splitter or list of splits, optional
        By default five stratified folds, not shuffled. No row may be in two test folds.
    n_jobs : int, optional
        How many folds to run at once, through joblib.

    Returns
    -------
    DataFrame
        A row for each of ``bounds``, in order. ``gap`` is the held-out gap, the largest if there
        are several criteria, and ``gap_low`` and ``gap_high`` are an approximate 95% interval for
        it on the population. Each score, a mean over folds weighted by their sizes, has a column
        under its name (``score`` for a callable).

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
    ['bound', 'gap', 'gap_low', 'gap_high', 'accuracy']
    >>> frontier["gap"].is_monotonic_increasing
    True
    """
    _, request = find_request(estimator)
    asked, scorers = _check_bounds(bounds), _name_scores(scoring)
    criteria = [criterion for criterion, _ in pair_bounds(request.constraint, max(asked))]
    if not criteria:
        raise ValueError("The estimator has constraint=None, so there is no bound to vary.")
    check_aligned(X=X, y=y, sensitive_features=sensitive_features)
    _check_groups(request, sensitive_features)
    splits = _split(cv, X, y)
    distinct = list(dict.fromkeys(asked))
    folds = Parallel(n_jobs=n_jobs)(
        delayed(run_fold)(
            estimator,
            (X, y, sensitive_features),
            split,
            distinct,
            scorers,
            with_proba=not all(criterion.on_decisions for criterion in criteria),
            # One fold's transformers read every row's group, so that all get the same labels.
            with_groups=sensitive_features is None and index == 0,
        )
        for index, split in enumerate(splits)
    )
    groups = folds[0].sensitive_features if sensitive_features is None else sensitive_features
    rows = np.concatenate([test for _, test in splits])
    tested = np.asarray(y)[rows], take_rows(groups, rows)
    points: dict[float, list[float]] = {}
    for bound in distinct:
        decisions = _pool(folds, bound, *tested, request, criteria)
        gaps = [_gap(decisions, criterion, warn=not points) for criterion in criteria]
        scores = [[fold.outcomes[bound].scores[name] for name in scorers] for fold in folds]
        means = np.average(scores, axis=0, weights=[len(test) for _, test in splits])
        points[bound] = [bound, *np.max(gaps, axis=0), *means]
    return pd.DataFrame([points[bound] for bound in asked], columns=[*_COLUMNS, *scorers])


def _check_bounds(bounds: Any) -> list[float]:
    listed = list(bounds) if isinstance(bounds, Iterable) else bounds
    check_parameters({"bounds": sequence(number(0))}, {"bounds": listed})
    if not listed:
        raise ValueError("bounds is empty; pass the bounds to try, such as [0.01, 0.05, 0.1].")
    return [float(bound) for bound in listed]


def _name_scores(scoring: Any) -> dict[str, Any]:
    if isinstance(scoring, Mapping):
        named = dict(scoring)
    else:
        listed = scoring if isinstance(scoring, list | tuple) else [scoring]
        named = {item if isinstance(item, str) else "score": item for item in listed}
    if not named or not named.keys().isdisjoint(_COLUMNS):
        raise ValueError(f"scoring must name scores other than {_COLUMNS}; got {list(named)}.")
    return named


def _check_groups(request: FairnessRequest, sensitive_features: Any) -> None:
    if sensitive_features is not None:
        encode_groups(sensitive_features, **request.grouping)
    elif request.sensitive_columns is None:
        raise ValueError(
            "There are no groups to compare. Pass sensitive_features, or set the estimator's "
            "sensitive_columns."
        )


def _split(cv: Any, X: Any, y: Any) -> list[tuple[Indices, Indices]]:
    labels = pd.factorize(np.asarray(y).ravel())[0]
    positions = np.arange(len(labels))
    parts = check_cv(cv, labels, classifier=True).split(X, labels)
    splits = [(positions[train], positions[test]) for train, test in parts]
    if not splits or np.bincount(np.concatenate([test for _, test in splits])).max() > 1:
        raise ValueError(
            "cv must give test folds that share no row, since their predictions are pooled. Use "
            "KFold, StratifiedKFold or a single split, not a repeated or shuffle splitter."
        )
    return splits


def _pool(
    folds: list[Fold],
    bound: float,
    y: Any,
    groups: Any,
    request: FairnessRequest,
    criteria: list[Criterion],
) -> Decisions:
    """The decisions of all folds at one bound, as if one model had made them."""
    outcomes = [fold.outcomes[bound] for fold in folds]
    classes = np.unique(np.concatenate([fold.classes for fold in folds]))
    blocks = [
        pd.DataFrame(outcome.proba, columns=fold.classes).reindex(columns=classes, fill_value=0.0)
        for outcome, fold in zip(outcomes, folds, strict=True)
        if outcome.proba is not None
    ]
    return read_decisions(
        y,
        np.concatenate([outcome.predicted for outcome in outcomes]),
        groups,
        criteria,
        y_proba=np.vstack(blocks) if blocks else None,
        classes=classes,
        pos_label=request.pos_label,
        **request.grouping,
    )


def _gap(decisions: Decisions, criterion: Criterion, warn: bool) -> tuple[float, float, float]:
    """The gap and its interval: binomial for shares of rows, and otherwise by the bootstrap."""
    cells, predicted = decisions.cells(criterion), decisions.predicted
    gap = cells.gap(predicted, decisions.proba)
    if warn or np.isnan(gap):
        warn_of_omissions(cells, gap)
    if np.isnan(gap):
        return gap, np.nan, np.nan
    if isinstance(cells, RateCells) and is_binomial(criterion):
        return gap, *gap_interval(cells, predicted, _ALPHA)
    rng = np.random.default_rng(0)
    samples = (
        replace(decisions, weight=rng.exponential(size=len(predicted))) for _ in range(_RESAMPLES)
    )
    resampled = [rows.cells(criterion).gap(predicted, decisions.proba) for rows in samples]
    reach = float(np.quantile(np.abs(np.subtract(resampled, gap)), 1 - _ALPHA))
    return gap, max(gap - reach, 0.0), gap + reach
