"""Try to break the bounds of curves nets, by brute force through the model's own outputs."""

import math
import warnings
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from domains import view_of
from scipy import sparse
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

from skfairdro import ConstrainedNNClassifier, WDROBoundEstimator, WDROBoundRegressor
from skfairdro.metrics import fairness_gap
from skfairdro.networks._curves.architecture import Curves

NORMS = [1, 2, math.inf]

# The nets are untrained until their weights are scrambled.
pytestmark = pytest.mark.filterwarnings("ignore:The model (is|predicts)")


def table(seed, n_classes=2, n_rows=700):
    """Two columns. The first has 40 frequent values, whose effects are unrelated: spikes."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(40, size=n_rows)
    X = np.column_stack([codes / 10, rng.normal(size=n_rows)])
    score = 3 * rng.normal(size=40)[codes] + X[:, 1]
    edges = np.quantile(score, np.linspace(0, 1, n_classes + 1)[1:-1])
    return X, np.digitize(score, edges) if n_classes else score


def scrambled(seed, n_classes=2, sizes=(4, 3), X=None):
    """A curves net with large random weights, which decides differently among its rows."""
    data, y = table(seed, n_classes)
    X = data if X is None else X
    options = {"module": "curves", "max_epochs": 0, "random_state": 0}
    options["hidden_layer_sizes"] = sizes or (1,)
    model = (
        ConstrainedNNClassifier(None, **options)
        if n_classes
        else WDROBoundRegressor(training=None, **options)
    ).fit(X, y)
    module, generator = model.module_, torch.Generator().manual_seed(seed)
    if not sizes:  # an additive net that keeps the spikes, which a fit would not give it
        buffers, module.spec["hidden_layer_sizes"] = dict(module.stem.named_buffers()), []
        module.stem, module.body = Curves.build(module.spec, torch.Generator())
        module.stem.load_state_dict(buffers, strict=False)
        module.double().eval()
    with torch.no_grad():
        for name, weights in module.named_parameters():
            size = 0.4 if "increments" in name else 1
            weights.copy_(size * torch.randn(weights.shape, generator=generator))
        outputs = model.decision_function(X) if n_classes else model.predict(X)
        last = module.body[0].biases[-1] if sizes else module.stem.linear.bias
        last -= torch.tensor(np.median(outputs, axis=0))
    return model, X, y


def outputs_of(model, X):
    outputs = model.decision_function(X)
    return np.column_stack([0 * outputs, outputs]) if outputs.ndim == 1 else outputs


def bends(model, column):
    """The raw values at which a column's curve may bend."""
    stem, encoder = model.module_.stem, model.encoder_
    points = [stem.knots[column]]
    if column in (spiked := stem.spiked.tolist()):
        spikes, widths = stem.spikes[spiked.index(column)], stem.half_widths[spiked.index(column)]
        points += [spikes - widths, spikes, spikes + widths]
    return torch.cat(points).unique().numpy() * encoder.scale[column] + encoder.center[column]


