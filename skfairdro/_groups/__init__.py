"""The one reading of ``sensitive_features``, shared by fit, metrics and scorers."""

from skfairdro._groups._conjunctions import refine
from skfairdro._groups._encode import MISSING_GROUPS, encode_groups
from skfairdro._groups._record import Groups
from skfairdro._groups._rows import (
    check_aligned,
    column_positions,
    count_rows,
    take_columns,
    take_rows,
)

__all__ = [
    "MISSING_GROUPS",
    "Groups",
    "check_aligned",
    "column_positions",
    "count_rows",
    "encode_groups",
    "refine",
    "take_columns",
    "take_rows",
]
