"""The nets' bounds on boxes, against the real models at every point of the boxes."""

import numpy as np
import pandas as pd
import pytest
import skorch
import torch
from domains import points_in, prover_of, random_boxes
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

from skfairdro import ConstrainedNNClassifier, ConstrainedNNRegressor, WDROBoundEstimator
from skfairdro._verify.boxes import states
from skfairdro._verify.boxes.boxes import Boxes, halves, whole_domain
from skfairdro._verify.network import sums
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


def random_directions(black_box, points, count, rng):
    width = black_box.scores(points.write(np.arange(2), points.own[:2])).shape[1]
    if black_box.regression:
        return rng.choice([-1.0, 1.0], (count, 1))
    pairs = rng.permuted(np.tile(np.arange(width), (count, 1)), axis=1)
    return np.eye(width)[pairs[:, 0]] - np.eye(width)[pairs[:, 1]]


def real_values(black_box, points, rows, values, directions, tolerance=1e-9):
    """NaN where a probability is too near 0 or 1 to give the logits to nine digits."""
    scores = black_box.scores(points.write(rows, values))
    if black_box.method == "predict_proba":
        scores[np.ptp(scores, axis=1) > (12 if tolerance < 1e-8 else 4)] = np.nan
    return (scores * directions).sum(axis=1)


def check(model, X, regression=False, exact=False, tolerance=1e-9, **options):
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
    values = np.vstack([*(grid for _, grid in grids), between, found.point])
    real = real_values(black_box, points, boxes.rows[box], values, directions[box], tolerance)
    slack = tolerance * (1 + np.abs(real))
    assert np.isfinite(real).mean() > 0.3 and not (real > found.upper[box] + slack).any()
    assert not ((found.point < boxes.low) | (found.point > boxes.high)).any()
    np.testing.assert_array_equal(points.towards(boxes.rows, found.point), found.point)
    spread = pd.Series(real).groupby(box).agg(lambda values: values.max() - values.min())
    assert spread.max() > 0.1 and not (spread[found.constant] > 1e-9).any()
    if exact:
        assert not (found.upper > (real + slack)[-48:]).any()

    single = prover.bound(Boxes(boxes.rows[box], values, values), directions[box])
    assert not (np.abs(single.upper - real) > slack).any()
    assert single.constant.all()
    return prover, black_box


@pytest.mark.parametrize(
    ("final", "n_classes", "exact"),
    [
        (LogisticRegression(), 2, True),
        (LogisticRegression(), 3, True),
        (RidgeClassifier(), 3, True),
        (Ridge(), 0, True),
        (SGDClassifier(loss="log_loss", alpha=0.05, random_state=0), 3, False),
        *(
            (MLPClassifier((6, 5, 4), activation=name, max_iter=12, solver="lbfgs"), k, False)
            for name, k in [("relu", 2), ("relu", 3), ("tanh", 3)]
        ),
        (
            MLPRegressor(hidden_layer_sizes=7, activation="logistic", max_iter=15, solver="lbfgs"),
            0,
            False,
        ),
    ],
)
def test_scikit_learns_models_are_bounded(final, n_classes, exact):
    X, y = people(n_classes)
    final.set_params(random_state=0)
    model = make_pipeline(steps(), final).fit(X, y)
    check(model, X, not n_classes, exact, response="probability")


@pytest.mark.parametrize(
    "first",
    [
        steps(sparse=1.0),
        steps(OrdinalEncoder(encoded_missing_value=-1)),
        steps(TargetEncoder()),
        make_pipeline(steps(OneHotEncoder(drop="first", min_frequency=35)), StandardScaler()),
    ],
)
def test_levels_pass_through_the_real_encoder(first):
    X, y = people(2)
    net = MLPClassifier((6, 5), max_iter=15, solver="lbfgs", alpha=0.5, random_state=0)
    check(make_pipeline(first, net).fit(X, y), X)


@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize(
    ("module", "sizes"),
    [
        ("curves", ()),
        ("curves", (5,)),
        ("curves", (5, 4)),
        ("mlp", ()),
        ("mlp", (5, 4)),
        ("resnet", (5, 4)),
    ],
)
def test_our_nets_are_bounded(module, sizes, n_classes):
    X, y = people(n_classes)
    model = fit_ours(ours(n_classes, module=module, hidden_layer_sizes=sizes), X, y)
    check(model, X, not n_classes, exact=not sizes)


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
    prover, black_box = check(model, X, **moves)
    rows, ages = np.zeros(1, dtype=np.intp), np.append(np.arange(20, 59.01, 0.25), 30.2)[:, None]
    every = rows.repeat(len(ages))
    real = real_values(black_box, prover.points, every, ages, np.array([-1, 1]))
    upper = prover.bound(Boxes(every, ages - 0.6, ages + 0.6), np.tile([-1.0, 1], (len(ages), 1)))
    assert (np.where(np.abs(ages - ages.T) <= 0.6, real, -np.inf).max(axis=1) <= upper.upper).all()


