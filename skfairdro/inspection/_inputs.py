"""What an audit looks at: the rows, their groups and the decisions made about them."""

import inspect
import reprlib
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skfairdro._data.containers import check_aligned
from skfairdro._data.groups.encode import encode_groups
from skfairdro._data.groups.membership import Groups
from skfairdro._models.stack import fairness_settings, layers, own_sensitive_features
from skfairdro._utils.text import target_name
from skfairdro._utils.types import Floats, Indices
from skfairdro.metrics._criteria import RateSet
from skfairdro.metrics._decisions import Decisions, read_decisions, read_labels


@dataclass(frozen=True)
class AuditInputs:
    """The arguments of an audit, checked, with the model's answers.

    ``scores`` rank the rows for each class: probabilities, or else the decision function.
    ``favourable`` says whether the positive class is known to be the outcome that people want.
    """

    model: Any
    X: Any
    y: Any
    sensitive_features: Any
    decisions: Decisions
    scores: Floats | None
    favourable: bool
    alpha: float

    @property
    def n_rows(self) -> int:
        return len(self.decisions.weight)

    @property
    def predicted(self) -> Indices:
        assert self.decisions.predicted is not None
        return self.decisions.predicted

    def decide(self, model: Any, X: Any, name: str) -> Indices:
        """The class indices that a model gives to rows of this case."""
        return self.indices(_predict(model, X, self.sensitive_features), name)

    def indices(self, labels: Any, name: str) -> Indices:
        """Labels as indices into the classes."""
        codes, found = read_labels(labels, name)
        _check_known(found, self.decisions.classes, name)
        return np.array([self.decisions.classes.index(label) for label in found])[codes]


def read_inputs(
    model: Any,
    X: Any,
    y: Any,
    sensitive_features: Any,
    *,
    y_pred: Any,
    y_proba: Any,
    alpha: float,
    **given: Any,
) -> AuditInputs:
    """Check the arguments and ask the model. A setting that is None follows the model."""
    _check_source(model, X, y_pred, y_proba)
    if sensitive_features is None:
        sensitive_features = own_sensitive_features(model, X)
    if sensitive_features is None:
        raise ValueError(
            "sensitive_features is needed: each row's group. It may be left out only for a model "
            "that has sensitive_columns."
        )
    check_aligned(X=X, y=y, y_pred=y_pred, sensitive_features=sensitive_features)
    settings = fairness_settings(model) | {k: v for k, v in given.items() if v is not None}
    classes = getattr(model, "classes_", None)
    groups = _read_rows(y, classes, sensitive_features, settings)  # refusals come before the work
    if model is not None:
        y_pred = _predict(model, X, sensitive_features)
        y_proba = model.predict_proba(X) if hasattr(model, "predict_proba") else None
    favourable = not _outcome_is_a_guess(model, settings["pos_label"])
    decisions = read_decisions(
        y,
        y_pred,
        sensitive_features,
        [RateSet("The impact ratio", needs_pos_label=favourable)],
        y_proba=y_proba,
        classes=classes,
        groups=groups,
        pos_label=settings["pos_label"],
        min_group_size=settings["min_group_size"],
    )
    favourable &= decisions.positive is not None
    audited = AuditInputs(
        model, X, y, sensitive_features, decisions, decisions.proba, favourable, alpha
    )
    if y is not None and y_proba is None and hasattr(model, "decision_function"):
        return replace(audited, scores=_margins(model.decision_function(X), len(decisions.classes)))
    return audited


def _read_rows(y: Any, classes: Any, sensitive_features: Any, settings: dict[str, Any]) -> Groups:
    """Check the labels against the model's classes, and encode the groups."""
    if y is not None:
        found = read_labels(y, "y")[1]
        if classes is not None:
            _check_known(found, np.asarray(classes).tolist(), target_name(y))
    names = ("missing_groups", "subgroup_depth", "min_group_size")
    groups = encode_groups(sensitive_features, **{name: settings[name] for name in names})
    if not groups.n_groups:
        raise ValueError(
            "sensitive_features leaves no group to report on: it has no rows, every value is "
            "missing, or every subgroup has fewer rows than min_group_size."
        )
    return groups


def _check_source(model: Any, X: Any, y_pred: Any, y_proba: Any) -> None:
    if model is None:
        if y_pred is None:
            raise ValueError("Pass a fitted model and X, or logged decisions as y_pred.")
    elif not hasattr(model, "predict"):
        raise ValueError(
            f"model must be a fitted classifier; got {type(model).__name__}. For logged decisions, "
            "pass model=None and y_pred."
        )
    elif y_pred is not None or y_proba is not None:
        raise ValueError(
            "y_pred and y_proba stand in for a model, and a model was given too. Pass model=None "
            "to audit logged decisions, or pass them as baseline to compare the two."
        )
    elif X is None:
        raise ValueError("X is None; pass the rows for the model to decide on.")


def _predict(model: Any, X: Any, sensitive_features: Any) -> Any:
    """Post-processing methods need the groups in order to predict."""
    if "sensitive_features" in inspect.signature(model.predict).parameters:
        return model.predict(X, sensitive_features=sensitive_features)
    return model.predict(X)


def _check_known(found: list, classes: list, name: str) -> None:
    if unknown := [label for label in found if label not in classes]:
        raise ValueError(
            f"{name} has the labels {reprlib.repr(unknown)}, which are not among the classes "
            f"{reprlib.repr(classes)}. Spell them the same, with no stray spaces, letter case or "
            "dots, or drop those rows."
        )


def _outcome_is_a_guess(model: Any, pos_label: Any) -> bool:
    """Whether a fair model took its ``pos_label_`` by default, from labels that do not tell."""
    owners = [
        layer.model
        for layer in layers(model)
        if getattr(layer.model, "pos_label_", None) is not None
    ]
    if pos_label is not None or not owners or set(owners[0].classes_.tolist()) <= {-1, 0, 1}:
        return False
    warnings.warn(
        f"Neither the model nor the call says which of {owners[0].classes_.tolist()} is the "
        f"favourable outcome. Rates are those of {owners[0].pos_label_!r}, and impact ratios are "
        "left out. Pass pos_label.",
        stacklevel=4,
    )
    return True


def _margins(values: Any, n_classes: int) -> Floats | None:
    """A decision function with a column for each class; None if it compares pairs of classes."""
    values = np.asarray(values, dtype=np.float64)
    values = np.column_stack([-values, values]) if values.ndim == 1 else values
    return values if values.shape[1] == n_classes else None
