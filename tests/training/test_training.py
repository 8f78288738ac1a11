import copy
import random
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV
from skorch import NeuralNet, callbacks
from torch import nn

from skfairdro import ConstrainedNNClassifier, ConstrainedNNRegressor
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._models.net import FittedNet
from skfairdro._training.losses import CrossEntropy
from skfairdro._training.optimizer import AdamW, OptimizerChoice, Schedule
from skfairdro._training.state import TrainingState
from skfairdro.datasets import load_acs_income
from skfairdro.networks._build import build_network


def net(**params):
    return ConstrainedNNClassifier(
        **{"constraint": None, "max_epochs": 3, "random_state": 0, **params}
    )


def own_module(n_outputs=1):
    torch.manual_seed(0)
    layers = nn.BatchNorm1d(6), nn.Linear(6, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, n_outputs)
    return nn.Sequential(*layers)


class Interrupt(callbacks.Callback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_epoch_begin(self, net, **kwargs):
        if len(net.history) == self.epoch:
            raise KeyboardInterrupt


@pytest.mark.parametrize("hidden", [(), (5,), (20, 17, 3)])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_hand_derived_gradients_match_autograd(people, hidden, n_classes):
    X, rng = people[0][:50], np.random.default_rng(0)
    encoder = ColumnEncoder.fit(X.assign(again=X["job"]))
    module = build_network(
        "mlp", 2, encoder.level_counts, hidden, 1 if n_classes == 2 else 4
    ).double()
    nn.init.normal_(module.stem.levels)
    run = TrainingState(
        FittedNet(encoder, module, np.arange(n_classes), seed=0),
        encoder.transform(X.assign(again=X["job"])),
        rng.integers(n_classes, size=50),
        rng.random(50),
        loss=CrossEntropy(),
        methods=[],
        schedule=Schedule(1, 50, 1, 0.1),
        optimizer=OptimizerChoice(0),
        shrinkage=1,
        rows_seen=50,
    )
    batch = run.batch(np.arange(50))
    assert run.architecture.gradients() is not None
    run.backward(batch)
    shrinkage = sum((prior * weight.square()).sum() for weight, prior in run.priors)
    objective = run.mean_loss(batch, run.logits(batch)) + shrinkage
    expected = torch.autograd.grad(objective, run.parameters)
    for parameter, gradient in zip(run.parameters, expected, strict=True):
        assert gradient.abs().max() > 0
        assert_allclose(parameter.grad, gradient, atol=1e-12)


@pytest.mark.parametrize("params", [{}, {"module": "mlp"}, {"module": own_module()}])
def test_a_fit_without_callbacks_passes_through_the_loop_of_skorch(people, params):
    def spy(name):
        return patch.object(NeuralNet, name, autospec=True, side_effect=getattr(NeuralNet, name))

    with spy("fit_loop") as loop, spy("run_single_epoch") as epoch, spy("train_step") as step:
        model = net(**params).fit(*people[:2])
    loop.assert_called_once()
    history = loop.call_args.args[0].history
    assert sum(call.kwargs["training"] for call in epoch.call_args_list) == model.n_iter_ == 3
    assert step.call_count == sum(history[:, "train_batch_count"]) > 3


def test_a_callback_that_only_listens_changes_nothing(people):
    X, y, _ = people
    with config_context(enable_metadata_routing=True):
        listened = net(callbacks=[callbacks.Callback()]).fit(X, y)
    assert_array_equal(net().fit(X, y).predict_proba(X), listened.predict_proba(X))


@pytest.fixture(scope="module")
def held_out_auc():
    acs = load_acs_income("OK")

    def auc(**params):
        model = net(max_epochs="auto", **params).fit(acs.data[:6000], acs.target[:6000])
        assert model.module_.spec["name"] == "curves"
        return roc_auc_score(acs.target[6000:], model.decision_function(acs.data[6000:]))

    return auc, auc()


@pytest.mark.parametrize(
    "callback",
    [
        callbacks.EarlyStopping(load_best=True),
        callbacks.LRScheduler("CosineAnnealingLR", T_max=30),
        callbacks.GradientNormClipping(0.02, np.inf),
    ],
)
def test_callbacks_keep_the_default_net_and_its_accuracy(held_out_auc, callback):
    auc, usual = held_out_auc
    assert 0 < abs(auc(callbacks=[callback]) - usual) < 0.004


def test_the_optimizer_takes_the_steps_of_torch_also_where_a_gradient_is_absent():
    generator = torch.Generator().manual_seed(0)
    ours, theirs = ([nn.Parameter(torch.ones(size)) for size in (3, 20)] for _ in range(2))
    optimizers = AdamW(ours, 0.1, 0.2), torch.optim.AdamW(theirs, 0.1, weight_decay=0.2)
    for step in range(9):
        for index, (own, other) in enumerate(zip(ours, theirs, strict=True)):
            absent = (step + index) % 4 == 0
            own.grad = other.grad = None if absent else torch.randn(len(own), generator=generator)
        for optimizer in optimizers:
            optimizer.step()
    assert_allclose(torch.cat(ours).detach(), torch.cat(theirs).detach(), atol=1e-6)


@pytest.mark.parametrize("labels", [[0, 2], ["no", "yes"], [False, True], [-1, 1]])
@pytest.mark.parametrize(
    "wrap",
    [
        np.array,
        list,
        lambda y: pd.Series(y).convert_dtypes(),
        lambda y: pd.Series(y, dtype="category"),
    ],
)
def test_labels_come_back_as_given(people, labels, wrap):
    X, y, _ = people
    predicted = net().fit(X, wrap(np.array(labels)[y].tolist())).predict(X).tolist()
    assert predicted == [labels[index] for index in net().fit(X, y).predict(X)]
    assert type(predicted[0]) is type(labels[0])


def test_missing_labels_and_misaligned_rows_are_refused(people):
    X, y, _ = people
    with pytest.raises(ValueError, match=r"'outcome'.*the first in row 3"):
        net().fit(X, pd.Series(y, name="outcome").where(X.index != 3))
    with pytest.raises(ValueError, match="different pandas indexes"):
        net().fit(X, pd.Series(y).sample(frac=1, random_state=0))


@pytest.mark.parametrize("module", ["mlp", own_module()])
@pytest.mark.parametrize("random_state", [0, np.random.RandomState(0), np.random.default_rng(0)])
def test_a_second_fit_equals_a_fresh_one_and_disturbs_nothing(people, module, random_state):
    X, y, _ = people
    model = net(module=module, random_state=random_state)
    weights = copy.deepcopy(getattr(module, "state_dict", dict)())
    legacy = np.random.mtrand._rand
    before = torch.get_rng_state(), legacy.get_state()[1].copy(), random.getstate()
    fresh = clone(model).fit(X, y).predict_proba(X)
    assert_array_equal(model.fit(X[:300], 1 - y[:300]).fit(X, y).predict_proba(X), fresh)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert_array_equal(legacy.get_state()[1], before[1])
    assert random.getstate() == before[2]
    assert all(torch.equal(value, module.state_dict()[name]) for name, value in weights.items())


@pytest.mark.parametrize("batch_size", [1, 2, 32])
def test_a_batch_of_one_row_trains_with_batch_norm(people, batch_size):
    X, y, _ = people
    model = net(module=own_module(), batch_size=batch_size, max_epochs=1).fit(X[:33], y[:33])
    assert not torch.equal(model.module_[-1].bias, own_module()[-1].bias)


def test_a_module_gets_raw_numbers_and_is_left_alone_without_epochs(people):
    X, y, _ = people
    X, module = X[["age", "hours"]], nn.Linear(2, 2)
    logits = module(torch.tensor(X.to_numpy()).float()).detach()
    model = net(module=module, max_epochs=0).fit(X, y)
    assert_allclose(model.decision_function(X), logits[:, 1] - logits[:, 0], atol=1e-4)


@pytest.mark.parametrize(("module", "rounding"), [("mlp", 1e-13), (own_module(), 1e-6)])
def test_a_prediction_ignores_the_other_rows(people, module, rounding):
    X, y, _ = people
    model = net(module=module).fit(X, y)
    alone = [model.decision_function(X[i : i + 1])[0] for i in range(0, len(X), 97)]
    assert_allclose(alone, model.decision_function(X)[::97], rtol=0, atol=rounding)


@pytest.mark.parametrize(
    ("module", "message"), [(nn.Linear(4, 1), "6 inputs"), (own_module(3), "one a class")]
)
def test_a_module_of_the_wrong_shape_is_refused(people, module, message):
    with pytest.raises(ValueError, match=message):
        net(module=module).fit(*people[:2])


def test_ctrl_c_stops_a_search(people):
    search = GridSearchCV(net(callbacks=[Interrupt(2)]), {"weight_decay": [0, 1]})
    with pytest.raises(KeyboardInterrupt):
        search.fit(*people[:2])


def test_skorch_callbacks_score_and_stop(people):
    listeners = [
        callbacks.EpochScoring("roc_auc", lower_is_better=False),
        callbacks.EarlyStopping(patience=1, threshold=0.1),
    ]
    model = net(callbacks=listeners, max_epochs=50).fit(*people[:2])
    assert 1 < model.n_iter_ == len(model.history_) < 50
    assert model.history_["roc_auc"].iloc[-1] > 0.8
    assert listeners[1].misses_ == 0


def test_a_scoring_callback_sees_the_predictions_of_a_regressor(people):
    X = people[0]
    scoring = callbacks.EpochScoring("r2", lower_is_better=False)
    model = ConstrainedNNRegressor(None, callbacks=[scoring], max_epochs=8, random_state=0)
    assert model.fit(X, 3 * X["hours"] + 100).history_["r2"].iloc[-1] > 0.9


@pytest.mark.parametrize("module", ["auto", "mlp"])
def test_skorch_callbacks_clip_freeze_and_schedule(people, module):
    def moved(callback, **params):
        fitted = net(module=module, callbacks=[callback], **params).fit(*people[:2]).module_
        pairs = zip(fitted.named_parameters(), start.parameters(), strict=True)
        return {name.split(".")[0] for (name, now), then in pairs if not torch.equal(now, then)}

    start = net(max_epochs=0, module=module).fit(*people[:2]).module_
    assert moved(callbacks.Freezer("stem*")) == {"body"}
    assert not moved(callbacks.GradientNormClipping(0), weight_decay=0)
    assert not moved(callbacks.LRScheduler("LambdaLR", lr_lambda=lambda _: 0))


@pytest.mark.parametrize("constraint", [None, "equalized_odds", "loss_parity", "wasserstein"])
@pytest.mark.parametrize("learning_rate", [1e3, 1e20])
def test_a_diverging_loss_raises_and_leaves_no_weights(people, constraint, learning_rate):
    X, y, group = people
    model = net(constraint=constraint, learning_rate=learning_rate)
    with pytest.raises(ValueError, match=r"diverged.*Lower learning_rate"):
        model.fit(X, y, sensitive_features=group)
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_the_progress_bar_follows_verbose(people, capsys):
    net().fit(*people[:2])
    assert capsys.readouterr() == ("", "")
    net(verbose=1).fit(*people[:2])
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize(
    "params",
    [
        {"constraint": ["predictive_parity", "wasserstein"], "selection_rate": 0.3},
        {"constraint": "demographic_parity", "module": "curves", "batch_size": 100},
        {"constraint": "demographic_parity", "module": "curves", "solver": "ssl_alm"},
        {"constraint": "demographic_parity", "module": own_module()},
        {"constraint": "equalized_odds", "solver": "pbm"},
    ],
)
def test_an_interrupted_fit_resumes_to_the_same_result(people, tmp_path, params):
    X, y, group = people
    params = {"module": "mlp", **params}
    whole = net(max_epochs=6, **params).fit(X, y, sensitive_features=group)
    model = net(max_epochs=6, checkpoint=tmp_path, callbacks=[Interrupt(4)], **params)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y, sensitive_features=group)
    model.set_params(callbacks=[Interrupt(1)]).fit(X, y, sensitive_features=group)
    assert_array_equal(model.predict_proba(X), whole.predict_proba(X))
    with pytest.raises(KeyboardInterrupt):  # other groups: another fit, from its first epoch
        model.fit(X, y, sensitive_features=group[::-1])


