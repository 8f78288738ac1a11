"""Every reader on both kinds of region: no point beats a bound, by the model's own answers."""

import math
from functools import partial

import numpy as np
import pandas as pd
import pytest
import skorch
import torch
from domains import points_in, prover_of, random_boxes, random_directions, view_of
from lightgbm import LGBMClassifier
from scipy import sparse as sp
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
)
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier, SGDClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    StandardScaler,
    TargetEncoder,
)
from torch import nn
from xgboost import XGBRegressor

from skfairdro import ConstrainedNNClassifier, ConstrainedNNRegressor, WDROBoundEstimator
from skfairdro._verify.boxes.boxes import Boxes, RowCache, halves, nearest, whole_domain
from skfairdro.networks import ResidualBlock

NUMBERS, LEVELS = ["age", "debt", "rate"], ["job", "town"]
MOVES = {
    "feature_scale": {"age": 5, "debt": 1},
    "category_cost": {"job": 1, "town": 2},
    "feature_range": "observed",
}

pytestmark = pytest.mark.filterwarnings("ignore")


def people(n_classes, n=400):
    """Whole, continuous and categorical columns with missing cells, and labels or targets."""
    rng = np.random.default_rng(n_classes)
    X = pd.DataFrame(
        {
            "sex": rng.choice(["f", "m"], n),
            "age": rng.integers(20, 60, n),
            "job": rng.choice(list("abcdefghijk"), n),
            "debt": rng.normal(size=n),
            "town": rng.choice(["x", "y", "z"], n),
            "rate": rng.normal(size=n),
        }
    )
    score = np.sin(X["age"] * 2) + X["debt"] * (X["town"] == "x") + (X["job"] < "e") + X["rate"] / 2
    X.loc[::7, "debt"], X.loc[::9, "job"] = np.nan, np.nan
    return X, pd.qcut(score, n_classes, labels=False) if n_classes else 50 * score + 100


def steps(encoder=None, sparse=0.0):
    return make_column_transformer(
        (make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()), NUMBERS),
        (encoder or OneHotEncoder(), LEVELS),
        (MinMaxScaler(), ["age"]),
        sparse_threshold=sparse,
    )


def shaken(model):
    """Our fitted net with random weights, which bend more than those of a short fit."""
    generator = torch.Generator().manual_seed(0)
    for weights in model.module_.parameters():
        weights.data += 0.3 * torch.randn(weights.shape, generator=generator, dtype=weights.dtype)
    return model


def ours(n_classes, **options):
    kind = ConstrainedNNClassifier if n_classes else ConstrainedNNRegressor
    return kind(
        **{"module": "curves", "hidden_layer_sizes": (5, 4), "max_epochs": 1, "random_state": 0}
        | options
    )


def fit_ours(model, X, y):
    final = model[-1] if hasattr(model, "steps") else model
    model.fit(X, y)
    shaken(final)
    return model


def clear_scores(black_box, X, tolerance):
    """NaN where a probability is too near 0 or 1 to give the logits to nine digits."""
    scores = black_box.scores(X)
    if black_box.method == "predict_proba":
        scores[np.ptp(scores, axis=1) > (12 if tolerance < 1e-8 else 4)] = np.nan
    return scores


def real_values(black_box, points, rows, values, directions, tolerance=1e-9):
    return (clear_scores(black_box, points.write(rows, values), tolerance) * directions).sum(axis=1)


