"""Certified radii and brackets under shift, for the models that have them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.containers import take_rows
from skfairdro._data.screening import unscreened
from skfairdro._models.stack import ShiftModel, SmoothedModel, bounds_shift, is_smoothed
from skfairdro._utils.certified_table import describe_domain
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.text import count_of_rows, some, spoken
from skfairdro._utils.types import Array
from skfairdro.inspection._audit.data import ReportData
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.layout import Block, Chart, shorten, tabulate
from skfairdro.inspection._audit.phrases import measure_title, outwards, significant
from skfairdro.inspection._audit.section import Audit, Section
from skfairdro.metrics._criteria import Criterion, DemographicParity
from skfairdro.wdro._certificate import Certificate, describe_flips
from skfairdro.wdro._worst_case.gap import is_derived

_LIMITED = ", and only to values that feature_range allows"
_TRANSFORMED = " These are the columns after the Pipeline's earlier steps."
_WAYS = {0: "by", 1: "up by", -1: "down by"}
_MEANS = {1: "on average", 2: "in root mean square", np.inf: "in each row"}
# The table leaves out the row that this sentence of a certificate explains.
_WORST_OF_ALL = "The gap without an attribute's name is the worst of these. "
# It also counts the rows of each rate that is left out, which tells a small group's true outcomes.
_CELL = re.compile(r"\((\w+(?: of class [^()]+?)?), [\d,]+ rows?[^()]*\)")
_SPLITS = 100_000  # for up to 8 columns, and fewer for more


def _compute(audit: Audit) -> dict[str, Any]:
    """Certify the model that makes the decisions, on a seeded sample if there are many rows."""
    audited, most = audit.inputs, min(audit.max_certified_rows, audit.inputs.n_rows)
    model = audited.stack.outer.model
    certifies = audit.can_try_rows and (audited.votes or bounds_shift(model))
    if most < FEWEST_PEOPLE or audited.too_few or not certifies:
        return {}
    if not audited.votes and audited.y is None:
        return {"no_shift": "That needs the labels."}
    rows, which = np.arange(audited.n_rows), f"all {count_of_rows(audited.n_rows)}"
    if audited.n_rows > most:
        rows = np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
        which = f"a random sample of {most:,} of the {count_of_rows(audited.n_rows)}"
    if audited.weighted:
        which += " (unweighted)" if audited.votes else " (weighted)"
    criteria = [each for claim in audit.claims if claim.recognised for each in claim.bounds]
    criteria += [asked.criterion for _, asked in audit.judged()]
    usable = (each for each in criteria if is_derived(each) and not audited.why_not_measured(each))
    with unscreened():
        if is_smoothed(model):
            found = _radii(audited, model, rows, which)
        else:
            assert bounds_shift(model)
            found = _shift(audited, model, rows, which, next(usable, DemographicParity()))
    return found | {"certified_rows": which, "transformed": bool(audited.stack.outer.steps)}


def _radii(audited: AuditInputs, model: SmoothedModel, rows: Array, which: str) -> dict[str, Any]:
    nested, decisions = audited.stack.outer, audited.decisions
    found = model.certify(nested.inputs(take_rows(audited.X, rows)))
    radius, label = found["radius"].to_numpy(), audited.indices(found["label"], "certify")
    classes = label if decisions.y is None else decisions.y[rows]
    groups = decisions.groups.take(rows)
    parts: dict[tuple[str, str], Array] = {("all", "all rows"): np.arange(len(rows))}
    for k, each in enumerate(decisions.classes):
        parts["class", str(each)] = np.flatnonzero(classes == k)
    parts |= {("group", title): groups.rows_of(g) for g, title in enumerate(groups.titles)}
    asked = model.sigma / 2
    passes = (radius >= asked) & (label == classes)
    table = pd.DataFrame(
        [_summarise(radius[at], passes[at], audited.n_people(rows[at])) for at in parts.values()],
        index=pd.MultiIndex.from_tuples(parts, names=["by", "rows"]),
        columns=["count", "abstained", "low_radius", "median_radius", "certified"],
    )
    units, fixed = found.attrs["feature_scale"], found.attrs["held_fixed"]
    notes = [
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
    ]
    moves = _moves(units, table["median_radius"].iloc[0])
    return {"radii": table, "robustness_notes": notes, "certified": {"moves": moves}}


def _summarise(radius: Array, passes: Array, n_people: int) -> tuple:
    if n_people < FEWEST_PEOPLE:
        return len(radius), *[np.nan] * 4
    reached = np.quantile(radius, [0.1, 0.5], method="lower")
    return len(radius), np.mean(radius <= 0), *reached, passes.mean()


def _shift(
    audited: AuditInputs, model: ShiftModel, rows: Array, which: str, criterion: Criterion
) -> dict[str, Any]:
    nested, decisions = audited.stack.outer, audited.decisions
    X, y = nested.inputs(take_rows(audited.X, rows)), take_rows(audited.y, rows)
    radii = np.unique(model.radius * np.array([1.0, 2.0, 4.0]))
    notes, weight = [], decisions.weight[rows] if audited.weighted else None
    attempts: list[dict[str, Any]] = [{}]
    if audited.parts and not (audited.regression or audited.estimated):
        attempts.insert(0, _gap_arguments(audited, rows, criterion))
    elif audited.estimated and not audited.regression:
        notes.append("The gap under shift is left out, as the groups are only estimated.")
    for arguments in attempts:  # the gap has conditions of its own, such as two large groups
        try:
            certificate = _certify(model, X, y, radius=radii, sample_weight=weight, **arguments)
            break
        except ValueError as refusal:
            notes.append(f"The gap under shift is left out. {refusal}")
    else:
        return {"no_shift": notes[-1]}
    names = {"loss": certificate.loss.name, "error": "error_rate"}
    for part in audited.parts if arguments else ():
        name = part.comparison.name
        title = "one_sided_" * part.is_one_sided(criterion) + criterion.name
        names |= {"gap": title} if name is None else {f"gap for {name}": f"{title} by {name}"}
    table = certificate.to_frame()
    table = table.assign(quantity=table["quantity"].map(names)).dropna(subset="quantity")
    table = table.set_index(["quantity", "radius"])[["empirical", "lower", "upper"]]
    how = _MEANS.get(certificate.order, "in a power mean over the rows")
    labels = "Labels stay." if certificate.label_cost == np.inf else "Labels may change too."
    notes = [
        f"The ball of shifts is centred on {which} (Wasserstein order {certificate.order:g}, "
        f"norm {certificate.norm:g}). The worst case lies between “lower”, which a shifted table "
        "attains, and “upper”, which is proved. Sampling error is not included.",
        f"A radius of 1 allows any one of these changes {how}: {_reach(certificate, 1)}. "
        f"{labels} {_fixed(certificate.fixed)}",
        *describe_domain(
            certificate.category_cost, certificate.ranges, certificate.directions, certificate.whole
        ),
        *describe_flips(certificate[0]),
        *notes,
        *(_CELL.sub(r"(\1)", note.replace(_WORST_OF_ALL, "")) for note in certificate.notes),
        *(
            f"For the {spoken(bracket.name)}: {bracket.reason}"
            for bracket in (certificate.loss, certificate.error, certificate.gap)
            if bracket is not None and bracket.reason
        ),
    ]
    limited = bool(certificate.ranges or certificate.whole)
    certified = {"moves": _reach(certificate, radii[0]), "how": how, "limited": limited}
    return {"shift": table, "robustness_notes": notes, "certified": certified}


def _certify(model: ShiftModel, X: Any, y: Any, **arguments: Any) -> Certificate:
    """The model's certificate, on a smaller budget of splits than its own.

    Any budget would turn splitting on, so a first pass without splits shows if it is on by default.
    """
    budget = _SPLITS * 8 // max(getattr(model, "n_features_in_", 0), 8)
    certificate = model.certify(X, y, max_splits=0, **arguments)
    limits = certificate.ranges, certificate.directions, certificate.whole
    if any(limits) or certificate.category_cost or _cut(certificate):
        certificate = model.certify(X, y, max_splits=budget, **arguments)
    if not _cut(certificate):
        return certificate
    note = f"The audit sets max_splits={budget}. Call the model's certify to allow more."
    return replace(certificate, notes=[*certificate.notes, note])


def _cut(certificate: Certificate) -> bool:
    """Whether a search wanted more splits. The certificate says so only in words."""
    return any("max_splits" in text for text in [*certificate.notes, certificate.loss.reason or ""])


def _gap_arguments(audited: AuditInputs, rows: Array, criterion: Criterion) -> dict[str, Any]:
    """What makes ``certify`` compare the groups as the audit does."""
    data, several = audited.data.take(rows), len(audited.parts) > 1
    columns = data.sensitive_features
    compared = [name for each in audited.comparisons for name in each.attributes]
    if isinstance(columns, pd.DataFrame) and columns.shape[1] > len(compared):
        columns = columns.loc[:, columns.columns.map(str).isin(compared)]  # the model bounds these
    references: Any = {
        part.attribute: part.comparison.reference if part.is_one_sided(criterion) else None
        for part in audited.parts
    }
    if all(each is None for each in references.values()):
        references = {}
    return audited.comparisons[0].request.grouping | {
        "sensitive_features": columns,
        "control_features": data.control_features,
        "constraint": criterion,
        "pos_label": audited.decisions.pos_label if audited.favourable else None,
        "min_group_size": audited.decisions.min_group_size,
        "by_attribute": several,
        "reference_group": references if several or not references else references.popitem()[1],
    }


def _reach(certificate: Certificate, radius: float) -> str:
    """What a move of ``radius`` can do to each column."""
    levels = [
        f"{name} to another level"
        + f", as a move of {cost / radius:g} times that" * bool(cost != radius)
        for name, cost in certificate.category_cost.items()
        if radius and (cost <= radius or certificate.order < np.inf)
    ]
    numbers = (
        [_moves(certificate.scale, radius, certificate.directions)] if certificate.scale else []
    )
    return "; ".join(numbers + levels) or "nothing"


def _moves(scale: dict[Any, float], radius: float, signs: dict[Any, int] | None = None) -> str:
    """Each column's own reach, rounded down to three digits so as never to overstate it."""
    sizes = significant(radius * np.array(list(scale.values())), np.floor, 3)
    ways = (_WAYS[(signs or {}).get(name, 0)] for name in scale)
    return some(map("{} {} {:g}".format, scale, ways, sizes))


