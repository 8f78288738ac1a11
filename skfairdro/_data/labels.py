"""The user's class labels and class weights."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from skfairdro._utils import limits
from skfairdro._utils.text import SLIPS, spelling, target_name
from skfairdro._utils.types import Floats, Indices


def read_labels(y: Any) -> NDArray[Any]:
    """``y`` as a 1-d array of the labels' own type, with none missing."""
    subject = target_name(y)
    typed = isinstance(y, pd.Series | list | tuple) and not isinstance(
        getattr(y, "dtype", None), np.dtype
    )
    labels = column_or_1d(np.asarray(y, dtype=object if typed else None), warn=True)
    if len(missing := np.flatnonzero(pd.isna(labels))):
        raise ValueError(
            f"{subject} contains NaN: {len(missing):,} labels are missing, the first in row "
            f"{missing[0]}. Drop those rows; empty rows in a file are the usual cause."
        )
    if labels.dtype == object:
        kind = pd.api.types.infer_dtype(labels)
        if kind.startswith("mixed") and kind != "mixed-integer-float":
            raise ValueError(f"Unknown label type: {subject} mixes text with other values.")
        if kind != "string":
            return np.array(labels.tolist())
    return labels


def find_classes(labels: NDArray[Any], y: Any) -> NDArray[Any]:
    """The sorted distinct labels: at least two, and not a continuous target."""
    subject = target_name(y)
    found = np.unique(labels) if labels.dtype.kind == "f" else pd.unique(labels)
    if found.dtype.kind == "f":
        check_classification_targets(np.tile(found[:1000], 2))
    limits.CLASSES.check(len(found), subject)
    classes = np.sort(found.astype(labels.dtype))
    if len(classes) < 2:
        raise ValueError(
            f"{subject} has one class, {classes.tolist()[0]!r}; a classifier needs at least two."
        )
    _warn_of_slips([label for label in classes.tolist() if isinstance(label, str)], subject)
    return classes


def _warn_of_slips(labels: list[str], subject: str) -> None:
    spellings: dict[str, str] = {}
    for label in labels:
        if (twin := spellings.setdefault(spelling(label), label)) != label:
            warnings.warn(
                f"{subject} has the labels {twin!r} and {label!r}, which differ only in {SLIPS}, "
                "and count as different classes.",
                stacklevel=3,
            )
        elif len(labels) > 2 and label.strip() in ("", "?"):
            warnings.warn(
                f"{subject} has the label {label!r}, which counts as a class. If it stands for a "
                "missing label, drop those rows.",
                stacklevel=3,
            )


def class_indices(labels: NDArray[Any], classes: NDArray[Any]) -> Indices:
    """Each label's position among ``classes``."""
    rows, found = pd.factorize(labels.astype(np.float64) if labels.dtype.kind == "f" else labels)
    known = {label: index for index, label in enumerate(classes.tolist())}
    if unknown := [label for label in found.tolist() if label not in known]:
        raise ValueError(
            f"y has the labels {unknown[:5]}, which are not among the model's classes "
            f"{classes.tolist()[:20]}."
        )
    return np.array([known[label] for label in found.tolist()], dtype=np.intp)[rows]


def class_weights(class_weight: Any, classes: NDArray[Any], y: Indices, weight: Floats) -> Floats:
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
