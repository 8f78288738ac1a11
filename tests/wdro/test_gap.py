"""Gaps under a shift: ratios, attributes, references and strata, and bounds with a confidence."""

import math
from functools import partial
from itertools import permutations, product

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.optimize import linprog
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression

from skfairdro import ConstrainedNNClassifier, WDROBoundEstimator, audit
from skfairdro.metrics import fairness_gap
from skfairdro.metrics._intervals.proportions import Count, pair_bound
from skfairdro.wdro import worst_case_mix
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._worst_case.gap import (
    ComparedRates,
    KnapsackItems,
    Side,
    joint_sampling_constant,
    population_gap,
)


def people(n_rows=60, seed=0):
    rng = np.random.default_rng(seed)
    groups = pd.DataFrame({"sex": np.resize(["f", "m"], n_rows), "race": np.arange(n_rows) % 3})
    X = rng.normal(size=(n_rows, 2)) + np.c_[groups["sex"] == "m", groups["race"]] / 2
    return X, (X.sum(axis=1) + 2 * rng.normal(size=n_rows) > 0.7) * 1, groups


def line(X, y, **ball):
    return WDROBoundEstimator(FrozenEstimator(LogisticRegression().fit(X, y)), **ball).fit(X, y)


def worst_pair_by_lp(hit, costs, high, low, weight, per_group, ratio):
    """Each row flips a share. A ratio is made linear by the change of Charnes and Cooper."""
    first, second = (weight * rows / (weight @ rows) for rows in (high, low))
    # The variables are each row's share and a last one, by which all else is multiplied.
    first, second = (np.append(w * (1 - 2 * hit), w @ hit) for w in (first, second))
    payers = [weight * rows / (weight @ rows) for rows in (high, low)] if per_group else [weight]
    n_rows, reachable = len(hit), np.isfinite(costs)
    budgets = [np.append(payer * np.where(reachable, costs, 0), -1) for payer in payers]
    limits = np.vstack([budgets, np.c_[np.eye(n_rows), -1.0 * reachable]])
    unit = first if ratio else np.arange(n_rows + 1) == n_rows
    return -linprog(second - first, limits, np.zeros(len(limits)), [unit], [1]).fun


def worst_gap_by_lp(model, X, y, groups, strata, weight, constraint, per_group, reference):
    """For a linear model, whose distances to the boundary are known."""
    distance = abs(model.decision_function(X)) / np.linalg.norm(model.estimator_.coef_)
    costs = np.where(distance <= model.radius, 0, np.inf)
    costs = costs if model.order == math.inf else (distance / model.radius) ** model.order
    errors = constraint == "error_parity"
    hit = (model.predict(X) != y) * 1 if errors else model.predict(X)
    cells = [y == 0, y == 1] if constraint == "equalized_odds" else [y >= 0]
    gaps, ratio = [0], constraint == "disparate_impact"
    for cell, stratum, pair in product(cells, set(strata), permutations(set(groups), 2)):
        if reference in (None, pair[errors]):
            high, low = (cell & (strata == stratum) & (groups == group) for group in pair)
            gaps.append(worst_pair_by_lp(hit, costs, high, low, weight, per_group, ratio))
    return max(gaps)


@pytest.mark.parametrize("per_group", [False, True])
@pytest.mark.parametrize(
    ("constraint", "reference", "stratified"),
    [
        ("disparate_impact", None, False),
        ("disparate_impact", 1, True),
        ("demographic_parity", 0, False),
        ("demographic_parity", None, True),
        ("equalized_odds", 1, False),
        ("error_parity", 2, False),
    ],
)
def test_the_worst_gap_is_that_of_a_linear_program(constraint, reference, stratified, per_group):
    for seed, (order, radius) in enumerate([(1, 0.01), (2, 0.12), (math.inf, 0.25)]):
        X, y, groups = people(seed=seed)
        race, strata = groups["race"].to_numpy(), np.arange(60) % 2 * stratified
        weight = np.random.default_rng(seed).dirichlet(np.full(60, 5))
        model = line(X, y, radius=radius, order=order)
        asked = {"constraint": constraint, "reference_group": reference, "pos_label": 1}

        def rows(at, race=race, strata=strata):
            controls = strata[at] if stratified else None
            return {"sensitive_features": race[at], "control_features": controls}

        gap = model.certify(
            X, y, per_group=per_group, sample_weight=weight, **rows(slice(None)), **asked
        ).gap
        best = worst_gap_by_lp(model, X, y, race, strata, weight, constraint, per_group, reference)
        assert gap.upper == pytest.approx(best, abs=1e-7) == gap.lower
        seen = gap.witness
        predicted, weighted = model.predict(seen.X), {"sample_weight": seen.weight}
        attained = fairness_gap(seen.y, predicted, **rows(seen.source), **weighted, **asked)
        assert gap.lower == pytest.approx(attained)
        if not per_group and order < math.inf:
            moved = np.linalg.norm(seen.X - X[seen.source], axis=1)
            assert gap.empirical < gap.lower and seen.weight @ (moved / radius) ** order <= 1 + 1e-9


