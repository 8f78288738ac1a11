"""The result of an audit, and its forms. The users' own text is never interpreted."""

import math
import os
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import fields
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from skfairdro._estimator.saving.state import Saved
from skfairdro._utils.text import count_of_rows
from skfairdro.inspection._audit.data import BY_GROUP, ReportData, Settings
from skfairdro.inspection._audit.layout import Block, TextTable
from skfairdro.inspection._audit.phrases import figure
from skfairdro.inspection._audit.sections import SECTIONS

_WIDTH, _NAME_WIDTH = 100, 20
_TEXT_ROWS = 130
_ONE_SIDED = " (one-sided)"
_QUOTES = str.maketrans("“”", '""')  # every terminal encoding has these


class AuditReport(ReportData, Saved):
    """What :func:`~skfairdro.audit` found. A table that does not apply is None.

    It holds plain values: counts, rates and settings, and neither rows nor any part of the model,
    except the weights in a scorecard. A group of under 5 people has its size and no rates.
    Where attributes are reported one at a time, ``groups``, ``gaps`` and the tables on the baseline
    have ``attribute`` as their first level.

    Attributes
    ----------
    title, date, fingerprint : str
        The heading, the day of the audit (UTC) and a digest of the fitted model. Logged decisions
        have no fingerprint, nor has a model that cannot be copied. It survives saving, and changes
        with the weights, the preprocessing, the cut-off and perhaps a library's version. It does
        not cover the source code of a class or of an imported function.
    settings, parameters, versions : dict
        Those of the audit, of the model and of the libraries. A parameter that is an object, or
        that could hold data, is given by the name of its type.
    n_people : int or None
        The people that the rows belong to, if the audit's ``groups`` gave some of them several.
    alerts, findings : list of str
        What could turn the reading of the whole report; and the alarms in words, followed by what
        no table shows.
    verdicts : DataFrame or None
        Indexed by attribute and criterion, with a row for each group but the reference, or else
        but the best off. The worst verdict comes first. The ``gap``, with ``gap_low`` and
        ``gap_high``, is that between the ``protected`` and the ``reference`` group of the row.
        Disparate impact also has the ``ratio`` of their rates, which may be above 1, and its
        interval. The ``verdict`` is ``"pass"`` if the whole interval is within the ``bound``,
        ``"fail"`` if it is wholly above, ``"inconclusive"`` otherwise, and None without a bound.
        ``note`` says what else ruled out a pass, ``one_sided`` whether only being worse off
        counts, and ``bound_from`` whose bound it is.
    checks, alarms : DataFrame
        Every check, with whether it is an ``alarm``; and the alarms alone. The index is
        ``"calibration"``, ``"selection_rate"``, ``"score_drift"``, ``"monotone"`` or, by period, a
        criterion. ``scope`` is ``"all rows"``, ``"group"``, ``"period"``, ``"scores"`` or
        ``"column"``, and ``subject`` says which. A check has the ``count`` of its rows, the
        ``value`` that was found with ``value_low`` and ``value_high``, and what was ``expected``.
        It is an alarm if that interval is wholly outside ``tolerated_low`` to ``tolerated_high``.
        The intervals hold all together. Both are None in a report that was saved without them.
    periods : DataFrame or None
        The checks of each period, indexed by check and period.
    guarantee : {"population", "training rows", "none"}
        Where the model's fairness bound is known to hold, for all the audited groups.
    guarantee_summary, guarantee_notes : list of str
        The guarantee in a few sentences, and in full with its assumptions.
    groups : DataFrame or None
        A row for each group; with more than two classes, for each class and group. ``count``,
        whether it ``counted`` in the gaps, the rates of :func:`~skfairdro.metrics.group_rates`,
        ``impact_ratio``, ``auc``, ``mean_score`` and ``smd``, the standardised mean difference of
        scores from the base of the ratios, or else from the largest group. Each has ``_low`` and
        ``_high`` columns. A rate's interval is Clopper-Pearson's, and AUC's has DeLong's variance.
        With weights there is also the ``effective_count``, and with ``n_people`` the group's
        ``people``. With ``sensitive_proba`` a group has a row for each estimate, and there are no
        intervals or scores. For a regressor the columns are ``mean_prediction``, ``mean_target``,
        ``mean_residual``, ``mean_loss`` and ``smd``.
    gaps : DataFrame or None
        For each criterion: ``gap``, ``gap_low``, ``gap_high``, whether it is ``one_sided`` as in
        the verdicts, its ``coverage``, and the model's ``bound`` on it if there is one. With
        ``sensitive_proba``, ``gap`` is the larger of ``gap_weighted`` and ``gap_linear``.
        Beside a bound may stand the fit's estimate for new people, ``cross_fitted_gap``, with its
        ``_low`` and ``_high`` ends.
    subgroups : DataFrame or None
        The lowest selection rates and highest error rates among conjunctions of up to three
        sensitive columns.
    baseline, changes : DataFrame or None
        Accuracy and gaps beside the baseline's; and, by group, the decisions that differ.
        ``outcome_in`` and ``outcome_out`` are the shares of those swapped in and out of
        ``pos_label`` for whom it was the true outcome.
    matched_baseline, matched_changes : DataFrame or None
        The same, with the baseline's cut-off moved to the audited selection rate. A seeded lot
        settles ties.
    baseline_verdicts : DataFrame or None
        The baseline's ``verdicts`` against the same bounds. The first level is the ``cut_off``:
        ``"same rate"``, if it can be matched, and ``"own cut-off"``.
    performance : DataFrame or None
        The ``value`` of ``accuracy``, ``auc``, ``ks`` and ``brier`` over all rows, beside the
        ``baseline``'s. For a regressor, ``rmse``, ``mae``, ``r2`` and ``mean_residual``.
    calibration : DataFrame or None
        The mean ``predicted`` and ``observed`` outcome, in bins of the 12 largest groups of each
        attribute. For a corrected model, the prediction is the incumbent's.
    reasons : DataFrame or None
        For each group, the ``share`` of its ``explained`` refusals that have each main reason,
        by a rougher estimate than that of :func:`reason_codes`.
    monotone : DataFrame or None
        For numeric columns, the ``constraint`` that the model keeps and the direction ``observed``
        in trials.
    flips : DataFrame or None
        For each sensitive column that X repeats, the decisions that change with it alone. It
        tries the 12 commonest values, and does not find proxies.
    scorecard : DataFrame or None
        As :func:`scorecard` gives, for a linear model.
    drift : DataFrame or None
        For each column, the population stability index ``psi`` against ``reference``, the shares
        ``missing_reference``, ``missing`` and ``new``, and a ``status``: ``"blank"``,
        ``"shifted"`` or empty. A column is shifted if its index is above 0.25, if over a quarter of
        its values are unexpectedly new, or if it has stopped varying. It is blank if it has lost
        over half of its values. Each must be beyond a chance of about 1 in 10,000.
    mix : DataFrame or None
        The worst error and gaps under another mix of people, with a column for each ratio.
    radii : DataFrame or None
        Certified radii of a smoothed model, by class and group.
    shift : DataFrame or None
        Brackets of a WDRO model under shift. The gap follows the audit's comparison, so a
        ``quantity`` may read ``"one_sided_disparate_impact by age"``.
    robustness_notes : list of str
        What ``radii`` or ``shift`` covers.
    details : dict
        Figures that the findings quote and that no table holds. Its keys may change.

    Examples
    --------
    >>> import json
    >>> from skfairdro import audit
    >>> report = audit(y_pred=[1, 1, 1, 0] * 5, sensitive_features=["m", "m", "f", "f"] * 5)
    >>> json.loads(json.dumps(report.to_dict()))["gaps"][0]["gap"]
    0.5
    """

    _saved_as = "report"

    def to_dict(self) -> dict[str, Any]:
        """Every attribute in plain values, ready for ``json.dumps``.

        Returns
        -------
        dict
            A table is a list of rows; a group's label is under ``"group"``, and its stratum's
            under ``"stratum"``. NaN is None, and infinity is the text ``"inf"``.
        """
        found = {part.name: getattr(self, part.name) for part in fields(self)}
        for name in BY_GROUP:
            if found[name] is not None:
                found[name] = _plain_levels(found[name], self.settings)
        return _plain(found)

    def to_html(self, path: str | os.PathLike | None = None) -> str:
        """One page with its plots inside, which needs no script and makes no request.

        Parameters
        ----------
        path : path, optional
            A file to write the page to, in UTF-8.

        Returns
        -------
        str
            The page.
        """
        page = as_html(self, self._blocks(), self._record(), whole_page=True)
        if path is not None:
            Path(path).write_text(page, encoding="utf-8")
        return page

    def _repr_html_(self) -> str:
        return as_html(self, self._blocks(), self._record(), whole_page=False)

    def __repr__(self) -> str:
        return as_text(self, self._blocks())

    def _blocks(self) -> list[Block]:
        return [block for section in SECTIONS for block in section.show(self)]

    def _record(self) -> dict[str, dict]:
        return _plain({"Audit": self.settings, "Model": self.parameters, "Versions": self.versions})


