from itertools import permutations

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from skfairdro import ConstrainedNNClassifier, audit
from skfairdro._shapley import rows as shapley_rows
from skfairdro.inspection import (
    GapContributionsDisplay,
    ReasonsDisplay,
    contributions,
    gap_contributions,
    reason_codes,
)

GROUPS = {"History": ["late", "debt"], "Work": ["job", "income"]}
PLAYERS = {"home": ["home"], "Work": GROUPS["Work"], "sex": ["sex"], "History": GROUPS["History"]}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


class Formula:
    classes_ = np.array([0, 1])

    def __init__(self, function):
        self.decision_function = function


def merit(X):
    own, nurse = X["home"] == "own", X["job"] == "nurse"
    return (
        (X.income - 50) / 10 * (1 + own) - X.debt.fillna(1) * X.late * (2 - own) + nurse * X.late
    ).to_numpy()


def loans(n=300):
    rng = np.random.default_rng(0)
    sex = rng.choice(["f", "m"], n, p=[0.4, 0.6])
    X = pd.DataFrame(
        {
            "home": pd.Categorical(rng.choice(["own", "rent", None], n)),
            "income": rng.normal(47, 10, n) + 6 * (sex == "m"),
            "sex": sex,
            "debt": np.where(rng.random(n) < 0.2, np.nan, rng.normal(size=n)),
            "job": rng.choice(["clerk", "head_nurse", "nurse"], n),
            "late": rng.integers(0, 4, n),
        }
    )
    return X, (merit(X) + rng.normal(size=n) > 0).astype(int)


def brute_force(score, X, reference):
    """Each player's mean effect over every order of the players and every reference row."""
    rows = X.iloc[np.repeat(np.arange(len(X)), len(reference))].reset_index(drop=True)
    others, worth = pd.concat([reference] * len(X), ignore_index=True), {}
    orders, values = list(permutations(PLAYERS)), dict.fromkeys(PLAYERS, 0)
    for order in orders:
        sets = [frozenset(order[:k]) for k in range(len(order) + 1)]
        for kept in set(sets) - worth.keys():
            mixed = others.assign(**{name: rows[name] for p in kept for name in PLAYERS[p]})
            worth[kept] = score(mixed).reshape(len(X), -1).mean(axis=1)
        for player, before, after in zip(order, sets, sets[1:], strict=False):
            values[player] += (worth[after] - worth[before]) / len(orders)
    return pd.DataFrame(values, X.index)


@pytest.fixture(params=["any model", "mlp", "curves"])
def model(request, monkeypatch):
    if request.param == "any model":
        return Formula(merit)
    monkeypatch.setattr(shapley_rows, "ModelGame", lambda *_: pytest.fail("the slow path"))
    options = {"hidden_layer_sizes": (8,), "max_epochs": 8, "learning_rate": 0.05, "margin": None}
    net = ConstrainedNNClassifier(
        bound=0.9, module=request.param, sensitive_columns="sex", random_state=0, **options
    )
    return net.fit(*loans())


def test_groups_are_the_players_of_every_game(model):
    X, _ = loans(4500)
    for reference, tolerance in [(X[10:50], 1e-9), (X, 0.08)]:
        found = contributions(model, X[:2], reference=reference, feature_groups=GROUPS)
        exact = brute_force(model.decision_function, X[:2], reference)
        pd.testing.assert_frame_equal(found, exact, rtol=0, atol=tolerance)
        np.testing.assert_allclose(found.sum(axis=1), exact.sum(axis=1))
    women, men = (X[:150][X["sex"][:150] == sex] for sex in "fm")
    exact = brute_force(model.decision_function, women, men).mean()
    found = gap_contributions(
        model, X[:150], sensitive_features=X["sex"][:150], feature_groups=GROUPS
    )
    assert found.index.tolist() == ["f"] and found.attrs["reference_group"] == "m"
    np.testing.assert_allclose(found.loc["f"], exact, atol=0.02)
    assert found.loc["f"].sum() == pytest.approx(exact.sum(), abs=1e-12)
    assert found.loc["f", "sex"] == 0


def test_a_group_is_not_the_sum_of_its_columns_values():
    product, ones, zeros = Formula(lambda X: X.prod(axis=1)), np.ones((1, 3)), np.zeros((1, 3))
    found = contributions(product, ones, reference=zeros, feature_groups={"pair": [0, 2]})
    assert found.iloc[0].to_dict() == {"pair": 0.5, 1: 0.5}


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"a": ["late", "wage"]}, r"feature_groups\['a'\] names 'wage'"),
        ({"a": ["late"], "b": ["debt", "late"]}, "'late' in both 'a' and 'b'"),
        ({"debt": ["late"]}, "a group 'debt', and X has a column"),
        ({"a": []}, "is empty"),
        (["late"], "feature_groups must be a dict"),
    ],
)
def test_bad_groups_are_named(groups, message):
    X, model = loans(40)[0], Formula(merit)
    with pytest.raises(ValueError, match=message):
        reason_codes(model, X, reference=X, pos_label=1, feature_groups=groups)
    with pytest.raises(ValueError, match=message):
        audit(model, X, sensitive_features=X["sex"], feature_groups=groups)


