import numpy as np
import pandas as pd
import pytest
import torch
from skorch.callbacks import Callback
from torch import nn
from torch.nn import functional as F

from skfairdro import SmoothedClassifier
from skfairdro.datasets import load_satimage
from skfairdro.smoothing._training import AdversarialTraining, NoisyTraining
from skfairdro.smoothing._worst_class import EigenvaluePenalty

EVERYTHING = {"eigenvalue_penalty": 1, "class_weight": "certified", "adversarial": True}


def make_data(n_classes=3, n_rows=200):
    rng = np.random.default_rng(0)
    y = np.arange(n_rows) % n_classes
    return rng.normal(size=(n_rows, 3)) + y[:, None], y


def spy(monkeypatch, owner, name):
    """Record the arguments and the result of each call to a method."""
    calls, method = [], getattr(owner, name)

    def recording(*args):
        calls.append((*args, method(*args)))
        return calls[-1][-1]

    monkeypatch.setattr(owner, name, recording)
    return calls


def test_every_batch_gets_new_noise_of_the_stated_size_on_movable_cells_only(monkeypatch):
    X, y = make_data(n_rows=1000)
    X[::2, 0] = np.nan
    calls = spy(monkeypatch, NoisyTraining, "prepare")
    model = SmoothedClassifier(sigma=0.5, feature_scale={0: 4, 2: 1}, max_epochs=2, warm_start=True)
    model.set_params(random_state=0).fit(X, y).fit(X, y)
    moves = torch.cat([new.numeric - old.numeric for _, old, _, new in calls]).numpy()
    moves = moves[:, :3] * model.encoder_.scale
    missing = np.concatenate([old.rows for _, old, _, _ in calls]) % 2 == 0
    np.testing.assert_allclose(moves[~missing].std(axis=0), [2, 0, 0.5], rtol=0.05)
    assert not moves[missing, 0].any()
    assert abs(np.corrcoef(moves[:2000, 2], moves[2000:, 2])[0, 1]) < 0.1


@pytest.mark.parametrize(
    ("noise", "direction"), [("gaussian", [0.6, -0.8, 0]), ("uniform", [0, -1, 0])]
)
def test_the_adversary_finds_the_worst_move_for_a_linear_model(monkeypatch, noise, direction):
    X, y = make_data(2)
    module = nn.Linear(3, 1)
    module.weight.data = torch.tensor([[0.3, -0.2, 0]])
    calls = spy(monkeypatch, AdversarialTraining, "attack")
    model = SmoothedClassifier(noise=noise, feature_scale={0: 1, 1: 2, 2: 1}, module=module)
    model.set_params(adversarial=True, target_radius=0.7, max_epochs=1).fit(X, y)
    _, noisy, _, delta = calls[0]
    away = 1 - 2 * noisy.y[: len(delta), None].numpy()
    np.testing.assert_allclose(delta, 0.7 * away * direction, atol=1e-5)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_the_penalty_gradient_is_that_of_the_surrogate(monkeypatch, n_classes):
    X, y = make_data(n_classes)
    shares = np.random.default_rng(1).dirichlet(np.ones(n_classes), len(y))
    monkeypatch.setattr(EigenvaluePenalty, "_shares", lambda self, run: shares)
    calls = spy(monkeypatch, EigenvaluePenalty, "logit_gradient")
    model = SmoothedClassifier(eigenvalue_penalty=2, margin=0.3, max_epochs=1).fit(X, y)
    matrix, rivals = torch.zeros(n_classes, n_classes), {}
    for row, label in enumerate(y):
        rival = max(set(range(n_classes)) - {label}, key=lambda i: shares[row, i])
        if shares[row, label] <= shares[row, rival] + 0.3:
            rivals[row] = rival
            matrix[rival, label] += 1 / (y == label).sum()
    top = torch.linalg.matrix_norm(matrix.requires_grad_(), 2)
    (slopes,) = torch.autograd.grad(top, matrix)

    _, batch, logits, _, gradient = calls[0]
    logits = logits.clone().requires_grad_()
    full = logits if n_classes > 2 else torch.stack([0 * logits, logits], dim=1)
    losses = F.cross_entropy(full - 0.3 * F.one_hot(batch.y), batch.y, reduction="none")
    factors = [slopes[rivals[r], y[r]] * n_classes if r in rivals else 0.0 for r in batch.rows]
    (expected,) = torch.autograd.grad(2 * (torch.tensor(factors) * losses).mean(), logits)
    assert expected.any()
    np.testing.assert_allclose(gradient, expected, atol=1e-6)
    assert model.history_["top_singular_value"].item() == pytest.approx(top.item())


