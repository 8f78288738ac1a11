"""What a fitted smoothed classifier answers: labels, radii and certified accuracy."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import log_softmax
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from skfairdro._data.containers import (
    as_container,
    check_aligned,
    densify,
    evenly_spaced,
    take_rows,
)
from skfairdro._data.labels import class_indices, read_labels
from skfairdro._data.movement import MovableRows, Movement
from skfairdro._estimator.classifier import NetClassifier
from skfairdro._estimator.wrapper import Wrapper
from skfairdro._models.predictions import probabilities
from skfairdro._models.probe import (
    BlackBox,
    check_columns,
    check_module,
    require_row_wise,
    telling_rows,
)
from skfairdro._models.stack import ModelInfo, Role, Smoothing, describe, gives_only_votes
from skfairdro._utils.certified_table import CertifiedTable
from skfairdro._utils.limits import CLASSES
from skfairdro._utils.norms import NORM
from skfairdro._utils.settings import cpu_by_default
from skfairdro._utils.text import warn
from skfairdro._utils.types import Array, Floats, Indices, Mask
from skfairdro._utils.validation import BOOLEAN, NONE, check_parameters, number, one_or_more
from skfairdro.smoothing._noise import NOISES, Noise, NoiseDraws, NoiseUse
from skfairdro.smoothing._scores import share_logits
from skfairdro.smoothing._statistics import (
    MarginConfusion,
    SequentialTest,
    certified_radius,
    check_reachable,
    class_table,
    convert_norm,
    largest_radius,
    reaches,
    warn_of_few_votes,
    worst_class_summary,
)
from skfairdro.smoothing._voters import EstimatorVoter, net_voter
from skfairdro.smoothing._voting import Counts, VoteCounter, in_tasks

_CONFIDENCE = number(0, 1, "()")


class Certifier(Wrapper, NetClassifier):
    """The fitted half of ``SmoothedClassifier``."""

    n_samples: int
    alpha: float
    margin: float
    n_jobs: int | None
    _movement: Movement
    _smoothing: tuple[str, float]  # the noise and sigma of the fit
    _n_samples_at_fit: int
    _base_is_checked: bool
    _container: str  # the kind of X that a foreign estimator was fitted on
    _scores_are_shares = False  # inside a saved model whose correction was fitted to the shares

    feature_scale_ = property(lambda self: self._movement.units, doc=":meta private:")
    fixed_features_ = property(lambda self: list(self._movement.fixed), doc=":meta private:")

    def __skfairdro_info__(self) -> ModelInfo:
        info, smoothing = super().__skfairdro_info__(), None
        if hasattr(self, "_movement"):
            smoothing = Smoothing(*self._smoothing, self._movement, self.seed_, self.n_samples)
        return replace(info, role=Role.SMOOTHING, smoothing=smoothing)

    def predict(self, X: Any) -> Array:
        """The label with most of ``n_samples`` votes. It never abstains; see :meth:`certify`.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            Rows with the columns seen at ``fit``.

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        rows = self._rows(X)
        winners = self._in_tasks(self._counter().plurality, rows, n_draws=self.n_samples)
        return self.classes_[winners]

    def predict_proba(self, X: Any) -> Floats:
        """The base's probabilities for the median noisy copy of each row.

        The largest is that of :meth:`predict`'s label, unless the base has another cut-off than
        one half: ``threshold_`` then parts the labels. A base that gives only labels has no
        probabilities, and these are then its :meth:`vote_shares`.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            Rows with the columns seen at ``fit``.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
        """
        rows = self._rows(X)
        if self._has_only_votes:
            return self._counts(rows) / self.n_samples
        counter = self._counter()
        return probabilities(self._leads(counter, rows) + counter.voter.cut)

    @available_if(lambda self: not self._scores_are_shares)
    def decision_function(self, X: Any) -> Floats:
        """The logits of :meth:`predict_proba`. For two classes they start at the model's cut-off.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            Rows with the columns seen at ``fit``.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            For two classes, positive exactly where :meth:`predict` gives ``classes_[1]``. For
            more, log-probabilities, of which the largest is that of its label.
        """
        rows = self._rows(X)
        if self._has_only_votes:
            leads = share_logits(self._counts(rows))
        else:
            leads = self._leads(self._counter(), rows)
        return leads if leads.ndim == 1 else log_softmax(leads, axis=1)

    def vote_shares(self, X: Any) -> Floats:
        """Each class's share of the votes: how stable a label is, not how likely to be right.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            Rows with the columns seen at ``fit``.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
        """
        return self._counts(self._rows(X)) / self.n_samples

    def certify(
        self,
        X: Any,
        n_samples: int = 10_000,
        fresh_noise: bool = False,
        *,
        norm: float | None = None,
        by_column: bool = False,
    ) -> pd.DataFrame:
        """For each row, a label and a distance within which the smoothed classifier keeps it.

        That is the ideal classifier, with unlimited votes. :meth:`predict` estimates it from
        ``n_samples`` votes, and may differ where the vote is close, also inside the radius.

        The distance is ``|(x' - x) / scale|`` over the columns of ``feature_scale_``. Other
        columns and missing cells are held fixed. For each row, the chance of a wrong certificate
        is at most ``alpha``; to cover M rows at once, use ``alpha / M``.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            Rows with the columns seen at ``fit``.
        n_samples : int, default=10_000
            Votes a row. More votes give larger radii.
        fresh_noise : bool, default=False
            Draw unrepeatable noise. Use it when a row may have been chosen by someone who knows
            ``random_state`` or has queried ``certify`` before.
        norm : {1, 2, numpy.inf}, optional
            The norm of the radii: by default 2 for Gaussian and 1 for uniform noise. Another
            gives the largest ball of that norm inside the certified one.
        by_column : bool, default=False
            Add ``radius_<name>`` for each movable column: how far it may move alone, in its raw
            units, and 0 where it is missing. With ``norm=numpy.inf`` all may do so at once.

        Returns
        -------
        DataFrame
            ``label``, ``radius`` and ``abstained``, with the index of ``X``. An abstention has
            radius 0 and an uncertain label, which may differ from that of :meth:`predict`.
            ``attrs`` records the norm, ``alpha``, the units and the columns held fixed, and
            printing the table shows the last two.
        """
        rules = {"fresh_noise": BOOLEAN, "norm": NONE | NORM, "by_column": BOOLEAN}
        check_parameters(rules, locals())
        rows = self._rows(X)
        selected, radii = self._certify(rows, n_samples, fresh_noise)
        norm = self._noise.norm if norm is None else norm
        columns = {"label": self.classes_[selected], "radius": radii, "abstained": radii <= 0}
        if by_column or norm != self._noise.norm:
            values = self.encoder_.transform(X).values[:, self._movement.columns]
            present = ~np.isnan(densify(values))
            columns["radius"] = convert_norm(radii, present.sum(axis=1), self._noise.norm, norm)
        if by_column:
            for (name, unit), moves in zip(self.feature_scale_.items(), present.T, strict=True):
                columns[f"radius_{name}"] = columns["radius"] * unit * moves
        table = pd.DataFrame(columns, index=X.index if isinstance(X, pd.DataFrame) else None)
        return CertifiedTable.of(
            table,
            self.feature_scale_,
            self.fixed_features_,
            norm=float(norm),
            alpha=float(self.alpha),
            n_samples=int(n_samples),
        )

    def certified_accuracy(
        self, X: Any, y: Any, radius: Any, n_samples: int = 10_000, fresh_noise: bool = False
    ) -> Any:
        """The share of rows that are right and certified at ``radius``.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            Rows with the columns seen at ``fit``.
        y : array-like of shape (n_samples,)
            Their labels.
        radius : float or list of float
            In scaled units. For one radius, a row's voting stops as soon as its answer is clear,
            at no cost in ``alpha``.
        n_samples : int, default=10_000
            The most votes a row.
        fresh_noise : bool, default=False
            As in :meth:`certify`.

        Returns
        -------
        float, or ndarray for a list of radii
        """
        certified = self._certified(X, y, radius, n_samples, fresh_noise)[0].mean(axis=1)
        return certified if np.ndim(radius) else float(certified[0])

    def class_certified_accuracy(
        self,
        X: Any,
        y: Any,
        radius: Any,
        n_samples: int = 10_000,
        fresh_noise: bool = False,
        *,
        confidence: float = 0.95,
    ) -> pd.DataFrame:
        """:meth:`certified_accuracy` for each class, with exact confidence bounds.

        Parameters
        ----------
        X, y, radius, n_samples, fresh_noise
            As in :meth:`certified_accuracy`.
        confidence : float, default=0.95
            Of each class's Clopper-Pearson interval, which holds for rows that took no part in
            fitting or choosing the model.

        Returns
        -------
        DataFrame
            ``certified_accuracy``, ``lower``, ``upper``, ``n_certified`` and ``n_rows``, indexed
            by class; for a list of radii, by radius and class.
        """
        _CONFIDENCE.check("confidence", confidence)
        certified, target, classes = self._certified(X, y, radius, n_samples, fresh_noise)
        tables = [class_table(rows, target, classes, confidence) for rows in certified]
        if np.ndim(radius):
            tables = [pd.concat(tables, keys=list(radius), names=["radius"])]
        return CertifiedTable.of(tables[0], self.feature_scale_, self.fixed_features_)

    def worst_class_report(
        self, X: Any, y: Any, radius: Any, n_samples: int = 10_000, *, confidence: float = 0.95
    ) -> pd.DataFrame:
        """How the worst class compares with the whole, at each radius.

        Parameters
        ----------
        X, y, radius, n_samples
            As in :meth:`certified_accuracy`. Use rows that the model has not seen.
        confidence : float, default=0.95
            Of ``worst_class_lower``.

        Returns
        -------
        DataFrame
            A row for each radius: ``certified_accuracy`` overall; the ``worst_class`` and its
            ``worst_class_accuracy``; ``worst_class_lower``, below which no class's rate of right
            certificates lies in the population; and ``class_std``, the spread of the classes.
            Two columns do not depend on the radius: ``average_radius``, which counts a wrong
            label as 0, and ``spectral_error_bound``, the bound that the margin confusion matrix
            of these rows puts on every class's error in them.
        """
        _CONFIDENCE.check("confidence", confidence)
        rows, target, classes, asked = self._labelled(X, y, radius, n_samples)
        if absent := np.delete(classes, target).tolist():
            warn(
                f"y has no rows of the classes {absent[:20]}, so nothing is known of them and "
                "worst_class_lower is 0. Pass rows of every class."
            )
        selected, radii = self._certify(rows, n_samples, fresh_noise=False)
        radii = np.where(selected == target, radii, 0.0)
        tables = (class_table(reaches(radii, r), target, classes, confidence) for r in asked)
        summaries = [worst_class_summary(table, confidence) for table in tables]
        confusion = self._confusion(rows, target, np.ones(len(rows)), len(classes))
        table = pd.DataFrame(summaries, index=pd.Index(asked, name="radius")).assign(
            average_radius=radii.mean(), spectral_error_bound=confusion.worst_class_bound()
        )
        return CertifiedTable.of(table, self.feature_scale_, self.fixed_features_)

    @property
    def _noise(self) -> Noise:
        name, sigma = self._smoothing
        return NOISES[name](sigma)

    def _rows(self, X: Any, screening: str | None = None) -> Any:
        """``X`` as the voter reads it."""
        check_is_fitted(self, "encoder_")
        for name in ("n_samples", "n_jobs"):
            self._rules[name].check(name, getattr(self, name))
        at_fit = self._n_samples_at_fit
        if self._fairness is not None and self.n_samples != at_fit:
            raise ValueError(
                f"n_samples is {self.n_samples}, but the fairness bound was kept on predictions "
                f"with n_samples={at_fit}. Set it back, or fit again."
            )
        table = self._encode(X, self.encoder_, screening)
        if self._net is not None:
            return self._net.scored(table, X)
        check_columns(self.estimator_, X)
        X = as_container(X, self._container, table.encoder.names)
        return MovableRows.for_noise(X, table.encoder, self._movement)

    @property
    def _asks_estimator(self) -> bool:
        """Whether a vote runs code that is not ours."""
        return self._net is None or self._net.incumbent is not None

    @property
    def _has_only_votes(self) -> bool:
        return self._scores_are_shares or gives_only_votes(describe(self))

    def _check_base(self, rows: Any) -> None:
        """Refuse a base classifier that is not a function of one row, as every radius assumes."""
        if self._net is not None and not self._asks_estimator:
            return check_module(self._net, rows)
        if self._net is not None:
            rows = MovableRows.for_noise(rows.X, rows.encoder, self._movement)
        chosen = evenly_spaced(len(rows), 64, telling_rows(rows.X))
        chosen = np.resize(chosen, max(len(chosen), 64))
        noisy = rows.noisy(chosen, self._draws(self._movement).first(NoiseUse.TRAIN, len(chosen)))
        if (net := self._net) is not None:

            def logits(places: Indices) -> Floats:
                return net.predictions(net.encode(take_rows(noisy, places))).logits

            return require_row_wise(logits, len(chosen), "estimator", telling_rows(noisy))
        box = BlackBox(self.estimator_, self.estimator_, False, "probability")
        return box.check_row_wise(partial(take_rows, noisy), len(chosen))

    def _before_certifying(self, rows: Any) -> None:
        # Rows vote together, and these may show what the training rows did not, as by a blank cell.
        if not self._base_is_checked or (self._asks_estimator and len(rows) > 1):
            self._check_base(rows)
        warn_of_few_votes(self.n_samples)

    def _draws(self, movement: Movement, fresh_noise: bool = False) -> NoiseDraws:
        seed = np.random.default_rng().integers(2**63) if fresh_noise else self.seed_
        return NoiseDraws(self._noise, len(movement.columns), int(seed))

    @cpu_by_default()
    def _counter(self, fresh_noise: bool = False) -> VoteCounter:
        draws = self._draws(self._movement, fresh_noise)
        if self._net is None:
            return VoteCounter(EstimatorVoter(self.estimator_, self.classes_), draws)
        return VoteCounter(net_voter(self._net, self._movement, self._noise.sigma), draws)

    def _in_tasks(self, function: Any, *by_row: Any, **shared: Any) -> Array:
        return in_tasks(function, *by_row, n_jobs=self.n_jobs, verbose=self.verbose, **shared)

    def _counts(self, rows: Any) -> Counts:
        """Each row's ``n_samples`` votes, by class."""
        return self._in_tasks(self._counter().counts, rows, n_draws=self.n_samples)

    def _leads(self, counter: VoteCounter, rows: Any) -> Floats:
        kept = self.n_samples * len(self.classes_)
        return self._in_tasks(counter.leads, rows, n_draws=self.n_samples, kept_a_row=kept)

    def _certify(self, rows: Any, n_samples: int, fresh_noise: bool) -> tuple[Indices, Floats]:
        """The index of each row's class, and its radius."""
        largest_radius(n_samples, self.alpha, self._noise)
        self._before_certifying(rows)
        counter = self._counter(fresh_noise)
        selected, votes = self._in_tasks(counter.select_and_count, rows, n_draws=int(n_samples)).T
        return selected, certified_radius(votes, n_samples, self.alpha, self._noise)

    def _labelled(
        self, X: Any, y: Any, radius: Any, n_samples: int
    ) -> tuple[Any, Indices, Array, list[float]]:
        """The rows, their class indices, the classes (then any unseen at fit) and the radii."""
        asked = np.atleast_1d(one_or_more("radius", radius, number(0))).tolist()
        rows, labels = self._rows(X), read_labels(y)
        check_aligned(X=X, y=y)
        check_reachable(max(asked), n_samples, self.alpha, self._noise)
        classes, found = self.classes_, pd.unique(labels)
        CLASSES.check(len(found), "y")
        unseen = [label for label in found.tolist() if label not in classes.tolist()]
        if 0 < len(unseen) < len(found):  # if no label is known, they are the wrong labels
            classes = np.append(classes, unseen)
        return rows, class_indices(y, classes, whose="model's "), classes, asked

    def _certified(
        self, X: Any, y: Any, radius: Any, n_samples: int, fresh_noise: bool
    ) -> tuple[Mask, Indices, Array]:
        """Which rows are right and certified, as (radii, rows); their indices; the classes."""
        BOOLEAN.check("fresh_noise", fresh_noise)
        rows, target, classes, asked = self._labelled(X, y, radius, n_samples)
        if np.ndim(radius):
            selected, radii = self._certify(rows, n_samples, fresh_noise)
            certified = np.stack([(selected == target) & reaches(radii, r) for r in asked])
        else:
            self._before_certifying(rows)
            test = SequentialTest.plan(asked[0], int(n_samples), self.alpha, self._noise)
            passes = self._counter(fresh_noise).passes
            certified = self._in_tasks(passes, rows, target, test=test)[None]
        return certified, target, classes

    def _confusion(self, rows: Any, y: Indices, weight: Floats, n_classes: int) -> MarginConfusion:
        counts = np.pad(self._counts(rows), [(0, 0), (0, n_classes - len(self.classes_))])
        return MarginConfusion.measure(counts / self.n_samples, y, weight, self.margin)
