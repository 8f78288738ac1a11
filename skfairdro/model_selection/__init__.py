"""Choosing among models by score and fairness gap together."""

from skfairdro.model_selection._dropping import refit_without
from skfairdro.model_selection._frontier import fairness_frontier
from skfairdro.model_selection._refit import best_within

__all__ = ["best_within", "fairness_frontier", "refit_without"]
