"""Each group's size, rates and scores, or a regressor's means, with their intervals."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import ndtri

from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.text import percent, spoken
from skfairdro._utils.types import Array
from skfairdro.inspection._audit.data import ReportData, Settings
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.layout import (
    Block,
    Chart,
    group_heading,
    shorten,
    tabulate,
    titles_by_attribute,
    with_ends,
)
from skfairdro.inspection._audit.phrases import outcome, outputs_of, term
from skfairdro.inspection._audit.score_intervals import effective_sizes
from skfairdro.inspection._audit.section import Section
from skfairdro.metrics._cells import divide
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
    yield columns | _standardised_differences(audited, predicted)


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
    return columns | _standardised_differences(audited, audited.scores[:, label])


@np.errstate(invalid="ignore")
def _standardised_differences(audited: AuditInputs, scores: Array) -> _Columns:
    """Cohen's d: each group's mean less its base's, over the standard deviation pooled in the two.

    The margin has the errors of both means, and that of the deviation as for normal scores.
    """
    bases, weight, members = audited.bases, audited.decisions.weight, audited.members
    means, _, highs = np.transpose([audited.mean_interval(scores, rows) for rows in members])
    means[audited.withheld] = np.nan
    squares = np.array(
        [weight[r] @ (scores[r] - m) ** 2 for r, m in zip(members, means, strict=True)]
    )
    totals, people = audited.decisions.groups.totals(weight), audited.headcounts
    deviation = np.sqrt(divide(squares + squares[bases], totals + totals[bases]))
    value = divide(means - means[bases], deviation)
    of_means = divide(np.hypot(highs - means, (highs - means)[bases]), deviation)
    of_deviation = ndtri(audited.alpha / 2) * divide(value, np.sqrt(2 * (people + people[bases])))
    margin = np.where(bases == np.arange(len(bases)), 0, np.hypot(of_means, of_deviation))
    return _with_interval("smd", value, value - margin, value + margin)


def _with_interval(name: str, *estimate: Array) -> _Columns:
    """Three columns from a value and two ends; an undefined value has no interval."""
    return dict(
        zip(with_ends(name), np.where(np.isnan(estimate[0]), np.nan, estimate), strict=True)
    )


def _show(report: ReportData) -> Iterator[Block]:
    """One table of decisions and one of errors, for all the attributes together."""
    if (table := report.groups) is None:
        return
    settings, outputs = report.settings, outputs_of(report.settings)
    label, names, main = settings["pos_label"], settings["label_names"], outputs.level
    if label is None and names:
        report = replace(
            report, groups=table.rename(index=names, level=int(settings["by_attribute"]))
        )
    strata = bool(settings["control_features"])
    why = " (not counted)" if strata else " (too small to count)"
    titles = zip(titles_by_attribute(report, "groups"), table["counted"], strict=True)
    table = table.assign(title=[title + why * (not counted) for title, counted in titles])
    table, cut = shorten(table, main, "groups")
    size = "people" if "people" in table else "count"
    if (table[size].between(1, FEWEST_PEOPLE - 1) & table[main].isna()).any():
        few = f"{FEWEST_PEOPLE} {term(size)}"
        cut += [f"A group of under {few} has no rates, as they would give it away."]
    if "effective_count" in table:
        table = table.assign(effective_count=table["effective_count"].round().astype(int))

    def block(title: str, notes: list[str], shown: list[str], drawn: list[str]) -> Block:
        labels, sort = table["title"], not (strata or settings["by_attribute"])
        charts = [
            Chart.of(spoken(name).capitalize(), labels, table[with_ends(name)], sort)
            for name in drawn
            if f"{name}_low" in table
        ]
        tables = [tabulate(table, group_heading(table.index), labels, shown, outputs)]
        return Block(
            f"{title} by group{' (estimates)' * settings['estimated']}", notes, tables, charts
        )

    first = ["count", "people", "effective_count", main]
    if settings["regression"]:
        notes = _notes(table, settings, "A residual is the prediction minus the true value.")
        shown = [*first, "smd", "mean_target", "mean_residual", "mean_loss"]
        yield block("Predictions", notes + cut, shown, [main, "mean_residual"])
        return
    given = "each class" if label is None else outcome(label, names)
    meaning = f"The selection rate is the share of a group whose decision is {given}."
    notes = _notes(table, settings, meaning)
    yield block("Decisions", notes + cut, [*first, "impact_ratio", "mean_score", "smd"], [main])
    if "error_rate" in table:
        true = "that class" if label is None else outcome(label, settings["outcome_names"])
        precision = "Precision is the share of those decisions that were right. "
        auc = "AUC is 1 if scores rank a group perfectly, and 0.5 by chance. "
        note = (
            f"The true positive rate is the share with the decision {given}, among the rows whose "
            f"true outcome is {true}. The false positive rate is that share among the other rows. "
            f"{precision * ('precision' in table)}{auc * ('auc' in table)}"
            "A dash marks a rate that is undefined."
        )
        yield block("Errors", [note], ["base_rate", *_ERROR_RATES, "auc"], [])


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
    within = " in the same stratum" * bool(settings["control_features"])
    base = "the most favoured group" if settings["favourable"] else "the largest group"
    base = f"the reference group, or else of {base}{within}"
    if "impact_ratio" in table and table["impact_ratio"].notna().any():
        note += (
            f" The impact ratio divides the selection rate by that of {base}. Its interval here is "
            "rough and usually wide, and the one in the verdicts is the one to judge by."
        )
        base = "the same group"
    if "smd" in table:
        note += (
            f" The standardised mean difference is the mean score less that of {base}, in pooled "
            "standard deviations. The intervals of scores are approximate."
        )
    if settings["scores"] == "vote shares":
        note += " Scores are shares of votes: how stable a decision is, not how likely."
    clusters = " They do not allow for a sample drawn in clusters, such as households."
    weights = (
        "The figures are weighted, so their intervals are approximate."
        f"{clusters * (units == 'rows')} “Effective rows” is the number of {units} of equal weight "
        "that would be about as precise."
    )
    return [note, weights] if "effective_count" in table else [note]


SECTION = Section(
    lambda audit: {"groups": group_table(audit.inputs)},
    lambda audit: bool(audit.inputs.parts),
    show=_show,
)
