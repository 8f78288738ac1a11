"""Neural networks whose fairness and robustness are stated as numbers and then kept."""

from skfairdro._estimator.saving.old_paths import register_old_paths
from skfairdro._version import __version__
from skfairdro.export import to_onnx
from skfairdro.fairness import ConstrainedNNClassifier, ConstrainedNNRegressor
from skfairdro.inspection import audit
from skfairdro.smoothing import SmoothedClassifier
from skfairdro.wdro import WDROBoundEstimator, WDROBoundRegressor

register_old_paths()

__all__ = [
    "ConstrainedNNClassifier",
    "ConstrainedNNRegressor",
    "SmoothedClassifier",
    "WDROBoundEstimator",
    "WDROBoundRegressor",
    "__version__",
    "audit",
    "to_onnx",
]
