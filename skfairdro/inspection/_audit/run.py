"""The audit of a model, or of logged decisions."""

import platform
from collections.abc import Mapping
from dataclasses import fields, replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, cast

from numpy.typing import ArrayLike

from skfairdro._data.containers import as_table, check_aligned
from skfairdro._data.groups.arguments import GroupData
from skfairdro._models.boosters import as_estimator
from skfairdro._utils.settings import cpu_by_default
from skfairdro._utils.types import Classifier, Model
from skfairdro._utils.validation import NONE, check_parameters, instance, integer, number
from skfairdro._version import __version__
from skfairdro.inspection._audit.arguments import (
    read_inputs,
    read_reference,
    refuse_without_groups,
    weighted_rows,
)
from skfairdro.inspection._audit.baseline import read_baseline
from skfairdro.inspection._audit.checks import run_checks
from skfairdro.inspection._audit.claim.read import read_claims
from skfairdro.inspection._audit.claim.seen import seen_by_fit, shares_rows
from skfairdro.inspection._audit.data import Settings
from skfairdro.inspection._audit.identity import fingerprint, plain_parameters, type_name
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.periods import read_periods
from skfairdro.inspection._audit.report import AuditReport
from skfairdro.inspection._audit.requirements import BOUND, find_requirements
from skfairdro.inspection._audit.section import Audit
from skfairdro.inspection._audit.sections import SECTIONS
from skfairdro.inspection._audit.sections.reasons import check_feature_groups
from skfairdro.metrics._group_options import group_arguments

_NAMES = instance(Mapping, "a dict from each class to its name") | NONE
_RULES = {
    "confidence": number(0.5, 1, "[)"),
    "max_certified_rows": integer(0),
    "max_explained_rows": integer(0) | NONE,
    "bound": BOUND,
    "title": instance(str, "a string"),
    "label_names": _NAMES,
    "outcome_names": _NAMES,
}
_LIBRARIES = ("numpy", "pandas", "scipy", "scikit-learn", "torch")


