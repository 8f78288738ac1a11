"""The smoothed classifier, and how each kind of base classifier is fitted."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from skfairdro._data.containers import (
    as_container,
    container_of,
    evenly_spaced,
    indexable,
    take_rows,
)
from skfairdro._data.encoder import ColumnEncoder, EncodedTable
from skfairdro._data.labels import class_indices, class_weights
from skfairdro._data.movement import FEATURE_SCALE, MovableRows, Movement
from skfairdro._data.screening import unscreened
from skfairdro._estimator.prefixed import accepting_prefixed
from skfairdro._estimator.usefulness import warn_if_useless
from skfairdro._estimator.wrapper import Wrapped, estimator_rule
from skfairdro._models.net import FittedNet
from skfairdro._models.paths import type_columns
from skfairdro._models.probe import telling_rows
from skfairdro._models.stack import ModelStack, Role, describe
from skfairdro._models.verdict import FairnessResult
from skfairdro._training.extras import TrainingExtras, Vote
from skfairdro._training.state import TrainingMethod
from skfairdro._utils.refusals import refuse
from skfairdro._utils.types import Floats, Indices, LibraryModel
from skfairdro._utils.validation import (
    BOOLEAN,
    NONE,
    POSITIVE,
    Rule,
    check_sample_weight,
    instance,
    integer,
    number,
    options,
)
from skfairdro.metrics._criteria import resolve_criteria
from skfairdro.smoothing._certifier import Certifier
from skfairdro.smoothing._noise import NOISES, NoiseUse
from skfairdro.smoothing._statistics import ALPHA
from skfairdro.smoothing._training import (
    AdversarialTraining,
    CertifiedReweighting,
    EigenvaluePenalty,
    NoisyTraining,
)
from skfairdro.smoothing._voters import net_voter
from skfairdro.smoothing._voting import VoteCounter, in_tasks

_TRIAL_ROWS, _TRIAL_VOTES = 500, 25
# A new net first learns under plain noise: the adversary and the class weights need a net that
# already tells the classes apart.
_DELAY = 0.5
_N_JOBS = NONE | Rule("a non-zero integer", lambda n: isinstance(n, Integral) and n != 0)
_CLASS_WEIGHT = NONE | options("certified", "balanced") | instance(Mapping, "a dict by label")


@accepting_prefixed
@dataclass(repr=False, eq=False)
class SmoothedClassifier(Certifier):
    """A classifier that votes under noise, and certifies how far each row can move.

    The smoothed classifier gives the label that a base classifier gives most often when noise is
    added to the row. That label provably stays the same within a radius which :meth:`certify`
    measures, in the units of ``feature_scale``.

    Parameters
    ----------
    estimator : classifier, optional
        The base classifier, in place of the built-in net. It is cloned and fitted; in a
        ``FrozenEstimator`` it is used as it stands. A ``ConstrainedNNClassifier`` is trained
        under the noise, and its bound is kept on the smoothed predictions.
    sigma : float, default=0.25
        The standard deviation of the noise, in scaled units. Radii reach about ``3 * sigma``;
        more noise costs accuracy.
    noise : {"gaussian", "uniform"}, default="gaussian"
        Gaussian noise certifies l2 distance, uniform noise l1 distance.
    feature_scale : "auto", "std", dict or None, default="auto"
        The units of ``sigma`` and of every radius. For a built-in net that this fit trains,
        ``"auto"`` is each column's standard deviation without its outliers. For your own module or
        any other model it is None: the units of X. ``"std"`` is the plain standard deviation. A
        dict such as ``{"AGEP": 5, "WKHP": 10}`` gives those units, and no other column moves.
        Categorical columns and missing cells never move.
    n_samples : int, default=1000
        Votes a row in :meth:`predict` and its scores. Radii are about the winner of unlimited
        votes, which ``predict`` finds the more surely, the more it has.
    alpha : float, default=0.001
        The most probability with which a row's certificate is wrong.
    eigenvalue_penalty : float, default=0.0
        The weight of the top singular value of the margin confusion matrix in the loss [2]_.
        1 is a usual value.
    margin : float, default=0.1
        The lead, in shares of the votes, that a row's class needs not to count in that matrix.
    n_confusion_samples : int, default=100
        Votes a row for that matrix during training.
    class_weight : "certified", "balanced" or dict, optional
        ``"certified"`` shifts weight, during training, to the classes with the most rows that
        are not certified at ``target_radius``. With ``adversarial=True`` it is the recommended
        way to lift the worst class.
    adversarial : bool, default=False
        Train on rows moved against the smoothed net, by up to ``target_radius`` [3]_.
    target_radius : float, optional
        The radius that those two options train for; by default ``sigma``.
    noisy_copies : int, default=0
        Fit a foreign ``estimator`` on so many noisy copies of each row, in place of the rows.
        It then copes better with the noise.
    hidden_layer_sizes : tuple of int or "auto", default="auto"
        The widths of the built-in net; ``()`` is a linear model.
    module : {"auto", "mlp", "curves", "resnet", "transformer"} or torch module, default="auto"
        ``"auto"`` is ``"mlp"``. A module is copied with its weights and fine-tuned, or with
        ``max_epochs=0`` only certified. It receives numeric columns unscaled. A class is built at
        ``fit``, with the ``module__*`` parameters.
    categorical_features : "from_dtype" or list, default="from_dtype"
        Columns to treat as categorical, beside those of category or text type.
    handle_unknown : {"warn", "error", "ignore"}, default="warn"
        For a level that ``fit`` did not see, or a missing value in a column that had none.
        ``"warn"`` names a column in which most rows are so, and ``"error"`` refuses any such row.
    max_epochs : int or "auto", default="auto"
        Passes over the rows. ``"auto"`` follows the numbers of rows and classes.
    batch_size : int or "auto", default="auto"
        Rows a step.
    learning_rate : float or "auto", default="auto"
        The peak of the one-cycle schedule.
    weight_decay : float, default=0.1
        AdamW's decay.
    shrinkage : float, default=1.0
        Scales a penalty on a built-in net's squared weights.
    optimizer : class, optional
    callbacks : list, optional
        As in :class:`ConstrainedNNClassifier`, with ``optimizer__*`` and ``callbacks__name__*``.
    device : str or torch.device, default="cpu"
        Where the net trains and votes.
    warm_start : bool, default=False
        Let ``fit`` fine-tune the last fit's net.
    checkpoint : path, optional
        A folder to save to after each epoch. The same fit, run again, resumes from there.
    n_jobs : int, optional
        joblib workers for voting. The results do not depend on it.
    random_state : int or numpy generator, optional
        Seeds the weights, the order of the rows and all noise, and an ``estimator`` that has no
        seed of its own.
    verbose : int, default=0
        Show progress bars.

    Attributes
    ----------
    feature_scale_ : dict
        The columns that move, each with the raw size of one scaled unit.
    fixed_features_ : list
        The other columns. No change to them is certified.
    confusion_matrix_ : DataFrame
        With ``eigenvalue_penalty``, the margin confusion matrix of the training rows: the share
        of each true class (columns) that fails against each rival (rows).
    worst_class_error_bound_ : float
        Its top singular value times the root of the number of classes. No class has a larger
        margin error on the training rows.
    gap_, feasible_, groups_, coverage_, gap_upper_bound_, threshold_, pos_label_, \
