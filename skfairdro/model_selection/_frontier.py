"""A score against the held-out fairness gap, over many bounds."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier

from skfairdro._data.containers import check_aligned, slices
from skfairdro._data.groups.arguments import GroupData
from skfairdro._data.groups.columns import read_people
from skfairdro._estimator.correction.parameters import FitParameters
from skfairdro._models.boosters import as_estimator
from skfairdro._models.verdict import FairnessRequest
from skfairdro._utils.refusals import refuse
from skfairdro._utils.settings import cpu_by_default
from skfairdro._utils.text import Held, quietly
from skfairdro._utils.types import Estimator
from skfairdro._utils.validation import integer, number, or_by_attribute, sequence
from skfairdro.fairness._task import pair_bounds
from skfairdro.metrics._group_options import find_comparisons
from skfairdro.model_selection._dropping import Dropping, corrected_by, read_parameters
from skfairdro.model_selection._folds import (
    BASELINE,
    Bound,
    find_request,
    is_refitted,
    loosest_bound,
    refits,
    run_all,
    run_fold,
    split_rows,
    warn_once,
)
from skfairdro.model_selection._pooled import COLUMNS, Pooled

_DROPPED = "dropped"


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
    drop: int = 0,
    feature_groups: Any = None,
    params: Mapping[str, Any] | None = None,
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
        fold, the fits get the ids too, and the intervals allow for a person's rows being alike:
        each group's size is divided by its design effect. With only a few dozen people they are
        wider than they need be.
    bounds : list of float or dict
        The values to try for ``bound``. Each applies to all of the estimator's criteria. Dicts by
        sensitive column must all name the same ones. A number applies to each of those, or to each
        that the estimator's own ``bound`` names.
    scoring : str, callable, list or dict, default="accuracy"
        One or several scikit-learn scores. A profit is a callable ``(model, X, y)`` that gives its
        mean for each row, as in ``{"profit": profit}``.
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
    drop : int, default=0
        Also try the incumbent without each of this many columns: those with the largest
        :func:`~skfairdro.inspection.gap_contributions` on the folds' training rows. It is refitted,
        so it cannot be frozen, and its cut-off is moved to keep its selection rate.
    feature_groups : dict, optional
        Names for sets of columns that ``drop`` ranks and drops as one.
    params : dict, optional
        Arguments for each fit of the incumbent, named as its own ``fit`` takes them, such as an
        ``eval_set`` for early stopping, whose rows must not be in X. They go to the model that
        ``estimator`` corrects and to ``baseline``, unless frozen, and to nothing else. Those with
        an entry for each row are cut to each fold.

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

        With an incumbent, ``changed`` is the share of its decisions that differ. ``swapped_in`` and
        ``swapped_out`` are the shares of the rows that gain and lose the favourable decision, and
        ``outcome_in`` and ``outcome_out`` the shares of those whose label is the favourable one.

        ``drop`` adds rows that have no ``bound``, and name a column in ``dropped``.
        ``attrs["chosen_by"]`` has the share of the folds that chose each. Below 1, the other folds'
        choice has seen a fold's test rows, so that row may look slightly better than it is. The
        ranking is by mean score, whatever the criterion.

    See Also
    --------
    refit_without : Fit the model of a ``dropped`` row.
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
    integer(0).check("drop", drop)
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
    splits = split_rows(cv, X, y, read_people(groups))
    as_given, baseline = baseline, as_estimator(baseline)
    if baseline is not None and not (hasattr(baseline, "fit") and is_classifier(baseline)):
        raise TypeError(f"baseline must be a classifier; got {type(baseline).__name__}.")
    passed = read_parameters(params, estimator, X)
    if params and not (refits(estimator) or is_refitted(baseline)):
        raise ValueError("params is for the fit of an incumbent, and there is none to fit.")
    dropping = _dropping(estimator, as_given, (X, y, data), passed, drop, feature_groups)
    loosest = loosest_bound(estimator, criteria) if baseline is None else None
    distinct = list(dict.fromkeys(asked if loosest is None else [*asked, loosest]))
    with_proba = not all(criterion.on_decisions for criterion in criteria)
    run = partial(
        run_fold,
        estimator,
        (X, y, data),
        with_proba=with_proba,
        parameters=passed,
        baseline=baseline,
    )
    jobs = (
        # One fold's transformers read every row's group, so that all get the same labels.
        partial(run, split, distinct, scorers, with_groups=not data.has_groups and index == 0)
        for index, split in enumerate(splits)
    )
    held: Held = []
    folds = run_all(jobs, n_jobs, held)
    if not data.has_groups:
        data = data._replace(sensitive_features=folds[0].sensitive_features)
    pooled = Pooled.of(folds, splits, y, data, request, criteria, list(scorers))
    outcomes = {bound: [fold.outcomes[bound] for fold in folds] for bound in folds[0].outcomes}
    incumbent = outcomes.get(BASELINE if loosest is None else loosest)
    with quietly(held):
        points = {bound: pooled.point(outcomes[bound], incumbent) for bound in dict.fromkeys(asked)}
        attrs = {} if incumbent is None else {"baseline": pooled.point(incumbent)}
    table = [{"bound": shown} | points[bound] for shown, bound in zip(given, asked, strict=True)]
    if dropping is not None and incumbent is not None:
        before = pooled.decisions(incumbent)
        comparisons = find_comparisons(data, **request.group_options)
        chosen = dropping.choose(splits, comparisons, before.positive == 1, n_jobs, held)
        rates = [float(np.mean(each.predicted == before.pos_label)) for each in incumbent]
        dropped = (
            partial(dropping.outcome, player, split, rate, before.pos_label, scorers, with_proba)
            for player in chosen
            for split, rate in zip(splits, rates, strict=True)
        )
        found, names = run_all(dropped, n_jobs, held), dropping.players.names[[*chosen]].tolist()
        with quietly(held):
            table += (pooled.point(found[k], incumbent) for k in slices(len(found), len(splits)))
        attrs["chosen_by"] = dict(zip(names, chosen.values(), strict=True))
    warn_once(held)
    frontier = pd.DataFrame(table)
    if dropping is not None:
        frontier.insert(1, _DROPPED, pd.Series([None] * len(given) + names, dtype=object))
    frontier.attrs = attrs
    return frontier


def _dropping(
    estimator: Estimator,
    baseline: Any,
    rows: tuple[Any, Any, GroupData],
    passed: FitParameters,
    drop: int,
    groups: Any,
) -> Dropping | None:
    if not drop:
        if groups is not None:
            raise ValueError("feature_groups is for the columns that are dropped. Set drop too.")
        return None
    X, y, data = rows
    if data.sensitive_proba is not None:
        refuse("drop", "sensitive_proba")
    incumbent = corrected_by(estimator) if baseline is None else baseline
    return Dropping.checked(incumbent, X, y, passed, drop, groups)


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
    taken = [*COLUMNS, _DROPPED]
    if not named or not named.keys().isdisjoint(taken):
        raise ValueError(f"scoring must name scores other than {taken}; got {list(named)}.")
    return named


def _check_groups(request: FairnessRequest, data: GroupData) -> None:
    if data.has_groups:
        find_comparisons(data, **request.group_options)
    elif request.sensitive_columns is None:
        raise ValueError(
            "There are no groups to compare. Pass sensitive_features, or set the estimator's "
            "sensitive_columns."
        )
