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
    MeanParity,
    PredictiveEquality,
    PredictiveParity,
    Rate,
    RateCriterion,
    ResidualParity,
    Wasserstein,
)
from skfairdro.metrics._gaps import fairness_gap, group_rates
from skfairdro.metrics._pairwise import independence, separation, sufficiency, wasserstein_distance
from skfairdro.metrics._scorers import fairness_scorer, mix_scorer, wdro_scorer, worst_class_scorer
from skfairdro.metrics._subgroups import worst_subgroups

__all__ = [
    "Criterion",
    "DemographicParity",
    "DisparateImpact",
    "EqualOpportunity",
    "EqualizedOdds",
    "ErrorParity",
    "LossParity",
    "MeanCriterion",
    "MeanParity",
    "PredictiveEquality",
    "PredictiveParity",
    "Rate",
    "RateCriterion",
    "ResidualParity",
    "Wasserstein",
    "fairness_gap",
    "fairness_scorer",
    "group_rates",
    "independence",
    "mix_scorer",
    "separation",
    "sufficiency",
    "wasserstein_distance",
    "wdro_scorer",
    "worst_class_scorer",
    "worst_subgroups",
]
