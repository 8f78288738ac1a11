"""Proved brackets on loss, error and fairness when the data shifts."""

from skfairdro.wdro._certificate import Bracket, Certificate, Witness
from skfairdro.wdro._classifier import WDROBoundEstimator
from skfairdro.wdro._closed_forms import per_row_bracket, ridge_worst_case
from skfairdro.wdro._mix import MixCertificate, worst_case_mix
from skfairdro.wdro._radius import RadiusEstimate, estimate_radius, profile_radius
from skfairdro.wdro._regressor import WDROBoundRegressor

__all__ = [
    "Bracket",
    "Certificate",
    "MixCertificate",
    "RadiusEstimate",
    "WDROBoundEstimator",
    "WDROBoundRegressor",
    "Witness",
    "estimate_radius",
    "per_row_bracket",
    "profile_radius",
    "ridge_worst_case",
    "worst_case_mix",
]
