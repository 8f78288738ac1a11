import io
import math
import pickle

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import skops.io
import torch
from scipy import sparse
from sklearn import config_context
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import BaggingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_validate
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PowerTransformer, StandardScaler
from torch import nn

from skfairdro import (
    ConstrainedNNClassifier,
    SmoothedClassifier,
    WDROBoundEstimator,
    WDROBoundRegressor,
)
from skfairdro.metrics import fairness_gap

QUICK = {"hidden_layer_sizes": (16,), "max_epochs": 12, "learning_rate": 0.03, "random_state": 0}
QUICK_MLP = {"module": "mlp", **QUICK}


@pytest.fixture
def people():
    rng = np.random.default_rng(0)
    sex = pd.Series(rng.choice(["f", "m"], 300), name="sex")
    X = pd.DataFrame(
        {
            "age": rng.integers(18, 70, 300),
            "hours": rng.normal(35, 8, 300) + 8 * (sex == "m"),
            "job": pd.Categorical(rng.choice(["a", "b", "c"], 300)),
        }
    )
    score = (X["age"] - 44) / 15 + (X["hours"] - 39) / 6 + rng.normal(size=300)
    return X, pd.Series(np.where(score > 0, "yes", "no")), sex


def linear(X, y, **options):
    """A fitted wrapper around a logistic regression on ``people``."""
    columns = make_column_transformer((OneHotEncoder(), ["job"]), remainder=StandardScaler())
    return WDROBoundEstimator(make_pipeline(columns, LogisticRegression()), **options).fit(X, y)


@pytest.mark.parametrize(
    ("training", "order", "label_cost"),
    [
        ("lipschitz", 1, math.inf),
        ("lipschitz", 1, 1.0),
        ("gradient", 1, 1.0),
        ("gradient", 2, math.inf),
        ("adversarial", 1, 1.0),
        ("adversarial", math.inf, math.inf),
    ],
)
def test_training_lowers_the_worst_loss(people, training, order, label_cost):
    X, y, _ = people
    ball = {"radius": 0.4, "order": order, "label_cost": label_cost, "feature_scale": "std"}
    plain = WDROBoundEstimator(training=None, **ball, **QUICK).fit(X, y)
    robust = WDROBoundEstimator(training=training, **ball, **QUICK).fit(X, y)
    assert robust.certify(X, y).loss.upper < plain.certify(X, y).loss.lower


@pytest.mark.parametrize("training", ["lipschitz", "gradient", "adversarial"])
def test_regression_training_lowers_the_worst_loss_in_the_units_of_y(people, training):
    X = people[0]
    y = 1e6 + 1e3 * (X["age"] + X["hours"])
    ball = {"radius": 1, "feature_scale": "std", "label_cost": 1.0}
    plain = WDROBoundRegressor(training=None, **ball, **QUICK).fit(X, y)
    robust = WDROBoundRegressor(training=training, **ball, **QUICK).fit(X, y)
    assert plain.score(X, y) > 0.97
    assert plain.empirical_loss_ == pytest.approx(np.mean((plain.predict(X) - y) ** 2))
    if training == "adversarial":
        assert robust.lower_bound_ < plain.lower_bound_
    else:
        assert robust.upper_bound_ < plain.upper_bound_


def test_regressor_resumes_where_it_stopped(people):
    X = people[0]
    model = WDROBoundRegressor(warm_start=True, **QUICK).fit(X, 100 + 5 * X["age"])
    before = model.predict(X)
    model.set_params(max_epochs=0).fit(X[:50], 7 * X["age"][:50])
    np.testing.assert_allclose(model.predict(X), before)


def test_radius_zero_gives_the_empirical_values(people):
    X, y, sex = people
    model = WDROBoundEstimator(radius=0, **QUICK).fit(X, y)
    expected = log_loss(y, model.predict_proba(X))
    assert model.lower_bound_ == model.upper_bound_ == pytest.approx(expected)
    table = model.certify(X, y, sensitive_features=sex).to_frame()
    assert table["lower"].equals(table["empirical"]) and table["upper"].equals(table["empirical"])


def test_a_curve_is_each_radius_in_the_order_given(people):
    X, y, sex = people
    model, radii = linear(X, y, feature_scale={"age": 5}), [0.3, 0, 0.01, 0.3]
    curve = model.certify(X, y, np.array(radii), sensitive_features=sex)
    assert len(curve) == 4 and curve.error.upper.shape == (4,)
    for radius, point in zip(radii, curve, strict=True):
        alone = model.certify(X, y, radius, sensitive_features=sex)
        pd.testing.assert_frame_equal(point.to_frame(), alone.to_frame())
    assert "1.5 in age" in repr(curve) and "Held fixed: hours and job" in repr(curve)


