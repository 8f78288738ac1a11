"""Which rows belong to which groups."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from skfairdro._utils.text import level_text
from skfairdro._utils.types import Array, Floats, Indices, Mask

# The labels that pandas, polars and NumPy give to columns that have no name.
DEFAULT_LABEL = re.compile(r"(?:column_|Unnamed: |f)?(\d+)")


@dataclass(frozen=True, eq=False)
class Dropped:
    """The conjunctions that were too small to be subgroups: their atoms, and a few as text."""

    atoms: Indices = field(default_factory=lambda: np.zeros(0, np.intp))
    texts: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Groups:
    """Groups of rows, which may overlap.

    An atom is one distinct combination of all the sensitive columns. Each row is in one atom and
    each group is a union of atoms, so a sum by group costs rows plus memberships.

    Attributes
    ----------
    names : tuple of str
        The sensitive columns.
    levels : tuple of list
        The distinct values of each column, which the codes point into.
    codes : ndarray of shape (n_groups, n_columns)
        Each group's values; -1 in a column that a subgroup leaves free.
    atoms : ndarray of shape (n_rows,)
        Each row's atom; -1 if a value is missing and ignored.
    atom_codes : ndarray of shape (n_atoms, n_columns)
        Each atom's values.
    membership : sparse array of shape (n_groups, n_atoms)
        One where the group holds the atom: the identity unless there are subgroups.
    dropped : Dropped
    n_controls : int
        How many of the first columns define strata. Groups are compared only within a stratum.
    reference : tuple of int or None
        The codes, in the other columns, of the group with which alone the others are compared.
    estimated : bool
        Whether rows are members in part, as ``probabilities`` describes. Each row is then an atom.
    """

    names: tuple[str, ...]
    levels: tuple[list, ...]
    codes: NDArray[np.integer]
    atoms: Indices
    atom_codes: NDArray[np.integer]
    membership: sparse.csr_array
    dropped: Dropped = field(default_factory=Dropped)
    n_controls: int = 0
    reference: tuple[int, ...] | None = None
    estimated: bool = False

    @property
    def all_pairs(self) -> bool:
        """Whether every group is compared with every other."""
        return not self.n_controls and self.reference is None

    @property
    def overlap(self) -> bool:
        """Whether some row is in two groups."""
        return bool(self.membership.sum(axis=0).max(initial=0) > 1)

    @cached_property
    def strata(self) -> Indices:
        """The groups of each stratum, as a row. Every stratum has every group, in the same order.

        So ``values[..., strata]`` has an axis over strata, and a last one to reduce within each.
        """
        first = (self.codes[:, : self.n_controls] == self.codes[:1, : self.n_controls]).all(axis=1)
        return np.arange(self.n_groups).reshape(-1 if self.n_groups else 1, first.sum())

    @cached_property
    def is_reference(self) -> Mask:
        """Which group of each stratum is the reference."""
        if self.reference is None:
            return np.zeros(self.n_groups, dtype=bool)
        return (self.codes[:, self.n_controls :] == self.reference).all(axis=1)

    def two_sided(self) -> "Groups":
        """The same groups, without a reference."""
        return replace(self, reference=None)

    @property
    def n_groups(self) -> int:
        return len(self.codes)

    @property
    def n_atoms(self) -> int:
        return len(self.atom_codes)

    @cached_property
    def labels(self) -> list:
        """Each group's value; with several columns a tuple, with None in a free column."""
        columns = [
            [levels[code] if code >= 0 else None for code in column]
            for levels, column in zip(self.levels, self.codes.T.tolist(), strict=True)
        ]
        return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))

    @cached_property
    def titles(self) -> list[str]:
        """Each group as text for a reader: ``Female``, or ``sex=Female, race=Asian``."""
        return self.spelled(level_text)

    def spelled(self, show: Callable[[Any], str]) -> list[str]:
        """The ``titles``, with each level as ``show`` writes it."""
        texts = [_texts(levels, show) for levels in self.levels]
        if len(texts) == 1:
            return [texts[0][code] for code in self.codes[:, 0]]
        return [
            ", ".join(f"{self.names[j]}={texts[j][c]}" for j, c in enumerate(row) if c >= 0)
            for row in self.codes.tolist()
        ]

    def index(self) -> pd.Index:
        """The index of a table with a row for each group; NaN marks a free column."""
        levels = [pd.Index(values, tupleize_cols=False) for values in self.levels]
        if len(levels) == 1:
            return levels[0][self.codes[:, 0]].rename(self.names[0])
        return pd.MultiIndex(levels=levels, codes=list(self.codes.T), names=self.names)

    def take(self, rows: Any) -> "Groups":
        """The same groups, on some of the rows."""
        return replace(self, atoms=self.atoms[rows])

    def only(self, among: Any) -> "Groups":
        """The same groups, of which only those ``among`` keep their rows."""
        kept = np.zeros(self.n_groups)
        kept[among] = 1
        return replace(self, membership=sparse.diags_array(kept, format="csr") @ self.membership)

    def by_atom(self) -> "Groups":
        """The same rows, with each atom as a group, and no strata."""
        identity = sparse.eye_array(self.n_atoms, format="csr")
        return Groups(
            self.names, self.levels, self.atom_codes, self.atoms, self.atom_codes, identity
        )

    def totals(self, values: ArrayLike) -> Floats:
        """Sum row values of shape (n,) or (n, k) by group."""
        values = np.asarray(values)
        if values.ndim == 2:
            return np.column_stack([self.totals(column) for column in values.T])
        return self.membership @ np.bincount(self.atoms + 1, values, self.n_atoms + 1)[1:]

    def crosstab(self, kinds: Array, n_kinds: int, weight: Array) -> Floats:
        """Sum ``weight`` by group and by each row's kind, an integer below ``n_kinds``."""
        cells = (self.atoms + 1) * n_kinds + kinds
        by_atom = np.bincount(cells, weight, (self.n_atoms + 1) * n_kinds)
        return self.membership @ by_atom.reshape(-1, n_kinds)[1:]

    def rows_of(self, group: int) -> NDArray[np.integer]:
        """The positions of one group's rows."""
        start, stop = self.membership.indptr[group : group + 2]
        return self._rows_by_atom[self.membership.indices[start:stop]].indices

    def members(self) -> sparse.csr_array:
        """How far each row belongs to each group, of shape (n_groups, n_rows)."""
        return self.membership @ self._rows_by_atom

    def headcounts(self, people: Indices, among: Mask) -> Indices:
        """How many ``people`` have, in each group, one of the rows ``among``."""
        rows = np.flatnonzero(among)
        shape = len(people), people.max(initial=0) + 1
        by_person = sparse.csr_array((np.ones(len(rows)), (rows, people[rows])), shape)
        return np.diff((self.members() @ by_person).indptr).astype(np.intp)

    @cached_property
    def _rows_by_atom(self) -> sparse.csr_array:
        rows = np.flatnonzero(self.atoms >= 0)
        entries = (np.ones(len(rows), dtype=bool), (self.atoms[rows], rows))
        return sparse.csr_array(entries, shape=(self.n_atoms, len(self.atoms)))


def _texts(levels: list, show: Callable[[Any], str]) -> list[str]:
    """The levels as typed, or quoted if two of them would otherwise read the same."""
    texts = [show(level) for level in levels]
    distinct = {text.strip() for text in texts} - {""}
    return texts if len(distinct) == len(texts) else [repr(level) for level in levels]


def own_names(names: Iterable[str]) -> list[str]:
    """The names that the user gave to sensitive and control columns."""
    ours = "sensitive_feature_", "control_feature_"
    return [name for name in names if not (name.startswith(ours) or DEFAULT_LABEL.fullmatch(name))]


def no_groups(n_rows: int) -> Groups:
    """Rows for which no sensitive column was given."""
    none = np.zeros((0, 0), dtype=np.int32)
    return Groups((), (), none, np.full(n_rows, -1), none, sparse.csr_array((0, 0)))
