"""The user's fitted estimator, whose scores a net corrects."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.special import logit
from sklearn.base import BaseEstimator

from skfairdro._data.containers import (
    as_container,
    as_table,
    container_of,
    indexable,
    keep_columns,
    take_rows,
)
from skfairdro._data.encoder import ColumnEncoder, EncodedTable
from skfairdro._data.labels import class_indices
from skfairdro._models.predictions import IDENTITY, Link, decide, probabilities
from skfairdro._utils.settings import full_precision
from skfairdro._utils.types import Array, Estimator, Floats, Indices

LEAST_PROBABILITY = 1e-6
TIE = 1e-6  # scores this close may have been equal before the rounding of float32
LEAD = 1e-9


def recorded_levels(model: object, column: Hashable) -> set[Any]:
    """The levels that the encoders in a model know, in that column or in columns without names."""
    if isinstance(model, list | tuple):
        return {level for part in model for level in recorded_levels(part, column)}
    if not isinstance(model, BaseEstimator):
        return set()
    state = vars(model)
    lists = state.get("categories_", getattr(state.get("_Booster"), "pandas_categorical", None))
    if not isinstance(lists, list):
        return recorded_levels(list(state.values()), column)
    named = zip(state.get("feature_names_in_", [column] * len(lists)), lists, strict=False)
    return {level for name, levels in named if name == column for level in levels}


def visible_rows(X: Any, encoder: ColumnEncoder, estimator: object, as_spelt: bool = False) -> Any:
    """``X`` in its own container and types, without the columns that ``encoder`` withholds.

    Levels that ``estimator`` does not know are spelt as in ``encoder``, unless all already are.
    """
    X = indexable(X)
    if encoder.categorical and not as_spelt:
        X = encoder.respelt(X, partial(recorded_levels, estimator))
    return keep_columns(X, encoder.visible(as_table(X))) if encoder.withheld else X


@dataclass(frozen=True, eq=False)
class Incumbent:
    """A fitted ``estimator``, and how the output of its ``method`` becomes a net's scores.

    A probability below ``floor`` is raised to it, and a margin is multiplied by ``scale``.
    ``frozen`` says that some of it was fitted before our fit, on rows that we do not know. It reads
    the columns ``names`` in a ``container``. ``fitted_on`` is the sum of its scores for its
    training rows, if we fitted it. Of two classes, its ``predict`` gives the second where the score
    is above ``cut``. If it ``votes``, that can pass over the highest of several scores.

    ``bases`` says, by position in X, why it is taken to keep the sign that its correction does.
    """

    estimator: Estimator
    frozen: bool
    method: str
    container: str
    names: list[Hashable]
    classes: Array | None
    link: Link = IDENTITY
    floor: float = LEAST_PROBABILITY
    scale: float = 1.0
    fitted_on: float | None = None
    cut: float = 0.0
    votes: bool = False
    bases: dict[int, str] = field(default_factory=dict)

    def scores(self, rows: Any, outputs: Floats | None = None) -> Floats:
        """Scores shaped like logits, for ``visible_rows``, whose ``outputs`` may be known.

        A tie falls as it does in the estimator's own ``predict``.
        """
        rows = self.as_read(rows)
        scores = self.as_scores(self.outputs(rows) if outputs is None else outputs)
        if self.classes is None:
            return scores
        near = np.inf if self.votes else TIE
        if len(tied := np.flatnonzero(_leads(scores - self.cut) <= near)):
            winners = self.decisions(take_rows(rows, tied))
            scores[tied] = self.cut + _in_favour_of(winners, scores[tied] - self.cut, near)
        return scores

    def as_read(self, rows: Any) -> Any:
        """``rows`` in the kind of container that the estimator got at the fit."""
        same = container_of(rows) == self.container
        return rows if same else as_container(rows, self.container, self.names)

    def outputs(self, rows: Any) -> Floats:
        """What ``method`` returns: a number a row, or a column for each of our classes."""
        values = np.asarray(self._ask(self.method, rows), dtype=np.float64)
        values = values.reshape(len(values), -1)
        n_classes = 0 if self.classes is None else len(self.classes)
        one_will_do = n_classes <= 2 and self.method != "predict_proba"
        subject = f"The {self.method} of estimator, a {type(self.estimator).__name__},"
        if values.shape[1] != n_classes and not (one_will_do and values.shape[1] == 1):
            raise ValueError(
                f"{subject} gives {values.shape[1]} values a row, where "
                f"{f'one for each of {n_classes} classes' if n_classes else 'one'} is needed."
            )
        if not np.isfinite(values).all():
            raise ValueError(f"{subject} gives values that are not finite for some rows of X.")
        if values.shape[1] > 1:
            return values[:, self.order]
        return values[:, 0] if self.classes is None or self.order[1] else -values[:, 0]

    def as_scores(self, outputs: Floats) -> Floats:
        """``outputs`` on the scale of the net."""
        if self.classes is None:
            return self.link.score(outputs)
        binary = outputs.shape[1:] == (2,)
        if self.method != "predict_proba":
            return self.scale * (outputs[:, 1] - outputs[:, 0] if binary else outputs)
        if binary:
            return logit(outputs[:, 1].clip(self.floor, 1 - self.floor))
        return np.log(outputs.clip(self.floor))

    def decisions(self, rows: Any) -> Indices:
        """The class indices of the estimator's own ``predict``."""
        assert self.classes is not None
        return class_indices(np.ravel(self._ask("predict", rows)), self.classes, "predict")

    def targets(self, scores: Floats) -> Floats:
        """The probabilities or predictions that ``scores`` stand for, as a loss takes them."""
        if self.classes is None:
            return self.link.mean(scores)
        return probabilities(scores)[:, 1] if scores.ndim == 1 else probabilities(scores)

    def gives(self, rows: Any, scores: Floats) -> bool:
        """Whether the estimator has these ``scores`` for some rows, as it had before."""
        try:
            return np.allclose(self.scores(rows), scores, rtol=0, atol=1e-5)
        except Exception:  # refitted on other columns or classes, it can raise anything
            return False

    @property
    def for_risk(self) -> "Incumbent":
        """The same, with probabilities as its outputs if the estimator has any."""
        probable = self.classes is not None and hasattr(self.estimator, "predict_proba")
        return replace(self, method="predict_proba") if probable else self

    @cached_property
    def order(self) -> Indices:
        """Where each of our classes is among the estimator's."""
        assert self.classes is not None
        own = getattr(self.estimator, "classes_", self.classes)
        return np.argsort(class_indices(own, self.classes, "estimator.classes_"))

    @full_precision()
    def _ask(self, method: str, rows: Any) -> Any:
        return getattr(self.estimator, method)(copy.deepcopy(rows))  # it may work in place


