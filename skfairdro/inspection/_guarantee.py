"""What a model's fairness bound does and does not promise, given how the model is wrapped."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from sklearn.feature_selection import VarianceThreshold
from sklearn.preprocessing import TargetEncoder
from sklearn.utils import get_tags

from skfairdro._groups import Groups
from skfairdro.fairness import ConstrainedNNClassifier
from skfairdro.fairness._problem import pair_bounds
from skfairdro.inspection._wording import percent, some, spoken
from skfairdro.metrics._criteria import Criterion
from skfairdro.metrics._models import Layer, bounds_shift, layers


@dataclass(frozen=True)
class Guarantee:
    """``scope`` is "population", "training rows" or "none". ``bounds`` concern these groups."""

    scope: str
    sentences: list[str]
    bounds: dict[Criterion, float] = field(default_factory=dict)


def read_guarantee(model: Any, groups: Groups) -> Guarantee:
    """The fairness guarantee that holds for the model's own ``predict`` and these groups."""
    chain = list(layers(model))
    fair = next((x for x in chain if isinstance(x.model, ConstrainedNNClassifier)), None)
    if fair is None or fair.model.constraint is None:
        known = "these decisions" if model is None else "this model"
        return _none(f"none is known for {known}. The figures describe the audited rows.")
    # A wrapper that trained the net under the bound has its own verdict. One that bounds shift
    # hands on predictions unchanged. Any other changes them.
    holder = next(
        x.model for x in chain if "feasible_" in vars(x.model) or not bounds_shift(x.model)
    )
    if "feasible_" not in vars(holder):
        return _none(
            f"the network inside was trained under a bound, but {type(holder).__name__} changes "
            "its decisions, which voids that bound."
        )
    if encoders := [step for step in _steps(fair) if isinstance(step, TargetEncoder)]:
        return _none(
            f"{type(encoders[0]).__name__} gave the network other values in training than it "
            "gives now, which voids the bound."
        )
    if np.isnan(holder.gap_).all():
        return _none("the gap could not be measured in training, as with only one group.")
    trained, table = _describe_groups(holder.groups_.index), holder.groups_
    unseen = _unseen(groups, table.index)
    if len(unseen) == groups.n_groups:
        return _none(
            f"the model's bound concerns the groups {trained}, and says nothing about the groups "
            "audited here."
        )
    bounds = dict(pair_bounds(fair.model.constraint, fair.model.bound))
    scope, sentences = _promise(holder, fair, bounds, trained)
    uncovered = [*unseen, *(_label(key) for key in table.index[~table["counted"].astype(bool)])]
    if scope != "none" and uncovered:
        sentences.append(
            f"The bound does not fully cover {some(uncovered, '; ')}: too few or no training rows."
        )
    if scope != "none" and not (_named(groups.names) and _named(table.index.names)):
        sentences.append(
            "The audited groups have the same labels as those; without column names, that they "
            "are the same attribute was not checked."
        )
    return Guarantee(scope, sentences, bounds)


def _promise(
    holder: Any, fair: Layer, bounds: dict[Criterion, float], trained: str
) -> tuple[str, list[str]]:
    confidence, gaps = fair.model.confidence, np.atleast_1d(holder.gap_)
    asked = " and ".join(f"the {spoken(c.name)} gap is at most {b:g}" for c, b in bounds.items())
    found = " and ".join(f"{gap:.4f}" for gap in gaps)
    limits = np.array(list(bounds.values()))
    certified = np.atleast_1d(gaps if confidence is None else holder.gap_upper_bound_)
    if not (holder.feasible_ and certified.shape == limits.shape and (certified <= limits).all()):
        why = (
            f"it reached {found} on its training rows"
            if confidence is None
            else f"that could not be confirmed with {percent(confidence)} confidence"
        )
        return "none", _none(f"the model was asked that {asked}, but {why}.").sentences
    if confidence is None:
        sentences = [
            f"Guaranteed on the rows of the model's last fit only: between the groups {trained}, "
            f"{asked} (it was {found}, with that fit's weights, if any).",
            "That is no guarantee for new people, for other measures of fairness, or at another "
            "cut-off.",
        ]
        if fair.upstream:
            sentences.append("It assumes that the Pipeline transforms rows as it did in training.")
        return "training rows", sentences
    if fair.searched or any(map(_learns_from_labels, _steps(fair))):
        cause = "a search" if fair.searched else "an earlier step of the Pipeline"
        return "none", _none(
            f"the model passed its test that {asked}, but {cause} had used the labels of the "
            f"tested rows, which voids the {percent(confidence)} confidence."
        ).sentences
    upper = " and ".join(f"{math.ceil(round(u * 1e4, 6)) / 1e4:g}" for u in certified)
    steps = " Pipeline steps that do not learn from labels," if fair.upstream else ""
    return "population", [
        f"Guaranteed with {percent(confidence)} confidence for the population that the training "
        f"rows were drawn from: between the groups {trained}, {asked} (certified: {upper}).",
        f"That assumes independent rows,{steps} and a model not picked from several for passing. "
        "It is no guarantee if the population changes, for other measures of fairness, or at "
        "another cut-off.",
    ]


def _none(reason: str) -> Guarantee:
    return Guarantee("none", [f"No fairness guarantee applies: {reason}"])


def _steps(layer: Layer) -> list[Any]:
    """Every transformer before the model, however deeply nested."""
    parts = [part for steps in layer.upstream for part in steps.get_params(deep=True).values()]
    return [part for part in parts if hasattr(part, "fit") and not isinstance(part, type)]


def _learns_from_labels(step: Any) -> bool:
    if hasattr(step, "get_support"):  # selectors do not declare that they use labels
        return not isinstance(step, VarianceThreshold)
    return hasattr(step, "__sklearn_tags__") and get_tags(step).target_tags.required


def _named(names: Any) -> list[str]:
    return [name for name in names if not name.startswith("sensitive_feature_")]


def _describe_groups(index: pd.Index) -> str:
    names = _named(index.names)
    return (
        "of " + " and ".join(f"“{name}”" for name in names)
        if names
        else f"({some(map(_label, index), '; ')})"
    )


def _unseen(groups: Groups, trained: pd.Index) -> list[str]:
    """The audited groups that were not groups in training; all, if the columns' names differ."""
    if _named(groups.names) and _named(trained.names) and list(groups.names) != list(trained.names):
        return groups.titles
    known = set(map(_key, trained))
    pairs = zip(groups.titles, groups.index(), strict=True)
    return [title for title, label in pairs if _key(label) not in known]


def _key(label: Any) -> tuple:
    parts = label if isinstance(label, tuple) else (label,)
    return tuple(None if pd.isna(part) is True else part for part in parts)


def _label(label: Any) -> str:
    return ", ".join(str(part) for part in _key(label) if part is not None)
