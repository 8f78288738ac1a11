"""The base of the classifiers: labels in, decisions out."""

from typing import Any

from sklearn.base import ClassifierMixin

from skfairdro._data.labels import class_indices, find_classes, read_labels
from skfairdro._estimator.attributes import declared
from skfairdro._estimator.base import NetEstimator
from skfairdro._utils.types import Array, Floats, Indices


class NetClassifier(ClassifierMixin, NetEstimator):
    """A ``NetEstimator`` whose targets are class labels."""

    gap_upper_bound_ = declared("result.gap_upper_bound")
    pos_label_ = declared("result.pos_label")
    threshold_ = declared("result.threshold")

    def _encode_target(self, y: Any) -> Indices:
        labels = read_labels(y, warn_of_shape=True)
        if self._classes is None:
            self.classes_ = find_classes(labels, y)
        return class_indices(labels, self.classes_, whose="model's ")

    def predict(self, X: Any) -> Array:
        """The label of each row.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            Rows with the columns seen at ``fit``.

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        indices = self._predictions(X).predicted
        return self.classes_[indices]

    def predict_proba(self, X: Any) -> Floats:
        """The probability of each class, in the order of ``classes_``.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            Rows with the columns seen at ``fit``.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
        """
        return self._predictions(X).proba

    def decision_function(self, X: Any) -> Floats:
        """The logits. For two classes they are measured from the model's cut-off.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            Rows with the columns seen at ``fit``.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            For two classes, positive exactly where ``predict`` gives ``classes_[1]``.
        """
        predictions = self._predictions(X)
        return predictions.logits - predictions.cut
