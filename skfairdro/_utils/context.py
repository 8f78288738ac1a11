"""Moved; this goes once its importers have followed."""

from skfairdro._utils.settings import holding as holding
