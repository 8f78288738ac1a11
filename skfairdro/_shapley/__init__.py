"""Shapley values of any model: of its score for a row, and of a gap in its mean score."""
