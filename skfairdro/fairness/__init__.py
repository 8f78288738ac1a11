"""Training under a fairness bound."""

from skfairdro.fairness._classifier import ConstrainedNNClassifier

__all__ = ["ConstrainedNNClassifier"]