def _fixed(names: list) -> str:
    held = f"Held fixed: {some(names, most=100)}, and missing cells."
    return held if names else "Missing cells stay."


def _findings(report: ReportData) -> Iterator[str]:
    details = report.details
    if "no_shift" in details:
        yield f"Nothing is claimed here about shifted inputs. {details['no_shift']}"
    elif "certified" in details:
        rows, found = details["certified_rows"], details["certified"]
        steps = _TRANSFORMED * details["transformed"]
        if report.radii is None:
            yield _of_shift(report.shift, rows, found) + steps
        elif report.radii["median_radius"].iloc[0] > 0:
            yield (
                f"In {rows}, for half of the rows the winner of unlimited votes is certified to "
                f"hold if one input changes by up to: {found['moves']}.{steps}"
            )
        else:
            yield (
                f"In {rows}, for at least half of the rows the vote could not be certified as "
                f"stable.{steps}"
            )


def _of_shift(shift: pd.DataFrame, rows: str, found: dict[str, Any]) -> str:
    """The error rate or else the loss, at the model's own radius."""
    if "error_rate" in shift.index:
        now, _, upper = shift.loc["error_rate"].iloc[0]
        change = f"error rate goes from {now:.1%} to at most {outwards(upper, np.ceil):.1%}"
    else:
        now, _, upper = shift.iloc[0]
        end = (
            f"at most {significant(upper, np.ceil, 4):g}" if upper < np.inf else "an unknown figure"
        )
        change = f"{spoken(shift.index[0][0])} goes from {now:.4g} to {end}"
    return (
        f"Suppose that the inputs of {rows} shift, {found['how']}, by up to any one of "
        f"these: {found['moves']}. Then the {change}. That covers shifts of those rows, not of the "
        f"whole population{_LIMITED * found['limited']}."
    )


