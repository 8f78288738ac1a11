"""Attempts to break certificates. Each also runs on inflated radii, where it must succeed."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from torch import nn

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier
from skfairdro.datasets import load_acs_income

ALPHA = 0.1
N_BANKS = 100
WEIGHTS = np.array([2.0, -0.1, 0.05])
SCALES = [None, {0: 0.5, 1: 4.0}]


def linear_model(kind, **parameters):
    """sign(WEIGHTS . x) as a module or as a frozen scikit-learn model."""
    if kind == "module":
        module = nn.Linear(3, 1, bias=False, dtype=torch.float64)
        module.weight.data = torch.tensor(WEIGHTS[None])
        parameters |= {"module": module, "max_epochs": 0}
    else:
        base = LogisticRegression().fit(np.eye(3), [0, 1, 1])
        base.coef_, base.intercept_ = WEIGHTS[None], np.zeros(1)
        parameters |= {"estimator": FrozenEstimator(base)}
    return SmoothedClassifier(sigma=1.0, random_state=0, **parameters).fit(np.eye(3), [0, 1, 1])


def row_at(distance, model):
    """A row of class 1 at exactly this distance from the boundary, in the model's norm."""
    scale = np.array([model.feature_scale_.get(j, 0) for j in range(3)])
    dual = 2 if model.noise == "gaussian" else np.inf
    return np.array([[distance * np.linalg.norm(WEIGHTS * scale, dual) / WEIGHTS[0], 0, 0]])


def over_banks(model, ask):
    answers = []
    for model.seed_ in range(N_BANKS):
        answers.append(ask())
    return np.array(answers)


def too_often(failures):
    return stats.binomtest(int(failures.sum()), N_BANKS, ALPHA, "greater").pvalue < 0.001


@pytest.mark.parametrize("kind", ["module", "frozen"])
@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("noise", ["gaussian", "uniform"])
def test_radii_exceed_the_distance_to_a_linear_boundary_at_most_alpha(kind, scale, noise):
    model = linear_model(kind, noise=noise, feature_scale=scale, alpha=ALPHA)
    row = row_at(0.8, model)
    radii = over_banks(model, lambda: model.certify(row, 500)["radius"].item())
    assert not too_often(radii > 0.8)
    assert too_often(1.15 * radii > 0.8)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("noise", ["gaussian", "uniform"])
def test_early_stopping_certifies_past_a_linear_boundary_at_most_alpha(scale, noise):
    model = linear_model("module", noise=noise, feature_scale=scale, alpha=ALPHA)
    row = row_at(0.799, model)
    assert not too_often(over_banks(model, lambda: model.certified_accuracy(row, [1], 0.8, 1000)))
    inflated = over_banks(model, lambda: model.certified_accuracy(row, [1], 0.8 / 1.15, 1000))
    assert too_often(inflated)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("noise", ["gaussian", "uniform"])
def test_radii_approach_the_distance_as_samples_grow(scale, noise):
    model = linear_model("module", noise=noise, feature_scale=scale)
    row = row_at(0.8, model)
    slack = [0.8 - model.certify(row, n)["radius"].item() for n in (100, 3000, 200_000)]
    assert slack[0] > slack[1] > slack[2] > 0
    assert slack[2] < 0.02


def test_noise_far_below_float32_rounding_still_measures_the_distance():
    model = linear_model("module")
    X = np.array([[1e9 + 0.4, 2e10, 0], [1e9 - 0.4, 2e10, 0], [0, 0, 1]])
    certificates = model.fit(X, [1, 0, 1]).certify(X[:2])
    assert certificates["label"].tolist() == [1, 0]
    assert certificates["radius"].between(0.3, 0.4).all()


def flips(model, X, inflation=1.0, judge=None):
    """How many rows change label somewhere on the rim or inside of their certified balls.

    With two movable columns, a fine grid of directions is an exhaustive attack. A change counts
    only if it is beyond the sampling error of 2,000 votes.
    """
    certificates = model.certify(X, 2000).query("not abstained")
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    moves = np.column_stack([np.cos(angles), np.sin(angles)])
    moves /= np.linalg.norm(moves, certificates.attrs["norm"], axis=1, keepdims=True)
    moves = np.vstack([moves, moves[::4] / 2]) * list(model.feature_scale_.values())
    rows = certificates.index.repeat(len(moves))
    moved, names = X.loc[rows].copy(), list(model.feature_scale_)
    radii = inflation * certificates.loc[rows, ["radius"]].to_numpy()
    moved[names] = moved[names] + radii * np.tile(moves, (len(certificates), 1))
    shares = copy.copy(judge or model).set_params(n_samples=2000).vote_shares(moved)
    own = shares[range(len(rows)), np.searchsorted(model.classes_, certificates["label"][rows])]
    assert len(certificates) > len(X) / 2
    return rows[own < shares.max(axis=1) - 0.05].nunique()