def test_a_margin_is_measured_from_the_cut():
    X, y = people(2)
    model = fit_ours(ours(2, threshold=0.3), X, y)
    check(model, X)
    check(model, X, response="probability")


def test_a_wide_table_is_clipped():
    rng = np.random.default_rng(0)
    X = rng.standard_t(1, size=(60, 520))
    model = fit_ours(ours(2), X, X[:, 0] > 0)
    for weights in model.module_.stem.parameters():
        weights.data /= 5
    assert model.module_.stem.wide
    check(model, X, feature_scale={0: 1, 3: 1}, category_cost=None)


@pytest.mark.parametrize("activation", [nn.LeakyReLU(-0.3), nn.GELU(), nn.SiLU(), nn.ReLU()])
def test_torch_modules_are_bounded(activation):
    torch.manual_seed(0)
    X = np.random.default_rng(0).normal(size=(60, 3)) * 3
    block = ResidualBlock(nn.Sequential(nn.Linear(6, 4), activation, nn.Linear(4, 6)))
    layers = [activation, nn.Linear(3, 6), nn.BatchNorm1d(6), activation, block, activation]
    module = nn.Sequential(*layers, nn.Linear(6, 2)).double().eval()
    module[-1].weight.data *= 2
    y, moves = (X[:, 0] > 0).astype(np.int64), {"feature_scale": None, "category_cost": None}
    check(module, X, **moves)
    check(WDROBoundEstimator(module=module, max_epochs=0).fit(X, y), X, **moves)
    net = skorch.NeuralNetClassifier(module.float(), criterion=nn.CrossEntropyLoss, classes=[0, 1])
    check(net.initialize(), X.astype(np.float32), tolerance=1e-5, **moves | {"feature_range": {}})


def test_bounds_hold_past_the_limits_on_lines_and_on_kept_rows(monkeypatch):
    monkeypatch.setattr(sums, "MOST_LINES", 1)
    monkeypatch.setattr(states, "_MOST_CELLS", 150)
    X, y = people(2)
    check(fit_ours(ours(2, module="mlp"), X, y), X)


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


def incumbent(final):
    return make_pipeline(steps(), final)


@pytest.mark.parametrize(
    ("final", "n_classes", "module"),
    [
        (LogisticRegression(C=1e4), 2, "mlp"),
        (RidgeClassifier(), 2, "curves"),
        (Ridge(), 0, "curves"),
        (HistGradientBoostingClassifier(max_iter=5), 2, "curves"),
        (HistGradientBoostingRegressor(max_iter=5), 0, "mlp"),
        (RandomForestClassifier(4, max_depth=6, random_state=0), 2, "curves"),
        (RandomForestClassifier(4, max_depth=6, random_state=0), 3, "mlp"),
    ],
)
def test_a_correction_is_bounded_with_its_incumbent(final, n_classes, module):
    X, y = people(n_classes)
    frozen = FrozenEstimator(incumbent(final).fit(X.drop(columns="sex"), y))
    model = ours(n_classes, module=module, estimator=frozen, sensitive_columns=["sex"])
    check(fit_ours(model, X, y), X, not n_classes, tolerance=1e-5 if n_classes > 2 else 1e-9)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_an_incumbents_classes_may_be_in_another_order(n_classes):
    X, y = people(n_classes)
    other = incumbent(LogisticRegression()).fit(X, (y + 1) % n_classes)
    other[-1].classes_ = (other[-1].classes_ - 1) % n_classes
    check(fit_ours(ours(n_classes, estimator=FrozenEstimator(other)), X, y), X)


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
    check(fit_ours(make_pipeline(first, final), X, y), X)


def test_an_incumbent_gets_its_own_container():
    X, y = people(2)
    X = X[["rate", "age"]].astype(float)
    by_name = make_pipeline(make_column_transformer((StandardScaler(), ["age"])), RidgeClassifier())
    model = fit_ours(ours(2, estimator=FrozenEstimator(by_name.fit(X, y))), X, y)
    check(model, X.to_numpy(), feature_scale=None, category_cost=None)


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
