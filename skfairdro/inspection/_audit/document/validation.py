"""The sections on the model itself: performance, calibration, reasons, directions and change."""

from collections.abc import Iterator
from decimal import ROUND_CEILING
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.groups.membership import own_names
from skfairdro._utils.text import count_of_rows
from skfairdro.inspection._audit.document.layout import (
    Panel,
    Section,
    TextTable,
    figure,
    interval,
    measure_title,
    places_for,
    tabulate,
)
from skfairdro.inspection._audit.drift import LARGE_PSI
from skfairdro.inspection._audit.inputs import MOST_GROUPS_SHOWN
from skfairdro.inspection._audit.mix import EVERYONE
from skfairdro.inspection._audit.monotone import MOST_COLUMNS, N_ROWS, N_VALUES
from skfairdro.inspection._audit.phrases import outcome

_MOST_COLUMNS = 60
_MEANINGS = {
    "auc": "AUC is 1 if the scores rank the rows perfectly, and 0.5 by chance.",
    "ks": "KS is the largest distance between the score distributions of the two true outcomes.",
    "brier": "The Brier score is the mean squared error of the probabilities: lower is better.",
    "mean_residual": "A residual is the prediction minus the true value.",
}


def performance(report: Any) -> Iterator[Section]:
    """The overall measures, beside the baseline's."""
    if (table := report.performance) is None:
        return
    settings, cells = report.settings, []
    notes = [_MEANINGS[name] for name in table.index if name in _MEANINGS]
    if settings["pos_label"] is None and "auc" in table.index:
        notes.append("AUC is the mean over the classes, each against the rest.")
    compared = ["baseline"] * ("baseline" in table)
    for name, row in table.iterrows():
        places = places_for([row["value"]]) if settings["regression"] and name != "r2" else 3
        low, high = row["value_low"], row["value_high"]
        own = figure(row["value"], places=places), interval(low, high, places) if low < high else ""
        cells.append([own, *((figure(row[each], places=places), "") for each in compared)])
    if compared and not settings["regression"]:
        at = "its own cut-off" if report.matched_baseline is None else "the same selection rate"
        notes.append(f"The baseline's accuracy is at {at}.")
    labels = [measure_title(name) for name in table.index]
    shown = TextTable(["measure", "audited", *compared], labels, cells)
    yield Section("Overall performance", [" ".join(notes)] * bool(notes), [shown])


def calibration(report: Any) -> Iterator[Section]:
    """A plot for each group, and its mean miss for those who read the text."""
    if (table := report.calibration) is None or table.empty:
        return
    settings, ends = report.settings, (0.0, 1.0)
    if settings["regression"]:
        what = "mean prediction against the mean true value"
        values = table[["predicted", "observed"]].to_numpy()
        room = np.ptp(values) / 20 or 1.0
        ends = values.min() - room, values.max() + room
    elif settings["pos_label"] is None:
        what = "probability of the predicted class against the share of right decisions"
    else:
        label = outcome(settings["pos_label"], settings["label_names"])
        what = f"predicted chance of {label} against the share for whom it was the true outcome"
    panels, misses = [], []
    for title, part in _by_group(table):
        points = part[["predicted", "observed", "observed_low", "observed_high"]].to_numpy()
        scaled = ((points - ends[0]) / (ends[1] - ends[0])).clip(0, 1)
        panels.append(
            Panel(
                title,
                scaled.tolist(),
                [f"{end:,.3g}" if abs(end) < 100 else f"{end:,.0f}" for end in ends],
            )
        )
        miss = np.average(np.abs(points[:, 0] - points[:, 1]), weights=part["count"])
        misses.append((int(part["count"].sum()), len(part), float(miss)))
    frame = pd.DataFrame(misses, columns=["count", "bins", "mean_miss"])
    titles = [panel.title for panel in panels]
    note = (
        f"Each point is a bin of a group's rows, and shows the {what}. In a calibrated group the "
        "points lie on the diagonal. The mean miss is their mean distance from it, which chance "
        f"inflates in a small group.{_largest(table)}"
    )
    shown = tabulate(frame, "group", titles, list(frame), scaled=settings["regression"])
    yield Section("Calibration by group", [note], [shown], panels=panels)


