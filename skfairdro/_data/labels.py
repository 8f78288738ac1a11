"""The user's class labels and class weights."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from skfairdro._data.columns import distinct
from skfairdro._data.containers import as_column, in_native_order
from skfairdro._utils import limits
from skfairdro._utils.text import SLIPS, column_subject, count_of_rows, twins, warn
from skfairdro._utils.types import Array, Floats, Indices


def read_numbers(y: Any, name: str = "y") -> Floats:
    """A regressor's targets or predictions, as one finite number a row."""
    y = as_column(y)
    if np.asarray(y).dtype.kind in "mMO" and (missing := np.count_nonzero(pd.isna(np.asarray(y)))):
        # A missing date or duration would be read as the least integer.
        raise ValueError(
            f"{name} must hold a finite number in each row, and is missing (NaN or NaT) in "
            f"{count_of_rows(int(missing))}. Drop them."
        )
    try:
        values = check_array(y, ensure_2d=False, dtype=np.float64, copy=True, input_name=name)
    except ValueError as error:
        raise ValueError(f"{name} must hold a finite number in each row. {error}") from error
    return column_or_1d(values, warn=True)


def read_labels(y: Any, name: str = "y", warn_of_shape: bool = False) -> Array:
    """``y`` as a 1-d array of the labels' own type, with none missing."""
    subject = column_subject(y, name)
    y = as_column(y)
    typed = isinstance(
        y, pd.Series | pd.api.extensions.ExtensionArray | list | tuple
    ) and not isinstance(getattr(y, "dtype", None), np.dtype)
    labels = in_native_order(np.asarray(y, dtype=object if typed else None))
    if labels.ndim != 1 and labels.shape[1:] != (1,):
        raise ValueError(
            f"{subject} has shape {labels.shape}; y should be a 1d array, with one label for "
            "each row."
        )
    labels = column_or_1d(labels, warn=True) if warn_of_shape else labels.ravel()
    if len(missing := np.flatnonzero(pd.isna(labels))):
        raise ValueError(
            f"{subject} has missing values: it contains NaN in {count_of_rows(len(missing))}, "
            f"the first in row {missing[0]}. Drop them; empty rows in a file are the usual cause."
        )
    if labels.dtype == object:
        kind = pd.api.types.infer_dtype(labels)
        if kind.startswith("mixed") and kind != "mixed-integer-float":
            raise ValueError(f"Unknown label type: {subject} mixes text with other values.")
        if kind != "string":
            return np.array(labels.tolist())
    return labels


def find_classes(labels: Array, y: Any) -> Array:
    """The sorted distinct labels: at least two, and not a continuous target."""
    subject = column_subject(y)
    found = np.unique(labels) if labels.dtype.kind == "f" else pd.unique(labels)
    if found.dtype.kind == "f":
        check_classification_targets(np.tile(found[:1000], 2))
    limits.CLASSES.check(len(found), subject)
    classes = np.sort(found.astype(labels.dtype))
    if len(classes) < 2:
        raise ValueError(
            f"{subject} has one class, {classes.tolist()[0]!r}; a classifier needs at least two."
        )
    check_spelling(classes.tolist(), subject)
    return classes


def check_spelling(labels: list[Any], subject: str) -> None:
    """Refuse one class label that is typed in two ways, and warn of one that looks like none.

    If there are just two, such as ``"A"`` and ``"a"``, they can only be the two classes.
    """
    for first, second, *_ in twins(labels)[:1] if len(labels) > 2 else ():
        raise ValueError(
            f"{subject} has the labels {first!r} and {second!r}, which differ only in {SLIPS}. "
            "If they are one class, spell them alike. If they are two, rename one."
        )
    for label in labels if len(labels) > 2 else ():
        if isinstance(label, str) and label.strip() in ("", "?"):
            warn(
                f"{subject} has the label {label!r}, which counts as a class. If it stands for a "
                "missing label, drop those rows."
            )


def distinct_labels(y: Any, name: str) -> tuple[Indices, list[Any]]:
    """Each row's code, and the distinct class labels that the codes point into."""
    codes, found = distinct(read_labels(y, name))
    if any(isinstance(label, Real) and not float(label).is_integer() for label in found[:1000]):
        raise ValueError(
            f"{column_subject(y, name)} holds continuous values such as {found[:3]}, where class "
            "labels are needed. Pass the output of predict, or apply a threshold."
        )
    limits.CLASSES.check(len(found), column_subject(y, name))
    return codes, found


def class_indices(y: Any, classes: ArrayLike, name: str = "y", whose: str = "") -> Indices:
    """Each label's position among ``classes``."""
    codes, found = distinct_labels(y, name)
    known = {label: index for index, label in enumerate(np.asarray(classes, object).tolist())}
    if unknown := [label for label in found if label not in known]:
        raise ValueError(
            f"{column_subject(y, name)} has the labels {unknown[:5]}, which are not among the "
            f"{whose}classes {list(known)[:20]}. Spell them the same, with no stray spaces, "
            "letter case or dots, or drop those rows."
        )
    return np.array([known[label] for label in found], dtype=np.intp)[codes]


def class_weights(class_weight: Any, classes: Array, y: Indices, weight: Floats) -> Floats:
    """``weight`` times each row's class weight: ``None``, ``"balanced"`` or a dict by label."""
    if class_weight is None:
        return weight
    if not isinstance(class_weight, Mapping):
        totals = np.bincount(y, weight, minlength=len(classes))
        return weight / np.where(totals > 0, totals, 1)[y]
    if unknown := [label for label in class_weight if label not in classes.tolist()]:
        raise ValueError(
            f"class_weight names {unknown}, but the classes are {classes.tolist()[:20]}."
        )
    by_class = np.array([class_weight.get(label, 1) for label in classes.tolist()], dtype=float)
    if not np.isfinite(by_class).all() or (by_class < 0).any() or not (by_class[y] @ weight):
        raise ValueError(
            f"class_weight must be finite, not negative and not all zero; got {class_weight}."
        )
    return weight * by_class[y]
