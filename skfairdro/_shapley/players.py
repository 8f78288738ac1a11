"""The players of a Shapley game: the columns of X, of which some may count as one."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.containers import column_names, positions_of
from skfairdro._utils.types import Indices
from skfairdro._utils.validation import NONE, instance

_FEATURE_GROUPS = instance(Mapping, "a dict from each group's name to its columns") | NONE


@dataclass(frozen=True, eq=False)
class Players:
    """The ``names`` of the players, and for each column of X the player that ``owns`` it."""

    names: pd.Index
    owns: Indices

    @classmethod
    def of(cls, table: Any, feature_groups: Any) -> "Players":
        """Each group stands where its first column does. Any other column plays alone."""
        _FEATURE_GROUPS.check("feature_groups", feature_groups)
        if not feature_groups:
            alone = np.arange(table.shape[1])
            return cls(getattr(table, "columns", pd.RangeIndex(len(alone))), alone)
        columns = column_names(table)
        group_of = _group_of_each(feature_groups, columns)
        for j, name in enumerate(columns):
            if j not in group_of and name in feature_groups:
                raise ValueError(
                    f"feature_groups has a group {name!r}, and X has a column of that name outside "
                    "it. Put the column in the group, or give the group another name."
                )
        keys = [(group_of[j],) if j in group_of else j for j in range(len(columns))]
        owns, players = pd.factorize(np.fromiter(keys, object))
        names = [key[0] if isinstance(key, tuple) else columns[key] for key in players]
        return cls(pd.Index(names, tupleize_cols=False), owns)

    def columns(self, player: int) -> list[int]:
        """The positions of one player's columns."""
        return np.flatnonzero(self.owns == player).tolist()


def _group_of_each(feature_groups: Mapping[Any, Any], names: list[Hashable]) -> dict[int, Any]:
    group_of: dict[int, Any] = {}
    for group, columns in feature_groups.items():
        if not (positions := positions_of(columns, names, f"feature_groups[{group!r}]", "")):
            raise ValueError(f"feature_groups[{group!r}] is empty. List its columns, or remove it.")
        for j in positions:
            if j in group_of:
                raise ValueError(
                    f"feature_groups has the column {names[j]!r} in both {group_of[j]!r} and "
                    f"{group!r}. Keep it in one of them."
                )
            group_of[j] = group
    return group_of


def joint_cells(cells: Indices, owns: Indices) -> Indices:
    """A code for each row and player, from those of its columns; negative if one of them is."""
    joint = cells[:, np.unique(owns, return_index=True)[1]]
    for player in np.flatnonzero(np.bincount(owns) > 1):
        own = cells[:, owns == player]
        codes = np.unique(own, axis=0, return_inverse=True)[1].ravel()
        joint[:, player] = np.where((own < 0).any(axis=1), -1, codes)
    return joint
