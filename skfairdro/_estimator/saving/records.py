"""Records that were saved before they had all their fields, and what those fields stand for."""

from typing import Any

import numpy as np

from skfairdro._data.screening import Seen

Attributes = dict[str, Any]

_ADDED: dict[str, Attributes] = {
    "columns": {"spare": None, "widths": None, "respells": True, "units": None, "limits": None},
    "incumbent": {"cut": 0.0, "votes": False, "bases": {}},
}


def completed(kind: str, saved: Attributes) -> Attributes:
    """All the fields of a record of this ``kind``, whichever format it was saved in."""
    if kind == "columns" and saved.get("seen") is None:
        saved = saved | _guessed_columns(saved)
    if kind == "fairness_result":
        saved = {"holds": saved["feasible"], "effective_sizes": None} | saved
    return _ADDED.get(kind, {}) | saved


def added_fields(kind: str) -> Attributes:
    """The fields that came after fingerprints did, with the values that older records have."""
    return _ADDED.get(kind, {})


def without_guesses(kind: str, present: Attributes) -> Attributes:
    """The fields with None for what ``completed`` guessed, as a format 1 model was digested."""
    if kind != "columns" or present["averages_unseen"] or present["widths"] is not None:
        return present
    spread, seen = _guessed_columns(present).values()
    guessed = (
        np.array_equal(spread, present["spread"])
        and np.array_equal(seen.missing, present["seen"].missing)
        and seen.rare_share == present["seen"].rare_share
    )
    return present | {"spread": None, "seen": None} if guessed else present


def _guessed_columns(saved: Attributes) -> Attributes:
    """Format 1 kept no account of the rows. These values raise no warning that it did not."""
    levels = saved["levels"]
    missing = np.append(np.zeros(len(saved["numeric"])), [None in each for each in levels]) / 2
    missing[saved["flagged"]] = 0.5
    seen = Seen(missing, [[] for _ in levels], [0.1] * len(levels))
    return {"spread": saved["std"].copy(), "seen": seen}
