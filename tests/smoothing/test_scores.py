import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from sklearn.datasets import make_classification
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OutputCodeClassifier
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from torch import nn

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, audit
from skfairdro._models.stack import describe
from skfairdro.smoothing._noise import NoiseDraws, NoiseUse

pytestmark = pytest.mark.filterwarnings("ignore:The model")


def table(n_classes=2, n_rows=150):
    shape = {"n_informative": 3, "n_redundant": 0, "n_clusters_per_class": 1, "class_sep": 0.5}
    return make_classification(n_rows, 3, n_classes=n_classes, **shape, random_state=0)


def assert_decides_as_the_vote(model, X, threshold=None):
    labels, scores, proba = model.predict(X), model.decision_function(X), model.predict_proba(X)
    np.testing.assert_array_equal(scores > 0 if scores.ndim == 1 else scores.argmax(1), labels)
    chosen = proba.argmax(axis=1) if threshold is None else proba[:, 1] > threshold
    np.testing.assert_array_equal(chosen, labels)
    np.testing.assert_allclose(proba.sum(axis=1), 1)
    assert np.isfinite(scores).all()


class Stubborn(LogisticRegression):
    def predict(self, X):
        return (self.predict_proba(X) * np.arange(1, len(self.classes_) + 1) ** 2).argmax(axis=1)


BASES = {
    "mlp": {"max_epochs": 5},
    "curves": {"module": "curves", "max_epochs": 2},
    "logistic": {"estimator": LogisticRegression()},
    "margins": {"estimator": LinearSVC()},
    "tree": {"estimator": DecisionTreeClassifier()},
    "labels only": {"estimator": OutputCodeClassifier(LogisticRegression(), code_size=4)},
    "own rule": {"estimator": Stubborn()},
}


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("base", BASES)
def test_the_scores_decide_as_the_vote_does_also_in_a_tie(base, n_classes):
    X, y = table(n_classes)
    model = SmoothedClassifier(sigma=1.5, **BASES[base], random_state=0).fit(X, y)
    for n_samples in (1, 7, 200, 2):
        assert_decides_as_the_vote(model.set_params(n_samples=n_samples), X)
    assert (model.vote_shares(X).max(axis=1) == 0.5).any()


@pytest.mark.parametrize("bias", [[0.0], [1e-30], [1.0, 1.0], [0.0, 1.0, 1.0], [0, 1e-30, 0]])
def test_logits_that_are_tied_or_all_but_tied_decide_as_the_vote_does(bias):
    X, y = table(max(2, len(bias)))
    module = nn.Linear(3, len(bias))
    nn.init.zeros_(module.weight)
    module.bias.data = torch.tensor(bias)
    assert_decides_as_the_vote(SmoothedClassifier(module=module, max_epochs=0).fit(X, y), X[:3])


@pytest.mark.parametrize("base", ["mlp", "logistic"])
def test_two_classes_get_the_lower_median_of_the_noisy_logits(base):
    X, y = table()
    model = SmoothedClassifier(sigma=1, n_samples=300, **BASES[base], random_state=0).fit(X, y)
    info = describe(model)
    moves = (
        NoiseDraws.of(info.smoothing).first(NoiseUse.PREDICT, 300) * info.smoothing.movement.scale
    )
    logits = getattr(info.inner, "decision_function", None) or (
        lambda rows: info.net.predictions(info.net.encode(rows)).logits
    )
    expected = [np.quantile(logits(row + moves), 0.5, method="lower") for row in X[:9]]
    np.testing.assert_allclose(model.decision_function(X[:9]), expected, atol=1e-5)
    np.testing.assert_allclose(model.predict_proba(X[:9])[:, 1], expit(expected), atol=1e-5)


def test_under_faint_noise_several_classes_get_the_probabilities_of_the_base():
    X, y = table(4)
    base = LogisticRegression().fit(X, y)
    model = SmoothedClassifier(FrozenEstimator(base), sigma=1e-4, n_samples=20).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(X), base.predict_proba(X), atol=1e-3)
    np.testing.assert_allclose(softmax(model.decision_function(X), 1), model.predict_proba(X))


