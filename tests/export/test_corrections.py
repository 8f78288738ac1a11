"""One file for an incumbent and its correction."""

import copy

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from onnxruntime import InferenceSession, SessionOptions
from scipy import sparse
from sklearn import ensemble, linear_model
from sklearn import preprocessing as pre
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from xgboost import XGBClassifier, XGBRegressor

from skfairdro import (
    ConstrainedNNClassifier,
    ConstrainedNNRegressor,
    to_onnx,
)
from skfairdro.export import onnx_inputs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NUMBERS, LEVELS = ["income", "debt", "late"], ["job", "zone"]
BOOSTING = {"n_estimators": 8, "n_jobs": 1, "random_state": 0}
LIGHTGBM = BOOSTING | {"verbose": -1, "min_child_samples": 3, "min_data_per_group": 3}
LIGHTGBM |= {"cat_smooth": 1, "num_leaves": 8}


def applicants(n_rows, seed):
    """Rows with missing numbers, text and numeric levels; a score; and a group."""
    rng = np.random.default_rng(seed)
    group = rng.random(n_rows) < 0.4
    jobs = np.array(["clerk", "nurse", "driver", "cook", "smith", np.nan], dtype=object)
    X = pd.DataFrame(
        {
            "income": np.round(rng.normal(60 - 18 * group, 15), 1),
            "job": pd.Categorical(rng.choice(jobs, n_rows)),
            "debt": np.where(rng.random(n_rows) < 0.15, np.nan, rng.normal(0, 0.3, n_rows)),
            "zone": pd.Categorical(rng.choice([3, 7, 40, 900], n_rows)),
            "late": rng.poisson(1.2, n_rows),
        }
    )
    score = (X["income"] - 52) / 15 - 3 * X["debt"].fillna(0.4) - 0.7 * (X["late"] % 2)
    score += X["job"].isin(["nurse", "cook"]) - X["job"].isna() * 1.0 + (X["zone"] == 40)
    return X, score.to_numpy(float) + rng.logistic(size=n_rows) / 2, group


def target(score, kind):
    if kind in (2, 3):
        return np.digitize(score, [0] if kind == 2 else [-0.7, 0.7])
    return np.exp(score / 3) if kind == "poisson" else score


def correct(estimator, kind=2, form=lambda X: X, **options):
    """A correction of ``estimator``, which is fitted on other rows."""
    old, score, _ = applicants(300, 0)
    frozen = FrozenEstimator(estimator.fit(form(old), target(score, kind)))
    X, score, group = applicants(200, 1)
    options = {"max_epochs": 3, "margin": None, "random_state": 0} | options
    if kind in (2, 3):
        model = ConstrainedNNClassifier(estimator=frozen, **options)
    else:
        model = ConstrainedNNRegressor(estimator=frozen, loss=kind, **options)
    return model.fit(form(X), target(score, kind), sensitive_features=group)


def awkward(unseen=True, missing=True):
    """New rows, among them the midpoints of the old ones' values and their nearest floats."""
    old, (X, *_) = applicants(300, 0)[0], applicants(1500, 2)
    rng, X = np.random.default_rng(0), X.astype({"job": object, "zone": float, "late": float})
    for name in NUMBERS:
        values = np.unique(old[name].dropna()).astype(float)
        values = np.concatenate([values, (values[1:] + values[:-1]) / 2, [0] * 20])
        values = np.append(values, values.astype(np.float32))
        values = np.concatenate([values, *(np.nextafter(values, end) for end in (-1e9, 1e9))])
        X.loc[:1199, name] = rng.choice(values, 1200)
    for name, new in [("job", "pilot"), ("zone", 8)] * unseen:
        X.loc[rng.random(len(X)) < 0.05, name] = new
    for name in X.columns if missing else ():
        X.loc[rng.random(len(X)) < 0.05, name] = np.nan
    return X.astype({"job": "category"}).assign(zone=pd.Categorical(map_ints(X["zone"])))


