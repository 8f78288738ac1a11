"""Certified radii and brackets under shift, for the models that have them."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from skfairdro._data.containers import take_rows
from skfairdro._models.info import bounds_shift, is_smoothed
from skfairdro._models.stack import NestedModel
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.text import count_of_rows, some, spoken
from skfairdro.inspection._audit.comparisons import attribute_names, reference_of
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.tables import has_direction, why_not_measured
from skfairdro.metrics._criteria import Criterion, DemographicParity
from skfairdro.wdro._certificate import Certificate, describe_domain
from skfairdro.wdro._worst_case.gap import is_derived

_LIMITED = ", and only to values that feature_range allows"
# The table leaves out the row that this sentence of a certificate explains.
_WORST_OF_ALL = "The gap without an attribute's name is the worst of these. "
# It also counts the rows of each rate that is left out, which tells a small group's true outcomes.
_CELL = re.compile(r"\((\w+(?: of class [^()]+?)?), [\d,]+ rows?[^()]*\)")
_SPLITS = 100_000  # for up to 8 columns, and fewer for more


@dataclass(frozen=True)
class Robustness:
    """At most one of the two tables, one sentence for the summary, and what the table covers."""

    headline: str
    notes: tuple[str, ...] = ()
    radii: pd.DataFrame | None = None
    shift: pd.DataFrame | None = None


def assess_robustness(
    audited: AuditInputs, most_rows: int, criteria: list[Criterion]
) -> Robustness:
    """Certify the model that makes the decisions, on a seeded sample if there are many rows."""
    nested = audited.stack.outer
    smoothed = is_smoothed(nested.model)
    if min(most_rows, audited.n_rows) < FEWEST_PEOPLE or not (
        smoothed or bounds_shift(nested.model)
    ):
        return Robustness("Nothing is certified here about changes to a row's inputs.")
    if not smoothed and audited.y is None:
        return Robustness("Nothing is claimed here about shifted inputs: that needs the labels.")
    rows, which = np.arange(audited.n_rows), f"all {count_of_rows(audited.n_rows)}"
    if audited.n_rows > most_rows:
        rows = np.sort(np.random.default_rng(0).choice(rows, most_rows, replace=False))
        which = f"a random sample of {most_rows:,} of the {count_of_rows(audited.n_rows)}"
    if audited.weighted:
        which += " (unweighted)" if smoothed else " (weighted)"
    if smoothed:
        return _radii(audited, nested, rows, which)
    usable = (c for c in criteria if is_derived(c) and not why_not_measured(audited, c))
    return _shift(audited, nested, rows, which, next(usable, DemographicParity()))


def _radii(audited: AuditInputs, nested: NestedModel, rows: NDArray, which: str) -> Robustness:
    model, decisions = nested.model, audited.decisions
    found = model.certify(nested.inputs(take_rows(audited.X, rows)))
    radius, label = found["radius"].to_numpy(), audited.indices(found["label"], "certify")
    classes = label if decisions.y is None else decisions.y[rows]
    groups = decisions.groups.take(rows)
    parts: dict[tuple[str, str], NDArray] = {("all", "all rows"): np.arange(len(rows))}
    parts |= {
        ("class", str(c)): np.flatnonzero(classes == k) for k, c in enumerate(decisions.classes)
    }
    parts |= {("group", title): groups.rows_of(g) for g, title in enumerate(groups.titles)}
    asked = model.sigma / 2
    passes = (radius >= asked) & (label == classes)
    table = pd.DataFrame(
        [_summarise(radius[at], passes[at]) for at in parts.values()],
        index=pd.MultiIndex.from_tuples(parts, names=["by", "rows"]),
        columns=["count", "abstained", "low_radius", "median_radius", "certified"],
    )
    units, fixed = found.attrs["feature_scale"], found.attrs["held_fixed"]
    median = float(table["median_radius"].iloc[0])
    headline = (
        f"In {which}, for half of the rows the winner of unlimited votes is certified to hold if "
        f"one input changes by up to: {_moves(units, median)}."
        if median > 0
        else f"In {which}, for at least half of the rows the vote could not be certified as stable."
    )
    notes = (
        f"Certified on {which}. Each row's certificate is wrong with probability at most "
        f"{model.alpha:g}. It says that the winner of the vote, with unlimited votes, is "
        "stable; not that it is right. predict counts a limited number of votes, so its decision "
        "can differ from that winner where the vote is close, also inside the radius.",
        f"A radius of 1 allows any one of these changes: {_moves(units, 1)}. Changes to several "
        f"inputs combine in the L{found.attrs['norm']:g} norm. {_fixed(fixed)}",
        f"“Certified” is the share of rows that are {'' if decisions.y is None else 'right and '}"
        f"certified at radius {asked:g}. “Abstained” rows have no certificate. Nine rows in "
        "ten reach the “low radius”. Classes are the "
        f"{'predicted' if decisions.y is None else 'true'} ones.",
    )
    return Robustness(headline + _transformed(nested), notes, radii=table)


def _summarise(radius: NDArray, passes: NDArray) -> tuple:
    if len(radius) < FEWEST_PEOPLE:
        return len(radius), *[np.nan] * 4
    reached = np.quantile(radius, [0.1, 0.5], method="lower")
    return len(radius), np.mean(radius <= 0), *reached, passes.mean()


def _shift(
    audited: AuditInputs, nested: NestedModel, rows: NDArray, which: str, criterion: Criterion
) -> Robustness:
    model, decisions = nested.model, audited.decisions
    X, y = nested.inputs(take_rows(audited.X, rows)), take_rows(audited.y, rows)
    radii = np.unique(model.radius * np.array([1.0, 2.0, 4.0]))
    notes, weight = [], decisions.weight[rows] if audited.weighted else None
    attempts: list[dict[str, Any]] = [{}]
    if not (audited.regression or audited.estimated):
        attempts.insert(0, _gap_arguments(audited, rows, criterion))
    elif not audited.regression:
        notes.append("The gap under shift is left out, as the groups are only estimated.")
    for arguments in attempts:  # the gap has conditions of its own, such as two large groups
        try:
            certificate = _certify(model, X, y, radius=radii, sample_weight=weight, **arguments)
            break
        except ValueError as refusal:
            notes.append(f"The gap under shift is left out. {refusal}")
    else:
        return Robustness(f"Nothing is claimed here about shifted inputs. {notes[-1]}")
    names = {"loss": certificate.loss.name, "error": "error_rate"}
    for name, part in audited.parts.items() if arguments else ():
        title = "one_sided_" * _is_one_sided(part, criterion) + criterion.name
        names |= {"gap": title} if name is None else {f"gap for {name}": f"{title} by {name}"}
    table = certificate.to_frame()
    table = table.assign(quantity=table["quantity"].map(names)).dropna(subset="quantity")
    table = table.set_index(["quantity", "radius"])
    how = {1: "on average", 2: "in root mean square", np.inf: "in each row"}.get(
        certificate.order, "in a power mean over the rows"
    )
    if audited.regression:
        loss = certificate[0].loss
        end = f"at most {_rounded_up(loss.upper):g}" if loss.upper < np.inf else "an unknown figure"
        change = f"{spoken(loss.name)} goes from {loss.empirical:.4g} to {end}"
    else:
        error = certificate[0].error
        assert error is not None
        upper = np.ceil(error.upper * 1000 - 1e-9) / 1000
        change = f"error rate goes from {error.empirical:.1%} to at most {upper:.1%}"
    headline = (
        f"Suppose that the inputs of {which} shift, {how}, by up to any one of these: "
        f"{_reach(certificate, radii[0])}. Then the {change}. That covers shifts of those rows, "
        f"not of the whole population{_LIMITED * bool(certificate.ranges or certificate.whole)}."
    )
    labels = "Labels stay." if certificate.label_cost == np.inf else "Labels may change too."
    notes = [
        f"The ball of shifts is centred on {which} (Wasserstein order {certificate.order:g}, "
        f"norm {certificate.norm:g}). The worst case lies between “lower”, which a shifted table "
        "attains, and “upper”, which is proved. Sampling error is not included.",
        f"A radius of 1 allows any one of these changes {how}: {_reach(certificate, 1)}. "
        f"{labels} {_fixed(certificate.fixed)}",
        *describe_domain(certificate),
        *notes,
        *(_CELL.sub(r"(\1)", note.replace(_WORST_OF_ALL, "")) for note in certificate.notes),
        *(
            f"For the {spoken(bracket.name)}: {bracket.reason}"
            for bracket in (certificate.loss, certificate.error, certificate.gap)
            if bracket is not None and bracket.reason
        ),
    ]
    table = table[["empirical", "lower", "upper"]]
    return Robustness(headline + _transformed(nested), tuple(notes), shift=table)


def _certify(model: Any, X: Any, y: Any, **arguments: Any) -> Certificate:
    """The model's certificate, on a smaller budget of splits than its own.

    Any budget would turn splitting on, so a first pass without splits shows if it is on by default.
    """
    budget = _SPLITS * 8 // max(model.n_features_in_, 8)
    certificate = model.certify(X, y, max_splits=0, **arguments)
    if certificate.ranges or certificate.whole or certificate.category_cost or _cut(certificate):
        certificate = model.certify(X, y, max_splits=budget, **arguments)
    if not _cut(certificate):
        return certificate
    note = f"The audit sets max_splits={budget}. Call the model's certify to allow more."
    return replace(certificate, notes=[*certificate.notes, note])


def _cut(certificate: Certificate) -> bool:
    """Whether a search wanted more splits. The certificate says so only in words."""
    return any("max_splits" in text for text in [*certificate.notes, certificate.loss.reason or ""])


def _rounded_up(value: float) -> float:
    """To four digits."""
    step = 10.0 ** (np.floor(np.log10(value or 1)) - 3)
    return float(np.ceil(value / step) * step)


def _gap_arguments(audited: AuditInputs, rows: NDArray, criterion: Criterion) -> dict[str, Any]:
    """What makes ``certify`` compare the groups as the audit does."""
    parts, columns = audited.parts, take_rows(audited.sensitive_features, rows)
    compared = [name for part in parts.values() for name in attribute_names(part.decisions.groups)]
    if isinstance(columns, pd.DataFrame) and columns.shape[1] > len(compared):
        columns = columns.loc[:, columns.columns.map(str).isin(compared)]  # the model bounds these
    references = {
        name: reference_of(part.comparison.groups)
        for name, part in parts.items()
        if _is_one_sided(part, criterion)
    }
    return {
        "sensitive_features": columns,
        "control_features": take_rows(audited.control_features, rows),
        "constraint": criterion,
        "pos_label": audited.decisions.pos_label if audited.favourable else None,
        "min_group_size": audited.decisions.min_group_size,
        "by_attribute": None not in parts,
        "reference_group": references.get(None, references),
    }


def _is_one_sided(audited: AuditInputs, criterion: Criterion) -> bool:
    return audited.comparison.one_sided and has_direction(audited, criterion)


def _reach(certificate: Certificate, radius: float) -> str:
    """What a move of ``radius`` can do to each column."""
    levels = [
        f"{name} to another level"
        + f", as a move of {cost / radius:g} times that" * bool(cost != radius)
        for name, cost in certificate.category_cost.items()
        if radius and (cost <= radius or certificate.order < np.inf)
    ]
    numbers = [_moves(certificate.scale, radius)] if certificate.scale else []
    return "; ".join(numbers + levels) or "nothing"


def _moves(scale: dict[Any, float], radius: float) -> str:
    """Each column's own reach, rounded down to three digits so as never to overstate it."""
    sizes = radius * np.array(list(scale.values()))
    step = 10.0 ** (np.floor(np.log10(np.where(sizes > 0, sizes, 1))) - 2)
    sizes = np.floor(sizes / step + 1e-9) * step
    return some(f"{name} by {size:g}" for name, size in zip(scale, sizes, strict=True))


def _fixed(names: list) -> str:
    return (
        f"Held fixed: {some(names, most=100)}, and missing cells."
        if names
        else "Missing cells stay."
    )


def _transformed(nested: NestedModel) -> str:
    return " These are the columns after the Pipeline's earlier steps." if nested.steps else ""
