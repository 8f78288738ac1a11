"""What a fair estimator has because its net may correct another ``estimator``."""

from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from skfairdro._estimator.attributes import declared
from skfairdro._estimator.base import NetEstimator
from skfairdro._estimator.wrapper import reading_like
from skfairdro._models.boosters import is_booster
from skfairdro._models.incumbent import visible_rows
from skfairdro._models.probe import check_columns
from skfairdro._utils.refusals import refuse
from skfairdro._utils.types import Floats


class CorrectingEstimator(NetEstimator):
    """A ``NetEstimator`` whose ``estimator``, unless it is None, is the incumbent."""

    estimator: Any
    estimator_ = declared("net.incumbent.estimator")

    def __sklearn_tags__(self) -> Any:
        return reading_like(super().__sklearn_tags__(), self.estimator)

    @property
    def _weights_classes(self) -> bool:
        return False

    @property
    def _fits_estimator(self) -> bool:
        frozen = isinstance(self.estimator, FrozenEstimator) or is_booster(self.estimator)
        return self.estimator is not None and not frozen

    def get_metadata_routing(self) -> Any:
        """This estimator's own requests, and those of an ``estimator`` that it fits.

        Returns
        -------
        sklearn.utils.metadata_routing.MetadataRequest or MetadataRouter
        """
        if not self._fits_estimator:
            return super().get_metadata_routing()
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        mapping = MethodMapping().add(caller="fit", callee="fit")
        return router.add(estimator=self.estimator, method_mapping=mapping)

    @available_if(lambda self: self.estimator is not None)
    def predict_risk(self, X: Any) -> Floats:
        """What ``estimator`` predicts before the correction, for pricing or triage.

        A corrected score is moved to close a gap, so it is not a risk. This one is not bounded.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            The rows as :meth:`predict` takes them.

        Returns
        -------
        ndarray of shape (n_samples, n_classes) or (n_samples,)
            The estimator's ``predict_proba`` in the order of ``classes_``, or else its
            ``decision_function``; for a regressor, its ``predict``. It is the ``decision_function``
            too if the estimator's own cut-off is kept and only that agrees with its ``predict``.
        """
        check_is_fitted(self, "estimator_")
        net = self._net
        assert net is not None and net.incumbent is not None
        self._encode(X, net.encoder)
        rows = visible_rows(X, net.encoder, net.incumbent.estimator)
        check_columns(net.incumbent.estimator, rows)
        return net.incumbent.for_risk.outputs(net.incumbent.as_read(rows))

    def _check_correctable(self, stream: bool) -> None:
        """Refuse the parameters that cannot go with ``estimator``."""
        if self._weights_classes:
            refuse("estimator", "class_weight")
        if callable(self.module):
            refuse("estimator", "your own module")
        if (stream or self.warm_start) and self._fits_estimator:
            refuse("estimator", "partial_fit" if stream else "warm_start=True")
