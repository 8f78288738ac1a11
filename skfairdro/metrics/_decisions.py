"""Labels, predictions and groups, checked and encoded together."""

import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
from sklearn.base import is_regressor

from skfairdro._data.containers import as_table, check_aligned, is_frame
from skfairdro._data.groups.columns import read_people
from skfairdro._data.labels import check_spelling, distinct_labels, read_numbers
from skfairdro._data.levels import respell
from skfairdro._models.predictions import Link
from skfairdro._models.probe import check_columns
from skfairdro._models.stack import ModelStack
from skfairdro._utils.text import warn
from skfairdro._utils.types import Array, Classifier, Floats, Indices, Model
from skfairdro._utils.validation import check_sample_weight
from skfairdro.metrics._cells import GroupedRows
from skfairdro.metrics._comparison import Comparison
from skfairdro.metrics._criteria import Criterion, LevelCriterion
from skfairdro.metrics._favourable import check_one_sided, find_positive
from skfairdro.metrics._regression import check_targets, suited


@dataclass(frozen=True, eq=False)
class Decisions(GroupedRows):
    """Grouped rows with what a model said of them. ``predicted`` holds class indices.

    For a regressor it holds the predictions, as does the one column of ``proba``.
    """

    classes: Any
    predicted: Any
    proba: Floats | None

    @classmethod
    def read(
        cls,
        y_true: Any,
        y_pred: Any,
        comparisons: Sequence[Comparison],
        criteria: Sequence[Criterion] = (),
        power: float | None = None,
        *,
        y_proba: Any = None,
        classes: Any = None,
        pos_label: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
    ) -> Self:
        """Check the rows for ``criteria``. They are in the groups of the first comparison.

        With the ``power`` of a loss, the predictions are a regressor's. ``classes`` are a model's.
        ``groups`` is the user's argument, with an id for the person of each row.
        """
        first = comparisons[0]
        check_aligned(y_true=y_true, y_pred=y_pred, y_proba=y_proba, sample_weight=sample_weight)
        if not (n_rows := len(first.groups.atoms)):
            raise ValueError("sensitive_features has no rows; there is nothing to compare.")
        criteria = [suited(criterion, power) for criterion in criteria]
        if power is None:
            labels, y, predicted, columns = _read_labels(y_true, y_pred, classes, pos_label, n_rows)
            positive = find_positive(labels, pos_label, criteria)
            proba = None if y_proba is None else _read_proba(y_proba, columns, labels, positive)
        else:
            of_classes = {"y_proba": y_proba, "classes": classes, "pos_label": pos_label}
            if given := [name for name, value in of_classes.items() if value is not None]:
                raise ValueError(
                    f"{given[0]} is for a classifier, and the criterion is a regressor's."
                )
            y, predicted = _read_quantities(y_true, y_pred, power)
            labels, positive, proba = None, None, predicted[:, None]
        if any(comparison.reference is not None for comparison in comparisons):
            check_one_sided(criteria, labels, pos_label)
        weight, link = check_sample_weight(sample_weight, n_rows), Link(power=power or 0.0)
        rows = first.groups, y, weight, labels, positive, first.request.min_group_size
        return cls(*rows, predicted, proba, link=link, people=read_people(groups))

    @classmethod
    def of_model(
        cls,
        model: Model,
        X: Any,
        y: Any,
        comparisons: Sequence[Comparison],
        criterion: Criterion | None,
        pos_label: Any,
        sample_weight: Any,
        always_predict: bool = False,
    ) -> Self:
        """Ask a model for what ``criterion`` compares. A ``pos_label`` of None is the model's."""
        check_columns(model, X)
        stack = ModelStack.of(model)
        power = power_of(stack, criterion)
        scored = power is None and criterion is not None and not criterion.on_decisions
        return cls.read(
            y,
            model.predict(X) if always_predict or not scored else None,
            comparisons,
            [criterion] if criterion else [],
            power,
            y_proba=cast(Classifier, model).predict_proba(X) if scored else None,
            classes=getattr(model, "classes_", None),
            pos_label=stack.request.overridden(pos_label=pos_label).pos_label,
            sample_weight=sample_weight,
        )

    def within(self, comparison: Comparison) -> Self:
        """The same rows, in the groups of another comparison."""
        return replace(self, groups=comparison.groups)


def power_of(stack: ModelStack, criterion: Criterion | None) -> float | None:
    """The power of a regressor's loss; None for a classifier."""
    model = stack.outer.model
    declared = hasattr(model, "__sklearn_tags__")
    if not (is_regressor(model) if declared else isinstance(criterion, LevelCriterion)):
        return None
    net = stack.fair and stack.fair.info.net
    return net.link.power if net else 0.0