def reasons(report: Any) -> Iterator[Section]:
    """Each group's commonest main reasons."""
    title, settings = "Commonest reasons", report.settings
    if (table := report.reasons) is None:
        if why := settings.get("no_reasons"):
            yield Section(title, [f"They were not computed. {why}"])
        return
    labels, cells = [], []
    for group, part in _by_group(table):
        first = [(f"{key[-1]}", f"{share:.0%}") for key, share in part["share"].iloc[:3].items()]
        labels.append(group)
        cells.append(
            [(figure(part["explained"].iloc[0]), ""), *first, *[("-", "")] * (3 - len(first))]
        )
    compared = "the reference rows" if settings["n_reference_rows"] else "the audited rows"
    note = (
        f"A row's main reason is the column that lowers its score most, compared with {compared}. "
        "The shares are estimates from a random sample of each group's rows that had the "
        f"unfavourable outcome.{_largest(table)}"
    )
    headings = ["group", "rows sampled", "commonest", "second", "third"]
    yield Section(title, [note], [TextTable(headings, labels, cells)])


def monotone(report: Any) -> Iterator[Section]:
    """The direction of each numeric column."""
    if (table := report.monotone) is None:
        return
    settings, what = report.settings, "the prediction"
    if not settings["regression"]:
        what = f"the score for {outcome(settings['pos_label'], settings['label_names'])}"
    note = (
        f"How {what} moves as one numeric column rises. A constraint is one that the model's "
        f"settings impose, and that it keeps. The trials set the column to up to {N_VALUES} values "
        f"in {N_ROWS} rows. They can show that a column is not monotone, but cannot prove that "
        "it is."
    )
    if len(table) >= MOST_COLUMNS:
        note += f" Only {len(table):,} columns were tried."
    cells = [[(kept or "none", ""), (seen, "")] for kept, seen in table.to_numpy()]
    shown = TextTable(["column", "constraint", "in trials"], list(map(str, table.index)), cells)
    yield Section("Monotone columns", [note], [shown])


def drift(report: Any) -> Iterator[Section]:
    """The columns, with those that moved most first."""
    if (table := report.drift) is None:
        return
    notes = [
        "The audited rows are compared with the reference, "
        f"{count_of_rows(report.settings['n_reference_rows'])}"
        f"{', without weights' * report.settings['weighted']}. A population stability index (PSI) "
        f"under 0.1 is commonly read as stable, and one over {LARGE_PSI} as a large shift. A value "
        "is new if it is a level that the reference lacks, or a number outside its range."
    ]
    if len(table) > _MOST_COLUMNS:
        notes.append(f"Of {len(table):,} columns, the {_MOST_COLUMNS} that moved most are shown.")
    table = table.iloc[np.lexsort([-table["psi"], table["status"] != "blank"])[:_MOST_COLUMNS]]
    cells = [
        [(figure(psi), ""), *((f"{share:.1%}", "") for share in shares), (status or "-", "")]
        for psi, *shares, status in table.itertuples(index=False)
    ]
    headings = ["column", "PSI", "missing before", "missing now", "new values", "status"]
    yield Section("Drift", notes, [TextTable(headings, list(map(str, table.index)), cells)])


def mix(report: Any) -> Iterator[Section]:
    """The worst case at each ratio, rounded up."""
    if (table := report.mix) is None:
        return
    several = len(set(table.index.get_level_values(0)) - {EVERYONE}) > 1
    labels, cells = [], []
    for (attribute, name), (now, *worst) in zip(table.index, table.to_numpy(), strict=True):
        by = f", by {attribute}" * (several and attribute != EVERYONE)
        places = places_for([now, *worst]) if report.settings["regression"] else 3
        labels.append(measure_title(name) + by)
        shown = [figure(now, places=places), *(figure(v, ROUND_CEILING, places) for v in worst)]
        cells.append([(text, "") for text in shown])
    note = (
        "Suppose that any kind of person becomes more or less common, by up to the factor shown, "
        "while no row changes. These are the worst figures over all such mixes of the audited "
        "rows. They leave out sampling error, and a real shift can be larger or bring new kinds "
        "of people."
    )
    headings = ["measure", "now", *(f"factor {ratio:g}" for ratio in table.columns[1:])]
    yield Section("Under another mix of people", [note], [TextTable(headings, labels, cells)])


def _by_group(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each group's lines, under a title that names its attribute if there are several."""
    several = table.index.get_level_values("attribute").nunique() > 1
    for (attribute, group), part in table.groupby(level=["attribute", "group"], sort=False):
        yield f"{attribute}: {group}" if several and own_names([attribute]) else group, part


def _largest(table: pd.DataFrame) -> str:
    keys = table.index.droplevel(-1).unique()
    cut = keys.get_level_values(0).value_counts().max() >= MOST_GROUPS_SHOWN
    return f" At most the {MOST_GROUPS_SHOWN} largest groups of an attribute are shown." * bool(cut)
