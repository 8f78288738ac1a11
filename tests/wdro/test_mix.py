"""``worst_case_mix`` against a linear program, its own witnesses, and a known population."""

import itertools
import pickle
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from scipy import stats
from scipy.optimize import linprog
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError, UndefinedMetricWarning
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline

from skfairdro import ConstrainedNNClassifier, WDROBoundEstimator
from skfairdro.inspection import MixCurveDisplay
from skfairdro.metrics import Rate, RateCriterion, fairness_gap, fairness_scorer, mix_scorer
from skfairdro.wdro import Bracket, worst_case_mix

# Each rate's hits and trials, from whether the label and the decision are positive.
SELECTED = lambda y, p: (p, y | ~y)  # noqa: E731
TRUE, FALSE = (lambda y, p: (p & y, y)), (lambda y, p: (p & ~y, ~y))
RATES = {
    "demographic_parity": [SELECTED],
    "disparate_impact": [SELECTED],
    "equal_opportunity": [TRUE],
    "predictive_equality": [FALSE],
    "equalized_odds": [TRUE, FALSE],
    "predictive_parity": [lambda y, p: (p & y, p)],
    "error_parity": [],
}


class Log(ClassifierMixin, BaseEstimator):
    """Its decisions are a column of X."""

    def predict(self, X):
        return np.asarray(X["decision"])


def sample(seed, n=150, n_classes=2):
    rng = np.random.default_rng(seed)
    kind, group = rng.integers(7, size=n), rng.integers(3, size=n)
    y = (rng.random(n) * n_classes + rng.normal(0, 0.4, 7)[kind]).clip(0, n_classes - 1).astype(int)
    decision = np.where(rng.random(n) < 0.2 + 0.1 * kind, rng.integers(n_classes, size=n), y)
    return pd.DataFrame({"kind": kind, "decision": decision}), y, group


def highest(hits, trials, mass, cell, ratio):
    """Charnes and Cooper's program, in the cells' weights times a scale, and that scale."""
    of_cell = np.unique(cell)[:, None] == cell
    hits, trials, mass = (of_cell @ (mass * part) for part in (hits, trials, 1))
    eye, one = np.eye(len(mass)), np.ones((len(mass), 1))
    solved = linprog(
        np.append(-hits, 0),
        A_ub=np.block([[eye, -ratio * one], [-eye, one / ratio]]),
        b_ub=np.zeros(2 * len(mass)),
        A_eq=[np.append(trials, 0), np.append(mass, -mass.sum())],
        b_eq=[1, 0],
    )
    assert solved.success
    return -solved.fun


def ranges(hits, trials, mass, cell, group, ratio):
    """The lowest and the highest rate of each group."""
    return {
        g: [
            sign * highest(sign * 1.0 * hits[at], trials[at], mass[at], cell[at], ratio)
            for sign in (-1, 1)
        ]
        for g in np.unique(group)
        for at in [np.asarray(group == g)]
    }


def widest(ends, as_ratio=False):
    pairs = itertools.permutations(ends.values(), 2)
    return max(1 - low / high if as_ratio else high - low for (_, high), (low, _) in pairs)


def check_witness(witness, mass, cell, group, ratio):
    assert witness.weight.sum() == pytest.approx(1) and not witness.weight[mass == 0].any()
    table = pd.DataFrame({"new": witness.weight, "old": mass / mass.sum(), "g": group, "c": cell})
    table = table[mass > 0].eval("factor = new / old")
    assert table["factor"].between(1 / ratio - 1e-9, ratio + 1e-9).all()
    assert table.groupby(["g", "c"])["factor"].agg(np.ptp).max() < 1e-9
    totals = table.groupby("g").sum()
    np.testing.assert_allclose(totals["new"], totals["old"])