@pytest.mark.parametrize("drop_first", [False, True])
def test_a_notice_names_no_level_that_the_person_lacks(drop_first):
    raw, y = loans()
    X = pd.get_dummies(raw[["income", "late", "job"]], drop_first=drop_first)
    model = LogisticRegression().fit(X, y)
    given = {"reference": X[:40], "pos_label": 1}
    for rows in (X, X.astype(float)):
        notices = reason_codes(model, rows[:30], reference=rows[:40], pos_label=1).stack().dropna()
        named = notices[notices.str.contains("job_")]
        assert "not job_nurse" in set(named)
        for (row, _), reason in named.items():
            assert X[reason.removeprefix("not ")][row] != reason.startswith("not ")
    report = audit(model, X, y, max_explained_rows=60, **given)
    assert "job_nurse" not in report.reasons.index.get_level_values("reason")
    jobs = [name for name in X if name.startswith("job")]
    given["feature_groups"] = {"Job": jobs, "Means": ["income", "late"]}
    assert set(reason_codes(model, X[:8], **given).to_numpy().flat) == {"Job", "Means", None}
    for row, job in raw["job"].drop_duplicates().items():
        ax = ReasonsDisplay.from_estimator(model, X.loc[[row]], **given).ax_
        work, means = sorted(label.get_text() for label in ax.get_yticklabels())
        assert work == ("Job" if drop_first and job == "clerk" else f"Job = {job}")
        assert means.startswith("Means\n(") and f"late = {raw['late'][row]}" in means
    report = audit(model, X, y, sensitive_features=raw["sex"], max_explained_rows=20, **given)
    assert {*report.reasons.index.get_level_values("reason")} <= {"Job", "Means"}


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array, pl.DataFrame])
def test_an_additive_gap_is_each_weight_times_the_difference_in_means(container):
    rng = np.random.default_rng(0)
    group, weight, slopes = rng.choice([*"abc"], 900), rng.integers(4, size=900), [1, -2, 0]
    X = rng.normal(size=(900, 3)) + (group == "a")[:, None]
    model = Formula(lambda X: (X if sparse.issparse(X) else np.asarray(X)) @ slopes)
    found = gap_contributions(
        model, container(X), sensitive_features=group, reference_group="b", sample_weight=weight
    )
    means = pd.DataFrame(X.repeat(weight, axis=0)).groupby(group.repeat(weight)).mean()
    np.testing.assert_allclose(found, (means - means.loc["b"]).drop("b") * slopes, atol=1e-12)


def test_a_large_table_is_sampled_and_still_sums_to_the_difference():
    rng, asked = np.random.default_rng(0), []
    old = rng.random(100_000) < 0.3
    X = rng.normal(size=(100_000, 16)) + old[:, None] * np.arange(16) / 16
    model = Formula(lambda X: asked.append(len(X)) or X.sum(axis=1))
    found = gap_contributions(model, X, sensitive_features=old).loc[True]
    exact = X[old].mean(axis=0) - X[~old].mean(axis=0)
    assert sum(asked) < 1.2e6 and found.sum() == pytest.approx(exact.sum(), abs=1e-12)
    np.testing.assert_allclose(found, exact, atol=0.02)


def test_attributes_and_strata_each_have_their_rows_and_their_bars():
    X, _ = loans()
    model, scores = Formula(merit), pd.Series(merit(X))
    references = {"sex": "f", "job": "nurse"}
    found = gap_contributions(
        model, X, sensitive_features=X[["sex", "job"]], reference_group=references
    )
    assert found.index.tolist() == [("sex", "m"), ("job", "clerk"), ("job", "head_nurse")]
    display = GapContributionsDisplay(found).plot(top=2)
    legend = display.ax_.get_legend().get_texts()
    for (name, group), bars, text in zip(found.index, display.bars_, legend, strict=True):
        means = scores.groupby(X[name]).mean()
        assert bars.datavalues.sum() == pytest.approx(means[group] - means[references[name]])
        assert text.get_text().startswith(f"{name}, {group} against {references[name]}")
    within = gap_contributions(model, X, sensitive_features=X["sex"], control_features=X["job"])
    means = scores.groupby([X["job"], X["sex"]]).mean().unstack()
    np.testing.assert_allclose(within.sum(axis=1), means["f"] - means["m"])
    assert (within["job"] == 0).all() and within.attrs["reference_group"] == "m"
    with pytest.raises(ValueError, match="no two groups"):
        gap_contributions(model, X, sensitive_features=np.ones(len(X)))