def map_ints(values):
    return [None if np.isnan(value) else int(value) for value in values]


def serve(model, **options):
    settings = SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    return InferenceSession(to_onnx(model, **options).SerializeToString(), settings)


def assert_same(session, model, X, tolerance=1e-9):
    *label, scores, risk = session.run(None, onnx_inputs(session, X))
    if label:
        np.testing.assert_array_equal(label[0], model.predict(X))
        assert len(set(label[0])) == len(model.classes_)
    expected = model.predict_proba(X) if label else model.predict(X)
    np.testing.assert_allclose(scores, expected, rtol=tolerance, atol=tolerance)
    return risk


def prepared(encoder, scaler=None, **options):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), scaler or pre.StandardScaler())
    return make_column_transformer((numbers, NUMBERS), (encoder, LEVELS), **options)


def one_hot(**options):
    return pre.OneHotEncoder(handle_unknown="ignore", **options)


def ordinal():
    return pre.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)


def numbers_only(X):
    return X[NUMBERS].to_numpy(float)


def single(X):
    return X.astype(dict.fromkeys(NUMBERS, np.float32))


INCUMBENTS = {
    "lightgbm": (LGBMClassifier(**LIGHTGBM), 2),
    "lightgbm, three classes": (LGBMClassifier(**LIGHTGBM, zero_as_missing=True), 3),
    "lightgbm, poisson": (LGBMRegressor(objective="poisson", **LIGHTGBM), "poisson"),
    "lightgbm, integer codes": (
        LGBMClassifier(**LIGHTGBM, categorical_column=2),
        2,
        numbers_only,
    ),
    "histograms": (ensemble.HistGradientBoostingClassifier(max_iter=5), 2),
    "xgboost on sparse rows": (
        make_pipeline(prepared(one_hot(), sparse_threshold=1), XGBClassifier(**BOOSTING)),
        2,
    ),
    "xgboost on a sparse matrix": (
        XGBRegressor(**BOOSTING),
        "squared_error",
        lambda X: sparse.csr_matrix(numbers_only(X)),
    ),
    "a forest on float32": (
        make_pipeline(prepared(ordinal()), ensemble.RandomForestClassifier(4, random_state=0)),
        3,
        single,
    ),
    "a search over falling columns": (
        GridSearchCV(
            make_pipeline(
                prepared(pre.TargetEncoder(), pre.MinMaxScaler()).set_params(
                    transformer_weights={"pipeline": -3}
                ),
                ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0),
            ),
            {},
            cv=2,
        ),
        2,
    ),
    "logistic": (make_pipeline(prepared(one_hot()), linear_model.LogisticRegression()), 2),
    "one against the rest": (
        make_pipeline(prepared(one_hot()), linear_model.SGDClassifier("log_loss", alpha=0.1)),
        3,
    ),
    "margins": (make_pipeline(prepared(one_hot(), pre.RobustScaler()), LinearSVC()), 2),
    "a log link": (make_pipeline(prepared(one_hot()), linear_model.GammaRegressor()), "poisson"),
    "our net": (ConstrainedNNClassifier(None, max_epochs=5, random_state=0), 2),
}


@pytest.mark.parametrize("name", INCUMBENTS)
def test_the_file_answers_as_the_corrected_model_and_gives_the_incumbents_risk(name):
    estimator, kind, form = (*INCUMBENTS[name], lambda X: X)[:3]
    model, X = correct(copy.deepcopy(estimator), kind, form), form(awkward())
    tolerance = 1e-5 if "xgboost" in name or form is single else 1e-9
    risk = assert_same(serve(model), model, X, tolerance)
    method = "decision_function" if name == "margins" else "predict_proba"
    own = getattr(model.estimator_, method if kind in (2, 3) else "predict")(X)
    np.testing.assert_allclose(risk, own, rtol=tolerance, atol=tolerance)
