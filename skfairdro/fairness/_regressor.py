"""The regressor that trains under a fairness bound."""

from dataclasses import dataclass
from typing import Any, Self

from sklearn.base import RegressorMixin

from skfairdro._data.groups.arguments import GroupData
from skfairdro._data.labels import read_numbers
from skfairdro._estimator.inputs import changed_since_fit
from skfairdro._estimator.prefixed import accepting_prefixed
from skfairdro._models.predictions import Link
from skfairdro._training.extras import TrainingExtras
from skfairdro._training.losses import HalfDeviance, Loss
from skfairdro._utils.types import Floats
from skfairdro.fairness._base import FairEstimator
from skfairdro.metrics._regression import DEFAULT_POWER, check_targets, loss_power


@accepting_prefixed
@dataclass(repr=False, eq=False, kw_only=True)
class ConstrainedNNRegressor(RegressorMixin, FairEstimator):
    """A neural regressor whose fairness gap is meant to stay within ``bound`` for new people.

    The gap is measured on the output of ``predict``: exactly on the rows that ``fit`` received,
    and as an estimate for new rows.
    Predictions are deterministic and need no sensitive attribute. If the bound is missed,
    ``feasible_`` is False and a warning gives the figures.

    Parameters
    ----------
    constraint : str, Criterion, list of these or None, default="auto"
        What must be alike between groups: ``"mean_parity"``, the mean prediction;
        ``"residual_parity"``, the mean of the prediction minus the target; ``"loss_parity"``, the
        mean squared error or deviance; or ``"wasserstein"``, the distribution of the predictions.
        ``"auto"`` is mean parity, and None trains without a bound.
    bound : float, list of float, dict or "auto", default="auto"
        The largest gap allowed, in the units of y, or for ``"loss_parity"`` in those of the loss.
        ``"auto"`` is 0.05. If a bound or a criterion is set, a fit without groups is refused.
        One for all criteria, or one each. A dict by sensitive column bounds each of those
        attributes on its own.
    loss : {"squared_error", "poisson", "tweedie"}, default="squared_error"
        The last two are for counts and for amounts that are often zero. They need targets of at
        least zero, and give positive predictions.
    power : float, default=1.5
        The power of the ``"tweedie"`` loss, between 1 and 2.
    reference_group : label or dict, optional
        Compare each other group with this one alone, and count only being worse off. That needs
        ``"loss_parity"``, or a criterion with a direction, such as
        ``MeanParity(higher_is_better=False)`` for a price.
    monotonic_cst : dict or array-like, optional
        For each numeric column, by name or in the order of X: 1 if the prediction may only rise
        with it, -1 if it may only fall, and 0 if it is free. By default a correction keeps the
        constraints of its ``estimator``.
    module : {"auto", "curves", "mlp", "resnet", "transformer"} or torch module, default="auto"
        As in :class:`ConstrainedNNClassifier`. Your own module returns one number a row: the
        standardised prediction, or under the other losses the logarithm of the prediction over
        the mean of y.
    margin, estimator, cv, solver, repair, sensitive_columns, missing_groups, min_group_size, \
subgroup_depth, hidden_layer_sizes, categorical_features, handle_unknown, max_epochs, batch_size, \
learning_rate, weight_decay, shrinkage, optimizer, callbacks, device, warm_start, checkpoint, \
random_state, verbose
        As in :class:`ConstrainedNNClassifier`. ``estimator`` is a regressor.

    Attributes
    ----------
    gap_ : float, ndarray, Series or DataFrame
        The gap on the training rows, one for each criterion of a list. Attributes that are bounded
        on their own have a row each. With ``sensitive_proba`` it is an estimate.
    feasible_ : bool
        Whether every bound is met.
    coverage_ : shaped like ``gap_``
        The share of rows that count towards each gap.
    groups_ : DataFrame
        A row for each group: its ``count``, whether it ``counted``, and its ``mean_prediction``,
        ``mean_residual`` and ``mean_loss``.
    cross_fitted_gap_, cross_fitted_interval_, estimator_, monotone_, module_, history_, \
n_iter_, n_features_in_, feature_names_in_
        As in :class:`ConstrainedNNClassifier`. The history is of the loss on the scaled targets.

    See Also
    --------
    skfairdro.metrics.fairness_gap : The same gap, for any predictions.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from skfairdro import ConstrainedNNRegressor
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    >>> model = ConstrainedNNRegressor(bound=2, sensitive_columns="sex", random_state=0).fit(X, y)
    >>> model.feasible_, model.gap_ <= 2
    (True, True)
    """

    loss: str = "squared_error"
    power: float = DEFAULT_POWER

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss != "squared_error"
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        sensitive_features: Any = None,
        *,
        control_features: Any = None,
        sensitive_proba: Any = None,
        groups: Any = None,
        **fit_params: Any,
    ) -> Self:
        """Train under the bound.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            Raw columns: no scaling or encoding is needed, and values may be missing.
        y : array-like of shape (n_samples,)
            The targets, in their own units.
        sample_weight : array-like of shape (n_samples,), optional
            Weights both the loss and the gap, as an insurance policy's exposure does.
        sensitive_features, control_features, sensitive_proba, groups : optional
            As in :meth:`ConstrainedNNClassifier.fit`.
        **fit_params
            For each fit of ``estimator``, likewise.

        Returns
        -------
        self
        """
        data = GroupData(sensitive_features, control_features, sensitive_proba, groups)
        self._fit(X, y, TrainingExtras(), sample_weight, *data, **fit_params)
        return self

    def partial_fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        sensitive_features: Any = None,
        *,
        control_features: Any = None,
        sensitive_proba: Any = None,
        groups: Any = None,
    ) -> Self:
        """Make one pass over a chunk, as :meth:`ConstrainedNNClassifier.partial_fit` does.

        Parameters
        ----------
        X, y, sample_weight, sensitive_features, control_features, sensitive_proba, groups
            As in :meth:`fit`. The first chunk fixes the scale of y.

        Returns
        -------
        self
        """
        with self._fitting(resume=True):
            data = GroupData(sensitive_features, control_features, sensitive_proba, groups)
            self._fit_chunk(X, y, sample_weight, data)
        return self

    def predict(self, X: Any) -> Floats:
        """The prediction for each row.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            Rows with the columns seen at ``fit``.

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        return self._predictions(X).predicted

    @property
    def _power(self) -> float:
        return loss_power(self.loss, self.power)

    def _encode_target(self, y: Any) -> Floats:
        if self._net is not None and self._net.link.power != self._power:
            raise changed_since_fit("loss or power")
        check_targets(values := read_numbers(y), self._power, "y")
        return values

    def _loss(self) -> Loss:
        return HalfDeviance(self._power)

    def _link(self, y: Any, weight: Floats) -> Link:
        if self._power and not weight @ y > 0:
            raise ValueError(f"loss={self.loss!r} needs some target above zero, and y has none.")
        return Link.fitted(y, weight, self._power)