def _show(report: ReportData) -> Iterator[Block]:
    if report.radii is not None:
        radii, cut = shorten(report.radii, "median_radius", "radii")
        names = report.settings["label_names" if report.performance is None else "outcome_names"]
        named = {("class", str(k)): v for k, v in (names or {}).items()}
        labels = [n if by == "all" else f"{by} {named.get((by, n), n)}" for by, n in radii.index]
        reached = outwards(radii[["low_radius"] * 3], np.floor)
        charts = [Chart.of("Radius that nine rows in ten reach", labels, reached)]
        table = tabulate(radii, "", labels, radii)
        yield Block("Certified radii", report.robustness_notes + cut, [table], charts)
    if (shift := report.shift) is not None:
        parted = {name: name.partition(" by ") for name, _ in shift.index}
        titles = {name: measure_title(what) + by + of for name, (what, by, of) in parted.items()}
        labels, charts = [f"{titles[name]}, radius {r:g}" for name, r in shift.index], []
        for name, part in shift.groupby(level="quantity", sort=False):
            title, rows = titles[name], [f"radius {radius:g}" for _, radius in part.index]
            ends = [[part["empirical"].iloc[0]] * 3, *part[["upper", "lower", "upper"]].to_numpy()]
            heading = f"{title[0].upper()}{title[1:]}, at most"
            charts.append(Chart.of(heading, ["no shift", *rows], outwards(ends, np.ceil)))
        table = tabulate(shift, "quantity", labels, shift)
        yield Block("Under shift", report.robustness_notes, [table], charts)


SECTION = Section(_compute, findings=_findings, show=_show)
