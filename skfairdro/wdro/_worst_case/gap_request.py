"""Which cells a certified gap compares, and which inputs must stay fixed for it."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from skfairdro._data.columns import as_table
from skfairdro._data.containers import check_aligned
from skfairdro._data.groups.encode import encode_groups
from skfairdro._data.groups.membership import Groups
from skfairdro._models.stack import fairness_settings, own_sensitive_features
from skfairdro._utils.text import some
from skfairdro.metrics._cells import Cells
from skfairdro.metrics._criteria import (
    Criterion,
    DemographicParity,
    RateCriterion,
    resolve_criterion,
    resolve_pos_label,
)
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._worst_case.gap import check_criterion
from skfairdro.wdro._worst_case.sample import Sample

_CELLS_SHOWN = 5


@dataclass(frozen=True)
class GapRequest:
    """The cells of a gap, and the sample whose moves it covers.

    ``feature_scale`` is set if sensitive inputs must be held fixed, and leaves them out.
    """

    sample: Sample
    cells: Cells
    per_group: bool
    feature_scale: dict[Hashable, float] | None
    notes: list[str]


def find_groups(
    model: Any, X: Any, sensitive_features: Any, given: dict[str, Any]
) -> tuple[Groups | None, dict[str, Any]]:
    """The groups, if any, and the model's fairness settings with those ``given`` in their place."""
    given = {name: value for name, value in given.items() if value is not None}
    settings = fairness_settings(model) | given
    if sensitive_features is None and _has_all_columns(model, X):
        sensitive_features = own_sensitive_features(model, X)
    if sensitive_features is None:
        _refuse_without_groups(list(given))
        return None, settings
    check_aligned(X=as_table(X), sensitive_features=sensitive_features)
    names = ("missing_groups", "subgroup_depth", "min_group_size")
    return encode_groups(sensitive_features, **{name: settings[name] for name in names}), settings


def _refuse_without_groups(names: list[str]) -> None:
    if names:
        raise ValueError(f"{names[0]} concerns the gap, which needs sensitive_features. Pass them.")


def gap_request(
    sample: Sample,
    groups: Groups | None,
    constraint: Any,
    settings: dict[str, Any],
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
    check_criterion(criterion, ball.labels_move)
    cells = _find_cells(sample, groups, criterion, settings)
    _check_budgets(cells, ball, per_group, confidence)
    notes, units = [], None
    if not cells.counted.all():
        notes.append(f"Too small to count in the gap: {_left_out(cells, sample.classes)}.")
    if held := _sensitive_inputs(sample, cells.groups):
        scales = zip(sample.view.names, sample.view.scale.tolist(), strict=True)
        units = {name: unit for name, unit in scales if name not in held}
        if not units:
            raise ValueError(
                f"Only {held} can move, and they repeat sensitive_features, which stay. Name "
                "another column in feature_scale."
            )
        notes.append(f"Also held fixed for the gap, as they define the groups: {held}.")
    return GapRequest(sample, cells, bool(per_group), units, notes)


def _has_all_columns(model: Any, X: Any) -> bool:
    """False if X comes without the ``sensitive_columns``, as ``predict`` allows."""
    return as_table(X).shape[1] >= len(model.encoder_.names)


def _find_cells(
    sample: Sample, groups: Groups, criterion: Criterion, settings: dict[str, Any]
) -> Cells:
    """The cells of ``criterion``, of which at least two can be compared."""
    assert sample.classes is not None
    positive = resolve_pos_label(sample.classes, settings["pos_label"], [criterion])
    cells = Cells(
        criterion,
        groups,
        sample.y,
        n_classes=len(sample.classes),
        positive=None if positive is None else sample.classes.tolist().index(positive),
        sample_weight=sample.weight,
        min_group_size=settings["min_group_size"],
    )
    present = cells.sizes.any(axis=(0, 1))
    if settings["min_group_size"] <= 1 and not cells.counted[..., present].all():
        raise ValueError(
            f"constraint={criterion.name!r} has cells with no rows, whose rates are undefined: "
            f"{_left_out(cells, sample.classes)}. Merge those groups, or raise min_group_size."
        )
    if not cells.comparable:
        raise ValueError(
            f"sensitive_features has no two groups with at least {max(cells.min_group_size, 1)} "
            "rows to compare. Pass more rows, merge groups, or lower min_group_size."
        )
    return cells


def _left_out(cells: Cells, classes: Any) -> str:
    """The first few cells that do not count."""
    return some(cells.left_out(classes), "; ", _CELLS_SHOWN)


def _check_budgets(cells: Cells, ball: Ball, per_group: bool, confidence: float | None) -> None:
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
    assert isinstance(cells.criterion, RateCriterion)
    if cells.n_classes > 2 and not np.all([rate.denominator for rate in cells.criterion.rates]):
        raise ValueError(
            f"confidence does not cover constraint={cells.criterion.name!r} with more than two "
            "classes. Use 'demographic_parity' or 'error_parity', or leave confidence out."
        )


def _sensitive_inputs(sample: Sample, groups: Groups) -> list[Hashable]:
    """The movable columns that have a sensitive column's name, or that sort rows as it does."""
    view = sample.view
    rows = np.flatnonzero(groups.atoms >= 0)
    found: list[Hashable] = [
        name for name in view.names if isinstance(name, str) and name in groups.names
    ]
    values = sample.raw_values()[rows]
    for codes in groups.atom_codes[groups.atoms[rows]].T:
        _, first, codes = np.unique(codes, return_index=True, return_inverse=True)
        if 2 <= len(first) <= len(rows) / 2:
            constant = np.flatnonzero((values == values[first[codes]]).all(axis=0))
            found += [view.names[j] for j in constant if len(set(values[first, j])) == len(first)]
    return list(dict.fromkeys(found))