def check_boxes(model, X, regression=False, exact=False, tolerance=1e-9, **options):
    """No point of a box beats its bound, which is exact on single points."""
    prover, black_box = prover_of(
        model, X, regression, **(MOVES | {"response": "margin"} | options)
    )
    assert prover.reason is None
    points, rng = prover.points, np.random.default_rng(0)
    boxes = random_boxes(points, 48, rng)
    narrow = rng.random(boxes.low.shape) < np.resize([0, 0.5, 1], 48)[:, None]
    short = points.at_most(boxes.rows, boxes.low + (boxes.high - boxes.low) / 8)
    boxes = boxes._replace(high=np.where(narrow, short, boxes.high))
    directions = random_directions(black_box, points, 48, rng)
    found = prover.bound(boxes, directions)
    assert np.isfinite(found.upper).all()

    grids = [points_in(points, boxes, index, most=4) for index in range(48)]
    inside = np.repeat(np.arange(48), 40)
    between = boxes.low[inside] + (boxes.high - boxes.low)[inside] * rng.random((len(inside), 1))
    between = points.at_most(
        boxes.rows[inside], between.clip(boxes.low[inside], boxes.high[inside])
    )
    box = np.concatenate([np.repeat(np.arange(48), [len(g) for _, g in grids]), inside, range(48)])
    point = nearest(points, boxes) if found.point is None else found.point
    values = np.vstack([*(grid for _, grid in grids), between, point])
    real = real_values(black_box, points, boxes.rows[box], values, directions[box], tolerance)
    slack = tolerance * (1 + np.abs(real))
    assert np.isfinite(real).mean() > 0.3 and not (real > found.upper[box] + slack).any()
    assert not ((point < boxes.low) | (point > boxes.high)).any()
    np.testing.assert_array_equal(points.towards(boxes.rows, point), point)
    spread = pd.Series(real).groupby(box).agg(lambda values: values.max() - values.min())
    assert spread.max() > 0.1 and not (spread[found.constant] > 1e-9).any()
    if exact:
        assert not (found.upper > (real + slack)[-48:]).any()

    single = prover.bound(Boxes(boxes.rows[box], values, values), directions[box])
    assert not (np.abs(single.upper - real) > slack).any()
    assert single.constant.all()
    return prover, black_box


def check_balls(model, X, regression=False, exact=False, tolerance=1e-9, **options):
    """No move within a ball, or on its surface, beats its bound or the Lipschitz constant."""
    options, rng, rows = {"response": "margin"} | options, np.random.default_rng(0), np.arange(16)
    units = options.get("balls", "std")
    view = view_of(model, X[:200], units, regression, options["response"])
    assert view.reason is None
    n_outputs, n_moves = view.n_outputs, len(view.scale)
    directions = np.eye(1) if regression else np.eye(n_outputs)[1:] - np.eye(n_outputs)[0]
    directions, radii = np.vstack([directions, -directions]), np.geomspace(0.003, 30, 16)
    many, norms = np.tile(rows.repeat(60), 3), np.repeat([1, 2, math.inf], 16 * 60)
    moves = rng.normal(size=(len(many), n_moves))
    moves *= rng.random(moves.shape) < rng.random((len(many), 1)) ** 2 + 2 / n_moves
    for norm in (1, 2, math.inf):
        moves[norms == norm] /= np.linalg.norm(moves[norms == norm], norm, 1, True) + 1e-12
    lengths = radii[many, None] * np.minimum(2 * rng.random((len(many), 1)), 1)
    moves = view.table.moves(many, moves * lengths)
    real = clear_scores(view.black_box, view.table.shifted(many, moves), tolerance) @ directions.T
    slack = tolerance * (1 + np.abs(real))
    assert np.isfinite(real).mean() > 0.3 and np.nanstd(real) > 0.01
    assert not (np.abs(view.logits(many, moves).numpy() @ directions.T - real) > slack).any()
    here = view.logits(many).numpy() @ directions.T
    for norm, method in zip((1, 2, math.inf), ("fast", "product", "fast"), strict=True):
        steady = here + lengths * view.lipschitz(directions, norm, method)
        tight = view.bound(rows, radii, directions, norm, "auto" if view.bounded else method)
        upper = np.minimum(tight, view.bound(rows, radii, directions, norm, method))[many]
        assert np.isfinite(upper).all()
        assert not (real > np.minimum(upper, steady) + slack)[norms == norm].any()


def of_scikit_learn(final, n_classes, first=None, **options):
    X, y = people(n_classes)
    model = make_pipeline(first or steps(), clone(final).set_params(random_state=0)).fit(X, y)
    return model, X, {"regression": not n_classes, "response": "probability"} | options


