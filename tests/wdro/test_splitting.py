"""Brackets over levels, ranges and whole numbers, against every move and a linear program."""

import itertools
import math
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler
from sklearn.svm import SVC, SVR

from skfairdro import ConstrainedNNClassifier, WDROBoundEstimator, WDROBoundRegressor, audit

SCALE, COST = {"late": 2.0, "years": 3.0}, {"home": 0.7}
MOVES = {"feature_scale": SCALE, "category_cost": COST, "feature_range": "observed"}
VALUES = {"late": range(4), "years": range(1, 8), "home": ["family", "own", "rent"]}


def table(n, seed, n_classes=2):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({name: rng.choice(list(values), n) for name, values in VALUES.items()})
    X = X.astype({"home": "category", "late": "int8"}).assign(income=rng.normal(size=n))
    merit = X["income"] - 0.8 * X["late"] + np.sin(X["years"]) + 1.2 * (X["home"] == "own")
    merit += rng.normal(size=n) / 2
    return X, pd.qcut(merit, n_classes, labels=False).to_numpy()


def encoded(*steps):
    columns = make_column_transformer((OneHotEncoder(), ["home"]), remainder=StandardScaler())
    return make_pipeline(columns, *steps)


MODELS = {
    "unreadable": lambda: encoded(PolynomialFeatures(), LogisticRegression()),
    "linear": lambda: encoded(LogisticRegression()),
    "boosting": lambda: HistGradientBoostingClassifier(max_iter=12, max_depth=3),
    "mlp": lambda: ConstrainedNNClassifier(
        None,
        module="mlp",
        hidden_layer_sizes=(8, 6),
        max_epochs=25,
        learning_rate=0.03,
        threshold=0.5,
        random_state=0,
    ),
    "curves": lambda: ConstrainedNNClassifier(None, max_epochs=25, random_state=0),
}


def frozen(name, n_classes=2, **options):
    X, y = table(300, 0, n_classes)
    model = FrozenEstimator(MODELS[name]().fit(X, y))
    return WDROBoundEstimator(model, **(MOVES | options)).fit(X[:100], y[:100])


def neighbours(X, norm):
    """Every row with every allowed change, and the distances as (rows, changes)."""
    grid = pd.DataFrame(itertools.product(*VALUES.values()), columns=list(VALUES))
    start = X.iloc[np.arange(len(X)).repeat(len(grid))].reset_index(drop=True)
    moved = start.assign(**pd.concat([grid] * len(X), ignore_index=True)).astype(X.dtypes)
    return moved, distances(start, moved, norm).reshape(len(X), -1)


def distances(start, moved, norm):
    steps = [(moved[c].to_numpy(float) - start[c].to_numpy(float)) / s for c, s in SCALE.items()]
    steps.append(COST["home"] * (moved["home"].to_numpy() != start["home"].to_numpy()))
    return np.linalg.norm(steps, norm, axis=0)


@pytest.fixture
def worst_mean(reference):
    def solve(values, distance, radius, order):
        weight = np.full(len(values), 1 / len(values))
        return reference.best_transport(values, distance, weight, radius + 1e-12, order)

    return solve


def log_losses(model, X, y):
    return -np.log(model.predict_proba(X)[np.arange(len(y)), y])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("order", "norm", "n_classes", "radii"),
    [
        (1, 2, 2, [0.03, 0.3]),
        (2, 1, 3, [0.3]),
        (math.inf, math.inf, 2, [1 / 3, 0.7]),
        (math.inf, 2, 3, [1.0]),
    ],
)
def test_brackets_close_on_the_answer_of_a_linear_program(
    worst_mean, name, order, norm, n_classes, radii
):
    model, (X, y) = frozen(name, n_classes, order=order, norm=norm), table(25, 1, n_classes)
    moved, distance = neighbours(X, norm)
    labels = y.repeat(distance.shape[1])
    values = {
        "error": 1.0 * (model.predict(moved) != labels),
        "loss": log_losses(model, moved, labels),
    }
    for radius, certificate in zip(radii, model.certify(X, y, radii), strict=True):
        for quantity, value in values.items():
            bracket = getattr(certificate, quantity)
            worst = worst_mean(value.reshape(distance.shape), distance, radius, order)
            assert bracket.closed and bracket.upper == pytest.approx(worst, rel=1e-6)
        witness = certificate.loss.witness
        assert (witness.X.dtypes == X.dtypes).all()
        assert all(witness.X[name].isin(list(values)).all() for name, values in VALUES.items())
        moves = distances(X.iloc[witness.source], witness.X, norm)
        spent = moves.max() if order == math.inf else (witness.weight @ moves**order) ** (1 / order)
        assert spent <= radius * (1 + 1e-9)
        attained = witness.weight @ log_losses(model, witness.X, witness.y)
        assert attained == pytest.approx(certificate.loss.lower)