@pytest.mark.parametrize("n_classes", [2, 4])
def test_the_scores_rank_as_well_as_the_base_and_better_than_the_shares(n_classes):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, n_classes))
    y = (X + rng.gumbel(size=X.shape)).argmax(axis=1)
    model = SmoothedClassifier(LogisticRegression(), 0.005, n_samples=50, random_state=0).fit(X, y)
    scores = model.estimator_.predict_proba(X), model.predict_proba(X), model.vote_shares(X)
    base, ours, shares = (roc_auc_score(np.eye(n_classes)[y], each) for each in scores)
    assert ours > base - 0.005
    assert ours > shares + 0.03


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("base", ["labels only", "tree"])
def test_a_base_that_says_no_more_than_a_label_keeps_the_shares(base, n_classes):
    X, y = table(n_classes)
    model = SmoothedClassifier(n_samples=51, **BASES[base], random_state=0).fit(X, y)
    assert len(np.unique(model.vote_shares(X))) > 10
    np.testing.assert_allclose(model.predict_proba(X), model.vote_shares(X), atol=1e-8)


def test_a_base_with_a_rule_of_its_own_keeps_its_order():
    X, y = table()
    model = SmoothedClassifier(Stubborn(), 1e-6, n_samples=5, random_state=0).fit(X, y)
    own = model.estimator_.decision_function(X)
    assert (model.predict(X) != (own > 0)).sum() > 10
    np.testing.assert_array_equal(model.predict_proba(X)[:, 1].argsort(), own.argsort())


def test_the_cut_off_of_the_base_is_the_cut_off_of_the_probabilities():
    X, y = table(n_rows=300)
    fixed = FixedThresholdClassifier(LogisticRegression(), threshold=0.3)
    assert_decides_as_the_vote(SmoothedClassifier(fixed, n_samples=20).fit(X, y), X, 0.3)
    quick = {"module": "mlp", "max_epochs": 5, "bound": 0.2, "margin": None}
    for cut_off in ({"threshold": 0.4}, {"selection_rate": 0.2}):
        fair = ConstrainedNNClassifier(**quick, **cut_off)
        model = SmoothedClassifier(fair, n_samples=20, random_state=0)
        model.fit(X, y, sensitive_features=np.arange(300) % 2)
        assert model.threshold_ != 0.5
        assert_decides_as_the_vote(model, X, model.threshold_)


def test_memory_does_not_grow_with_the_rows():
    X, y = table(4)
    model, peaks = SmoothedClassifier(hidden_layer_sizes=(), max_epochs=1).fit(X, y), []
    for copies in (7, 28):
        tracemalloc.start()
        model.predict_proba(np.tile(X, (copies, 1)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]


@pytest.mark.parametrize(
    ("base", "kind"), [("logistic", "probabilities"), ("labels only", "vote shares")]
)
def test_a_report_says_what_the_scores_are(base, kind):
    X, y = table()
    model = SmoothedClassifier(n_samples=200, **BASES[base], random_state=0).fit(X, y)
    report = audit(model, X, y, sensitive_features=np.arange(150) % 2, max_certified_rows=5)
    assert report.settings["scores"] == kind
    assert (report.calibration is None) == (kind == "vote shares")


def test_a_correction_of_an_earlier_format_still_reads_the_shares_that_it_was_fitted_to():
    X, y = table()
    smoothed = SmoothedClassifier(LogisticRegression(), n_samples=9, random_state=0).fit(X, y)
    model = ConstrainedNNClassifier(estimator=FrozenEstimator(smoothed), bound=1.0, margin=None)
    model.fit(X, y, sensitive_features=np.arange(150) % 2)
    older = ConstrainedNNClassifier.__new__(ConstrainedNNClassifier)
    older.__setstate__(copy.deepcopy(model.__getstate__()) | {"format_version": 4})
    for each in (older, pickle.loads(pickle.dumps(older))):
        np.testing.assert_allclose(each.predict_proba(X), smoothed.vote_shares(X), atol=1e-5)
    np.testing.assert_allclose(model.predict_proba(X), smoothed.predict_proba(X), atol=1e-5)
