"""A line of a table of verdicts, as text."""

import numpy as np
import pandas as pd

from skfairdro._data.groups.membership import own_names
from skfairdro._utils.text import spoken
from skfairdro.inspection._document.layout import Verdict, figure, interval, places_for


def verdict_line(attribute: str, criterion: str, row: pd.Series, regression: bool) -> Verdict:
    """Disparate impact is shown as a ratio, and every other criterion as a gap."""
    ratio = criterion == "disparate_impact" or not np.isnan(row["ratio"])
    name = "ratio" if ratio else "gap"
    value, low, high = (float(row[name + end]) for end in ("", "_low", "_high"))
    places = places_for([value, row["bound"]]) if regression else 3
    bound = f"at least {1 - row['bound']:.10g}" if ratio else f"at most {row['bound']:,.10g}"
    measure = "impact ratio" if criterion == "disparate_impact" else f"{spoken(criterion)} {name}"
    return Verdict(
        attribute=attribute if own_names([attribute]) else "groups",
        protected=row["protected"] or "-",
        reference=row["reference"] or "-",
        measure=measure + " (one-sided)" * bool(row["one_sided"]),
        value=figure(value, places=places),
        span="" if np.isnan(high) else interval(low, high, places),
        bound="-" if row["verdict"] is None else bound,
        verdict=row["verdict"] or "",
        note=row["note"],
    )