@pytest.mark.parametrize("columns", [None, ["kind"]])
@pytest.mark.parametrize(
    ("constraint", "n_classes"),
    [(name, 2) for name in RATES]
    + [(name, 3) for name in ("demographic_parity", "equalized_odds", "error_parity")],
)
@pytest.mark.parametrize(("seed", "ratio"), [(0, 1.3), (1, 4.0)])
def test_it_matches_a_linear_program(seed, ratio, constraint, n_classes, columns):
    X, y, group = sample(seed, n_classes=n_classes)
    mass = np.random.default_rng(seed).choice([0, 1, 2.5, 7], len(y)) if seed else np.ones(len(y))
    said, everyone = X["decision"].to_numpy(), np.ones(len(y))
    cell = X["kind"].to_numpy() if columns else np.arange(len(y))
    options = {"sensitive_features": group, "constraint": constraint}
    options["pos_label"] = 1 if n_classes == 2 else None
    result = worst_case_mix(
        Log(), X, y, ratio=ratio, columns=columns, sample_weight=mass, **options
    )
    classes = [1] if n_classes == 2 else range(n_classes)
    parts = [rate(y == c, said == c) for c in classes for rate in RATES[constraint]]
    gap = max(
        widest(ranges(*part, mass, cell, group, ratio), constraint == "disparate_impact")
        for part in parts or [(said != y, everyone)]
    )
    error = highest(said != y, everyone, mass, cell, ratio)
    for bracket, exact in ((result.error, error), (result.gap, gap)):
        assert isinstance(bracket, Bracket) and bracket.closed
        assert bracket.empirical + 0.005 < bracket.upper == pytest.approx(exact, abs=1e-7)
    check_witness(result.error.witness, mass, cell, everyone, ratio)
    check_witness(result.gap.witness, mass, cell, group, ratio)
    assert result.error.witness.weight @ (said != y) == pytest.approx(error)
    for weight, value in ((result.gap.witness.weight, gap), (mass, result.gap.empirical)):
        assert fairness_gap(y, said, sample_weight=weight, **options) == pytest.approx(value)


@pytest.mark.parametrize("columns", [None, ["kind"]])
@pytest.mark.parametrize("constraint", ["mean_parity", "residual_parity", "loss_parity", "log"])
def test_means_match_a_linear_program(constraint, columns):
    X, y, group = sample(2)
    cell, ones = X["kind"].to_numpy() if columns else np.arange(len(y)), np.ones(len(y))
    if constraint == "log":
        model, constraint = LogisticRegression().fit(X, y), "loss_parity"
        errors, values = model.predict(X) != y, -model.predict_log_proba(X)[np.arange(len(y)), y]
    else:
        y = y - 3 * np.sin(np.arange(len(y)))
        model = LinearRegression().fit(X, y)
        said = model.predict(X)
        errors = (said - y) ** 2
        values = {"mean_parity": said, "residual_parity": said - y}.get(constraint, errors)
    options = {"sensitive_features": group, "constraint": constraint, "columns": columns}
    result = worst_case_mix(model, X, y, **options)
    assert result.error.upper == pytest.approx(highest(errors, ones, ones, cell, 1.5))
    assert result.gap.upper == pytest.approx(widest(ranges(values, ones, ones, cell, group, 1.5)))


def test_one_wide_group_is_not_compared_with_itself():
    X = pd.DataFrame({"kind": [0, 0, 1, 1, 2, 2], "decision": [0, 0, 1, 1, 0, 1]})
    options = {"sensitive_features": list("aaaabb"), "columns": ["kind"], "ratio": 2}
    assert worst_case_mix(Log(), X, X["decision"], **options).gap.upper == pytest.approx(0.25)


