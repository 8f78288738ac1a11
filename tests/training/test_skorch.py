"""skorch's conventions: module classes, prefixed parameters, optimizers and callbacks."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import callbacks, toy
from torch import nn, optim
from torch.nn.utils import parameters_to_vector

from skfairdro import (
    ConstrainedNNClassifier,
    ConstrainedNNRegressor,
    SmoothedClassifier,
    WDROBoundEstimator,
    WDROBoundRegressor,
)
from skfairdro.fairness.solvers import ALM, SOLVERS
from skfairdro.metrics import fairness_gap

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RNG = np.random.default_rng(0)
GROUP = RNG.integers(2, size=240)
X = RNG.normal(size=(240, 3)) + GROUP[:, None] * [1, 0, 0]
Y = (X[:, 0] + X[:, 1] + RNG.logistic(size=240) / 2 > 0.5) * 1
KINDS = [
    partial(ConstrainedNNClassifier, None),
    partial(ConstrainedNNRegressor, None),
    partial(SmoothedClassifier, n_samples=20),
    WDROBoundEstimator,
    WDROBoundRegressor,
]
CONSTANT = callbacks.LRScheduler("LambdaLR", lr_lambda=lambda _: 1)


class Net(nn.Sequential):
    def __init__(self, input_dim, output_dim, width=8):
        super().__init__(nn.Linear(input_dim, width), nn.Tanh(), nn.Linear(width, output_dim))


def fair(**params):
    usual = {"module": Net, "margin": None, "repair": False, "max_epochs": 2, "batch_size": 60}
    return ConstrainedNNClassifier(**usual | {"random_state": 0} | params)


def fit(**params):
    return fair(**params).fit(X, Y, sensitive_features=GROUP)


def weights(module):
    return parameters_to_vector(module.parameters()).detach().numpy()


@pytest.mark.parametrize("kind", KINDS)
def test_prefixed_parameters_reach_the_fit_through_a_search_a_clone_and_a_pickle(kind):
    stop = callbacks.EarlyStopping("train_loss", patience=9, threshold=0.9)
    model = kind(module=Net, module__width=5, callbacks=[("stop", stop)], max_epochs=4)
    model.set_params(optimizer=optim.SGD, optimizer__momentum=0.5, random_state=0)
    pipeline = make_pipeline(StandardScaler(), pickle.loads(pickle.dumps(model)))
    step = pipeline.steps[-1][0]
    grid = {f"{step}__callbacks__stop__patience": [1], f"{step}__module__width": [2]}
    search = GridSearchCV(pipeline, grid, cv=[(np.arange(60), np.arange(60, 80))]).fit(
        X[:80], Y[:80]
    )
    best = search.best_estimator_[-1]
    assert (best.n_iter_, best.module_[0].weight.shape, stop.patience) == (2, (2, 3), 9)
    assert "module__width=2" in repr(best) and "optimizer__momentum=0.5" in repr(clone(best))
    assert model.get_params()["callbacks__stop__patience"] == 9
    assert best.get_params()["callbacks__stop__patience"] == 1


@pytest.mark.parametrize("wrapper", [SmoothedClassifier, WDROBoundEstimator])
def test_a_wrapper_passes_them_to_its_estimator_and_refuses_its_own(wrapper):
    model = wrapper(fair(constraint=None)).set_params(estimator__module__width=2)
    assert clone(model).fit(X[:60], Y[:60]).module_[0].out_features == 2
    for name, value in [("optimizer", optim.SGD), ("optimizer__eps", 1), ("module__width", 2)]:
        with pytest.raises(ValueError, match=f"^{name} "):
            clone(model).set_params(**{name: value}).fit(X, Y)


def test_a_class_is_told_the_sizes_of_the_encoded_table(people):
    frame, three = people[0][:90], np.arange(90) % 3

    def shapes(module, **params):
        model = fair(constraint=None, module=module, max_epochs=0, **params).fit(frame, three)
        return [tuple(p.shape) for p in model.module_.parameters() if p.ndim == 2]

    assert shapes(Net) == shapes(partial(Net, width=8)) == [(8, 6), (3, 8)]
    assert shapes(toy.MLPModule, module__hidden_units=8) == [(8, 6), (3, 8)]
    assert shapes(nn.Linear) == shapes(nn.LazyLinear) == [(3, 6)]
    setter = [callbacks.InputShapeSetter("d")]
    assert shapes(lambda d: nn.Linear(d, 3), callbacks=setter) == [(3, 6)]


def test_the_weights_of_a_class_follow_random_state_alone():
    before = torch.get_rng_state()
    first, again, other = (weights(fit(max_epochs=0, random_state=s).module_) for s in (0, 0, 1))
    assert_array_equal(first, again)
    assert (first != other).all() and torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"module__depth": 2}, "module=Net cannot be built.*'depth'.*'width'"),
        ({"module": lambda d: nn.Linear(d, 1)}, "'d'.*input_dim gets the number of inputs .3."),
        ({"module": "mlp", "module__width": 2}, "module__width.*hidden_layer_sizes"),
        ({"module": Net(3, 1), "module__width": 2}, "module__width.*an instance"),
        ({"module": lambda: 3}, "not a torch.nn.Module"),
        ({"optimizer": "sgd"}, "optimizer must be"),
        ({"optimizer__momentum": 0.9}, "AdamW cannot be built with .'optimizer__momentum'"),
        ({"optimizer__param_groups": [("dense*", {})]}, r"'dense\*'.*0.weight"),
        ({"callbacks": [callbacks.Freezer("dense*")]}, r"callbacks__Freezer.*0.weight"),
        ({"callbacks__stop__patience": 2}, "callbacks__stop__patience names no callback"),
        ({"callbacks": [("a", callbacks.EarlyStopping())], "callbacks__a__x": 1}, "'x'.*patience"),
        ({"callbacks": [("a", CONSTANT), ("a", CONSTANT)]}, "2 named 'a'"),
        ({"callbacks": ["stop"]}, "callbacks must be"),
    ],
)
def test_a_mistake_is_refused_by_name(params, message):
    with pytest.raises(ValueError, match=message):
        fit(**params)


def test_callbacks_have_the_names_of_skorch_and_can_be_replaced_or_dropped():
    listed = [callbacks.Freezer("0.*"), callbacks.Freezer("2.*"), ("stop", callbacks.EarlyStopping)]
    model = fair(constraint=None, callbacks=listed, callbacks__Freezer_2=None, max_epochs=5)
    model.set_params(callbacks__stop__patience=1, callbacks__stop__threshold=0.9).fit(X, Y)
    start = fit(max_epochs=0).module_
    assert model.n_iter_ == 2 and not torch.equal(model.module_[2].weight, start[2].weight)
    assert torch.equal(model.module_[0].weight, start[0].weight)
    shallow = model.get_params(deep=False)
    assert model.set_params(**model.get_params()).get_params(deep=False) == shallow
    model.set_params(module__width=2, optimizer__eps=1)
    model.set_params(module="mlp", optimizer=None, callbacks=None)
    assert not [name for name in model.get_params() if "__" in name]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(optim.SGD, {"momentum": 0.9, "weight_decay": 0.01}), (optim.RMSprop, {}), (optim.NAdam, {})],
)
def test_an_optimizer_takes_the_steps_of_a_plain_torch_loop_also_in_a_stream(kind, settings):
    module = fit(max_epochs=0).module_
    groups = [("2.*", {"lr": 0.02})]
    model = fair(constraint=None, module=copy.deepcopy(module), batch_size=240, max_epochs=4)
    model.set_params(optimizer=kind, optimizer__lr=0.1, optimizer__param_groups=groups)
    model.set_params(**{f"optimizer__{name}": value for name, value in settings.items()})
    model.set_params(callbacks=[callbacks.LRScheduler("StepLR", step_size=2, gamma=0.5)])
    layers = [{"params": module[0].parameters()}, {"params": module[2].parameters(), "lr": 0.02}]
    optimizer = kind(layers, lr=0.1, **settings)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    stream = clone(model)
    for _ in range(4):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(torch.tensor(X).float()), torch.tensor(Y)).backward()
        optimizer.step()
        scheduler.step()
        stream = pickle.loads(pickle.dumps(stream.partial_fit(X, Y)))
    assert_allclose(weights(model.fit(X, Y).module_), weights(module), atol=1e-4)
    assert_allclose(weights(stream.module_), weights(module), atol=1e-4)
    assert stream.history_["epoch"].tolist() == [1, 2, 3, 4]
    stream.set_params(optimizer=None).partial_fit(X, Y)  # with a state of its own


def test_the_default_optimizer_is_adamw_with_the_weight_decay():
    ours, theirs = (fit(module="auto", optimizer=k, weight_decay=2) for k in (None, optim.AdamW))
    assert_allclose(weights(ours.module_), weights(theirs.module_), atol=1e-5)


def test_a_stream_refuses_other_module_parameters_and_counts_epochs_for_callbacks():
    listed = [callbacks.Freezer("0.*"), callbacks.Unfreezer("0.*", at=3)]
    model, start, moved = fair(callbacks=listed, solver="ssl_alm"), fit(max_epochs=0).module_, []
    for _ in range(3):
        model.partial_fit(X, Y, sensitive_features=GROUP)
        moved.append(not torch.equal(model.module_[0].weight, start[0].weight))
    assert moved == [False, False, True]
    with pytest.raises(ValueError, match=r"module__\* parameter.*changed"):
        model.set_params(module__width=3).partial_fit(X, Y, sensitive_features=GROUP)


class Interrupt(callbacks.Callback):
    def on_epoch_begin(self, net, **_):
        if len(net.history) == 3:
            raise KeyboardInterrupt


def test_a_checkpoint_resumes_an_optimizer_and_frozen_weights(tmp_path):
    params = {"optimizer": optim.SGD, "optimizer__momentum": 0.9, "max_epochs": 4}
    params["callbacks"] = [callbacks.Freezer("0.*", at=2), ("stop", Interrupt())]
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint=tmp_path, **params)
    resumed, whole = (fit(checkpoint=to, callbacks__stop=None, **params) for to in (tmp_path, None))
    assert_array_equal(weights(resumed.module_), weights(whole.module_))
    assert len(list(tmp_path.iterdir())) == 1


class Steps(callbacks.Callback):
    """Records the longest step of each epoch, and the loss of the weights at its end."""

    def on_epoch_begin(self, net, **_):
        net.history.record("step", 0.0)

    def on_batch_begin(self, net, **_):
        self.before_ = weights(net.module_)

    def on_batch_end(self, net, **_):
        length = float(np.linalg.norm(weights(net.module_) - self.before_))
        net.history.record("step", max(length, net.history[-1, "step"]))

    def on_epoch_end(self, net, **_):
        net.history.record("sum", float(weights(net.module_).sum()))


@pytest.mark.parametrize("solver", SOLVERS)
def test_callbacks_act_on_the_steps_of_a_published_solver(solver, tmp_path):
    def run(*listed, **params):
        return fit(solver=solver, callbacks=[*listed, Steps()], **params)

    plain, start = run(), fit(max_epochs=0).module_
    assert_allclose(weights(plain.module_), weights(fit(solver=solver).module_), atol=1e-6)
    assert plain.history_["step"].min() > 1e-3
    clipped = run(callbacks.GradientNormClipping(1e-14), weight_decay=0)
    assert clipped.history_["step"].max() < 1e-6
    slowed = run(callbacks.LRScheduler("StepLR", step_size=1, gamma=1e-6)).history_
    assert slowed["step"][0] > 1e-3 and slowed["step"][1] < 1e-5
    frozen = run(callbacks.Freezer("0.*")).module_
    assert torch.equal(frozen[0].weight, start[0].weight)
    assert not torch.equal(frozen[2].weight, start[2].weight)
    first = {"monitor": "epoch", "patience": 2, "load_best": True}
    stopped = run(callbacks.EarlyStopping(**first), max_epochs=9)
    assert stopped.n_iter_ == 3 and weights(stopped.module_).sum() == stopped.history_["sum"][0]
    saving = callbacks.Checkpoint(
        lambda net: len(net.history) == 1, dirname=tmp_path, load_best=True
    )
    saved = run(saving, callbacks.EpochScoring("roc_auc", on_train=True))
    assert weights(saved.module_).sum() == saved.history_["sum"][0] != saved.history_["sum"][1]
    assert torch.equal(torch.load(tmp_path / "params.pt")["0.weight"], saved.module_[0].weight)
    assert saved.history_["roc_auc"].between(0, 1).all()


def test_a_scheduler_and_a_clip_are_in_the_units_of_the_solver():
    clip = callbacks.GradientNormClipping(1e-3)
    history = fit(solver=ALM(tau=0.2), callbacks=[CONSTANT, clip, Steps()]).history_
    assert_allclose(history[["event_lr", "step"]], [[0.2, 2e-4]] * 2, rtol=1e-2)


def test_a_solver_without_plain_steps_takes_those_of_the_optimizer():
    plain = (
        fit(solver="primal_dual").set_params(solver__tau=0.1).fit(X, Y, sensitive_features=GROUP)
    )
    with_sgd = fit(solver="primal_dual", optimizer=optim.SGD, learning_rate=0.1)
    assert_allclose(weights(plain.module_), weights(with_sgd.module_), atol=1e-6)


class Overwrite(callbacks.Callback):
    """Stands for another fit of a parallel search, which writes to the same folder."""

    def __init__(self, path):
        self.path = path

    def on_epoch_end(self, net, **_):
        torch.save(Net(3, 2).state_dict(), self.path)


def test_load_best_takes_no_weights_from_another_fit(tmp_path):
    saving = callbacks.Checkpoint("train_loss_best", dirname=tmp_path, load_best=True)
    alone, shared = (fit(callbacks=[saving, *c]) for c in ([], [Overwrite(tmp_path / "params.pt")]))
    assert_array_equal(weights(alone.module_), weights(shared.module_))


@pytest.mark.parametrize("kind", KINDS[2:])
@pytest.mark.parametrize("sizes", [(), (4,)])
def test_robust_training_leaves_frozen_weights(kind, sizes):
    model = kind(hidden_layer_sizes=sizes, callbacks=[callbacks.Freezer("stem*weight")])
    model.set_params(random_state=0, max_epochs=2).fit(X[:60], Y[:60])
    stem, other = (
        model.module_.stem.linear,
        clone(model).fit(X[:60], 1 - Y[:60]).module_.stem.linear,
    )
    assert torch.equal(stem.weight, other.weight) and not torch.equal(stem.bias, other.bias)


class Negate(callbacks.Callback):
    """Assigns new storage to every weight, with the opposite signs."""

    def on_train_end(self, net, **_):
        for parameter in net.module_.parameters():
            parameter.data = -parameter.data


class Assigning(optim.SGD):
    def step(self, closure=None):
        closure and closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data = parameter.data - group["lr"] * parameter.grad


@pytest.mark.parametrize(
    "params",
    [
        {"optimizer": optim.SGD, "optimizer__momentum": 0.95, "optimizer__weight_decay": 0.1},
        {"optimizer": optim.RMSprop, "solver": "pbm"},
        {"optimizer": Assigning},
        {"callbacks": [Negate()], "solver": "switching"},
    ],
)
def test_signs_and_the_verdict_hold_whatever_moves_the_weights(params):
    model = fit(module="auto", margin="auto", repair=True, monotonic_cst=[-1, 1, 0], **params)
    here, moved = model.decision_function(X), model.decision_function(X + np.array([-0.5, 0.5, 0]))
    assert (moved >= here - 1e-12).all()
    assert model.gap_ == fairness_gap(Y, model.predict(X), sensitive_features=GROUP)
    assert model.gap_ <= 0.05 or not model.feasible_


def test_an_optimizer_that_assigns_weights_trains_the_built_in_net():
    own, usual = (
        fit(module="auto", optimizer=k, learning_rate=0.5) for k in (Assigning, optim.SGD)
    )
    assert_allclose(weights(own.module_), weights(usual.module_), atol=1e-5)


@pytest.mark.parametrize("solver", ["auto", *SOLVERS])
def test_the_history_has_the_gap_the_violation_and_the_time(solver):
    model = fit(solver=solver, bound=0.01, max_epochs=4)
    history = model.history_
    assert (history["dur"] > 0).all() and history["gap"].nunique() > 1
    assert_allclose(history["violation"], (history["gap"] - 0.01).clip(lower=0))
    if solver != "switching":  # which returns an earlier iterate
        assert history["gap"].iloc[-1] == pytest.approx(model.gap_, abs=0.02 * (solver == "auto"))


@pytest.mark.parametrize("held_out", [[], [callbacks.EarlyStopping()]])
def test_the_history_of_a_net_that_stays_put_has_its_most_violated_gap(held_out):
    still = [callbacks.LRScheduler("LambdaLR", lr_lambda=lambda _: 0), *held_out]
    model = fit(constraint=["demographic_parity", "loss_parity"], bound=[1, 0], callbacks=still)
    losses = [log_loss(Y[g == GROUP], model.predict_proba(X[g == GROUP])) for g in (0, 1)]
    assert_allclose(model.history_[["gap", "violation"]], np.ptp(losses), rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_parameter_that_only_skorch_has_is_answered_with_ours(kind):
    assert {"learning_rate", "batch_size"} <= kind().get_params().keys()
    for name, advice in [
        ("lr", "Use learning_rate"),
        ("criterion", "no torch loss"),
        ("train_split", "none to set"),
        ("iterator_train__shuffle", "batch_size"),
    ]:
        with pytest.raises(TypeError, match=f"{name} is a parameter of skorch.*{advice}"):
            kind(**{name: 1})
        with pytest.raises(ValueError, match=f"{name} is a parameter of skorch.*{advice}"):
            GridSearchCV(kind(), {name: [1]}, cv=2).fit(X, Y)
