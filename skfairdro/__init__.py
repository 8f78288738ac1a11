"""Neural networks whose fairness and robustness are stated as numbers and then kept."""

from skfairdro._version import __version__
from skfairdro.fairness import ConstrainedNNClassifier

__all__ = ["ConstrainedNNClassifier", "__version__"]
