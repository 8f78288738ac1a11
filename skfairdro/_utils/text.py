"""What the messages about labels and groups share."""

import unicodedata
from collections.abc import Iterable
from typing import Any

SLIPS = "letter case or outer spaces, a final dot or Unicode form"


def spelling(text: str) -> str:
    """What is left of ``text`` without the differences that ``SLIPS`` lists."""
    return unicodedata.normalize("NFKC", text).strip().removesuffix(".").casefold()


def target_name(y: Any) -> str:
    """How a message refers to ``y``: with its column's name, if it has one."""
    return f"y (column {y.name!r})" if getattr(y, "name", None) else "y"


def some(items: Iterable[Any], separator: str = ", ", most: int = 6) -> str:
    """The first few items, and how many more there are."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return separator.join(texts[:most]) + more
