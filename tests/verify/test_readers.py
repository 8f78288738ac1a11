"""Which models are read, that they are read rightly, and that the others get a reason."""

import copy

import numpy as np
import pandas as pd
import polars as pl
import pytest
import skorch
import torch
from domains import view_of
from scipy import sparse
from scipy.special import softmax
from sklearn import linear_model as lm
from sklearn import preprocessing as pre
from sklearn.base import clone
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.dummy import DummyClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from torch import nn

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier
from skfairdro._data.columns import has_single
from skfairdro._models.predictions import decide
from skfairdro._verify import Uncertifiable
from skfairdro.networks import ResidualBlock
from skfairdro.wdro._training.penalties import training_constant

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "ignore:The model predicts one class"
)

ROWS = np.arange(20)
LOGIT = [[-1.0, 1.0]]


@pytest.fixture(autouse=True)
def seeded_layers():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def data(n_classes=2, dtype=np.float64):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 4)) * [1, 3, 0.5, 2] + [0, 1, -1, 0]
    return X.astype(dtype), np.argsort(X[:, 0] + rng.normal(size=60)).argsort() * n_classes // 60


def frame():
    X, y = data()
    table = pd.DataFrame(X, columns=["age", "hours", "pay", "debt"], index=np.arange(60)[::-1])
    return table.assign(code=np.arange(60) % 3, job=list("abcd") * 15), y


def moves(view):
    return np.random.default_rng(1).normal(size=(len(ROWS), len(view.scale))) * 2


def assert_reads(model, X, feature_scale="std", tolerance=1e-9):
    """The view gives the model's own probabilities and decisions on moved rows."""
    view = view_of(model, X, feature_scale)
    assert view.reason is None
    delta = view.table.moves(ROWS, moves(view))  # as far as the dtypes hold them
    logits, moved = view.logits(ROWS, delta), view.table.shifted(ROWS, delta)
    np.testing.assert_allclose(softmax(logits, 1), model.predict_proba(moved), atol=tolerance)
    np.testing.assert_allclose(view.outputs(moved), logits, atol=100 * tolerance)
    np.testing.assert_array_equal(
        decide(np.asarray(logits), view.cut), view.black_box.predictions(moved)
    )
    return view