def perceptron(activation="relu", sizes=(6, 5, 4), **options):
    return MLPClassifier(sizes, activation=activation, solver="lbfgs", max_iter=12, **options)


def our_net(module, sizes, n_classes, first=None):
    X, y = people(n_classes)
    model = ours(n_classes, module=module, hidden_layer_sizes=sizes)
    model = fit_ours(make_pipeline(first, model) if first else model, X, y)
    return model, X, {"regression": not n_classes, "exact": not sizes}


def wide_net(sizes, container):
    X = np.random.default_rng(0).standard_t(1, size=(60, 520))
    y, X = X[:, 0] > 0, container(X * (np.arange(520) < 40))
    model = fit_ours(ours(2, hidden_layer_sizes=sizes), X, y)
    for weights in model.module_.stem.parameters():
        weights.data /= 5
    assert model.module_.stem.wide
    units = {0: 1, 3: 1}
    return model, X, {"feature_scale": units, "balls": units, "category_cost": None}


def torch_module(activation, wrapper):
    torch.manual_seed(0)
    X = np.random.default_rng(0).normal(size=(60, 3)) * 3
    block = ResidualBlock(nn.Sequential(nn.Linear(6, 4), activation, nn.Linear(4, 6)))
    layers = [activation, nn.Linear(3, 6), nn.BatchNorm1d(6), activation, block, activation]
    module = nn.Sequential(*layers, nn.Linear(6, 2)).double().eval()
    module[-1].weight.data *= 2
    y, moves = (X[:, 0] > 0).astype(np.int64), {"feature_scale": None, "category_cost": None}
    if wrapper == "skorch":
        options = {"criterion": nn.CrossEntropyLoss, "classes": [0, 1]}
        net = skorch.NeuralNetClassifier(module.float(), **options).initialize()
        return net, X.astype(np.float32), moves | {"tolerance": 1e-5, "feature_range": {}}
    inside = WDROBoundEstimator(module=module, max_epochs=0)
    return module if wrapper == "bare" else inside.fit(X, y), X, moves


def incumbent(final):
    return make_pipeline(steps(), final)


def corrected(final, n_classes, module):
    X, y = people(n_classes)
    frozen = FrozenEstimator(incumbent(final).fit(X.drop(columns="sex"), y))
    model = ours(n_classes, module=module, estimator=frozen, sensitive_columns=["sex"])
    options = {"regression": not n_classes, "tolerance": 1e-5 if n_classes > 2 else 1e-9}
    return fit_ours(model, X, y), X, options


def reversing():
    """Steps that read ``age`` twice, once backwards."""
    return steps().set_params(transformer_weights={"minmaxscaler": -3})


ENCODERS = {
    "sparse": steps(sparse=1.0),
    "ordinal": steps(OrdinalEncoder(encoded_missing_value=-1)),
    "target": steps(TargetEncoder()),
    "rare": make_pipeline(steps(OneHotEncoder(drop="first", min_frequency=35)), StandardScaler()),
}
OUR_NETS = [("curves", ()), ("curves", (5,)), ("curves", (5, 4))]
OUR_NETS += [("mlp", ()), ("mlp", (5, 4)), ("resnet", (5, 4))]
FOREST = RandomForestClassifier(4, max_depth=6, random_state=0)
SIGMOID = MLPRegressor(hidden_layer_sizes=7, activation="logistic", max_iter=15, solver="lbfgs")

