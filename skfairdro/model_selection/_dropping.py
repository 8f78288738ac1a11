"""The incumbent, refitted without the columns that contribute most to its gap."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import Pipeline, make_pipeline

from skfairdro._data.containers import (
    as_table,
    check_aligned,
    column_names,
    indexable,
    positions_of,
    take_rows,
)
from skfairdro._data.groups.columns import read_people
from skfairdro._data.labels import distinct_labels
from skfairdro._estimator.cloning import holds_frozen, seeded_clone
from skfairdro._estimator.correction.checks import score_methods
from skfairdro._estimator.correction.parameters import FitParameters
from skfairdro._models.blank import BlankColumns, WithholdColumns
from skfairdro._models.boosters import as_estimator
from skfairdro._models.stack import ModelStack
from skfairdro._shapley.gaps import gap_values
from skfairdro._shapley.players import Players
from skfairdro._utils.refusals import refuse
from skfairdro._utils.settings import cpu_by_default
from skfairdro._utils.text import Held
from skfairdro._utils.types import Estimator, Floats, Indices, LibraryModel
from skfairdro._utils.validation import NONE, instance, number
from skfairdro.metrics._comparison import Comparison
from skfairdro.metrics._favourable import are_flags, find_positive, unknown_favourable
from skfairdro.model_selection._folds import (
    Outcome,
    Split,
    at_rate,
    fit_incumbent,
    measure,
    refits,
    run_all,
    split_rows,
)

_STEPS = 2**17  # enough to rank the columns
# The parameters of scikit-learn, LightGBM, XGBoost and CatBoost that may count inputs by position.
_POSITIONAL = """monotonic_cst monotone_constraints interaction_cst interaction_constraints
    categorical_features categorical_feature cat_features feature_types feature_weights"""


@cpu_by_default()
def refit_without(
    estimator: Estimator,
    X: Any,
    y: Any,
    columns: Any,
    *,
    selection_rate: float | None = None,
    pos_label: Any = None,
    groups: Any = None,
    cv: Any = None,
    params: Mapping[str, Any] | None = None,
) -> FixedThresholdClassifier:
    """Fit an incumbent without some columns, with the cut-off that keeps its selection rate.

    This is the model of a ``dropped`` row of :func:`fairness_frontier`. It takes the same table as
    the incumbent, and its scores do not depend on those columns. A dropped column is given one
    value, so a Pipeline's column names and the positions in ``monotonic_cst`` keep their meaning.
    If that would remove one-hot inputs from a model that counts them by position, the column is
    shuffled during the fit.

    Parameters
    ----------
    estimator : classifier
        The incumbent, of two classes and not frozen. A :class:`~skfairdro.ConstrainedNNClassifier`
        stands for the ``estimator`` that it corrects, with its cut-off and its ``pos_label``.
    X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
        The inputs, with all their columns.
    y : array-like of shape (n_samples,)
        The labels.
    columns : name, position or list of those
        The columns to do without.
    selection_rate : float, optional
        The share of new rows that is to get ``pos_label``. By default the incumbent's.
    pos_label : label, optional
        The class that ``selection_rate`` counts. Of 0 and 1, it is 1 by default.
    groups, cv, params : optional
        As in :func:`fairness_frontier`. The cut-off is set on the out-of-fold scores of all rows.

    Returns
    -------
    FixedThresholdClassifier
        Fitted, around the frozen model. :func:`~skfairdro.to_onnx` exports it, given ``X``.

    Examples
    --------
    >>> from sklearn.datasets import make_classification
    >>> from sklearn.linear_model import LogisticRegression
    >>> from skfairdro.model_selection import refit_without
    >>> X, y = make_classification(1000, random_state=0)
    >>> model = refit_without(LogisticRegression(), X, y, [0, 1], selection_rate=0.3)
    >>> print(model.predict(X).mean().round(1))
    0.3
    """
    (number(0, 1, "()") | NONE).check("selection_rate", selection_rate)
    check_aligned(X=X, y=y, groups=groups)
    request = ModelStack.of(estimator, fitted=False).request
    request = request.overridden(selection_rate=selection_rate, pos_label=pos_label)
    corrected = corrected_by(estimator)
    incumbent: Any = estimator if corrected is None else corrected
    if _is_frozen(incumbent) or not is_classifier(incumbent):
        raise TypeError(
            "estimator must be a classifier that can be refitted, so not a frozen one; got "
            f"{type(incumbent).__name__}."
        )
    if len(labels := sorted(distinct_labels(y, "y")[1])) != 2:
        raise ValueError(f"y has {len(labels)} classes, and a selection rate needs two.")
    if request.selection_rate is not None and request.pos_label is None and not are_flags(labels):
        raise unknown_favourable("What selection_rate counts", labels)
    label = labels[find_positive(labels, request.pos_label, []) == 1]
    X, names = indexable(X), column_names(as_table(X))
    columns = [names[j] for j in positions_of(columns, names, "columns", "")]
    splits = split_rows(cv, X, y, read_people(groups))
    passed, rate = read_parameters(params, estimator, X), request.selection_rate
    model = without(incumbent, columns, X, y, passed)
    if rate is None:
        rate = float(np.mean(_out_of_fold(incumbent, X, y, passed, splits, "predict") == label))
    outputs = _out_of_fold(model, X, y, passed, splits, score_methods(model, False)[0])
    return at_rate(fit_incumbent(model, X, y, passed), rate, label, X, y, outputs)


def read_parameters(params: Any, estimator: Estimator, X: Any) -> FitParameters:
    """The arguments for each fit of an incumbent, which ``estimator`` may be or correct."""
    (instance(Mapping, "a dict of arguments for fit") | NONE).check("params", params)
    if params and isinstance(estimator, Pipeline) and refits(estimator):
        refuse("params", "a correction inside a Pipeline")
    return FitParameters.read(params or {}, X)


def _fit_part(estimator: Any, X: Any, y: Any, passed: FitParameters, rows: Indices) -> Any:
    """A copy of ``estimator``, fitted on some of the rows."""
    part = take_rows(X, rows), take_rows(y, rows), passed.take(rows)
    return fit_incumbent(seeded_clone(estimator, None), *part)


def _out_of_fold(
    estimator: Any, X: Any, y: Any, passed: FitParameters, splits: list[Split], method: str
) -> Any:
    """The answers for the test rows of all folds, which need not be all the rows."""
    found = []
    for train, test in splits:
        model = _fit_part(estimator, X, y, passed, train)
        found.append(getattr(model, method)(take_rows(X, test)))
    return np.concatenate(found)


def without(
    estimator: LibraryModel, columns: list[Hashable], X: Any, y: Any, passed: FitParameters
) -> Pipeline:
    """An unfitted copy of ``estimator`` that does without ``columns``, for a fit on these rows."""
    shuffle = _would_shift(estimator, BlankColumns(columns).fit_transform(X), X, y, passed)
    blank = BlankColumns(columns, shuffle)
    return Pipeline([("blank", blank), ("model", seeded_clone(estimator, None))])


def _would_shift(
    estimator: LibraryModel, blank: Any, X: Any, y: Any, passed: FitParameters
) -> bool:
    """Whether the ``blank`` rows give fewer inputs to a model that counts them, as one-hot does.

    A model also counts them if it is ``passed`` other rows, which may be encoded already.
    """
    last = ModelStack.of(estimator, fitted=False)[-1]
    parameters = last.model.get_params()
    given = (parameters.get(name) for name in _POSITIONAL.split())
    counts = any(value is not None and str(value) not in ("from_dtype", "auto") for value in given)
    if not last.steps or not (counts or any(passed.arrays())):
        return False
    steps = seeded_clone(make_pipeline(*last.steps), None)
    return steps.fit_transform(blank, y).shape[1] != steps.fit_transform(X, y).shape[1]


def _is_frozen(incumbent: Any) -> bool:
    """Whether it cannot be fitted again, as a Booster cannot."""
    return not hasattr(incumbent, "fit") or holds_frozen(as_estimator(incumbent))


def corrected_by(estimator: Any) -> LibraryModel | None:
    """The estimator that a model corrects, as a model of X with that model's threshold."""
    stack = ModelStack.of(estimator, fitted=False)
    if (fair := stack.fair) is not stack.outer or fair is None or fair.model.estimator is None:
        return None
    incumbent, request = fair.model.estimator, stack.request
    if _is_frozen(incumbent):
        return incumbent
    incumbent = seeded_clone(incumbent, fair.model.random_state)
    if request.threshold != 0.5:
        incumbent = FixedThresholdClassifier(
            incumbent, threshold=request.threshold, pos_label=request.pos_label
        )
    if request.sensitive_columns is not None:
        incumbent = make_pipeline(WithholdColumns(request.sensitive_columns), incumbent)
    return _ending_in(estimator, incumbent)


