"""Columns that move one way, the cheapest change and the flips, against every allowed move."""

import itertools
import math
import pickle
import re
from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from skfairdro import ConstrainedNNClassifier, WDROBoundEstimator, WDROBoundRegressor, audit

SCALE, SIGNS = {"late": 2.0, "years": 3.0}, {"late": -1, "years": 1}
VALUES = {"late": range(4), "years": range(1, 7), "home": ["own", "rent"]}
MOVES = {
    "feature_scale": SCALE,
    "category_cost": {"home": 0.7},
    "feature_range": "observed",
    "feature_direction": SIGNS,
    "norm": 1,
}


def table(n, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({name: rng.choice(list(values), n) for name, values in VALUES.items()})
    X = X.astype({"home": "category", "late": "int8"}).assign(income=rng.normal(size=n))
    merit = X["income"] - 0.8 * X["late"] + np.sin(X["years"]) + 0.6 * (X["home"] == "own")
    return X, (merit + rng.normal(size=n) / 2 > -1).to_numpy(int)


@cache
def fitted(name):
    X, y = table(200, 0)
    if name in ("mlp", "correction"):
        inner = {"estimator": FrozenEstimator(fitted("boosting"))}
        own = {"module": "mlp", "hidden_layer_sizes": (8,), "learning_rate": 0.05}
        options = {"max_epochs": 8, "random_state": 0, "margin": None}
        model = ConstrainedNNClassifier(**options, **(own if name == "mlp" else inner))
        return model.set_params(bound=0.1).fit(X, y, sensitive_features=X.index % 2)
    columns = make_column_transformer((OneHotEncoder(), ["home"]), remainder=StandardScaler())
    inputs = columns.fit(X).transform(X)
    columns.named_transformers_["remainder"].scale_ *= -1  # so that the step is decreasing
    assert (columns.transform(X)[:, 2:] == -inputs[:, 2:]).all()
    last = {
        "linear": LogisticRegression(),
        "boosting": HistGradientBoostingClassifier(max_iter=8, max_depth=3, learning_rate=0.4),
        "unreadable": SVC(),
    }[name]
    return make_pipeline(columns, last.fit(columns.transform(X), y))


def certifier(name, **options):
    model = WDROBoundEstimator(FrozenEstimator(fitted(name)), 0, **MOVES | options)
    return model.fit(*table(60, 0))


def odd_rows(name):
    """Rows that are past each end of a range, and a missing cell if the model takes one."""
    X, y = table(20, 1)
    X = X.astype({"years": float})
    X.loc[0, "late"], X.loc[1, "years"], X.loc[2, "years"] = 6, 9, -1
    X.loc[3, "years"] = np.nan if name in ("boosting", "correction") else 2
    return X, y


def cost_of(start, moved):
    """The distance of each move, which is infinite if it goes against a direction."""
    cost = 0.7 * (moved["home"].to_numpy() != start["home"].to_numpy())
    for name, sign in SIGNS.items():
        step = np.nan_to_num(moved[name].to_numpy(float) - start[name].to_numpy(float))
        cost = cost + np.where(sign * step < 0, np.inf, np.abs(step) / SCALE[name])
    return cost


def neighbours(X):
    """Each row with every value of the ranges or its own, and the distances by row."""
    grid = pd.DataFrame(
        itertools.product(*([*v, None] for v in VALUES.values())), columns=[*VALUES]
    )
    start = X.iloc[np.arange(len(X)).repeat(len(grid))].reset_index(drop=True)
    grid = pd.concat([grid] * len(X), ignore_index=True)
    moved = start.assign(**grid.where(grid.notna() & start[[*VALUES]].notna(), start))
    moved = moved.astype(X.dtypes)
    return moved, cost_of(start, moved).reshape(len(X), -1)


def as_advised(X, found):
    """The rows with the values that their ``change`` prints."""
    X = X.copy()
    for index, change in found["change"].items():
        for name, text in re.findall(r"(\w+) from \S+ to ([\w'.,+-]*[\w'])", change):
            value = text.strip("'") if "'" in text else float(text.replace(",", ""))
            X.loc[index, name] = value if "'" in text else X[name].dtype.type(value)
    return X


MODELS = ["boosting", "linear", "mlp", "correction", "unreadable"]


@pytest.mark.parametrize("name", MODELS)
def test_directed_radii_match_enumeration(name):
    model, (X, _) = certifier(name), odd_rows(name)
    (moved, distance), found = neighbours(X), model.decision_radius(X)
    other = model.predict(moved).reshape(distance.shape) != model.predict(X)[:, None]
    nearest = np.where(other, distance, np.inf).min(axis=1)
    possible = np.isfinite(nearest)
    assert possible.any() and not possible.all()
    assert (found["lower"] <= nearest).all()
    np.testing.assert_allclose(found[["lower", "upper"]], np.c_[nearest, nearest], rtol=1e-8)
    assert (found["status"] == np.where(possible, "proved cheapest", "proved impossible")).all()
    advised = as_advised(X, found)
    np.testing.assert_allclose(cost_of(X, advised)[possible], nearest[possible])
    assert ((model.predict(advised) != found["label"]) == possible).all()


def test_a_search_that_is_cut_short_does_not_say_that_no_change_exists():
    model, (X, _) = certifier("boosting"), odd_rows("boosting")
    (moved, distance), early = neighbours(X), model.decision_radius(X, max_splits=0)["status"]
    other = model.predict(moved).reshape(distance.shape) != model.predict(X)[:, None]
    assert {"none found", "cheapest found"} <= set(early)
    assert not (other & np.isfinite(distance))[early == "proved impossible"].any()


@pytest.mark.parametrize(
    ("name", "order", "radius"),
    [*((name, math.inf, 0.9) for name in MODELS[:4]), ("boosting", 1, 0.1), ("mlp", 2, 0.3)],
)
def test_directed_brackets_close_on_the_worst_of_all_moves(reference, name, order, radius):
    model, (X, y) = certifier(name, order=order), odd_rows(name)
    moved, distance = neighbours(X)
    decided, scores = (
        f(moved).reshape(distance.shape) for f in (model.predict, model.decision_function)
    )
    before, group = model.predict(X), np.arange(len(X)) % 2
    found = model.certify(X, y, radius, sensitive_features=group, min_group_size=1)

    def worst(values):
        values, weight = np.where(np.isinf(distance), -1e3, values), np.full(len(X), 1 / len(X))
        return reference.best_transport(values, distance.clip(0, 99), weight, radius, order)

    rise = (2 * group[:, None] - 1) * 2.0 * decided
    pairs = [
        (found.loss, worst(np.logaddexp(0, (1 - 2 * y[:, None]) * scores))),
        (found.error, worst(decided != y[:, None])),
        (found.gap, max(worst(rise), worst(-rise))),
    ]
    for label, bracket in found.flips.items():
        rows = (before == label)[:, None]
        pairs.append((bracket, worst(rows & (decided != label)) / rows.mean()))
        witness = bracket.witness
        flipped = (before[witness.source] == label) & (model.predict(witness.X) != label)
        assert witness.weight @ flipped / rows.mean() == pytest.approx(bracket.lower)
    assert len(pairs) == 5
    for bracket, value in pairs:
        assert [bracket.lower, bracket.upper] == pytest.approx([value, value], rel=1e-5)
        assert np.isfinite(cost_of(X.iloc[bracket.witness.source], bracket.witness.X)).all()


@cache
def clipped_net():
    """A net behind a decreasing step, with rows on, inside and beyond its clip of column 0."""
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=(200, 2)), rng.gamma(2, size=200), rng.normal(size=200)]
    y = (X @ [1, -1, -0.5, 0.5] + np.sin(2 * X[:, 1]) > -1).astype(int)
    X[:8, 0] = 9999
    step = StandardScaler(with_mean=False).fit(X)
    step.scale_ = -np.ones(4)
    options = {"hidden_layer_sizes": (8, 8), "max_epochs": 20, "learning_rate": 0.03}
    net = WDROBoundEstimator(radius=0, random_state=0, **options).fit(-X, y)
    rows = X[7:27].copy()
    rows[1:4, 0], rows[4:7, 2] = np.array([-0.2, 0, 0.2]) - net.encoder_.limits[0, 0], 0
    return make_pipeline(step, net), rows, y[7:27]