ON_BOTH = {
    "logistic": partial(of_scikit_learn, LogisticRegression(), 2, exact=True),
    "logistic 3": partial(of_scikit_learn, LogisticRegression(), 3, exact=True),
    "ridge 3": partial(of_scikit_learn, RidgeClassifier(), 3, exact=True),
    "ridge": partial(of_scikit_learn, Ridge(), 0, exact=True),
    "one against rest": partial(of_scikit_learn, SGDClassifier("log_loss", alpha=0.05), 3),
    "relu": partial(of_scikit_learn, perceptron(), 2),
    "relu 3": partial(of_scikit_learn, perceptron(), 3),
    "tanh 3": partial(of_scikit_learn, perceptron("tanh"), 3),
    "sigmoid": partial(of_scikit_learn, SIGMOID, 0),
    **{
        f"{name} levels": partial(of_scikit_learn, perceptron(sizes=(6, 5), alpha=0.5), 2, first)
        for name, first in ENCODERS.items()
    },
    **{f"{net} {k}": partial(our_net, *net, k) for net in OUR_NETS for k in (0, 2, 3)},
    "curves after steps": partial(our_net, "curves", (5, 4), 2, reversing()),
    "additive after steps": partial(our_net, "curves", (), 2, reversing()),
    "wide": partial(wide_net, (5, 4), np.asarray),
    "wide additive": partial(wide_net, (), sp.csr_matrix),
    **{
        f"{activation} {wrapper}": partial(torch_module, activation, wrapper)
        for activation in (nn.LeakyReLU(-0.3), nn.GELU(), nn.SiLU(), nn.ReLU())
        for wrapper in ("bare", "ours", "skorch")
    },
    "concave": partial(torch_module, nn.LeakyReLU(1.5), "bare"),
}
ON_BALLS = {"transformer": partial(our_net, "transformer", "auto", 2)}
ON_BOXES = {
    "forest": partial(of_scikit_learn, FOREST, 2, tolerance=1e-6),
    "lightgbm": partial(of_scikit_learn, LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1), 3),
    "xgboost": partial(of_scikit_learn, XGBRegressor(n_estimators=5, n_jobs=1), 0, tolerance=1e-5),
    "corrected logistic": partial(corrected, LogisticRegression(C=1e4), 2, "mlp"),
    "corrected margins": partial(corrected, RidgeClassifier(), 2, "curves"),
    "corrected ridge": partial(corrected, Ridge(), 0, "curves"),
    "corrected boosting": partial(
        corrected, HistGradientBoostingClassifier(max_iter=5), 2, "curves"
    ),
    "corrected regressor": partial(corrected, HistGradientBoostingRegressor(max_iter=5), 0, "mlp"),
    "corrected forest": partial(corrected, FOREST, 2, "curves"),
    "corrected forest 3": partial(corrected, FOREST, 3, "mlp"),
}


@pytest.mark.parametrize("name", ON_BOTH | ON_BALLS | ON_BOXES)
def test_no_point_of_a_region_beats_its_bound(name):
    model, X, options = (ON_BOTH | ON_BALLS | ON_BOXES)[name]()
    if name not in ON_BOXES:
        check_balls(model, X, **options)
    if name not in ON_BALLS:
        check_boxes(model, X, **{key: value for key, value in options.items() if key != "balls"})


@pytest.mark.parametrize("feature_range", ["observed", None])
def test_spikes_and_knots_hide_nothing(feature_range):
    """Every knot and spike is tried, also where a scaler reverses the column."""
    X, y = people(2, n=3000)
    first = make_column_transformer((StandardScaler(), ["age", "debt"]), remainder="passthrough")
    first.set_params(transformer_weights={"standardscaler": -2}, verbose_feature_names_out=False)
    model = fit_ours(make_pipeline(first.set_output(transform="pandas"), ours(2)), X, y)
    assert len(model[-1].module_.stem.spiked)
    X = X[:100].astype({"age": float})
    X.loc[0, "age"] = 30.2
    moves = {"feature_scale": {"age": 5}, "category_cost": None, "feature_range": feature_range}
    prover, black_box = check_boxes(model, X, **moves)
    rows, ages = np.zeros(1, dtype=np.intp), np.append(np.arange(20, 59.01, 0.25), 30.2)[:, None]
    every = rows.repeat(len(ages))
    real = real_values(black_box, prover.points, every, ages, np.array([-1, 1]))
    upper = prover.bound(Boxes(every, ages - 0.6, ages + 0.6), np.tile([-1.0, 1], (len(ages), 1)))
    assert (np.where(np.abs(ages - ages.T) <= 0.6, real, -np.inf).max(axis=1) <= upper.upper).all()