@pytest.mark.parametrize("name", ["unreadable", "boosting", "mlp"])
@pytest.mark.parametrize("order", [1, math.inf])
def test_stopping_early_is_sound(name, order):
    model, (X, y) = frozen(name, order=order, radius=0.1 if order == 1 else 0.8), table(25, 2)
    groups = {"sensitive_features": X["income"] > 0, "min_group_size": 1}
    exact = model.certify(X, y, **groups)
    assert exact.gap.closed and not exact.notes
    for max_splits in (0, 7, 150):
        early = model.certify(X, y, max_splits=max_splits, **groups)
        for quantity in ("loss", "error", "gap"):
            bracket, worst = getattr(early, quantity), getattr(exact, quantity).upper
            assert bracket.lower <= worst + 1e-7 and worst <= bracket.upper + 1e-7
        assert max_splits or "ran out of splits" in repr(early)


@pytest.mark.parametrize("name", ["unreadable", "curves"])
def test_labels_move_with_the_rows(worst_mean, name):
    model, (X, y) = frozen(name, label_cost=0.5, radius=0.2), table(15, 3)
    moved, distance = neighbours(X, 2)
    labels = y.repeat(distance.shape[1])
    losses = [
        log_losses(model, moved, each).reshape(distance.shape) for each in (labels, 1 - labels)
    ]
    worst = worst_mean(np.hstack(losses), np.hstack([distance, distance + 0.5]), 0.2, 1)
    loss = model.certify(X, y).loss
    assert loss.closed and loss.upper == pytest.approx(worst)


@pytest.mark.parametrize("inner", [encoded(SVR()), HistGradientBoostingRegressor(max_iter=9), None])
def test_a_regressors_bracket_closes(worst_mean, inner):
    X, y = table(200, 0, 20)
    own = {"max_epochs": 20, "hidden_layer_sizes": (8,), "training": None} if inner is None else {}
    model = WDROBoundRegressor(inner, 0.3, random_state=0, **MOVES, **own).fit(X, y)
    moved, distance = neighbours(X[:15], 2)
    losses = (model.predict(moved).reshape(distance.shape) - y[:15, None]) ** 2
    loss = model.certify(X[:15], y[:15]).loss
    assert loss.closed and loss.upper == pytest.approx(worst_mean(losses, distance, 0.3, 2))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("norm", "n_classes"), [(1, 2), (math.inf, 3)])
def test_the_decision_radius_is_the_distance_to_the_nearest_other_decision(name, norm, n_classes):
    model, (X, _) = frozen(name, n_classes, norm=norm), table(30, 4)
    X = X.assign(income=2.5 * X["income"]).set_axis(X.index + 100)
    moved, distance = neighbours(X, norm)
    other = model.predict(moved).reshape(distance.shape) != model.predict(X)[:, None]
    nearest, found = np.where(other, distance, np.inf).min(axis=1), model.decision_radius(X)
    assert (found["lower"] <= nearest).all()
    np.testing.assert_allclose(found[["lower", "upper"]], np.c_[nearest, nearest], rtol=1e-8)
    assert np.isinf(nearest).any() or name in ("boosting", "curves")
    assert found.index.equals(X.index) and found.attrs["held_fixed"] == ["income"]
    for index, row in found[np.isfinite(nearest)][:6].iterrows():
        changed = X.loc[[index]].copy()
        for column, _, _, _, value in map(str.split, row["change"].split(", and ")):
            changed.loc[index, column] = value.strip("'") if column == "home" else int(value)
        assert model.predict(changed)[0] == row["new_label"] != row["label"]


def test_an_unreadable_model_with_real_moves_keeps_its_lower_bounds():
    model, (X, y) = frozen("unreadable", feature_scale={"income": 1}, radius=0.1), table(30, 5)
    error = model.certify(X, y).error
    assert error.empirical < error.lower < error.upper == 1 and "PolynomialFeatures" in error.reason
    with pytest.warns(UserWarning, match="Nothing is proved"):
        found = model.decision_radius(X)
    in_range = X["income"].abs() < 1.9
    assert (found["lower"][in_range] == 0).all() and np.isfinite(found["upper"]).mean() > 0.8