cross_fitted_gap_, cross_fitted_interval_
        With a ``ConstrainedNNClassifier`` that is not frozen: as there, for this estimator's
        :meth:`predict`.
    estimator_ : classifier
        The fitted ``estimator``, if one was given.
    classes_ : ndarray
        The labels.
    module_ : torch.nn.Module
        The base net, unless the estimator is foreign.
    history_ : DataFrame
        A row for each epoch of the net; with ``eigenvalue_penalty`` it has the
        ``top_singular_value`` that the epoch trained against.
    n_iter_ : int
        The epochs of the last call to ``fit``.
    n_features_in_ : int
        The number of columns of X.
    feature_names_in_ : ndarray
        Their names, if X had any.

    See Also
    --------
    skfairdro.metrics.worst_class_scorer : Select models by their worst class.

    Notes
    -----
    After a transformer in a ``Pipeline``, radii are in the units of its output, and one-hot
    columns move like any others unless ``feature_scale`` leaves them out. To certify raw columns,
    pass the pipeline as ``estimator``.

    References
    ----------
    .. [1] Cohen, Rosenfeld and Kolter, "Certified Adversarial Robustness via Randomized
       Smoothing", arXiv:1902.02918.
    .. [2] Principal eigenvalue regularization, arXiv:2503.17172.
    .. [3] Salman et al., "Provably Robust Deep Learning via Adversarially Trained Smoothed
       Classifiers", arXiv:1906.04584.

    Examples
    --------
    >>> from skfairdro import SmoothedClassifier
    >>> from skfairdro.datasets import load_acs_income
    >>> acs = load_acs_income("OK")
    >>> model = SmoothedClassifier(sigma=0.5, feature_scale={"AGEP": 5, "WKHP": 10}, random_state=0)
    >>> model = model.fit(acs.data[:3000], acs.target[:3000])
    >>> list(model.certify(acs.data[-5:], by_column=True))
    ['label', 'radius', 'abstained', 'radius_AGEP', 'radius_WKHP']
    >>> model.certified_accuracy(acs.data[-500:], acs.target[-500:], radius=0.4) > 0.6
    True
    """

    estimator: LibraryModel | None = None
    sigma: float = 0.25
    _: KW_ONLY
    noise: str = "gaussian"
    feature_scale: Any = "auto"
    n_samples: int = 1000
    alpha: float = 0.001
    eigenvalue_penalty: float = 0.0
    margin: float = 0.1
    n_confusion_samples: int = 100
    class_weight: Any = None
    adversarial: bool = False
    target_radius: float | None = None
    noisy_copies: int = 0
    n_jobs: int | None = None

    __metadata_request__fit: ClassVar = {"sensitive_features": True}
    _move_size = "sigma"
    _rules: ClassVar[dict[str, Rule]] = {
        "estimator": estimator_rule("classifier"),
        "sigma": POSITIVE,
        "noise": options(*NOISES),
        "feature_scale": FEATURE_SCALE,
        "n_samples": integer(1),
        "alpha": ALPHA,
        "eigenvalue_penalty": number(0),
        "margin": number(0, 1),
        "n_confusion_samples": integer(1),
        "class_weight": _CLASS_WEIGHT,
        "adversarial": BOOLEAN,
        "target_radius": NONE | POSITIVE,
        "noisy_copies": integer(0),
        "n_jobs": _N_JOBS,
    }

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        sensitive_features: Any = None,
        **fit_params: Any,
    ) -> Self:
        """Train the base classifier, a net under fresh noise at every step.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            Raw columns: a net needs no scaling or encoding, and values may be missing.
        y : array-like of shape (n_samples,)
            The labels.
        sample_weight : array-like of shape (n_samples,), optional
            Weights the loss, and the rates of a fair ``estimator``.
        sensitive_features : array-like of shape (n_samples,) or (n_samples, n_columns), optional
            Passed on to an ``estimator`` that takes it, and otherwise unused.
        **fit_params : dict
            For the ``fit`` of ``estimator``. Under metadata routing it gets what it has requested,
            and the arguments above unless it has declined them.

        Returns
        -------
        self
        """
        with self._fitting(resume=self.warm_start):
            if self._wrapped is Wrapped.OUR_NET:
                self._refuse_criteria_on_probabilities()
            with suppress(AttributeError):  # those of a warm start
                del self.confusion_matrix_, self.worst_class_error_bound_
            self.__dict__.pop("_scores_are_shares", None)
            self._smoothing = self.noise, float(self.sigma)
            self._n_samples_at_fit, self._container = self.n_samples, container_of(X)
            own = {"sample_weight": sample_weight, "sensitive_features": sensitive_features}
            target, weight = self._fit_wrapped(X, y, own | fit_params)
            self._movement = Movement.resolve(self.encoder_, self._scale)
            with unscreened():
                self._check_fit(X, target, weight)
            if self.eigenvalue_penalty:
                self._record_confusion(X, target, weight)
        return self

    def _refuse_criteria_on_probabilities(self) -> None:
        constraint = ModelStack.of(self, fitted=False).request.constraint
        for criterion in [] if constraint is None else resolve_criteria(constraint):
            if not criterion.on_decisions:
                refuse("smoothing", "this constraint", criterion.name)

    def _check_fit(self, X: Any, target: Indices, weight: Floats) -> None:
        """Refuse a base that is no function of one row, and warn of a vote that is of no use."""
        X, chosen = indexable(X), evenly_spaced(len(target), _TRIAL_ROWS)
        telling = telling_rows(X) if self._asks_estimator else ()
        tried = evenly_spaced(len(target), _TRIAL_ROWS, telling)
        self._check_base(self._rows(take_rows(X, tried), "ignore"))
        self._base_is_checked = True
        if self._wrapped is not Wrapped.OUR_NET and weight[chosen].any():  # which says so itself
            rows = self._rows(take_rows(X, chosen), "ignore")
            votes = self._counter().plurality(rows, min(self.n_samples, _TRIAL_VOTES))
            classes, causes = self.classes_.tolist(), self._causes(self.encoder_)
            causes = self._training_causes(self._net) + causes
            on_purpose = self._weights_classes or self.estimator is not None
            rows = votes, target[chosen], weight[chosen]
            remedy = "set class_weight" * (self._wrapped is not Wrapped.FROZEN)
            warn_if_useless(*rows, classes, causes, on_purpose, remedy)

    def _has_effect(self) -> dict[str, bool]:
        for_net = ("eigenvalue_penalty", "adversarial", "target_radius")
        effect = super()._has_effect() | dict.fromkeys(for_net, self._trains_net)
        effect["noisy_copies"] = self._wrapped is Wrapped.FOREIGN
        weighted = self._wrapped in (Wrapped.NOTHING, Wrapped.FOREIGN)
        effect["class_weight"] = self._trains_net if self.class_weight == "certified" else weighted
        if self._wrapped is Wrapped.FROZEN:
            effect["categorical_features"] = describe(self._given.estimator).role is not Role.NET
        return effect

    @property
    def _weights_classes(self) -> bool:
        return bool(self.eigenvalue_penalty) or self.class_weight is not None

    def _extras(self, table: Any) -> TrainingExtras:
        vote = Vote(self._vote_with, partial(self._vote_with, scores=True))
        return TrainingExtras(
            self._methods, self._rescale, vote, self._causes, self._weights_classes, robust=True
        )

    def _vote_with(self, net: FittedNet, table: EncodedTable, scores: bool = False) -> Any:
        """Our decisions, or scores for them, with a net that a fair ``estimator`` is fitting."""
        movement, n_draws = Movement.resolve(net.encoder, self._scale), self.n_samples
        voter, draws = net_voter(net, movement, self._noise.sigma), self._draws(movement)
        vote = partial(in_tasks, n_draws=n_draws, n_jobs=self.n_jobs)
        if not scores:
            return vote(VoteCounter(voter, draws).plurality, table)
        if net.n_classes == 2:
            return vote(voter.deciding_logit, table, noise_draws=draws, kept_a_row=n_draws)
        return np.log((vote(VoteCounter(voter, draws).counts, table) + 0.5) / n_draws)

    def _rescale(self, encoder: ColumnEncoder) -> ColumnEncoder:
        """Scale each column by its spread with the noise, which may dwarf its own."""
        movement, scale = Movement.resolve(encoder, self._scale), encoder.scale.copy()
        spread = np.hypot(encoder.clipped_std[movement.columns], self._noise.sigma * movement.scale)
        scale[movement.columns] = np.maximum(scale[movement.columns], spread)
        return replace(encoder, scale=scale)

    def _methods(self, net: FittedNet, epochs_before: int) -> list[TrainingMethod]:
        noise, movement = self._noise, Movement.resolve(net.encoder, self._scale)
        radius = self.target_radius or noise.sigma
        delay = _DELAY if net.architecture.built_in and not epochs_before else 0.0
        methods: list[TrainingMethod] = [NoisyTraining(noise, movement, epochs_before)]
        if self.adversarial:
            methods = [AdversarialTraining(noise, movement, epochs_before, radius, delay)]
        if self.class_weight == "certified":
            methods.append(CertifiedReweighting(noise, movement, radius, delay))
        if strength := self.eigenvalue_penalty:
            # At most 1 for each class. The penalty would otherwise cancel the user's weights.
            if isinstance(class_weight := self._net_owner.class_weight, Mapping):
                weights = np.array([class_weight.get(label, 1) for label in net.labels])
                strength = strength * (weights / weights.max())
            penalty = strength, self.margin, self.n_confusion_samples
            methods.append(EigenvaluePenalty(noise, movement, *penalty))
        return methods

    def _train_own_net(
        self, net: FittedNet, table: EncodedTable, y: Any, weight: Floats, extras: TrainingExtras
    ) -> None:
        if self.class_weight != "certified":
            weight = class_weights(self.class_weight, self.classes_, y, weight)
        super()._train_own_net(net, table, y, weight, extras)

    def _adopt(self, net: FittedNet | None, result: FairnessResult | None) -> None:
        """The vote is that of this very net, whatever becomes of ``estimator_``."""
        self._net, self._fairness = net, result

    def _use_frozen(self, X: Any) -> None:
        inner = self.estimator_.estimator
        if (info := describe(inner)).role is Role.NET:
            self._adopt(info.net, None)
            for name in ("history_", "n_iter_", "n_features_in_", "feature_names_in_"):
                with suppress(AttributeError):
                    delattr(self, name)
                if hasattr(inner, name):
                    setattr(self, name, getattr(inner, name))
            self._encode(X, self.encoder_, "ignore")
            return
        names = getattr(inner, "feature_names_in_", None)
        if names is not None and self._container == "array":
            X, self._container = as_container(X, "pandas", names), "pandas"
        super()._use_frozen(X)

    def _fit_foreign(self, X: Any, y: Any, metadata: Mapping[str, Any]) -> LibraryModel:
        target = class_indices(y, self.classes_)
        labels = self.classes_[target]
        if self.class_weight is not None:
            weight = check_sample_weight(metadata["sample_weight"], len(target))
            weight = class_weights(self.class_weight, self.classes_, target, weight)
            metadata = {**metadata, "sample_weight": weight / weight.mean()}
        if not self.noisy_copies:
            return super()._fit_foreign(X, labels, metadata)
        model = self._clone_estimator()
        if any(isinstance(part, BaseEstimator) for part in model.get_params().values()):
            # Only a fitted composite shows which columns it reads as categories.
            model = super()._fit_foreign(X, labels, metadata)
        encoder = type_columns(model, X, self.categorical_features)
        movement = Movement.resolve(encoder, self._scale)
        copies = np.tile(np.arange(len(target)), self.noisy_copies)
        draws = self._draws(movement).first(NoiseUse.TRAIN, len(copies))
        X = MovableRows.for_noise(X, encoder, movement).noisy(copies, draws)
        by_row = {
            k: take_rows(v, copies)
            for k, v in metadata.items()
            if np.shape(v)[:1] == target.shape or isinstance(v, Mapping)
        }
        return super()._fit_foreign(X, labels[copies], {**metadata, **by_row})

    def _record_confusion(self, X: Any, target: Indices, weight: Floats) -> None:
        confusion = self._confusion(self._rows(X, "ignore"), target, weight, len(self.classes_))
        self.confusion_matrix_ = pd.DataFrame(
            confusion.matrix, index=self.classes_, columns=self.classes_
        )
        self.worst_class_error_bound_ = confusion.worst_class_bound()
