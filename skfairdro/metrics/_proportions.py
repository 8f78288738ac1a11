"""Moved."""

from skfairdro.metrics._intervals.proportions import *  # noqa: F403
