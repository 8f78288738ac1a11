import tracemalloc
from dataclasses import replace
from itertools import pairwise

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import ndtr
from sklearn.linear_model import LogisticRegression
from torch import nn

from skfairdro import SmoothedClassifier
from skfairdro._models.stack import describe
from skfairdro.smoothing._noise import NoiseDraws, NoiseUse
from skfairdro.smoothing._voters import LinearStartVoter, NetVoter, ReluVoter, net_voter
from skfairdro.smoothing._voting import VoteCounter

SCALE = {"a": 2.0, "c": 0.5}


def make_frame(n_rows=120, n_classes=3):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=list("abc"))
    y = pd.qcut(X.sum(axis=1), n_classes, labels=False)
    X.loc[::5, "a"] = np.nan
    return X.assign(kind=rng.choice(["u", "v"], n_rows)), y


def seeded(make):
    torch.manual_seed(0)
    return make()


def counter_of(model, **changes):
    """The model's net, with ``changes``, under the model's noise."""
    net, smoothing = replace(describe(model).net, **changes), describe(model).smoothing
    return VoteCounter(net_voter(net, smoothing.movement, model.sigma), NoiseDraws.of(smoothing))


def hooked(k):
    module = nn.Sequential(nn.Linear(7, k))
    module.register_forward_hook(lambda module, inputs, output: -output)
    return module


class TwoLayers(nn.Module):
    def __init__(self, k, activation):
        super().__init__()
        self.first, self.last, self.activation = nn.Linear(7, 9), nn.Linear(9, k), activation

    def forward(self, x):
        return self.last(self.activation(self.first(x)))


MODULES = {
    "traced": (lambda k: TwoLayers(k, torch.relu), ReluVoter),
    "untraced": (lambda k: TwoLayers(k, torch.sin), NetVoter),
    "mlp": (lambda k: "mlp", ReluVoter),
    "resnet": (lambda k: "resnet", LinearStartVoter),
    "relu": (
        lambda k: nn.Sequential(
            nn.Linear(7, 9), nn.ReLU(), nn.Dropout(), nn.Linear(9, k, bias=False)
        ),
        ReluVoter,
    ),
    "linear": (lambda k: nn.Linear(7, k), ReluVoter),
    "tanh": (
        lambda k: nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, k)),
        LinearStartVoter,
    ),
    "normalised": (lambda k: nn.Sequential(nn.BatchNorm1d(7), nn.Linear(7, k)), NetVoter),
    "hooked": (hooked, NetVoter),
}


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("name", MODULES)
def test_counts_equal_a_plain_loop_on_the_same_noise(name, n_classes):
    X, y = make_frame(n_classes=n_classes)
    make, voter = MODULES[name]
    model = SmoothedClassifier(sigma=1, feature_scale=SCALE, n_samples=300, random_state=0)
    model.set_params(module=seeded(lambda: make(n_classes)), max_epochs=15, learning_rate=0.03)
    counter, net = counter_of(model.fit(X, y)), describe(model).net
    assert type(counter.voter) is voter
    draws = np.vstack(list(counter.noise_draws.blocks(NoiseUse.PREDICT, 300)))
    expected = []
    for row in range(12):
        noisy = X.iloc[[row] * 300].copy()
        noisy[list(SCALE)] += draws * list(SCALE.values())
        votes = net.predictions(net.encode(noisy)).predicted
        expected.append(np.bincount(votes, minlength=n_classes) / 300)
    assert np.max(expected, axis=1).min() < 0.9
    np.testing.assert_array_equal(model.vote_shares(X[:12]), expected)


def test_tied_logits_give_one_vote_to_the_first_class():
    X, y = make_frame()
    module = nn.Linear(7, 3)
    nn.init.zeros_(module.weight)
    module.bias.data = torch.tensor([0.0, 1.0, 1.0])
    model = SmoothedClassifier(module=module, max_epochs=0).fit(X, y)
    np.testing.assert_array_equal(model.vote_shares(X[:2]), [[0, 1, 0]] * 2)


@pytest.mark.filterwarnings("ignore:The model")
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("widths", [(5,), (200, 60)])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_a_region_of_ties_gets_one_label_and_no_false_radius(n_classes, widths, scale):
    torch.manual_seed(0)
    layers = [nn.Linear(a, b, bias=a == 2) for a, b in pairwise([2, *widths, n_classes])]
    layers[0].bias.data.fill_(-8)  # every unit is off, so every logit is zero
    layers[-1].weight.data *= scale
    module = nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])
    X, y = np.random.default_rng(0).normal(size=(60, 2)), np.arange(60) % n_classes
    model = SmoothedClassifier(module=module, sigma=0.5, max_epochs=0, random_state=0).fit(X, y)
    assert not model.predict(X).any()
    assert not model.certify(X, 300)["label"].any()


