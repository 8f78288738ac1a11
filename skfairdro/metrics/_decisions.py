"""Labels, predictions and groups, checked and encoded together."""

import reprlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from skfairdro._data.containers import check_aligned, count_rows
from skfairdro._data.groups.encode import encode_groups
from skfairdro._data.groups.membership import Groups
from skfairdro._utils.limits import CLASSES
from skfairdro._utils.text import SLIPS, spelling
from skfairdro._utils.types import Floats, Indices
from skfairdro._utils.validation import check_sample_weight
from skfairdro.metrics._cells import Cells
from skfairdro.metrics._criteria import Criterion, resolve_pos_label


@dataclass(frozen=True)
class Decisions:
    """Rows as the metrics need them. ``y`` and ``predicted`` are indices into ``classes``."""

    classes: list
    positive: int | None
    y: Indices | None
    predicted: Indices | None
    proba: Floats | None
    groups: Groups
    weight: Floats
    min_group_size: int

    def cells(self, criterion: Criterion) -> Cells:
        if self.y is None and criterion.needs_labels:
            raise ValueError(f"{criterion.name} needs the true labels, and y_true is None.")
        return Cells(
            criterion,
            self.groups,
            np.zeros(len(self.weight), dtype=np.intp) if self.y is None else self.y,
            n_classes=len(self.classes),
            positive=self.positive,
            sample_weight=self.weight,
            min_group_size=self.min_group_size,
        )


def read_decisions(
    y_true: Any,
    y_pred: Any,
    sensitive_features: Any,
    criteria: Sequence[Criterion],
    *,
    y_proba: Any = None,
    classes: Any = None,
    groups: Groups | None = None,
    pos_label: Any = None,
    sample_weight: Any = None,
    min_group_size: int = 1,
    **grouping: Any,
) -> Decisions:
    """Check the arguments that the metrics share.

    ``classes`` are a model's, if there is one; ``groups`` are given if they are already encoded.
    """
    n_rows = count_rows(sensitive_features, "sensitive_features")
    check_aligned(
        y_true=y_true,
        y_pred=y_pred,
        y_proba=y_proba,
        sensitive_features=sensitive_features,
        sample_weight=sample_weight,
    )
    if not n_rows:
        raise ValueError("sensitive_features has no rows; there is nothing to compare.")
    if groups is None:
        groups = encode_groups(sensitive_features, min_group_size=min_group_size, **grouping)
    given = {"y_true": y_true, "y_pred": y_pred, "the model's classes_": classes}
    read = {name: read_labels(values, name) for name, values in given.items() if values is not None}
    labels = _unite({name: distinct for name, (_, distinct) in read.items()}, pos_label)
    pos_label = resolve_pos_label(labels, pos_label, criteria)
    positive = None if pos_label is None else labels.index(pos_label)
    indices = {
        name: np.array([labels.index(label) for label in distinct], dtype=np.intp)[codes]
        for name, (codes, distinct) in read.items()
    }
    columns = indices.get("the model's classes_", np.arange(len(labels)))
    proba = None if y_proba is None else _read_proba(y_proba, columns, len(labels), positive)
    weight = check_sample_weight(sample_weight, n_rows)
    y, predicted = indices.get("y_true"), indices.get("y_pred")
    return Decisions(labels, positive, y, predicted, proba, groups, weight, min_group_size)


def read_labels(values: Any, name: str) -> tuple[Indices, list]:
    """Each row's code, and the distinct labels that the codes point into."""
    if isinstance(column := getattr(values, "name", None), str) and column:
        name = f"{name} (column {column!r})"
    array = np.asarray(values, dtype=None if hasattr(values, "__array__") else object)
    if array.ndim != 1 and array.shape[1:] != (1,):
        raise ValueError(f"{name} has shape {array.shape}; pass one label for each row.")
    codes, distinct = pd.factorize(array.ravel())
    if (codes < 0).any():
        raise ValueError(f"{name} has missing values. Drop those rows, or fill in their labels.")
    if any(isinstance(label, Real) and not float(label).is_integer() for label in distinct[:1000]):
        raise ValueError(
            f"{name} holds continuous values such as {reprlib.repr(distinct[:3].tolist())}, "
            "where class labels are needed. Pass the output of predict, or apply a threshold."
        )
    CLASSES.check(len(distinct), name)
    return codes, [label.item() if isinstance(label, np.generic) else label for label in distinct]


def _unite(found: dict[str, list], pos_label: Any) -> list:
    """All the classes in order; a lone class is given the other one, if that can be told."""
    try:
        labels = sorted(set().union(*found.values()))
    except TypeError as error:
        held = "; ".join(f"{name} has {reprlib.repr(labels)}" for name, labels in found.items())
        raise ValueError(f"The labels mix text and numbers: {held}. Use one coding.") from error
    if len({spelling(str(label)) for label in labels}) < len(labels):
        warnings.warn(
            f"Some of the labels {reprlib.repr(labels)} differ only in {SLIPS}, and "
            "count as different classes. If they are the same, clean them.",
            stacklevel=4,
        )
    if len(labels) >= 2:
        return labels
    if not labels:
        return [0, 1]
    (label,) = labels
    if pos_label not in (None, label) and isinstance(pos_label, str) == isinstance(label, str):
        return sorted([label, pos_label])
    if label in (-1, 0, 1):
        return [label, type(label)(1)] if label < 1 else [type(label)(0), label]
    return [f"not {label}" if isinstance(label, str) else label - 1, label]


def _read_proba(y_proba: Any, columns: NDArray, n_classes: int, positive: int | None) -> NDArray:
    """Probabilities with a column for each class; ``columns`` are the classes of those given."""
    given = np.asarray(y_proba, dtype=np.float64)
    if not ((given >= 0) & (given <= 1 + 1e-6)).all():
        raise ValueError("y_proba must hold probabilities, from 0 to 1, with none missing.")
    proba = np.zeros((len(given), n_classes))
    if given.ndim == 1 and positive is not None:
        proba[:, positive], proba[:, 1 - positive] = given, 1 - given
    elif given.shape[1:] == (len(columns),):
        proba[:, columns] = given
    else:
        raise ValueError(
            f"y_proba has shape {given.shape}, and there are {len(columns)} classes. Pass a "
            "column for each class, in sorted order, as predict_proba gives."
        )
    return proba
