"""A table of certified distances, which says what they measure whenever it is printed."""

import math
from collections.abc import Hashable, Mapping, Sequence
from html import escape
from typing import Any

import pandas as pd

from skfairdro._utils.text import column_label, listed, rounded, some

_UNITS_SHOWN, _NAMES_SHOWN = 8, 30


class CertifiedTable(pd.DataFrame):
    """A DataFrame that prints its units and the changes that it covers, and is otherwise plain.

    It is pickled as a plain DataFrame, so that the file opens without this package.
    """

    @classmethod
    def of(
        cls,
        table: pd.DataFrame,
        units: Mapping[Hashable, float],
        fixed: Sequence[Hashable],
        **attrs: Any,
    ) -> pd.DataFrame:
        """``table``, with the units of the columns of X that move, and the columns that do not."""
        table = cls(table)
        table.attrs = {**attrs, "feature_scale": dict(units), "held_fixed": list(fixed)}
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
        keys = "feature_scale", "category_cost", "feature_range", "feature_direction", "whole"
        units, *domain = (self.attrs.get(key, {}) for key in keys)
        moves = [f"{rounded(unit)} in {column_label(name)}" for name, unit in units.items()]
        if len(units) > _UNITS_SHOWN and len(set(units.values())) == 1:
            moves = [f"{rounded(min(units.values()))} in each of {len(units):,} columns"]
        fixed = some(map(column_label, self.attrs.get("held_fixed", ())), most=_NAMES_SHOWN)
        missing = some(map(column_label, self.attrs.get("missing", ())), most=_NAMES_SHOWN)
        unfilled = f"Missing values stay missing in {missing}. Filling one in may alter a decision."
        shown = some(moves, most=_UNITS_SHOWN)
        return [
            *[f"Units: a distance of 1 is a change of {shown}."] * bool(shown),
            *describe_domain(*domain),
            *[unfilled] * bool(missing),
            *[f"Held fixed: {fixed}. No change to these is certified."] * bool(fixed),
        ]


def describe_domain(
    costs: Mapping[Hashable, float],
    ranges: Mapping[Hashable, tuple[float, float]],
    directions: Mapping[Hashable, int],
    whole: Sequence[Hashable],
) -> list[str]:
    """Which levels and values a row may take, in sentences."""
    levels = [f"{cost:g} in {column_label(name)}" for name, cost in costs.items()]
    limits = [f"{column_label(name)} {_between(*ends)}" for name, ends in ranges.items()]
    sentences = {
        "A change to any level seen at fit counts as a distance of {}.": levels,
        "A value that changes stays in its range: {}.": limits,
        "Can only rise: {}.": [column_label(name) for name in directions if directions[name] > 0],
        "Can only fall: {}.": [column_label(name) for name in directions if directions[name] < 0],
        "Changing in whole numbers: {}.": list(map(column_label, whole)),
    }
    return [text.format(listed(items, "and")) for text, items in sentences.items() if items]


def _between(low: float, high: float) -> str:
    if high == math.inf:
        return f"at least {low:.10g}"
    return f"at most {high:.10g}" if low == -math.inf else f"{low:.10g} to {high:.10g}"
