"""What a model's fairness bound promises to an audit, and under which assumptions."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._models.stack import NestedModel
from skfairdro._models.verdict import FairnessResult
from skfairdro._utils.text import percent, some, spoken
from skfairdro.fairness._task import pair_bounds
from skfairdro.inspection._inputs import AuditInputs
from skfairdro.inspection._recognition import (
    GroupMatch,
    label_parts,
    learns,
    own_names,
    unrecognised_model,
)
from skfairdro.metrics._criteria import Criterion


@dataclass(frozen=True)
class Guarantee:
    """``scope`` is "population", "training rows" or "none". ``bounds`` concern these groups."""

    scope: str
    sentences: list[str]
    bounds: dict[Criterion, float] = field(default_factory=dict)


def read_guarantee(audited: AuditInputs, dependence: str | None) -> Guarantee:
    """The fairness guarantee for the model's own ``predict``, these groups and this outcome.

    There is none unless each is recognised. ``dependence`` is what ``row_dependence`` found.
    """
    stack, groups, pos_label = audited.stack, audited.decisions.groups, audited.decisions.pos_label
    fair, request = stack.fair, stack.request
    if fair is None or request.constraint is None:
        known = "these decisions" if stack.outer.model is None else "this model"
        return _none(f"none is known for {known}. The figures describe the audited rows.")
    if (result := stack.decider.info.result) is None:
        return _none(
            f"the network inside was trained under a bound, but "
            f"{type(stack.decider.model).__name__} changes its decisions, which voids that bound."
        )
    if reason := unrecognised_model(stack.decider, fair, result):
        return _none(reason)
    if dependence is not None:
        return _none(f"the model {dependence}.")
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
    match = GroupMatch(audited, result, bounds)
    if reason := match.other_weights():
        return _none(f"{reason}.")
    if match.broken_on_training_rows():
        return _none(
            "the audited groups are exactly as large as in training and their gap is above the "
            "bound, so the Pipeline may no longer transform the training rows as it did then."
        )
    if reason := match.mismatch():
        return _none(f"the model's bound concerns the groups {trained}, {reason}.")
    unseen = [title for title, place in zip(groups.titles, match.places, strict=True) if place < 0]
    scope, sentences = _promise(result, fair, bounds, trained)
    uncovered = [
        *unseen,
        *(_label(key) for key in table.index[~table["counted"].astype(bool)]),
        *result.left_out,
    ]
    if scope != "none" and uncovered:
        sentences.append(
            f"The bound does not fully cover {some(uncovered, '; ')}: too few or no training rows."
        )
    if scope != "none" and audited.weighted:
        sentences.append("It does not hold for other weights than those of the fit.")
    if scope != "none" and not match.named:
        sentences.append(
            "The audited groups have the same labels as those; without column names, that they "
            "are the same attribute was not checked."
        )
    elif scope != "none" and not match.proved:
        sentences.append(
            "It assumes that the audited groups are the same attribute as those: they have its "
            "name and labels, which a column derived from it can have too."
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
        return "training rows", sentences + _assumptions(fair, population=False)
    if result.pretrained:
        return "none", _none(
            f"the model passed its test that {asked}, but its module was trained before, and may "
            f"have seen the tested rows, which would void the {percent(confidence)} confidence."
        ).sentences
    if fair.searched or any(map(learns, fair.steps)):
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
        *_assumptions(fair, population=True),
    ]


def _assumptions(fair: NestedModel, population: bool) -> list[str]:
    """What a claim takes on trust about the parts that this package did not make."""
    parts = ["the Pipeline transforms rows as it did in training"] * bool(fair.steps)
    if population and fair.steps:
        parts.append("no step of the Pipeline was fitted or tuned on the training rows")
    if population and fair.info.net and not fair.info.net.architecture.built_in:
        parts.append("the module that was passed in had never seen the training rows")
    return [f"It assumes that {', and that '.join(parts)}."] * bool(parts)


def _none(reason: str) -> Guarantee:
    return Guarantee("none", [f"No fairness guarantee applies: {reason}"])


def _describe_groups(index: pd.Index) -> str:
    names = own_names(index.names)
    return (
        "of " + " and ".join(f"“{name}”" for name in names)
        if names
        else f"({some(map(_label, index), '; ')})"
    )


def _label(label: Any) -> str:
    return ", ".join(str(part) for part in label_parts(label) if part is not None)
