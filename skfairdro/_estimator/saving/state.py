"""The format version of all that is saved. Live code sees only the present format."""

from collections.abc import Callable
from typing import Any, ClassVar

from skfairdro._estimator.saving.estimators import migrate_estimator
from skfairdro._estimator.saving.records import Attributes
from skfairdro._estimator.saving.reports import migrate_report, with_checks
from skfairdro._models.packing import pack

FORMAT_VERSION = 5
_UNVERSIONED = 3  # results had no version until then


def dump_state(attributes: Attributes) -> Attributes:
    """An estimator's attributes as a state to pickle."""
    return {**pack(dict(attributes)), "format_version": FORMAT_VERSION}


def load_state(kind: type, state: Attributes) -> Attributes:
    """The attributes that an estimator of this ``kind`` has today."""
    return migrate_estimator(kind, *_split_version(state, "model"))


class Saved:
    """A result that is pickled with the format version. ``_saved_as`` names its migration."""

    _saved_as: ClassVar[str]

    def __getstate__(self) -> Attributes:
        return vars(self) | {"format_version": FORMAT_VERSION}

    def __setstate__(self, state: Attributes) -> None:
        state, version = _split_version(state, self._saved_as)
        for migrate, last_format in _RESULTS[self._saved_as]:
            if version <= last_format:
                state = migrate(state)
        vars(self).update(state)


def _split_version(state: Attributes, what: str) -> tuple[Attributes, int]:
    state = dict(state)
    version = state.pop("format_version", _UNVERSIONED)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This {what} was saved in format version {version}, and this release of skfairdro "
            f"reads up to version {FORMAT_VERSION}. Upgrade skfairdro to open it."
        )
    return state, version


def _migrate_certificate(state: Attributes) -> Attributes:
    """In format 1, only numeric columns moved, and they moved freely."""
    domain: dict[str, Any] = {"category_cost": {}, "ranges": {}, "whole": []}
    return {"fixed_for_gap": (), "gap_by_attribute": None} | domain | state


def _with_directions(state: Attributes) -> Attributes:
    """Before format 5, every column moved both ways, and no flips were counted."""
    return {"directions": {}, "flips": {}, "pos_label": None} | state


_RESULTS: dict[str, list[tuple[Callable[[Attributes], Attributes], int]]] = {
    "certificate": [(_migrate_certificate, _UNVERSIONED), (_with_directions, 4)],
    "mix certificate": [],
    "report": [(migrate_report, _UNVERSIONED), (with_checks, 4)],
}
"""For each kind of result, its migrations in order, each with the last format that needs it."""
