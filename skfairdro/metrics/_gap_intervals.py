"""Moved."""

from skfairdro.metrics._intervals.gaps import *  # noqa: F403
