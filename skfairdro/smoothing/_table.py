"""A table of certificates that says, when it is printed, which columns they hold fixed."""

from collections.abc import Hashable, Sequence
from html import escape
from typing import Any

import pandas as pd

from skfairdro._utils.text import column_label, some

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
