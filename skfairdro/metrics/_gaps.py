"""The fairness gap and the rates behind it, from labels and predictions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.exceptions import UndefinedMetricWarning

from skfairdro._data.containers import check_aligned
from skfairdro._utils.text import coverage_note, some, warn
from skfairdro._utils.types import Floats
from skfairdro.metrics._cells import Cells, GroupedRows
from skfairdro.metrics._comparison import Comparison
from skfairdro.metrics._criteria import (
    PRECISION,
    RATES,
    Criterion,
    LevelCriterion,
    LossParity,
    MeanParity,
    Rate,
    RateSet,
    ResidualParity,
    resolve_criteria,
)
from skfairdro.metrics._decisions import Decisions
from skfairdro.metrics._group_options import find_comparisons, group_arguments
from skfairdro.metrics._regression import DEFAULT_POWER, loss_power


def fairness_gap(
    y_true: ArrayLike | None,
    y_pred: ArrayLike,
    *,
    constraint: str | Criterion | Sequence[str | Criterion] = "demographic_parity",
    sensitive_features: Any = None,
    control_features: Any = None,
    sensitive_proba: Any = None,
    by_attribute: bool = False,
    reference_group: Any = None,
    missing_groups: str = "raise",
    min_group_size: int = 1,
    subgroup_depth: int | None = None,
    pos_label: Any = None,
    sample_weight: ArrayLike | None = None,
    y_proba: ArrayLike | None = None,
    loss: str | None = None,
    power: float = DEFAULT_POWER,
) -> Any:
    """The highest group's rate minus the lowest group's, on the given rows.

    With a model's own settings and training rows, this is its ``gap_``. With more than two
    classes it is the largest gap over classes, each against the rest; ``error_parity`` compares
    the share of all wrong decisions.

    Parameters
    ----------
    y_true : array-like of shape (n_rows,) or None
        True labels. None will do for a criterion that does not use them.
    y_pred : array-like of shape (n_rows,)
        Predicted labels. If every criterion is on probabilities, those may stand here instead.
    constraint : str, Criterion or a list of them, default="demographic_parity"
        ``"demographic_parity"``, ``"equal_opportunity"``, ``"predictive_equality"``,
        ``"equalized_odds"``, ``"error_parity"``, ``"predictive_parity"``, ``"disparate_impact"``
        (1 minus lowest over highest) or, on probabilities, ``"loss_parity"`` or ``"wasserstein"``.
        For a regressor's predictions, those last two, ``"mean_parity"`` or ``"residual_parity"``.
    sensitive_features : array-like of shape (n_rows,) or (n_rows, n_columns)
        Each row's group. With several columns, each combination is a group.
    control_features : array-like of shape (n_rows,) or (n_rows, n_columns), optional
        Each row's stratum. Groups are compared within strata, and the gap is the largest.
    sensitive_proba : DataFrame of shape (n_rows, n_groups), optional
        In place of ``sensitive_features``: each row's probability of being in each group. The
        result is then the larger of two **estimates**, neither of which bounds the true gap.
    by_attribute : bool, default=False
        Compare the groups of each sensitive column on their own, as a dict of bounds does.
    reference_group : label or dict, optional
        Compare each other group with this one alone, and count only being worse off: getting the
        favourable class less often, or having more error or loss. With several sensitive columns,
        a dict by column, which implies ``by_attribute``.
    missing_groups : {"raise", "ignore"}, default="raise"
        Whether a row with a missing group value is refused or left out.
    min_group_size : int, default=1
        A group's rate is left out, with a warning, if fewer rows of positive weight can enter it.
    subgroup_depth : int, optional
        Compare all conjunctions of up to this many sensitive columns, which overlap.
    pos_label : label, optional
        The favourable class. ``"disparate_impact"`` and ``reference_group`` always need it. Other
        criteria that depend on it take 1 or True for positive, and need it for other labels.
    sample_weight : array-like of shape (n_rows,), optional
        Weights of the rows in each rate.
    y_proba : array-like of shape (n_rows, n_classes) or (n_rows,), optional
        The output of ``predict_proba``, or the probability of the favourable class.
    loss : {"squared_error", "poisson", "tweedie"}, optional
        Says that the predictions are a regressor's, and which loss ``"loss_parity"`` compares.
        Left out, it is the squared error wherever the values cannot be a classifier's.
    power : float, default=1.5
        The power of the ``"tweedie"`` loss, between 1 and 2.

    Returns
    -------
    float, or ndarray for a list of criteria
        By attribute, a Series or a DataFrame with a row for each.
        NaN, with a warning, if any rate has no two groups to compare, or is undefined.

    See Also
    --------
    group_rates : The rates of each group.
    fairness_scorer : The gap as a scorer.

    Examples
    --------
    >>> from skfairdro.metrics import fairness_gap
    >>> y_true, y_pred, sex = [1, 0, 1, 0], [1, 1, 1, 0], ["m", "m", "f", "f"]
    >>> fairness_gap(y_true, y_pred, sensitive_features=sex)
    0.5
    >>> fairness_gap(y_true, y_pred, sensitive_features=sex,
    ...              constraint=["equal_opportunity", "equalized_odds"])
    array([0., 1.])
    """
    criteria = resolve_criteria(constraint)
    on_rates = any(criterion.on_decisions for criterion in criteria)
    on_levels = any(isinstance(criterion, LevelCriterion) for criterion in criteria)
    scores_only = y_proba is None and not on_rates
    numbers = loss is not None or on_levels or (scores_only and _are_quantities(y_true, y_pred))
    moved = scores_only and not numbers and _looks_like_probabilities(y_pred)
    of_loss = loss_power("squared_error" if loss is None else loss, power)
    predicted, y_proba = (None, y_pred) if moved else (y_pred, y_proba)
    rows, comparisons = read_rows(
        y_true, predicted, criteria, of_loss if numbers else None, locals()
    )
    gaps = [measure_gap(rows.within(each), c) for each in comparisons for c in criteria]
    return shape_gaps(np.array(gaps), constraint, comparisons)


def read_rows(
    y_true: Any,
    y_pred: Any,
    criteria: Sequence[Criterion],
    power: float | None,
    keywords: Mapping[str, Any],
) -> tuple[Decisions, tuple[Comparison, ...]]:
    """The rows and the comparisons that those of ``fairness_gap``'s ``keywords`` describe."""
    data, options = group_arguments(keywords)
    arrays = {name: keywords.get(name) for name in ("y_proba", "sample_weight")}
    check_aligned(y_true=y_true, y_pred=y_pred, **data.given, **arrays)
    # In a metric False is the default, which a dict of references overrides.
    options["by_attribute"] = bool(options["by_attribute"]) or None
    comparisons, pos_label = find_comparisons(data, **options), keywords.get("pos_label")
    rows = Decisions.read(
        y_true, y_pred, comparisons, criteria, power, pos_label=pos_label, **arrays
    )
    return rows, comparisons