@pytest.mark.parametrize(("order", "radius"), [(1, 0.002), (2, 0.02), (math.inf, 0.1)])
@pytest.mark.parametrize("depth", [1, 2])
def test_the_worst_gap_between_subgroups_brackets_that_of_a_linear_program(depth, order, radius):
    X, y, groups = people(180, seed=depth)
    model, asked = line(X, y, radius=radius, order=order), {"subgroup_depth": depth}
    found = model.certify(X, y, sensitive_features=groups, **asked)
    sexes, races = ([(column == v).to_numpy() for v in set(column)] for _, column in groups.items())
    subgroups = sexes + races + [sex & race for sex in sexes for race in races if depth == 2]
    distance = abs(model.decision_function(X)) / np.linalg.norm(model.estimator_.coef_)
    costs = np.where(distance <= radius, 0, np.inf) if order > 2 else (distance / radius) ** order
    best = max(
        worst_pair_by_lp(model.predict(X), costs, *pair, np.full(180, 1 / 180), False, False)
        for pair in permutations(subgroups, 2)
    )
    gap, seen = found.gap, found.gap.witness
    assert gap.empirical < gap.lower <= best + 1e-7 and best - 1e-7 <= gap.upper < 1
    rows = {"sensitive_features": groups.iloc[seen.source], "sample_weight": seen.weight}
    assert gap.lower == pytest.approx(fairness_gap(None, model.predict(seen.X), **rows, **asked))
    assert ("subgroup_depth=1" in repr(found)) == (depth == 1)


def test_a_ratio_at_its_extremes():
    X, y, groups = people()
    model, sex = line(X, y), groups["sex"]
    options = {"constraint": "disparate_impact", "pos_label": 1}
    curve = model.certify(X, y, [0, 0.01, 10], sensitive_features=sex, **options).gap
    assert curve.empirical[0] == curve.upper[0] < curve.upper[1] < curve.upper[2] == 1
    assert curve.closed.all()
    refused = model.predict(X) == 0
    never = model.certify(X, y, 0.01, sensitive_features=refused, **options).gap
    assert never.empirical == never.lower == never.upper == 1
    with pytest.raises(ValueError, match="no row gets the favourable class"):
        model.certify(X[refused], y[refused], 0.01, sensitive_features=sex[refused], **options)


def test_each_attribute_has_its_own_bracket_and_the_gap_is_the_worst():
    X, y, groups = people()
    model, radii = line(X, y), [0.02, 0, 0.005]
    found = model.certify(
        X, y, radii, sensitive_features=groups, reference_group={"sex": "m"}, pos_label=1
    )
    for name, reference in [("sex", "m"), ("race", None)]:
        alone = model.certify(
            X, y, radii, sensitive_features=groups[name], reference_group=reference, pos_label=1
        )
        assert alone.gap_by_attribute is None
        np.testing.assert_allclose(found.gap_by_attribute[name].upper, alone.gap.upper)
        assert found[2].gap_by_attribute[name].lower == pytest.approx(alone[2].gap.lower)
    for end in ("empirical", "lower", "upper"):
        each = [getattr(bracket, end) for bracket in found.gap_by_attribute.values()]
        np.testing.assert_array_equal(getattr(found.gap, end), np.max(each, axis=0))
    assert [*found.to_frame()["quantity"].unique()][2:] == ["gap", "gap for sex", "gap for race"]
    text = repr(found)
    assert "demographic_parity for race" in text and "between the groups of “race”." in text
    assert "favourable outcome less often than the reference “m”" in text
    errors = model.certify(
        X, y, 0, sensitive_features=groups["sex"], constraint="error_parity", reference_group="m"
    )
    assert "only where a group has more errors" in repr(errors)
    crossed, apart = (
        model.certify(X, y, 0, sensitive_features=groups, by_attribute=each)
        for each in (None, True)
    )
    assert crossed.gap_by_attribute is None and crossed.gap.upper > apart.gap.upper