def _plain(value: Any) -> Any:
    """``value`` in the types of JSON; anything that has none is described in text."""
    if isinstance(value, pd.DataFrame):
        return _plain(value.reset_index(allow_duplicates=True).to_dict("records"))
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.number | np.bool_):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def _plain_levels(table: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    """The table with ``stratum`` and ``group`` in place of levels whose names could be columns'."""
    n_columns = 1 if settings["by_attribute"] else len(settings["sensitive_features"]) or 1
    sizes = {"group": n_columns, "stratum": len(settings["control_features"])}
    levels = [table.index.get_level_values(j) for j in range(table.index.nlevels)]
    table = table.reset_index(drop=True)
    for name, size in sizes.items():
        if size:
            last, levels = levels[-size:], levels[:-size]
            table.insert(0, name, last[0] if size == 1 else list(zip(*last, strict=True)))
    for level in reversed(levels):
        table.insert(0, level.name, level)
    return table.set_index(table.columns[0])


def as_text(report: ReportData, blocks: list[Block]) -> str:
    """The report for a terminal."""
    lines = [*_heading(report.title, "="), _wrap(", ".join(_facts(report)))]
    lines += [_wrap(alert, "! ") for alert in report.alerts]
    lines += [line for block in blocks if block.first_page for line in _block_lines(block)]
    if findings := _further_findings(report, blocks):
        lines += ["", *_heading("Findings"), *(_wrap(text, "- ") for text in findings)]
    lines += ["", *_heading("Appendix", "=")]
    lines += [line for block in blocks if not block.first_page for line in _block_lines(block)]
    return "\n".join(lines)


def as_html(report: ReportData, blocks: list[Block], record: dict, *, whole_page: bool) -> str:
    """The report as a page, or as a fragment whose styles do not reach outside it."""
    template = _environment().get_template("page.html" if whole_page else "report.html")
    return template.render(
        report=report,
        facts=_facts(report),
        blocks=blocks,
        findings=_further_findings(report, blocks),
        record=record,
        whole_page=whole_page,
    )


def _further_findings(report: ReportData, blocks: list[Block]) -> list[str]:
    """Those that do not stand among the alarms already."""
    shown = {line.sentence for block in blocks for line in block.alarms}
    return [sentence for sentence in report.findings if sentence not in shown]


def _facts(report: ReportData) -> list[str]:
    facts = [report.date, report.parameters.get("model", "Logged decisions")]
    if report.parameters and report.date:
        facts.append(f"fingerprint {report.fingerprint or 'not available'}")
    whose = "" if report.n_people is None else f" of {report.n_people:,} people"
    return [*filter(None, facts), count_of_rows(report.settings["n_rows"]) + whose]


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("skfairdro.inspection._audit"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["figure"] = figure
    environment.filters["pixel"] = lambda share: round(150 * share, 1)
    environment.filters["across"] = lambda share: round(320 * share, 1)
    environment.filters["down"] = lambda share: round(110 * (1 - share), 1)
    environment.tests["unbroken"] = lambda text: max(map(len, str(text).split()), default=0) > 20
    environment.tests["nan"] = math.isnan
    return environment


def _heading(title: str, rule: str = "-") -> list[str]:
    title = _printable(title)
    return [title, rule * len(title)]


def _block_lines(block: Block) -> Iterator[str]:
    yield from ["", *_heading(block.title)]
    if block.verdicts:
        yield from [*_verdict_lines(block), ""]
    for line in block.alarms:
        yield _wrap(line.sentence, "ALARM  " if line.raised else "none   ")
    yield from [""] * bool(block.alarms)
    yield from map(_wrap, block.notes)
    for table in block.tables:
        yield from ["", *_table_lines(table)]


def _verdict_lines(block: Block) -> list[str]:
    """The table, in which a value's interval and a line's notes stand below it."""
    rows = [[[heading] for heading in block.verdict_headings]]
    for row in block.verdicts:
        names = [[_printable(name)] for name in (row.attribute, row.protected, row.reference)]
        measure = [row.measure.removesuffix(_ONE_SIDED), _ONE_SIDED.strip()]
        measure = measure[: 1 + row.measure.endswith(_ONE_SIDED)]
        value = [row.value, row.span][: 1 + bool(row.span)]
        rows.append([*names, measure, value, [row.bound], [row.verdict or "-"]])
    if sum(width + 2 for width in _widths(rows)) > _WIDTH + 2:
        for cells in rows:
            cells[:3] = [textwrap.wrap(name, _NAME_WIDTH) or [""] for (name,) in cells[:3]]
    widths, lines = _widths(rows), []
    for cells, notes in zip(
        rows, [(), *((r.note, r.closing) for r in block.verdicts)], strict=True
    ):
        for parts in zip_longest(*cells, fillvalue=""):
            lines.append("  ".join(map(str.ljust, parts, widths)).rstrip())
        lines += [_wrap(note, "  ") for note in notes if note]
    return lines


def _widths(rows: list[list[list[str]]]) -> list[int]:
    return [
        max(len(part) for cell in column for part in cell) for column in zip(*rows, strict=True)
    ]


def _wrap(text: str, bullet: str = "") -> str:
    text = _printable(text).translate(_QUOTES)
    indent = " " * len(bullet)
    return textwrap.fill(bullet + text, _WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def _printable(text: str) -> str:
    """The text with its control characters spelled out, so that none acts on the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _table_lines(table: TextTable) -> list[str]:
    rows = [table.headings]
    for label, cells in zip(table.labels[:_TEXT_ROWS], table.cells, strict=False):
        rows.append([label, *(f"{v} ({_short(span)})" if span else v for v, span in cells)])
    rows = [list(map(_printable, row)) for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
    more = len(table.labels) - _TEXT_ROWS
    return lines + [f"... and {more:,} more lines"] * (more > 0)


def _short(span: str) -> str:
    return span if "-" in span else span.replace(" to ", "-")
