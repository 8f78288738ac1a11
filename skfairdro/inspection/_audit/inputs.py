"""What an audit looks at: the rows, their groups and the decisions made about them."""

import inspect
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from skfairdro._data.containers import check_aligned
from skfairdro._data.groups.comparisons import GroupData
from skfairdro._data.labels import class_indices, distinct_labels, read_numbers
from skfairdro._data.screening import unscreened
from skfairdro._models.info import is_smoothed
from skfairdro._models.recorded import check_class_scores, check_columns, gives_pairwise_scores
from skfairdro._models.stack import ModelStack
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.types import Classifier, Floats, Indices, Mask, Model
from skfairdro.inspection._audit.comparisons import (
    Comparison,
    attribute_names,
    find_comparisons,
    pooled_groups,
)
from skfairdro.inspection._audit.phrases import outcome
from skfairdro.metrics._criteria import (
    Criterion,
    LevelCriterion,
    are_flags,
    counts_errors,
    resolve_criteria,
    unknown_favourable,
)
from skfairdro.metrics._decisions import Decisions, power_of, read_compared, read_decisions

MOST_GROUPS_SHOWN = 12


@dataclass(frozen=True)
class AuditInputs:
    """The arguments of an audit, checked, with the model's answers.

    ``scores`` rank the rows for each class: probabilities, or else the decision function.
    ``favourable`` says whether the user named the positive class as the outcome that people want.
    The groups of ``decisions`` have no reference. They pool all the ``comparisons``, and in each of
    ``parts`` they are those of its one. A regressor's ``predicted`` holds numbers. Their
    ``min_group_size`` is at least ``FEWEST_PEOPLE``, so that no gap gives a few people away.
    """

    model: Classifier | None
    X: Any
    y: Any
    sensitive_features: Any
    decisions: Decisions
    scores: Floats | None
    favourable: bool
    alpha: float
    comparisons: dict[str | None, Comparison]
    label_names: Mapping[Any, str] | None = None
    control_features: Any = None

    @cached_property
    def parts(self) -> dict[str | None, "AuditInputs"]:
        """The same rows for each comparison alone."""
        return {
            name: replace(
                self,
                decisions=replace(self.decisions, groups=comparison.groups.two_sided()),
                comparisons={name: comparison},
            )
            for name, comparison in self.comparisons.items()
        }

    @property
    def comparison(self) -> Comparison:
        """That of one of the ``parts``."""
        (comparison,) = self.comparisons.values()
        return comparison

    @cached_property
    def against_reference(self) -> Decisions:
        """The decisions of one of the ``parts``, in groups that have its reference, if any."""
        return replace(self.decisions, groups=self.comparison.groups)

    @property
    def n_rows(self) -> int:
        return len(self.decisions.weight)

    @property
    def too_few(self) -> bool:
        """Whether even a figure over all the rows would give a few people away."""
        return self.n_rows < FEWEST_PEOPLE

    @cached_property
    def sizes(self) -> Indices:
        """The rows of each group; for estimated groups, the expected rows."""
        return np.rint(self.decisions.groups.totals(np.ones(self.n_rows))).astype(np.intp)

    @property
    def withheld(self) -> Mask:
        """The groups that get a size and no other figure."""
        return self.sizes < FEWEST_PEOPLE

    @property
    def predicted(self) -> Any:
        return self.decisions.predicted

    @property
    def regression(self) -> bool:
        return self.decisions.regression

    @property
    def attribute(self) -> str:
        """What one of the ``parts`` is called in a table."""
        return ", ".join(attribute_names(self.decisions.groups)) or "sensitive_proba"

    @property
    def votes(self) -> bool:
        """Whether the scores are shares of votes under noise."""
        return is_smoothed(self.stack.outer.model)

    @property
    def probabilities(self) -> Floats | None:
        """The scores, if they are meant as chances or are a regressor's predictions."""
        return None if self.votes else self.decisions.proba

    @property
    def fitted_criteria(self) -> list[Criterion]:
        constraint = self.stack.request.constraint
        return [] if constraint is None else resolve_criteria(constraint)

    @cached_property
    def categorical(self) -> set[Hashable]:
        """The columns of X that the model reads as categories, whatever their dtype."""
        encoder = None if self.stack.outer.steps else self.stack.outer.info.encoder
        return {encoder.names[j] for j in encoder.categorical} if encoder else set()

    @cached_property
    def largest_groups(self) -> dict[tuple[str, str], Indices]:
        """The rows of each attribute's largest groups, by attribute and title."""
        found = {}
        for part in self.parts.values():
            groups, largest = part.decisions.groups, np.argsort(-part.sizes, kind="stable")
            for g in np.sort(largest[~part.withheld[largest]][:MOST_GROUPS_SHOWN]):
                found[part.attribute, groups.titles[g]] = groups.rows_of(g).astype(np.intp)
        return found

    def outcome(self, index: int) -> str:
        """One of the classes, for a sentence."""
        return outcome(self.decisions.classes[index], self.label_names)

    @property
    def estimated(self) -> bool:
        """Whether the groups are known only as probabilities."""
        return any(comparison.groups.estimated for comparison in self.comparisons.values())

    @cached_property
    def weighted(self) -> bool:
        """Whether the rows have unequal weights. None is zero."""
        return bool((self.decisions.weight != 1).any())

    def share(self, rows: Any) -> float:
        """The weighted share of some rows, or the weighted mean of a number for each."""
        return float(np.average(rows, weights=self.decisions.weight))

    @cached_property
    def stack(self) -> ModelStack:
        """For logged decisions, its one entry has no model."""
        return ModelStack.of(self.model)

    def decide(self, model: Model, X: Any, name: str) -> Any:
        """The class indices, or the numbers, that a model gives to rows of this case."""
        return self.indices(_predict(model, X, self.sensitive_features), name)

    def indices(self, labels: Any, name: str) -> Any:
        """Labels as indices into the classes; a regressor's predictions as numbers."""
        if self.regression:
            return read_numbers(labels, name)
        return class_indices(labels, self.decisions.classes, name)