def moves_within(model, row, radius, norm):
    """Every pair of bends or grid values in the ball, and each such value taken to its surface."""
    axes = []
    for j in (0, 1):
        axis = np.append(bends(model, j) - row[j], min(radius, 9) * np.linspace(-1, 1, 13))
        axes.append(np.zeros(1) if np.isnan(row[j]) else axis[np.abs(axis) <= radius])
    moves = [np.array(list(product(*axes)))]
    for j, sign in product((0, 1), (-1, 1)):
        left = (
            radius if norm == math.inf else (radius**norm - np.abs(axes[j]) ** norm) ** (1 / norm)
        )
        pair = [axes[j], np.broadcast_to(sign * np.minimum(left, 99), axes[j].shape)]
        moves.append(np.column_stack(pair[:: 1 - 2 * j]))
    moves = np.vstack(moves)
    return moves[np.linalg.norm(moves, norm, axis=1) <= radius * (1 + 1e-12)]


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("n_classes", "sizes"), [(2, ()), (2, (5,)), (2, (4, 3)), (3, (4, 3)), (2, (3, 4, 3))]
)
def test_no_point_beats_a_bound(n_classes, sizes, norm):
    """In the largest balls, the spiked column has too many corners to follow each."""
    model, X, _ = scrambled(len(sizes) + n_classes, n_classes, sizes)
    assert len(model.module_.stem.spiked)
    X = np.vstack([X[:3], X[3] + 0.03, [-3, 7], [np.nan, 0.5], [1.2, np.nan]])
    model.set_params(handle_unknown="ignore")
    view, rows = view_of(model, X), np.arange(len(X))
    assert view.reason is None and view.weights is None
    directions = np.vstack([np.eye(n_classes)[1:] - np.eye(n_classes)[0]] * 2)
    directions[n_classes - 1 :] *= -1
    slopes, here = view.lipschitz(directions, norm), outputs_of(model, X) @ directions.T
    for radius in (0.004, 0.06, 0.3, 1.5, math.inf):
        tight, quick = (view.bound(rows, radius, directions, norm, m) for m in ("auto", "fast"))
        assert np.isfinite([tight, quick]).all()
        for row in rows:
            moves = moves_within(model, X[row], radius, norm)
            values = outputs_of(model, X[row] + moves) @ directions.T
            ours = view.logits(np.full(len(moves), row), moves).numpy() @ directions.T
            np.testing.assert_allclose(ours, values, atol=1e-9)
            assert (values <= np.minimum(tight, quick)[row] + 1e-9).all()
            lengths = np.linalg.norm(moves, norm, axis=1, keepdims=True)
            assert (values - here[row] <= lengths * slopes + 1e-9).all()
            if not sizes and (norm == math.inf or radius == math.inf):
                np.testing.assert_allclose(tight[row], values.max(axis=0), atol=1e-8)


@pytest.mark.parametrize("norm", NORMS)
def test_an_additive_net_has_its_exact_constant(norm):
    model, X, _ = scrambled(0, sizes=())
    steepest = []
    for j in (0, 1):
        points = np.zeros((len(bends(model, j)), 2))
        points[:, j] = bends(model, j)
        slopes = np.diff(model.decision_function(points)) / np.diff(points[:, j])
        steepest.append(np.abs(slopes).max())
    found = view_of(model, X[:5]).lipschitz([0, 1], norm, "exact")
    assert found == pytest.approx(np.linalg.norm(steepest, {1: math.inf, 2: 2}.get(norm, 1)))


def options_of(reference, model, net, X, y):
    """Each row at its bends, on a grid and under other labels: points, labels and distances."""
    points, labels, moved = reference.grid_of_moves(model, X, y, model.radius)
    points, labels = points.reshape(len(y), -1, 2), labels.reshape(len(y), -1)
    for j in (0, 1):
        more = np.repeat(X[:, None], len(bends(net, j)), axis=1)
        more[..., j] = bends(net, j)
        points = np.hstack([points, more])
        labels = np.hstack([labels, np.repeat(y[:, None], more.shape[1], axis=1)])
        moved = np.hstack([moved, np.abs(more[..., j] - X[:, [j]]) / model.feature_scale_[j]])
    return points.reshape(-1, 2), labels.ravel(), moved


