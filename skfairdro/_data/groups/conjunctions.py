"""Combinations of column values: atoms, and the overlapping subgroups over them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from skfairdro._data.groups.membership import Groups
from skfairdro._utils.limits import SUBGROUPS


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


def find_conjunctions(
    atom_codes: NDArray, atom_sizes: NDArray, depth: int, min_size: int
) -> tuple[NDArray, sparse.csr_array]:
    """Every conjunction of up to ``depth`` columns that holds at least ``min_size`` rows.

    Returns their codes (-1 in a free column) and their membership over the atoms, with the
    conjunctions of fewest columns first. One that is too small is never extended.
    """
    n_atoms, n_columns = atom_codes.shape
    depth = min(depth, n_columns)
    subject = f"sensitive_features with subgroup_depth={depth}"
    columns = np.ascontiguousarray(atom_codes.T)

    def extend(codes: NDArray, atoms: NDArray, parts: NDArray, used: tuple) -> Iterator[tuple]:
        for j in range(used[-1] + 1 if used else 0, n_columns):
            n_levels = int(columns[j].max()) + 1
            split, keys = refine(parts, len(codes), columns[j][atoms], n_levels)
            large = np.bincount(split, atom_sizes[atoms]) >= min_size
            if not large.any():
                continue
            longer = codes[keys[large] // n_levels]
            longer[:, j] = keys[large] % n_levels
            inside = large[split]
            found = longer, atoms[inside], (np.cumsum(large) - 1)[split[inside]], (*used, j)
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
    return np.concatenate([block[1] for block in blocks]), membership


def with_every_value(groups: Groups) -> Groups:
    """Subgroups, with any value of a single column put back that was dropped as too small."""
    if groups.n_groups == groups.n_atoms and (groups.codes >= 0).all():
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
