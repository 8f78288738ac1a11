"""Each group's size, rates and scores, or a regressor's means, with their intervals."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.text import percent, spoken
from skfairdro._utils.types import Array
from skfairdro.inspection._audit.data import ReportData, Settings, by_attribute
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.layout import (
    Block,
    Chart,
    group_heading,
    group_titles,
    shorten,
    tabulate,
    titled,
    with_ends,
)
from skfairdro.inspection._audit.phrases import outcome, outputs_of, term
from skfairdro.inspection._audit.score_intervals import effective_sizes
from skfairdro.inspection._audit.section import Section
from skfairdro.metrics._cells import divide
from skfairdro.metrics._comparison import label_text
from skfairdro.metrics._criteria import RATES, SELECTION_RATE, Rate, RateSet
from skfairdro.metrics._gaps import group_means
from skfairdro.metrics._intervals.gaps import binomial_counts
from skfairdro.metrics._intervals.single import clopper_pearson
from skfairdro.metrics._regression import deviance

_Columns = dict[str, Array]
_ERROR_RATES = ["true_positive_rate", "false_positive_rate", "precision", "error_rate"]


def group_table(audited: AuditInputs) -> pd.DataFrame:
    """A row for each attribute and group, and for each class if there are more than two."""
    return audited.stacked([_table(part) for part in audited.parts], of_groups=True)


def _table(audited: AuditInputs) -> pd.DataFrame:
    decisions, cells = audited.decisions, audited.decisions.cells(audited.outputs.usual)
    sizes: _Columns = {"count": cells.sizes[0, 0], "counted": cells.counted[0, 0]}
    if decisions.people is not None and not audited.estimated:
        sizes["people"] = audited.headcounts
    if audited.weighted and not audited.estimated:
        sizes["effective_count"] = effective_sizes(cells)
    measure = _means if audited.regression else _estimates if audited.estimated else _rates
    tables = [
        pd.DataFrame(
            sizes | {name: np.where(audited.withheld, np.nan, v) for name, v in columns.items()},
            index=decisions.groups.index(),
        )
        for columns in measure(audited)
    ]
    if audited.regression or decisions.positive is not None:
        return tables[0]
    return pd.concat(tables, keys=decisions.classes, names=["class"])


def _means(audited: AuditInputs) -> Iterator[_Columns]:
    """A regressor's means, with intervals unless the groups are estimated."""
    decisions, predicted = audited.decisions, audited.predicted
    if audited.estimated:
        yield group_means(decisions, predicted)
        return
    values, columns = {"mean_prediction": predicted}, _Columns()
    if (y := decisions.y) is not None:
        losses = deviance(y, predicted, decisions.link.power)
        values |= {"mean_target": y, "mean_residual": predicted - y, "mean_loss": losses}
    for name, each in values.items():
        least = 0 if name == "mean_loss" else -np.inf
        found = [audited.mean_interval(each, rows, least) for rows in audited.members]
        columns |= _with_interval(name, *np.transpose(found))
    yield columns


def _known_rates(audited: AuditInputs) -> list[Rate]:
    return [rate for rate in RATES.values() if audited.y is not None or not rate.needs_labels]


def _rates(audited: AuditInputs) -> Iterator[_Columns]:
    """For each class that is compared, the rates and scores with their intervals."""
    rates = _known_rates(audited)
    cells = audited.decisions.cells(RateSet("audit", *rates))
    counts = binomial_counts(cells, audited.predicted)
    for label, hits, trials in zip(cells.classes, *counts, strict=True):
        columns: _Columns = {}
        for rate, k, n in zip(rates, hits, trials, strict=True):
            ends = clopper_pearson(k, n, audited.alpha)
            columns |= _with_interval(rate.name, divide(k, n), *ends)
            if rate is SELECTION_RATE and audited.decisions.positive is not None:
                columns |= _with_interval("impact_ratio", *_impact_ratios(audited, k, n))
        yield columns | _scores(audited, label)


def _estimates(audited: AuditInputs) -> Iterator[_Columns]:
    """Those rates that can be estimated from the groups' probabilities, without intervals."""
    # Beside another rate, errors are those of each class against the rest, as in measured groups.
    each = [RateSet(r.name, r, *[SELECTION_RATE] * r.counts_errors) for r in _known_rates(audited)]
    rates = {
        alone.name: audited.decisions.cells(alone).values(audited.predicted)[:, 0]
        for alone in each
        if audited.can_estimate(alone)
    }
    for block, selected in enumerate(rates.pop(SELECTION_RATE.name)):
        columns = {SELECTION_RATE.name: selected}
        if (bases := audited.ratio_bases) is not None:
            known = np.where(audited.withheld, np.nan, selected.clip(0))
            columns["impact_ratio"] = divide(selected, known[bases])
        yield columns | {name: values[block] for name, values in rates.items()}


def _impact_ratios(audited: AuditInputs, hits: Array, trials: Array) -> Array:
    """Each rate over its base's. The interval gives half of ``alpha`` to each of the two."""
    if (bases := audited.ratio_bases) is None:
        return np.full((3, len(hits)), np.nan)
    rates = np.where(audited.withheld, np.nan, divide(hits, trials))
    low, high = clopper_pearson(hits, trials, audited.alpha / 2)
    ends = divide([low, high], [high[bases], low[bases]])
    ends[:, bases] = 1
    return np.array([divide(rates, rates[bases]), *ends])