@pytest.mark.parametrize(("order", "norm"), [(math.inf, math.inf), (math.inf, 1), (2, 2)])
def test_a_nets_bounds_follow_the_directions_without_any_split(reference, order, norm):
    (net, X, y), signs = clipped_net(), {0: -1, 1: 1, 2: -1}
    model = WDROBoundEstimator(FrozenEstimator(net), 0, order=order, norm=norm).fit(X, y)
    free = model.certify(X, y, 0.5)
    found = model.set_params(feature_direction=signs).certify(X, y, 0.5, max_splits=0)
    steps = np.array([*itertools.product([0, -1], [0, 1], [0, -1], [0, -1, 1])])[1:]
    steps = steps / np.linalg.norm(steps, norm, axis=1, keepdims=True) * (1 - 1e-9)
    steps = np.vstack([length * steps for length in (0, 0.25, 0.5, 0.7, 1, 1.5)])
    moved = X[:, None] + steps
    moved[..., 2] = moved[..., 2].clip(0)
    distance = np.linalg.norm(moved - X[:, None], norm, axis=2)
    scores = net.decision_function(moved.reshape(-1, 4)).reshape(distance.shape)
    losses = np.logaddexp(0, (1 - 2 * y[:, None]) * scores)
    for bracket, values in ((found.loss, losses), (found.error, (scores > 0) != y[:, None])):
        worst = reference.best_transport(values * 1.0, distance, np.full(20, 0.05), 0.5, order)
        assert bracket.empirical < worst <= bracket.upper + 1e-9
        change = bracket.witness.X - X[bracket.witness.source]
        assert (change[:, :3] * [*signs.values()] >= 0).all() and bracket.witness.X[:, 2].min() >= 0
    assert found.loss.upper < 0.95 * free.loss.upper


