"""Combinations of column values: atoms, and the overlapping subgroups over them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from skfairdro._data.groups.membership import Dropped, Groups
from skfairdro._utils.limits import SUBGROUPS
from skfairdro._utils.text import count_of_rows
from skfairdro._utils.types import Mask

_MOST_NAMED = 4


def refine(parts: NDArray, n_parts: int, codes: NDArray, n_codes: int) -> tuple[NDArray, NDArray]:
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

    def add(self, codes: NDArray, sizes: NDArray) -> None:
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
    atom_codes: NDArray, atom_sizes: NDArray, depth: int, min_size: int
) -> tuple[NDArray, sparse.csr_array, SmallConjunctions]:
    """Every conjunction of up to ``depth`` columns that holds at least ``min_size`` rows.

    Returns their codes (-1 in a free column) and their membership over the atoms, with the
    conjunctions of fewest columns first. One that is too small is noted, and never extended.
    """
    n_atoms, n_columns = atom_codes.shape
    depth = min(depth, n_columns)
    subject = f"sensitive_features with subgroup_depth={depth}"
    columns = np.ascontiguousarray(atom_codes.T)

    small = SmallConjunctions(np.zeros(n_atoms, dtype=bool))

    def extend(codes: NDArray, atoms: NDArray, parts: NDArray, used: tuple) -> Iterator[tuple]:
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
