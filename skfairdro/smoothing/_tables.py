"""Tables of certificates, and of certified accuracy by class."""

from collections.abc import Hashable, Sequence
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._utils.text import column_label, some
from skfairdro._utils.types import Indices, Mask
from skfairdro.metrics._intervals.single import clopper_pearson, lower_bound

_NAMES_SHOWN = 30


class CertifiedTable(pd.DataFrame):
    """A DataFrame that prints ``attrs["held_fixed"]``, and differs in nothing else.

    It is pickled as a plain DataFrame, so that the file opens without this package.
    """

    @classmethod
    def of(cls, table: pd.DataFrame, fixed: Sequence[Hashable], **attrs: Any) -> pd.DataFrame:
        """``table``, with the columns of X that its radii hold fixed."""
        table = cls(table)
        table.attrs = {**attrs, "held_fixed": list(fixed)}
        return table

    @property
    def _constructor(self) -> type:
        return CertifiedTable

    def __reduce_ex__(self, protocol: Any) -> Any:
        return pd.DataFrame, (), self.__getstate__()

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *self._scope()])

    def _repr_html_(self) -> str | None:
        html = super()._repr_html_()
        return html and html + "".join(f"\n<p>{escape(line)}</p>" for line in self._scope())

    def _scope(self) -> list[str]:
        if not (fixed := self.attrs.get("held_fixed")):
            return []
        names = some(map(column_label, fixed), most=_NAMES_SHOWN)
        return [f"Held fixed: {names}. No change to these is certified."]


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