def test_the_comparison_of_a_fair_model_is_followed_unless_another_is_asked_for():
    X, y, groups = people(240)
    strata, groups["unbounded"] = np.arange(240) < 120, np.arange(240) % 5
    asked = {"constraint": "disparate_impact", "pos_label": 1}
    fair = ConstrainedNNClassifier(
        bound={"sex": 0.9, "race": 0.9}, reference_group={"sex": "f"}, max_epochs=5, **asked
    ).set_params(module="mlp", hidden_layer_sizes=(), random_state=0)
    fair.fit(X, y, sensitive_features=groups, control_features=strata)
    model = WDROBoundEstimator(FrozenEstimator(fair)).fit(X, y)
    found = model.certify(X, y, 0, sensitive_features=groups, control_features=strata)
    each = {name: bracket.empirical for name, bracket in found.gap_by_attribute.items()}
    assert each == pytest.approx(dict(fair.gap_)) and "gap_" not in repr(found)
    plain = model.certify(
        X,
        y,
        0,
        sensitive_features=groups[["sex", "race"]],
        constraint="demographic_parity",
        by_attribute=False,
        reference_group={},
    )
    crossed = fairness_gap(y, fair.predict(X), sensitive_features=groups[["sex", "race"]])
    assert plain.gap.empirical == pytest.approx(crossed)
    for way in ("each attribute on its own", "reference “f”", "stratum of control_features"):
        assert way in plain.notes[-1]


def test_columns_that_repeat_an_attribute_or_a_stratum_stay():
    X, y, groups = people()
    strata = np.arange(60) < 30
    X = np.c_[X, groups["race"], strata]
    found = line(X, y).certify(
        X, y, sensitive_features=groups, by_attribute=True, control_features=strata
    )
    assert found.fixed_for_gap == (2, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference_group": "x"}, "reference_group 'x' is not one of"),
        ({"reference_group": {"age": 1}}, "reference_group names 'age'"),
        ({"reference_group": "m"}, "pos_label"),
        ({"by_attribute": "yes"}, "by_attribute must be"),
        ({"control_features": [0, 1]}, "inconsistent numbers"),
        ({"sensitive_features": None, "by_attribute": True}, "by_attribute concerns the gap"),
        ({"sensitive_features": None, "control_features": [0] * 60}, "control_features concerns"),
        ({"radius": [0, 0.1], "confidence": 0.9}, "per_group=True"),
    ],
)
def test_a_comparison_is_refused_by_name(options, message):
    X, y, groups = people()
    y = np.array(["no", "yes"])[y]
    with pytest.raises(ValueError, match=message):
        line(X, y).certify(X, y, **{"sensitive_features": groups["sex"]} | options)


@pytest.mark.parametrize("constraint", ["demographic_parity", "equalized_odds", "disparate_impact"])
def test_at_radius_zero_the_bound_is_the_upper_end_of_the_audits_interval(constraint):
    X, y, groups = people(600)
    model, race = line(X, y), groups["race"]
    gaps = audit(model.estimator_, X, y, sensitive_features=race, pos_label=1).gaps
    found = model.certify(
        X, y, 0, sensitive_features=race, constraint=constraint, confidence=0.975, pos_label=1
    ).gap
    assert found.upper == pytest.approx(gaps["gap_high"][constraint])


@pytest.mark.parametrize("order", [1, math.inf])
def test_a_curve_with_a_confidence_rises_and_lowers_no_single_bound(order):
    X, y, groups = people(300)
    model, radii = line(X, y, order=order), [0, 1e-6, 0.01, 0.02]
    options = {"sensitive_features": groups["sex"], "per_group": True, "confidence": 0.9}
    curve = model.certify(X, y, radii, **options).gap
    assert (np.diff(curve.upper) >= 0).all() and (curve.upper > curve.sample_upper).all()
    assert (curve.upper >= [model.certify(X, y, r, **options).gap.upper for r in radii]).all()
    assert (curve.upper[1] == curve.upper[0]) == (order == math.inf)