def shape_gaps(values: Floats, constraint: Any, comparisons: Sequence[Comparison]) -> Any:
    """A figure for each criterion, for each of ``comparisons`` in turn, as the user gets them."""
    listed = isinstance(constraint, list | tuple)
    attributes = [each.name for each in comparisons if each.name is not None]
    if not attributes:
        return values if listed else float(values[0])
    index = pd.Index(attributes, name="attribute")
    if not listed:
        return pd.Series(values, index)
    names = [criterion.name for criterion in resolve_criteria(constraint)]
    return pd.DataFrame(values.reshape(len(index), -1), index, names)


def stack_tables(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """The tables of several attributes as one, whose last level is the ``group``."""
    first = next(iter(tables.values()))
    keys = [
        (name, *(key if first.index.nlevels > 1 else [key]))
        for name, table in tables.items()
        for key in table.index
    ]
    names = ["attribute", *first.index.names[:-1], "group"]
    index = pd.MultiIndex.from_frame(pd.DataFrame(keys, dtype=object), names=names)
    return pd.concat(tables.values(), ignore_index=True).set_axis(index)


def group_rates(
    y_true: ArrayLike | None,
    y_pred: ArrayLike,
    *,
    sensitive_features: Any = None,
    control_features: Any = None,
    sensitive_proba: Any = None,
    by_attribute: bool = False,
    missing_groups: str = "raise",
    min_group_size: int = 1,
    subgroup_depth: int | None = None,
    pos_label: Any = None,
    sample_weight: ArrayLike | None = None,
    loss: str | None = None,
    power: float = DEFAULT_POWER,
) -> pd.DataFrame:
    """The size and the rates of each group.

    Parameters
    ----------
    y_true, y_pred, sensitive_features, control_features, sensitive_proba, by_attribute, \
missing_groups, min_group_size, subgroup_depth, pos_label, sample_weight, loss, power
        As in :func:`fairness_gap`.

    Returns
    -------
    DataFrame
        A row for each group; with more than two classes, for each class and group. The columns
        are ``count`` (rows of positive weight), ``selection_rate`` and, given ``y_true``,
        ``base_rate``, ``true_positive_rate``, ``false_positive_rate``, ``precision`` and
        ``error_rate``. A rate is NaN if it is undefined or rests on fewer than
        ``min_group_size`` rows. With ``sensitive_proba`` each group has a row for the
        ``"weighted"`` and one for the ``"linear"`` estimate, and there is no ``precision``.
        For a regressor, they are ``mean_prediction``, ``mean_residual`` and ``mean_loss``.

    Examples
    --------
    >>> from skfairdro.metrics import group_rates
    >>> rates = group_rates([1, 0, 0, 0], [1, 1, 1, 0], sensitive_features=["m", "m", "f", "f"])
    >>> rates["selection_rate"].to_dict()
    {'f': 0.5, 'm': 1.0}
    >>> rates["true_positive_rate"].to_dict()
    {'f': nan, 'm': 1.0}
    """
    loss = "squared_error" if loss is None and _are_quantities(y_true, y_pred) else loss
    rates = [rate for rate in RATES.values() if y_true is not None or not rate.needs_labels]
    rates = [rate for rate in rates if sensitive_proba is None or rate is not PRECISION]
    criteria = [RateSet("group_rates", *rates, needs_pos_label=True)] if loss is None else []
    of_loss = None if loss is None else loss_power(loss, power)
    rows, comparisons = read_rows(y_true, y_pred, criteria, of_loss, locals())
    if not by_attribute:
        return _rate_table(rows, rates)
    return stack_tables({str(c.name): _rate_table(rows.within(c), rates) for c in comparisons})


def _rate_table(decisions: Decisions, rates: list[Rate]) -> pd.DataFrame:
    if decisions.regression:
        cells, means = decisions.cells(MeanParity()), group_means(decisions, decisions.predicted)
        table = pd.DataFrame(means, decisions.groups.index())
        table[~cells.large[0, 0]] = np.nan
        table.insert(0, "count", cells.sizes[0, 0])
        return table
    # A linear estimate is fitted on the rows that its rate concerns, so each has its own cells.
    sets = [[rate] for rate in rates] if decisions.groups.estimated else [rates]
    each = [decisions.cells(RateSet("group_rates", *some_rates)) for some_rates in sets]
    values = np.hstack([np.where(c.large, c.values(decisions.predicted), np.nan) for c in each])
    names, index = [rate.name for rate in rates], decisions.groups.index()
    tables = [
        pd.DataFrame({"count": each[0].sizes[0, 0], **dict(zip(names, block, strict=True))}, index)
        for block in values
    ]
    if decisions.positive is not None:
        return tables[0]
    return pd.concat(tables, keys=decisions.classes, names=["class"])


def group_means(rows: GroupedRows, predicted: Floats) -> dict[str, Floats]:
    """Each group's mean of a regressor's predictions and, given targets, residuals and losses."""
    kinds = {"prediction": MeanParity(), "residual": ResidualParity(), "loss": LossParity()}
    return {
        f"mean_{name}": rows.cells(criterion).values(None, predicted[:, None])[0, 0]
        for name, criterion in kinds.items()
        if rows.y is not None or not criterion.needs_labels
    }


def measure_gap(decisions: Decisions, criterion: Criterion) -> float:
    """One criterion's gap, with a warning for whatever it does not cover."""
    if criterion.on_decisions:
        if decisions.predicted is None:
            raise ValueError(f"{criterion.name} needs predicted labels, and y_pred is None.")
    elif decisions.proba is None:
        raise ValueError(
            f"{criterion.name} compares probabilities, not labels: pass the output of "
            "predict_proba as y_proba."
        )
    cells = decisions.cells(criterion)
    gap = cells.gap(decisions.predicted, decisions.proba)
    warn_of_omissions(cells, gap)
    return gap


def warn_of_omissions(cells: Cells, gap: float) -> None:
    """Name the cells that a gap leaves out, and say why a gap is NaN."""
    findings = []
    if np.isnan(gap) and not cells.defined:
        which = " in one of its rates" * cells.comparable
        findings.append(f"is NaN: there are no two groups to compare{which}")
    elif np.isnan(gap):
        findings.append("is NaN: a rate has a denominator of zero, such as no positive predictions")
    if left_out := cells.left_out():
        names = some(left_out, "; ", most=10)
        findings.append(
            f"leaves out {names}, under min_group_size="
            f"{max(cells.rows.min_group_size, 1)}{coverage_note(cells.coverage)}"
        )
    if findings:
        message = f"The {cells.criterion.name} gap {'. It '.join(findings)}."
        warn(message, UndefinedMetricWarning)


def _are_quantities(y_true: Any, y_pred: Any) -> bool:
    """Whether there are fractions where a classifier has none: in targets, or past 0 and 1."""
    targets, predicted = np.asarray(y_true), np.asarray(y_pred)
    if targets.dtype.kind == "f" and (targets % 1 > 0).any():
        return True
    if predicted.dtype.kind != "f" or predicted.size != len(np.atleast_1d(predicted)):
        return False
    labels = targets.dtype.kind != "O" and len(np.unique(targets)) <= 2
    beyond = ((predicted < 0) | (predicted > 1 + 1e-6)) & (predicted % 1 > 0)
    return not labels and bool(beyond.any())


def _looks_like_probabilities(values: Any) -> bool:
    array = np.asarray(values)
    return array.dtype.kind == "f" and (array.ndim == 2 or bool((array % 1 != 0).any()))
