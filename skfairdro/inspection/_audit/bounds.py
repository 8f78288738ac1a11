"""Which criteria an audit judges, and against which bounds: those of the call, or the model's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from skfairdro._models.verdict import FairnessResult
from skfairdro._utils.validation import NONE, Rule, number, sequence
from skfairdro.fairness._task import pair_bounds
from skfairdro.inspection._audit.comparisons import attribute_names, label_text
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.recognition import GroupMatch
from skfairdro.inspection._audit.tables import has_direction, why_not_measured
from skfairdro.metrics._criteria import (
    Criterion,
    DemographicParity,
    DisparateImpact,
    MeanParity,
    resolve_criteria,
)

_NUMBERS = number(0) | sequence(number(0))
BOUND = (
    NONE
    | _NUMBERS
    | Rule(
        "a dict of those by sensitive column",
        lambda v: isinstance(v, Mapping) and len(v) > 0 and all(map(_NUMBERS.accepts, v.values())),
    )
)


@dataclass(frozen=True)
class Requirement:
    """A criterion to judge. ``source`` is "audit" or "model", or None if ``bound`` is NaN.

    ``absent`` names groups that the bound concerns and that have no audited row.
    """

    criterion: Criterion
    one_sided: bool
    bound: float = np.nan
    source: str | None = None
    absent: tuple[str, ...] = ()


def find_requirements(
    audited: AuditInputs, constraint: Any, bound: Any
) -> dict[str | None, list[Requirement]]:
    """What to judge in each comparison."""
    given = dict.fromkeys(audited.parts, bound)
    if isinstance(bound, Mapping):
        alone = {
            names[0]: key
            for key, part in audited.parts.items()
            if len(names := attribute_names(part.decisions.groups)) == 1
        }
        if unknown := [name for name in bound if str(name) not in alone]:
            raise ValueError(
                f"bound names {unknown[0]!r}, which is not a sensitive column that is compared on "
                f"its own. Those are {list(alone)}."
            )
        given = dict.fromkeys(given) | {alone[str(name)]: each for name, each in bound.items()}
    return {key: _requirements(part, constraint, given[key]) for key, part in audited.parts.items()}


def _requirements(audited: AuditInputs, constraint: Any, bound: Any) -> list[Requirement]:
    """Those of the call come first. One of the model's is dropped only for a new bound on it."""
    own = {each.criterion.name: each for each in _models_own(audited)}
    found = {}
    for criterion, value in _asked(audited, constraint, bound):
        one_sided = audited.comparison.one_sided and has_direction(audited, criterion)
        if bound is not None:
            absent = next((each.absent for each in own.values()), ())
            found[criterion.name] = Requirement(criterion, one_sided, value, "audit", absent)
        elif constraint is not None or not own:
            found[criterion.name] = own.get(criterion.name, Requirement(criterion, one_sided))
    return [*found.values(), *(each for name, each in own.items() if name not in found)]


def _asked(audited: AuditInputs, constraint: Any, bound: Any) -> list[tuple[Criterion, float]]:
    """The criteria of the call, or else the model's, or else the usual ones, with ``bound``."""
    fitted = audited.stack.request.constraint
    fitted = [] if fitted is None else resolve_criteria(fitted)
    usual: list[Criterion] = [MeanParity() if audited.regression else DemographicParity()]
    if constraint is None and bound is None:
        criteria = [*fitted, *usual, DisparateImpact()]
        distinct = {each.name: each for each in reversed(criteria)}.values()
        return [(each, np.nan) for each in reversed(distinct) if _suits(audited, each)]
    if constraint is None:
        criteria = fitted or usual
    else:  # a name stands for the model's own criterion, which may know its direction
        by_name = {each.name: each for each in fitted}
        listed = constraint if isinstance(constraint, list | tuple) else [constraint]
        criteria = [by_name.get(each, each) if isinstance(each, str) else each for each in listed]
    pairs = pair_bounds(criteria, np.nan if bound is None else bound)
    if len({criterion.name for criterion, _ in pairs}) < len(pairs):
        raise ValueError("constraint names a criterion twice. Give each one bound.")
    for criterion, value in pairs:
        if reason := why_not_measured(audited, criterion):
            raise ValueError(f"The audit cannot judge {criterion.name}: {reason}.")
        if getattr(criterion, "ratio", False) and value > 0.5:
            raise ValueError(
                f"bound={value:g} on {criterion.name} would pass a ratio as low as {1 - value:g}, "
                f"as the bound is on 1 minus the ratio. For a ratio of at least {value:g}, pass "
                f"bound={1 - value:g}."
            )
    return pairs


def _suits(audited: AuditInputs, criterion: Criterion) -> bool:
    return why_not_measured(audited, criterion) is None


def _models_own(audited: AuditInputs) -> list[Requirement]:
    """The bounds that the fit was given for this comparison, whether or not they are guaranteed.

    A model that lost its guarantee, as when the population has changed, must still be able to fail.
    """
    fair = audited.stack.fair
    if fair is None or (result := fair.info.result) is None:
        return []
    fitted = result.parts.get(audited.comparison.attribute or "") if result.parts else result
    if fitted is None or fitted.request.constraint is None or fitted.groups.empty:
        return []
    if fitted.estimated != audited.estimated:
        return []
    pairs = pair_bounds(fitted.request.constraint, fitted.request.bound)
    match = GroupMatch(audited, fitted, dict(pairs))
    if not fitted.estimated and (
        not match.same_labels or match.other_strata() or match.other_reference()
    ):
        return []
    one_sided, same_outcome = (
        fitted.reference is not None,
        audited.decisions.pos_label == result.pos_label,
    )
    absent = _absent(fitted, match)
    found = [
        Requirement(criterion, one_sided, value, "model", absent)
        for criterion, value in pairs
        if same_outcome or not (one_sided or criterion.needs_pos_label)
    ]
    # Of two bounds on one criterion, the tighter comes last and is the one that is kept.
    repeated = len({each.criterion.name for each in found}) < len(found)
    return sorted(found, key=lambda each: -each.bound) if repeated else found


def _absent(fitted: FairnessResult, match: GroupMatch) -> tuple[str, ...]:
    table = fitted.groups
    missed = ~np.isin(np.arange(len(table)), match.places) & (table["count"] > 0)
    return () if fitted.estimated else tuple(map(label_text, table.index[missed]))