def assert_refused(model, X, message, **options):
    """No upper bound, and yet the view still answers as the model does."""
    view = view_of(model, X, **options)
    assert message in view.reason
    assert view.weights is None
    direction = np.eye(view.n_outputs)[-1:]
    assert np.isinf(view.lipschitz(direction, 2)).all()
    assert np.isinf(view.bound(ROWS, 0.1, direction, 2)).all()
    assert np.isfinite(view.logits(ROWS).detach().numpy()).all()
    return view


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "model",
    [
        lm.LogisticRegression(),
        lm.SGDClassifier(loss="log_loss", alpha=1, random_state=0),
        LinearDiscriminantAnalysis(),
        *(
            MLPClassifier((5, 4), activation=name, max_iter=5, random_state=0)
            for name in ("relu", "tanh", "logistic", "identity")
        ),
        *(
            ConstrainedNNClassifier(constraint=None, module=name, max_epochs=3, random_state=0)
            for name in ("mlp", "resnet", "transformer")
        ),
        GridSearchCV(lm.LogisticRegression(), {"C": [0.1, 1]}, cv=2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_classifiers_are_read(model, n_classes):
    X, y = data(n_classes)
    assert_reads(FrozenEstimator(clone(model).fit(X, np.array(["c", "a", "b"])[y])), X)


@pytest.mark.parametrize(
    "model",
    [
        lm.Ridge(),
        lm.LinearRegression(fit_intercept=False),
        lm.TweedieRegressor(power=0),
        MLPRegressor(hidden_layer_sizes=(5,), max_iter=5, random_state=0),
    ],
    ids=str,
)
def test_regressors_are_read(model):
    X, y = data(5)
    view = view_of(model := clone(model).fit(X, y), X, regression=True)
    assert view.reason is None
    np.testing.assert_allclose(
        view.logits(ROWS, moves(view))[:, 0], model.predict(X[:20] + moves(view))
    )


@pytest.mark.parametrize("model", [lm.PoissonRegressor(), lm.TweedieRegressor(power=1.5)], ids=str)
def test_a_log_link_has_gradients_and_no_bound(model):
    X, y = data(5)
    view = assert_refused(model := clone(model).fit(X, y), X, "exp", regression=True)
    assert view.differentiable
    np.testing.assert_allclose(view.logits(ROWS)[:, 0], model.predict(X[:20]))


@pytest.mark.parametrize(
    "model", [LinearSVC(), lm.RidgeClassifier(), lm.SGDClassifier(loss="modified_huber")], ids=str
)
def test_margins_are_the_decision_function(model):
    X, y = data()
    view = view_of(model := clone(model).fit(X, y), X, {1: 2.0, 3: 5.0}, response="margin")
    np.testing.assert_allclose(view.weights[1], np.ravel(model.coef_)[[1, 3]] * [2, 5])
    assert view.black_box.method == "decision_function" and view.table.positions == [1, 3]


def test_one_against_rest_probabilities_are_not_linear():
    X, y = data(3)
    model = lm.SGDClassifier(loss="log_loss", alpha=1, random_state=0).fit(X, y)
    assert view_of(model, X).weights is None
    np.testing.assert_allclose(view_of(model, X, response="margin").weights, model.coef_)


def columns(*parts, **options):
    encoder = (pre.OneHotEncoder(), ["job", "code"])
    return make_column_transformer(*parts, encoder, **options)


@pytest.mark.parametrize(
    "steps",
    [
        [columns((pre.StandardScaler(), ["pay", "age"]), remainder="passthrough")],
        [columns((pre.MinMaxScaler((-3, 5)), slice("age", "pay")), ("drop", ["debt"]))],
        [columns((pre.RobustScaler(), [0, -3])), "passthrough", pre.MaxAbsScaler()],
        [columns((pre.StandardScaler(), make_column_selector(dtype_include="number")))],
        [columns(("passthrough", ["age"]), (pre.StandardScaler(), [True] * 4 + [False] * 2))],
        [
            columns(("passthrough", ["age"]), sparse_threshold=1),
            pre.StandardScaler(with_mean=False),
        ],
        [
            ColumnTransformer(
                [
                    ("a", make_pipeline(SimpleImputer(), pre.StandardScaler()), ["age", "pay"]),
                    ("b", make_pipeline(columns(("passthrough", [0]))), ["debt", "job", "code"]),
                    ("c", pre.StandardScaler(), []),
                ],
                transformer_weights={"a": -2.5},
            )
        ],
    ],
)
@pytest.mark.parametrize(
    "final",
    [
        lm.LogisticRegression(),
        ConstrainedNNClassifier(constraint=None, max_epochs=2, random_state=0),
    ],
)
def test_pipelines_are_folded_and_encoded_columns_stay(steps, final):
    X, y = frame()
    view = assert_reads(clone(make_pipeline(*steps, final)).fit(X, y), X)
    assert X.columns[view.table.positions].tolist() == ["age", "hours", "pay", "debt"]


def test_a_column_transformer_is_followed_by_name():
    X, y = frame()
    model = make_pipeline(columns((pre.StandardScaler(), [0, 2])), lm.LogisticRegression()).fit(
        X, y
    )
    assert_reads(model, X[X.columns[::-1]])


def test_an_imputer_that_drops_a_column_is_followed():
    X, y = data()
    X[:, 1], X[::3, 2] = np.nan, np.nan
    with pytest.warns(UserWarning, match="without any observed"):
        model = make_pipeline(SimpleImputer(add_indicator=True), lm.LogisticRegression()).fit(X, y)
        view = assert_reads(model, X, None)
    rise = view.bound([0, 1], 1, LOGIT, 2) - view.bound([0, 1], 0, LOGIT, 2)
    weights = model[-1].coef_[0]
    np.testing.assert_allclose(
        rise[:, 0], [np.hypot(*weights[[0, 2]]), np.linalg.norm(weights[:3])]
    )


def test_naming_an_encoded_column_is_refused():
    X, y = frame()
    model = make_pipeline(columns(remainder="passthrough"), lm.LogisticRegression()).fit(X, y)
    with pytest.raises(ValueError, match="'code'"):
        view_of(model, X, {"age": 1, "code": 1})


class OwnScaler(pre.StandardScaler):
    pass


class OwnRegression(lm.LogisticRegression):
    pass


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([pre.MinMaxScaler(clip=True), lm.LogisticRegression()], "clip=True"),
        ([PCA(2), lm.LogisticRegression()], "PCA"),
        ([pre.FunctionTransformer(np.tanh), lm.LogisticRegression()], "FunctionTransformer"),
        ([pre.Normalizer(), lm.LogisticRegression()], "Normalizer"),
        ([SimpleImputer(missing_values=0), lm.LogisticRegression()], "SimpleImputer"),
        ([OwnScaler(), lm.LogisticRegression()], "OwnScaler"),
        ([OwnRegression()], "OwnRegression"),
        ([DecisionTreeClassifier()], "DecisionTreeClassifier"),
        ([lm.SGDClassifier(loss="modified_huber")], "modified_huber"),
        ([SmoothedClassifier(max_epochs=1, n_samples=20)], "SmoothedClassifier"),
        ([SmoothedClassifier(estimator=lm.LogisticRegression(), n_samples=20)], "Smoothed"),
    ],
)
def test_other_models_are_black_boxes(steps, message):
    X, y = data()
    view = assert_refused(model := clone(make_pipeline(*steps)).fit(X, y), X, message)
    expected = model.predict_proba(view.table.shifted(ROWS, moves(view)))
    np.testing.assert_allclose(softmax(view.logits(ROWS, moves(view)), 1), expected, atol=1e-9)
    assert not view.differentiable


