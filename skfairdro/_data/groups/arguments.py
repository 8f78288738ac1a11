"""The arguments that place each row in a group and a stratum, and say whose row it is."""

from typing import Any, NamedTuple

from skfairdro._data.containers import take_rows


class GroupData(NamedTuple):
    """Each is as the user gave it, or None.

    ``groups`` has scikit-learn's meaning: an id for the person of each row. See ``read_people``.
    """

    sensitive_features: Any = None
    control_features: Any = None
    sensitive_proba: Any = None
    groups: Any = None

    @property
    def has_groups(self) -> bool:
        return self.sensitive_features is not None or self.sensitive_proba is not None

    @property
    def given(self) -> dict[str, Any]:
        """Those that are not None, as keywords."""
        return {name: value for name, value in self._asdict().items() if value is not None}

    def take(self, rows: Any) -> "GroupData":
        return GroupData(*(take_rows(part, rows) for part in self))
