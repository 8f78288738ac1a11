"""The prover of trees against the real models: by brute force, and on both sides of each cut."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from domains import points_of, prover_of, random_boxes, random_directions, view_of
from scipy import sparse
from scipy.special import expit
from sklearn import ensemble, tree
from sklearn import preprocessing as pre
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

from skfairdro._verify import Uncertifiable, read_ensemble
from skfairdro._verify.boxes.boxes import Boxes, halves, is_empty, nearest, whole_domain
from skfairdro._verify.boxes.trees import BitSets, Descent, TreeProver
from skfairdro._verify.trees.grid import Crossings

lightgbm = pytest.importorskip("lightgbm")
xgboost = pytest.importorskip("xgboost")

NUMBERS, DOMAIN = ["a", "count", "fixed"], {"feature_scale": {"a": 1, "count": 1}}
WITH_LEVELS = DOMAIN | {"category_cost": {"job": 1}}


def table(seed=0, missing=True, n=300):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "a": rng.normal(size=n).round(1) * 1.1,
            "job": pd.Categorical(rng.choice(list("pqrstu"), n), categories=list("uqpsrt")),
            "count": rng.poisson(1.5, n) - 1,
            "fixed": rng.normal(size=n),
            "town": pd.Categorical(rng.choice([7, 3, 40], n)),
        }
    )
    score = X.a * (1 + X.fixed) + X["count"] / 2 + 2 * X.job.isin(["q", "t"]) + (X.town == 3)
    if missing:
        for name in ("a", "job", "fixed"):
            X.loc[gone := rng.random(n) < 0.12, name] = np.nan
            score[gone] += 1.5
    return X, (score + rng.normal(size=n) / 2).to_numpy()


def target(score, kind):
    if kind == "regression":
        return np.exp(score / 4)
    return np.digitize(score, np.quantile(score, [0.5] if kind == "binary" else [0.3, 0.6]))


def lgb(kind="binary", **options):
    make = lightgbm.LGBMRegressor if kind == "regression" else lightgbm.LGBMClassifier
    small = {"n_estimators": 5, "num_leaves": 6, "min_child_samples": 5, "min_data_per_group": 5}
    return make(**small | {"learning_rate": 0.5, "n_jobs": 1, "verbose": -1} | options)


def xgb(kind="binary", **options):
    make = xgboost.XGBRegressor if kind == "regression" else xgboost.XGBClassifier
    return make(**{"n_estimators": 5, "max_depth": 3, "enable_categorical": True} | options)


def scikit(name, **settings):
    def make(kind="binary", **options):
        full = name + ("Regressor" if kind == "regression" else "Classifier")
        kind = getattr(ensemble, full, None) or getattr(tree, full)
        return kind(**settings | options, random_state=0)

    return make


hist = scikit("HistGradientBoosting", max_iter=5, min_samples_leaf=5, max_leaf_nodes=6)
boosting = scikit("GradientBoosting", n_estimators=5, learning_rate=0.5)
forest = scikit("RandomForest", n_estimators=4)
NATIVE = {"lightgbm": lgb, "xgboost": xgb, "histograms": hist}
OTHERS = {
    "boosting": boosting,
    "forest": forest,
    "extra": scikit("ExtraTrees", n_estimators=3, max_depth=5),
    "tree": scikit("DecisionTree"),
}


def encoded(model, encoder=None, scaler=None, **options):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), scaler or pre.StandardScaler())
    encoder = encoder or pre.OneHotEncoder()
    steps = make_column_transformer((encoder, ["job", "town"]), (numbers, NUMBERS), **options)
    return make_pipeline(steps, model)


def beside_cuts(prover, rows, rng):
    """Allowed points with each cell on a cut or just past it, or else with some row's value."""
    points = prover.points
    values = points.own[rng.integers(len(points), size=len(rows))]
    for j, cuts in enumerate(prover.grid.cuts):
        cuts = np.append(cuts[np.abs(cuts) < 1e30], 0)
        near = np.concatenate([cuts, np.nextafter(cuts, np.inf), cuts.astype(np.float32)])
        values[:, j] = np.where(
            rng.random(len(rows)) < 0.8, rng.choice(near, len(rows)), values[:, j]
        )
    whole, values = whole_domain(points, rows), np.nan_to_num(values)
    values = values.clip(whole.low, whole.high)
    ends = points.at_least(rows, values), points.at_most(rows, values)
    return np.where(rng.random(values.shape) < 0.5, *ends)


