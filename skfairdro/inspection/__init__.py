"""Audits, scorecards and plots of fitted models."""

from skfairdro.inspection._audit import audit
from skfairdro.inspection._fairness_displays import FrontierDisplay, GroupRatesDisplay
from skfairdro.inspection._history_display import TrainingHistoryDisplay
from skfairdro.inspection._report import AuditReport
from skfairdro.inspection._robustness_displays import CertifiedAccuracyDisplay, ShiftCurveDisplay
from skfairdro.inspection._scorecard import scorecard

__all__ = [
    "AuditReport",
    "CertifiedAccuracyDisplay",
    "FrontierDisplay",
    "GroupRatesDisplay",
    "ShiftCurveDisplay",
    "TrainingHistoryDisplay",
    "audit",
    "scorecard",
]
