"""What was predicted beside what happened: in the mean, and in bins within each group.

A fair score is not a risk, since a bound moves it. The risk of a correction is its incumbent's own
score, so that is the one that is judged.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.screening import unscreened
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.text import quietly
from skfairdro._utils.types import Floats, Indices
from skfairdro.inspection._audit.checks import ALL_ROWS, TRIFLE, Check, Where, trifle_in_rate
from skfairdro.inspection._audit.data import ReportData
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.layout import (
    Block,
    Panel,
    largest_groups,
    largest_groups_note,
    shorten,
    tabulate,
    titled,
    with_ends,
)
from skfairdro.inspection._audit.phrases import outcome, outputs_of
from skfairdro.inspection._audit.score_intervals import margin_of_part
from skfairdro.inspection._audit.section import Audit, Section
from skfairdro.metrics._intervals.single import Estimate, rate_interval

JUDGED = {
    "own": "The score",
    "fair": "The model's fair score",
    "incumbent": "The underlying model's risk (not the fair score)",
}
_MOST_BINS, _BIN_ROWS = 10, 50
_END = 0.2  # of the rows


def _applies(audit: Audit) -> bool:
    audited = audit.inputs
    return audited.y is not None and audited.probabilities is not None and not audited.too_few


def _risks(audited: AuditInputs) -> tuple[str, Floats | None]:
    """Whose score is the risk, and its columns; None if the incumbent gives only margins."""
    decider, net = audited.stack.decider, audited.stack.deciding_net
    if net is None or net.incumbent is None or not hasattr(decider.model, "predict_risk"):
        result = decider.info.result
        bounded = result and len(result.groups) and result.request.constraint
        return "fair" if bounded else "own", audited.probabilities
    if net.incumbent.for_risk.method == "decision_function":
        return "incumbent", None
    with unscreened(), quietly():
        risks = decider.model.predict_risk(decider.inputs(audited.X))
    return "incumbent", risks.reshape(audited.n_rows, -1)


def _compute(audit: Audit) -> dict[str, Any]:
    """With many classes, the chance of the predicted class is held against its being right."""
    audited, decisions, found = audit.inputs, audit.inputs.decisions, {}
    whose, risks = _risks(audited)
    if risks is None:
        return {}
    said, happened, summarise = risks[:, 0], decisions.y, audited.mean_interval
    if not audited.regression:
        about = audited.predicted if decisions.positive is None else decisions.positive
        said, happened = risks[np.arange(audited.n_rows), about], decisions.y == about
        summarise = audited.rate_interval  # type: ignore[assignment]
    computed = {"risk": whose, "checks": list(_checks(audit, said, happened))}
    for key, members in {} if audited.estimated else audited.largest_groups.items():
        bins = _bins(said[members])
        for number, each in enumerate(np.unique(bins), start=1):
            rows = members[bins == each]
            if audited.n_people(rows) >= FEWEST_PEOPLE:
                figures = audited.mean(said, rows), *summarise(happened, rows)
                found[*key, number] = len(rows), *figures
    if not found:
        return computed
    index = pd.MultiIndex.from_tuples(list(found), names=["attribute", "group", "bin"])
    columns = ["count", "predicted", *with_ends("observed")]
    return computed | {"calibration": pd.DataFrame(list(found.values()), index, columns)}


def _checks(audit: Audit, said: Floats, happened: Any) -> Iterator[Check]:
    """The mean outcome against the mean prediction.

    Given the scores, a count of outcomes varies less than a binomial count of the same mean, so the
    binomial interval is cautious. For amounts, a trifle is a tenth of their standard deviation or,
    if they are never negative and that is less, of their mean. No part is held to less than all.
    """
    audited = audit.inputs
    weight, trifle = audited.decisions.weight, trifle_in_rate
    if audited.regression:
        margin = margin_of_part(happened - said, weight, audited.people())
        spread = audited.mean((happened - audited.mean(happened)) ** 2) ** 0.5

        def trifle(rate: float) -> float:
            return TRIFLE * (min(spread, abs(rate)) if happened.min() >= 0 else spread)

    def estimate(rows: Any, alpha: float) -> Estimate:
        if not audited.regression:
            return rate_interval(happened[rows], weight[rows], alpha, audited.people(rows))
        mean, reach = audited.mean(happened, rows), margin(rows, alpha)
        return mean, mean - reach, mean + reach

    least = trifle(audited.mean(said))
    for where, rows in [*audit.over_time(), *_ends(audited, said), *_groups(audited)]:
        room = max(trifle(expected := audited.mean(said, rows)), least)
        tolerated = expected - room, expected + room
        yield Check("calibration", where, partial(estimate, rows), expected, tolerated)


def _ends(audited: AuditInputs, said: Floats) -> Iterator[tuple[Where, Indices]]:
    """The lowest and the highest fifth, which show a score that is too sure or not sure enough."""
    low, high = np.quantile(said, [_END, 1 - _END])
    for end, among in {"lowest": said <= low, "highest": said >= high}.items():
        rows = np.flatnonzero(among)
        if audited.n_people(rows) >= _BIN_ROWS and audited.n_people(~among) >= _BIN_ROWS:
            yield Where("scores", f"the {end} {among.mean():.0%} of the scores", len(rows)), rows


def _groups(audited: AuditInputs) -> Iterator[tuple[Where, Indices]]:
    for part in () if audited.estimated else audited.parts:
        attribute = part.attribute if len(audited.parts) > 1 else None
        for g in np.flatnonzero(~part.withheld):
            title, rows = titled(part.decisions.groups.titles[g], attribute), part.members[g]
            yield Where("group", title, len(rows)), rows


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
    """A plot for each group, and a table of their means."""
    if (table := report.calibration) is None or table.empty:
        return
    most = table[["predicted", "observed_high"]].to_numpy().max()
    settings, low = report.settings, 0.0
    high = next((top for top in (0.02, 0.05, 0.1, 0.2, 0.5) if most <= top), 1.0)
    if settings["regression"]:
        what = "mean prediction against the mean true value"
        values = table[["predicted", "observed"]].to_numpy()
        room = np.ptp(values) / 20 or 1.0
        low, high = values.min() - room, values.max() + room
    elif settings["pos_label"] is None:
        what = "probability of the predicted class against the share of right decisions"
    else:
        label = outcome(settings["pos_label"], settings["outcome_names"])
        what = f"predicted chance of {label} against the share for whom it was the true outcome"
    ends = [f"{end:,.3g}" if abs(end) < 100 else f"{end:,.0f}" for end in (low, high)]
    panels, misses = [], []
    for title, part in largest_groups(table):
        points = part[["predicted", *with_ends("observed")]].to_numpy()
        panels.append(Panel(title, ((points - low) / (high - low)).clip(0, 1).tolist(), ends))
        misses.append(np.average(np.abs(points[:, 0] - points[:, 1]), weights=part["count"]))
    notes = [
        f"Each point is a bin of a group's rows, and shows the {what}. In a calibrated group the "
        f"points lie on the diagonal.{largest_groups_note(table)}"
    ]
    if report.checks is None:  # a report from before there were any
        frame = pd.DataFrame({"subject": [panel.title for panel in panels], "mean_miss": misses})
    else:
        frame = report.checks.loc[["calibration"]].query("scope != 'period'")
        frame = frame.rename(columns=lambda name: name.replace("value", "observed"))
        frame = frame.assign(predicted=frame["expected"], alarm=np.where(frame["alarm"], "!", ""))
        frame, cut = shorten(frame, "observed", "checks")
        judged = f"{JUDGED[report.details['risk']]} is judged here."
        notes = [f"{judged} {notes[0]} The table's intervals are those of the alarms.", *cut]
    labels = frame["subject"].replace("", ALL_ROWS)
    columns = ["count", "predicted", "observed", "alarm", "mean_miss"]
    shown = tabulate(frame, "among", labels, columns, outputs_of(settings))
    yield Block("Calibration", notes, [shown], panels=panels)


SECTION = Section(_compute, _applies, show=_show)
