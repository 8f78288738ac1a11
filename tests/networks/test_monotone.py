import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from torch import nn

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier
from skfairdro._data.groups.arguments import GroupData
from skfairdro._models.stack import describe
from skfairdro.export import onnx_inputs, to_onnx
from skfairdro.fairness._path import fit_path

SIGNS = {"late": 1, "pay": -1}


def loans(n=2400):
    """The truth runs against both signs in places, so only the constraint can keep them."""
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=n)
    X = pd.DataFrame(
        {
            "job": rng.choice(["clerk", "nurse"], n),
            "late": rng.integers(0, 60, n).astype(float),
            "free": rng.normal(group, 1),
            "pay": np.where(rng.random(n) < 0.1, np.nan, rng.normal(group, 1)),
        }
    )
    risk = np.sin(X["late"] / 4) + X["late"] / 30 - 3 * (X["late"] == 31) + X["free"] ** 2 / 2
    risk += X["pay"].fillna(1) * np.where(X["job"] == "nurse", 0.5, -2)
    return X, (risk + rng.logistic(size=n) > 1) * 1, group


def monotone(**params):
    settings = {"bound": 0.01, "monotonic_cst": SIGNS, "max_epochs": 12, "random_state": 0}
    return ConstrainedNNClassifier(**settings | params)


def worst_fall(score, X, signs=SIGNS):
    """The most that the score moves the wrong way as a column sweeps its values and beyond."""
    falls = []
    for name, sign in signs.items():
        values = np.unique([*X[name].dropna()[:150], *np.linspace(-5, 70, 150), -1e9, 1e9])
        rows = X.iloc[np.arange(30).repeat(len(values))].assign(**{name: np.tile(values, 30)})
        falls.append(-(sign * np.diff(score(rows).reshape(30, -1))).min())
    return max(falls)


def test_the_attack_finds_the_falls_of_a_free_net():
    X, y, group = loans()
    free = monotone(monotonic_cst=None).fit(X, y, sensitive_features=group)
    assert min(worst_fall(free.decision_function, X, {n: s}) for n, s in SIGNS.items()) > 0.05


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"bound": 0.001, "margin": None},
        {"constraint": "equalized_odds", "bound": 0.06},
        {"confidence": 0.9, "bound": 0.1},
        {"hidden_layer_sizes": ()},
        {"hidden_layer_sizes": (7, 5, 4), "selection_rate": 0.3, "pos_label": 0},
        *({"solver": s, "max_epochs": 2} for s in ("ssl_alm", "switching", "ghost", "pbm")),
    ],
)
def test_no_way_of_fitting_breaks_a_sign(params):
    X, y, group = loans()
    model = monotone(**params).fit(X, y, sensitive_features=group)
    model = pickle.loads(pickle.dumps(model))
    assert worst_fall(model.decision_function, X) < 1e-12
    assert model.feasible_ and np.ptp(model.predict(X))


def test_signs_hold_when_the_repair_has_only_signed_weights():
    X, y, group = loans()
    X, signs = X[["late", "free"]], {"late": 1, "free": 1}
    model = monotone(monotonic_cst=signs, bound=1).fit(X, y, sensitive_features=group)
    model.set_params(bound=0.05).enforce_bound(X, y, sensitive_features=group)
    assert model.feasible_ and worst_fall(model.decision_function, X, signs) < 1e-12


def test_signs_hold_in_a_stream_a_frontier_a_vote_and_an_onnx_file():
    runtime = pytest.importorskip("onnxruntime")
    X, y, group = loans()
    stream = monotone().partial_fit(
        X[:99].assign(pay=np.nan), y[:99], sensitive_features=group[:99]
    )
    stream.partial_fit(X, y, sensitive_features=group).enforce_bound(X, y, sensitive_features=group)
    session = runtime.InferenceSession(to_onnx(stream).SerializeToString())
    smoothed = SmoothedClassifier(monotone(constraint=None), n_samples=20, random_state=0).fit(X, y)
    bounds = [0.3, 0.1, 0.07, 0.04, 0.01]
    frontier = fit_path(monotone(), X, y, GroupData(group), bounds)
    for score in (
        lambda rows: session.run(None, onnx_inputs(session, rows))[1][:, 1],
        smoothed.estimator_.decision_function,
        *(model.decision_function for _, model in frontier),
    ):
        assert worst_fall(score, X) < 1e-12


@pytest.mark.filterwarnings("ignore:The model")
@given(st.integers(0, 999), st.lists(st.integers(1, 7), max_size=3))
def test_any_weights_are_monotone_once_projected(seed, sizes):
    X, y, _ = loans(300)
    model = monotone(constraint=None, hidden_layer_sizes=sizes, max_epochs=0).fit(X, y)
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.module_.parameters():
        nn.init.normal_(parameter, generator=generator)
    describe(model).net.architecture.projection()()
    assert worst_fall(model.decision_function, X) < 1e-9


@pytest.mark.parametrize("given", [[0, 1, 0, -1], np.array([0.0, 1, 0, -1]), pd.Series(SIGNS)])
def test_an_array_means_the_same_as_a_dict(given):
    X, y, _ = loans(300)
    first, second = (monotone(constraint=None, monotonic_cst=c).fit(X, y) for c in (SIGNS, given))
    assert_array_equal(first.decision_function(X), second.decision_function(X))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"monotonic_cst": {"job": 1}}, "'job', which is categorical"),
        ({"monotonic_cst": {"Late": 1}}, "'Late', which is not a column"),
        ({"monotonic_cst": {"late": 2}}, "'late' the sign 2"),
        ({"monotonic_cst": {"late": "up"}}, "'late' the sign 'up'"),
        ({"monotonic_cst": [1, 0]}, "each of the 4 columns"),
        ({"monotonic_cst": 1}, "monotonic_cst"),
        ({"module": "mlp"}, "monotonic_cst cannot be .*module='mlp'"),
        ({"module": nn.Linear(7, 1)}, "monotonic_cst cannot be .*your own"),
    ],
)
def test_what_cannot_keep_a_sign_is_refused(params, message):
    X, y, _ = loans(300)
    with pytest.raises(ValueError, match=message):
        monotone(constraint=None, **params).fit(X, y)


def test_more_classes_and_new_signs_on_a_warm_start_are_refused():
    X, y, group = loans(300)
    with pytest.raises(ValueError, match=r"monotonic_cst .* more than two classes"):
        monotone(constraint=None).fit(X, y + group)
    model = monotone(constraint=None, monotonic_cst=None, warm_start=True).fit(X, y)
    with pytest.raises(ValueError, match="monotonic_cst has changed"):
        model.set_params(monotonic_cst=SIGNS).fit(X, y)