def test_a_cut_on_a_flat_region_gets_no_false_radius():
    X, y = np.random.default_rng(0).normal(size=(60, 2)), np.arange(60) % 2
    module = seeded(lambda: nn.Sequential(nn.Linear(2, 5), nn.ReLU(), nn.Linear(5, 1)))
    module[0].bias.data.fill_(-8)
    with pytest.warns(UserWarning, match="one class"):
        model = SmoothedClassifier(module=module, sigma=0.5, max_epochs=0).fit(X, y)
    for shift, label in [(-1e-9, 1), (0, 0), (1e-9, 0)]:
        counter = counter_of(model, cut=module[2].bias.item() + shift)
        assert (counter.select_and_count(model.encoder_.transform(X), 300) == [label, 300]).all()


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("n_samples", [1, 2, 7, 600])
def test_stopping_early_and_the_deciding_logit_agree_with_all_votes(n_classes, n_samples):
    X, y = make_frame(n_classes=n_classes)
    model = SmoothedClassifier(sigma=1, n_samples=n_samples, max_epochs=20, random_state=0)
    model.fit(X, y)
    np.testing.assert_array_equal(model.predict(X), model.vote_shares(X).argmax(axis=1))
    if n_classes == 2:
        counter, rows = counter_of(model, cut=0.1), model.encoder_.transform(X)
        logits = counter.voter.deciding_logit(rows, counter.noise_draws, n_samples)
        np.testing.assert_array_equal(logits > 0.1, counter.counts(rows, n_samples).argmax(axis=1))


@pytest.fixture
def fitted():
    X, y = make_frame()
    return SmoothedClassifier(sigma=0.5, max_epochs=40, random_state=0).fit(X, y), X, y


def test_a_certificate_ignores_the_other_rows_and_their_order(fitted):
    model, X, _ = fitted
    whole = model.certify(X, 500)
    for rows in (X.sample(frac=0.5, random_state=0), X[5:6]):
        pd.testing.assert_frame_equal(model.certify(rows, 500), whole.loc[rows.index], rtol=0)


def test_fresh_noise_differs_each_time_but_agrees_in_distribution(fitted):
    model, X, _ = fitted
    first, second = (model.certify(X, 4000, fresh_noise=True)["radius"] for _ in range(2))
    assert not first.equals(second)
    assert first.mean() == pytest.approx(second.mean(), abs=0.1)


def test_early_stopping_answers_as_certify_does_with_far_fewer_votes():
    X, y = make_frame()
    X, votes = X[["b", "c"]].to_numpy(), []

    class Counting(LogisticRegression):
        def predict(self, X):
            votes.append(len(X))
            return super().predict(X)

    model = SmoothedClassifier(Counting(), sigma=0.5, random_state=0).fit(X, y)
    certificates = model.certify(X)
    expected = ((certificates["label"] == y) & (certificates["radius"] >= 0.3)).mean()
    votes.clear()
    assert 0.2 < model.certified_accuracy(X, y, 0.3) == expected < 0.9
    assert sum(votes) < len(X) * 10_000 / 5


def test_memory_does_not_grow_with_the_samples(fitted):
    model, X, _ = fitted
    peaks = []
    for n_samples in (1000, 20_000):
        tracemalloc.start()
        model.certify(X[:30], n_samples)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_verbose_shows_progress_and_changes_nothing(fitted, capsys):
    model, X, _ = fitted
    quiet = model.certify(X, 200)
    assert not capsys.readouterr().err
    pd.testing.assert_frame_equal(model.set_params(verbose=1).certify(X, 200), quiet)
    assert "120/120" in capsys.readouterr().err


def test_dask_workers_give_the_serial_results(fitted, loopback):
    distributed = pytest.importorskip("distributed")
    net, X, y = fitted
    numbers = X[["b", "c"]]
    foreign = SmoothedClassifier(LogisticRegression(), random_state=0).fit(numbers, y)

    def answers():
        tables = [net.certify(X, 500), foreign.certify(numbers, 500)]
        return pd.concat([*tables, net.class_certified_accuracy(X, y, 0.3)])

    serial = answers()
    cluster = distributed.LocalCluster(n_workers=2, **loopback, processes=False)
    with cluster, distributed.Client(cluster), joblib.parallel_config(backend="dask"):
        pd.testing.assert_frame_equal(answers(), serial, rtol=0)


@pytest.mark.filterwarnings("ignore")
def test_radii_agree_with_art_within_sampling_error():
    pytest.importorskip("statsmodels")
    art = pytest.importorskip("art.estimators.certification.randomized_smoothing")
    X, y = make_frame()
    X = X[["b", "c"]].to_numpy(np.float32)
    module = seeded(lambda: nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 3)))
    model = SmoothedClassifier(sigma=0.5, module=module, learning_rate=0.03, max_epochs=50)
    ours = model.set_params(random_state=0).fit(X, y).certify(X[:20])
    peer = art.PyTorchRandomizedSmoothing(
        model.module_, nn.CrossEntropyLoss(), (2,), 3, sample_size=100, scale=0.5, alpha=0.001
    )
    np.random.seed(0)  # noqa: NPY002 (ART draws from the global generator)
    labels, radii = peer.certify(X[:20], n=10_000, batch_size=10_000)
    clear = radii > 0.1
    assert clear.sum() >= 10
    np.testing.assert_array_equal(ours["label"][clear], labels[clear])
    shares = ndtr(ours["radius"][clear] / 0.5), ndtr(radii[clear] / 0.5)
    np.testing.assert_allclose(*shares, atol=0.025)