@cpu_by_default()
def audit(
    model: Model | None = None,
    X: Any = None,
    y: ArrayLike | None = None,
    *,
    y_pred: ArrayLike | None = None,
    y_proba: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    period: ArrayLike | None = None,
    sensitive_features: Any = None,
    control_features: Any = None,
    sensitive_proba: Any = None,
    reference_group: Any = None,
    by_attribute: bool | None = None,
    missing_groups: str | None = None,
    min_group_size: int | None = None,
    subgroup_depth: int | None = None,
    pos_label: Any = None,
    constraint: Any = None,
    bound: Any = None,
    confidence: float = 0.95,
    baseline: Any = None,
    reference: Any = None,
    max_explained_rows: int | None = None,
    feature_groups: Mapping[Any, Any] | None = None,
    max_certified_rows: int = 2000,
    title: str = "Fairness audit",
    label_names: Mapping[Any, str] | None = None,
    outcome_names: Mapping[Any, str] | None = None,
) -> AuditReport:
    """Report how well a model, or a log of decisions, works and how it treats each group.

    Read more in the :doc:`guide </guide/audit>`.

    Parameters
    ----------
    model : estimator or None
        Any fitted classifier or regressor, or None for logged decisions.
    X : DataFrame, array or sparse matrix of shape (n_rows, n_features), or None
        The rows to decide on. The intervals hold for independent rows that the model has not seen.
    y : array-like of shape (n_rows,), optional
        The true outcomes. Without them the report covers decisions and scores, but not errors.
    y_pred : array-like of shape (n_rows,), optional
        Logged decisions, in place of a model. For a regressor's predictions, also pass a
        regressor's criterion as ``constraint``, such as ``"mean_parity"``.
    y_proba : array-like of shape (n_rows,) or (n_rows, n_classes), optional
        Logged probabilities to go with ``y_pred``: of ``pos_label`` (or else of 1), or of each
        class. A DataFrame's columns are matched by class name.
    sample_weight : array-like of shape (n_rows,), optional
        Survey weights: how many people each row stands for. Rates, gaps and scores are then
        weighted, and their intervals are approximate: those of an unweighted sample of the smaller
        of Kish's size and Korn and Graubard's. A row of zero weight is absent.
    groups : array-like of shape (n_rows,), optional
        As in scikit-learn, the person or household that each row belongs to. The intervals and
        verdicts then need only independent people, and are approximate. Every row still counts.
    period : array-like of shape (n_rows,), optional
        A date or a label for each row. The gaps, the selection rate, calibration and the drift of
        the score are then also checked and plotted by period. Dates, also as text, are put into
        days, weeks, months, quarters or years: the shortest of which there are at most 36. Up to
        120 labels are kept as they are, in the order of their values or of an ordered category.
        Text goes by its year, its month's name and its other numbers, or else as it first appears.
    sensitive_features : array-like of shape (n_rows,) or (n_rows, n_columns), optional
        Each row's group. By default the model's ``sensitive_columns``. Without any groups, the
        report has no verdicts, gaps or guarantee.
    control_features : array-like of shape (n_rows,) or (n_rows, n_columns), optional
        Each row's stratum. Groups are compared only within a stratum.
    sensitive_proba : DataFrame of shape (n_rows, n_groups), optional
        In place of ``sensitive_features``: each row's probability of being in each group. The
        report then holds two **estimates** of each figure, and no interval or guarantee.
    reference_group : label, tuple or dict, optional
        The group against which the others are judged: only being worse off than it counts. A dict
        by sensitive column reports each column on its own. By default the model's; without one, a
        gap in either direction counts, and ratios are relative to the most favoured group.
    by_attribute : bool, optional
        Whether to report each sensitive column on its own, or to cross them. By default they are
        crossed, unless ``reference_group`` is a dict or the model bounds them one at a time.
    missing_groups, min_group_size, subgroup_depth : optional
        As in :func:`~skfairdro.metrics.fairness_gap`. By default they follow the model. A group
        of under 5 people never counts, and gets its size but no rates.
    pos_label : label, optional
        The favourable outcome, by default the model's ``pos_label``. It is never guessed: without
        it the report has no impact ratios or reasons, and ``"disparate_impact"`` and
        ``reference_group`` are refused.
    constraint : str, Criterion or a list of them, optional
        The criteria to judge. By default the model's, or else demographic parity, or for a
        regressor mean parity.
    bound : float, list of float or dict, optional
        The largest gap that passes: one for all criteria, or one each. For ``"disparate_impact"``
        the gap is 1 minus the ratio, so 0.2 is the four-fifths rule. A dict by sensitive column
        reports each column on its own. By default the model's; without any there is no verdict.
        It never changes what is guaranteed.
    confidence : float, default=0.95
        The level of the intervals. Above 0.95, it also makes false alarms as much rarer.
    baseline : estimator or array-like of shape (n_rows,), optional
        Another fitted model, or other decisions on the same rows, to compare with. A classifier
        with scores is compared first at the audited selection rate, and then as its ``predict``
        decides. If you deploy another cut-off, wrap it in a ``FixedThresholdClassifier``.
    reference : DataFrame, array or sparse matrix, optional
        The training rows, with the columns of ``X``. They add ``reasons`` and the drift of the
        columns and of the score, and show whether the model has seen the audited rows.
    max_explained_rows : int, optional
        How many refused rows to find reasons for. By default up to 400 with ``reference``, and
        none without. Without ``reference``, reasons compare a row with the audited rows.
    feature_groups : dict, optional
        Names for sets of columns that each count as one reason, as in
        :func:`~skfairdro.inspection.contributions`.
    max_certified_rows : int, default=2000
        A smoothed or WDRO model is certified on a seeded sample of at most this many rows, and
        the report says so. 0 skips that part. For a model without certificates, audit it in a
        ``WDROBoundEstimator``, which decides alike.
    title : str, default="Fairness audit"
        The report's heading.
    label_names : dict, optional
        What the report calls each decision, such as ``{0: "approved", 1: "declined"}``. It does
        not say which is favourable: ``pos_label`` does.
    outcome_names : dict, optional
        What it calls each true outcome, such as ``{0: "repaid", 1: "defaulted"}``.

    Returns
    -------
    AuditReport
        Print it, show it in a notebook, or call ``to_html`` or ``to_dict``.

    Notes
    -----
    Intervals assume independent rows, or with ``groups`` independent people, that played no part in
    training. Those of a rate are exact, and those of a gap in rates conservative. Those of AUC and
    of means are approximate, and cannot allow for values more extreme than any in the sample. Each
    holds on its own, except in the verdicts and the checks. If no gap of an attribute is above its
    bound, the chance that any group fails is at most half of ``1 - confidence``.

    Unless a gap is one-sided, a group passes only if it is within the bound of every other group,
    and with ``control_features`` in every stratum. A stratum is left out if it lacks its reference,
    or two groups of ``min_group_size`` rows.

    Examples
    --------
    >>> from skfairdro import audit
    >>> hired, sex = [1, 1, 1, 0] * 50 + [1, 0, 0, 0] * 50, ["m"] * 200 + ["f"] * 200
    >>> report = audit(y_pred=hired, sensitive_features=sex, pos_label=1)
    >>> report.groups["impact_ratio"].round(2).to_dict()
    {'f': 0.33, 'm': 1.0}
    >>> report.guarantee
    'none'
    >>> audit(y_pred=hired, sensitive_features=sex, bound=0.1).verdicts["verdict"].tolist()
    ['fail']
    """
    check_parameters(_RULES, locals())
    check_feature_groups(feature_groups, model, X)
    data, options = group_arguments(locals())
    called, model, baseline = type_name(model), as_estimator(model), as_estimator(baseline)
    reference = None if reference is None else read_reference(reference, X, model)
    if isinstance(bound, Mapping) and by_attribute is None and sensitive_proba is None:
        options["by_attribute"] = True
    decided = None if hasattr(baseline, "predict") else baseline
    given = {"X": X, "y": y, "y_pred": y_pred, "y_proba": y_proba}
    check_aligned(**given, period=period)
    weight, rows = weighted_rows(
        sample_weight, **given, baseline=decided, period=period, **data._asdict()
    )
    periods = {} if (period := rows.pop("period")) is None else read_periods(period)
    baseline = baseline if (decided := rows.pop("baseline")) is None else decided
    audited = read_inputs(
        cast("Classifier | None", model),  # a regressor is asked only to predict
        data=GroupData(*map(rows.pop, GroupData._fields)),
        weight=weight,
        pos_label=pos_label,
        constraint=constraint,
        label_names=label_names,
        outcome_names=outcome_names,
        alpha=1 - confidence,
        **rows,
        **options,
    )
    if not audited.parts:  # a criterion may be there only to mark a log as a regressor's
        refuse_without_groups(bound=bound, constraint=None if audited.regression else constraint)
    requirements = find_requirements(audited, constraint, bound)
    seen, dependence = seen_by_fit(audited, X), audited.dependence()
    if reference is not None:
        seen = seen or shares_rows(as_table(audited.X), as_table(reference))
    asked = Audit(
        inputs=audited,
        claims=read_claims(audited, dependence),
        requirements=requirements,
        seen=seen,
        dependence=dependence,
        baseline=None if baseline is None else read_baseline(audited, baseline, X),
        reference=reference,
        periods=periods,
        max_certified_rows=max_certified_rows,
        max_explained_rows=max_explained_rows,
        feature_groups=feature_groups,
    )
    return _report(asked, title, called, confidence)


