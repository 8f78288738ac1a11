"""Small pieces of the sentences in a report."""

from collections.abc import Iterable
from typing import Any


def some(items: Iterable[Any], separator: str = ", ", most: int = 6) -> str:
    """The first few items, and how many more there are."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return separator.join(texts[:most]) + more


def spoken(name: str) -> str:
    """One of our own identifiers as words."""
    return name.replace("_", " ")


def percent(level: float) -> str:
    """A confidence level, with no digit rounded away."""
    return f"{100 * level:.10g}%"


def rows(count: int) -> str:
    """A number of rows."""
    return f"{count:,} row{'' if count == 1 else 's'}"