def test_a_list_of_ratios_is_each_ratio_in_turn_and_one_changes_nothing():
    X, y, group = sample(3)
    options = {"sensitive_features": group, "columns": ["kind"], "constraint": "equalized_odds"}
    curve = pickle.loads(pickle.dumps(worst_case_mix(Log(), X, y, ratio=[2, 1], **options)))
    one = worst_case_mix(Log(), X, y, ratio=2, **options)
    np.testing.assert_allclose(curve.gap.upper, [one.gap.upper, one.gap.empirical])
    np.testing.assert_allclose(curve.error.witness[1].weight, 1 / len(y))
    pd.testing.assert_frame_equal(curve.growing, one.growing, check_dtype=False)
    assert curve.notes == one.notes and len(curve.to_frame()) == 4


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_the_kinds_that_grow_are_named_in_deciles_with_the_assumptions(frame):
    age = np.append(np.arange(1.0, 101), [np.nan] * 10)
    wrong = (age > 90) | np.isnan(age)
    X = frame({"age": age, "home": ["own", "rent"] * 55, "decision": wrong.astype(int)})
    result = worst_case_mix(Log(), X, np.zeros(110, int), columns=["age", "home"], ratio=4.5)
    assert result.gap is None and result.error.upper == pytest.approx(90 / 110)
    assert set(result.growing["kind"]) == {
        f"age {band}, home {home}" for band in ("91 to 100", "missing") for home in ("own", "rent")
    }
    assert result.growing[["n_rows", "rate"]].drop_duplicates().to_numpy().tolist() == [[5, 1]]
    for words in ("can exceed", "assumed to stay", "age 91 to 100, home own: from 4.55% to 20.5%"):
        assert words in repr(result)
    assert "assumed to stay" not in repr(worst_case_mix(Log(), X, np.zeros(110, int)))


def test_a_weight_counts_as_so_many_rows_also_in_the_deciles():
    X, y, group = sample(4)
    X["kind"] = np.random.default_rng(0).normal(size=len(y))
    times = np.where(X["kind"] > 0, 3, np.arange(len(y)) % 2)
    rows, options = np.arange(len(y)).repeat(times), {"columns": "kind"}
    weighted = worst_case_mix(Log(), X, y, sensitive_features=group, sample_weight=times, **options)
    copies = worst_case_mix(Log(), X.iloc[rows], y[rows], sensitive_features=group[rows], **options)
    pd.testing.assert_frame_equal(weighted.to_frame(), copies.to_frame())


def test_a_model_of_texts_with_text_labels():
    texts, y = ["good", "bad", "good", "good"] * 5, ["yes", "no", "yes", "no"] * 5
    model = make_pipeline(CountVectorizer(), LogisticRegression()).fit(texts, y)
    options = {"sensitive_features": [0] * 10 + [1] * 10, "constraint": "equal_opportunity"}
    with pytest.raises(ValueError, match="pos_label"):
        worst_case_mix(model, texts, y, **options)
    result = worst_case_mix(model, texts, y, pos_label="no", **options)
    assert result.error.upper == pytest.approx(0.375) and result.gap.upper > 0.3
    assert result.error.witness.y.tolist() == y


def fitted(**settings):
    X, y, group = sample(5, n=400)
    X = X.assign(sex=np.array(list("fmx"))[group], old=X["kind"] > 3)
    X.loc[:4, "sex"] = "rare"
    quick = {"sensitive_columns": ["sex"], "bound": 1.0, "max_epochs": 30, "random_state": 0}
    return ConstrainedNNClassifier(**quick | settings).fit(X, y), X, y


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("pos_label", [0, 1])
def test_groups_follow_the_models_attributes_references_and_smallest_size(pos_label):
    model, X, y = fitted(
        sensitive_columns=["sex", "old"],
        bound={"sex": 1.0, "old": 1.0},
        reference_group={"sex": "m", "old": True},
        min_group_size=20,
        pos_label=pos_label,
    )
    result = worst_case_mix(make_pipeline(model), X, y, columns=["kind", "decision"])
    ones, cell = np.ones(len(y)), (2 * X["kind"] + X["decision"]).to_numpy()
    gaps = []
    for name, reference in model.reference_group.items():
        ends = ranges(model.predict(X) == pos_label, ones, ones, cell, X[name], 1.5)
        gaps += [ends[reference][1] - ends[g][0] for g in ends if g not in (reference, "rare")]
    assert result.gap.upper == pytest.approx(max(gaps)) and max(gaps) > 0.1
    assert result.gap.empirical == pytest.approx(-fairness_scorer()(model, X, y))
    attained = fairness_scorer()(model, X, y, sample_weight=result.gap.witness.weight)
    assert result.gap.lower == pytest.approx(-attained)
    for words in ("gap for old", "than the reference “m”", "rare (5 rows)"):
        assert words in repr(result)
    assert worst_case_mix(model, X[["kind", "decision"]], y).gap is None


