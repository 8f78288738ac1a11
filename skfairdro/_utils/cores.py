"""Moved; this goes once its importers have followed."""

from skfairdro._utils.threads import side_by_side as side_by_side