def test_a_margin_is_measured_from_the_cut():
    X, y = people(2)
    model = fit_ours(ours(2, threshold=0.3), X, y)
    check_boxes(model, X)
    check_boxes(model, X, response="probability")


def test_bounds_hold_for_too_many_lines_to_follow():
    X = np.random.default_rng(0).normal(size=(60, 70))
    model = perceptron(sizes=(6, 5), random_state=0).fit(X, X[:, 0] > X[:, 1])
    prover, black_box = prover_of(model, X, feature_range="observed")
    rng, rows, up = np.random.default_rng(0), np.arange(60).repeat(50), np.array([-1.0, 1])
    upper = prover.bound(Boxes(np.arange(60), X - 0.01, X + 0.01), np.tile(up, (60, 1))).upper
    corners = X[rows] + 0.01 * rng.choice([-1, 1], X[rows].shape)
    real = real_values(black_box, prover.points, rows, corners, up)
    assert np.isfinite(real).any() and not (real > upper[rows] + 1e-9).any()


@pytest.mark.parametrize("capacity", [1, 7, 100])
def test_rows_keep_their_own_vectors_however_few_are_kept(capacity):
    kept = RowCache(lambda rows: np.column_stack([rows, -rows]), 30, capacity)
    for rows in np.random.default_rng(0).integers(30, size=(5, 40)):
        found = np.full((40, 2), 99)
        for part, vectors in kept.chunks(rows, 3):
            found[part] = vectors
        np.testing.assert_array_equal(found.T, [rows, -rows])


@pytest.mark.parametrize(("module", "sizes"), [("curves", (5, 4)), ("mlp", (5, 4)), ("mlp", ())])
def test_boxes_may_have_no_ends(module, sizes):
    X, y = people(2)
    model = fit_ours(ours(2, module=module, hidden_layer_sizes=sizes), X, y)
    prover, black_box = prover_of(model, X, feature_scale={"debt": 1}, category_cost={"town": 1})
    points, rows = prover.points, np.arange(30)
    boxes, up = whole_domain(points, rows), np.tile([-1.0, 1], (30, 1))
    missing = np.isnan(points.own[rows, 0])
    for side, half in zip((-1, 1), halves(points, boxes, 0 * rows, 0.0 * rows), strict=True):
        found = prover.bound(half, up)
        assert np.isfinite(found.upper[missing | (module == "curves")]).all()
        assert np.isfinite(found.point[~missing]).all() and not found.constant.any()
        for size in (0.5, 2, 1e3):
            far = np.column_stack([np.where(missing, np.nan, side * size), rows % 3])
            real = real_values(black_box, points, rows, far, up)
            assert not (real > found.upper + 1e-9).any()


def test_splitting_as_advised_finds_the_largest_value():
    X, y = people(2)
    model = fit_ours(ours(2), X, y)
    moves = MOVES | {"feature_scale": {"age": 1}}
    prover, black_box = prover_of(model, X, response="margin", **moves)
    points, up = prover.points, np.array([[-1.0, 1]])
    boxes = whole_domain(points, np.array([1]))
    rows, grid = points_in(points, boxes, 0, most=80)
    largest, n_bounded = real_values(black_box, points, rows, grid, up).max(), 0
    while len(boxes.rows):
        found, n_bounded = (
            prover.bound(boxes, up.repeat(len(boxes.rows), 0)),
            n_bounded + len(boxes.rows),
        )
        loose = found.upper > largest + 1e-9
        assert (found.column[loose] >= 0).all()
        parts = halves(points, boxes.take(loose), found.column[loose], found.cut[loose])
        boxes = Boxes(*map(np.concatenate, zip(*parts, strict=True)))
    assert n_bounded < len(grid) / 3


