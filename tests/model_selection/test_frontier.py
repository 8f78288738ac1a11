import itertools

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import (
    GroupKFold,
    ShuffleSplit,
    StratifiedGroupKFold,
    StratifiedKFold,
    cross_val_predict,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from torch import nn

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier
from skfairdro._data.groups.arguments import GroupData
from skfairdro.fairness import _path
from skfairdro.inspection import FrontierDisplay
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
    return ConstrainedNNClassifier(**{"module": "mlp"} | quick | settings)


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
        assert point.selection_rate == pytest.approx(fresh.mean(), abs=2 * slack)
        assert point.gap_low <= point.gap < point.gap_high


def test_every_model_on_the_path_meets_its_bound_after_three_fits(fits):
    X, y, group = rows()
    bounds = np.linspace(0.02, 0.4, 10).tolist()
    path = dict(_path.fit_path(net(random_state=None), X, y, GroupData(group), bounds))
    for bound in bounds:
        assert fairness_gap(y, path[bound].predict(X), sensitive_features=group) <= bound
    assert len(path) == 10
    fits.clear()
    dict(_path.fit_path(net(), X, y, GroupData(group), bounds))
    assert len(fits) == 3


def test_a_poor_start_is_replaced_by_a_fresh_fit(fits):
    """Two layers with both signs turned give the same scores, and halfway there they give none."""

    class Mirrored(ConstrainedNNClassifier):
        def fit(self, X, y, **groups):
            torch.manual_seed(0)
            self.module = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1, bias=False))
            for weight in self.module.parameters():
                weight.data *= sign ** len(fits)
            return super().fit(X, y, **groups)

    X, y, group = rows()
    bounds, counts = np.linspace(0.02, 0.4, 6).tolist(), {}
    for sign in (1, -1):
        fits.clear()
        model = Mirrored(max_epochs=10, learning_rate=0.03, random_state=0)
        dict(_path.fit_path(model, X, y, GroupData(group), bounds))
        counts[sign] = len(fits)
    assert counts[1] == 3 < counts[-1]


@pytest.mark.parametrize("settings", [{"repair": False}, {"confidence": 0.9}])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_settings_that_a_repair_would_falsify_get_a_fit_for_each_bound(settings, fits):
    frontier(net(max_epochs=2, **settings), *rows(600))
    assert fits == BOUNDS * 2


def test_estimated_groups_give_the_estimated_gap_and_no_interval():
    X, y, group = rows(600)
    given = {"sensitive_proba": pd.DataFrame(0.1 + 0.8 * np.eye(2)[group])}
    point = frontier(net(), X, y, bounds=[0.1], **given).iloc[0]
    fresh = cross_val_predict(net(bound=0.1), X, y, cv=2, params=given)
    assert point["gap"] == pytest.approx(fairness_gap(y, fresh, **given))
    assert point[["gap_low", "gap_high"]].isna().all()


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
    assert list(found)[4:] == ["roc_auc", "f1", "selection_rate"]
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
        ({"groups": np.arange(100) % 9, "cv": [(range(50), range(50, 100))]}, "both sides"),
        ({"groups": [None] * 100}, "groups has no id"),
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


@pytest.mark.parametrize(("cv", "splitter"), [(2, StratifiedGroupKFold(2)), (GroupKFold(2),) * 2])
@pytest.mark.parametrize("constraint", ["demographic_parity", "wasserstein"])
def test_a_persons_rows_stay_together_and_count_as_one(cv, splitter, constraint):
    X, y, group = rows(300)
    person = np.tile(np.arange(300), 8)
    X, y, group = X.to_numpy()[person], y.to_numpy()[person], group[person]
    model, ids = net(constraint=constraint, bound=0.9), pd.Series(person).astype(str)
    point = frontier(model, X, y, group, groups=ids, bounds=[0.9], cv=cv).iloc[0]
    splits = list(splitter.split(X, y, ids))
    unaware = frontier(model, X, y, group, bounds=[0.9], cv=splits).iloc[0]
    assert point["gap"] == pytest.approx(unaware["gap"], abs=0.02)
    widths = [each["gap_high"] - each["gap_low"] for each in (point, unaware)]
    assert widths[0] / widths[1] == pytest.approx(8**0.5, rel=0.3)