def check(model, X, response="probability", seed=0, **domain):
    """Single points are exact, no point beats its box, and splitting ends at the maximum."""
    regression, rng = not is_classifier(model), np.random.default_rng(seed)
    prover, black_box = prover_of(model, X, regression, response, **domain)
    assert prover.reason is None
    assert prover.steps
    points = prover.points

    def real(rows, values, directions):
        return (black_box.scores(points.write(rows, values)) * directions).sum(axis=1)

    squash = expit if black_box.method == "predict_proba" else np.asarray
    rows = rng.integers(len(points), size=1500)
    values, directions = (
        beside_cuts(prover, rows, rng),
        random_directions(black_box, points, 1500, rng),
    )
    found, exact = (
        prover.bound(Boxes(rows, values, values), directions),
        real(rows, values, directions),
    )
    once = np.ones(len(rows), bool) if found.twofold is None else ~found.twofold
    assert found.constant[once].all() and once.mean() > 0.5
    assert (found.upper >= exact).all()
    assert np.ptp(exact) > 0.1
    np.testing.assert_allclose(squash(found.upper[once]), squash(exact[once]), atol=2e-5)

    boxes, directions = random_boxes(points, 30, rng), random_directions(black_box, points, 30, rng)
    whole = whole_domain(points, boxes.rows)
    boxes.low[:2], boxes.high[:2] = whole.low[:2], whole.high[:2]
    owner = np.arange(30).repeat(100)
    values = beside_cuts(prover, boxes.rows[owner], rng).clip(boxes.low[owner], boxes.high[owner])
    sampled = real(boxes.rows[owner], values, directions[owner]).reshape(30, -1).max(axis=1)
    first = prover.bound(boxes, directions)
    assert (first.upper >= sampled).all()
    assert not first.constant.all()

    owner, cells, best = np.arange(30), [], np.full(30, -np.inf)
    while len(owner):
        found = prover.bound(boxes, directions[owner])
        done = found.constant
        cells.append([owner[done], *boxes.take(done), found.upper[done]])
        parts = halves(points, boxes.take(~done), found.column[~done], found.cut[~done])
        owner = owner[~done]
        if found.twofold is not None:  # no cut parts a stored 0 from an absent cell
            stuck = found.twofold[~done] & (is_empty(parts[0]) | is_empty(parts[1]))
            np.maximum.at(best, owner[stuck], found.upper[~done][stuck])
            owner, parts = owner[~stuck], [part.take(~stuck) for part in parts]
        boxes, owner = Boxes(*map(np.concatenate, zip(*parts, strict=True))), np.tile(owner, 2)
        assert not is_empty(boxes).any()
    owner, *cells, upper = map(np.concatenate, zip(*cells, strict=True))
    cells = Boxes(*cells)
    near = nearest(points, cells)
    attained = real(cells.rows, near, directions[owner])
    other = beside_cuts(prover, cells.rows, rng).clip(cells.low, cells.high)
    np.testing.assert_array_equal(real(cells.rows, other, directions[owner]), attained)
    np.testing.assert_allclose(squash(upper), squash(attained), atol=2e-5)
    assert (first.upper[owner] >= attained).all()
    np.maximum.at(best, owner, attained)
    assert (best >= sampled).all()
    return prover


KINDS = ["binary", "multiclass", "regression"]


@pytest.mark.parametrize(("name", "kind"), list(itertools.product(NATIVE, KINDS)))
def test_native_categories_and_missing_cells(name, kind):
    X, score = table(KINDS.index(kind))
    model = NATIVE[name](kind).fit(X, target(score, kind))
    X = X.assign(job=X.job.cat.reorder_categories(list("pqrstu")))
    prover = check(model, X, **WITH_LEVELS)
    assert isinstance(prover.engine, BitSets)
    assert (prover.nodes.tests.group >= 0).any()