def read_inputs(
    model: Any,
    X: Any,
    y: Any,
    data: GroupData,
    *,
    y_pred: Any,
    y_proba: Any,
    alpha: float,
    weight: Floats | None = None,
    reference_group: Any = None,
    by_attribute: bool | None = None,
    constraint: Any = None,
    label_names: Mapping[Any, Any] | None = None,
    **given: Any,
) -> AuditInputs:
    """Check the arguments and ask the model. A setting that is None follows the model."""
    _check_source(model, X, y_pred, y_proba)
    stack = ModelStack.of(model)
    check_columns(model, X)
    criteria = [] if constraint is None else resolve_criteria(constraint)
    power = power_of(stack, next((c for c in criteria if isinstance(c, LevelCriterion)), None))
    if power is not None:
        _refuse_for_regressor(
            pos_label=given["pos_label"], y_proba=y_proba, label_names=label_names
        )
    if own_columns := not data.has_groups:
        data = data._replace(sensitive_features=stack.sensitive_features(X))
    if not data.has_groups:
        raise ValueError(
            "sensitive_features is needed: each row's group. It may be left out only for a model "
            "that has sensitive_columns, or with sensitive_proba in its place."
        )
    check_aligned(X=X, y=y, y_pred=y_pred, y_proba=y_proba, **data.given)
    settings, sensitive_features = stack.request.overridden(**given), data.sensitive_features
    classes = getattr(model, "classes_", None)
    if y is not None and power is None:  # refusals come before the work
        class_indices(y, distinct_labels(y, "y")[1] if classes is None else classes)
    result = stack.fair.info.result if stack.fair else None
    comparisons = find_comparisons(
        data, settings, result, reference_group, by_attribute, own_columns
    )
    if model is not None:
        y_pred = _predict(model, X, sensitive_features)
    groups = pooled_groups(data, comparisons, settings)
    least = max(settings.min_group_size, FEWEST_PEOPLE)
    if power is not None:
        everyone, sizes = GroupData(np.zeros(len(groups.atoms), np.intp)), {"min_group_size": 1}
        rows = read_compared(y, y_pred, everyone, [], sizes, power, sample_weight=weight)[None]
        rows = replace(rows, groups=groups, min_group_size=least)
        return AuditInputs(model, X, y, sensitive_features, rows, None, False, alpha, comparisons)
    if hasattr(model, "predict_proba"):
        y_proba = ask_scores(model, "predict_proba", X)
    decisions = read_decisions(
        y,
        y_pred,
        sensitive_features,
        [],
        y_proba=y_proba,
        classes=classes,
        groups=groups,
        pos_label=settings.pos_label,
        sample_weight=weight,
        min_group_size=least,
    )
    if not (favourable := settings.pos_label is not None):
        if model is None and np.ndim(y_proba) == 1 and not are_flags(decisions.classes):
            raise unknown_favourable("The meaning of a y_proba with one column", decisions.classes)
        if reference_group is not None:
            judged = constraint or stack.request.constraint
            _check_reference(decisions, [] if judged is None else resolve_criteria(judged))
    audited = AuditInputs(
        model, X, y, sensitive_features, decisions, decisions.proba, favourable, alpha, comparisons
    )
    audited = replace(audited, control_features=data.control_features)
    if label_names is not None:
        names = _read_names(label_names, decisions.classes, complete=classes is not None)
        audited = replace(audited, label_names=names)
    ranks = hasattr(model, "decision_function") and not gives_pairwise_scores(model)
    if y is not None and y_proba is None and ranks:
        return replace(audited, scores=margins(model.decision_function(X), len(decisions.classes)))
    return audited


def ask_scores(model: Model, method: str, X: Any) -> Floats:
    """What a model's ``predict_proba`` or ``decision_function`` gives, if that is what it seems."""
    with unscreened():
        values = np.asarray(getattr(model, method)(X), dtype=np.float64)
    check_class_scores(model, method, values.reshape(len(values), -1))
    return values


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


def _refuse_for_regressor(**given: Any) -> None:
    if names := [name for name, value in given.items() if value is not None]:
        raise ValueError(f"{names[0]} is for a classifier, and this is the audit of a regressor.")


def _read_names(given: Mapping[Any, Any], classes: list[Any], complete: bool) -> dict[Any, str]:
    """The names of the classes. A log may lack a class, unlike a model's ``complete`` list."""
    names = {label: str(given[label]) for label in classes if label in given}
    if (unknown := [key for key in given if key not in names]) and (complete or not names):
        raise ValueError(f"label_names names {unknown[0]!r}, and the classes are {classes}.")
    if len({names.get(label, str(label)) for label in classes}) < len(classes):
        raise ValueError("label_names gives two classes the same name.")
    return names


def _predict(model: Model, X: Any, sensitive_features: Any) -> Any:
    """Post-processing methods need the groups in order to predict."""
    if "sensitive_features" in inspect.signature(model.predict).parameters:
        return model.predict(X, sensitive_features=sensitive_features)  # type: ignore[call-arg]
    return model.predict(X)


def margins(values: Any, n_classes: int) -> Floats | None:
    """A decision function with a column for each class; None if it compares pairs of classes."""
    values = np.asarray(values, dtype=np.float64)
    values = np.column_stack([-values, values]) if values.ndim == 1 else values
    return values if values.shape[1] == n_classes else None
