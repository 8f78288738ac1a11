"""The one reading of the eight options that say which groups are compared."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from skfairdro._data.containers import check_aligned
from skfairdro._data.groups.arguments import GroupData
from skfairdro._data.groups.columns import SensitiveColumn, read_columns
from skfairdro._data.groups.encode import MISSING_GROUPS, groups_of, with_every_value
from skfairdro._data.groups.membership import own_names
from skfairdro._data.groups.probabilities import estimated_groups
from skfairdro._models.stack import ModelStack
from skfairdro._models.verdict import FairnessRequest, FairnessResult
from skfairdro._utils.refusals import refuse
from skfairdro._utils.validation import BOOLEAN, NONE, check_parameters, integer
from skfairdro.metrics._comparison import Comparison, typed

_RULES = {
    "by_attribute": BOOLEAN | NONE,
    "missing_groups": MISSING_GROUPS | NONE,
    "min_group_size": integer(0) | NONE,
    "subgroup_depth": integer(1) | NONE,
}
_SEPARATELY = "one attribute at a time"


def group_arguments(arguments: Mapping[str, Any]) -> tuple[GroupData, dict[str, Any]]:
    """The eight options among a call's ``arguments``: the data, and the other five."""
    data = GroupData(*map(arguments.get, GroupData._fields))
    return data, {name: arguments.get(name) for name in ("reference_group", *_RULES)}


def find_comparisons(
    data: GroupData,
    model: ModelStack | None = None,
    *,
    by_attribute: bool | None = None,
    reference_group: Any = None,
    missing_groups: str | None = None,
    min_group_size: int | None = None,
    subgroup_depth: int | None = None,
    bounded: Collection[Any] = (),
    every_column: bool = False,
    chunk: bool = False,
) -> tuple[Comparison, ...]:
    """The comparisons that a call means: one of all columns crossed, or one for each attribute.

    An option that is None follows the fitted ``model``, unless the call has another that it cannot
    go with. The model's reference applies to groups that have its label, under no other name.
    ``reference_group={}`` means none at all, and ``{"age": None}`` none for one attribute.

    ``bounded`` holds the keys of a fit's ``bound``. Of the columns that a model bounds one at a
    time only those are compared, unless ``every_column`` is. A ``chunk`` may lack its reference.
    """
    check_parameters(_RULES, locals())
    if not data.has_groups:
        raise ValueError("Pass each row's group as sensitive_features, or sensitive_proba.")
    check_aligned(**data.given)
    by_name = reference_group if isinstance(reference_group, Mapping) else {}
    label = None if isinstance(reference_group, Mapping) else reference_group
    separate = bool(by_attribute or bounded or by_name)
    _refuse_combinations(data, separate, label, subgroup_depth)
    request = (model.request if model else FairnessRequest()).overridden(
        missing_groups=missing_groups, min_group_size=min_group_size, subgroup_depth=subgroup_depth
    )
    if separate or data.control_features is not None or data.sensitive_proba is not None:
        request = replace(request, subgroup_depth=None)
    result = model.fair.info.result if model and model.fair else None
    follows = subgroup_depth is None
    if data.sensitive_proba is not None:
        groups = estimated_groups(data.sensitive_proba, request.missing_groups)
        found, references = [Comparison.of(groups, request)], {}
    else:
        columns = read_columns(data.sensitive_features)
        names = _names(by_name, columns, "reference_group")
        references = dict(zip(names, by_name.values(), strict=True))
        parts = result.parts if result and result.parts and follows and by_attribute is None else {}
        chosen = {}
        if bounded:
            chosen = _bounded_columns(columns, bounded, references)
        elif by_attribute or parts or (references and len(columns) > 1):
            if by_attribute is False:
                refuse("by_attribute=False", "a dict in reference_group")
            chosen = _by_name(columns)
            if not every_column and chosen.keys() & parts:
                chosen = {name: chosen[name] for name in chosen if name in {*parts, *references}}
        found = _compare(data, columns, chosen, request)
    if label is not None and len(found) > 1:
        raise ValueError(
            f"reference_group={label!r} does not say which of {[each.name for each in found]} it "
            "belongs to. Pass a dict by attribute."
        )

    def with_reference(comparison: Comparison) -> Comparison:
        comparison = replace(comparison, verdict=result and _verdict_on(comparison, result))
        if references.keys() & comparison.attributes:
            return comparison.against(references[comparison.attributes[0]], chunk)
        if follows and (reference_group is None or references):
            return comparison.against(_fitted_reference(comparison), chunk)
        return comparison.against(label, chunk)

    return tuple(map(with_reference, found))


