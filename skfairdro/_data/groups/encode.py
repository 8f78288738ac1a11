"""From sensitive columns to groups: atoms, strata, and the subgroups that overlap."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from skfairdro._data.groups.columns import SensitiveColumn, read_columns
from skfairdro._data.groups.membership import Dropped, Groups
from skfairdro._utils.limits import GROUPS, MEMBERSHIPS, STRATA, SUBGROUPS
from skfairdro._utils.text import count_of_rows
from skfairdro._utils.types import Array, Mask
from skfairdro._utils.validation import options

MISSING_GROUPS = options("raise", "ignore")
_MOST_NAMED = 4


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
    columns: list[SensitiveColumn], known: Array, depth: int | None
) -> tuple[Array, NDArray]:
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


def refine(parts: Array, n_parts: int, codes: Array, n_codes: int) -> tuple[Array, NDArray]:
    """Split numbered parts by one more column.

    Returns each item's new part, and for each new part its key, ``old part * n_codes + code``.
    Keys are increasing, and only combinations that occur get one.
    """
    keys = parts * n_codes + codes
    if n_parts * n_codes > 4 * len(keys):
        return pd.factorize(keys, sort=True)
    occurs = np.bincount(keys, minlength=n_parts * n_codes) > 0
    return (np.cumsum(occurs) - 1)[keys], np.flatnonzero(occurs)


@dataclass
class SmallConjunctions:
    """The atoms of all that are too small; and of those on several columns, the largest few."""

    atoms: Mask
    count: int = 0
    largest: list[tuple[int, list[int]]] = field(default_factory=list)

    def add(self, codes: Array, sizes: Array) -> None:
        self.count += len(sizes)
        best = [(int(sizes[i]), codes[i].tolist()) for i in np.argsort(-sizes)[:_MOST_NAMED]]
        self.largest = sorted([*self.largest, *best], reverse=True)[:_MOST_NAMED]

    def describe(self, groups: Groups) -> Dropped:
        codes = np.array([codes for _, codes in self.largest]).reshape(-1, len(groups.names))
        named = zip(replace(groups, codes=codes.astype(int)).titles, self.largest, strict=True)
        texts = [f"{title} ({count_of_rows(size)})" for title, (size, _) in named]
        more = [f"{self.count - len(texts):,} smaller subgroups"] * (self.count > len(texts))
        return Dropped(np.flatnonzero(self.atoms), texts + more)


def find_conjunctions(
    atom_codes: Array, atom_sizes: Array, depth: int, min_size: int
) -> tuple[Array, sparse.csr_array, SmallConjunctions]:
    """Every conjunction of up to ``depth`` columns that holds at least ``min_size`` rows.

    Returns their codes (-1 in a free column) and their membership over the atoms, with the
    conjunctions of fewest columns first. One that is too small is noted, and never extended.
    """
    n_atoms, n_columns = atom_codes.shape
    depth = min(depth, n_columns)
    subject = f"sensitive_features with subgroup_depth={depth}"
    columns = np.ascontiguousarray(atom_codes.T)

    small = SmallConjunctions(np.zeros(n_atoms, dtype=bool))

    def extend(codes: Array, atoms: Array, parts: Array, used: tuple) -> Iterator[tuple]:
        for j in range(used[-1] + 1 if used else 0, n_columns):
            n_levels = int(columns[j].max()) + 1
            split, keys = refine(parts, len(codes), columns[j][atoms], n_levels)
            sizes = np.bincount(split, atom_sizes[atoms])
            large, longer = sizes >= min_size, codes[keys // n_levels]
            longer[:, j], inside = keys % n_levels, large[split]
            small.atoms[atoms[~inside]] = True
            if used:
                small.add(longer[~large], sizes[~large])
            if not large.any():
                continue
            found = longer[large], atoms[inside], (np.cumsum(large) - 1)[split[inside]], (*used, j)
            yield found
            if len(used) + 1 < depth:
                yield from extend(*found)

    free = np.full((1, n_columns), -1, dtype=atom_codes.dtype)
    everyone = np.arange(n_atoms, dtype=np.int32), np.zeros(n_atoms, dtype=np.intp)
    blocks, count = [(0, free[:0], sparse.csr_array((0, n_atoms), dtype=bool))], 0
    for codes, atoms, parts, used in extend(free, *everyone, ()):
        count += len(codes)
        SUBGROUPS.check(count, subject)
        entries = np.ones(len(atoms), dtype=bool), (parts.astype(np.int32), atoms)
        blocks.append((len(used), codes, sparse.csr_array(entries, shape=(len(codes), n_atoms))))
    blocks.sort(key=lambda block: block[0])
    membership = sparse.vstack([block[2] for block in blocks], format="csr", dtype=np.float64)
    return np.concatenate([block[1] for block in blocks]), membership, small


def with_every_value(groups: Groups) -> Groups:
    """Subgroups, with any value of a single column put back that was dropped as too small."""
    if groups.n_controls or (groups.n_groups == groups.n_atoms and (groups.codes >= 0).all()):
        return groups
    codes, members = [groups.codes], [groups.membership]
    alone = (groups.codes >= 0).sum(axis=1) == 1
    for column, values in enumerate(groups.atom_codes.T):
        dropped = np.setdiff1d(values, groups.codes[alone, column])
        codes.append(np.where(np.arange(len(groups.names)) == column, dropped[:, None], -1))
        atoms = np.flatnonzero(np.isin(values, dropped))
        entries = np.ones(len(atoms)), (np.searchsorted(dropped, values[atoms]), atoms)
        members.append(sparse.csr_array(entries, shape=(len(dropped), groups.n_atoms)))
    return replace(groups, codes=np.vstack(codes), membership=sparse.vstack(members, "csr"))
