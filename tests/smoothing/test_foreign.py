import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

from skfairdro import SmoothedClassifier
from skfairdro._models.stack import describe
from skfairdro.smoothing._noise import NoiseDraws, NoiseUse

pytestmark = pytest.mark.filterwarnings("error")


def make_frame(n_rows=200):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "id": [f"{row:05}" for row in range(n_rows)],
            "age": pd.array(rng.integers(18, 70, n_rows), dtype="Int64"),
            "code": rng.integers(3, size=n_rows),
            "town": pd.Categorical(rng.choice(["x", "y"], n_rows)),
            "day": pd.date_range("2020", periods=n_rows),
        }
    )
    y = np.where(X["age"] + 10 * X["code"] > 55, "yes", "no")
    X.loc[::7, "age"] = pd.NA
    return X, y


def raw_pipeline(encoded=("code", "town")):
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    encoded = encoded if callable(encoded) or isinstance(encoded, slice) else list(encoded)
    columns = make_column_transformer((numbers, ["age"]), (OneHotEncoder(), encoded))
    return make_pipeline(columns, LogisticRegression())


@pytest.mark.parametrize(
    "encoded", [["code", "town"], [2, 3], slice("code", "town"), make_column_selector("code|town")]
)
def test_a_pipeline_on_raw_columns_votes_as_a_plain_loop_does(encoded):
    X, y = make_frame()
    model = SmoothedClassifier(raw_pipeline(encoded), sigma=8, n_samples=100, random_state=0)
    model.fit(X, y)
    assert model.fixed_features_ == ["id", "code", "town", "day"]
    (draws,) = NoiseDraws.of(describe(model).smoothing).blocks(NoiseUse.PREDICT, 100)
    copies = (X.iloc[[row] * 100] for row in range(8))
    noisy = (rows.assign(age=rows["age"].astype(float) + draws[:, 0]) for rows in copies)
    expected = [(model.estimator_.predict(rows) == "yes").mean() for rows in noisy]
    assert len(set(expected)) > 3
    np.testing.assert_array_equal(model.vote_shares(X[:8])[:, 1], expected)


class Fussy(ClassifierMixin, BaseEstimator):
    """Accepts only the container and the column names that it was fitted on."""

    def fit(self, X, y):
        self.classes_, self.seen_ = np.unique(y), self.describe(X)
        return self

    def describe(self, X):
        is_single = isinstance(X, np.ndarray) and X.dtype == np.float32
        return sparse.issparse(X) or type(X), list(getattr(X, "columns", [])), is_single

    def predict(self, X):
        assert self.describe(X) == self.seen_
        values = X.toarray() if sparse.issparse(X) else np.asarray(X, dtype=float)
        return (values[:, 0] > 0).astype(int)


def polars_frame(X):
    return pytest.importorskip("polars").DataFrame(X, schema=["a", "b"], orient="row")


@pytest.mark.parametrize(
    "container",
    [
        lambda X: pd.DataFrame(X, columns=["a", "b"], index=[7] * len(X)),
        polars_frame,
        sparse.coo_matrix,
        lambda X: X.astype(np.int8),
        lambda X: X.astype(object),
        lambda X: X.astype(np.float32),
    ],
)
def test_noisy_rows_arrive_in_the_container_of_the_fit(container):
    X = np.random.default_rng(0).integers(-2, 3, size=(20, 2)).astype(float)
    y = (X[:, 0] > 0).astype(int)
    model = SmoothedClassifier(Fussy(), sigma=1, random_state=0)
    expected = model.fit(X, y).certify(X, 300).to_numpy()
    assert (
        model.fit(container(X), y).certify(container(X), 300).to_numpy().tolist()
        == expected.tolist()
    )


def test_an_array_is_given_the_column_names_that_a_frozen_pipeline_needs():
    X, y = make_frame()
    X = X[["age", "code"]].astype(float)
    frozen = FrozenEstimator(raw_pipeline(["code"]).fit(X, y))
    on_frame, on_array = (
        SmoothedClassifier(frozen, sigma=5, random_state=0).fit(rows, y).certify(rows[:20], 200)
        for rows in (X, X.to_numpy())
    )
    pd.testing.assert_frame_equal(on_frame, on_array)


def test_a_frozen_model_keeps_its_weights_and_all_its_classes():
    X, y = np.arange(30.0)[:, None], np.repeat([0, 1, 2], 10)
    base = DecisionTreeClassifier().fit(X, y)
    model = SmoothedClassifier(FrozenEstimator(base)).fit(X[:3], y[:3])
    np.testing.assert_array_equal(model.predict(X), y)
    with pytest.raises(NotFittedError):
        SmoothedClassifier(FrozenEstimator(DecisionTreeClassifier())).fit(X, y)


def test_boosting_keeps_its_categorical_columns_fixed():
    X, y = make_frame()
    X = X[["age", "code", "town"]]
    boosting = HistGradientBoostingClassifier(max_iter=10, categorical_features=["code", "town"])
    model = SmoothedClassifier(boosting, sigma=3, random_state=0).fit(X, y)
    assert list(model.feature_scale_) == ["age"]
    assert model.certified_accuracy(X, y, 2, 200) > 0.7


def test_noisy_copies_teach_the_estimator_to_ignore_a_fragile_column():
    rng = np.random.default_rng(0)
    y = np.arange(300) % 2
    X = np.column_stack([0.01 * y, 3 * y + rng.normal(size=300)])
    model = SmoothedClassifier(DecisionTreeClassifier(max_depth=2), sigma=0.5, random_state=0)
    with pytest.warns(UserWarning, match="one class.*sigma=0.5 is 100 times"):
        assert model.fit(X, y).certified_accuracy(X, y, 0.25, 200) == 0
    model.set_params(noisy_copies=3).fit(X, y, sample_weight=[1.0] * 300)
    assert model.certified_accuracy(X, y, 0.25, 200) > 0.8


def test_random_state_seeds_an_unseeded_estimator():
    X, y = make_frame()
    X = X[["age", "code"]]
    model = SmoothedClassifier(RandomForestClassifier(2), n_samples=20, sigma=5, random_state=0)
    first, second = (model.fit(X, y).predict_proba(X) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert model.estimator.random_state is None


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"adversarial": True}, "adversarial cannot apply"),
        ({"eigenvalue_penalty": 1}, "eigenvalue_penalty cannot apply"),
        ({"class_weight": "certified"}, "class_weight cannot apply"),
        ({"class_weight": "balanced"}, "sample_weight"),
        ({"hidden_layer_sizes": (3,)}, "hidden_layer_sizes cannot apply"),
    ],
)
def test_options_that_cannot_apply_are_refused(parameters, message):
    with pytest.raises(ValueError, match=message):
        SmoothedClassifier(KNeighborsClassifier(), **parameters).fit(np.eye(6), [0, 1] * 3)
