"""Pieces of sentences that several parts of a report share."""

from collections.abc import Iterable, Mapping
from typing import Any


def by(attribute: str | None, sentence: str) -> str:
    """A sentence of ours, marked as concerning one attribute of several; as it is for None."""
    if attribute is None:
        return sentence
    return f"By “{attribute}”: {sentence[0].lower()}{sentence[1:]}"


def listed(names: Iterable[Any]) -> str:
    """Some of the user's names, each in quotes."""
    return " and ".join(f"“{name}”" for name in names)


def outcome(label: Any, names: Mapping[Any, str] | None) -> str:
    """A class by the name that the user gave it. A bare number is called a class."""
    if names and label in names:
        return f"“{names[label]}”"
    return f"“{label}”" if isinstance(label, str) else f"class {label}"
