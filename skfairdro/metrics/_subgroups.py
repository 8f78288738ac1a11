"""The most disadvantaged conjunctions of the sensitive columns."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from skfairdro._data.groups.membership import Groups
from skfairdro._utils.limits import SEARCH_COLUMNS
from skfairdro._utils.types import Floats, Mask
from skfairdro._utils.validation import NONE, check_parameters, integer, number, options
from skfairdro.metrics._criteria import RATES, Rate, RateSet
from skfairdro.metrics._decisions import Decisions
from skfairdro.metrics._gaps import read_rows
from skfairdro.metrics._intervals.people import design_effects
from skfairdro.metrics._intervals.single import clopper_pearson, effective_counts
from skfairdro.metrics._search import AtomWeights, SubgroupSearch

_RULES = {
    "rate": options(*RATES),
    "direction": options("lowest", "highest") | NONE,
    "n_subgroups": integer(1),
    "min_group_size": integer(1),
    "subgroup_depth": integer(1) | NONE,
    "size_weight": number(0, 1, "[]"),
    "confidence": number(0, 1, "()"),
}


def worst_subgroups(
    y_true: ArrayLike | None,
    y_pred: ArrayLike,
    *,
    sensitive_features: Any,
    rate: str = "selection_rate",
    direction: str | None = None,
    n_subgroups: int = 10,
    min_group_size: int = 30,
    subgroup_depth: int | None = None,
    size_weight: float = 0.0,
    confidence: float = 0.95,
    pos_label: Any = None,
    missing_groups: str = "raise",
) -> pd.DataFrame:
    """Find the conjunctions of sensitive columns whose rate is worst, by exact pruned search.

    Parameters
    ----------
    y_true, y_pred, sensitive_features, pos_label, missing_groups
        As in :func:`fairness_gap`, for two classes.
    rate : str, default="selection_rate"
        Any rate of :func:`group_rates`.
    direction : {"lowest", "highest"}, optional
        Which end is worst. By default the highest error rate or false positive rate, and the
        lowest of any other rate.
    n_subgroups : int, default=10
        How many to return, at most.
    min_group_size : int, default=30
        The fewest rows in the denominator of a subgroup's rate.
    subgroup_depth : int, optional
        The most conditions in a conjunction. By default any number.
    size_weight : float from 0 to 1, default=0
        Subgroups are ranked by ``count**size_weight`` times their distance from the overall rate,
        and ties by ``count``. 0 ranks by rate, 0.5 by strength of evidence and 1 by the number of
        people affected. Higher values also prune more.
    confidence : float, default=0.95
        For independent rows that the model was not trained on, the chance that all the intervals
        hold their subgroups' population rates, although the search chose the subgroups.

    Returns
    -------
    DataFrame
        Subgroups that fare worse than the overall rate, worst first. Columns: ``subgroup`` (text),
        ``conditions`` (column name to value), ``count``, ``rate``, ``rate_low``, ``rate_high`` and
        ``overall_rate``. Conjunctions that hold the same rows appear once, with the fewest
        conditions. ``attrs["n_candidates"]`` is the number of conjunctions that the answer covers.

    Notes
    -----
    The intervals are Clopper-Pearson, with the error shared among all conjunctions that could have
    been large enough. The answer is never approximate: a search that has not finished after 4
    billion steps, about a minute, raises a ``ValueError`` that says what to change.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> from skfairdro.metrics import worst_subgroups
    >>> people = pd.DataFrame({"sex": list("ffmm") * 50, "age": ["young", "old"] * 100})
    >>> hired = np.tile([1, 0, 1, 1], 50)
    >>> worst_subgroups(None, hired, sensitive_features=people)[["subgroup", "count", "rate"]]
             subgroup  count  rate
    0  sex=f, age=old     50   0.0
    1         age=old    100   0.5
    2           sex=f    100   0.5
    """
    check_parameters(_RULES, locals())
    SEARCH_COLUMNS.check(max(np.shape(sensitive_features)[1:], default=1), "sensitive_features")
    criterion = RateSet("worst_subgroups", RATES[rate], needs_pos_label=rate != "error_rate")
    criterion.multiclass = False
    # Only the atoms are used, and a depth of one lifts the limit on their number.
    atoms = {"subgroup_depth": 1, "min_group_size": 1}
    decisions, _ = read_rows(y_true, y_pred, [criterion], None, locals() | atoms)
    highest = direction == "highest" if direction else rate in ("error_rate", "false_positive_rate")
    return search_subgroups(
        decisions,
        RATES[rate],
        highest=highest,
        k=n_subgroups,
        min_size=min_group_size,
        depth=subgroup_depth,
        size_weight=size_weight,
        alpha=1 - confidence,
    )


def search_subgroups(
    decisions: Decisions,
    rate: Rate,
    *,
    highest: bool,
    k: int,
    min_size: int,
    depth: int | None,
    size_weight: float,
    alpha: float,
) -> pd.DataFrame:
    """:func:`worst_subgroups` on rows that are already read. ``min_size`` counts rows."""
    groups, weight = decisions.groups, decisions.weight
    hits, sizes = _sums_by_atom(decisions, rate, weight > 0)
    if not sizes.any():
        raise ValueError(f"No row enters {rate.name}, so there are no subgroups to compare.")
    depth = min(depth or len(groups.names), len(groups.names))
    sums, weights = [hits, sizes], None
    if (weight != 1).any():
        sums = [*_sums_by_atom(decisions, rate, weight), *_sums_by_atom(decisions, rate, weight**2)]
        parts = sums[0], sums[1] - sums[0]
        weights = AtomWeights(parts[not highest], parts[highest], weight[weight > 0].min())
    found = SubgroupSearch(
        groups.atom_codes,
        sizes,
        hits if highest else sizes - hits,
        k=k,
        min_size=min_size,
        size_weight=size_weight,
        weights=weights,
    ).run(depth)
    totals, effects = np.zeros((len(sums), len(found))), np.ones(len(found))
    for i, codes in enumerate(np.array(finding.codes) for finding in found):
        inside = (groups.atom_codes[:, codes >= 0] == codes[codes >= 0]).all(axis=1)
        totals[:, i] = [part[inside].sum() for part in sums]
        effects[i] = _design_effect(decisions, rate, inside)
    successes, trials = (effective_counts(*totals) if weights else totals) / effects
    candidates, tests = _count_candidates(groups, depth, len(groups.atoms) // min_size)
    low, high = clopper_pearson(successes, trials, alpha / max(tests, 1))
    table = _describe(groups, [finding.codes for finding in found])
    table["count"] = np.array([finding.size for finding in found], dtype=np.intp)
    table = table.assign(rate=totals[0] / totals[1], rate_low=low, rate_high=high)
    table["overall_rate"] = sums[0].sum() / sums[1].sum()
    table.attrs["n_candidates"] = candidates
    return table


def _design_effect(decisions: Decisions, rate: Rate, atoms: Mask) -> float:
    """What several rows for one person do to the variance of the rate in some ``atoms``."""
    if decisions.people is None:
        return 1.0
    members = np.append(atoms, False)[decisions.groups.atoms] * decisions.weight
    terms = decisions.cells(RateSet(rate.name, rate)).row_terms((0, 0), decisions.predicted, None)
    return float(design_effects(members[None], *terms, decisions.people)[0])


def _sums_by_atom(decisions: Decisions, rate: Rate, weight: NDArray) -> list[Floats]:
    """The numerator and the denominator of the rate in each atom, under ``weight``."""
    rows = replace(decisions, groups=decisions.groups.by_atom(), weight=weight.astype(np.float64))
    return [part[0, 0] for part in rows.cells(RateSet(rate.name, rate)).fractions(rows.predicted)]


def _describe(groups: Groups, conjunctions: list[tuple[int, ...]]) -> pd.DataFrame:
    codes = np.array(conjunctions, dtype=np.intp).reshape(-1, len(groups.names))
    conditions = [
        {groups.names[j]: groups.levels[j][code] for j, code in enumerate(row) if code >= 0}
        for row in conjunctions
    ]
    return pd.DataFrame({"subgroup": replace(groups, codes=codes).titles, "conditions": conditions})


def _count_candidates(groups: Groups, depth: int, most_per_set: int) -> tuple[int, int]:
    """All conjunctions of up to ``depth`` columns, and the most that can be large enough.

    Those on one set of columns are disjoint, so at most ``most_per_set`` of them are.
    """
    by_depth = [1] + [0] * depth
    for levels in groups.levels:
        for d in range(depth, 0, -1):
            by_depth[d] += by_depth[d - 1] * len(levels)
    large = sum(
        min(by_depth[d], math.comb(len(groups.levels), d) * most_per_set)
        for d in range(1, depth + 1)
    )
    return sum(by_depth[1:]), large
