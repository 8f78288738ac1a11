import warnings

import lightgbm
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import skops.io
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

from skfairdro import ConstrainedNNClassifier
from skfairdro.inspection import FrontierDisplay
from skfairdro.model_selection import fairness_frontier, refit_without


def rows(n=800, seed=0):
    """``proxy`` explains most of the gap and ``mild`` the rest. ``against`` narrows it."""
    rng = np.random.default_rng(seed)
    group = rng.integers(2, size=n)
    X = rng.normal(size=(n, 4)) + (group[:, None] - 0.5) * [0, 0.7, -0.7, 2]
    y = (X.sum(axis=1) + rng.normal(size=n) > 0).astype(int)
    return pd.DataFrame(X, columns=["neutral", "mild", "against", "proxy"]), y, group


def net(**settings):
    quick = {"module": "mlp", "hidden_layer_sizes": (4,), "max_epochs": 2, "learning_rate": 0.1}
    return ConstrainedNNClassifier(
        **quick | {"cv": 2, "margin": None, "random_state": 0} | settings
    )


def search(model, X, y, group=None, **settings):
    settings = {"bounds": [0.3], "cv": 2, "drop": 2} | settings
    return fairness_frontier(model, X, y, sensitive_features=group, **settings)


@pytest.mark.parametrize("good", [0, 1])
def test_a_dropped_row_is_a_refit_by_hand_at_the_same_rate(good):
    X, y, group = rows()
    y = y if good else 1 - y

    def profit(model, X, y):
        return np.mean((model.predict(X) == good) * np.where(y == good, 1, -3))

    incumbent = LogisticRegression(C=1e9, tol=1e-9)
    model = net(estimator=incumbent, pos_label=good, reference_group=1)
    found = search(model, X, y, group, scoring={"profit": profit})
    assert found["dropped"].tolist() == [None, "proxy", "mild"]
    assert found.attrs["chosen_by"] == {"proxy": 1, "mild": 1}
    for point in found[1:].itertuples():
        before, now = np.zeros((2, len(y)), bool)
        for train, test in StratifiedKFold(2).split(X, y):
            before[test] = incumbent.fit(X.loc[train], y[train]).predict(X.loc[test]) == good
            fewer = X.drop(columns=point.dropped)
            scores = incumbent.fit(fewer.loc[train], y[train]).predict_proba(fewer.loc[test])
            now[test[np.argsort(-scores[:, good])[: before[test].sum()]]] = True
        repaid, gained, lost = y == good, now > before, now < before
        assert point.selection_rate == found.attrs["baseline"]["selection_rate"] == before.mean()
        assert point.gap == pytest.approx(now[group == 1].mean() - now[group == 0].mean())
        assert point.profit == pytest.approx(np.mean(now * np.where(repaid, 1, -3)))
        assert point[-5:] == pytest.approx(
            [
                (now != before).mean(),
                gained.mean(),
                lost.mean(),
                repaid[gained].mean(),
                repaid[lost].mean(),
            ]
        )
    display = FrontierDisplay(found).plot()
    assert display.ax_.get_ylabel() == "profit" and len(display.errorbar_.lines[0].get_xdata()) == 1
    marks = [mark.lines[0].get_xydata()[0] for mark in display.dropped_]
    np.testing.assert_array_equal(marks, found[["gap", "profit"]][1:])
    assert display.ax_.get_legend().get_texts()[2].get_text() == "incumbent without proxy"
    plt.close("all")


def test_the_test_rows_play_no_part_in_the_choice():
    X, y, group = rows()
    X.loc[200:, "neutral"] += 20 * group[200:]
    split = [(np.arange(200), np.arange(200, 800))]
    found = search(net(), X, y, group, baseline=LogisticRegression(), cv=split, drop=1)
    assert found["dropped"].tolist() == [None, "proxy"]


def test_steps_sensitive_columns_a_threshold_and_feature_groups_carry_over():
    X, y, group = rows()
    scale = StandardScaler().set_output(transform="pandas")
    fair = net(estimator=LogisticRegression(), sensitive_columns="sex", threshold=0.8)
    model, table = make_pipeline(scale, fair), X.assign(sex=group)
    found = search(model, table, y, drop=4, feature_groups={"both": ["mild", "proxy"]})
    assert found["dropped"].tolist() == [None, "both", "neutral", "against"]
    rate = found.attrs["baseline"]["selection_rate"]
    chosen = refit_without(model, table, y, ["mild", "proxy"], cv=2)
    assert rate < 0.45 and chosen.predict(table).mean() == pytest.approx(rate, abs=0.03)
    others = table.assign(mild=0.0, proxy=9.0, sex=1 - group)
    np.testing.assert_array_equal(chosen.predict_proba(table), chosen.predict_proba(others))


def boosting(**settings):
    return HistGradientBoostingClassifier(max_iter=8, random_state=0, **settings)


def encoded(model):
    steps = [(OneHotEncoder(sparse_output=False), ["area"]), ("passthrough", ["neutral", "mild"])]
    return make_pipeline(make_column_transformer(*steps), model)


