import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import ShuffleSplit, StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skfairdro import ConstrainedNNClassifier
from skfairdro.fairness import _path
from skfairdro.metrics import fairness_gap
from skfairdro.model_selection import fairness_frontier

BOUNDS = [0.02, 0.3, 0.1, 0.2, 0.06]


def rows(n=1500, shift=1.0):
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=n)
    X = pd.DataFrame(rng.normal(size=(n, 3)), columns=["a", "b", "c"])
    X["a"] += 2 * shift * (group - 0.5)
    return X, (X["a"] + X["b"] + rng.normal(size=n) > 0).astype(int), group


def net(**settings):
    quick = {"hidden_layer_sizes": (8,), "max_epochs": 10, "learning_rate": 0.03, "random_state": 0}
    return ConstrainedNNClassifier(**quick | settings)


def frontier(model, X, y, group=None, **settings):
    settings = {"bounds": BOUNDS, "cv": 2} | settings
    return fairness_frontier(model, X, y, sensitive_features=group, **settings)


@pytest.fixture
def fits(monkeypatch):
    calls, fit = [], ConstrainedNNClassifier._fit
    monkeypatch.setattr(
        ConstrainedNNClassifier, "_fit", lambda *a, **k: calls.append(a[0].bound) or fit(*a, **k)
    )
    return calls


def test_points_match_pooled_predictions_of_fresh_fits():
    X, y, group = rows()
    found = frontier(net(), X, y, group)
    assert found["bound"].tolist() == BOUNDS
    for point in found.itertuples():
        params = {"sensitive_features": group}
        fresh = cross_val_predict(net(bound=point.bound), X, y, cv=2, params=params)
        slack = 1e-12 if point.bound in (0.02, 0.3) else 0.03
        assert point.accuracy == pytest.approx(np.mean(fresh == y), abs=slack)
        assert point.gap == pytest.approx(fairness_gap(y, fresh, **params), abs=slack)
        assert point.gap_low <= point.gap < point.gap_high


def test_every_model_on_the_path_meets_its_bound_after_three_fits(fits):
    X, y, group = rows()
    bounds = np.linspace(0.02, 0.4, 10).tolist()
    path = dict(_path.fit_path(net(random_state=None), X, y, group, bounds))
    for bound in bounds:
        assert fairness_gap(y, path[bound].predict(X), sensitive_features=group) <= bound
    assert len(path) == 10
    fits.clear()
    dict(_path.fit_path(net(), X, y, group, bounds))
    assert len(fits) == 3


def test_a_poor_start_is_replaced_by_a_fresh_fit(fits, monkeypatch):
    monkeypatch.setattr(_path, "_RIDGE", -1)
    dict(_path.fit_path(net(), *rows(), BOUNDS))
    assert sorted(fits) == sorted(BOUNDS)


@pytest.mark.parametrize("settings", [{"repair": False}, {"confidence": 0.9}])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_settings_that_a_repair_would_falsify_get_a_fit_for_each_bound(settings, fits):
    frontier(net(max_epochs=2, **settings), *rows(600))
    assert fits == BOUNDS * 2


def test_the_interval_of_a_fair_model_reaches_zero():
    point = frontier(net(max_epochs=3), *rows(600, shift=0), bounds=[1], cv=10).iloc[0]
    assert point["gap_low"] == 0
    assert point["gap"] < 0.06


@pytest.mark.parametrize("routing", [False, True])
def test_a_pipeline_gives_the_same_with_groups_as_scaled_columns_or_apart(routing):
    X, y, group = rows()
    scale = StandardScaler().set_output(transform="pandas")
    with sklearn.config_context(enable_metadata_routing=routing):
        apart = frontier(make_pipeline(scale, net()), X, y, group)
        inside = frontier(make_pipeline(scale, net(sensitive_columns=["g"])), X.assign(g=group), y)
    pd.testing.assert_frame_equal(apart, inside)


def test_containers_and_labels_do_not_matter():
    X, y, group = rows(600)
    expected = frontier(net(), X, y, group, bounds=[0.1])
    words = np.array(["no", "yes"])
    polars = pytest.importorskip("polars")
    for data in [
        (X.to_numpy().tolist(), words[y].tolist(), {"g": words[group].tolist()}),
        (polars.from_pandas(X), polars.Series(y), polars.Series(words[group])),
        (X.set_axis(X.index[::-1]), y.astype("Int64").set_axis(X.index[::-1]), group),
    ]:
        pd.testing.assert_frame_equal(frontier(net(), *data, bounds=[0.1]), expected)
    found = frontier(net(), sparse.coo_array(X.to_numpy()), y, group, bounds=[0.1])
    pd.testing.assert_frame_equal(found, expected, atol=0.03)


def test_several_scores_and_criteria_on_probabilities():
    model = net(constraint=["wasserstein", "loss_parity"])
    found = frontier(model, *rows(800), bounds=[0.05, 0.5], scoring=["roc_auc", "f1"])
    assert list(found)[4:] == ["roc_auc", "f1"]
    assert found["gap_high"][0] < found["gap_low"][1]
    assert found["roc_auc"].is_monotonic_increasing


@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_parallel_folds_give_the_serial_result(backend):
    serial = frontier(net(), *rows(600))
    with joblib.parallel_config(backend=backend):
        pd.testing.assert_frame_equal(frontier(net(), *rows(600), n_jobs=2), serial)


def test_the_estimator_is_left_unfitted_and_unchanged():
    model = net(max_epochs=2)
    frontier(model, *rows(400), cv=StratifiedKFold(2, shuffle=True, random_state=0))
    assert vars(model) == vars(clone(net(max_epochs=2)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bounds": []}, "bounds is empty"),
        ({"bounds": 0.1}, "bounds must be"),
        ({"bounds": [0.1, np.nan]}, "bounds must be"),
        ({"bounds": [5]}, "above 1"),
        ({"cv": ShuffleSplit(5, test_size=0.5, random_state=0)}, "share no row"),
        ({"scoring": {"gap": "f1"}}, "scoring must name"),
        ({"group": None}, "no groups"),
        ({"group": [0, 1]}, "inconsistent"),
        ({"model": net(constraint=None)}, "constraint=None"),
        ({"model": LogisticRegression()}, "got LogisticRegression"),
    ],
)
def test_bad_arguments_are_refused_before_any_fit(settings, message, fits):
    X, y, group = rows(100)
    with pytest.raises((ValueError, TypeError), match=message):
        frontier(**{"model": net(), "X": X, "y": y, "group": group} | settings)
    assert not fits
