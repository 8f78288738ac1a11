"""What a certified gap compares, in sentences."""

from collections.abc import Iterable, Mapping
from typing import Any

from skfairdro._data.groups.membership import Groups, own_names
from skfairdro._models.stack import ModelStack
from skfairdro._models.verdict import FairnessRequest, FairnessResult
from skfairdro._utils.text import some, spoken
from skfairdro._utils.types import Model
from skfairdro._utils.validation import is_auto
from skfairdro.metrics._cells import Cells, RateCells
from skfairdro.metrics._criteria import Criterion


def comparison_notes(model: Model, compared: Mapping[str | None, RateCells]) -> list[str]:
    """Say what is compared, unless that is every two groups both here and for the model."""
    groups, fair = [cells.groups for cells in compared.values()], ModelStack.of(model).fair
    result = None if fair is None else fair.info.result
    unfollowed = [] if result is None else _unfollowed(result, None not in compared, groups)
    if not unfollowed and None in compared and groups[0].all_pairs:
        return []
    notes = [_comparison(name, cells) for name, cells in compared.items()]
    if len(compared) > 1:
        notes.append(
            "The gap without an attribute's name is the worst of these. Each attribute has a shift "
            "of its own."
        )
    if unfollowed:
        notes.append(f"It is not the model's gap_, which is measured {' and '.join(unfollowed)}.")
    return notes


def followed(constraint: Any, request: FairnessRequest, criterion: Criterion) -> list[str]:
    """Name the criterion, if it was taken from the model."""
    if not is_auto(constraint) or request.constraint is None:
        return []
    return [f"The gap is in {criterion.name}, which the model bounds."]


def assumed_positive(
    compared: Iterable[Cells], classes: list[Any] | None, pos_label: Any
) -> list[str]:
    """Name the positive class if nobody has, and the gap depends on it."""
    matters = any(cells.criterion.needs_pos_label for cells in compared)
    if pos_label is not None or classes is None or len(classes) != 2 or not matters:
        return []
    return [f"The gap takes {classes[1]!r} to be the positive class. If it is not, pass pos_label."]


def _comparison(attribute: str | None, cells: RateCells) -> str:
    groups = cells.groups
    controls, names = groups.names[: groups.n_controls], groups.names[groups.n_controls :]
    by = f" of {' and '.join(names)}" if own_names(names) else ""
    subject = "The gap" if attribute is None else f"The gap for {attribute}"
    where = f"within each stratum of {some(controls)}" if controls else "without strata"
    if groups.reference is None:
        return f"{subject} is between every two groups{by}, in either direction and {where}."
    worse = [
        f"{'lower' if rate.direction > 0 else 'higher'} {spoken(rate.name)}"
        for rate in cells.criterion.rates
    ]
    return (
        f"{subject} compares each group{by} with the reference {groups.reference_label!r}, "
        f"{where}. It counts only a {' or a '.join(worse)} than the reference's."
    )


def _unfollowed(result: FairnessResult, by_attribute: bool, groups: list[Groups]) -> list[str]:
    """The ways of a verdict's comparison that ``groups`` lack."""
    parts = list((result.parts or {}).values()) or [result]
    references = [part.reference for part in parts if part.reference is not None]
    here = [each.reference_label for each in groups]
    ways = {
        "for each attribute on its own": result.parts is not None and not by_attribute,
        f"against the reference_group {some(map(repr, references))}": any(
            reference not in here for reference in references
        ),
        "within the strata of control_features": any(part.controls for part in parts)
        and not groups[0].n_controls,
        "from sensitive_proba": result.estimated,
    }
    return [way for way, lacking in ways.items() if lacking]
