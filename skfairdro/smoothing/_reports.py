"""Tables of certified accuracy by class, with exact confidence bounds."""

from typing import Any

import numpy as np
import pandas as pd

from skfairdro._utils.types import Indices, Mask
from skfairdro.metrics._intervals import clopper_pearson, lower_bound


def class_table(certified: Mask, y: Indices, classes: Any, confidence: float) -> pd.DataFrame:
    """The share of each class's rows that are ``certified``; NaN for a class without rows."""
    sizes = np.bincount(y, minlength=len(classes))
    hits = np.bincount(y[certified], minlength=len(classes))
    lower, upper = clopper_pearson(hits, sizes, 1 - confidence)
    columns = {
        "certified_accuracy": hits / np.where(sizes > 0, sizes, np.nan),
        "lower": lower,
        "upper": upper,
        "n_certified": hits,
        "n_rows": sizes,
    }
    return pd.DataFrame(columns, index=pd.Index(classes, name="class"))


def worst_class_summary(table: pd.DataFrame, confidence: float) -> dict[str, Any]:
    """One ``class_table`` in a few figures.

    The lower bound holds for all its classes at once, and so is 0 if one has no rows.
    """
    accuracy = table["certified_accuracy"]
    hits, sizes = table["n_certified"].to_numpy(), table["n_rows"].to_numpy()
    return {
        "certified_accuracy": hits.sum() / sizes.sum(),
        "worst_class": accuracy.idxmin(),
        "worst_class_accuracy": accuracy.min(),
        "worst_class_lower": lower_bound(hits, sizes, (1 - confidence) / len(table)).min(),
        "class_std": accuracy.std(ddof=0),
    }
