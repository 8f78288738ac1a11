"""Pieces of sentences that several parts of a report share."""

from collections.abc import Iterable
from typing import Any


def by(attribute: str | None, sentence: str) -> str:
    """A sentence of ours, marked as concerning one attribute of several; as it is for None."""
    if attribute is None:
        return sentence
    return f"By “{attribute}”: {sentence[0].lower()}{sentence[1:]}"


def listed(names: Iterable[Any]) -> str:
    """Some of the user's names, each in quotes."""
    return " and ".join(f"“{name}”" for name in names)
