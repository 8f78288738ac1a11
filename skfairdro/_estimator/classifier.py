"""The base of the classifiers: labels in, decisions out."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax
from sklearn.base import ClassifierMixin

from skfairdro._data.labels import class_indices, find_classes, read_labels
from skfairdro._estimator.base import NetEstimator
from skfairdro._utils.types import Floats, Indices


def probabilities(logits: Floats) -> Floats:
    """One column a class, from one logit a row or one a class."""
    if logits.ndim == 1:
        return np.column_stack([expit(-logits), expit(logits)])
    return softmax(logits, axis=1)


def decide(logits: Floats, cut: float) -> Indices:
    """Class indices: 1 above the cut for two classes, or else the largest logit."""
    return (logits > cut).astype(np.intp) if logits.ndim == 1 else logits.argmax(axis=1)


class NetClassifier(ClassifierMixin, NetEstimator):
    """A ``NetEstimator`` whose targets are class labels."""

    classes_: NDArray[Any]

    @property
    def _n_classes(self) -> int:  # type: ignore[override]
        return len(self.classes_)

    @property
    def _n_outputs(self) -> int:  # type: ignore[override]
        return 1 if self._n_classes == 2 else self._n_classes

    def _encode_target(self, y: Any) -> Indices:
        labels = read_labels(y)
        if not hasattr(self, "classes_"):
            self.classes_ = find_classes(labels, y)
        return class_indices(labels, self.classes_)

    def _decide(self, logits: Floats) -> Indices:
        return decide(logits, self._cut)

    def predict(self, X: Any) -> NDArray[Any]:
        """The label of each row.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            Rows with the columns seen at ``fit``.

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        indices = self._decide(self._logits(self._encode(X)))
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
        return probabilities(self._logits(self._encode(X)))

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
        return self._logits(self._encode(X)) - self._cut
