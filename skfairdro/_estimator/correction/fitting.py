"""From the ``estimator`` parameter to a table of scores for the training rows."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, zip_longest
from typing import Any

import joblib
import numpy as np
import pandas as pd
from scipy.optimize import minimize_scalar
from scipy.special import expit
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from skfairdro._data.columns import holds_dates, refuse_indexes, saved_indexes
from skfairdro._data.containers import as_table, column_at, column_names, container_of, take_rows
from skfairdro._data.encoder import ColumnEncoder, EncodedTable
from skfairdro._data.groups.membership import Groups
from skfairdro._data.groups.probabilities import group_probabilities
from skfairdro._estimator.cloning import frozen_copy, holds_frozen, seeded_clone
from skfairdro._estimator.correction import checks
from skfairdro._estimator.correction.checks import split_folds
from skfairdro._estimator.correction.memorising import check_not_memorised
from skfairdro._estimator.correction.parameters import FitParameters
from skfairdro._estimator.routing import route
from skfairdro._estimator.usefulness import decisions_unused
from skfairdro._models.incumbent import (
    LEAST_PROBABILITY,
    Incumbent,
    ScoredTable,
    scores_by,
    visible_rows,
)
from skfairdro._models.paths import refuse_read_index
from skfairdro._models.predictions import Link, probabilities
from skfairdro._models.probe import check_columns
from skfairdro._utils.settings import holding
from skfairdro._utils.types import Array, Estimator, Floats, Indices, LibraryModel
from skfairdro.metrics._comparison import Comparison

_MOST_GROUPS = 4
_FITS: ContextVar[dict[str, ScoredTable] | None] = ContextVar("fits", default=None)
_HIGHEST_FLOOR = 0.01
_SIZES = 0.1, 8.0  # the least and the greatest root mean square of scaled margins


def remembering(fits: dict[str, ScoredTable] | None) -> AbstractContextManager[None]:
    """Keep fitted estimators in ``fits`` for a while, and take them from there for the same rows.

    The models that are fitted meanwhile may differ only in their bounds.
    """
    return holding(_FITS, fits)


@dataclass(frozen=True, eq=False)
class Correction:
    """The parameters of a fit that corrects ``estimator``.

    ``people`` has the person of each row, and ``memberships`` and ``cautious`` are as in
    ``FirstFit``. ``cut`` is the estimator's own cut-off, or None if another was asked for. A fit
    that is not ``bounded`` claims nothing about new rows. One that only ``repairs`` a model keeps
    its copy of the estimator, whatever became of this one.
    """

    estimator: LibraryModel
    parameters: FitParameters
    cv: Any
    seed: int
    people: Indices | None
    memberships: list[Floats]
    cut: float | None
    bounded: bool
    repairs: bool = False
    cautious: bool = False

    @property
    def frozen(self) -> bool:
        """Whether there is nothing to fit."""
        return isinstance(self.estimator, FrozenEstimator)

    def score(
        self,
        table: EncodedTable,
        X: Any,
        y: Array,
        weight: Floats,
        classes: Array | None,
        link: Link,
    ) -> ScoredTable:
        """``table``, which encodes ``X``, as scored by a new incumbent: its only scorer."""
        rows, fits = visible_rows(X, table.encoder, self.estimator), _FITS.get()
        method = checks.score_methods(self.estimator, classes is None)[0]
        reads = container_of(rows), column_names(as_table(rows))
        frozen = holds_frozen(self.estimator) or self.parameters.continues
        blank = Incumbent(self.estimator, frozen, method, *reads, classes, link)
        blank = replace(blank, cut=self.cut or 0.0)
        if fits is None:
            return self._score(blank, table, X, rows, y, weight)
        if (key := joblib.hash([X, y, weight])) not in fits:
            with remembering(None):  # the estimator may have an estimator of its own
                fits[key] = self._score(blank, table, X, rows, y, weight)
        return fits[key]

    def _score(
        self, blank: Incumbent, table: EncodedTable, X: Any, rows: Any, y: Any, weight: Floats
    ) -> ScoredTable:
        parameters = self.parameters
        if table.encoder.withheld:
            visible = partial(visible_rows, encoder=table.encoder, estimator=self.estimator)
            parameters = parameters.with_tables(X, visible)

        def fitted(part: Indices) -> Estimator:
            estimator = seeded_clone(self.estimator, self.seed)
            labels = y[part] if blank.classes is None else blank.classes[y[part]]
            weights = {"sample_weight": None if (weight == 1).all() else weight[part]}
            keywords = route(estimator, weights | parameters.take(part).keywords)
            with decisions_unused(self.cut is None):
                # It may work in place.
                estimator.fit(copy.deepcopy(take_rows(rows, part)), labels, **keywords)
            return estimator

        if self.frozen:
            check_is_fitted(self.estimator.estimator)
            incumbent = replace(blank, estimator=frozen_copy(self.estimator.estimator))
            checks.check_blind(incumbent, checks.tried_rows(X), table.encoder)
        else:
            trains, fold = split_folds(self.cv, rows, y, blank.classes, self.seed, self.people)
            incumbent = replace(blank, estimator=fitted(np.arange(len(y))))
            refuse_read_index(incumbent.estimator, rows)
        tried = checks.tried_rows(rows)
        check_columns(incumbent.estimator, tried)
        checks.check_row_wise(incumbent, tried)
        incumbent = checks.following_predict(incumbent, tried, self.cut is not None)
        outputs = unseen = incumbent.outputs(rows)
        if not self.frozen:
            copies = [replace(incumbent, estimator=fitted(train)) for train in trains]
            unseen = np.empty_like(outputs)
            for k, each in enumerate(copies):
                unseen[fold == k] = each.outputs(take_rows(rows, np.flatnonzero(fold == k)))
        incumbent = calibrated(incumbent, unseen, y, weight)
        scores = incumbent.scores(rows, outputs)
        incumbent = replace(incumbent, fitted_on=None if self.frozen else float(scores.sum()))
        scored = ScoredTable.of(table, X, (incumbent,), scores=scores)
        if self.frozen:
            if self.bounded:
                check_not_memorised(scored, y)
            return scored
        scorers = tuple(replace(incumbent, estimator=each.estimator) for each in copies)
        folds = ScoredTable.of(table, X, scorers, fold, scores_by(scorers, fold, rows, unseen))
        if incumbent.frozen and self.bounded:
            check_not_memorised(folds, y)
        return replace(scored, cross_fitted=folds)


def unread_columns(table: Any, withheld: Sequence[int], correction: Correction | None) -> list[int]:
    """The columns that a net leaves to its incumbent. A net without one refuses a row index."""
    indexes = saved_indexes(table, withheld)
    if correction is None:
        refuse_indexes(table, indexes)
        return []
    if not isinstance(table, pd.DataFrame) and table.dtype.kind in "biuf":
        return []
    others = (j for j in range(table.shape[1]) if j not in withheld)
    return [j for j in others if j in indexes or holds_dates(column_at(table, j))]


def is_continued(
    incumbent: Incumbent | None, correction: Correction | None, X: Any, encoder: ColumnEncoder
) -> bool:
    """Whether a net would be trained further, on the rows ``X``, around the estimator it had."""
    if correction is None:
        return incumbent is None
    if correction.repairs or incumbent is None:
        return correction.repairs
    rows = visible_rows(checks.tried_rows(X), encoder, incumbent.estimator)
    return replace(incumbent, estimator=correction.estimator).gives(rows, incumbent.scores(rows))


def largest_memberships(comparisons: Sequence[Comparison]) -> list[Floats]:
    """Each row's share in the largest groups: a correction needs the columns that foretell it."""
    columns = [column for each in comparisons for column in _memberships(each.groups)]
    in_turn = chain.from_iterable(zip_longest(*columns))
    return [shares for shares in in_turn if shares is not None][:_MOST_GROUPS]