@pytest.mark.parametrize("module", ["mlp", "resnet", "transformer"])
def test_witness_keeps_categories_and_missing_cells(people, reference, module):
    X, y, _ = people
    X = X.assign(hours=X["hours"].mask(X.index % 5 == 0))[:60].set_axis(range(60, 0, -1))
    y = y[:60].to_numpy()
    model = WDROBoundEstimator(radius=0.1, feature_scale="std", module=module, **QUICK).fit(X, y)
    loss = model.certify(X, y, method="fast").loss
    witness, source = loss.witness, X.iloc[loss.witness.source].reset_index(drop=True)
    reference.assert_in_ball(model, X, y, witness, 0.1)
    assert witness.X["job"].equals(source["job"]) and witness.X.isna().equals(source.isna())
    attained = witness.weight @ reference.row_losses(model, witness.X, witness.y)
    assert loss.empirical < loss.lower == pytest.approx(attained) and loss.upper < math.inf


@pytest.mark.parametrize("container", [sparse.csr_matrix, sparse.coo_array, pl.DataFrame, list])
def test_containers_give_the_same_certificate(people, container):
    X, y = people[0][["age", "hours"]].to_numpy(), people[1].to_numpy(str)
    expected = WDROBoundEstimator(LogisticRegression(tol=1e-10)).fit(X, y).certify(X, y)
    rows = container(X)
    found = WDROBoundEstimator(LogisticRegression(tol=1e-10)).fit(rows, y).certify(rows, y)
    pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame(), rtol=1e-4)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_witness_of_a_model_with_only_probabilities_can_be_rescored(people):
    X, y = people[0][["age", "hours"]], people[1]
    inner = make_pipeline(StandardScaler(), MLPClassifier((8,), max_iter=60, random_state=0))
    model = WDROBoundEstimator(FrozenEstimator(inner.fit(X, y)), radius=1).fit(X, y)
    loss = model.certify(X, y).loss
    witness = loss.witness
    rescored = log_loss(witness.y, inner.predict_proba(witness.X), sample_weight=witness.weight)
    assert loss.empirical < loss.lower == pytest.approx(rescored) and loss.upper < math.inf
    assert not hasattr(model, "decision_function") and model.training_ is None


class Squares(nn.Linear):
    def forward(self, x):
        return super().forward((x / 40) ** 2 - 1)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"estimator": BaggingClassifier(n_estimators=3, random_state=0)}, "BaggingClassifier"),
        ({"estimator": SmoothedClassifier(n_samples=20, **QUICK)}, "SmoothedClassifier"),
        ({"module": Squares(2, 1), **QUICK, "hidden_layer_sizes": (64, 32)}, "Squares"),
    ],
)
def test_an_unknown_model_gets_witnesses_and_trivial_bounds(people, reference, options, name):
    X, y, sex = people[0][["age", "hours"]][:80], people[1][:80], people[2][:80]
    model = WDROBoundEstimator(**{"radius": 1, "random_state": 0, **options}).fit(X, y)
    found = model.certify(X, y, sensitive_features=sex)
    assert (model.upper_bound_, found.loss.upper) == (math.inf, math.inf)
    assert found.error.upper == found.gap.upper == 1
    assert name in model.reason_ and name in repr(found)
    witness = found.error.witness
    reference.assert_in_ball(model, X, y, witness, 1)
    attained = witness.weight @ (model.predict(witness.X) != witness.y)
    assert found.error.empirical < found.error.lower == pytest.approx(attained)
    assert found.loss.lower > found.loss.empirical


def test_moves_that_an_unknown_step_refuses_are_left_out(people):
    X, y = people[0][["age", "hours"]], people[1]
    inner = make_pipeline(PowerTransformer("box-cox"), LogisticRegression())
    found = WDROBoundEstimator(inner, radius=0.5).fit(X, y).certify(X, y)
    assert found.loss.lower > found.loss.empirical and found.error.lower > found.error.empirical