def test_each_fit_gets_the_ids_of_its_rows():
    seen = []

    class Recording(ConstrainedNNClassifier):
        def fit(self, X, y, **data):
            seen.append(set(data["groups"]))
            return super().fit(X, y, **data)

    frontier(Recording(max_epochs=1), *rows(300), groups=np.arange(300) % 50, bounds=[0.9])
    assert sorted([*seen[0], *seen[1]]) == list(range(50))


def two_attributes():
    X, y, group = rows()
    old = X["b"] + np.random.default_rng(1).normal(size=len(X)) > 0.5
    return X, y, pd.DataFrame({"sex": group, "age": np.where(old, "old", "young")})


def spread(predicted, by):
    return np.ptp(pd.Series(predicted).groupby(np.asarray(by)).mean())


def test_dicts_of_bounds_give_a_gap_for_each_attribute():
    X, y, groups = two_attributes()
    bounds = [{"sex": 0.05, "age": 0.6}, {"age": 0.05, "sex": 0.6}, 0.1]
    found = frontier(net(), X, y, groups, bounds=bounds)
    assert list(found)[3:] == ["gap_high", "gap_sex", "gap_age", "accuracy", "selection_rate"]
    assert found["bound"].tolist() == bounds
    assert FrontierDisplay(found).plot().ax_.get_ylabel() == "accuracy"
    for point, bound in zip(
        found.itertuples(), [*bounds[:2], {"sex": 0.1, "age": 0.1}], strict=True
    ):
        params = {"sensitive_features": groups}
        fresh = cross_val_predict(net(bound=bound), X, y, cv=2, params=params)
        gaps = spread(fresh, groups["sex"]), spread(fresh, groups["age"])
        assert (point.gap_sex, point.gap_age, point.gap) == pytest.approx((*gaps, max(gaps)))
    with pytest.raises(ValueError, match="must all name the same attributes"):
        frontier(net(), X, y, groups, bounds=[{"sex": 0.1}, {"age": 0.1}])
    with pytest.raises(ValueError, match="'race', which is not a sensitive column"):
        frontier(net(), X, y, groups, bounds=[{"race": 0.1}])


def test_a_number_applies_to_each_attribute_of_the_models_own_bound(fits):
    X, y, groups = two_attributes()
    model = net(bound={"sex": 0.9, "age": 0.9})
    for bound, found in _path.fit_path(model, X, y, GroupData(groups), BOUNDS):
        gaps = [spread(found.predict(X), groups[name]) for name in groups]
        assert found.gap_.tolist() == pytest.approx(gaps) and max(gaps) <= bound
    assert len(fits) < len(BOUNDS) and fits[-1] == {"sex": 0.02, "age": 0.02}


def test_the_gap_follows_a_reference_group_and_strata():
    X, y, group = rows()
    stratum = (X["c"] > 0).to_numpy()
    for reference in (0, 1):
        model = net(reference_group=reference, pos_label=1)
        found = frontier(model, X, y, group, control_features=stratum, bounds=[0.2])
        params = {"sensitive_features": group, "control_features": stratum}
        fresh = cross_val_predict(model.set_params(bound=0.2), X, y, cv=2, params=params)
        rates = pd.Series(fresh).groupby([stratum, group]).mean().unstack()
        worse = (rates[reference] - rates[1 - reference]).clip(lower=0).max()
        assert found["gap"].item() == pytest.approx(worse)
        assert (worse > 0) == (reference == 1)


class Counted(LogisticRegression):
    fitted_rows: list = []  # noqa: RUF012  # shared by all copies

    def fit(self, X, y):
        self.fitted_rows.append(len(X))
        return super().fit(X, y)