@pytest.mark.filterwarnings("ignore")
def test_overlapping_subgroups_are_refused_with_ways_out_that_work():
    model, X, y = fitted(sensitive_columns=["sex", "old"], subgroup_depth=2)
    with pytest.raises(ValueError, match="subgroup_depth"):
        worst_case_mix(model, X, y, sensitive_features=X[["sex", "old"]])
    assert "own gap is left out. subgroup_depth" in repr(worst_case_mix(model, X, y))
    assert worst_case_mix(model, X, y, constraint=None).gap is None
    assert worst_case_mix(model, X, y, by_attribute=True).gap.closed
    assert worst_case_mix(model, X, y, sensitive_features=X["old"]).gap.closed


def test_codes_that_the_model_reads_as_categories_are_not_banded_and_strata_are_noted():
    X, y, group = sample(6, n=600)
    X["kind"] = np.arange(600) % 30
    model = ConstrainedNNClassifier(bound=1.0, categorical_features=["kind"], max_epochs=5)
    model.set_params(random_state=0).fit(X, y, sensitive_features=group, control_features=y)
    result = worst_case_mix(model, X, y, sensitive_features=group, columns=["kind"])
    assert result.growing["kind"].str.fullmatch(r"kind \d+").all()
    assert "not the model's gap_" in result.notes[-1] and "each stratum" in result.notes[-1]
    same = worst_case_mix(model, X, y, sensitive_features=group, control_features=y)
    assert same.gap.empirical == pytest.approx(model.gap_) and "gap_" not in repr(same)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
@pytest.mark.parametrize("reference", [None, 1])
@pytest.mark.parametrize("columns", [None, ["kind"]])
def test_strata_and_small_or_missing_groups_match_a_linear_program(columns, reference):
    X, y, group = sample(11, n=300)
    said, stratum, ones = X["decision"].to_numpy(), np.arange(300) % 2, np.ones(300)
    group = np.select([np.arange(300) < 8, np.arange(300) < 14], [3, np.nan], group)
    cell, gaps = X["kind"].to_numpy() if columns else np.arange(300), []
    for at in (stratum == 0) & (group < 3), (stratum == 1) & (group < 3):
        ends = ranges(said[at], ones[at], ones[at], cell[at], group[at], 2)
        against = [ends[1][1] - ends[other][0] for other in (0, 2)]
        gaps.append(widest(ends) if reference is None else max(against))
    rows = {"sensitive_features": group, "control_features": stratum}
    options = {"missing_groups": "ignore", "min_group_size": 10, "reference_group": reference}
    options |= {"constraint": "demographic_parity", "pos_label": 1}
    gap = worst_case_mix(Log(), X, y, ratio=2, columns=columns, **rows, **options).gap
    assert gap.closed and gap.upper == pytest.approx(max(gaps))
    check_witness(gap.witness, ones, cell, np.nan_to_num(2 * group + stratum, nan=-1), 2)
    attained = fairness_gap(y, said, sample_weight=gap.witness.weight, **rows, **options)
    assert gap.lower == pytest.approx(attained)
    assert mix_scorer(2, columns=columns, **options)(Log(), X, y, **rows) == -gap.upper