def _refuse_combinations(data: GroupData, separate: bool, label: Any, depth: int | None) -> None:
    others = {
        "sensitive_proba": data.sensitive_proba is not None,
        "control_features": data.control_features is not None,
        _SEPARATELY: separate,
        "reference_group": label is not None,
    }
    if depth is not None and any(others.values()):
        refuse("subgroup_depth", next(name for name, given in others.items() if given))
    if data.sensitive_proba is not None:
        if data.sensitive_features is not None:
            refuse("sensitive_proba", "sensitive_features or sensitive_columns")
        for other in filter(others.get, ("control_features", _SEPARATELY)):
            refuse("sensitive_proba", other)


def _names(keys: Collection[Any], columns: list[SensitiveColumn], argument: str) -> list[str]:
    """The ``keys`` of a dict, as the names of sensitive columns."""
    names = [column.name for column in columns if column.name is not None]
    if unknown := [key for key in keys if str(key) not in names]:
        known = f"are {names}" if names else "have no names: pass a DataFrame, or a dict of columns"
        raise ValueError(
            f"{argument} names {unknown[0]!r}, which is not a sensitive column. Those {known}."
        )
    return list(map(str, keys))


def _by_name(columns: list[SensitiveColumn]) -> dict[str, SensitiveColumn]:
    named = {column.name or f"sensitive_feature_{j}": column for j, column in enumerate(columns)}
    if len(named) < len(columns):
        raise ValueError("sensitive_features has two columns of the same name. Rename one.")
    return named


def _bounded_columns(
    columns: list[SensitiveColumn], bounded: Collection[Any], references: Collection[str]
) -> dict[str, SensitiveColumn]:
    names = _names(bounded, columns, "bound")
    if idle := [name for name in references if name not in names]:
        raise ValueError(f"reference_group names {idle[0]!r}, which has no bound. Give it one.")
    return {name: _by_name(columns)[name] for name in names}


def _compare(
    data: GroupData,
    columns: list[SensitiveColumn],
    chosen: Mapping[str, SensitiveColumn],
    request: FairnessRequest,
) -> list[Comparison]:
    """Each ``chosen`` column on its own, or else all ``columns`` crossed; within any strata."""
    controls = []
    if data.control_features is not None:
        controls = read_columns(data.control_features, "control_features")

    def compare(own: list[SensitiveColumn], name: str | None = None) -> Comparison:
        groups = with_every_value(groups_of(controls + own, **request.grouping))
        return Comparison.of(groups, request, name)

    return [compare([column], name) for name, column in chosen.items()] or [compare(columns)]


def _verdict_on(comparison: Comparison, result: FairnessResult) -> FairnessResult | None:
    """The part of this name or, for a column without one, the only part that has its labels."""
    if not result.parts:
        return result
    if len(comparison.attributes) != 1:
        return None
    if comparison.attributes[0] in result.parts or own_names(comparison.attributes):
        return result.parts.get(comparison.attributes[0])
    kinds = set(map(typed, comparison.kinds))
    alike = [
        part
        for part in result.parts.values()
        if kinds <= set(map(typed, Comparison.of_verdict(part).kinds))
    ]
    return alike[0] if len(alike) == 1 else None


def _fitted_reference(comparison: Comparison) -> Any:
    """The reference of the model's verdict, if these groups have it and no other name."""
    if comparison.verdict is None or comparison.verdict.reference is None:
        return None
    fitted = Comparison.of_verdict(comparison.verdict)
    present = typed(fitted.reference) in map(typed, comparison.kinds)
    return fitted.reference if present and not comparison.other_attributes(fitted) else None