@pytest.mark.parametrize(("name", "kind"), list(itertools.product(OTHERS, KINDS)))
def test_scikit_learn_in_a_pipeline(name, kind):
    X, score = table(KINDS.index(kind))
    model = encoded(OTHERS[name](kind)).fit(X, target(score, kind))
    check(model, X, **WITH_LEVELS, feature_range="observed" if kind == "binary" else None)


@pytest.mark.parametrize("make", [lgb, hist, boosting])
@pytest.mark.parametrize("kind", KINDS[:2])
def test_margins(make, kind):
    X, score = table(missing=False)
    check(make(kind).fit(X[NUMBERS], target(score, kind)), X[NUMBERS], "margin", **DOMAIN)


VARIANTS = {
    "forest with missing cells": ("binary", forest()),
    "lightgbm zero_as_missing": ("binary", lgb(zero_as_missing=True)),
    "lightgbm use_missing": ("binary", lgb(use_missing=False)),
    "lightgbm sigmoid": ("binary", lgb(sigmoid=0.71234567)),
    "lightgbm dart": ("binary", lgb(boosting_type="dart", drop_rate=0.5)),
    "lightgbm forest": ("binary", lgb(boosting_type="rf", subsample=0.6, subsample_freq=1)),
    "lightgbm 64 leaves": ("binary", lgb(num_leaves=64, min_child_samples=1, n_estimators=2)),
    "lightgbm poisson": ("regression", lgb("regression", objective="poisson")),
    "lightgbm clipped": ("multiclass", lgb("multiclass", learning_rate=12, n_estimators=2)),
    "lightgbm saturated": ("binary", lgb(learning_rate=12, n_estimators=2)),
    "xgboost missing=0": ("binary", xgb(missing=0)),
    "xgboost missing=1.1": ("binary", xgb(missing=1.1)),
    "xgboost pruned": ("binary", xgb(tree_method="exact", gamma=4, enable_categorical=False)),
    "xgboost forest": ("binary", xgboost.XGBRFClassifier(n_estimators=3, max_depth=3)),
    "xgboost softmax": ("multiclass", xgb(objective="multi:softmax", base_score=0.2)),
    "xgboost gamma": ("regression", xgb("regression", objective="reg:gamma")),
    "xgboost saturated": ("binary", xgb(learning_rate=8, n_estimators=2)),
    "histograms gamma": ("regression", hist("regression", loss="gamma")),
    "histograms stopped": ("binary", hist(early_stopping=True, n_iter_no_change=1, tol=0.04)),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_options_of_each_library(name):
    (kind, model), (X, score) = VARIANTS[name], table(3)
    check(clone(model).fit(X[NUMBERS], target(score, kind)), X[NUMBERS], **DOMAIN)


@pytest.mark.parametrize("options", [{"loss": "exponential"}, {"init": "zero"}])
@pytest.mark.parametrize("response", ["probability", "margin"])
def test_options_of_gradient_boosting(options, response):
    X, score = table(missing=False)
    model = boosting(**options).fit(X[NUMBERS], score > 1.5)
    check(model, X[NUMBERS], response, **DOMAIN)


def test_early_stopping_leaves_out_the_last_trees():
    X, score = table()
    train, held = (X[:150], score[:150] > 1), (X[150:], score[150:] > 1)
    model = xgb(n_estimators=40, learning_rate=1, early_stopping_rounds=3)
    model.fit(*train, eval_set=[held], verbose=False)
    assert len(check(model, X, **DOMAIN).nodes.roots) < model.get_booster().num_boosted_rounds()


@pytest.mark.parametrize("make", [lgb, xgb])
@pytest.mark.parametrize(
    "steps",
    [
        {"sparse_threshold": 1.0, "scaler": pre.MaxAbsScaler()},
        {"encoder": pre.OrdinalEncoder(), "scaler": pre.MinMaxScaler()},
        {"encoder": pre.TargetEncoder(), "scaler": pre.RobustScaler()},
    ],
)
def test_steps_before_boosting(make, steps):
    X, score = table(4)
    check(encoded(make(), **steps).fit(X, score > 1), X, **WITH_LEVELS)


def test_a_step_that_reverses_a_column():
    X, score = table()
    model = encoded(lgb()).set_params(columntransformer__transformer_weights={"pipeline": -3.0})
    check(model.fit(X, score > 1), X, **WITH_LEVELS)


CONTAINERS = {
    "float32": lambda X: X.astype(np.float32),
    "large integers": lambda X: (X * 10).round().to_numpy(np.int64) * 3 + 2**25,
    "sparse": lambda X: sparse.csr_matrix(X.to_numpy()),
    "polars": pl.from_pandas,
    "nullable": lambda X: X.convert_dtypes(),
}


@pytest.mark.parametrize("make", [lgb, xgb, lambda: make_pipeline(pre.MaxAbsScaler(), boosting())])
@pytest.mark.parametrize("container", CONTAINERS)
def test_containers(make, container):
    X, score = table(missing=False)
    X = CONTAINERS[container](X[NUMBERS])
    scale = dict.fromkeys(list(getattr(X, "columns", [0, 1]))[:2], 1)
    check(make().fit(X, score > 1), X, feature_scale=scale, feature_range="observed")


@pytest.mark.parametrize("container", [np.array, pd.DataFrame, sparse.csr_matrix, pl.DataFrame])
def test_lightgbm_at_its_threshold_for_zero(container):
    X = np.repeat([-1.0, 0, 1], 50)[:, None]
    model, X = lgb().fit(X, X[:, 0] != 0), container(X)
    prover, black_box = prover_of(model, X)
    zero = float(np.float32(1e-35))
    values = np.outer([-1, 1], [*np.nextafter(zero, [0, 1]), zero]).reshape(-1, 1)
    rows = np.zeros(6, dtype=int)
    upper = prover.bound(Boxes(rows, values, values), np.tile([-1.0, 1], (6, 1))).upper
    np.testing.assert_allclose(upper, black_box.scores(prover.points.write(rows, values))[:, 1])


def test_categories_that_are_coded_as_integers():
    X, score = table()
    X = X.assign(job=X.job.cat.codes * 13, town=X.town.astype(int))  # a missing job is negative
    model = lgb().fit(X, score > 1, categorical_feature=["job", "town"])
    check(model, X, **DOMAIN)
    assert "'job' as codes of categories" in prover_of(model, X)[0].reason
    check(hist(categorical_features=["job", "town"]).fit(X, score > 1), X, **WITH_LEVELS)


def test_a_level_that_the_model_has_not_seen():
    X, score = table()
    seen = X.job != "t"
    for make in (lgb, hist):
        model = make().fit(
            X[seen].assign(job=X.job[seen].cat.remove_unused_categories()), score[seen] > 1
        )
        check(model, X, **WITH_LEVELS)


def test_trees_without_a_split():
    X, score = table()
    for model in (lgb(min_child_samples=200), xgb(gamma=1e6), hist(min_samples_leaf=200)):
        prover, black_box = prover_of(model.fit(X, score > 0), X, **WITH_LEVELS)
        found = prover.bound(whole_domain(prover.points, np.arange(3)), np.tile([-1.0, 1], (3, 1)))
        assert found.constant.all()
        np.testing.assert_allclose(found.upper, black_box.scores(X[:3])[:, 1], atol=1e-5)


def test_a_tied_forest_is_never_proved_to_lead():
    X, score = table(missing=False)
    model, rows = forest().fit(X[:100][NUMBERS], score[:100] > 1), np.arange(len(X))
    prover, _ = prover_of(model, X[NUMBERS], **DOMAIN)
    tied, own = model.predict_proba(X[NUMBERS])[:, 0] == 0.5, prover.points.own
    assert tied.any()
    for direction in ([1.0, -1], [-1.0, 1]):
        upper = prover.bound(Boxes(rows, own, own), np.tile(direction, (len(X), 1))).upper
        assert (upper[tied] > 0).all()


def test_bit_sets_agree_with_the_descent_which_may_stop_early():
    (X, score), rng = table(), np.random.default_rng(0)
    prover, _ = prover_of(lgb(n_estimators=10).fit(X, score > 1), X, **WITH_LEVELS)
    boxes, nodes, grid = random_boxes(prover.points, 500, rng), prover.nodes, prover.grid
    own, ends = prover.points.own[boxes.rows], (grid.bins(boxes.low), grid.bins(boxes.high))
    rows = prover.features.at(boxes.rows, own), np.isnan(own)
    engines = BitSets(nodes, grid), Descent(nodes, grid), Descent(nodes, grid, most_forks=1)
    masked, walked, hurried = (np.array(e.reach(e.state(*rows), *ends)) for e in engines)
    np.testing.assert_array_equal(masked, walked)
    assert (hurried[0] <= walked[0]).all() and (walked[1] <= hurried[1]).all()
    assert (hurried != walked).any()


def test_trees_with_more_leaves_than_a_word_are_walked():
    X, score = table()
    model = encoded(OTHERS["tree"]("regression")).fit(X, score)
    assert isinstance(check(model, X, **WITH_LEVELS).engine, Descent)


def test_crossings_are_exact_however_bad_the_guess():
    rng = np.random.default_rng(0)
    truth = np.append(rng.normal(size=57) * 10.0 ** rng.integers(-300, 8, 57), [0, -2e9, 2e9])
    kind, far = np.arange(60) % 3, np.full(60, 1e9)
    guess = np.where(rng.random(60) < 0.5, truth, rng.normal(size=60))
    crossings = Crossings(-far, far, kind == 1, np.where(kind == 2, 4, 8), guess, np.abs(guess))
    cuts = crossings.solve(lambda index, values: values <= truth[index])
    single = truth.astype(np.float32)
    single = np.where(single > truth, single, np.nextafter(single, np.inf))
    beyond = np.choose(kind, [np.nextafter(truth, np.inf), np.floor(truth) + 1, single])
    np.testing.assert_array_equal(np.nextafter(cuts, np.inf)[:-2], beyond[:-2])
    assert cuts[-2:].tolist() == [-np.inf, np.inf]


class Mine(ensemble.RandomForestRegressor):
    pass


def squared(y, predicted):
    return predicted - y, np.ones(len(y))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Mine(2), "subclass of RandomForestRegressor"),
        (boosting("regression", init=LinearRegression()), "LinearRegression, given as init"),
        (lgb("regression", linear_tree=True), "linear_tree"),
        (lgb("regression", objective=squared), "objective of its own"),
        (lgb("regression", reg_sqrt=True), "'regression sqrt'"),
        (lgb("regression", pred_early_stop=True), "pred_early_stop"),
        (xgb("regression", booster="dart", rate_drop=0.5), "'dart'"),
        (xgb("regression", objective=squared), "objective of its own"),
        (xgb("regression", objective="binary:hinge"), "'binary:hinge'"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(model, cause):
    X, score = table(missing=False)
    model = clone(model).fit(X[NUMBERS], (score > 1) * 1.0)
    reason = prover_of(model, X[NUMBERS], regression=True)[0].reason
    assert reason.startswith(type(model).__name__)
    assert cause in reason


def test_too_many_nodes_are_refused():
    X = np.random.default_rng(0).normal(size=(3000, 1))
    model = forest("regression", n_estimators=1).fit(X, X[:, 0])
    view = view_of(model, X[:9], regression=True)
    with pytest.raises(Uncertifiable, match="past the limit of 10,000,000"):
        many = replace(view.reading, trees=view.reading.trees * 3000)
        TreeProver(view.opened, many, points_of(model, X[:9]))
    model.estimators_ *= 3000
    with pytest.raises(Uncertifiable, match="past the limit of 10,000,000"):
        read_ensemble(model, X[:2], False)
