"""What was predicted beside what happened, in bins of about equal size within each group."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.types import Floats, Indices
from skfairdro.inspection._audit.data import ReportData
from skfairdro.inspection._audit.layout import (
    Block,
    Panel,
    largest_groups,
    largest_groups_note,
    tabulate,
    with_ends,
)
from skfairdro.inspection._audit.phrases import outcome, outputs_of
from skfairdro.inspection._audit.section import Audit, Section

_MOST_BINS, _BIN_ROWS = 10, 50


def _applies(audit: Audit) -> bool:
    audited = audit.inputs
    scored = audited.y is not None and audited.probabilities is not None
    return scored and not audited.estimated and bool(audited.largest_groups)


def _compute(audit: Audit) -> dict[str, Any]:
    audited, decisions, found = audit.inputs, audit.inputs.decisions, {}
    said, happened, summarise = audited.predicted, decisions.y, audited.mean_interval
    if not audited.regression:
        assert decisions.proba is not None
        about = audited.predicted if decisions.positive is None else decisions.positive
        said, happened = decisions.proba[np.arange(audited.n_rows), about], decisions.y == about
        summarise = audited.rate_interval  # type: ignore[assignment]
    for key, members in audited.largest_groups.items():
        bins = _bins(said[members])
        for number, each in enumerate(np.unique(bins), start=1):
            rows = members[bins == each]
            if audited.n_people(rows) >= FEWEST_PEOPLE:
                figures = audited.mean(said, rows), *summarise(happened, rows)
                found[*key, number] = len(rows), *figures
    index = pd.MultiIndex.from_tuples(list(found), names=["attribute", "group", "bin"])
    columns = ["count", "predicted", *with_ends("observed")]
    return {"calibration": pd.DataFrame(list(found.values()), index, columns)}


def _bins(values: Floats) -> Indices:
    """Each value's bin. Equal values are never parted, and no bin has only a few."""
    n_bins = int(np.clip(len(values) // _BIN_ROWS, 1, _MOST_BINS))
    edges = np.quantile(values, np.arange(1, n_bins) / n_bins, method="inverted_cdf")
    kept, below = [], 0
    for edge, count in zip(edges, np.sort(values).searchsorted(edges, "right"), strict=True):
        if min(count - below, len(values) - count) >= FEWEST_PEOPLE:
            kept.append(edge)
            below = count
    return np.searchsorted(kept, values)


def _show(report: ReportData) -> Iterator[Block]:
    """A plot for each group, and its mean miss for those who read the text."""
    if (table := report.calibration) is None or table.empty:
        return
    settings, low, high = report.settings, 0.0, 1.0
    if settings["regression"]:
        what = "mean prediction against the mean true value"
        values = table[["predicted", "observed"]].to_numpy()
        room = np.ptp(values) / 20 or 1.0
        low, high = values.min() - room, values.max() + room
    elif settings["pos_label"] is None:
        what = "probability of the predicted class against the share of right decisions"
    else:
        label = outcome(settings["pos_label"], settings["label_names"])
        what = f"predicted chance of {label} against the share for whom it was the true outcome"
    ends = [f"{end:,.3g}" if abs(end) < 100 else f"{end:,.0f}" for end in (low, high)]
    panels, misses = [], []
    for title, part in largest_groups(table):
        points = part[["predicted", *with_ends("observed")]].to_numpy()
        panels.append(Panel(title, ((points - low) / (high - low)).clip(0, 1).tolist(), ends))
        miss = np.average(np.abs(points[:, 0] - points[:, 1]), weights=part["count"])
        misses.append((int(part["count"].sum()), len(part), float(miss)))
    frame = pd.DataFrame(misses, columns=["count", "bins", "mean_miss"])
    note = (
        f"Each point is a bin of a group's rows, and shows the {what}. In a calibrated group the "
        "points lie on the diagonal. The mean miss is their mean distance from it, which chance "
        f"inflates in a small group.{largest_groups_note(table)}"
    )
    shown = tabulate(frame, "group", [panel.title for panel in panels], frame, outputs_of(settings))
    yield Block("Calibration by group", [note], [shown], panels=panels)


SECTION = Section(_compute, _applies, show=_show)
