"""Which cells a certified gap compares, and which inputs must stay fixed for it."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from skfairdro._data.containers import as_table, check_aligned
from skfairdro._data.groups.encode import read_groups
from skfairdro._data.groups.membership import Groups
from skfairdro._data.proxies import repeating_columns
from skfairdro._models.stack import ModelStack
from skfairdro._models.verdict import FairnessRequest, FairnessResult
from skfairdro._utils.text import some
from skfairdro._utils.types import Model
from skfairdro.metrics._cells import GroupedRows, RateCells
from skfairdro.metrics._criteria import (
    DemographicParity,
    RateCriterion,
    find_positive,
    resolve_criterion,
)
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._worst_case.gap import check_criterion
from skfairdro.wdro._worst_case.sample import Sample

_CELLS_SHOWN = 5


@dataclass(frozen=True)
class GapRequest:
    """The cells of a gap, and the sample whose moves it covers.

    ``held`` are the inputs that repeat the groups and so stay fixed. If there are any,
    ``feature_scale`` leaves them out.
    """

    sample: Sample
    cells: RateCells
    per_group: bool
    feature_scale: dict[Hashable, float] | None
    held: list[Hashable]
    notes: list[str]


def find_groups(
    model: Model, X: Any, sensitive_features: Any, given: dict[str, Any]
) -> tuple[Groups | None, FairnessRequest]:
    """The groups, if any, and the model's fairness settings with those ``given`` in their place."""
    stack, table = ModelStack.of(model), as_table(X)
    settings, encoder = stack.request.overridden(**given), stack.outer.info.encoder
    # X may come without the sensitive_columns, as predict allows.
    if sensitive_features is None and encoder and table.shape[1] >= len(encoder.names):
        sensitive_features = stack.sensitive_features(X)
    if sensitive_features is None:
        _refuse_without_groups([name for name, value in given.items() if value is not None])
        return None, settings
    check_aligned(X=table, sensitive_features=sensitive_features)
    return read_groups(sensitive_features, **settings.grouping), settings


def comparison_notes(model: Model, cells: RateCells) -> list[str]:
    """Say what the gap compares, if that is not the comparison which the model bounds."""
    fair, groups = ModelStack.of(model).fair, cells.groups
    if fair is None or fair.info.result is None or not (ways := _ways_of(fair.info.result)):
        return []
    by = f"the combinations of {list(groups.names)}" if len(groups.names) > 1 else "the groups"
    return [
        f"The gap here is between every two of {by}, in either direction and without strata. It "
        f"is not the model's gap_, which is measured {' and '.join(ways)}."
    ]


def _ways_of(result: FairnessResult) -> list[str]:
    """How a verdict's comparison differs from that of every group with every other."""
    parts = list((result.parts or {}).values()) or [result]
    ways = {
        "for each attribute on its own": result.parts is not None,
        "against a reference_group": any(part.reference is not None for part in parts),
        "within the strata of control_features": any(part.controls for part in parts),
        "from sensitive_proba": result.estimated,
    }
    return [way for way, used in ways.items() if used]


def _refuse_without_groups(names: list[str]) -> None:
    if names:
        raise ValueError(f"{names[0]} concerns the gap, which needs sensitive_features. Pass them.")


def gap_request(
    sample: Sample,
    groups: Groups | None,
    constraint: Any,
    settings: FairnessRequest,
    ball: Ball,
    per_group: bool,
    confidence: float | None,
) -> GapRequest | None:
    """Check the arguments of ``certify`` that concern the gap. None if there are no groups."""
    criterion = resolve_criterion(constraint)
    if groups is None:
        given = {"per_group": per_group, "constraint": criterion != DemographicParity()}
        _refuse_without_groups([name for name, is_set in given.items() if is_set])
        return None
    cells = _find_cells(sample, groups, check_criterion(criterion, ball.labels_move), settings)
    _check_budgets(cells, ball, per_group, confidence)
    notes, units = [], None
    if cells.left_out():
        notes.append(
            f"Too small to count in the gap: {some(cells.left_out(), '; ', _CELLS_SHOWN)}."
        )
    repeats = {
        j
        for found in repeating_columns(as_table(sample.X), groups, by_name=False).values()
        for j in found
    }
    movement, positions = sample.view.movement, sample.view.table.positions
    if held := [name for name, j in zip(movement.names, positions, strict=True) if j in repeats]:
        units = {name: unit for name, unit in movement.units.items() if name not in held}
        if not units:
            raise ValueError(
                f"Only {held} can move, and they repeat sensitive_features, which stay. Name "
                "another column in feature_scale."
            )
        notes.append(f"Also held fixed for the gap, as they define the groups: {held}.")
    return GapRequest(sample, cells, bool(per_group), units, held, notes)


def _find_cells(
    sample: Sample, groups: Groups, criterion: RateCriterion, settings: FairnessRequest
) -> RateCells:
    """The cells of ``criterion``, of which at least two can be compared."""
    assert sample.classes is not None
    classes = sample.classes.tolist()
    positive = find_positive(classes, settings.pos_label, [criterion])
    rows = GroupedRows(groups, sample.y, sample.weight, classes, positive, settings.min_group_size)
    cells = rows.cells(criterion)
    present = cells.sizes.any(axis=(0, 1))
    if settings.min_group_size <= 1 and not cells.counted[..., present].all():
        raise ValueError(
            f"constraint={criterion.name!r} has cells with no rows, whose rates are undefined: "
            f"{some(cells.left_out(), '; ', _CELLS_SHOWN)}. Merge those groups, or raise "
            "min_group_size."
        )
    if not cells.defined:
        raise ValueError(
            f"sensitive_features has no two groups with at least {max(settings.min_group_size, 1)} "
            "rows to compare in each rate. Pass more rows, merge groups, or lower min_group_size."
        )
    return cells


def _check_budgets(cells: RateCells, ball: Ball, per_group: bool, confidence: float | None) -> None:
    """Refuse the budgets and confidence statements that are not derived for these cells."""
    if ball.order == np.inf:
        return  # every row has its own budget
    if per_group and cells.groups.membership.sum(axis=0).max() > 1:
        raise ValueError(
            "per_group=True needs groups that do not overlap, and the model's subgroup_depth makes "
            "them overlap. Pass one sensitive column at a time, or per_group=False."
        )
    if confidence is None:
        return
    if not per_group:
        raise ValueError(
            "confidence covers a gap only if each group has its own budget: no finite-sample term "
            "is derived for a shared one. Set per_group=True, or leave sensitive_features out."
        )
    if cells.n_classes > 2 and not np.all([rate.denominator for rate in cells.criterion.rates]):
        raise ValueError(
            f"confidence does not cover constraint={cells.criterion.name!r} with more than two "
            "classes. Use 'demographic_parity' or 'error_parity', or leave confidence out."
        )