def _report(asked: Audit, title: str, called: str, confidence: float) -> AuditReport:
    """Compute every section that applies, and then word them from the report alone."""
    sections = [section for section in SECTIONS if section.applies(asked)]
    computed = [each.compute(asked) for each in sections]
    found = {name: value for each in computed for name, value in each.items()}
    checks = [check for each in computed for check in each.get("checks", ())]
    found |= run_checks(checks, asked.inputs.alpha, list(asked.periods))
    own = {each.name: found.pop(each.name) for each in fields(AuditReport) if each.name in found}
    model, versions = asked.inputs.model, {name: version(name) for name in _LIBRARIES}
    report = AuditReport(
        title=title,
        date=datetime.now(UTC).date().isoformat(),
        fingerprint=None if model is None else fingerprint(model, asked.inputs.stack.outer),
        settings=_settings(asked, confidence),
        n_people=None if asked.inputs.decisions.people is None else asked.inputs.n_people(),
        parameters=plain_parameters(model, asked.inputs.X, called),
        versions={"skfairdro": __version__, "python": platform.python_version(), **versions},
        details=found,
        **own,
    )
    return replace(
        report,
        alerts=[sentence for each in sections for sentence in each.alerts(report)],
        findings=[sentence for each in sections for sentence in each.findings(report)],
    )


def _settings(asked: Audit, confidence: float) -> Settings:
    audited, decisions = asked.inputs, asked.inputs.decisions
    bases, several = {p.attribute: _ratio_base(p) for p in audited.parts}, len(audited.parts) > 1
    scores = "vote shares" if audited.probabilities is None else "probabilities"
    return Settings(
        n_rows=audited.n_rows,
        n_reference_rows=None if asked.reference is None else as_table(asked.reference).shape[0],
        seen_rows=asked.seen,
        weighted=audited.weighted,
        confidence=confidence,
        regression=audited.regression,
        classes=decisions.classes,
        pos_label=decisions.pos_label,
        favourable=audited.favourable,
        label_names=audited.label_names,
        outcome_names=audited.outcome_names,
        scores=None if decisions.proba is None or audited.regression else scores,
        sensitive_features=[name for each in audited.comparisons for name in each.attributes],
        control_features=list(audited.comparisons[0].controls),
        estimated=audited.estimated,
        by_attribute=several,
        reference_group=bases if several else next(iter(bases.values()), None),
        min_group_size=decisions.min_group_size,
    )


def _ratio_base(audited: AuditInputs) -> Any:
    """The base of all the impact ratios; None if there are none, or each stratum has its own."""
    comparison, bases = audited.comparison, audited.ratio_bases
    if comparison.reference is not None or comparison.groups.n_controls or bases is None:
        return comparison.reference
    return comparison.groups.labels[bases[0]]