def _memberships(groups: Groups) -> list[list[Floats]]:
    """For each column, each row's share in its largest groups, less one that the others imply."""
    if groups.estimated:
        shares = group_probabilities(groups)
        return [list(shares.T[np.argsort(-shares.sum(axis=0))[:-1]])]
    found = []
    for codes in groups.atom_codes[groups.atoms].T[::-1] if groups.n_atoms else ():
        counts = np.bincount(codes[groups.atoms >= 0])
        largest = np.argsort(-counts)[: max(np.count_nonzero(counts) - 1, 0)][:_MOST_GROUPS]
        found.append([((codes == code) & (groups.atoms >= 0)) * 1.0 for code in largest])
    return found


def calibrated(incumbent: Incumbent, outputs: Floats, y: Indices, weight: Floats) -> Incumbent:
    """``incumbent`` with the floor or the scale that suits these rows. No decision changes."""
    if incumbent.method == "predict_proba":
        floor = min(probability_floor(outputs), expit(-abs(incumbent.cut)) / 2)
        return replace(incumbent, floor=floor)
    if incumbent.method == "decision_function":
        return replace(incumbent, scale=margin_scale(incumbent.as_scores(outputs), y, weight))
    return incumbent


def probability_floor(proba: Floats) -> float:
    """What a probability of zero stands for: half the smallest step of a model that counts."""
    if proba.all():
        return LEAST_PROBABILITY
    highest = min(_HIGHEST_FLOOR, 0.1 / proba.shape[1])
    return float(np.clip(proba.min(where=proba > 0, initial=1) / 2, LEAST_PROBABILITY, highest))


def margin_scale(margins: Floats, y: Indices, weight: Floats) -> float:
    """The factor that makes ``margins`` the likeliest logits of the labels."""
    centred = margins if margins.ndim == 1 else margins - margins.mean(axis=1, keepdims=True)
    size = np.sqrt(np.mean(centred**2)) or 1.0

    def loss(log_size: float) -> float:
        proba = probabilities(np.exp(log_size) / size * centred)[np.arange(len(y)), y]
        return -weight @ np.log(proba.clip(LEAST_PROBABILITY))

    return float(np.exp(minimize_scalar(loss, bounds=np.log(_SIZES), method="bounded").x) / size)
