"""Training under a fairness bound."""

from skfairdro.fairness._classifier import ConstrainedNNClassifier
from skfairdro.fairness._regressor import ConstrainedNNRegressor

__all__ = ["ConstrainedNNClassifier", "ConstrainedNNRegressor"]
