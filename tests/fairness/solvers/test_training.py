"""The solvers inside ConstrainedNNClassifier."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from skorch.callbacks import Callback
from torch import nn

from skfairdro import ConstrainedNNClassifier
from skfairdro.fairness.solvers import (
    ALM,
    SOLVERS,
    Ghost,
    Penalty,
    PrimalDual,
    Solver,
    Switching,
    resolve_solver,
)
from skfairdro.metrics import fairness_gap
from skfairdro.metrics._criteria import CRITERIA

pytestmark = pytest.mark.filterwarnings("ignore")
every_solver = pytest.mark.parametrize("solver", SOLVERS)


def make_model(solver, **options):
    settings = {
        "bound": 0.03,
        "module": "mlp",
        "hidden_layer_sizes": (8,),
        "max_epochs": 2,
        "repair": False,
    }
    return ConstrainedNNClassifier(solver=solver, random_state=0, **(settings | options))


@every_solver
def test_bare_solver_halves_the_gap_and_still_predicts(make_rows, solver):
    X, y, groups = make_rows()
    free = make_model("auto", constraint=None, max_epochs=40).fit(X, y)
    before = fairness_gap(y, free.predict(X), sensitive_features=groups)
    model = make_model(solver, max_epochs=40).fit(X, y, sensitive_features=groups)
    assert before > 0.3
    assert model.gap_ < before / 2
    assert model.score(X, y) > 0.65


@every_solver
def test_repair_keeps_the_promise_whichever_solver_ran(make_rows, solver):
    X, y, groups = make_rows()
    model = make_model(solver, max_epochs=10, repair=True).fit(X, y, sensitive_features=groups)
    assert model.feasible_
    assert fairness_gap(y, model.predict(X), sensitive_features=groups) <= 0.03
    assert len(set(model.predict(X))) == 2


@every_solver
def test_takes_every_criterion_at_once_on_overlapping_groups(make_rows, solver):
    X, y, groups = make_rows(n_groups=3)
    sensitive = np.column_stack([groups, X[:, 0] > 0])
    model = make_model(
        solver, constraint=list(CRITERIA), subgroup_depth=2, selection_rate=0.4, pos_label=1
    )
    model.fit(X, y, sensitive_features=sensitive, sample_weight=np.arange(len(y)) % 3)
    assert np.isfinite(model.predict_proba(X)).all()
    assert len(model.gap_) == len(CRITERIA)


@pytest.mark.parametrize(
    ("n_classes", "n_groups", "options"),
    [(3, 2, {}), (2, 4, {}), (2, 2, {"threshold": 0.2}), (2, 2, {"selection_rate": 0.3})],
)
def test_gap_ends_near_the_bound_at_the_users_cut_off(make_rows, n_classes, n_groups, options):
    X, y, groups = make_rows(n_classes=n_classes, n_groups=n_groups)
    model = make_model(PrimalDual(), bound=0.15, max_epochs=80, learning_rate=0.02, **options)
    assert model.fit(X, y, sensitive_features=groups).gap_ == pytest.approx(0.15, abs=0.04)


def test_zero_penalty_is_unconstrained_training(make_rows):
    X, y, groups = make_rows()
    model = make_model(Penalty(strength=0)).fit(X, y, sensitive_features=groups)
    free = make_model("auto", constraint=None).fit(X, y)
    assert_allclose(model.predict_proba(X), free.predict_proba(X), atol=1e-5)


@every_solver
def test_zero_gradients_leave_the_weights_alone(make_rows, solver):
    X, y, groups = make_rows()
    dead = nn.Sequential(nn.Linear(6, 1), nn.ReLU())
    nn.init.zeros_(dead[0].weight), nn.init.constant_(dead[0].bias, -1)
    model = make_model(solver, constraint="error_parity", module=dead)
    model.fit(X, y, sensitive_features=groups)
    assert model.gap_ > 0.1
    assert not model.module_[0].weight.any()


@every_solver
def test_batches_that_lack_a_group_train(make_rows, solver):
    X, y, _ = make_rows(100)
    model = make_model(solver, batch_size=4, max_epochs=1, min_group_size=1)
    model.fit(X, y, sensitive_features=np.arange(100) < 2)
    assert np.isfinite(model.history_["train_loss"]).all()
    assert np.isfinite(model.gap_)


def test_users_module_follows_the_same_path_as_the_built_in_net(make_rows):
    X, y, groups = make_rows()
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    start = make_model("auto", constraint=None, max_epochs=0).fit(X, y).module_
    module = nn.Sequential(start.stem.linear, *start.body)
    built_in = make_model("alm", shrinkage=0).fit(X, y, sensitive_features=groups)
    own = ConstrainedNNClassifier(**built_in.get_params(deep=False) | {"module": module})
    own.set_params(hidden_layer_sizes=(64, 32)).fit(X, y, sensitive_features=groups)
    assert_allclose(own.predict_proba(X), built_in.predict_proba(X), atol=1e-4)


def test_plain_steps_learn_rare_category_levels():
    rng = np.random.default_rng(0)
    level = rng.integers(100, size=4000)
    X, y = pd.DataFrame({"level": pd.Categorical(level)}), level % 2
    model = make_model("alm", bound=0.5, max_epochs=2)
    assert model.fit(X, y, sensitive_features=rng.integers(2, size=4000)).score(X, y) > 0.95


class Interrupt(Callback):
    def on_epoch_begin(self, net, **kwargs):
        if len(net.history) == 3:
            raise KeyboardInterrupt


@pytest.mark.parametrize("solver", [*SOLVERS, Switching(output_from=0.1)], ids=str)
def test_checkpoint_resumes_exactly(make_rows, solver, tmp_path):
    X, y, groups = make_rows(n_groups=3)
    model = make_model(solver, max_epochs=4)
    expected = clone(model).fit(X, y, sensitive_features=groups).predict_proba(X)
    model.set_params(checkpoint=tmp_path, callbacks=[Interrupt()])
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y, sensitive_features=groups)
    assert any(tmp_path.iterdir())
    model.set_params(callbacks=None).fit(X, y, sensitive_features=groups)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(X), expected)


class Counter(Solver):
    def initial(self):
        return {"steps": 0.0}

    def step(self, problem, state):
        state["steps"] = state["steps"] + np.ones(problem.n_constraints)
        Counter.steps = state["steps"]


def test_partial_fit_keeps_the_state_of_a_group_that_a_chunk_lacks(make_rows):
    X, y, groups = make_rows(n_groups=4)
    model = make_model(Counter(), batch_size=1000)
    for rows in (groups < 3, groups > 0, groups == 1, groups >= 0):
        model.partial_fit(X[rows], y[rows], sensitive_features=groups[rows])
    steps = Counter.steps
    assert steps.tolist() == [2, 3, 3, 2] * 2


@every_solver
def test_streams_carry_on_after_pickling(make_rows, solver):
    X, y, groups = make_rows(n_groups=3)
    model = make_model(solver).partial_fit(X, y, sensitive_features=groups)
    copy = pickle.loads(pickle.dumps(model))
    for each in (model, copy):
        each.partial_fit(X[groups > 0], y[groups > 0], sensitive_features=groups[groups > 0])
    assert_array_equal(model.predict_proba(X), copy.predict_proba(X))


def test_grid_search_reaches_the_settings(make_rows):
    X, y, groups = make_rows()
    search = GridSearchCV(make_model(ALM(), max_epochs=8), {"solver__tau": [1e-6, 0.3]}, cv=2)
    assert search.fit(X, y, sensitive_features=groups).best_estimator_.solver.tau == 0.3


def test_global_generators_are_left_alone(make_rows):
    X, y, groups = make_rows()
    before = torch.get_rng_state()
    make_model("ghost").fit(X, y, sensitive_features=groups)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("solver", "message"),
    [
        ("adam", "solver must be"),
        (ALM, "solver must be"),
        (ALM(tau=-1), "solver__tau must be"),
        (Ghost(max_level=40), "solver__max_level must be"),
        (Ghost(rho=20.0), "solver__rho=20.0 exceeds"),
        (Switching(constraint_batch_size=0), "solver__constraint_batch_size must be"),
        (ALM(tau=1e6), "diverged"),
        (Ghost(tau=1e-30, beta=1e30), "diverged"),
    ],
    ids=str,
)
def test_bad_settings_are_refused_by_name(make_rows, solver, message):
    X, y, groups = make_rows()
    with pytest.raises(ValueError, match=message):
        make_model(solver).fit(X, y, sensitive_features=groups)


@every_solver
def test_paper_preset_is_valid_and_takes_changes(make_rows, solver):
    X, y, groups = make_rows()
    preset = type(resolve_solver(solver)).paper(constraint_batch_size=4)
    assert not preset.hard_rates and preset.constraint_batch_size == 4
    assert np.isfinite(make_model(preset).fit(X, y, sensitive_features=groups).gap_)