@pytest.mark.parametrize(
    ("n_classes", "sizes", "loss", "radius", "order", "norm", "label_cost"),
    [
        (2, (4, 3), "log_loss", 0.02, 1, 2, math.inf),
        (2, (), "log_loss", 0.003, 1, 1, math.inf),
        (2, (), "hinge", 0.3, 2, math.inf, 0.5),
        (3, (4, 3), "log_loss", 0.1, 1.3, 1, 0.5),
        (3, (), "hinge", 0.7, math.inf, 2, 0.5),
        (2, (5,), "log_loss", 0.05, math.inf, math.inf, math.inf),
        (2, (4, 3), "hinge", 30.0, 3, 2, math.inf),
        (0, (4, 3), "squared_error", 0.05, 1, 2, math.inf),
        (0, (), "squared_error", 0.1, 2, 1, 0.5),
        (0, (), "absolute_error", 0.1, 2, 2, math.inf),
    ],
)
def test_brackets_hold(reference, n_classes, sizes, loss, radius, order, norm, label_cost):
    net, X, y = scrambled(7, n_classes, sizes)
    kind = WDROBoundEstimator if n_classes else WDROBoundRegressor
    ball = {"order": order, "norm": norm, "label_cost": label_cost}
    X, y, weight = X[:12], y[:12], np.arange(1, 13) / 78
    if n_classes:
        y = np.append(np.arange(n_classes), net.predict(X)[n_classes:])
    model = kind(FrozenEstimator(net), radius, loss=loss, feature_scale={0: 0.5, 1: 2}, **ball)
    options = options_of(reference, model.fit(X, y, sample_weight=weight), net, X, y)
    cert, best = reference.assert_brackets_hold(model, X, y, weight, options)
    assert max(cert.loss.upper, model.upper_bound_) < math.inf
    if label_cost == math.inf:
        start = cert.loss.empirical
        assert cert.loss.lower - start >= 0.6 * (best["loss"] - start)
        assert sizes or cert.loss.upper - start <= 1.5 * (cert.loss.lower - start)
    assert not n_classes or cert.error.lower >= 0.8 * best["error"]


def test_rows_past_the_pilots_are_bounded(reference):
    net, X, _ = scrambled(3, sizes=())
    X, y, weight = X[:20], net.predict(X[:20]), np.full(20, 0.05)
    model = WDROBoundEstimator(FrozenEstimator(net), 0.02).fit(X, y)
    copies = np.tile(np.arange(20), 103)
    cert = model.certify(X[copies], y[copies], [0, 0.004, 0.02])
    points, labels, moved = options_of(reference, model, net, X, y)
    losses, errors = reference.row_losses(model, points, labels), model.predict(points) != labels
    for (values, bracket), k in product([(losses, cert.loss), (1.0 * errors, cert.error)], (1, 2)):
        values = values.reshape(moved.shape)
        best = reference.best_transport(values, moved, weight, cert.radius[k], 1)
        assert best <= bracket.upper[k] + 1e-7


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_scaler_that_rounds_float32_rows_gets_no_false_bound(dtype):
    rng = np.random.default_rng(0)
    steps = rng.integers(60, size=3000)
    X = np.column_stack([3e5 + steps / 20, rng.normal(size=3000)]).astype(dtype)
    y = (steps % 3 == 0) ^ (rng.random(3000) < 0.03)
    fair = ConstrainedNNClassifier(None, random_state=0)
    model = make_pipeline(MinMaxScaler(), fair).fit(X.astype(np.float64), y)
    with warnings.catch_warnings(action="ignore"):
        wrapper = WDROBoundEstimator(FrozenEstimator(model)).fit(X[:60], y[:60])
        loss = wrapper.certify(X[:60], y[:60], radius=1e-9).loss
    assert loss.upper >= log_loss(y[:60], model.predict_proba(X[:60])) - 1e-9
    assert np.isfinite(loss.upper) == (dtype is np.float64)


@pytest.mark.parametrize("sizes", [(), (4, 3)])
def test_wide_net_is_clipped_and_not_linear(sizes, reference):
    X = sparse.random_array((700, 520), density=0.02, format="csr", random_state=0)
    net, X, y = scrambled(2, sizes=sizes, X=X)
    assert net.module_.stem.wide
    assert view_of(net, X[:6], dict.fromkeys(range(4), 1.0)).weights is None
    X, y = X[:20].toarray(), y[:20]
    model = WDROBoundEstimator(FrozenEstimator(net), 0.05).fit(X, y)
    loss = model.certify(X, y).loss
    attained = loss.witness.weight @ reference.row_losses(model, loss.witness.X, loss.witness.y)
    assert loss.empirical < loss.lower == pytest.approx(attained)
    assert loss.upper < math.inf


@pytest.fixture(scope="module")
def people():
    X, y = table(0, n_rows=400)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"code": X[:, 0], "income": X[:, 1], "one": 1.0, "flag": X[:, 1] > 1})
    frame["job"] = pd.Categorical(rng.choice(list("abc"), len(y)))
    frame.loc[::7, "income"] = np.nan
    return frame, y, (rng.random(len(y)) < 0.3 + 0.3 * y) * 1


