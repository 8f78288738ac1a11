"""A level is the same level however a file spells it."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from onnxruntime import InferenceSession
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

from skfairdro import ConstrainedNNClassifier, WDROBoundEstimator, to_onnx
from skfairdro.export import onnx_inputs

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

QUICK = {
    "module": "mlp",
    "hidden_layer_sizes": (),
    "max_epochs": 10,
    "learning_rate": 0.1,
    "random_state": 0,
}


def staff():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "job": rng.choice(["Nurse", "Clerk"], 400),
            "band": rng.choice(["40", "41", "over 41"], 400),
            "grade": pd.Categorical(rng.choice([1, 2], 400)),
            "pay": rng.normal(size=400),
        }
    )
    merit = 1.0 * (X["job"] == "Nurse") + (X["band"] == "41") + (X["grade"] == 2) + X["pay"]
    return X, (merit + rng.logistic(size=400) / 2 > 1.3).astype(int)


def one_hot():
    levels = OneHotEncoder(handle_unknown="ignore"), ["job", "band", "grade"]
    columns = make_column_transformer(levels, (StandardScaler(), ["pay"]))
    return make_pipeline(columns, LogisticRegression())


def misspelt(X):
    odd = X.index % 2 == 1
    return X.assign(
        job=X["job"].mask(odd, " " + X["job"].str.upper()),
        band=X["band"].astype(object).mask(odd & (X["band"] == "41"), 41.0),
        grade=X["grade"].astype(object).mask(odd, X["grade"].astype(str)),
    )


@pytest.mark.parametrize("corrects", [False, True])
@pytest.mark.parametrize("handle_unknown", ["warn", "error"])
def test_another_case_outer_spaces_or_type_changes_no_prediction(corrects, handle_unknown):
    X, y = staff()
    model = ConstrainedNNClassifier(None, estimator=one_hot() if corrects else None, **QUICK)
    clean = model.set_params(handle_unknown=handle_unknown).fit(X, y).predict_proba(X)
    upper = X.assign(job=X["job"].str.upper())
    for rows in (misspelt(X), upper.astype({"job": "category"})):
        np.testing.assert_array_equal(model.predict_proba(rows), clean)
    for convert in (pl.DataFrame, pa.table):
        rows = convert(upper.astype({"grade": int}).to_dict("list"))
        np.testing.assert_array_equal(model.predict_proba(rows), clean)


def test_a_spelling_that_the_corrected_estimator_knows_reaches_it():
    X, _ = staff()
    X.loc[:119, "job"] = "nurse"
    y = ((X["job"] == "nurse") ^ (X.index % 10 == 0)).astype(int)
    inner = one_hot().fit(X, y)
    model = ConstrainedNNClassifier(None, estimator=FrozenEstimator(inner), max_epochs=1)
    assert model.fit(X[116:], y[116:]).predict(X[:120]).all()


def test_categories_are_respelt_for_xgboost():
    X, y = staff()
    X = X[["grade", "pay"]]
    inner = XGBClassifier(n_estimators=3, max_depth=2, enable_categorical=True, n_jobs=1)
    model = ConstrainedNNClassifier(None, estimator=inner, **QUICK).fit(X, y)
    rows = X[X["grade"] == 2]
    texts = rows.assign(grade=rows["grade"].cat.rename_categories(str))
    np.testing.assert_array_equal(model.predict_proba(texts), model.predict_proba(rows))


def test_onnx_inputs_follow():
    X, y = staff()
    model = ConstrainedNNClassifier(None, **QUICK).fit(X, y)
    session = InferenceSession(to_onnx(model).SerializeToString())
    found = session.run(None, onnx_inputs(session, misspelt(X)))[1]
    np.testing.assert_allclose(found, model.predict_proba(X))


def test_a_number_and_its_text_are_one_level_at_fit_too():
    X, y = staff()
    mixed = X.assign(
        band=X["band"].astype(object).mask((X.index % 2 == 1) & X["band"].eq("41"), 41)
    )
    found, clean = (ConstrainedNNClassifier(None, **QUICK).fit(each, y) for each in (mixed, X))
    np.testing.assert_array_equal(found.predict_proba(X), clean.predict_proba(X))


def test_what_could_be_either_of_two_levels_or_lost_its_zeros_is_neither():
    X, y = staff()
    X["job"] = X["job"].map({"Nurse": "ab", "Clerk": "AB"}).mask(X.index < 50, "007")
    with pytest.warns(UserWarning, match="differ only in letter case"):
        model = ConstrainedNNClassifier(None, **QUICK).fit(X, y)

    def score(job):
        return model.decision_function(X[:2].assign(job=[job, "007"]))[0]

    assert len({score("ab"), score("AB"), score("007"), score("new")}) == 4
    with pytest.warns(UserWarning, match="differ only in letter case"):
        assert score("Ab") == score(7) == score("new")


def test_a_correction_is_certified_on_the_levels_that_its_incumbent_gets():
    X, y = staff()
    model = ConstrainedNNClassifier(None, estimator=one_hot(), **QUICK).fit(X, y)
    robust = WDROBoundEstimator(FrozenEstimator(model), category_cost={"job": 1}).fit(X, y)
    upper = X.assign(job=X["job"].str.upper())
    clean, found = (robust.decision_radius(each[:20]) for each in (X, upper))
    assert found.attrs["reason"] is None
    np.testing.assert_allclose(found["upper"], clean["upper"], rtol=1e-2)


def test_a_foreign_model_gets_the_rows_as_they_are_spelt():
    X, y = staff()
    robust = WDROBoundEstimator(one_hot(), handle_unknown="error").fit(X, y)
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="NURSE"):
        robust.predict(X.assign(job="NURSE"))


def test_the_refusal_of_text_among_numbers_names_a_word_that_occurs_once():
    X = pd.DataFrame({"rate": [*map(str, np.arange(9000) / 8), "n.a.", "0.3"]})
    with pytest.raises(ValueError, match=r"'rate'.*'n\.a\.'"):
        ConstrainedNNClassifier(None).fit(X, X.index % 2)


def weekday(dates):
    return dates["day"].dt.day_of_week.to_frame()


@pytest.mark.parametrize("freeze", [True, False])
def test_a_date_is_left_to_the_pipeline_that_reads_it(freeze):
    X, y = staff()
    X = X[["pay"]].assign(day=pd.date_range("2025-01-01", periods=len(X)))
    y = y | (X["day"].dt.day_of_week > 4)
    columns = make_column_transformer(
        (FunctionTransformer(weekday), ["day"]), remainder="passthrough"
    )
    inner = make_pipeline(columns, LogisticRegression()).fit(X, y)
    model = ConstrainedNNClassifier(
        bound=0.9, estimator=FrozenEstimator(inner) if freeze else inner
    )
    model.fit(X, y, sensitive_features=X.index % 2)
    np.testing.assert_array_equal(model.predict(X), inner.predict(X))
    robust = WDROBoundEstimator(FrozenEstimator(model)).fit(X, y)
    assert robust.certify(X[:20], y[:20]).fixed == ["day"]


def test_a_flag_may_be_boolean_or_a_number():
    X, y = staff()
    flags = X[["pay"]].assign(nurse=X["job"] == "Nurse")
    for listed in ("from_dtype", ["nurse"]):
        model = ConstrainedNNClassifier(None, categorical_features=listed, **QUICK).fit(flags, y)
        for dtype in (int, float, "boolean", "Int8"):
            found = model.predict_proba(flags.astype({"nurse": dtype}))
            np.testing.assert_array_equal(found, model.predict_proba(flags))


class TakesOnlyMatrices(LogisticRegression):
    def predict_proba(self, X):
        assert isinstance(X, sparse.spmatrix)
        return super().predict_proba(X)


def test_dense_rows_reach_a_model_that_was_fitted_on_sparse_ones_as_a_matrix():
    X, y = staff()
    rows = sparse.csr_matrix(X[["pay"]])
    model = ConstrainedNNClassifier(None, estimator=TakesOnlyMatrices()).fit(rows, y)
    np.testing.assert_array_equal(model.predict(rows.toarray()), model.predict(rows))