def test_a_float32_witness_holds_row_by_row_and_coarse_columns_are_named(people):
    X, y = people[0][["age", "hours"]].to_numpy(), people[1]
    module = nn.Linear(2, 1)
    module.weight.data, module.bias.data = torch.tensor([[0.07, 0.17]]), torch.tensor([-9.7])
    model = WDROBoundEstimator(module=module, max_epochs=0, radius=1).fit(X, y)
    found = model.certify(X, y)
    witness = found.error.witness
    alone = [model.module_(torch.tensor(row).float()).item() > 0 for row in witness.X]
    assert found.error.lower == pytest.approx(witness.weight @ (alone != (witness.y == "yes")))
    assert not found.notes
    module.bias.data -= 0.17 * 2e5  # float32 now rounds the second column to 0.016
    far = X + np.array([0, 2e5])
    found = WDROBoundEstimator(module=module, max_epochs=0, radius=1).fit(far, y).certify(far, y)
    assert found.error.upper == 1 and "rounding changes its outputs" in found.error.reason


def test_an_estimator_that_works_in_place_leaves_the_rows_alone(people):
    X, y = people[0][["age", "hours"]].to_numpy(), people[1]
    model = WDROBoundEstimator(make_pipeline(StandardScaler(copy=False), LogisticRegression()))
    model.fit(X.copy(), y)
    assert model.empirical_loss_ == pytest.approx(log_loss(y, model.predict_proba(X)))


def test_random_predictions_are_refused(people):
    with pytest.raises(ValueError, match="random"):
        WDROBoundEstimator(DummyClassifier(strategy="stratified")).fit(*people[:2])


def test_small_and_missing_groups_can_be_left_out(people):
    X, y, sex = people
    sex = sex.mask(sex.index < 5, "x").mask(sex.index > 290)
    settings = {"sensitive_features": sex, "missing_groups": "ignore", "min_group_size": 10}
    model = linear(X, y)
    found = model.certify(X, y, **settings)
    assert "x (5 rows)" in repr(found)
    assert found.gap.empirical == pytest.approx(model.certify(X, y, 0, **settings).gap.upper)
    assert not found.gap.witness.distance[found.gap.witness.source < 5].any()


def test_a_fair_model_trains_robustly_under_its_bound(people):
    X, y, sex = people
    fair = ConstrainedNNClassifier(
        "equal_opportunity", 0.04, pos_label="no", threshold=0.6, **QUICK_MLP
    )
    ball = {"radius": 0.2, "feature_scale": "std"}
    fair.set_params(max_epochs=60)
    plain = WDROBoundEstimator(fair, training=None, **ball).fit(X, y, sensitive_features=sex)
    model = WDROBoundEstimator(fair, **ball).fit(X, y, sensitive_features=sex)
    assert model.feasible_ and model.gap_ <= 0.04 and model.upper_bound_ < plain.lower_bound_
    assert not hasattr(fair, "gap_")

    gap = model.certify(X, y, 0.01, sensitive_features=sex, constraint="equal_opportunity").gap
    witness = gap.witness
    attained = fairness_gap(
        witness.y,
        model.predict(witness.X),
        sensitive_features=sex.to_numpy()[witness.source],
        constraint="equal_opportunity",
        pos_label="no",
        sample_weight=witness.weight,
    )
    assert gap.empirical == pytest.approx(model.gap_)
    assert gap.empirical < gap.lower == pytest.approx(attained)
    assert gap.upper - gap.lower < 0.2 * (gap.lower - gap.empirical)


def test_groups_come_from_sensitive_columns(people):
    X, y, sex = people
    fair = ConstrainedNNClassifier(sensitive_columns="sex", **QUICK_MLP)
    model = WDROBoundEstimator(fair).fit(X.assign(sex=(sex == "m") * 1.0), y)
    found = model.certify(X.assign(sex=(sex == "m") * 1.0), y)
    assert found.gap.empirical == pytest.approx(model.gap_) and "sex" in found.fixed
    assert model.certify(X, y).gap is None
    assert model.certify(X, y, sensitive_features=sex).gap.upper == pytest.approx(found.gap.upper)


def test_groups_are_routed_to_a_fair_model(people):
    X, y, sex = people
    model = WDROBoundEstimator(ConstrainedNNClassifier(**QUICK_MLP))
    with config_context(enable_metadata_routing=True):
        options = {"params": {"sensitive_features": sex}, "return_estimator": True}
        results = cross_validate(make_pipeline(model), X, y, cv=2, **options)
    assert all(fitted[-1].feasible_ for fitted in results["estimator"])
    piped = WDROBoundEstimator(make_pipeline(model.estimator)).fit(X, y, sensitive_features=sex)
    assert piped.estimator_[-1].feasible_


