"""A table of certificates, which says below its rows what they do not cover."""

from collections.abc import Hashable, Sequence
from html import escape
from typing import Any

import pandas as pd

from skfairdro._utils.text import some

_NAMES_SHOWN = 30


class _AnyFrame(type):
    """``assert_frame_equal`` wants one table to be an instance of the other's class."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, pd.DataFrame)


class CertifiedTable(pd.DataFrame, metaclass=_AnyFrame):
    """A DataFrame that prints ``attrs["held_fixed"]``, and differs in nothing else.

    It is pickled as a plain DataFrame, so that the file opens without this package.
    """

    @classmethod
    def of(cls, table: pd.DataFrame, held_fixed: Sequence[Hashable], **attrs: Any) -> pd.DataFrame:
        """``table``, with the columns of X that its radii hold fixed."""
        table = cls(table)
        table.attrs = {**attrs, "held_fixed": list(held_fixed)}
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
        names = (name if isinstance(name, str) else f"column {name}" for name in fixed)
        return [f"Held fixed: {some(names, most=_NAMES_SHOWN)}. No change to these is certified."]
