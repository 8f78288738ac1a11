"""Audits, reasons, scorecards and plots of fitted models."""

from skfairdro.inspection._audit.report import AuditReport
from skfairdro.inspection._audit.run import audit
from skfairdro.inspection._explain.gaps import gap_contributions
from skfairdro.inspection._explain.reasons import contributions, reason_codes
from skfairdro.inspection._explain.scorecard import scorecard
from skfairdro.inspection._plot.curves import CurvesDisplay
from skfairdro.inspection._plot.fairness import FrontierDisplay, GroupRatesDisplay
from skfairdro.inspection._plot.history import TrainingHistoryDisplay
from skfairdro.inspection._plot.reasons import GapContributionsDisplay, ReasonsDisplay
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
    "GapContributionsDisplay",
    "GroupRatesDisplay",
    "MixCurveDisplay",
    "ReasonsDisplay",
    "ShiftCurveDisplay",
    "TrainingHistoryDisplay",
    "audit",
    "contributions",
    "gap_contributions",
    "reason_codes",
    "scorecard",
]