def test_a_linear_model_fits_as_well_as_logistic_regression():
    acs = load_acs_income("OK")
    X, y = acs.data, acs.target
    scaled = pd.get_dummies(X).astype(float)
    scaled = scaled.loc[:, scaled[::2].sum() >= 5]  # no rarer level is stored
    scaled[["AGEP", "SCHL", "WKHP"]] /= 10
    reference = LogisticRegression(solver="newton-cholesky").fit(scaled[::2], y[::2])
    linear = net(module="mlp", hidden_layer_sizes=(), max_epochs="auto").fit(X[::2], y[::2])
    best = log_loss(y[1::2], reference.predict_proba(scaled[1::2]))
    assert log_loss(y[1::2], linear.predict_proba(X[1::2])) < best + 0.005


@pytest.mark.parametrize(("module", "fall"), [("mlp", 0.1), ("curves", 0.05)])
def test_a_warm_start_carries_on(people, module, fall):
    X, y, _ = people
    model = net(warm_start=True, module=module).fit(X, y).fit(X, y)
    assert model.history_["epoch"].tolist() == [1, 2, 3, 4, 5, 6]
    assert model.history_["train_loss"][3] < model.history_["train_loss"][0] - fall
    with pytest.raises(ValueError, match="hidden_layer_sizes has changed"):
        model.set_params(hidden_layer_sizes=(3,)).fit(X, y)


@pytest.mark.parametrize(
    "params", [{"max_epochs": -1}, {"batch_size": 0.5}, {"module": nn.Conv1d}, {"device": "abacus"}]
)
def test_a_bad_parameter_is_refused_by_name(people, params):
    with pytest.raises(ValueError, match=next(iter(params))):
        net(**params).fit(*people[:2])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_net_trained_on_a_gpu_keeps_its_bound_and_opens_on_a_cpu(people):
    X, y, group = people
    model = ConstrainedNNClassifier(device="cuda", random_state=0).fit(
        X, y, sensitive_features=group
    )
    opened = copy.deepcopy(model)
    assert model.feasible_ and next(opened.module_.parameters()).is_cpu
    assert_array_equal(opened.predict(X), model.predict(X))