@pytest.mark.parametrize("column", ["area", "neutral"])
@pytest.mark.parametrize(
    "incumbent",
    [
        boosting(monotonic_cst=[0, 0, -1], categorical_features=[0]),
        encoded(boosting(monotonic_cst=[0, 0, 0, 0, -1])),
    ],
    ids=["bare", "one-hot"],
)
def test_positions_and_names_keep_their_meaning(incumbent, column):
    X, y, _ = rows()
    X = pd.cut(X["proxy"], 3, labels=[*"abc"]).to_frame("area").join(X[["neutral", "mild"]])
    saved = skops.io.dumps(refit_without(incumbent, X, y, column, cv=2))
    model = skops.io.loads(saved, trusted=skops.io.get_untrusted_types(data=saved))
    scores = model.predict_proba(X)[:, 1]
    for name in ("area", "neutral"):
        shuffled = X.assign(**{name: X[name].array[::-1]})
        assert np.array_equal(model.predict_proba(shuffled)[:, 1], scores) == (name == column)
    # The labels rise with this column, so only the constraint keeps the score from rising.
    assert (model.predict_proba(X.assign(mild=X["mild"] + 1))[:, 1] <= scores).all()


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array, pl.from_pandas])
def test_any_container_gives_the_same_model(container):
    X, y, _ = rows()
    options = {"selection_rate": 0.3, "pos_label": 0, "cv": 2}
    expected = refit_without(LogisticRegression(), X, y, "proxy", **options).predict(X)
    model = refit_without(LogisticRegression(), container(X), y, 3, **options)
    np.testing.assert_array_equal(model.predict(container(X)), expected)


def test_a_model_that_memorises_keeps_its_rate_on_new_rows():
    (X, y, _), new = rows(), rows(4000, seed=1)[0]
    tree = DecisionTreeClassifier(min_samples_leaf=8, max_features=2, random_state=0)
    model = refit_without(tree, X, y, "proxy", selection_rate=0.3)
    assert model.predict(new).mean() == pytest.approx(0.3, abs=0.05)
    np.testing.assert_array_equal(clone(model).fit(X, y).predict(new), model.predict(new))


def test_what_cannot_be_dropped_is_named():
    X, y, group = rows(100)
    frozen = FrozenEstimator(LogisticRegression().fit(X, y))
    booster = lightgbm.train({"objective": "binary", "verbose": -1}, lightgbm.Dataset(X, y), 2)
    for model, settings, message in [
        (net(estimator=booster), {}, r"drop .* frozen incumbent \(Booster\)"),
        (net(), {"baseline": FrozenEstimator(booster)}, r"frozen incumbent \(Booster\)"),
        (net(), {"baseline": make_pipeline("passthrough", booster)}, r"incumbent \(Booster\)"),
        (net(estimator=frozen), {}, r"drop .* frozen incumbent \(LogisticRegression\)"),
        (net(), {}, "drop refits an incumbent, and there is none"),
        (net(estimator=LogisticRegression()), {"drop": 5}, "drop=5 needs at least 5 columns"),
        (net(), {"drop": ["proxy"]}, "drop must be an integer"),
        (net(), {"drop": 0, "feature_groups": {"a": ["mild"]}}, "Set drop too"),
    ]:
        with pytest.raises(ValueError, match=message):
            search(model, X, y, group, **settings)
    with pytest.raises(TypeError, match="not a frozen one"):
        refit_without(frozen, X, y, "proxy")
    with pytest.raises(ValueError, match="columns names 'age'"):
        refit_without(LogisticRegression(), X, y, "age")


def test_the_folds_warn_once_of_too_few_rows_for_each_bound():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        search(net(margin="auto"), *rows(301), bounds=[0.01, 0.02], cv=3, drop=0)
    for bound in (0.01, 0.02):
        found = [each for each in caught if f"cannot support bound={bound}" in str(each.message)]
        assert len(found) == 1 and found[0].filename == __file__


class Stopping(LogisticRegression):
    """Needs other rows with its own inputs, and a ``copy`` of the labels that is cut alike."""

    def fit(self, X, y, eval_set, copy):
        assert eval_set[0][0].shape[1] == X.shape[1] and np.array_equal(copy, y)
        return super().fit(X, y)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("role", ["corrected", "baseline"])
def test_params_reach_every_fit_of_the_incumbent(role, routing):
    (X, y, group), (other, labels, _) = rows(), rows(50, seed=1)
    X, other = X.assign(sex=group), other.assign(sex=0)
    params = {"eval_set": [(other, labels)], "copy": y}

    def found(incumbent, **given):
        if role == "baseline":
            return search(net(sensitive_columns="sex"), X, y, baseline=incumbent, **given)
        model = net(estimator=incumbent, sensitive_columns="sex", threshold=0.4)
        refitted = refit_without(model, X, y, "proxy", cv=2, **given)
        return search(model, X, y, **given).assign(score=refitted.score(X, y))

    expected, incumbent = found(LogisticRegression()), Stopping()
    with config_context(enable_metadata_routing=routing):
        if routing:
            incumbent.set_fit_request(eval_set=True, copy=True)
        pd.testing.assert_frame_equal(found(incumbent, params=params), expected)


def test_rows_that_are_encoded_already_still_suit_a_refit():
    X, y, _ = rows()
    X["proxy"] = np.where(X["proxy"] > 0, "high", "low")
    steps = make_column_transformer((OneHotEncoder(), ["proxy"]), remainder="passthrough")
    params = {"stopping__eval_set": [(steps.fit_transform(X)[:50], y[:50])], "stopping__copy": y}
    model = refit_without(make_pipeline(steps, Stopping()), X, y, "proxy", cv=2, params=params)
    assert np.array_equal(model.predict_proba(X), model.predict_proba(X.assign(proxy="low")))


def test_params_without_an_incumbent_to_fit_are_refused():
    X, y, group = rows()
    frozen = net(estimator=FrozenEstimator(LogisticRegression().fit(X, y)))
    with pytest.raises(ValueError, match="params is for the fit of an incumbent"):
        search(frozen, X, y, group, drop=0, params={"copy": y})
