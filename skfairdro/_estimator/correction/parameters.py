"""The arguments of ``fit`` that are meant for the fit of an ``estimator``, and their rows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from skfairdro._data.containers import (
    as_table,
    check_aligned,
    column_names,
    count_rows,
    is_frame,
    take_rows,
)
from skfairdro._utils.types import Indices

_PREFIX = "estimator__"
_STARTS = "init_model", "xgb_model"


@dataclass(frozen=True, eq=False)
class FitParameters:
    """``by_row`` have an entry for each row of X, and are cut with it. The others go ``whole``."""

    whole: Mapping[str, Any] = field(default_factory=dict)
    by_row: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, given: Mapping[str, Any], X: Any) -> "FitParameters":
        """A prefix lets a name reach the estimator that ``fit`` has a use of its own for."""
        given = {k.removeprefix(_PREFIX): v for k, v in given.items() if v is not None}
        by_row = {k: v for k, v in given.items() if _is_by_row(k, v, count_rows(X, "X"))}
        check_aligned(**by_row | {"X": X})
        return cls({k: v for k, v in given.items() if k not in by_row}, by_row)

    @property
    def keywords(self) -> dict[str, Any]:
        return {**self.whole, **self.by_row}

    @property
    def continues(self) -> bool:
        """Whether boosting starts from a model that was fitted before, on rows that are unknown."""
        return any(name.endswith(_STARTS) for name in self.whole)

    def take(self, rows: Indices) -> "FitParameters":
        return replace(self, by_row={k: take_rows(v, rows) for k, v in self.by_row.items()})

    def arrays(self) -> Iterator[tuple[str, Any]]:
        """The tables and columns of other rows, such as those in an ``eval_set``, by argument."""
        return ((name, each) for name, value in self.whole.items() for each in _arrays(value))

    def with_tables(self, X: Any, change: Callable[[Any], Any]) -> "FitParameters":
        """The same, after a ``change`` to each table of other rows that has the columns of X."""
        names = column_names(as_table(X))

        def changed(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(changed, value))
            alike = is_table(value) and column_names(as_table(value)) == names
            return change(value) if alike else value

        return replace(self, whole={k: changed(v) for k, v in self.whole.items()})


def is_table(value: Any) -> bool:
    return is_frame(value) or len(getattr(value, "shape", ())) == 2


def _is_by_row(name: str, value: Any, n_rows: int) -> bool:
    name = name.rpartition("__")[2]
    if "eval" in name or name.endswith("_val"):
        return False
    shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
    return shape[:1] == (n_rows,)


def _arrays(value: Any) -> list[Any]:
    if isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        return [each for part in value for each in _arrays(part)]
    return [value] if isinstance(value, list) or hasattr(value, "shape") else []
