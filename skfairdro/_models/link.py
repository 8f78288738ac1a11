"""Moved; this goes once its importers have followed."""

from skfairdro._models.predictions import IDENTITY as IDENTITY
from skfairdro._models.predictions import LARGEST_LOG as LARGEST_LOG
from skfairdro._models.predictions import Link as Link
