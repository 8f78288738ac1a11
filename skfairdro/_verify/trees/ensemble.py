"""The one form in which every library's trees are read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from scipy import sparse

from skfairdro._data.columns import numbers
from skfairdro._data.containers import as_table, container_of
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro._verify.model import Uncertifiable
from skfairdro._verify.trees.links import Link

MOST_NODES = 10_000_000
ABSENT = (0.0, 0.0)
"""The ``blank`` of a model that takes an absent sparse cell for missing, and a stored 0 for 0."""


@dataclass(frozen=True, eq=False)
class Tree:
    """Arrays by node. Node 0 is the root, and ``left`` is negative at a leaf.

    A row goes left if its ``feature`` is at most ``threshold``; or at a node in ``categories``,
    if the feature's integer part is listed there; or if it is NaN, where ``missing_left``. The
    ``value`` of its leaf is added to the sum that is numbered ``channel``.
    """

    left: Indices
    right: Indices
    feature: Indices
    threshold: Floats
    missing_left: Mask
    value: Floats
    channel: int = 0
    categories: Mapping[int, Indices] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Sums of ``trees`` that start at ``offset``, give or take ``error``, and then pass ``link``.

    ``encode`` makes the trees' features from the model's inputs, column for column. A numeric
    feature does not decrease with its input, but may be NaN for inputs in the closed range
    ``blank``, which the model takes for missing.
    """

    trees: Sequence[Tree]
    link: Link
    offset: Floats
    encode: Callable[[Any], Floats]
    error: float = 0.0
    blank: tuple[float, float] | None = None


def refuse(model: object, cause: str) -> NoReturn:
    raise Uncertifiable(f"{type(model).__name__} {cause}")


def is_exactly(model: object, *kinds: type) -> bool:
    """Whether ``model`` is of one of these types. A subclass of one is refused."""
    if type(model) not in kinds and isinstance(model, kinds):
        parent = next(kind for kind in type(model).__mro__ if kind in kinds).__name__
        refuse(model, f"is a subclass of {parent}, so it may predict in a way of its own.")
    return type(model) in kinds


def check_size(model: object, n_nodes: int) -> None:
    if n_nodes > MOST_NODES:
        refuse(
            model,
            f"has {n_nodes:,} nodes, past the limit of {MOST_NODES:,}. With more than two classes, "
            "a forest's nodes count once for each class. Use fewer or shallower trees.",
        )


@np.errstate(over="ignore", invalid="ignore")
def before_rounding(thresholds: Any) -> Floats:
    """The greatest float64 values that are at most ``thresholds`` once rounded to float32."""
    below = np.asarray(thresholds).astype(np.float32)
    below = np.where(below > thresholds, np.nextafter(below, -np.inf), below)
    above = np.nextafter(below, np.inf).astype(np.float64).clip(max=2.0**128)
    middle = (below.astype(np.float64).clip(min=-(2.0**128)) + above) / 2
    return np.where(middle.astype(np.float32) > below, np.nextafter(middle, -np.inf), middle)


def as_matrix(
    inputs: Any, categories: Mapping[int, Any] | None = None, absent: float = 0
) -> Floats:
    """``inputs`` as a new float64 matrix, with ``absent`` where a sparse one stores nothing.

    The columns in ``categories`` become positions in the lists there, or NaN. Where the list is
    None, they become their own codes.
    """
    table, categories = as_table(inputs), categories or {}
    if sparse.issparse(table):
        matrix, stored = np.full(table.shape, float(absent)), table.tocoo()
        matrix[stored.coords] = stored.data
        return matrix
    if not isinstance(table, pd.DataFrame):
        return np.array(table, dtype=np.float64)
    matrix = np.empty(table.shape)
    for j, (name, column) in enumerate(table.items()):
        if j in categories:
            known = categories[j]
            codes = (column if known is None else column.cat.set_categories(known)).cat.codes
            matrix[:, j] = np.where(codes < 0, np.nan, codes)
        else:
            matrix[:, j] = numbers(column, name)
    return matrix


def categorical_columns(model: object, inputs: Any) -> list[int]:
    """The positions of the columns that have a category dtype."""
    dtypes = table.dtypes if isinstance(table := as_table(inputs), pd.DataFrame) else []
    found = [j for j, dtype in enumerate(dtypes) if isinstance(dtype, pd.CategoricalDtype)]
    if found and container_of(inputs) != "pandas":
        refuse(model, "gets categories from a frame that is not pandas'. Convert X to pandas.")
    return found


def set_bits(words: Any) -> Indices:
    """The members of a set that is kept in 32-bit words."""
    octets = np.ascontiguousarray(words, dtype="<u4").view(np.uint8)
    return np.flatnonzero(np.unpackbits(octets, bitorder="little"))