def _ending_in(estimator: Any, model: LibraryModel) -> LibraryModel:
    """``model`` after the steps of any Pipelines around ``estimator``."""
    if not isinstance(estimator, Pipeline):
        return model
    *head, (name, last) = estimator.steps
    return type(estimator)([*head, (name, _ending_in(last, model))])


@dataclass(frozen=True, eq=False)
class Dropping:
    """The search for the ``count`` columns, or groups of them, that an incumbent does without."""

    incumbent: LibraryModel
    X: Any
    y: Any
    passed: FitParameters
    count: int
    feature_groups: Any
    players: Players

    @classmethod
    def checked(
        cls, incumbent: Any, X: Any, y: Any, passed: FitParameters, count: int, feature_groups: Any
    ) -> "Dropping":
        if incumbent is None:
            raise ValueError(
                "drop refits an incumbent, and there is none. Pass the model that you use today as "
                "baseline."
            )
        if _is_frozen(incumbent):
            name = type(ModelStack.of(incumbent, fitted=False)[-1].model).__name__
            refuse("drop", "a frozen incumbent", name)
        if len(distinct_labels(y, "y")[1]) > 2:
            refuse("drop", "more than two classes")
        players = Players.of(as_table(X), feature_groups)
        if len(players.names) < max(count, 2):
            raise ValueError(
                f"drop={count} needs at least {max(count, 2)} columns to choose among, and X has "
                f"{len(players.names)}."
            )
        return cls(incumbent, indexable(X), y, passed, count, feature_groups, players)

    def choose(
        self,
        splits: list[Split],
        comparisons: tuple[Comparison, ...],
        favourable: int,
        n_jobs: int | None,
        held: Held,
    ) -> dict[int, float]:
        """The players that most folds choose, each with the share of the folds that do.

        A fold chooses by its training rows alone. ``favourable`` is the index of a class.
        """
        jobs = (partial(self._blame, train, comparisons, favourable) for train, _ in splits)
        blame = np.array(run_all(jobs, n_jobs, held))
        read = np.count_nonzero(blame, axis=0)
        ranks = np.argsort(np.argsort(np.where(blame == 0, np.inf, -blame), kind="stable"))
        votes = (ranks < self.count).mean(axis=0)
        best = [k for k in np.lexsort([ranks.mean(axis=0), -votes]).tolist() if read[k]]
        return {k: float(votes[k]) for k in best[: self.count]}

    def _blame(self, rows: Indices, comparisons: tuple[Comparison, ...], favourable: int) -> Floats:
        """Each player's part in each group's gap, weighted by that gap and summed."""
        X = take_rows(self.X, rows)
        model = _fit_part(self.incumbent, self.X, self.y, self.passed, rows)
        own = tuple(each.take(rows) for each in comparisons)
        found = gap_values(model, X, own, np.ones(len(rows)), self.feature_groups, _STEPS)
        values = np.vstack([table for table, _ in found]) * (1 if favourable else -1)
        gaps = values.sum(axis=1)
        sided = np.repeat([each.reference is not None for each in own], [len(t) for t, _ in found])
        # Against a reference group, only being worse off counts, as long as some group is.
        counted = ~sided | (gaps < 0)
        return (gaps * (counted | ~counted.any())) @ values

    def outcome(
        self,
        player: int,
        split: Split,
        rate: float,
        pos_label: Any,
        scoring: dict[str, Any],
        with_proba: bool,
    ) -> Outcome:
        """Refit without one player, and select the share ``rate`` of the test rows."""
        (X, y), tested = ((take_rows(self.X, rows), take_rows(self.y, rows)) for rows in split)
        names, passed = column_names(as_table(X)), self.passed.take(split[0])
        columns = [names[j] for j in self.players.columns(player)]
        model = fit_incumbent(without(self.incumbent, columns, X, y, passed), X, y, passed)
        model = at_rate(model, rate, pos_label, *tested)
        return measure(model, *tested, scoring, with_proba)