def _read_labels(
    y_true: Any, y_pred: Any, classes: Any, pos_label: Any, n_rows: int
) -> tuple[list, Indices | None, Indices | None, Indices]:
    """All the classes in order, and the indices into them of the three arguments' labels."""
    given = {"y_true": y_true, "y_pred": y_pred, "the model's classes_": classes}
    read = {
        name: distinct_labels(values, name) for name, values in given.items() if values is not None
    }
    labels = _unite({name: distinct for name, (_, distinct) in read.items()}, pos_label)
    if classes is None and len(read) == 2:
        _check_one_coding(read["y_true"][1], read["y_pred"][1], n_rows)
    indices = {
        name: np.array([labels.index(label) for label in distinct], dtype=np.intp)[codes]
        for name, (codes, distinct) in read.items()
    }
    columns = indices.get("the model's classes_", np.arange(len(labels)))
    return labels, indices.get("y_true"), indices.get("y_pred"), columns


def _read_quantities(y_true: Any, y_pred: Any, power: float) -> tuple[Any, Any]:
    y = None if y_true is None else read_numbers(y_true, "y_true")
    predicted = read_numbers(y_pred, "y_pred")
    if y is not None:
        check_targets(y, power, "y_true")
    if power and (predicted <= 0).any():
        raise ValueError("y_pred must be above zero for the Poisson and Tweedie losses.")
    return y, predicted


def _check_one_coding(true: list, predicted: list, n_rows: int) -> None:
    """Labels and predictions that each have a class which the other lacks are suspect."""
    if set(true) <= set(predicted) or set(predicted) <= set(true):
        return
    found = f"The true labels are {sorted(true)[:10]} and the predictions {sorted(predicted)[:10]}"
    if len(true) == len(predicted) == 2 and n_rows >= 20:
        raise ValueError(f"{found}: two codings of the same classes. Use one for both.")
    if len(true) > 1:
        warn(f"{found}. If these are two codings of the same classes, use one for both.")


def _unite(found: dict[str, list], pos_label: Any) -> list:
    """All the classes in order; a lone class is given the other one, if that can be told."""
    try:
        labels = sorted(set().union(*found.values()))
    except TypeError as error:
        held = "; ".join(f"{name} has {reprlib.repr(labels)}" for name, labels in found.items())
        raise ValueError(f"The labels mix text and numbers: {held}. Use one coding.") from error
    check_spelling(labels, " or ".join(found))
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


def _named_classes(y_proba: Any, labels: list) -> Array | None:
    """The class of each column of a frame that is named by class; None if it goes by position.

    A name may end in the class, as ``proba_yes`` does.
    """
    if not is_frame(y_proba):
        return None
    names = as_table(y_proba).columns.tolist()
    if names == list(range(len(names))):
        return None

    def class_of(name: Any) -> int | None:
        parts = re.split(r"[ _:(=\[]", str(name).rstrip(")]"), maxsplit=1)
        found = respell([name, parts[-1], re.sub(r"^\D+", "", str(name))], labels)
        return next((labels.index(each) for each in found if each in labels), None)

    classes = list(map(class_of, names))
    if all(each is None for each in classes):
        return None
    if None in classes or sorted(classes) != list(range(len(labels))):  # type: ignore[type-var]
        raise ValueError(
            f"y_proba has the columns {reprlib.repr(names)}, and the classes are "
            f"{reprlib.repr(labels)}. Name one column after each class, or pass an array."
        )
    return np.array(classes)


def _read_proba(y_proba: Any, columns: Array, labels: list, positive: int | None) -> Array:
    """Probabilities with a column for each class; ``columns`` are the classes of those given."""
    if (named := _named_classes(y_proba, labels)) is not None:
        columns = named
    given = np.asarray(y_proba, dtype=np.float64)
    if not ((given >= 0) & (given <= 1 + 1e-6)).all():
        raise ValueError("y_proba must hold probabilities, from 0 to 1, with none missing.")
    proba = np.zeros((len(given), len(labels)))
    if given.ndim == 1 and positive is not None:
        proba[:, positive], proba[:, 1 - positive] = given, 1 - given
    elif given.shape[1:] == (len(columns),):
        proba[:, columns] = given
    else:
        raise ValueError(
            f"y_proba has shape {given.shape}, and there are {len(columns)} classes. Pass a "
            "column for each class, in sorted order, as predict_proba gives. For a regressor's "
            "predictions, pass loss."
        )
    return proba
