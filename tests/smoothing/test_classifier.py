import io
import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier
from skfairdro.metrics import worst_class_scorer


def make_people(n_rows=300):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "age": rng.integers(18, 70, n_rows),
            "hours": rng.normal(40, 10, n_rows),
            "job": rng.choice(["a", "b"], n_rows),
        },
        index=rng.permutation(n_rows) + 1000,
    )
    y = pd.cut(X["age"] + X["hours"], [0, 75, 95, 200], labels=["low", "mid", "top"]).astype(str)
    return X, y


def smoothed(**parameters):
    defaults = {"sigma": 0.5, "feature_scale": {"age": 5, "hours": 10}, "max_epochs": 25}
    return SmoothedClassifier(random_state=0, **{**defaults, **parameters})


@pytest.fixture
def fitted():
    X, y = make_people()
    return smoothed().fit(X, y), X, y


def test_certify_reports_labels_radii_and_what_was_held_fixed(fitted):
    model, X, y = fitted
    table = model.certify(X, 1000)
    assert list(table) == ["label", "radius", "abstained"]
    assert table.index.equals(X.index)
    assert table["abstained"].equals(table["radius"] == 0)
    assert 0 < table["abstained"].mean() < 0.2
    assert (table["label"] == y).mean() > 0.85
    assert (table["label"] == model.predict(X))[table["radius"] > 0.05].all()
    assert table.attrs["held_fixed"] == model.fixed_features_ == ["job"]
    assert table.attrs["feature_scale"] == {"age": 5, "hours": 10}


def test_radii_in_raw_units_leave_out_missing_cells(fitted):
    model, X, _ = fitted
    X = X[:40].assign(hours=X["hours"][:20])
    ball = model.certify(X, 300, by_column=True)
    box = model.certify(X, 300, by_column=True, norm=np.inf)
    np.testing.assert_allclose(ball["radius_age"], 5 * ball["radius"])
    np.testing.assert_allclose(ball["radius_hours"], 10 * ball["radius"] * X["hours"].notna())
    np.testing.assert_allclose(box["radius"], ball["radius"] / np.repeat([2**0.5, 1], 20))


def test_changing_units_with_feature_scale_changes_no_radius():
    X, y = make_people()
    in_years = smoothed().fit(X, y).certify(X, 300)
    X = X.assign(age=X["age"] * 16)
    rescaled = smoothed(feature_scale={"age": 80, "hours": 10}).fit(X, y).certify(X, 300)
    pd.testing.assert_frame_equal(rescaled, in_years)


def test_class_tables_agree_with_the_certificates_and_with_scipy(fitted):
    model, X, y = fitted
    certificates = model.certify(X, 1000)
    radii = certificates["radius"].where(certificates["label"] == y, 0)
    table = model.class_certified_accuracy(X, y, [0, 0.4], 1000, confidence=0.9)
    report = model.worst_class_report(X, y, [0, 0.4], 1000, confidence=0.9)
    for radius, certified in {0: radii > 0, 0.4: radii >= 0.4}.items():
        by_class = certified.groupby(y)
        tests = [
            stats.binomtest(rows.sum(), len(rows), alternative="greater") for _, rows in by_class
        ]
        lower = [test.proportion_ci(0.95).low for test in tests]
        np.testing.assert_allclose(table.loc[radius, "certified_accuracy"], by_class.mean())
        np.testing.assert_allclose(table.loc[radius, "lower"], lower)
        row = report.loc[radius]
        assert row["certified_accuracy"] == certified.mean()
        assert row["worst_class"] == by_class.mean().idxmin()
        assert row["class_std"] == pytest.approx(np.std(by_class.mean()))
        assert row["average_radius"] == pytest.approx(radii.mean())
        together = min(test.proportion_ci(1 - 0.1 / 3).low for test in tests)
        assert row["worst_class_lower"] == pytest.approx(together)
    curve = model.certified_accuracy(X, y, [0, 0.4], 1000)
    np.testing.assert_array_equal(curve, report["certified_accuracy"])


def test_an_absent_class_is_nan_and_an_unseen_one_is_never_right(fitted):
    model, X, y = fitted
    y = y.replace("top", "new")
    accuracy = model.class_certified_accuracy(X, y, 0.1, 200)["certified_accuracy"]
    assert np.isnan(accuracy["top"])
    assert accuracy["new"] == 0
    with pytest.warns(UserWarning, match=r"no rows of the classes \['top'\]"):
        assert model.worst_class_report(X, y, 0.1, 200)["worst_class"].item() == "new"
        known = model.worst_class_report(X[y != "new"], y[y != "new"], 0.1, 200)
    assert known["worst_class_accuracy"].item() > known["worst_class_lower"].item() == 0
    with pytest.raises(ValueError, match="not among the model's classes"):
        model.certified_accuracy(X, np.arange(len(X)) % 3, 0.1)