def test_an_input_that_repeats_the_groups_is_held_fixed_for_the_gap(people):
    X, y, sex = people
    X = X.assign(male=(sex == "m") * 1.0)
    found = linear(X, y, radius=0.05).certify(X, y, sensitive_features=sex)
    assert set(found.gap.witness.X["male"]) == {0, 1} and "male" in found.notes[0]
    assert len(set(found.loss.witness.X["male"])) > 2


def _through_joblib(model):
    file = io.BytesIO()
    joblib.dump(model, file)
    return joblib.load(io.BytesIO(file.getvalue()))


def _through_skops(model):
    data = skops.io.dumps(model)
    return skops.io.loads(data, trusted=skops.io.get_untrusted_types(data=data))


@pytest.mark.parametrize(
    "model",
    [
        WDROBoundEstimator(**QUICK),
        WDROBoundEstimator(ConstrainedNNClassifier(None, **QUICK_MLP)),
        WDROBoundRegressor(feature_scale={"age": 5}, **QUICK),
        WDROBoundRegressor(Ridge(), order=math.inf),
    ],
)
def test_saved_models_give_the_same_certificate(people, model):
    X, y = people[0][["age", "hours"]], (people[1] == "yes") * 1
    expected = model.fit(X, y).certify(X[:20], y[:20], method="fast").to_frame()
    assert b"skfairdro.wdro._training" not in pickle.dumps(model)
    copy = _through_skops(_through_joblib(pickle.loads(pickle.dumps(model))))
    assert copy.upper_bound_ == model.upper_bound_
    pd.testing.assert_frame_equal(copy.certify(X[:20], y[:20], method="fast").to_frame(), expected)


def test_fit_and_certify_leave_the_global_generators_alone(people):
    X, y, _ = people
    before = torch.get_rng_state()
    model = WDROBoundEstimator(training="adversarial", **QUICK)
    first, second = (model.fit(X, y).certify(X[:20], y[:20]).to_frame() for _ in range(2))
    assert first.equals(second) and torch.get_rng_state().equal(before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radius": -0.1}, "radius must be"),
        ({"order": 0.5}, "order must be"),
        ({"norm": 3}, "norm must be"),
        ({"label_cost": 0}, "label_cost must be"),
        ({"loss": "squared_error"}, "loss must be"),
        ({"estimator": Ridge()}, "estimator must be"),
        ({"estimator": LogisticRegression(), "training": "gradient"}, "training cannot apply"),
        ({"estimator": ConstrainedNNClassifier(), "max_epochs": 3}, "max_epochs cannot apply"),
        ({"estimator": ConstrainedNNClassifier(), "loss": "hinge"}, "loss cannot apply"),
        ({"module": Squares(6, 1), "training": "lipschitz"}, "lipschitz' cannot apply.*Squares"),
    ],
)
def test_fit_refuses_by_name(people, options, message):
    with pytest.raises(ValueError, match=message):
        WDROBoundEstimator(**options).fit(*people[:2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radius": [0.1, -1]}, "radius must be"),
        ({"radius": []}, "radius is empty"),
        ({"method": "best"}, "method must be"),
        ({"constraint": "predictive_parity"}, "no derived worst case"),
        ({"constraint": "disparate_impact"}, "pos_label"),
        ({"constraint": "equal_opportunity"}, "pos_label"),
        ({"constraint": "equalized_odds", "sensitive_features": [0] + [1] * 299}, "no rows"),
        ({"confidence": 0.95}, "per_group=True"),
        ({"confidence": 0.3}, "confidence must be"),
        ({"confidence": 0.9, "sample_weight": np.ones(300)}, "unweighted"),
        ({"per_group": True, "sensitive_features": None}, "per_group concerns"),
        ({"sensitive_features": [0] * 300}, "no two groups"),
        ({"sensitive_features": [0, 1]}, "inconsistent numbers"),
    ],
)
def test_certify_refuses_by_name(people, options, message):
    X, y, sex = people
    with pytest.raises(ValueError, match=message):
        linear(X, y).certify(X, y, **{"sensitive_features": sex, **options})


def test_gaps_on_labels_are_refused_if_labels_can_change(people):
    X, y, sex = people
    with pytest.raises(ValueError, match="label_cost"):
        linear(X, y, label_cost=1).certify(
            X, y, sensitive_features=sex, constraint="equalized_odds"
        )