def _leads(scores: Floats) -> Floats:
    """How far each row's best class leads the next."""
    if scores.ndim == 1:
        return np.abs(scores)
    return np.diff(np.partition(scores, -2, axis=1)[:, -2:]).ravel()


def _in_favour_of(winners: Indices, scores: Floats, near: float) -> Floats:
    """``scores``, with those of ``winners`` that are ``near`` the best moved just ahead of it."""
    wrong = np.flatnonzero(decide(scores, 0.0) != winners)
    if scores.ndim == 1:
        scores[wrong] = LEAD * (2 * winners[wrong] - 1)
        return scores
    best = scores.max(axis=1)
    wrong = wrong[scores[wrong, winners[wrong]] >= best[wrong] - near]
    scores[wrong, winners[wrong]] = best[wrong] + LEAD
    return scores


@dataclass(frozen=True, eq=False, kw_only=True)
class ScoredTable(EncodedTable):
    """A table with the scores of an incumbent, and the user's rows ``X`` that they came from.

    Row ``i`` was scored by ``scorers[scorer[i]]``. In the training rows of an estimator that we
    fitted, ``cross_fitted`` holds the same rows as scored by copies that had not seen them.
    """

    scores: Floats
    X: Any
    scorers: tuple[Incumbent, ...]
    scorer: Indices
    cross_fitted: "ScoredTable | None" = None

    @classmethod
    def of(
        cls,
        table: EncodedTable,
        X: Any,
        scorers: tuple[Incumbent, ...],
        scorer: Indices | None = None,
        scores: Floats | None = None,
    ) -> "ScoredTable":
        """``table``, which encodes ``X``, with scores: by default those of the only scorer."""
        X = indexable(X)
        scorer = np.zeros(len(table), np.intp) if scorer is None else scorer
        if scores is None:
            rows = visible_rows(X, table.encoder, scorers[0].estimator, table.as_spelt)
            scores = scores_by(scorers, scorer, rows)
        parts = table.encoder, table.values, table.codes
        return cls(*parts, scores=scores, X=X, scorers=scorers, scorer=scorer)

    def __getitem__(self, rows: Any) -> "ScoredTable":
        rows = np.arange(len(self))[rows]
        return replace(
            self,
            values=self.values[rows],
            codes=self.codes[rows],
            scores=self.scores[rows],
            X=take_rows(self.X, rows),
            scorer=self.scorer[rows],
            cross_fitted=None if self.cross_fitted is None else self.cross_fitted[rows],
        )

    def recoded(self, table: EncodedTable) -> "ScoredTable":
        """These scores beside another coding of the same rows, as the inputs of a new net."""
        encoder = replace(table.encoder, n_scores=self.scores[0].size)
        folds = None if self.cross_fitted is None else self.cross_fitted.recoded(table)
        return replace(
            self, encoder=encoder, values=table.values, codes=table.codes, cross_fitted=folds
        )

    def variants(self, X: Any, rows: Indices) -> "ScoredTable":
        """The table of ``X``, whose rows are altered copies of ``rows`` and are scored as those."""
        return self.of(self.encoder.transform(X), X, self.scorers, self.scorer[rows])

    def around(self, part: "ScoredTable", rows: Indices) -> "ScoredTable":
        """This table, given that its ``rows`` are the training rows ``part``."""
        if (folds := part.cross_fitted) is None:
            return self
        scores, scorer = self.scores.copy(), np.full(len(self), len(folds.scorers))
        scores[rows], scorer[rows] = folds.scores, folds.scorer
        unseen = replace(self, scores=scores, scorers=folds.scorers + self.scorers, scorer=scorer)
        return replace(self, cross_fitted=unseen)


def cross_fitted(table: EncodedTable) -> ScoredTable | None:
    """The rows of ``table`` with their out-of-fold scores, if it has any."""
    return table.cross_fitted if isinstance(table, ScoredTable) else None


def scores_by(
    scorers: tuple[Incumbent, ...], scorer: Indices, rows: Any, outputs: Floats | None = None
) -> Floats:
    """The scores of ``rows``, each from the one of ``scorers`` that ``scorer`` gives it."""
    if len(scorers) == 1:
        return scorers[0].scores(rows, outputs)
    parts = {k: np.flatnonzero(scorer == k) for k in np.unique(scorer).tolist()}
    scores = [
        scorers[k].scores(take_rows(rows, own), take_rows(outputs, own)) for k, own in parts.items()
    ]
    return np.concatenate(scores)[np.argsort(np.concatenate(list(parts.values())))]
