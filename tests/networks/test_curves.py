import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from skorch.callbacks import Callback
from torch import nn

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator
from skfairdro._data.movement import Movement
from skfairdro._models.stack import describe
from skfairdro.export import onnx_inputs, to_onnx
from skfairdro.inspection import CurvesDisplay, scorecard
from skfairdro.metrics import fairness_gap
from skfairdro.networks._curves import evidence
from skfairdro.networks._curves.knots import N_KNOTS, among_knots, among_spikes, place_knots
from skfairdro.smoothing._voters import NetVoter, net_voter


def net(**params):
    return ConstrainedNNClassifier(**{"constraint": None, "random_state": 0, **params})


def auc(model, X, y):
    return roc_auc_score(y, model.decision_function(X))


def claims(n=3000, n_classes=2):
    """A bent column, one with telling exact values, one with gaps, a flag and a category."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "age": rng.normal(45, 12, n),
            "amount": 50.0 * rng.integers(0, 60, n),
            "debt": np.where(rng.random(n) < 0.1, np.nan, rng.lognormal(size=n)),
            "owner": rng.integers(0, 2, n),
            "job": rng.choice(["clerk", "nurse", "driver"], n),
        }
    )
    merit = np.abs(X["age"] - 45) / 6 + 3 * (X["amount"] % 350 == 0) + (X["job"] == "nurse")
    merit += rng.logistic(size=n) - np.log(X["debt"].fillna(3))
    return X, pd.qcut(merit, n_classes, labels=False)


VALUES = st.lists(st.floats(-1e6, 1e6, width=32) | st.integers(-40, 40), min_size=1, max_size=90)


@given(VALUES, VALUES)
def test_a_place_among_the_points_is_what_interpolation_finds(seen, asked):
    grid = place_knots(np.repeat(np.array(seen, float), 5))
    asked = np.array([*asked, *seen], float)
    knots, heights = torch.tensor(grid.knots)[None], np.sin(grid.knots)
    below, share = (p.numpy()[:, 0] for p in among_knots(torch.tensor(asked)[:, None], knots))
    found = heights[below] + share * np.diff(heights)[below]
    assert_allclose(found, np.interp(asked, grid.knots, heights), atol=1e-9)
    assert (np.diff(grid.scores) >= 0).all()
    assert_allclose(grid.knots[[0, -1]], [min(seen), max(seen)], atol=1e-19)
    if len(grid.spikes):
        asked = np.concatenate([asked, grid.spikes + grid.half_widths / 2.0])
        spikes, first = np.unique(grid.spikes, return_index=True)
        hats = (1 - np.abs(asked[:, None] - spikes) / grid.half_widths[first].clip(1e-30)).clip(0)
        assert (np.count_nonzero(hats, axis=1) <= 1).all()
        points = (torch.tensor(p, dtype=torch.float64)[None] for p in grid[3:])
        nearest, height = among_spikes(torch.tensor(asked)[:, None], *points)
        assert_allclose((np.cos(nearest.numpy()) * height.numpy())[:, 0], hats @ np.cos(first))


def test_the_evidence_is_the_marginal_likelihood_of_a_normal_model():
    rng = np.random.default_rng(0)
    below, share, codes = rng.integers(N_KNOTS - 1, size=300), rng.random(300), np.arange(300) % 20
    ramps = np.clip((below + share)[:, None] - np.arange(N_KNOTS - 1), 0, 1)
    for term, design in (
        (evidence.curve_term(below, share), ramps - ramps.mean(0)),
        (evidence.level_term(codes), np.eye(20)[codes]),
    ):
        y = design @ rng.normal(0, 0.5, design.shape[1]) + rng.normal(size=300)
        effect, (variance, gain) = term(y, np.ones(300))
        kernels = [v * design @ design.T for v in (0, variance, variance / 3, variance * 3)]
        none, best, *others = (
            stats.multivariate_normal.logpdf(y, cov=k + np.eye(300)) for k in kernels
        )
        assert gain == pytest.approx(best - none) and best > max(others)
        assert_allclose(
            effect, kernels[1] @ np.linalg.solve(kernels[1] + np.eye(300), y), atol=1e-8
        )


@pytest.mark.parametrize("sizes", [(), (5,), (6, 4, 3)])
@pytest.mark.parametrize(("n_classes", "n_rows", "remembered"), [(2, 60, True), (3, 2100, False)])
def test_hand_derived_gradients_match_autograd(sizes, n_classes, n_rows, remembered):
    X, y = claims(n_classes=n_classes)
    model = net(module="curves", hidden_layer_sizes=sizes, max_epochs=1).fit(X, y)
    fitted, table = describe(model).net.copy(), model.encoder_.transform(X)
    assert bool(fitted.module.spec["spiked"]) == bool(sizes)
    batch, backprop = (
        table.batch(np.arange(n_rows)),
        fitted.architecture.gradients(table if remembered else None),
    )
    parameters = [p for p in fitted.module.parameters() if p.numel()]
    passes = [(fitted.architecture.forward, backprop.forward(batch))]
    passes += [(fitted.architecture.each_member, backprop.each_member)] if sizes else []
    for forward, found in passes:
        logits = forward(batch)
        assert_allclose(found, logits.detach(), atol=1e-10)
        pull = torch.arange(logits.numel(), dtype=torch.float64).sin().view_as(logits)
        backprop.backward(batch, pull)
        for own, expected in zip(
            parameters, torch.autograd.grad(logits, parameters, pull), strict=True
        ):
            assert expected.any()
            assert_allclose(own.grad, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, "curves"),
        ({"solver": "alm", "max_epochs": 1, "batch_size": 64}, "curves"),
        ({"hidden_layer_sizes": (64, 32)}, "curves"),
        ({"hidden_layer_sizes": ()}, "curves"),
        ({"callbacks": [Callback()]}, "curves"),
        ({"hidden_layer_sizes": 4, "monotonic_cst": {"age": 1}}, "curves"),
        ({"module": "mlp"}, "mlp"),
    ],
)
def test_auto_is_curves_of_the_sizes_that_are_given(people, params, expected):
    spec = net(**{"max_epochs": 1, **params}).fit(*people[:2]).module_.spec
    assert spec["name"] == expected
    sizes = params.get("hidden_layer_sizes", (64, 32) if expected == "mlp" else (27, 24))
    assert spec["hidden_layer_sizes"] == np.ravel(sizes).tolist()


def test_robust_training_keeps_the_plain_net(people):
    inner, scale = net(max_epochs=1), {"feature_scale": "std"}
    for wrapper, expected in (
        (SmoothedClassifier(inner, n_samples=99, **scale), "mlp"),
        (WDROBoundEstimator(inner, **scale), "mlp"),
        (WDROBoundEstimator(inner, training=None, **scale), "curves"),
    ):
        assert wrapper.fit(*people[:2]).estimator_.module_.spec["name"] == expected


def test_it_learns_bends_and_exact_values_that_the_plain_net_misses():
    X, y = claims(8000)
    curves, plain = (net(module=m).fit(X[:5000], y[:5000]) for m in ("curves", "mlp"))
    assert auc(curves, X[5000:], y[5000:]) > auc(plain, X[5000:], y[5000:]) + 0.03


@pytest.mark.parametrize("sentinel", [999999, -1e300])
def test_a_sentinel_costs_nothing(people, sentinel):
    X, y, _ = people
    clean = auc(net().fit(X[:800], y[:800]), X[800:], y[800:])
    X.loc[0, "hours"] = sentinel
    assert auc(net().fit(X[:800], y[:800]), X[800:], y[800:]) > clean - 0.01


@pytest.mark.parametrize("blank", [np.nan, 0.0])
def test_a_stream_learns_a_column_that_was_empty_in_its_first_chunk(blank):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"pay": rng.normal(5e4, 2e4, 12_000), "noise": rng.normal(size=12_000)})
    y, model = (X["pay"] - 5e4).abs() > 1.4e4, net()
    X.loc[:999, "pay"] = blank
    for start in range(0, 10_000, 1000):
        model.partial_fit(X[start : start + 1000], y[start : start + 1000])
    assert auc(model, X[10_000:], y[10_000:]) > 0.98
    with pytest.warns(UserWarning, match="'pay' lies mostly outside the range"):
        model.partial_fit(X[1000:2000].assign(pay=1e6), y[1000:2000])


def test_the_priors_tighten_on_a_table_that_invites_memorising():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 25))
    y = X @ rng.normal(0, 0.25, 25) + rng.logistic(size=5000) > 0
    ours, best = (
        auc(m.fit(X[:2000], y[:2000]), X[2000:], y[2000:]) for m in (net(), LogisticRegression())
    )
    assert ours > best - 0.015


def test_a_slight_but_lasting_overfit_leads_to_the_additive_model():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(13_000, 10)).round(1)
    y = X[:, :4].sum(axis=1) * 0.9 + rng.logistic(size=len(X)) > 0
    ours, additive = (
        auc(m.fit(X[:3000], y[:3000]), X[3000:], y[3000:])
        for m in (net(), net(hidden_layer_sizes=()))
    )
    assert ours > additive - 0.003


def test_they_stay_loose_for_a_sharp_interaction():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=3000), "b": rng.choice(list("wxyz"), 3000)})
    y = (X["a"] > 0) ^ (X["b"] < "y")
    assert auc(net().fit(X[:2000], y[:2000]), X[2000:], y[2000:]) > 0.995


@pytest.mark.parametrize("mostly_zero", [False, True])
def test_a_hundred_columns_are_learnt_as_well_as_by_the_plain_net(mostly_zero):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 100))
    merit = X[:, 0] * X[:, 1] + X[:, 2] / 2
    if mostly_zero:
        X = rng.random(X.shape) * (rng.random(X.shape) < 0.05)
        merit = X @ rng.normal(size=100)
    y = merit + rng.normal(0, 0.1, 5000) > np.median(merit)
    ours, plain = (net(module=name).fit(X[:3500], y[:3500]) for name in ("curves", "mlp"))
    assert ours.score(X[3500:], y[3500:]) > plain.score(X[3500:], y[3500:]) - 0.015


def test_thousands_of_levels_are_learnt():
    rng = np.random.default_rng(0)
    codes = rng.integers(1500, size=12_000)
    y = rng.normal(0, 1.5, 1500)[codes] + rng.logistic(size=12_000) > 0
    X = pd.DataFrame({"zip": pd.Categorical(codes)})
    means = pd.Series(y[:9000] - 0.5).groupby(codes[:9000]).agg(lambda v: v.sum() / (len(v) + 2))
    means = means[np.bincount(codes[:9000])[means.index] >= 5]  # no rarer level is stored
    best = roc_auc_score(y[9000:], means.reindex(codes[9000:]).fillna(0))
    assert auc(net().fit(X[:9000], y[:9000]), X[9000:], y[9000:]) > best - 0.015


def test_words_are_learnt_as_well_sparse_as_dense():
    rng = np.random.default_rng(0)
    y, common, tilt = rng.integers(2, size=2400), 1 / np.arange(1, 801), rng.lognormal(0, 0.3, 800)
    chances = np.where(y[:, None], common * tilt, common / tilt)
    counts = rng.multinomial(20, chances / chances.sum(axis=1, keepdims=True))
    X = sparse.hstack(
        [TfidfTransformer().fit_transform(counts), rng.normal(3, 0.1, (2400, 1))]
    ).tocsr()
    model = net(max_epochs=20).fit(X[:1600], y[:1600])
    best = auc(LogisticRegression().fit(X[:1600], y[:1600]), X[1600:], y[1600:])
    assert auc(model, X[1600:], y[1600:]) > best - 0.02
    assert_allclose(model.decision_function(X), model.decision_function(X.toarray()), atol=1e-9)
    short = [net(max_epochs=1).fit(rows, y).decision_function(X) for rows in (X, X.toarray())]
    assert_allclose(*short, atol=1e-3)


def test_the_result_does_not_depend_on_the_threads():
    X, y = claims(9000)
    found = []
    for threads in (2, 1):
        torch.set_num_threads(threads)
        found.append(net(batch_size=3000, max_epochs=3).fit(X, y).module_.state_dict())
    assert all(torch.equal(found[0][name], found[1][name]) for name in found[0])


def test_a_first_fit_does_not_import_the_compiler():
    code = (
        "import sys, skfairdro; m = skfairdro.ConstrainedNNClassifier(None, max_epochs=1);"
        "m.fit([[0], [1], [2]] * 9, [0, 1, 1] * 9).partial_fit([[0], [1]], [0, 1]);"
        "sys.exit('torch._dynamo' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_net_that_has_shrunk_to_an_additive_one_is_still_repaired(people):
    X, y, group = people
    model = net(constraint="demographic_parity", bound=1).fit(X, y, sensitive_features=group)
    nn.init.zeros_(model.module_.body[0].weights[0])
    model.set_params(bound=0.01, margin=None).enforce_bound(X, y, sensitive_features=group)
    assert fairness_gap(y, model.predict(X), sensitive_features=group) <= 0.01
    assert model.score(X, y) > 0.6


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_saved_or_exported_net_gives_the_same_scores(n_classes):
    runtime = pytest.importorskip("onnxruntime")
    X, y = claims(n_classes=n_classes)
    model = net(max_epochs=5).fit(X, y)
    asked = pd.concat([X[:200], X[:200].assign(amount=X["amount"][:200] + 9, age=1e9)])
    expected = model.predict_proba(asked)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(asked), expected)
    session = runtime.InferenceSession(to_onnx(model).SerializeToString())
    assert_allclose(session.run(None, onnx_inputs(session, asked))[1], expected, atol=1e-9)


@pytest.mark.parametrize(("n_classes", "sizes"), [(2, "auto"), (3, (6,)), (2, ())])
def test_the_quick_voter_gives_the_logits_of_the_net_whatever_the_other_rows(n_classes, sizes):
    X, y = claims(n_classes=n_classes)
    model = net(module="curves", hidden_layer_sizes=sizes, max_epochs=3).fit(X, y)
    fitted, rows = describe(model).net, model.encoder_.transform(X[:40])
    movement = Movement.resolve(fitted.encoder, {"amount": 20, "debt": 1})
    quick, plain = net_voter(fitted, movement, 1), NetVoter(fitted.module, movement, n_classes, 0)
    draws = np.random.default_rng(0).normal(size=(77, 2))

    def logits(voter, active):
        return np.concatenate(list(voter.logits(rows, np.array(active), draws)))

    assert type(quick) is not NetVoter and X["debt"][:40].isna().any()
    assert_allclose(logits(quick, range(40)), logits(plain, range(40)), atol=1e-3)
    assert_array_equal(logits(quick, [33, 7]), logits(quick, range(40))[[33, 7]])


def test_smoothing_trains_and_certifies_curves(people):
    X, y, _ = people
    options = {"sigma": 0.25, "feature_scale": "std", "n_samples": 200, "random_state": 0}
    trained = SmoothedClassifier(module="curves", max_epochs=6, adversarial=True, **options)
    for model in (trained, SmoothedClassifier(FrozenEstimator(net().fit(X, y)), **options)):
        certified = model.fit(X, y).certify(X[:100], 300)
        assert model.score(X[:300], y[:300]) > 0.78 and certified["radius"].median() > 0.2


@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_points_by_range_add_up_to_the_score(n_classes):
    X, y = claims(n_classes=n_classes)
    model = net(module="curves", hidden_layer_sizes=(), max_epochs=10).fit(X, y)
    card, rows = scorecard(model), X[:25].assign(amount=np.linspace(-500, 4000, 25))
    assert rows["debt"].isna().any() and pd.Interval(0.0, 1.0, "left") in card.loc["owner"].index

    def points(name, value):
        own = card.loc[name]
        if name == "job" or pd.isna(value):
            return own.loc[value if name == "job" else "(missing)", "coefficient"]
        (span,) = (span for span in own.index[:-1] if value in span)
        start = value if span.left == -np.inf else span.left
        return own.loc[span, "coefficient"] + own.loc[span, "slope"] * (value - start)

    base = card.iloc[0]["coefficient"]
    totals = [base + sum(points(*cell) for cell in row.items()) for _, row in rows.iterrows()]
    assert_allclose(totals, model.decision_function(rows), atol=1e-3)


def test_the_display_draws_the_terms_of_an_additive_model():
    X, y = claims()
    X = X.rename(columns={"age": "$age$"})
    model = net(module="curves", hidden_layer_sizes=(), max_epochs=10).fit(X, y)
    display = CurvesDisplay.from_estimator(model, X, columns=["$age$", "debt"])
    values, drawn = display.ax_[0].lines[0].get_data()
    rows = X.iloc[[0] * (len(values) + 1)].assign(**{"$age$": [X["$age$"].median(), *values]})
    scores = model.decision_function(rows)
    assert_allclose(drawn, scores[1:] - scores[0], atol=1e-9)
    assert not display.ax_[0].xaxis.label.get_parse_math()
    with pytest.raises(ValueError, match="'job', which is not a numeric input"):
        CurvesDisplay.from_estimator(model, X, columns="job")
    with pytest.raises(TypeError, match="module='curves'"):
        CurvesDisplay.from_estimator(clone(model).set_params(module="mlp").fit(X, y), X)