class Known:
    """Distances that are proved and attained to within a factor."""

    def __init__(self, distances, slack):
        self.certified, self.found = distances / slack, distances * slack


def contest_of(leads, ratio, slack=1.0):
    """Groups of rows that get the favourable class if their lead is positive."""
    sides = {1: [], -1: []}
    for lead, sign in product(leads, sides):
        rows = np.flatnonzero(sign * lead < 0)
        weight = np.full(len(rows), 1 / len(lead))
        items = KnapsackItems(Known(abs(lead), slack), rows, weight, weight)
        sides[sign].append(Side(np.mean(lead > 0), sign, [[items]]))
    sizes, ends = np.array([len(lead) for lead in leads]), np.ones((2, len(leads)), dtype=bool)
    return ComparedRates(sides[1], sides[-1], ends, sizes, np.arange(len(leads))[:, None], ratio)


@pytest.mark.parametrize(
    ("ball", "ratio", "slack", "fewest_misses"),
    [
        (Ball(0.1, math.inf), False, 1.0, 15),
        (Ball(0.1, math.inf), True, 1.2, 10),
        (Ball(0.02, 1), False, 1.0, 0),
        (Ball(0.1, 2), True, 1.0, 0),
    ],
)
def test_the_population_is_covered_as_often_as_is_claimed(ball, ratio, slack, fewest_misses):
    means, rng = [0.4, -0.2, 0.1], np.random.default_rng(0)
    everyone = contest_of([stats.norm(m).ppf(np.arange(0.5, 1e5) / 1e5) for m in means], ratio)
    truth = everyone.worst_pair(*everyone.alone(ball, True), None, True)[0]
    samples = (
        [rng.normal(m, size=n) for m, n in zip(means, [90, 60, 200], strict=True)]
        for _ in range(150)
    )
    misses = sum(population_gap(contest_of(s, ratio, slack), ball, 0.25) < truth for s in samples)
    assert fewest_misses <= misses <= stats.binom.ppf(0.99, 150, 0.25)


@pytest.mark.parametrize("ratio", [False, True])
def test_a_bound_from_doubtful_counts_covers_whatever_the_doubt(ratio):
    """By exact enumeration, where each true count hides in the range that gives the least bound."""
    n, m, alpha = 6, 5, 0.2
    bounds = np.full((n + 1, m + 1), np.inf)
    for x, y, up, down in product(range(n + 1), range(m + 1), (0, 1, 4), (0, 1, 4)):
        first, second = min(x + up, n), max(y - down, 0)
        counts = Count(first, n, x - first), Count(second, m, y - second)
        bounds[x, y] = min(bounds[x, y], pair_bound(*counts, alpha, ratio, 32))
    for p, q in product(np.linspace(0.02, 0.98, 13), repeat=2):
        chances = np.outer(stats.binom.pmf(range(n + 1), n, p), stats.binom.pmf(range(m + 1), m, q))
        assert chances[bounds < (1 - q / p if ratio else p - q)].sum() <= alpha


@pytest.mark.parametrize("alpha", [0.5, 0.05])
def test_the_joint_constant_is_a_quantile_of_two_capped_exponentials(alpha):
    draws = np.maximum(np.random.default_rng(0).exponential(size=(2, 200_000)), math.log(2))
    beyond = np.sqrt(draws.sum(axis=0) / 2) > joint_sampling_constant(alpha)
    assert beyond.mean() == pytest.approx(alpha, rel=0.03)


def test_an_option_of_the_gap_is_refused_when_no_gap_is_asked_for():
    X, y, groups = people()
    model = WDROBoundEstimator(FrozenEstimator(LogisticRegression().fit(X, y))).fit(X, y)
    for bound in (model.certify, partial(worst_case_mix, model)):
        off = {"sensitive_features": groups["sex"], "constraint": None}
        assert bound(X, y, **off).gap is None
        with pytest.raises(ValueError, match="reference_group concerns the gap"):
            bound(X, y, reference_group="m", **off)