def test_an_unknown_step_on_columns_that_stay_does_no_harm():
    X, y = frame()
    X = X.assign(note=[f"word{i % 4} text" for i in range(60)], day=pd.Timestamp("2020-01-01"))
    steps = columns((CountVectorizer(), "note"), (PCA(1), ["pay", "debt"]), ("passthrough", [0]))
    model = make_pipeline(steps, lm.LogisticRegression()).fit(X, y)
    assert_reads(model, X, {"age": 2})
    assert_refused(model, X, "PCA")


def test_a_method_set_on_an_estimator_is_noticed():
    X, y = data()
    model = make_pipeline(pre.StandardScaler(), lm.LogisticRegression()).fit(X, y)
    for position, name in [(0, "transform"), (1, "decision_function")]:
        changed = copy.deepcopy(model)
        setattr(changed[position], name, getattr(model[position], name))
        assert_refused(changed, X, f"its own {name}")


def test_our_estimator_keeps_its_cut_its_withheld_columns_and_its_missing_cells():
    X, y = frame()
    X = X.assign(sex=[0, 1] * 30, pay=X.pay.mask(X.code == 0))
    options = {"sensitive_columns": ["sex"], "categorical_features": ["code"], "threshold": 0.52}
    model = ConstrainedNNClassifier(bound=1, max_epochs=5, random_state=0, **options).fit(X, y)
    for table in (X, X.drop(columns="sex"), X[["sex", *X.columns[:-1]]]):
        view = assert_reads(model, table)
        assert table.columns[view.table.positions].tolist() == ["age", "hours", "pay", "debt"]
        assert view.cut == pytest.approx(np.log(0.52 / 0.48))
        assert view.table.shifted(ROWS, moves(view)).pay.isna().tolist() == [
            True,
            False,
            False,
        ] * 6 + [
            True,
            False,
        ]


