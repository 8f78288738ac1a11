"""From ``sensitive_features`` to groups."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from skfairdro._data.groups.columns import SensitiveColumn, read_columns
from skfairdro._data.groups.conjunctions import find_conjunctions, refine, with_every_value
from skfairdro._data.groups.membership import Groups
from skfairdro._utils.limits import GROUPS, MEMBERSHIPS
from skfairdro._utils.types import Mask
from skfairdro._utils.validation import NONE, check_parameters, integer, options

MISSING_GROUPS = options("raise", "ignore")
_RULES = {
    "missing_groups": MISSING_GROUPS,
    "subgroup_depth": integer(1) | NONE,
    "min_group_size": integer(0),
}


def encode_groups(
    sensitive_features: Any,
    *,
    n_rows: int | None = None,
    missing_groups: str = "raise",
    subgroup_depth: int | None = None,
    min_group_size: int = 1,
) -> Groups:
    """Read one or several sensitive columns as groups, in sorted order.

    Without ``subgroup_depth`` the groups are the combinations of all columns that occur, however
    small. With it they are the conjunctions of up to that many columns that have at least
    ``min_group_size`` rows. A row with a missing value is refused, or is in no group.
    """
    columns = read_columns(sensitive_features)
    found = len(columns[0].codes)
    if n_rows is not None and found != n_rows:
        raise ValueError(
            f"sensitive_features has {found:,} rows, but the data has {n_rows:,}. Pass one value "
            "for each row, or a table with a column for each attribute."
        )
    return groups_of(columns, missing_groups, subgroup_depth, min_group_size)


def groups_of(
    columns: list[SensitiveColumn],
    missing_groups: str = "raise",
    subgroup_depth: int | None = None,
    min_group_size: int = 1,
) -> Groups:
    """``encode_groups`` for columns that have been read."""
    check_parameters(_RULES, locals())
    known = _known_rows(columns, missing_groups)
    atoms, atom_codes = _find_atoms(columns, known, subgroup_depth)
    small = None
    if subgroup_depth is None or not len(atom_codes):
        codes, membership = atom_codes, sparse.eye_array(len(atom_codes), format="csr")
    else:
        sizes = np.bincount(atoms[known]).astype(np.float64)
        codes, membership, small = find_conjunctions(
            atom_codes, sizes, subgroup_depth, min_group_size
        )
    n_controls = sum(column.argument == "control_features" for column in columns)
    names = tuple(
        f"sensitive_feature_{j - n_controls}" if column.name is None else column.name
        for j, column in enumerate(columns)
    )
    levels = tuple(column.levels for column in columns)
    groups = Groups(names, levels, codes, atoms, atom_codes, membership)
    return groups if small is None else replace(groups, dropped=small.describe(groups))


def read_groups(sensitive_features: Any, **options: Any) -> Groups:
    """``encode_groups`` with every value of each column as a group, so that a rare one shows."""
    return with_every_value(encode_groups(sensitive_features, **options))


def _known_rows(columns: list[SensitiveColumn], missing_groups: str) -> Mask:
    known = np.ones(len(columns[0].codes), dtype=bool)
    for column in columns:
        known &= column.codes >= 0
        if missing_groups == "raise" and not known.all():
            raise ValueError(
                f"{column.subject} has missing values. Fill them in with a label of their "
                "own, or set missing_groups='ignore' to leave those rows out of the gap."
            )
    return known


def _find_atoms(
    columns: list[SensitiveColumn], known: NDArray, depth: int | None
) -> tuple[NDArray, NDArray]:
    """Each row's atom, and each atom's codes. Limits are checked as the atoms multiply."""
    rows = slice(None) if known.all() else known
    parts, n_parts = np.zeros(known.sum(), dtype=np.intp), 1
    sizes = range(1, min(depth or 0, len(columns)) + 1)
    column_sets = sum(math.comb(len(columns), size) for size in sizes)
    for column in columns:
        parts, keys = refine(parts, n_parts, column.codes[rows], len(column.levels))
        n_parts = len(keys)
        if depth is None:
            GROUPS.check(n_parts, "sensitive_features, with its columns combined,")
        else:
            MEMBERSHIPS.check(
                n_parts * column_sets, f"sensitive_features with subgroup_depth={depth}"
            )
    atoms = np.full(len(known), -1, dtype=np.intp)
    atoms[rows] = parts
    example = np.empty(n_parts, dtype=np.intp)
    example[parts] = np.flatnonzero(known)
    return atoms, np.column_stack([column.codes[example].astype(np.int32) for column in columns])
