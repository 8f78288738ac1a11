import numpy as np
import pandas as pd
import pytest
import torch
from skorch.callbacks import Callback
from torch import nn
from torch.nn import functional as F

from skfairdro import SmoothedClassifier
from skfairdro.datasets import load_satimage

EVERYTHING = {"eigenvalue_penalty": 1, "class_weight": "certified", "adversarial": True}


def make_data(n_classes=3, n_rows=200):
    rng = np.random.default_rng(0)
    y = np.arange(n_rows) % n_classes
    return rng.normal(size=(n_rows, 3)) + y[:, None], y


def watched(linear):
    """A module around ``linear``, and its inputs, logits and their gradient at each step."""
    steps = []

    class Watched(nn.Sequential):
        def forward(self, inputs):
            logits = super().forward(inputs)
            if self.training:
                seen = inputs.detach().numpy().copy(), logits.detach().clone()
                logits.register_hook(lambda gradient: steps.append((*seen, gradient)))
            return logits

    return Watched(linear), steps


def numbered(X):
    """``X`` with each row's position in a fourth column, which the tests hold fixed."""
    return np.column_stack([X, np.arange(len(X))])


def test_every_batch_gets_new_noise_of_the_stated_size_on_movable_cells_only():
    X, y = make_data(n_rows=1000)
    X[::2, 0] = np.nan
    module, steps = watched(nn.Linear(5, 3))  # the fifth input marks the missing cells
    model = SmoothedClassifier(sigma=0.5, feature_scale={0: 4, 2: 1}, max_epochs=2, warm_start=True)
    model.set_params(module=module, random_state=0).fit(numbered(X), y).fit(numbered(X), y)
    inputs = np.vstack([step[0] for step in steps])
    rows = inputs[:, 3].astype(int)
    moves, missing = inputs[:, :3] - X[rows], rows % 2 == 0
    assert len(rows) == 4000
    np.testing.assert_allclose(moves[~missing].std(axis=0), [2, 0, 0.5], rtol=0.05, atol=1e-6)
    assert not np.ptp(inputs[missing, 0])
    assert abs(np.corrcoef(moves[:2000, 2], moves[2000:, 2])[0, 1]) < 0.1


@pytest.mark.filterwarnings("ignore:The model")
@pytest.mark.parametrize(
    ("noise", "direction"), [("gaussian", [0.6, -0.8, 0]), ("uniform", [0, -1, 0])]
)
def test_the_adversary_finds_the_worst_move_for_a_linear_model(noise, direction):
    X, y = make_data(2)
    module, steps = watched(nn.Linear(4, 1))
    module[0].weight.data = torch.tensor([[0.3, -0.2, 0, 0]])
    model = SmoothedClassifier(None, 1e-6, noise=noise, feature_scale={0: 1, 1: 2, 2: 1})
    model.set_params(module=module, adversarial=True, target_radius=0.7, max_epochs=1)
    model.fit(numbered(X), y)
    inputs = steps[0][0]
    rows = inputs[:, 3].astype(int)
    moves, away = (inputs[:, :3] - X[rows]) / [1, 2, 1], 1 - 2 * y[rows, None]
    np.testing.assert_allclose(moves, 0.7 * away * direction, atol=1e-4)


@pytest.mark.filterwarnings("ignore:The model")
@pytest.mark.parametrize("n_classes", [2, 4])
def test_the_penalty_gradient_is_that_of_the_surrogate(n_classes):
    X, y = make_data(n_classes)
    torch.manual_seed(0)
    module, steps = watched(nn.Linear(4, n_classes if n_classes > 2 else 1))
    module[0].weight.data[:, 3] = 0
    # Under noise this faint every vote is unanimous, so a row fails if the net gets it wrong.
    model = SmoothedClassifier(sigma=1e-6, feature_scale={0: 1}, eigenvalue_penalty=2, margin=0.3)
    model.set_params(module=module, max_epochs=1, batch_size=len(y)).fit(numbered(X), y)
    ((inputs, logits, gradient),) = steps
    labels, logits = torch.tensor(y[inputs[:, 3].astype(int)]), logits.requires_grad_()
    full = logits if n_classes > 2 else torch.hstack([0 * logits, logits])
    rivals, matrix = full.argmax(dim=1), torch.zeros(n_classes, n_classes)
    for rival, label in zip(rivals.tolist(), labels.tolist(), strict=True):
        matrix[rival, label] += (rival != label) / (y == label).sum()
    top = torch.linalg.matrix_norm(matrix.requires_grad_(), 2)
    (slopes,) = torch.autograd.grad(top, matrix)

    factors = slopes[rivals, labels] * n_classes * (rivals != labels)
    losses = F.cross_entropy(full - 0.3 * F.one_hot(labels), labels, reduction="none")
    objective = F.cross_entropy(full, labels) + 2 * (factors * losses).mean()
    assert factors.max() > 0.1
    np.testing.assert_allclose(gradient, torch.autograd.grad(objective, logits)[0], atol=1e-6)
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
    assert (
        SmoothedClassifier(feature_scale=None, max_epochs=30, random_state=0).fit(X, y).score(X, y)
        > 0.7
    )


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
