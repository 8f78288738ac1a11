"""The arguments of an audit, checked, and the model's first answers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.containers import (
    check_aligned,
    column_names,
    count_rows,
    indexable,
    keep_columns,
    table_or_none,
    take_rows,
)
from skfairdro._data.groups.arguments import GroupData
from skfairdro._data.groups.columns import read_people
from skfairdro._data.groups.encode import read_groups
from skfairdro._data.groups.membership import Groups, no_groups
from skfairdro._data.labels import class_indices, distinct_labels
from skfairdro._models.probe import check_columns, gives_pairwise_scores
from skfairdro._models.stack import ModelStack
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.text import quietly, some
from skfairdro._utils.types import Classifier, Floats
from skfairdro._utils.validation import check_sample_weight
from skfairdro.inspection._audit.inputs import AuditInputs, ask_scores, by_class, predict
from skfairdro.metrics._comparison import Comparison
from skfairdro.metrics._criteria import Criterion, LevelCriterion, counts_errors, resolve_criteria
from skfairdro.metrics._decisions import Decisions, power_of
from skfairdro.metrics._favourable import are_flags, unknown_favourable
from skfairdro.metrics._group_options import find_comparisons

_WIDEST_RATIO = 1e100  # of weights, whose squares must not vanish
_MOST_COLUMNS = 10_000


def read_inputs(
    model: Classifier | None,
    X: Any,
    y: Any,
    data: GroupData,
    *,
    alpha: float,
    y_pred: Any = None,
    y_proba: Any = None,
    weight: Floats | None = None,
    pos_label: Any = None,
    label_names: Mapping[Any, Any] | None = None,
    outcome_names: Mapping[Any, Any] | None = None,
    constraint: Any = None,
    **options: Any,
) -> AuditInputs:
    """The ``options`` are those of ``find_comparisons``. One that is None follows the model."""
    _check_source(model, X, y_pred, y_proba)
    stack = ModelStack.of(model)
    check_columns(model, X)
    criteria = [] if constraint is None else resolve_criteria(constraint)
    power = power_of(stack, next((c for c in criteria if isinstance(c, LevelCriterion)), None))
    names = {"label_names": label_names, "outcome_names": outcome_names}
    of_classes = {"pos_label": pos_label, "y_proba": y_proba, **names}
    if power is not None and (given := [k for k, v in of_classes.items() if v is not None]):
        raise ValueError(f"{given[0]} is for a classifier, and this is the audit of a regressor.")
    if not (every_column := data.has_groups):
        data = data._replace(sensitive_features=stack.sensitive_features(X))
    check_aligned(X=X, y=y, y_pred=y_pred, y_proba=y_proba, **data.given)
    classes = getattr(model, "classes_", None) if power is None else None
    if y is not None and power is None:  # refusals come before the work
        class_indices(y, distinct_labels(y, "y")[1] if classes is None else classes)
    if data.has_groups:
        comparisons = _with_groups(
            find_comparisons(data, stack, every_column=every_column, **options)
        )
    else:
        refuse_without_groups(control_features=data.control_features, **options)
        n_rows = count_rows(y_pred, "y_pred") if model is None else count_rows(X, "X")
        if not n_rows:
            raise ValueError(f"{'y_pred' if model is None else 'X'} has no rows to audit.")
        comparisons = (Comparison.of(no_groups(n_rows), stack.request),)
    if model is not None:
        y_pred = predict(model, X, data.sensitive_features)
    if model is not None and power is None and hasattr(model, "predict_proba"):
        y_proba = ask_scores(model, "predict_proba", X)
    pos_label = stack.request.pos_label if pos_label is None else pos_label
    answers = {"y_proba": y_proba, "classes": classes, "pos_label": pos_label}
    decisions = Decisions.read(y, y_pred, comparisons, (), power, sample_weight=weight, **answers)
    if (people := read_people(data.groups)) is not None and np.bincount(people).max() > 1:
        decisions = replace(decisions, people=people, fewest_people=FEWEST_PEOPLE)
    if power is None and pos_label is None:
        if model is None and np.ndim(y_proba) == 1 and not are_flags(decisions.classes):
            raise unknown_favourable("The meaning of a y_proba with one column", decisions.classes)
        if options.get("reference_group") is not None:
            judged = constraint or stack.request.constraint
            _check_reference(decisions, [] if judged is None else resolve_criteria(judged))
    least = max(decisions.min_group_size, FEWEST_PEOPLE)
    decisions = replace(decisions, groups=_pooled(data, comparisons), min_group_size=least)
    label_names, outcome_names = (
        None if given is None else _read_names(name, given, decisions.classes, classes is not None)
        for name, given in names.items()
    )
    scores = decisions.proba if power is None else None
    ranks = hasattr(model, "decision_function") and not gives_pairwise_scores(model)
    if power is None and y_proba is None and model is not None and ranks:
        scores = by_class(model.decision_function(X), len(decisions.classes))
    return AuditInputs(
        model=model,
        stack=stack,
        X=X,
        y=y,
        data=data,
        comparisons=comparisons,
        decisions=decisions,
        scores=scores,
        favourable=pos_label is not None,
        label_names=None if label_names is None else dict(label_names),
        outcome_names=None if outcome_names is None else dict(outcome_names),
        alpha=alpha,
    )


def refuse_without_groups(**options: Any) -> None:
    """Refuse any of these ``options`` of a gap that is set, as there are no groups to compare."""
    of_groups = ("bound", "constraint", "reference_group", "control_features", "subgroup_depth")
    if given := [name for name in of_groups if options.get(name) is not None]:
        raise ValueError(
            f"{given[0]} is about groups, so sensitive_features is needed: each row's group. Pass "
            f"that or sensitive_proba, or leave {given[0]} out."
        )


def _with_groups(comparisons: tuple[Comparison, ...]) -> tuple[Comparison, ...]:
    """Each must have a group. A lone comparison needs no name."""
    if not all(comparison.groups.n_groups for comparison in comparisons):
        raise ValueError(
            "sensitive_features leaves no group to report on: it has no rows, every value is "
            "missing, or every subgroup has fewer rows than min_group_size."
        )
    return (replace(comparisons[0], name=None),) if len(comparisons) == 1 else comparisons


def weighted_rows(sample_weight: Any, **given: Any) -> tuple[Floats | None, dict[str, Any]]:
    """The positive weights, scaled to at most 1, and the same rows of each ``given`` container.

    Equal weights come back as None, so that their audit is the unweighted one.
    """
    if sample_weight is None:
        return None, given
    check_aligned(**given, sample_weight=sample_weight)
    try:
        np.asarray(sample_weight, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"sample_weight must hold a number for each row ({error}).") from error
    weight = check_sample_weight(sample_weight, count_rows(sample_weight, "sample_weight"))
    if not weight.all():
        rows = np.flatnonzero(weight)
        weight, given = weight[rows], {name: take_rows(each, rows) for name, each in given.items()}
    weight = weight / weight.max()
    if weight.min() < 1 / _WIDEST_RATIO:
        raise ValueError(
            f"sample_weight has weights more than {_WIDEST_RATIO:g} times as large as others. Set "
            "the negligible ones to zero."
        )
    return (None if (weight == 1).all() else weight), given


def read_reference(reference: Any, X: Any, model: object) -> Any:
    """``reference`` in its own container, with the columns of ``X`` in their order.

    Those of an array are the ones that the ``model`` recorded, if it did.
    """
    if X is None or (table := table_or_none(X)) is None:
        raise ValueError("reference is compared with X column by column, so X must be a table.")
    if (other := table_or_none(reference)) is None:
        raise ValueError(
            "reference must be a table with the columns of X, such as the training rows; got "
            f"{type(reference).__name__}. To name a group, pass reference_group."
        )
    if table.shape[1] > _MOST_COLUMNS:
        raise ValueError(
            f"reference can be compared in up to {_MOST_COLUMNS:,} columns, and X has "
            f"{table.shape[1]:,}. Leave it out."
        )
    names, found = column_names(table), column_names(other)
    named, recorded = isinstance(table, pd.DataFrame), list(getattr(model, "feature_names_in_", ()))
    if not named and len(recorded) == len(names) and set(recorded) <= set(found):
        named, names = True, recorded
    if named and isinstance(other, pd.DataFrame) and names != found:
        if lacking := [name for name in names if found.count(name) != 1]:
            raise ValueError(
                f"reference must have each column of X once, and not so {some(map(repr, lacking))}."
            )
        return keep_columns(indexable(reference), [found.index(name) for name in names])
    if len(names) != len(found):
        raise ValueError(f"reference has {len(found):,} columns, and X has {len(names):,}.")
    return indexable(reference)


def _pooled(data: GroupData, comparisons: tuple[Comparison, ...]) -> Groups:
    """The groups of all the sensitive columns, without strata; none for probabilities."""
    first, *others = comparisons
    if first.estimated:
        return no_groups(len(first.groups.atoms))
    if not (others or first.controls):
        return first.groups.two_sided()
    grouping = first.request.grouping | {"subgroup_depth": 1 if others else None}
    with quietly():  # the columns have been read once already
        return read_groups(data.sensitive_features, **grouping)


def _check_reference(decisions: Decisions, criteria: list[Criterion]) -> None:
    """Without a favourable outcome, a group can only have more errors than the reference."""
    if decisions.positive is None:
        if decisions.y is None:
            raise ValueError(
                "With more than two classes, reference_group can only show who has more errors, "
                "which needs y. Pass y, or leave reference_group out."
            )
    elif not (criteria and all(map(counts_errors, criteria))):
        raise unknown_favourable("Being worse off than a reference_group", decisions.classes)


def _check_source(model: object, X: Any, y_pred: Any, y_proba: Any) -> None:
    if model is None:
        if y_pred is None:
            raise ValueError("Pass a fitted model and X, or logged decisions as y_pred.")
    elif not hasattr(model, "predict"):
        raise ValueError(
            f"model must be a fitted classifier or regressor; got {type(model).__name__}. For "
            "logged decisions, pass model=None and y_pred."
        )
    elif y_pred is not None or y_proba is not None:
        raise ValueError(
            "y_pred and y_proba stand in for a model, and a model was given too. Pass model=None "
            "to audit logged decisions, or pass them as baseline to compare the two."
        )
    elif X is None:
        raise ValueError("X is None; pass the rows for the model to decide on.")


def _read_names(
    argument: str, given: Mapping[Any, Any], classes: list[Any], complete: bool
) -> dict[Any, str]:
    """The names of the classes. A log may lack a class, unlike a model's ``complete`` list."""
    names = {label: str(given[label]) for label in classes if label in given}
    if (unknown := [key for key in given if key not in names]) and (complete or not names):
        raise ValueError(f"{argument} names {unknown[0]!r}, and the classes are {classes}.")
    if len({names.get(label, str(label)) for label in classes}) < len(classes):
        raise ValueError(f"{argument} gives two classes the same name.")
    return names