def test_sparse_rows_give_the_certificates_of_dense_ones():
    X, y = make_people()
    X = X[["age", "hours"]].to_numpy() * (np.arange(600).reshape(-1, 2) % 3 > 0)
    dense, thin = (
        smoothed(feature_scale="std").fit(rows, y).certify(rows, 200, by_column=True)
        for rows in (X, sparse.csc_matrix(X))
    )
    pd.testing.assert_frame_equal(dense, thin)


def test_grid_search_tunes_sigma_and_the_penalty_in_a_pipeline():
    X, y = make_people()
    pipeline = make_pipeline(StandardScaler(), smoothed(feature_scale=None, max_epochs=15))
    grid = {"smoothedclassifier__sigma": [0.2, 5], "smoothedclassifier__eigenvalue_penalty": [0, 1]}
    search = GridSearchCV(
        pipeline, grid, scoring=worst_class_scorer(0.1), cv=2, error_score="raise"
    )
    search.fit(X[["age", "hours"]], y)
    assert search.best_params_["smoothedclassifier__sigma"] == 0.2
    assert search.best_score_ > 0.3


@pytest.mark.parametrize(
    "model",
    [
        smoothed(eigenvalue_penalty=1, class_weight="certified", max_epochs=4),
        SmoothedClassifier(LogisticRegression(), noise="uniform"),
        SmoothedClassifier(ConstrainedNNClassifier(constraint=None, max_epochs=4)),
    ],
)
def test_saved_models_give_the_same_certificates(model):
    skops = pytest.importorskip("skops.io")
    X, y = make_people()
    X = X[["age", "hours"]] / 10
    expected = model.fit(X, y).certify(X, 200)
    joblib.dump(model, file := io.BytesIO())
    dumped = skops.dumps(model)
    trusted = skops.get_untrusted_types(data=dumped)
    assert all(name.endswith("Classifier") for name in trusted)
    for copy in (
        pickle.loads(pickle.dumps(model)),
        joblib.load(io.BytesIO(file.getvalue())),
        skops.loads(dumped, trusted=trusted),
    ):
        pd.testing.assert_frame_equal(copy.certify(X, 200), expected)


def test_too_few_samples_are_refused_with_the_number_needed(fitted):
    model, X, y = fitted
    with pytest.raises(ValueError, match=r"n_samples=9 is too few.*at least 10,"):
        model.certify(X, n_samples=9)
    with pytest.raises(ValueError, match="too few"):
        model.certified_accuracy(X, y, 0, n_samples=9)
    assert not model.certify(X, n_samples=10)["abstained"].all()


@pytest.mark.parametrize(
    ("radius", "remedy"), [(1.0, "Raise n_samples to at least 301"), (9, "larger sigma")]
)
def test_an_unreachable_radius_warns_with_the_remedy(fitted, radius, remedy):
    model, X, y = fitted
    with pytest.warns(UserWarning, match=f"reaches at most 0.75.*{remedy}"):
        assert model.certified_accuracy(X, y, radius, n_samples=100) == 0


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"feature_scale": {"Age": 5}}, "'Age', which is not a column of X. Its columns are 'age'"),
        ({"feature_scale": {"job": 1}}, "'job', which is categorical"),
        ({"feature_scale": None, "categorical_features": [0, 1]}, "No column can move"),
        ({"sigma": 0}, "sigma must be"),
        ({"alpha": 0.95}, "alpha must be"),
        ({"noise": "laplace"}, "noise must be 'gaussian' or 'uniform'"),
        ({"noisy_copies": 2}, "noisy_copies cannot apply"),
        ({"estimator": LinearRegression()}, "estimator must be"),
        ({"estimator": LogisticRegression()}, "max_epochs cannot apply"),
    ],
)
@pytest.mark.filterwarnings("ignore:Column 'hours'")
def test_bad_parameters_are_refused_by_name(parameters, message):
    with pytest.raises(ValueError, match=message):
        smoothed(**parameters).fit(*make_people())


def test_bad_arguments_are_refused_by_name(fitted):
    model, X, y = fitted
    for radius in (-1, np.nan, [], "0.5"):
        with pytest.raises(ValueError, match="radius"):
            model.certified_accuracy(X, y, radius)
    with pytest.raises(ValueError, match="norm must be"):
        model.certify(X, norm="l2")
    with pytest.raises(ValueError, match="n_samples must be"):
        model.certify(X, y)
    with pytest.raises(ValueError, match="different pandas indexes"):
        model.certified_accuracy(X, y.sort_index(), 0.1)
