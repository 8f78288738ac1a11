"""The topics of a report, one to a file, in the order of their findings and of their blocks."""

from skfairdro.inspection._audit.sections import (
    baseline,
    calibration,
    drift,
    flips,
    gaps,
    groups,
    guarantee,
    mix,
    monotone,
    overview,
    performance,
    reasons,
    robustness,
    scorecard,
    subgroups,
    verdicts,
)

SECTIONS = [
    overview.SECTION,
    verdicts.SECTION,
    performance.SECTION,
    groups.SECTION,
    gaps.SECTION,
    baseline.SECTION,
    subgroups.SECTION,
    calibration.SECTION,
    reasons.SECTION,
    monotone.SECTION,
    drift.SECTION,
    flips.SECTION,
    mix.SECTION,
    robustness.SECTION,
    scorecard.SECTION,
    guarantee.SECTION,
]