def most(hits, alpha):
    """How high a ratio of 1.5 can take the upper confidence limit of a share."""
    limit = stats.beta.ppf(1 - alpha, hits.sum() + 1, (~hits).sum())
    return min(1.5 * limit, 1 - (1 - limit) / 1.5)


def test_confidence_shares_its_error_among_the_groups_of_all_strata():
    X, y, group = sample(7, n=900)
    said, group, stratum = X["decision"].to_numpy(), group > 0, np.arange(900) % 2
    rows = {"sensitive_features": group, "control_features": stratum}
    gaps = [
        most(said[(stratum == s) & (group == g)] == 1, 0.05 / 8)
        + most(said[(stratum == s) & (group != g)] == 0, 0.05 / 8)
        for s, g in itertools.product((0, 1), repeat=2)
    ]
    found = worst_case_mix(Log(), X, y, confidence=0.9, **rows)
    assert found.gap.upper == pytest.approx(max(gaps) - 1)


def test_confidence_is_the_bound_for_any_weights_at_exact_limits():
    X, y, group = sample(7, n=900)
    said, group = X["decision"].to_numpy(), group > 0
    options = {"sensitive_features": group, "columns": ["kind"]}
    result = worst_case_mix(Log(), X, y, confidence=0.9, **options)
    pairs = (group, ~group), (~group, group)
    gaps = [most(said[a] == 1, 0.05 / 4) + most(said[b] == 0, 0.05 / 4) - 1 for a, b in pairs]
    assert result.error.upper == pytest.approx(most(said != y, 0.05))
    assert result.gap.upper == pytest.approx(max(gaps))
    assert result.gap.sample_upper == worst_case_mix(Log(), X, y, **options).gap.upper
    assert "confidence 0.9" in repr(result)


@pytest.mark.parametrize("constraint", ["disparate_impact", "equalized_odds", "predictive_parity"])
def test_confidence_covers_the_population(constraint):
    X, y, group = sample(8, n=600)
    y = y * (np.arange(600) % 3 == 0)  # a rare label, whose rows can all grow
    options = {"constraint": constraint, "ratio": 1.5, "pos_label": 1}
    truth = worst_case_mix(Log(), X, y, sensitive_features=group > 0, **options)
    rng, missed, sample_missed = np.random.default_rng(0), 0, 0
    for rows in rng.integers(600, size=(40, 20_000)):
        options["sensitive_features"] = group[rows] > 0
        found = worst_case_mix(Log(), X.iloc[rows], y[rows], confidence=0.95, **options)
        missed += found.gap.upper < truth.gap.upper or found.error.upper < truth.error.upper
        sample_missed += found.gap.sample_upper < truth.gap.upper
    assert missed <= 4 and sample_missed > 4


class Signed(RateCriterion):
    name = "signed"
    rates = (Rate("balance", ((0, 1), (0, 1)), ((1, -1), (1, 1))),)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ratio": 0.5}, "ratio must be"),
        ({"ratio": np.inf}, "ratio must be"),
        ({"ratio": []}, "ratio is empty"),
        ({"confidence": 95}, "confidence must be"),
        ({"columns": ["age"]}, "columns names 'age'"),
        ({"columns": []}, "columns is empty"),
        ({"constraint": "wasserstein"}, "not exact for constraint='wasserstein'"),
        ({"constraint": Signed()}, "not exact for constraint='signed'"),
        ({"constraint": "loss_parity", "confidence": 0.9}, "confidence cannot .*loss_parity"),
        ({"confidence": 0.9, "sample_weight": np.arange(150)}, "equal weight"),
        ({"constraint": "error_parity", "sensitive_features": None}, "needs sensitive_features"),
        ({"sensitive_features": np.zeros(150)}, "undefined"),
        ({"sensitive_features": [0, 1]}, "inconsistent numbers"),
    ],
)
def test_what_it_cannot_answer_is_refused_by_name(options, message):
    X, y, group = sample(0)
    with pytest.raises(ValueError, match=message):
        worst_case_mix(
            LogisticRegression().fit(X, y), X, y, **{"sensitive_features": group} | options
        )


