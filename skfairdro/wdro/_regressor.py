"""The regressor that brackets its loss under a shift."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin

from skfairdro._data.encoder import EncodedTable
from skfairdro._data.labels import read_numbers
from skfairdro._estimator.prefixed import accepting_prefixed
from skfairdro._estimator.wrapper import estimator_rule
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import Link
from skfairdro._training.extras import TrainingExtras
from skfairdro._utils.types import Floats
from skfairdro._utils.validation import Rule, options
from skfairdro.networks._architecture import BuiltIn
from skfairdro.wdro._base import RobustEstimator
from skfairdro.wdro._brackets import loss_brackets
from skfairdro.wdro._certificate import Certificate


@accepting_prefixed
@dataclass(repr=False, eq=False, kw_only=True)
class WDROBoundRegressor(RegressorMixin, RobustEstimator):
    """A regressor with a proved bracket on its loss when the data shifts.

    The shifts are all distributions within a Wasserstein distance ``radius`` of the rows given.
    The lower end of the bracket is attained by a shifted data set, and the upper end is proved.
    For a linear model the two meet, with squared error at order 2 and absolute error at any.

    Parameters
    ----------
    estimator : regressor, optional
        A model to work on in place of the built-in net. It is cloned and fitted, or in a
        ``FrozenEstimator`` used as it stands. The same kinds of model are certified as by
        :class:`WDROBoundEstimator`.
    radius : float, default=0.01
        How far the rows may move, in the units of ``feature_scale``.
    order : float, default=2
        The radius bounds this power mean of the distances; ``inf`` lets every row move by the
        radius. Below 2, the worst squared error is infinite.
    norm : {1, 2, inf}, default=2
        How one row's move is measured.
    label_cost : float, default=inf
        The distance that a change of one in the target counts as. By default targets stay.
    feature_scale : "auto", "std", dict or None, default="auto"
        The raw change that counts as a distance of one, as in :class:`WDROBoundEstimator`.
    category_cost, feature_range, feature_direction : optional
        As in :class:`WDROBoundEstimator`.
    loss : {"squared_error", "absolute_error"}, default="squared_error"
        In the units of y, which needs no scaling.
    training : {"auto", "lipschitz", "gradient", "adversarial"} or None, default="auto"
        As in :class:`WDROBoundEstimator`.
    hidden_layer_sizes : tuple of int or "auto", default="auto"
        The widths of the hidden layers. ``()`` is a linear model, which the Lipschitz penalty
        trains to the optimum of its bound, without ``weight_decay``.
    module : {"auto", "mlp", "curves", "resnet", "transformer"} or torch module, default="auto"
        ``"auto"`` is ``"mlp"``. Your own module is copied with its weights and receives numeric
        columns unscaled. With ``max_epochs=0`` it is only certified. A class is built at ``fit``,
        with the ``module__*`` parameters.
    categorical_features : "from_dtype" or list, default="from_dtype"
        Category and text columns are categorical; list names or positions to add others.
    handle_unknown : {"warn", "error", "ignore"}, default="warn"
        For a level that ``fit`` did not see, or a missing value in a column that had none.
        ``"warn"`` names a column in which most rows are so, and ``"error"`` refuses any such row.
    max_epochs, batch_size, learning_rate : number or "auto", default="auto"
    weight_decay : float, default=0.1
    shrinkage : float, default=1.0
    optimizer : class, optional
    callbacks : list, optional
    device : str or torch.device, default="cpu"
    warm_start : bool, default=False
    checkpoint : path, optional
    random_state : int or numpy generator, optional
    verbose : int, default=0
        These train the net, as in :class:`~skfairdro.ConstrainedNNClassifier`.

    Attributes
    ----------
    empirical_loss_ : float
        The mean loss on the training rows.
    lower_bound_, upper_bound_ : float
        The worst mean loss over the ball around the training rows lies between these. They come
        from a short search; :meth:`certify` narrows them.
    reason_ : str or None
        Why ``upper_bound_`` is infinite, if it is.
    training_ : str or None
        The method that ``training`` resolved to.
    feature_scale_ : dict
        For each column that moves, the raw change that counts as a distance of one.
    fixed_features_ : list
        The columns that never move.
    estimator_ : estimator
        The fitted ``estimator``, if one was given.
    module_, history_, n_iter_
        The trained net, a row for each epoch, and their number. A built-in net's history is
        in standard deviations of y; its outputs are in the units of y.
    n_features_in_ : int
    feature_names_in_ : ndarray

    See Also
    --------
    WDROBoundEstimator : The same for class labels, with error rates and fairness gaps.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from skfairdro import WDROBoundRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = WDROBoundRegressor(radius=0.1, feature_scale="std", hidden_layer_sizes=()).fit(X, y)
    >>> round(model.empirical_loss_), round(model.lower_bound_), round(model.upper_bound_)
    (2903, 3312, 3312)
    """

    order: float = 2
    loss: str = "squared_error"

    _rules: ClassVar[dict[str, Rule]] = {
        "estimator": estimator_rule("regressor"),
        "loss": options("squared_error", "absolute_error"),
    }

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **fit_params: Any) -> Self:
        """Train, and bracket the worst loss around the training rows.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
        sample_weight : array-like of shape (n_samples,), optional
            Weights the loss, and the rows at the centre of the ball.
        **fit_params : dict
            For the ``fit`` of ``estimator``. Under metadata routing it gets what it has requested,
            and the arguments above unless it has declined them.

        Returns
        -------
        self
        """
        return self._fit_and_bound(X, y, {"sample_weight": sample_weight, **fit_params})

    def certify(
        self,
        X: Any,
        y: Any,
        radius: Any = None,
        *,
        sample_weight: Any = None,
        method: str = "auto",
        max_splits: int | None = None,
    ) -> Certificate:
        """Bracket the worst loss in a ball around these rows.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
        radius : float or list of float, optional
            By default the estimator's. A list gives a curve.
        sample_weight : array-like of shape (n_samples,), optional
        method : {"auto", "product", "fast", "tuned", "exact"}, default="auto"
        max_splits : int, optional
            As in :meth:`WDROBoundEstimator.certify`.

        Returns
        -------
        Certificate
            With ``loss``; ``error`` and ``gap`` are None.
        """
        with self._proving():
            sample, balls = self._read_sample(X, y, radius, sample_weight, method, max_splits)
            losses = loss_brackets(sample, balls, thorough=True)
        return self._certificate(sample, radius, {"loss": losses})

    def predict(self, X: Any) -> Floats:
        """The prediction for each row of ``X``."""
        if self._inner is not None:
            return np.ravel(self._ask_estimator("predict", X))
        return self._predictions(X).predicted

    def _encode_target(self, y: Any) -> Floats:
        return read_numbers(y)

    def _train_own_net(
        self, net: FittedNet, table: EncodedTable, y: Any, weight: Floats, extras: TrainingExtras
    ) -> None:
        """Train a built-in net on the standardised target, then fold that into its last layer."""
        if not isinstance(architecture := net.architecture, BuiltIn):
            return super()._train_own_net(net, table, y, weight, extras)
        link = Link.fitted(y, weight, 0.0)
        if self._net is not None:  # a warm start
            architecture.scale_output(1 / link.scale, -link.center / link.scale)
        super()._train_own_net(replace(net, link=link), table, y, weight, extras)
        architecture.scale_output(link.scale, link.center)