def _scores(audited: AuditInputs, label: int) -> _Columns:
    decisions, columns = audited.decisions, _Columns()
    if audited.scores is None:
        return columns
    if decisions.y is not None:
        found = [audited.auc_interval(label, rows) for rows in audited.members]
        columns |= _with_interval("auc", *np.transpose(found))
    if decisions.proba is not None:
        found = [audited.mean_interval(audited.scores[:, label], rows) for rows in audited.members]
        columns |= _with_interval("mean_score", *np.transpose(found).clip(0, 1))
    return columns


def _with_interval(name: str, *estimate: Array) -> _Columns:
    """Three columns from a value and two ends; an undefined value has no interval."""
    return dict(
        zip(with_ends(name), np.where(np.isnan(estimate[0]), np.nan, estimate), strict=True)
    )


def _show(report: ReportData) -> Iterator[Block]:
    for attribute, alone in by_attribute(report):
        yield from _blocks(alone.groups, alone.settings, attribute)


def _blocks(table: pd.DataFrame, settings: Settings, attribute: str | None) -> Iterator[Block]:
    main = outputs_of(settings).level
    table, cut = shorten(table, main, "groups")
    size = "people" if "people" in table else "count"
    if (table[size].between(1, FEWEST_PEOPLE - 1) & table[main].isna()).any():
        few = f"{FEWEST_PEOPLE} {term(size)}"
        cut += [f"A group of under {few} has no rates, as they would give it away."]
    label, names = settings["pos_label"], settings["label_names"]
    if label is None and names:  # the first level is the class
        table = table.rename(index=names, level=0)
    if "effective_count" in table:
        table = table.assign(effective_count=table["effective_count"].round().astype(int))
    strata = bool(settings["control_features"])
    why = "not counted" if strata else "too small to count"
    labels = [
        title if counted else f"{title} ({why})"
        for title, counted in zip(group_titles(table.index), table["counted"], strict=True)
    ]

    def block(title: str, notes: list[str], shown: list[str], drawn: list[str]) -> Block:
        charts = [
            Chart.of(spoken(name).capitalize(), labels, table[with_ends(name)], sort=not strata)
            for name in drawn
            if f"{name}_low" in table
        ]
        tables = [tabulate(table, group_heading(table.index), labels, shown, outputs_of(settings))]
        title = titled(f"{title} by group{' (estimates)' * settings['estimated']}", attribute)
        return Block(title, notes, tables, charts)

    first = ["count", "people", "effective_count", main]
    if settings["regression"]:
        notes = _notes(table, settings, "A residual is the prediction minus the true value.")
        shown = [*first, "mean_target", "mean_residual", "mean_loss"]
        yield block("Predictions", notes + cut, shown, [main, "mean_residual"])
        return
    given = "each outcome" if label is None else outcome(label, names)
    meaning = f"The selection rate is the share of a group whose decision is {given}."
    notes = _notes(table, settings, meaning)
    yield block("Decisions", notes + cut, [*first, "impact_ratio"], [main])
    if "error_rate" in table:
        precision = "Precision is the share of those decisions that were right. "
        note = (
            f"Among the rows whose true outcome is {given}, the true positive rate is the share "
            "with that decision. The false positive rate is that share among the other rows. "
            f"{precision * ('precision' in table)}A dash marks a rate that is undefined."
        )
        yield block("Errors", [note], _ERROR_RATES, _ERROR_RATES[:2])
    if "auc" in table or "mean_score" in table:
        note = " ".join(_score_notes(table, settings["scores"]))
        yield block("Scores", [note], ["auc", "mean_score", "base_rate"], [])


def _notes(table: pd.DataFrame, settings: Settings, meaning: str) -> list[str]:
    units = "people" if "people" in table else "rows"
    if settings["estimated"]:
        note = (
            f"{meaning} Every figure is an estimate, and rows are those expected from the "
            "probabilities. The weighted estimate counts each row in a group by its probability. "
            "The linear one fits the decisions to the probabilities by least squares, and can lie "
            f"outside 0 to 1.{' Both use the survey weights.' * settings['weighted']}"
        )
    else:
        note = (
            f"{meaning} Ranges are {percent(settings['confidence'])} intervals. Each holds on its "
            f"own, for independent {units} that the model has not seen."
        )
    if "impact_ratio" in table and table["impact_ratio"].notna().any():
        named = settings["reference_group"]
        base = "the most favoured group" if named is None else f"group “{label_text(named)}”"
        within = " in the same stratum" * bool(settings["control_features"])
        note += (
            f" The impact ratio divides the selection rate by that of {base}{within}. Its interval "
            "here combines separate intervals of the two rates, which is rough and usually wide. "
            "The verdicts bound the ratio directly, so their interval differs, and is the one to "
            "judge by."
        )
    clusters = " They do not allow for a sample drawn in clusters, such as households."
    weights = (
        "The figures are weighted, so their intervals are approximate."
        f"{clusters * (units == 'rows')} “Effective rows” is the number of {units} of equal weight "
        "that would be about as precise."
    )
    return [note, weights] if "effective_count" in table else [note]


def _score_notes(table: pd.DataFrame, kind: Any) -> Iterator[str]:
    if "auc" in table:
        yield "AUC is 1 if scores rank a group perfectly and 0.5 by chance."
    if kind == "vote shares":
        yield "Scores are shares of votes: how stable a decision is, not how likely."
    elif kind and "base_rate" in table:
        yield "A mean score far from the observed rate misstates that group's chances."
    yield "The intervals of scores are approximate."


SECTION = Section(lambda audit: {"groups": group_table(audit.inputs)}, show=_show)