def test_an_unfitted_model_and_confidence_for_a_regressor_are_refused():
    X, y, _ = sample(0)
    with pytest.raises(NotFittedError):
        worst_case_mix(ConstrainedNNClassifier(sensitive_columns=["kind"]), X, y)
    with pytest.raises(ValueError, match="regressor"):
        worst_case_mix(LinearRegression().fit(X, y), X, y, confidence=0.9)


def test_the_scorers_give_the_same_figures_in_a_search():
    X, y, group = sample(9)
    scoring = {
        "error": mix_scorer(2, columns=["kind"]),
        "gap": pickle.loads(
            pickle.dumps(mix_scorer(2, columns=["kind"], constraint="error_parity"))
        ),
    }
    train, test = next(KFold(2).split(X))
    search = GridSearchCV(
        LogisticRegression(), {}, scoring=scoring, refit=False, cv=[(train, test)]
    )
    with sklearn.config_context(enable_metadata_routing=True):
        scores = search.fit(X, y, sensitive_features=group).cv_results_
    model = LogisticRegression().fit(X.iloc[train], y[train])
    options = {"sensitive_features": group[test], "columns": ["kind"], "constraint": "error_parity"}
    result = worst_case_mix(model, X.iloc[test], y[test], ratio=2, **options)
    assert scores["mean_test_error"] == pytest.approx([-result.error.upper])
    assert scores["mean_test_gap"] == pytest.approx([-result.gap.upper])
    with pytest.raises(ValueError, match="mix_scorer received no sensitive_features"):
        scoring["gap"](model, X, y)
    with pytest.warns(UndefinedMetricWarning):
        assert np.isnan(scoring["gap"](model, X, y, sensitive_features=np.zeros(len(y))))


def test_the_display_draws_the_figures_in_order_of_ratio():
    X, y, group = sample(10)
    options = {"sensitive_features": group, "confidence": 0.9}
    display = MixCurveDisplay.from_estimator(Log(), X, y, ratios=[2, 1, 1.5], **options)
    result = worst_case_mix(Log(), X, y, ratio=[1, 1.5, 2], **options)
    np.testing.assert_allclose(display.line_.get_ydata(), result.gap.lower)
    np.testing.assert_allclose(display.upper_line_.get_ydata(), result.gap.upper)
    assert display.ax_.get_ylabel() == "Worst-case demographic parity gap"
    np.testing.assert_allclose(display.plot(quantity="error").line_.get_ydata(), result.error.lower)
    with pytest.raises(ValueError, match="quantity"):
        display.plot(quantity="loss")
    plt.close("all")


def test_any_model_can_be_compared_as_a_fair_one_is_and_no_class_is_guessed(people):
    X, y, group = people
    groups, X = pd.DataFrame({"group": group, "old": X["age"] > 50}), X[["age", "hours"]]
    model = LogisticRegression().fit(X, y)
    rule = {"constraint": "disparate_impact", "reference_group": {"group": "b", "old": False}}
    robust, given = WDROBoundEstimator(model).fit(X, y), {"sensitive_features": groups, **rule}
    expected = fairness_gap(y, model.predict(X), pos_label=0, **given).max()
    for bound in (partial(worst_case_mix, model), robust.certify):
        assert bound(X, y, pos_label=0, **given).gap.empirical == pytest.approx(expected)
        with pytest.raises(ValueError, match="pos_label"):
            bound(X, y, **given)
        found = bound(X, y, sensitive_features=group, constraint="equal_opportunity")
        assert "takes 1 to be the positive" in repr(found)
    with pytest.raises(ValueError, match="by_attribute concerns the gap"):
        worst_case_mix(model, X, y, by_attribute=True)
