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
from skfairdro._utils.limits import GROUPS, MEMBERSHIPS, STRATA
from skfairdro._utils.types import Mask
from skfairdro._utils.validation import options

MISSING_GROUPS = options("raise", "ignore")


def encode_groups(sensitive_features: Any, **options: Any) -> Groups:
    """``groups_of`` one or several sensitive columns, in any container."""
    return groups_of(read_columns(sensitive_features), **options)


def groups_of(
    columns: list[SensitiveColumn],
    missing_groups: str = "raise",
    subgroup_depth: int | None = None,
    min_group_size: int = 1,
) -> Groups:
    """The groups of some columns, in sorted order. Those of ``control_features`` come first.

    Without ``subgroup_depth`` the groups are the combinations of all columns that occur, however
    small. With it they are the conjunctions of up to that many columns that have at least
    ``min_group_size`` rows. A row with a missing value is refused, or is in no group.
    """
    known = _known_rows(columns, missing_groups)
    atoms, atom_codes = _find_atoms(columns, known, subgroup_depth)
    n_controls = sum(column.argument == "control_features" for column in columns)
    unnamed = [f"control_feature_{j}" for j in range(n_controls)]
    unnamed += [f"sensitive_feature_{j}" for j in range(len(columns) - n_controls)]
    names = tuple(unnamed[j] if c.name is None else c.name for j, c in enumerate(columns))
    levels = tuple(column.levels for column in columns)
    identity = sparse.eye_array(len(atom_codes), format="csr")
    groups = Groups(names, levels, atom_codes, atoms, atom_codes, identity)
    if n_controls:
        return _in_strata(groups, n_controls)
    if subgroup_depth is None or not len(atom_codes):
        return groups
    sizes = np.bincount(atoms[known]).astype(np.float64)
    codes, membership, small = find_conjunctions(atom_codes, sizes, subgroup_depth, min_group_size)
    return replace(groups, codes=codes, membership=membership, dropped=small.describe(groups))


def read_groups(sensitive_features: Any, **options: Any) -> Groups:
    """``encode_groups`` with every value of each column as a group, so that a rare one shows."""
    return with_every_value(encode_groups(sensitive_features, **options))


def _in_strata(groups: Groups, n_controls: int) -> Groups:
    """Every group in every stratum, so that one without rows there is seen to be left out."""
    if both := set(groups.names[:n_controls]) & set(groups.names[n_controls:]):
        raise ValueError(f"{both.pop()!r} is both in control_features and a sensitive column.")
    (strata, stratum), (kinds, kind) = (
        np.unique(part, axis=0, return_inverse=True)
        for part in np.hsplit(groups.atom_codes, [n_controls])
    )
    STRATA.check(len(strata), "control_features")
    GROUPS.check(len(strata) * len(kinds), "sensitive_features, within control_features,")
    codes = np.hstack([strata.repeat(len(kinds), axis=0), np.tile(kinds, (len(strata), 1))])
    places = stratum.ravel() * len(kinds) + kind.ravel(), np.arange(groups.n_atoms)
    membership = sparse.csr_array((np.ones(groups.n_atoms), places), (len(codes), groups.n_atoms))
    return replace(groups, codes=codes, membership=membership, n_controls=n_controls)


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
