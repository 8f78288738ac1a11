"""Shapley values by raw column, and the reasons that they give."""
