"""What a model's fairness bound does and does not promise, given how the model is wrapped."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder
from sklearn.utils import get_tags

from skfairdro._data.groups.membership import Groups
from skfairdro._models.stack import ModelStack, NestedModel
from skfairdro._models.verdict import FairnessResult
from skfairdro._utils.text import percent, some, spoken
from skfairdro.fairness._task import pair_bounds
from skfairdro.metrics._criteria import Criterion


@dataclass(frozen=True)
class Guarantee:
    """``scope`` is "population", "training rows" or "none". ``bounds`` concern these groups."""

    scope: str
    sentences: list[str]
    bounds: dict[Criterion, float] = field(default_factory=dict)


def read_guarantee(stack: ModelStack, groups: Groups, pos_label: Any) -> Guarantee:
    """The fairness guarantee for the model's own ``predict``, these groups and this outcome."""
    fair, request = stack.fair, stack.request
    if fair is None or request.constraint is None:
        known = "these decisions" if stack.outer.model is None else "this model"
        return _none(f"none is known for {known}. The figures describe the audited rows.")
    if (result := stack.decider.info.result) is None:
        return _none(
            f"the network inside was trained under a bound, but "
            f"{type(stack.decider.model).__name__} changes its decisions, which voids that bound."
        )
    if encoders := [step for step in _steps(fair) if isinstance(step, TargetEncoder)]:
        return _none(
            f"{type(encoders[0]).__name__} gave the network other values in training than it "
            "gives now, which voids the bound."
        )
    now, then = (
        (pair_bounds(r.constraint, r.bound), r.confidence) for r in (request, result.request)
    )
    if now != then:
        return _none("the model's constraint, bound or confidence was changed after it was fitted.")
    bounds = dict(now[0])
    if pos_label != result.pos_label and any(criterion.needs_pos_label for criterion in bounds):
        return _none(
            f"the model's bound takes {result.pos_label!r} as the favourable outcome, and this "
            f"audit takes {pos_label!r}."
        )
    if np.isnan(result.gap).all():
        return _none("the gap could not be measured in training, as with only one group.")
    trained, table = _describe_groups(result.groups.index), result.groups
    unseen = _unseen(groups, table.index)
    if len(unseen) == groups.n_groups:
        return _none(
            f"the model's bound concerns the groups {trained}, and says nothing about the groups "
            "audited here."
        )
    scope, sentences = _promise(result, fair, bounds, trained)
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
    result: FairnessResult, fair: NestedModel, bounds: dict[Criterion, float], trained: str
) -> tuple[str, list[str]]:
    confidence, gaps = result.request.confidence, np.atleast_1d(result.gap)
    asked = " and ".join(f"the {spoken(c.name)} gap is at most {b:g}" for c, b in bounds.items())
    found = " and ".join(f"{gap:.4f}" for gap in gaps)
    if not result.feasible:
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
        if fair.steps:
            sentences.append("It assumes that the Pipeline transforms rows as it did in training.")
        return "training rows", sentences
    if fair.searched or any(map(_learns, fair.steps)):
        cause = "a search" if fair.searched else "an earlier step of the Pipeline"
        return "none", _none(
            f"the model passed its test that {asked}, but {cause} had seen the tested rows, which "
            f"voids the {percent(confidence)} confidence."
        ).sentences
    upper = " and ".join(
        f"{math.ceil(round(u * 1e4, 6)) / 1e4:g}" for u in np.atleast_1d(result.gap_upper_bound)
    )
    return "population", [
        f"Guaranteed with {percent(confidence)} confidence for the population that the training "
        f"rows were drawn from: between the groups {trained}, {asked} (certified: {upper}).",
        "That assumes independent rows, and a model not picked from several for passing. "
        "It is no guarantee if the population changes, for other measures of fairness, or at "
        "another cut-off.",
    ]


def _none(reason: str) -> Guarantee:
    return Guarantee("none", [f"No fairness guarantee applies: {reason}"])


def _steps(nested: NestedModel) -> list[Any]:
    """Every transformer before the model, however deeply nested."""
    parts = [*nested.steps, *make_pipeline(*nested.steps).get_params().values()]
    return [part for part in parts if hasattr(part, "fit") and not isinstance(part, type)]


def _learns(step: Any) -> bool:
    """Whether a step may remember rows. Even without labels, an encoder can."""
    if isinstance(step, FrozenEstimator):
        return False
    return not hasattr(step, "__sklearn_tags__") or get_tags(step).requires_fit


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