def test_the_users_module_reads_raw_columns_then_levels():
    X, y = frame()
    module = nn.Sequential(nn.Linear(10, 4), nn.Tanh(), nn.Linear(4, 2), nn.LogSoftmax(1))
    model = ConstrainedNNClassifier(constraint=None, module=module, max_epochs=1).fit(X, y)
    assert_reads(model, X, tolerance=1e-5)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        lambda X: X.astype(np.float16),
        lambda X: X.round().astype(int),
        sparse.csc_matrix,
        sparse.csr_array,
        lambda X: pd.DataFrame(X, columns=list("abcd")).astype("Float64"),
        lambda X: pl.DataFrame(X.astype(np.float32), schema=list("abcd")),
    ],
)
def test_rows_are_moved_in_their_container(convert):
    X, y = convert(data()[0]), data()[1]
    before = copy.deepcopy(X)
    single = has_single(X)
    view = assert_reads(
        lm.LogisticRegression().fit(X, y), X, {1: 2.0, 3: 0.5}, 1e-6 if single else 1e-9
    )
    moved = view.table.shifted(ROWS, moves(view))
    assert sparse.issparse(moved) if sparse.issparse(X) else isinstance(moved, type(X) | np.ndarray)
    old, kept, new = (
        np.asarray(t.toarray() if sparse.issparse(t) else t, float) for t in (before, X, moved)
    )
    np.testing.assert_array_equal(old, kept)
    wanted = moves(view) @ [[0, 2, 0, 0], [0, 0, 0, 0.5]]
    np.testing.assert_allclose(new - old[:20], wanted, atol=0.01 if single else 1e-12)
    assert has_single(moved) == single and (np.abs(new - old[:20]) <= np.abs(wanted)).all()


def fitted_skorch(kind, last, width, **options):
    X, y = data(max(width, 2), np.float32)
    module = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Dropout(), nn.Linear(6, width), last)
    net = kind(module, max_epochs=1, train_split=None, verbose=0, **options)
    y = y.astype(np.float32) if kind is skorch.NeuralNetBinaryClassifier else y
    return make_pipeline(pre.StandardScaler(), net).fit(X, y), X


@pytest.mark.parametrize(
    ("kind", "last", "width", "options"),
    [
        (skorch.NeuralNetClassifier, nn.Softmax(1), 3, {}),
        (skorch.NeuralNetClassifier, nn.Softmax(-1), 2, {}),
        (skorch.NeuralNetClassifier, nn.Identity(), 3, {"criterion": nn.CrossEntropyLoss}),
        (skorch.NeuralNetClassifier, nn.LogSoftmax(1), 3, {"criterion": nn.CrossEntropyLoss}),
        (skorch.NeuralNetClassifier, nn.Softmax(1), 3, {"criterion": nn.CrossEntropyLoss}),
        (skorch.NeuralNetBinaryClassifier, nn.Flatten(0), 1, {"threshold": 0.45}),
        (skorch.NeuralNetBinaryClassifier, nn.Sigmoid(), 1, {"criterion": nn.BCELoss}),
    ],
)
def test_skorch_nets_are_read_through_their_output_layer(kind, last, width, options):
    view = assert_reads(*fitted_skorch(kind, last, width, **options), tolerance=1e-5)
    assert np.isfinite(view.lipschitz(np.diff(np.eye(view.n_outputs), axis=0), 2)).all()
    assert (np.abs(view.table.moves(ROWS, moves(view))) <= np.abs(moves(view))).all()


class Doubled(nn.Sequential):
    def forward(self, x):
        return super().forward(2 * x if torch.is_tensor(x) else x)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.drop, self.output = nn.Linear(4, 6), nn.Dropout(), nn.Linear(6, 3)

    def forward(self, X, **kwargs):
        hidden = self.drop(self.hidden(X.float()).relu())
        return self.output(hidden).softmax(dim=-1), hidden


def test_a_skorch_net_with_its_own_forward_is_traced():
    X, y = data(3)
    net = skorch.NeuralNetClassifier(Classifier, max_epochs=0, train_split=None, verbose=0)
    assert_reads(net.fit(X, y), X, tolerance=1e-5)


