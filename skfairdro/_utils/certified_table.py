"""A table of certified distances, which says what they measure whenever it is printed."""

from collections.abc import Hashable, Mapping, Sequence
from html import escape
from typing import Any

import pandas as pd

from skfairdro._utils.text import column_label, rounded, some

_UNITS_SHOWN, _NAMES_SHOWN = 8, 30


class CertifiedTable(pd.DataFrame):
    """A DataFrame that prints its units and the columns held fixed, and differs in nothing else.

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
        units, costs = (self.attrs.get(key, {}) for key in ("feature_scale", "category_cost"))
        moves = [f"{rounded(unit)} in {column_label(name)}" for name, unit in units.items()]
        if len(units) > _UNITS_SHOWN and len(set(units.values())) == 1:
            moves = [f"{rounded(min(units.values()))} in each of {len(units):,} columns"]
        levels = [f"{cost:g} in {column_label(name)}" for name, cost in costs.items()]
        fixed = list(map(column_label, self.attrs.get("held_fixed", ())))
        signs = self.attrs.get("feature_direction", {})
        sentences = {
            "Units: a distance of 1 is a change of {}.": moves and [some(moves, most=_UNITS_SHOWN)],
            "A change of level is a distance of {}.": levels,
            "Can only rise: {}.": [column_label(name) for name in signs if signs[name] > 0],
            "Can only fall: {}.": [column_label(name) for name in signs if signs[name] < 0],
            "Held fixed: {}. No change to these is certified.": fixed,
        }
        return [
            text.format(some(items, most=_NAMES_SHOWN))
            for text, items in sentences.items()
            if items
        ]