@pytest.mark.parametrize("n_classes", [2, 3])
def test_an_incumbents_classes_may_be_in_another_order(n_classes):
    X, y = people(n_classes)
    other = incumbent(LogisticRegression()).fit(X, (y + 1) % n_classes)
    other[-1].classes_ = (other[-1].classes_ - 1) % n_classes
    check_boxes(fit_ours(ours(n_classes, estimator=FrozenEstimator(other)), X, y), X)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_scores_ranges_hold_at_ties_and_floors(n_classes):
    X, y = people(n_classes)
    forest = incumbent(RandomForestClassifier(2, random_state=0)).fit(X[:100], y[:100])
    model = ours(n_classes, estimator=FrozenEstimator(forest)).fit(X, y)
    prover, rows = prover_of(model, X, **MOVES)[0], np.arange(len(X))
    low, high, _ = prover.scores(Boxes(rows, prover.points.own, prover.points.own))
    real = prover.scores.incumbent.scores(X).reshape(low.shape)
    assert {0, 0.5} <= set(forest.predict_proba(X).flat)
    assert (low <= real).all() and (real <= high).all() and (high - low).max() < 2e-6


@pytest.mark.parametrize("output", ["pandas", "default"])
def test_steps_may_come_before_a_correction(output):
    X, y = people(2)
    first = steps(OrdinalEncoder(encoded_missing_value=-1)).set_output(transform=output)
    first.transformers.insert(0, ("sex", OrdinalEncoder(), ["sex"]))
    trees = HistGradientBoostingClassifier(max_iter=5)
    final = ours(2, estimator=trees, cv=2, sensitive_columns=[0])
    check_boxes(fit_ours(make_pipeline(first, final), X, y), X)


def test_an_incumbent_gets_its_own_container():
    X, y = people(2)
    X = X[["rate", "age"]].astype(float)
    by_name = make_pipeline(make_column_transformer((StandardScaler(), ["age"])), RidgeClassifier())
    model = fit_ours(ours(2, estimator=FrozenEstimator(by_name.fit(X, y))), X, y)
    check_boxes(model, X.to_numpy(), feature_scale=None, category_cost=None)


@pytest.mark.parametrize("estimator", [None, incumbent(HistGradientBoostingClassifier(max_iter=5))])
def test_decision_radii_are_those_of_an_enumeration(estimator):
    X, y = people(2)
    model = fit_ours(ours(2, estimator=estimator and FrozenEstimator(estimator.fit(X, y))), X, y)
    moves = {"feature_scale": {"age": 5}, "category_cost": {"town": 2}, "feature_range": "observed"}
    bounds = WDROBoundEstimator(FrozenEstimator(model), radius=0, **moves).fit(X, y)
    rows = X[:40].assign(own=model.predict(X[:40])).reset_index()
    grid = rows.merge(X[["age"]].drop_duplicates(), "cross", suffixes=("_was", ""))
    grid = grid.merge(X[["town"]].drop_duplicates(), "cross", suffixes=("_was", ""))
    distance = np.hypot((grid["age"] - grid["age_was"]) / 5, 2 * (grid["town"] != grid["town_was"]))
    flips = model.predict(grid[X.columns]) != grid["own"]
    nearest = distance.where(flips, np.inf).groupby(grid["index"]).min()
    assert np.isfinite(nearest).sum() > 5
    found = bounds.decision_radius(X[:40])
    np.testing.assert_allclose(found[["lower", "upper"]].T, [nearest, nearest], rtol=1e-7)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (ours(2, module="transformer", hidden_layer_sizes="auto"), "attention"),
        (ours(2, estimator=incumbent(KNeighborsClassifier())), "KNeighborsClassifier is not a"),
        (ours(3, estimator=incumbent(RidgeClassifier())), "more than two classes"),
    ],
)
def test_what_is_not_read_is_named(model, reason):
    X, y = people(3 if "two" in reason else 2)
    prover, _ = prover_of(model.fit(X, y), X, **MOVES)
    assert reason in prover.reason
