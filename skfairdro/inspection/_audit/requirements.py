"""Which criteria an audit judges, and against which bounds: those of the call, or the model's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from skfairdro._utils.validation import NONE, Rule, number, sequence
from skfairdro.fairness._task import pair_bounds
from skfairdro.inspection._audit.claim.match import GroupMatch
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.metrics._comparison import label_text
from skfairdro.metrics._criteria import Criterion, DisparateImpact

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
) -> tuple[list[Requirement], ...]:
    """What to judge in each comparison."""
    if not isinstance(bound, Mapping):
        return tuple(_requirements(part, constraint, bound) for part in audited.parts)
    alone = [each.attributes[0] for each in audited.comparisons if len(each.attributes) == 1]
    if unknown := [name for name in bound if str(name) not in alone]:
        raise ValueError(
            f"bound names {unknown[0]!r}, which is not a sensitive column that is compared on its "
            f"own. Those are {alone}."
        )
    given = {str(name): each for name, each in bound.items()}
    return tuple(_requirements(p, constraint, given.get(p.attribute)) for p in audited.parts)


def _requirements(audited: AuditInputs, constraint: Any, bound: Any) -> list[Requirement]:
    """Those of the call come first. One of the model's is dropped only for a new bound on it."""
    own = {each.criterion.name: each for each in _models_own(audited)}
    found = {}
    for criterion, value in _asked(audited, constraint, bound):
        one_sided = audited.is_one_sided(criterion)
        if bound is not None:
            absent = next((each.absent for each in own.values()), ())
            found[criterion.name] = Requirement(criterion, one_sided, value, "audit", absent)
        elif constraint is not None or not own:
            found[criterion.name] = own.get(criterion.name, Requirement(criterion, one_sided))
    return [*found.values(), *(each for name, each in own.items() if name not in found)]


def _asked(audited: AuditInputs, constraint: Any, bound: Any) -> list[tuple[Criterion, float]]:
    """The criteria of the call, or else the model's, or else the usual ones, with ``bound``."""
    fitted, usual = audited.fitted_criteria, [audited.outputs.usual]
    if constraint is None and bound is None:
        distinct = {each.name: each for each in reversed([*fitted, *usual, DisparateImpact()])}
        shown = [each for each in distinct.values() if not audited.why_not_measured(each)]
        return [(each, np.nan) for each in reversed(shown)]
    if constraint is None:
        criteria = fitted or usual
    else:  # a name stands for the model's own criterion, which may know its direction
        by_name: dict[str, Any] = {each.name: each for each in fitted}
        listed = constraint if isinstance(constraint, list | tuple) else [constraint]
        criteria = [by_name.get(each, each) if isinstance(each, str) else each for each in listed]
    pairs = pair_bounds(criteria, np.nan if bound is None else bound)
    if len({criterion.name for criterion, _ in pairs}) < len(pairs):
        raise ValueError("constraint names a criterion twice. Give each one bound.")
    for criterion, value in pairs:
        if reason := audited.why_not_measured(criterion):
            raise ValueError(f"The audit cannot judge {criterion.name}: {reason}.")
        if getattr(criterion, "ratio", False) and value > 0.5:
            raise ValueError(
                f"bound={value:g} on {criterion.name} would pass a ratio as low as {1 - value:g}, "
                f"as the bound is on 1 minus the ratio. For a ratio of at least {value:g}, pass "
                f"bound={1 - value:g}."
            )
    return pairs


def _models_own(audited: AuditInputs) -> list[Requirement]:
    """The bounds that the fit was given for this comparison, whether or not they are guaranteed.

    A model that lost its guarantee, as when the population has changed, must still be able to fail.
    """
    fitted = audited.comparison.verdict
    if fitted is None or fitted.request.constraint is None or fitted.groups.empty:
        return []
    if fitted.estimated != audited.estimated:
        return []
    match, absent = GroupMatch(audited, fitted), tuple[str, ...]()
    if not fitted.estimated:
        if not match.same_labels or match.other_comparison():
            return []
        table = fitted.groups
        missed = ~np.isin(np.arange(len(table)), match.places) & (table["count"] > 0)
        absent = tuple(map(label_text, table.index[missed]))
    one_sided = fitted.reference is not None
    found = [
        Requirement(criterion, one_sided, value, "model", absent)
        for criterion, value in match.bounds
        if audited.decisions.pos_label == fitted.pos_label
        or not (one_sided or criterion.needs_pos_label)
    ]
    # Of two bounds on one criterion, the tighter comes last and is the one that is kept.
    repeated = len({each.criterion.name for each in found}) < len(found)
    return sorted(found, key=lambda each: -each.bound) if repeated else found
