"""Audits, reasons, scorecards and plots of fitted models."""

from skfairdro.inspection._audit.report import AuditReport
from skfairdro.inspection._audit.run import audit
from skfairdro.inspection._explain.reasons import contributions, reason_codes
from skfairdro.inspection._explain.scorecard import scorecard
from skfairdro.inspection._plot.curves import CurvesDisplay
from skfairdro.inspection._plot.fairness import FrontierDisplay, GroupRatesDisplay
from skfairdro.inspection._plot.history import TrainingHistoryDisplay
from skfairdro.inspection._plot.reasons import ReasonsDisplay
from skfairdro.inspection._plot.robustness import (
    CertifiedAccuracyDisplay,
    MixCurveDisplay,
    ShiftCurveDisplay,
)

__all__ = [
    "AuditReport",
    "CertifiedAccuracyDisplay",
    "CurvesDisplay",
    "FrontierDisplay",
    "GroupRatesDisplay",
    "MixCurveDisplay",
    "ReasonsDisplay",
    "ShiftCurveDisplay",
    "TrainingHistoryDisplay",
    "audit",
    "contributions",
    "reason_codes",
    "scorecard",
]