@pytest.mark.parametrize(
    "model",
    [
        net(estimator=Counted(), cv=3),
        net(estimator=Counted(), cv=3, confidence=0.9, random_state=None, max_epochs=1),
        SmoothedClassifier(net(estimator=Counted(), cv=3), n_samples=5, random_state=0),
    ],
    ids=["alone", "confidence", "smoothed"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_estimator_is_fitted_and_cross_fitted_once_a_fold(model, monkeypatch):
    # Which tests fail depends on the seed that the frontier draws for an unseeded model.
    seeds = itertools.count(10)
    monkeypatch.setattr("skfairdro.model_selection._folds.draw_seed", lambda _: next(seeds))
    Counted.fitted_rows.clear()
    frontier(model, *rows(600), bounds=[0.1, 0.2, 0.3])
    # With confidence, for the two shares that these bounds hold out, and all rows if a test fails.
    n_sets = 3 if getattr(model, "confidence", None) else 1
    assert len(Counted.fitted_rows) == n_sets * 2 * (1 + 3)


@pytest.mark.parametrize("frozen", [False, True])
def test_points_around_an_estimator_are_those_of_fresh_fits(frozen):
    X, y, group = rows()
    own = FrozenEstimator(LogisticRegression().fit(*rows(300)[:2])) if frozen else Counted()
    for point in frontier(net(estimator=own), X, y, group, bounds=[0.9, 0.05]).itertuples():
        model, params = net(estimator=own, bound=point.bound), {"sensitive_features": group}
        fresh = cross_val_predict(model, X, y, cv=2, params=params)
        assert (point.gap, point.accuracy) == pytest.approx(
            (spread(fresh, group), np.mean(fresh == y))
        )


def test_the_incumbent_is_measured_on_the_same_folds_and_marked():
    X, y, group = rows(600)
    decided = cross_val_predict(LogisticRegression(), X, y, cv=2)
    gap = fairness_gap(y, decided, sensitive_features=group)
    given = frontier(net(), X, y, group, bounds=[0.1], baseline=LogisticRegression())
    corrected = frontier(net(estimator=LogisticRegression(), cv=2), X, y, group, bounds=[0.1])
    for table in (given, corrected):
        point, display = table.attrs["baseline"], FrontierDisplay(table).plot()
        assert len(table) == 1 and table.gap_high[0] < point["gap_low"] < gap
        assert (point["gap"], point["accuracy"]) == pytest.approx((gap, np.mean(decided == y)))
        assert display.baseline_.lines[0].get_xydata().tolist() == [[gap, point["accuracy"]]]
        assert [text.get_text() for text in display.ax_.get_legend().get_texts()] == ["incumbent"]
    assert FrontierDisplay(frontier(net(), X, y, group, bounds=[0.1])).plot().baseline_ is None
    with pytest.raises(TypeError, match="baseline must be a classifier"):
        frontier(net(), X, y, group, baseline=decided)


@pytest.mark.parametrize("pos_label", [0, 1])
def test_the_incumbent_gets_the_models_selection_rate(pos_label):
    X, y, group = rows(600)
    options = {
        "bounds": [0.3],
        "scoring": {"rate": lambda m, X, y: np.mean(m.predict(X) == pos_label)},
    }
    model = net(selection_rate=0.8, pos_label=pos_label)
    old = FrozenEstimator(LogisticRegression().fit(X, y))
    for table in (
        frontier(model, X, y, group, baseline=old, **options),
        frontier(model.set_params(estimator=old), X, y, group, **options),
    ):
        assert table.attrs["baseline"]["rate"] == pytest.approx(0.8, abs=0.04)
        assert table["selection_rate"].item() == pytest.approx(table["rate"].item())


def test_an_incumbent_with_tied_scores_gets_the_nearest_rate():
    X, y, group = rows(600)
    old = FrozenEstimator(DecisionTreeClassifier(max_depth=2).fit(X, y))
    scores, split = old.predict_proba(X[300:])[:, 1], [(np.arange(300), np.arange(300, 600))]
    nearest = np.mean(scores == scores.max())
    model = net(selection_rate=nearest + 0.02, max_epochs=2)
    found = frontier(model, X, y, group, bounds=[0.3], baseline=old, cv=split)
    assert found.attrs["baseline"]["selection_rate"] == pytest.approx(nearest)


@pytest.mark.filterwarnings("ignore:The model is nearly constant")
def test_no_selection_rate_for_many_classes_or_in_place_of_a_score():
    X, y, group = rows(300)
    assert "selection_rate" not in frontier(net(), X, y + (X["b"] > 0), group, bounds=[0.5])
    scoring = {"selection_rate": lambda model, X, y: 7.0}
    found = frontier(net(max_epochs=1), X, y, group, bounds=[0.5], scoring=scoring)
    assert found["selection_rate"].tolist() == [7]
