"""Moved; this goes once its importers have followed."""

from skfairdro._models.probe import check_class_scores as check_class_scores
from skfairdro._models.probe import check_columns as check_columns
from skfairdro._models.probe import gives_pairwise_scores as gives_pairwise_scores