@pytest.mark.parametrize("monotone", [None, {"income": 1}])
def test_default_fair_model_has_every_bracket(people, monotone):
    X, y, groups = people
    fair = ConstrainedNNClassifier(monotonic_cst=monotone, max_epochs=20, random_state=0)
    model = WDROBoundEstimator(fair, training=None).fit(X, y, sensitive_features=groups)
    assert model.module_.spec["name"] == "curves" and model.upper_bound_ < math.inf
    X, y, groups = X[:80], y[:80], groups[:80]
    cert = model.certify(X, y, sensitive_features=groups)
    for bracket in (cert.loss, cert.error, cert.gap):
        assert bracket.reason is None and bracket.empirical < bracket.lower <= bracket.upper
        assert (
            bracket.witness.X["income"].isna() == X["income"].isna().values[bracket.witness.source]
        ).all()
    witness = cert.gap.witness
    gap = fairness_gap(
        witness.y,
        model.predict(witness.X),
        sensitive_features=groups[witness.source],
        sample_weight=witness.weight,
    )
    assert gap == pytest.approx(cert.gap.lower)
    for method in ("product", "fast", "tuned"):
        assert cert.loss.lower <= model.certify(X, y, method=method).loss.upper < math.inf
    with pytest.raises(ValueError, match="'exact' Lipschitz constant cannot apply"):
        model.certify(X, y, method="exact")


@pytest.mark.parametrize("training", ["auto", "adversarial"])
def test_robust_training(people, training):
    X, y, groups = people
    fair = ConstrainedNNClassifier(monotonic_cst={"income": 1}, max_epochs=3, random_state=0)
    for model in (
        WDROBoundEstimator(module="curves", training=training, max_epochs=3, random_state=0),
        WDROBoundEstimator(fair, training=training),
    ):
        model.fit(X, y, sensitive_features=groups)
        assert model.training_ == "adversarial"
        assert model.lower_bound_ <= model.upper_bound_ < math.inf


@pytest.mark.parametrize("training", ["lipschitz", "gradient"])
def test_penalties_are_refused(people, training):
    with pytest.raises(ValueError, match=rf"training='{training}' cannot .*curves"):
        WDROBoundEstimator(module="curves", training=training).fit(*people[:2])


def overlap(module):
    module.stem.half_widths[0, 3] *= 3


def repeat_a_knot(module):
    module.stem.knots[1, 5] = module.stem.knots[1, 4]


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (overlap, "may jump"),
        (repeat_a_knot, "may jump"),
        (lambda module: module.body.append(torch.nn.Tanh()), "layers other than"),
        (lambda module: module.body[0].register_forward_hook(lambda *_: None), "forward hook"),
    ],
)
def test_altered_net_gets_no_upper_bound(alter, reason):
    model, X, _ = scrambled(0)
    alter(model.module_)
    assert reason in view_of(model, X[:9]).reason


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("sizes", [(), (6, 5)])
def test_many_columns_share_the_radius(sizes, norm):
    X = np.column_stack([table(5)[0], np.random.default_rng(0).normal(size=(700, 4))])
    model, X, _ = scrambled(5, sizes=sizes, X=X)
    view, rows = view_of(model, X[:30]), np.arange(30)
    start = model.decision_function(X[:30])
    for radius in (0.002, 0.05, 0.5, 4):
        bound, moves = view.bound(rows, radius, [0, 1], norm)[:, 0], np.zeros((30, 6))
        for _ in range(3):
            moves = view.propose(lambda out, _: out[:, 1], rows, moves, np.full(30, radius), norm)
            reached = model.decision_function(X[:30] + moves)
            assert (np.linalg.norm(moves, norm, axis=1) <= radius * (1 + 1e-12)).all()
            assert (reached <= bound + 1e-9).all()
        assert sizes or (bound - start).mean() <= 1.15 * (reached - start).mean()
