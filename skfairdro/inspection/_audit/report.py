"""The result of an audit, and its forms."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from skfairdro.inspection._audit.document.opening import document_of
from skfairdro.inspection._audit.document.render import as_html, as_text

TITLE = "Fairness audit"


@dataclass(frozen=True, eq=False, repr=False)
class AuditReport:
    """What :func:`~skfairdro.audit` found. A table that does not apply is None.

    It holds plain values: counts, rates and settings, and neither rows nor any part of the model,
    except the weights in a scorecard. A group of under 5 rows has its size and no rates. Where
    attributes are reported one at a time, ``groups``, ``gaps`` and the tables on the baseline have
    ``attribute`` as their first level.

    Attributes
    ----------
    verdicts : DataFrame
        Indexed by attribute and criterion, with a row for each group but the reference, or else
        but the best off. The worst verdict comes first. The ``gap``, with ``gap_low`` and
        ``gap_high``, is that between the ``protected`` and the ``reference`` group of the row.
        Disparate impact also has the ``ratio`` of their rates, which may be above 1, and its
        interval. The ``verdict`` is ``"pass"`` if the whole interval is within the ``bound``,
        ``"fail"`` if it is wholly above, ``"inconclusive"`` otherwise, and None without a bound.
        ``note`` says what else ruled out a pass, ``one_sided`` whether only being worse off
        counts, and ``bound_from`` whose bound it is.
    title, date, fingerprint : str
        The heading, the day of the audit (UTC) and a digest of the fitted model. Logged decisions
        have no fingerprint, nor has a model that cannot be copied.
    summary, findings : list of str
        Every finding in sentences, with the guarantee and its assumptions; and the shorter list
        that is printed, without what the verdicts and the guarantee already say.
    guarantee_summary, guarantee_notes : list of str
        The guarantee in two or three sentences, and the part of ``summary`` that gives it in full.
    guarantee : {"population", "training rows", "none"}
        Where the model's fairness bound is known to hold, for all the audited groups.
    groups : DataFrame
        A row for each group; with more than two classes, for each class and group. ``count``,
        whether it ``counted`` in the gaps, the rates of :func:`~skfairdro.metrics.group_rates`,
        ``impact_ratio``, ``auc`` and ``mean_score``. Each has ``_low`` and ``_high`` columns.
        With weights there is also the ``effective_count``. With ``sensitive_proba`` a group has a
        row for each estimate, and there are no intervals or scores. For a regressor the columns
        are ``mean_prediction``, ``mean_target``, ``mean_residual`` and ``mean_loss``.
    gaps : DataFrame
        For each criterion: ``gap``, ``gap_low``, ``gap_high``, the model's ``bound`` if it has
        one, and ``coverage``. With a reference group, ``one_sided_gap`` and its interval count only
        being worse off than that group. With ``sensitive_proba``, ``gap`` is the larger of the
        estimates ``gap_weighted`` and ``gap_linear``.
    subgroups : DataFrame or None
        The lowest selection rates and highest error rates among conjunctions of up to three
        sensitive columns.
    baseline, changes : DataFrame or None
        Accuracy and gaps beside the baseline's; and, by group, the decisions that differ.
    matched_baseline, matched_changes : DataFrame or None
        The same, with the baseline's cut-off moved to the audited selection rate.
    baseline_verdicts : DataFrame or None
        The baseline's ``verdicts`` against the same bounds. The first level is the ``cut_off``:
        ``"same rate"``, if it can be matched, and ``"own cut-off"``.
    performance : DataFrame or None
        The ``value`` of ``accuracy``, ``auc``, ``ks`` and ``brier`` over all rows, beside the
        ``baseline``'s. For a regressor, ``rmse``, ``mae``, ``r2`` and ``mean_residual``.
    calibration : DataFrame or None
        The mean ``predicted`` and ``observed`` outcome, in bins of each group's rows.
    reasons : DataFrame or None
        For each group, the ``share`` of its ``explained`` refusals that have each main reason.
    monotone : DataFrame or None
        For numeric columns, the ``constraint`` that the model keeps and the direction ``observed``
        in trials.
    drift : DataFrame or None
        For each column, the population stability index ``psi`` against ``reference``, the shares
        ``missing_reference``, ``missing`` and ``new``, and a ``status``: ``"blank"``,
        ``"shifted"`` or empty.
    mix : DataFrame or None
        The worst error and gaps under another mix of people, with a column for each ratio.
    flips : DataFrame or None
        For each sensitive column that X repeats, the decisions that change with it alone.
    radii : DataFrame or None
        Certified radii of a smoothed model, by class and group.
    shift : DataFrame or None
        Brackets of a WDRO model under shift. The gap follows the audit's comparison, so a
        ``quantity`` may read ``"one_sided_disparate_impact by age"``.
    scorecard : DataFrame or None
        As :func:`scorecard` gives, for a linear model.
    robustness_notes : list of str
        What ``radii`` or ``shift`` covers.
    settings, parameters, versions : dict
        Those of the audit, of the model and of the libraries. A parameter that is an object, or
        that could hold data, is given by the name of its type.

    Examples
    --------
    >>> import json
    >>> from skfairdro import audit
    >>> report = audit(y_pred=[1, 1, 1, 0] * 5, sensitive_features=["m", "m", "f", "f"] * 5)
    >>> json.loads(json.dumps(report.to_dict()))["gaps"][0]["gap"]
    0.5
    """

    summary: list[str]
    guarantee: str
    groups: pd.DataFrame
    gaps: pd.DataFrame
    subgroups: pd.DataFrame | None
    baseline: pd.DataFrame | None
    changes: pd.DataFrame | None
    flips: pd.DataFrame | None
    radii: pd.DataFrame | None
    shift: pd.DataFrame | None
    scorecard: pd.DataFrame | None
    robustness_notes: list[str]
    settings: dict[str, Any]
    parameters: dict[str, Any]
    versions: dict[str, str]
    # A report that an earlier release saved has these defaults.
    title: str = TITLE
    date: str | None = None
    fingerprint: str | None = None
    verdicts: pd.DataFrame | None = None
    findings: Sequence[str] = ()
    guarantee_summary: Sequence[str] = ()
    guarantee_notes: Sequence[str] = ()
    matched_baseline: pd.DataFrame | None = None
    matched_changes: pd.DataFrame | None = None
    performance: pd.DataFrame | None = None
    calibration: pd.DataFrame | None = None
    reasons: pd.DataFrame | None = None
    monotone: pd.DataFrame | None = None
    drift: pd.DataFrame | None = None
    mix: pd.DataFrame | None = None
    baseline_verdicts: pd.DataFrame | None = None

    def to_dict(self) -> dict[str, Any]:
        """Every attribute in plain values, ready for ``json.dumps``.

        Returns
        -------
        dict
            A table is a list of rows; a group's label is under ``"group"``, and its stratum's
            under ``"stratum"``. NaN is None, and infinity is the text ``"inf"``.
        """
        found = {part.name: getattr(self, part.name) for part in fields(self)}
        for name in ("groups", "changes", "matched_changes"):
            if found[name] is not None:
                found[name] = _plain_levels(found[name], self.settings)
        return plain(found)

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
        page = as_html(document_of(self), self._record(), whole_page=True)
        if path is not None:
            Path(path).write_text(page, encoding="utf-8")
        return page

    def _repr_html_(self) -> str:
        return as_html(document_of(self), self._record(), whole_page=False)

    def __repr__(self) -> str:
        return as_text(document_of(self))

    def _record(self) -> dict[str, dict]:
        return plain({"Audit": self.settings, "Model": self.parameters, "Versions": self.versions})


def plain(value: Any) -> Any:
    """``value`` in the types of JSON; anything that has none is described in text."""
    if isinstance(value, pd.DataFrame):
        return plain(value.reset_index(allow_duplicates=True).to_dict("records"))
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.number | np.bool_):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def _plain_levels(table: pd.DataFrame, settings: dict[str, Any]) -> pd.DataFrame:
    """The table with ``stratum`` and ``group`` in place of levels whose names could be columns'."""
    n_columns = 1 if settings.get("by_attribute") else len(settings["sensitive_features"]) or 1
    sizes = {"group": n_columns, "stratum": len(settings.get("control_features", ()))}
    levels = [table.index.get_level_values(j) for j in range(table.index.nlevels)]
    table = table.reset_index(drop=True)
    for name, size in sizes.items():
        if size:
            last, levels = levels[-size:], levels[:-size]
            table.insert(0, name, last[0] if size == 1 else list(zip(*last, strict=True)))
    for level in reversed(levels):
        table.insert(0, level.name, level)
    return table.set_index(table.columns[0])