def make_rings(n_rows=600):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(n_rows, 2)) * [1, 10], columns=["a", "b"])
    y = np.digitize(np.hypot(X["a"], X["b"] / 10), [0.9, 1.6])
    X.loc[::6, "b"] = np.nan
    return X, y


@pytest.mark.parametrize(
    "parameters",
    [
        {"max_epochs": 40},
        {"max_epochs": 40, "feature_scale": {"a": 1, "b": 10}},
        {"max_epochs": 40, "feature_scale": "std", "noise": "uniform"},
        {"estimator": HistGradientBoostingClassifier(max_iter=3, max_depth=3)},
    ],
)
def test_no_move_inside_a_certified_ball_changes_the_label(parameters):
    X, y = make_rings()
    model = SmoothedClassifier(sigma=0.3, random_state=0, **parameters).fit(X, y)
    assert flips(model, X[:16]) == 0
    assert flips(model, X[:16], inflation=1.6) > 0


def test_gradient_attack_in_many_dimensions_changes_no_label():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 10))
    y = np.digitize(X[:, 0] * X[:, 1] + X[:, 2:5].sum(axis=1), [-1, 1])
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 3))
    model = SmoothedClassifier(sigma=0.5, module=module, max_epochs=40, n_samples=10_000)
    certificates = model.set_params(random_state=0).fit(X, y).certify(X[:30]).query("radius > 0")
    rows = torch.tensor(X[certificates.index], dtype=torch.float32)
    labels = certificates["label"].to_numpy()

    def n_changed(inflation):
        radii = inflation * torch.tensor(certificates[["radius"]].to_numpy(np.float32))
        delta = torch.zeros_like(rows)
        for _ in range(15):
            delta.requires_grad_()
            logits = model.module_(rows + delta + 0.5 * torch.randn(300, *rows.shape))
            own = (3 * logits).softmax(dim=2).mean(dim=0)[range(len(rows)), labels.tolist()]
            (gradient,) = torch.autograd.grad(own.log().sum(), delta)
            delta = delta.detach() - radii / 3 * nn.functional.normalize(gradient, eps=1e-30)
            delta *= (radii / delta.norm(dim=1, keepdim=True)).clamp(max=1)
        return (model.predict((rows + delta).numpy()) != labels).sum()

    assert n_changed(1.0) == 0
    assert n_changed(1.5) > len(rows) / 4


@pytest.mark.parametrize("cutoff", [{}, {"selection_rate": 0.2}])
def test_certificates_of_a_fair_model_survive_the_attack(cutoff):
    acs = load_acs_income()
    X, y, sex = acs.data[:2000], acs.target[:2000], acs.sensitive["SEX"][:2000]
    fair = ConstrainedNNClassifier(bound=0.02, max_epochs=15, **cutoff)
    model = SmoothedClassifier(fair, sigma=1, feature_scale={"AGEP": 5, "WKHP": 10})
    model.set_params(n_samples=200, random_state=0).fit(X, y, sensitive_features=sex)
    assert model.feasible_
    # The fair model refuses other votes than those that kept its bound; its frozen base does not.
    judge = clone(model).set_params(estimator=FrozenEstimator(model.estimator_)).fit(X, y)
    np.testing.assert_array_equal(judge.vote_shares(X[::-80]), model.vote_shares(X[::-80]))
    assert flips(model, X[::-80], judge=judge) == 0
    assert flips(model, X[::-80], inflation=1.6, judge=judge) > 0


def test_a_huge_fixed_value_behind_a_dead_unit_does_not_blur_the_boundary():
    module = nn.Sequential(nn.Linear(2, 3, bias=False), nn.ReLU(), nn.Linear(3, 1, bias=False))
    module[0].weight.data = torch.tensor([[1, 0], [-1, 0], [0.3, -0.4]])
    module[2].weight.data = torch.tensor([[1, -1, 0.5]])  # the net is the first column
    X = np.column_stack([np.linspace(-1, 1, 12), np.tile([9, 1.7e9, 1.8e9], 4)])
    model = SmoothedClassifier(sigma=0.5, module=module, max_epochs=0, feature_scale={0: 1})
    certificates = model.set_params(random_state=0).fit(X, X[:, 0] > 0).certify(X, 2000)
    np.testing.assert_array_equal(certificates["label"], X[:, 0] > 0)
    assert (np.abs(X[:, 0]) - certificates["radius"]).between(0, 0.2).all()
