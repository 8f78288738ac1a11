"""What messages share: spelling, lists, and where a warning points."""

import inspect
import traceback
import unicodedata
import warnings
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from itertools import takewhile
from typing import Any

from skfairdro._utils.settings import holding

SLIPS = "letter case or outer spaces, a final dot or Unicode form"

_OURS = "skfairdro.", "contextlib"  # which wraps some of our functions
Held = list[tuple[str, type[Warning]]]
_HELD: ContextVar[Held | None] = ContextVar("held", default=None)
_PREFIX = ContextVar("prefix", default="")


def spelling(text: str) -> str:
    """What is left of ``text`` without the differences that ``SLIPS`` lists."""
    return unicodedata.normalize("NFKC", text).strip().removesuffix(".").casefold()


def twins(values: Iterable[Any]) -> list[list[Any]]:
    """The sets of distinct values whose texts differ only by ``SLIPS``, or not at all."""
    alike: dict[str, list[Any]] = {}
    for value in dict.fromkeys(values):
        alike.setdefault(spelling(str(value)), []).append(value)
    return [same for same in alike.values() if len(same) > 1]


def column_subject(values: Any, name: str = "y") -> str:
    """How a message refers to the argument ``name``: with its column's name, if it has one."""
    column = getattr(values, "name", None)
    return f"{name} (column {column!r})" if column else name


def column_label(name: Hashable) -> str:
    """A column of X in a sentence: its name, or the word and its position."""
    return name if isinstance(name, str) else f"column {name}"


def level_text(level: Any) -> str:
    """A group's label as text. A whole float is a code, and is written as an integer."""
    whole = isinstance(level, float) and level.is_integer() and abs(level) < 1e15
    return str(int(level) if whole else level)


def some(items: Iterable[Any], separator: str = ", ", most: int = 6) -> str:
    """The first few items, and how many more there are."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return separator.join(texts[:most]) + more


def listed(columns: list[str], conjunction: str, most: int = 8) -> str:
    """Phrases about some columns, as a list in a sentence."""
    if len(columns) > most:
        columns = [*columns[: most - 1], f"{len(columns) - most + 1} more columns"]
    return f" {conjunction} ".join(filter(None, [", ".join(columns[:-1]), *columns[-1:]]))


def quietly(held: Held | None = None) -> AbstractContextManager[None]:
    """Silence our own warnings in this thread, and add them to ``held`` if that is given.

    Python's filters are shared, so they stay.
    """
    return holding(_HELD, [] if held is None else held)


def advising_on(parameter: str) -> AbstractContextManager[None]:
    """While this holds, ``advised`` names are those of the estimator in that ``parameter``."""
    return holding(_PREFIX, f"{_PREFIX.get()}{parameter}__")


def advised(parameter: str) -> str:
    """A parameter of the estimator that is being fitted, as its wrapper's ``set_params`` has it."""
    return _PREFIX.get() + parameter


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called into this package."""
    if (held := _HELD.get()) is not None:
        held.append((message, category))
        return
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    inside = (frame.f_globals.get("__name__", "").startswith(_OURS) for frame in frames)
    warnings.warn(message, category, stacklevel=1 + len(list(takewhile(bool, inside))))


def spoken(name: str) -> str:
    """One of our own identifiers as words."""
    return name.replace("_", " ")


def rounded(value: float) -> str:
    """Three digits, and no exponent for a large amount."""
    return f"{float(f'{value:.3g}'):,.10g}"


def percent(level: float) -> str:
    """A confidence level, with no digit rounded away."""
    return f"{100 * level:.10g}%"


def count_of_rows(count: int) -> str:
    """A number of rows."""
    return f"{count:,} row{'' if count == 1 else 's'}"


def coverage_note(share: float) -> str:
    """The share of the rows that a gap counts, to follow a phrase; nothing if that is all."""
    return f" (coverage {share:.1%})" if share < 0.9995 else ""