def test_moves_that_no_split_has_refined_end_near_the_boundary():
    """The model is not read, and its boundary is a line at a known distance from each row."""
    X = np.random.default_rng(0).normal(size=(60, 2))
    line = SVC(kernel="linear").fit(X, X @ [1, 2] > 0)
    model = WDROBoundEstimator(FrozenEstimator(line), 0, loss="hinge").fit(X, line.predict(X))
    with pytest.warns(UserWarning, match="Nothing is proved"):
        found = model.decision_radius(X, max_splits=0)["upper"]
    leads, weights = np.abs(line.decision_function(X)), np.abs(line.coef_)
    assert (found >= leads / np.linalg.norm(weights)).all()
    assert np.median(found / (leads / weights.max())) < 1.005  # the best move of one column


@pytest.mark.parametrize("name", ["linear", "mlp", "curves", "boosting"])
def test_real_moves_and_levels_are_not_beaten_by_a_fine_grid(name):
    moves = {"feature_scale": {"income": 1}, "feature_range": None}
    model, (X, y) = frozen(name, order=math.inf, radius=0.9, **moves), table(20, 6)
    start = X.iloc[np.arange(20).repeat(3 * 201)].reset_index(drop=True)
    step, home = np.tile(np.linspace(-1, 1, 201), 60), np.tile(np.repeat(VALUES["home"], 201), 20)
    room = np.where(home == start["home"], 0.9, np.sqrt(0.9**2 - 0.7**2))
    moved = start.assign(income=start["income"] + step * room, home=home).astype(X.dtypes)
    worst = log_losses(model, moved, y.repeat(603)).reshape(20, -1).max(axis=1).mean()
    certificate = model.certify(X, y)
    assert worst <= certificate.loss.upper + 1e-9 and certificate.loss.upper < 1.02 * worst
    wrong = (model.predict(moved) != y.repeat(603)).reshape(20, -1)
    assert certificate.error.upper == pytest.approx(wrong.any(axis=1).mean())


def test_a_lipschitz_bound_is_withdrawn_when_levels_move():
    X, y = table(30, 7)
    loss = frozen("linear", feature_range=None).certify(X, y, 0.1).loss
    assert (
        loss.upper == math.inf and "change of level" in loss.reason and loss.lower > loss.empirical
    )


def test_only_categories_move_and_odd_rows_keep_their_values():
    X, y = table(300, 0)
    X = X.astype({"home": object})
    model = WDROBoundEstimator(feature_scale={}, category_cost=COST, order=math.inf, radius=1)
    model = pickle.loads(pickle.dumps(model.set_params(max_epochs=9, training=None).fit(X, y)))
    X, y = X[:40].copy(), y[:40]
    X.loc[:3, "home"], X.loc[4:7, "home"] = None, "boat"
    each = [X, *(X.assign(home=X["home"].where(X["home"].isna(), v)) for v in VALUES["home"])]
    certificate = model.certify(X, y)
    worst = np.max([log_losses(model, rows, y) for rows in each], axis=0).mean()
    assert certificate.loss.closed and certificate.loss.upper == pytest.approx(worst)
    assert certificate.fixed == ["late", "years", "income"] and "0.7 in home" in repr(certificate)


def test_a_categorical_input_that_repeats_the_groups_stays_for_the_gap():
    model, (X, y) = frozen("unreadable", order=math.inf, radius=0.8), table(60, 8)
    certificate = model.certify(X, y, sensitive_features=X["home"])
    witness = certificate.gap.witness
    assert certificate.fixed_for_gap == ("home",) and witness.distance.any()
    assert (witness.X["home"].to_numpy() == X["home"].to_numpy()[witness.source]).all()


def test_the_audit_states_the_levels_and_ranges_that_its_bound_assumes():
    model, (X, y) = frozen("unreadable", order=math.inf, radius=0.7), table(70, 8)
    text = " ".join(str(audit(model, X, y, sensitive_features=X["income"] > 0)).split())
    assert "home to another level" in text and "only to values that feature_range allows" in text
    assert "late 0 to 3" in text


def test_the_progress_bar_shows_the_splits(capsys):
    frozen("unreadable", verbose=1).certify(*table(10, 9), max_splits=4321)
    assert "/4321" in capsys.readouterr().err