@pytest.mark.filterwarnings("ignore:The model predicts one class")
def test_a_column_with_a_direction_keeps_its_kind_of_values_unless_it_has_a_range():
    X = pd.DataFrame({"late": [0.0, 1, 2, 3], "flag": [0.0, 1, 0, 1], "days": [-9.5, -3, -2, -1]})
    X["change"] = [-1.5, 0, 1, 2]
    line = LogisticRegression().fit(X, y := [1, 1, 0, 0])
    line.coef_, line.intercept_ = np.array([[-1, 1e-3, 1e-3, -1e-3]]), np.array([-0.5])
    signs = {"late": -1, "flag": 1, "days": 1, "change": -1}
    model = WDROBoundEstimator(FrozenEstimator(line), 0, feature_direction=signs).fit(X, y)
    for text in map(repr, (model.certify(X, y), model.decision_radius(X))):
        assert "range: late at least 0, flag 0 to 1 and days at most 0.\n" in text
        assert "only rise: flag and days.\nCan only fall: late and change.\n" in text
        assert "whole numbers: late and flag." in text
    model.set_params(feature_scale={"late": 1}, feature_direction={"late": -1})
    assert (model.decision_radius(X)["status"] == "proved impossible").all()
    found = model.set_params(feature_range={"late": (None, None)}).decision_radius(X)
    np.testing.assert_allclose(found["upper"], X["late"] + 0.5, atol=0.02)
    assert "range" not in repr(found) and "whole" not in repr(found)


def test_a_change_that_a_missing_value_rules_out_is_explained():
    X = pd.DataFrame({"debt": [1, 2, 8, 9, np.nan], "age": 30.0})
    tree = DecisionTreeClassifier().fit(X, y := X["debt"] < 5)
    model = WDROBoundEstimator(FrozenEstimator(tree), 0, feature_direction={"debt": -1}).fit(X, y)
    found = model.decision_radius(X[3:])
    assert found["status"].tolist() == ["proved cheapest", "proved impossible"]
    assert "Missing values stay missing in debt." in repr(found)
    assert "Missing" not in repr(model.decision_radius(X[:4]))


def test_the_limit_of_a_small_integer_dtype_is_printed():
    X = pd.DataFrame({"years": [0, 100, 300, 400]})
    tree = DecisionTreeClassifier().fit(X, y := X["years"] > 200)
    model = WDROBoundEstimator(FrozenEstimator(tree), 0, feature_direction={"years": 1}).fit(X, y)
    assert model.decision_radius(X)["change"][0] == "years from 0 to 201"
    found = model.decision_radius(X[:1].astype("int8"))
    assert found["status"][0] == "proved impossible" and "years -128 to 127" in repr(found)


def test_a_linear_model_gets_the_closed_form_of_its_usable_weights():
    X = np.random.default_rng(0).normal(size=(30, 3))
    line = LogisticRegression().fit(X, y := X @ [2, -1, 1] > 0)
    moves = {"feature_scale": {0: 1, 1: 1, 2: 1}, "feature_direction": {0: 1, 1: 1}}
    model = WDROBoundEstimator(FrozenEstimator(line), 0.1, **moves).fit(X, y)
    up, down = (np.linalg.norm(line.coef_[0, usable]) for usable in ([0, 2], [1, 2]))
    loss, lead = model.certify(X, y).loss, line.decision_function(X)
    assert loss.closed and loss.upper == pytest.approx(loss.empirical + 0.1 * max(up, down))
    assert (loss.witness.X[:, :2] >= X[loss.witness.source, :2]).all()
    nearest, found = np.abs(lead) / np.where(lead > 0, down, up), model.decision_radius(X)
    np.testing.assert_allclose(found["lower"], nearest, rtol=1e-6)
    assert (found["upper"] / nearest).between(1 - 1e-9, 1.001).all()
    model.set_params(feature_scale={0: 1}, feature_direction={0: 1})
    assert ((model.decision_radius(X)["status"] == "proved impossible") == (lead > 0)).all()


