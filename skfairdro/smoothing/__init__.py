"""Randomized smoothing: a certified radius for every row, and training for the worst class."""

from skfairdro.smoothing._classifier import SmoothedClassifier

__all__ = ["SmoothedClassifier"]
