"""Fairness criteria, gaps and rates by group, and scorers for model selection."""

from skfairdro.metrics._criteria import (
    Criterion,
    DemographicParity,
    DisparateImpact,
    EqualizedOdds,
    EqualOpportunity,
    ErrorParity,
    LossParity,
    MeanCriterion,
    PredictiveEquality,
    PredictiveParity,
    Rate,
    RateCriterion,
    Wasserstein,
)

__all__ = [
    "Criterion",
    "DemographicParity",
    "DisparateImpact",
    "EqualOpportunity",
    "EqualizedOdds",
    "ErrorParity",
    "LossParity",
    "MeanCriterion",
    "PredictiveEquality",
    "PredictiveParity",
    "Rate",
    "RateCriterion",
    "Wasserstein",
]