def test_fine_tuning_lifts_the_worst_class_of_satimage():
    data = load_satimage()
    X, y = data.data[:4435], data.target[:4435]

    def fine_tuned(**recipe):
        model = SmoothedClassifier(sigma=0.5, feature_scale="std", max_epochs=8, random_state=0)
        model.fit(X, y).set_params(warm_start=True, **recipe).fit(X, y)
        table = model.class_certified_accuracy(data.data[4435:], data.target[4435:], 0.5, 500)
        return table["certified_accuracy"].min(), table["n_certified"].sum() / 2000

    worst, overall = fine_tuned()
    assert fine_tuned(eigenvalue_penalty=1)[0] > worst + 0.2
    recommended = fine_tuned(class_weight="certified", adversarial=True)
    assert recommended[0] > worst + 0.35
    assert recommended[1] > overall - 0.07


def test_the_confusion_matrix_bounds_every_class_error_and_does_not_outlive_its_fit():
    X, y = make_data()
    model = SmoothedClassifier(eigenvalue_penalty=1, max_epochs=5, random_state=0)
    errors = pd.Series(model.fit(X, y).predict(X) != y).groupby(y).mean()
    assert (errors <= model.confusion_matrix_.sum() + 1e-12).all()
    assert 0 < model.confusion_matrix_.sum().max() <= model.worst_class_error_bound_
    assert model.history_["top_singular_value"].nunique() > 1
    model.set_params(eigenvalue_penalty=0, warm_start=True).fit(X, y)
    assert not hasattr(model, "confusion_matrix_")


def test_a_class_with_one_row_or_no_weight_trains_under_every_option():
    X, y = make_data()
    y[:2] = 3, 4
    model = SmoothedClassifier(batch_size=16, max_epochs=8, random_state=0, **EVERYTHING)
    model.fit(X, y, sample_weight=(y != 4).astype(float))
    assert np.isfinite(model.history_["train_loss"]).all()
    assert model.score(X, y) > 0.4


@pytest.mark.parametrize("penalty", [0, 1])
def test_class_weights_favour_a_class(penalty):
    X, y = make_data(2)
    model = SmoothedClassifier(max_epochs=30, eigenvalue_penalty=penalty, random_state=0)
    assert model.set_params(class_weight={1: 100}).fit(X, y).predict(X).mean() > 0.7


def test_noise_that_dwarfs_a_column_does_not_drown_the_others():
    X, y = make_data()
    X = np.column_stack([X, 1e-6 * X[::-1]])
    assert SmoothedClassifier(max_epochs=30, random_state=0).fit(X, y).score(X, y) > 0.7


def test_the_users_module_is_fine_tuned_as_a_copy():
    X, y = make_data()
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
    before = module[0].weight.clone()
    model = SmoothedClassifier(module=module, max_epochs=30, learning_rate=0.03, **EVERYTHING)
    assert model.set_params(random_state=0).fit(X, y).score(X, y) > 0.65
    assert torch.equal(module[0].weight, before)
    assert model.module_[1].num_batches_tracked == 30 * 2  # votes and attacks left it alone


class Interrupt(Callback):
    def on_epoch_begin(self, net, **kwargs):
        if len(net.history) == 7:
            raise KeyboardInterrupt


def test_an_interrupted_fit_resumes_to_the_same_model(tmp_path):
    X, y = make_data()
    model = SmoothedClassifier(max_epochs=10, random_state=0, **EVERYTHING)
    expected = model.set_params(callbacks=[Callback()]).fit(X, y).predict_proba(X)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(checkpoint=tmp_path, callbacks=[Interrupt()]).fit(X, y)
    model.set_params(callbacks=[Callback()]).fit(X, y)
    np.testing.assert_array_equal(model.predict_proba(X), expected)