def test_a_skorch_net_that_cannot_be_traced_keeps_its_gradients():
    model, X = fitted_skorch(skorch.NeuralNetClassifier, Doubled(nn.Softmax(1)), 3)
    assert assert_refused(model, X, "module.4 (Doubled)").differentiable


def with_hook(register):
    module = nn.Linear(4, 1)
    getattr(module, register)(lambda *arguments: None)
    return module


def with_forward():
    module = nn.Linear(4, 1)
    module.forward = lambda x: nn.functional.linear(x, module.weight, module.bias)
    return module


def on_tokens(layer):
    return nn.Sequential(nn.Unflatten(1, (2, 2)), layer, nn.Flatten(), nn.Linear(4, 1)).eval()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Doubled(nn.Linear(4, 1)).eval(), "Doubled"),
        (lambda: with_hook("register_forward_hook"), "hook"),
        (lambda: with_hook("register_forward_pre_hook"), "hook"),
        (with_forward, "its own forward"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 1)), "parametrization"),
        (lambda: nn.Sequential(nn.Dropout(), nn.Linear(4, 1)), "training mode"),
        (lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)), "training mode"),
        (lambda: on_tokens(nn.BatchNorm1d(2, track_running_stats=False)), "running statistics"),
        (lambda: on_tokens(nn.LayerNorm(2)), "module.1 (LayerNorm)"),
        (lambda: on_tokens(nn.Softmax(0)), "each row's own"),
        (lambda: on_tokens(nn.TransformerEncoderLayer(2, 1, 4, batch_first=True)), "dot-product"),
        (lambda: ResidualBlock(nn.Linear(4, 1)), "broadcasting"),
    ],
)
def test_modules_that_cannot_be_read_are_named(build, message):
    assert_refused(build(), data()[0], message)


def test_a_global_hook_is_noticed():
    with nn.modules.module.register_module_forward_hook(lambda *arguments: None):
        assert_refused(nn.Linear(4, 1), data()[0], "global forward hook")


def test_an_unread_module_gives_its_own_gradient_and_no_training_constant():
    module, delta = Doubled(nn.Linear(4, 1)), torch.zeros(1, 4, requires_grad=True)
    (gradient,) = torch.autograd.grad(view_of(module, data()[0]).logits([0], delta)[0, 1], delta)
    np.testing.assert_allclose(gradient, 2 * module[0].weight.detach())
    with pytest.raises(Uncertifiable, match="Doubled"):
        training_constant(module, 4, np.arange(4), np.ones(4), 2)


def test_shared_and_in_place_layers_are_read_as_they_run():
    shared, relu = nn.Linear(4, 4), nn.ReLU(inplace=True)
    module = nn.Sequential(
        ResidualBlock(nn.Sequential(relu, shared)), shared, relu, shared
    ).double()
    X = data()[0]
    view = view_of(module, X)
    assert view.reason is None
    np.testing.assert_array_equal(X, data()[0])
    np.testing.assert_allclose(view.logits(ROWS), module(torch.tensor(X[:20])).detach())


class OwnNet(ConstrainedNNClassifier):
    pass


@pytest.mark.parametrize("kind", [ConstrainedNNClassifier, OwnNet])
def test_margins_are_measured_from_the_models_cut(kind):
    X, y = data()
    model = kind(constraint=None, threshold=0.3, max_epochs=20, random_state=0).fit(X, y)
    view = view_of(model, X, response="margin")
    logits, moved = view.logits(ROWS, moves(view)), view.table.shifted(ROWS, moves(view))
    assert (view.reason is None) == (kind is ConstrainedNNClassifier)
    np.testing.assert_allclose(logits[:, 1], model.decision_function(moved))
    np.testing.assert_array_equal(decide(np.asarray(logits), view.cut), model.predict(moved))


def test_a_model_that_answers_at_random_is_refused():
    X, y = data()
    model = DummyClassifier(strategy="stratified", random_state=np.random.RandomState(0)).fit(X, y)
    with pytest.raises(ValueError, match="different predictions"):
        view_of(model, X)