def test_a_regressors_rows_move_one_way():
    X = pd.DataFrame({"size": np.arange(20.0)})
    line = LinearRegression().fit(X, y := 2 * X["size"] + np.resize([3, -3], 20))
    moves = {"feature_scale": {"size": 1}, "feature_direction": {"size": 1}, "order": math.inf}
    model = WDROBoundRegressor(FrozenEstimator(line), 1, **moves).fit(X, y)
    worst = np.maximum(*((line.predict(rows) - y) ** 2 for rows in (X, X + 1))).mean()
    assert [model.lower_bound_, model.upper_bound_] == pytest.approx([worst, worst])


def test_robust_training_defends_only_the_side_that_rows_move_to():
    """Refused rows rise towards the boundary, or approved ones fall towards it."""
    X = pd.DataFrame(
        {"x": np.resize([-1.0, 1.0], 64) + np.random.default_rng(0).normal(0, 0.05, 64)}
    )
    options = {"order": math.inf, "feature_scale": {"x": 1}, "hidden_layer_sizes": ()}
    options |= {"max_epochs": 30, "learning_rate": 0.3, "random_state": 0}
    for sign in (1, -1):
        model = WDROBoundEstimator(radius=1.4, feature_direction={"x": sign}, **options)
        assert model.fit(X, y := X["x"] > 0).training_ == "adversarial"
        assert model.score(X, y) == model.score(X + 1.4 * sign, y) == 1


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_change_is_printed_in_round_numbers_that_still_flip_the_decision(dtype):
    X = pd.DataFrame({"income": [30_000.5, 38_999.5, 39_000.5], "debt": [0.1, 0.2, 0.5]})
    X = pd.DataFrame(itertools.product(X["income"], [-0.3, 0.3]), columns=X.columns, dtype=dtype)
    y = (X["income"] > 35_000) & (X["debt"] < 0)
    moves = {"feature_scale": {"income": 1000, "debt": 0.1}, "norm": 1}
    model = WDROBoundEstimator(FrozenEstimator(DecisionTreeClassifier().fit(X, y)), 0, **moves)
    model.set_params(feature_direction={"income": 1, "debt": -1}).fit(X, y)
    found = model.decision_radius(X)
    assert found["change"][:3].tolist() == [
        "income from 30,000.5 to 34,501",
        "income from 30,000.5 to 34,501, and debt from 0.3 to 0",
        "",
    ]
    assert model.predict(as_advised(X, found)).all()
    assert (found["upper"] <= 1.001 * found["lower"]).all()


def test_rounding_stays_inside_a_narrow_region_and_inside_the_range():
    X = pd.DataFrame({"x": [0, 7.00002, 7.00004, 7.00006, 9.0]})
    model = WDROBoundEstimator(DecisionTreeClassifier(), 0, feature_scale={"x": 1})
    assert model.fit(X, np.arange(5) == 2).decision_radius(X)["change"][0] == "x from 0 to 7.00004"
    model.set_params(feature_range={"x": (0, 7.000035)})
    assert model.decision_radius(X)["change"][0] == "x from 0 to 7.000035"


def test_the_certificate_and_the_report_state_the_directions_and_the_flips():
    model, (X, y) = certifier("mlp", order=math.inf), table(40, 3)
    curve = pickle.loads(pickle.dumps(model.certify(X, y, [0, 0.9], pos_label=1)))
    shares = [math.ceil(round(1000 * curve[1].flips[k].upper, 6)) / 1000 for k in (1, 0)]
    assert curve.directions == SIGNS and curve[0].flips[0].upper == 0
    said = "flips {:.1%} of the positive decisions and {:.1%} of the negative decisions"
    assert said.format(*shares) in " ".join(repr(curve).split())
    assert "Can only rise: years.\nCan only fall: late." in repr(curve)
    wide = model.set_params(radius=0.9).certify(X, y, confidence=0.9)
    assert f"{shares[1]:.1%} of the decisions for class 0" in repr(wide)
    term = math.sqrt(math.log(10) / 2 / model.predict(X).sum())
    assert wide.flips[1].upper == pytest.approx(curve[1].flips[1].upper + term)
    text = " ".join(audit(model, X, y, sensitive_features=X.index % 2).robustness_notes)
    assert "late down by 2, years up by 3" in text and "Can only rise: years." in text
    assert f"{shares[1]:.1%} of the" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feature_direction": {"wage": 1}}, "feature_direction names 'wage', which is not a col"),
        ({"feature_direction": {"late": "up"}}, "'late' the direction 'up'"),
        ({"feature_direction": {"late": False}}, "'late' the direction False"),
        ({"feature_direction": {"home": 1}}, r"categorical column \('home'\)"),
        ({"feature_direction": {"income": 1}}, r"held fixed \('income'\)"),
        ({"feature_direction": [1, -1, 0, 0]}, "feature_direction"),
    ],
)
def test_refusals(options, message):
    model = WDROBoundEstimator(feature_scale=SCALE, feature_direction=SIGNS, max_epochs=1)
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(*table(30, 0))
