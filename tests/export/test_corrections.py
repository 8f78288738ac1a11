"""One file for an incumbent and its correction."""

import copy
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost
from lightgbm import LGBMClassifier, LGBMRegressor
from onnxruntime import InferenceSession, SessionOptions
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from packaging.version import Version
from scipy import sparse
from sklearn import ensemble, linear_model
from sklearn import preprocessing as pre
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier, XGBRegressor

from skfairdro import (
    ConstrainedNNClassifier,
    ConstrainedNNRegressor,
    SmoothedClassifier,
    WDROBoundEstimator,
    audit,
    to_onnx,
)
from skfairdro.export import onnx_inputs
from skfairdro.model_selection import refit_without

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


def with_new_level(X):
    """The rows of the correction and the later ones have a level that the incumbent's lack."""
    job = X["job"].astype(object).replace("pilot", "cook")
    job = job.replace("cook", "nurse") if len(X) == 300 else job
    return X.assign(job=job.astype("category")).drop(columns="zone")


INCUMBENTS = {
    "lightgbm": (LGBMClassifier(**LIGHTGBM), 2),
    "lightgbm, three classes": (LGBMClassifier(**LIGHTGBM, zero_as_missing=True), 3),
    "lightgbm, poisson": (LGBMRegressor(objective="poisson", **LIGHTGBM), "poisson"),
    "lightgbm, integer codes": (
        LGBMClassifier(**LIGHTGBM, categorical_column=2),
        2,
        numbers_only,
    ),
    "xgboost, which takes a new level for the next one": (
        XGBClassifier(**BOOSTING, enable_categorical=True),
        3,
        with_new_level,
    ),
    "lightgbm on objects": (
        LGBMClassifier(**LIGHTGBM),
        2,
        lambda X: numbers_only(X).astype(object),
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
    if form is with_new_level and Version(xgboost.__version__) >= Version("3.3"):
        pytest.skip("later releases of XGBoost refuse a new level")
    model, X = correct(copy.deepcopy(estimator), kind, form), form(awkward())
    tolerance = 1e-5 if "xgboost" in name or form is single else 1e-9
    risk = assert_same(serve(model), model, X, tolerance)
    method = "decision_function" if name == "margins" else "predict_proba"
    own = getattr(model.estimator_, method if kind in (2, 3) else "predict")(X)
    np.testing.assert_allclose(risk, own, rtol=tolerance, atol=tolerance)


def same_labels(model, rows, **options):
    session = serve(model, **options)
    label = session.run(None, onnx_inputs(session, rows))[0]
    np.testing.assert_array_equal(label, model.predict(rows))
    return session


def test_steps_before_the_correction_are_exported_given_some_rows():
    X, score, group = applicants(300, 1)
    steps = make_column_transformer(
        (pre.StandardScaler(), NUMBERS), remainder="passthrough", verbose_feature_names_out=False
    )
    inner = make_pipeline(prepared(one_hot()), ensemble.ExtraTreesClassifier(3, max_depth=4))
    options = {"cv": 2, "max_epochs": 3, "margin": None, "random_state": 0}
    fair = ConstrainedNNClassifier(estimator=inner, sensitive_columns="group", **options)
    model = make_pipeline(steps.set_output(transform="pandas"), fair)
    model.fit(X := X.assign(group=group), np.where(score > 0, "yes", "no"))
    with pytest.raises(ValueError, match="Pass some rows as X"):
        to_onnx(model)
    session = serve(model, X=X)
    assert [each.name for each in session.get_inputs()] == ["income", "job", "debt", "zone", "late"]
    rows = awkward().assign(group=True)
    assert_same(session, model, rows)
    assert_same(session, model, rows.assign(job=rows["job"].str.upper()))


@pytest.mark.parametrize(("n_classes", "threshold"), [(2, None), (2, 0.3), (3, None)])
def test_a_tie_falls_as_it_does_in_a_forest_that_needs_no_correction(n_classes, threshold):
    forest = ensemble.RandomForestClassifier(10, random_state=0)
    forest = FixedThresholdClassifier(forest, threshold=threshold) if threshold else forest
    model, X = correct(forest, n_classes, numbers_only, bound=0.9), numbers_only(awkward())
    shares = np.sort(proba := forest.predict_proba(X))
    assert (proba[:, 1] == threshold if threshold else shares[:, -1] == shares[:, -2]).sum() > 30
    np.testing.assert_array_equal(model.predict(X), forest.predict(X))
    same_labels(model, X, X=X)


@pytest.mark.parametrize("fewest", [2, 999])
def test_a_frozen_tree_in_a_robust_wrapper_is_exported_even_as_one_leaf(fewest):
    X, score, _ = applicants(300, 0)
    X, rows = X[NUMBERS], awkward()[NUMBERS]
    estimator = DecisionTreeClassifier(min_samples_split=fewest)
    model = WDROBoundEstimator(FrozenEstimator(estimator.fit(X, score > 0))).fit(X, score > 0)
    session = same_labels(model, rows)
    assert [each.name for each in session.get_outputs()] == ["label", "probabilities"]


def feed(session, X):
    """The inputs, as a server writes them without this package."""
    return {
        each.name: X[each.name].to_numpy(object if each.type == "tensor(string)" else float)
        for each in session.get_inputs()
    }


def test_what_predict_refuses_is_refused_by_the_file_too():
    steps = make_column_transformer(
        (pre.OneHotEncoder(), LEVELS), (SimpleImputer(), ["debt"]), remainder="passthrough"
    )
    model = correct(make_pipeline(steps, linear_model.RidgeClassifier()))
    X = applicants(50, 2)[0].astype({"job": object, "zone": float, "late": float})
    session = same_labels(model, X)
    for name, value, in_graph in [
        ("job", "pilot", "column 'job' has a value that the model refuses"),
        ("zone", 8, "column 'zone'"),
        ("zone", np.nan, "column 'zone'"),
        ("late", np.nan, "missing where the model needs one"),
        ("debt", -np.inf, "a number is infinite"),
    ]:
        (rows := X.copy()).loc[7, name] = value
        with pytest.raises(ValueError):  # in the words of whichever library meets it
            model.predict(rows)
        with pytest.raises(ValueError, match=f"Column '{name}'"):
            onnx_inputs(session, rows)
        with pytest.raises(InvalidArgument, match=in_graph):
            session.run(None, feed(session, rows))


def test_the_file_names_a_rare_level_only_if_it_counts_and_holds_nothing_of_the_rows():
    def with_names(X):
        X = X.astype({"job": object}).fillna({"job": "none"})[["job", "income"]]
        X.loc[[0, 1, 2], "job"] = ["Alice", "Bob", "Bob"]
        return X

    X = with_names(applicants(300, 0)[0])
    steps = make_column_transformer((one_hot(), ["job"]), remainder="passthrough")
    tree = make_pipeline(steps, DecisionTreeClassifier())
    y = (X["job"] == "Bob") | (X["job"] == "nurse")
    model = WDROBoundEstimator(FrozenEstimator(tree.fit(X, y))).fit(X, y)
    file = to_onnx(model, X=X).SerializeToString()
    assert b"Bob" in file and b"Alice" not in file
    same_labels(model, X)
    assert file == to_onnx(model, X=X[:99:-1]).SerializeToString()
    pytest.importorskip("sklearn", "1.9")  # earlier ones may not know the frames of polars 2
    assert file == to_onnx(model, X=pl.from_pandas(X[:99:-1])).SerializeToString()


def test_a_file_that_differs_from_predict_is_not_written(tmp_path):
    def as_text(X):
        return X[["job"]].astype(object)

    imputer = SimpleImputer(strategy="most_frequent")
    model = correct(
        make_pipeline(imputer, one_hot(), linear_model.LogisticRegression()), 2, as_text
    )
    X = pd.DataFrame({"job": ["cook", np.nan, None]}, dtype=object)  # only NaN is imputed
    with pytest.raises(ValueError, match="differs from the model in 1 of the rows of X"):
        to_onnx(model, tmp_path / "model.onnx", X=X)
    assert not list(tmp_path.iterdir())


def test_too_many_columns_or_levels_are_refused():
    y, linear = np.arange(10_100) % 2, linear_model.RidgeClassifier()
    wide = np.random.default_rng(0).normal(size=(20, 2001))
    names = pd.DataFrame({"name": np.arange(10_100).astype(str), "age": y * 1.0})
    steps = make_column_transformer((one_hot(), ["name"]), remainder="passthrough")
    for estimator, X, message in [
        (linear, wide, "2,001 columns"),
        (make_pipeline(steps, linear), names, "Merge rare levels"),
    ]:
        frozen = FrozenEstimator(estimator.fit(X, y[: len(X)]))
        model = WDROBoundEstimator(frozen, loss="hinge").fit(X[:20], y[:20])
        with pytest.raises(ValueError, match=message):
            to_onnx(model, X=X)


def test_a_model_or_a_step_that_cannot_be_read_is_refused_by_name():
    X, score, _ = applicants(60, 0)
    X, y, linear = X[["income", "late"]], score > 0, linear_model.LogisticRegression()
    rescaled = make_column_transformer(
        (make_pipeline(pre.RobustScaler(), one_hot()), ["late"]), remainder="passthrough"
    )
    for estimator, message in [
        (KNeighborsClassifier(), "KNeighborsClassifier cannot"),
        (make_pipeline(pre.PolynomialFeatures(), linear), "PolynomialFeatures cannot"),
        (make_pipeline(pre.FunctionTransformer(np.abs), linear), "FunctionTransformer cannot"),
        (make_pipeline(rescaled, linear), "'late' as categories after"),
        (LGBMClassifier(**LIGHTGBM, linear_tree=True), "LGBMClassifier has linear_tree"),
    ]:
        model = WDROBoundEstimator(FrozenEstimator(estimator.fit(X, y))).fit(X, y)
        with pytest.raises(TypeError, match=message):
            to_onnx(model, X=X)
    corrected = correct(linear, 2, lambda X: X[["income", "late"]])
    with pytest.raises(TypeError, match="SmoothedClassifier around"):
        to_onnx(SmoothedClassifier(FrozenEstimator(corrected), n_samples=4).fit(X, y))


@pytest.fixture(scope="module")
def monotone():
    signs = {"monotone_constraints": [1, 0, -1, 0, 0]}
    return correct(LGBMClassifier(**LIGHTGBM, **signs), bound=0.01, max_epochs=30)


def test_no_change_breaks_the_incumbents_signs_in_the_file(monotone):
    session, X = serve(monotone), awkward()
    assert (monotone.predict(X) != monotone.estimator_.predict(X)).mean() > 0.05
    steps = np.random.default_rng(0).choice([1e-12, 0.01, 0.3, 5, 1e6], len(X))
    before = session.run(None, feed(session, X))
    for name, sign in [("income", 1), ("debt", -1)]:
        after = session.run(None, feed(session, X.assign(**{name: X[name] + sign * steps})))
        assert (after[0] >= before[0]).all() and (after[0] > before[0]).any()
        assert (after[1][:, 1] >= before[1][:, 1] - 1e-14).all()


SERVER = """
import json, sys
import numpy as np
from onnxruntime import InferenceSession

session, row = InferenceSession(sys.argv[1]), json.loads(sys.argv[2])
feed = {
    each.name: np.array([row[each.name]], object if each.type == "tensor(string)" else float)
    for each in session.get_inputs()
}
label, probabilities, risk = session.run(None, feed)
assert not {"torch", "skfairdro", "lightgbm", "sklearn"} & set(sys.modules)
print(json.dumps([label.item(), probabilities[0, 1], risk[0, 1]]))
"""


def test_a_row_is_served_in_a_process_without_torch(monotone, tmp_path):
    to_onnx(monotone, path := tmp_path / "model.onnx")
    row = {"income": 41.5, "job": None, "debt": None, "zone": 40, "late": 2}
    command = [sys.executable, "-c", SERVER, path, json.dumps(row)]
    served = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    X = pd.DataFrame([row]).astype({"job": "category", "zone": "category", "debt": float})
    scores = [each.predict_proba(X)[0, 1] for each in (monotone, monotone.estimator_)]
    assert served == pytest.approx([monotone.predict(X)[0], *scores], abs=1e-12)


def assert_same_alone(session, model, X):
    *label, scores = session.run(None, onnx_inputs(session, X))
    if label:
        np.testing.assert_array_equal(label[0], model.predict(X))
    np.testing.assert_allclose(
        scores, model.predict_proba(X) if label else model.predict(X), 0, 1e-6
    )


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (LGBMClassifier(**LIGHTGBM), 3),
        (make_pipeline(prepared(one_hot()), DecisionTreeClassifier(max_depth=5)), 2),
        (make_pipeline(prepared(one_hot()), linear_model.Ridge()), "squared_error"),
    ],
)
def test_a_model_without_a_correction(model, kind):
    X, score, _ = applicants(300, 0)
    assert_same_alone(serve(model.fit(X, target(score, kind)), X=X), model, awkward())


@pytest.mark.parametrize(
    ("incumbent", "dropped"),
    [
        (LGBMClassifier(**LIGHTGBM), ["job", "income"]),
        (make_pipeline(prepared(one_hot()), linear_model.LogisticRegression()), ["zone", "debt"]),
        (
            ConstrainedNNClassifier(
                estimator=LGBMClassifier(**LIGHTGBM), sensitive_columns="zone", threshold=0.4
            ),
            ["late"],
        ),
    ],
)
def test_an_incumbent_without_some_columns_has_no_inputs_for_them(incumbent, dropped):
    X, score, _ = applicants(300, 0)
    model = refit_without(incumbent, X, target(score, 2), dropped, pos_label=0, cv=2)
    session, unread = serve(model, X=X), {*dropped, getattr(incumbent, "sensitive_columns", None)}
    assert {each.name for each in session.get_inputs()} == set(X) - unread
    assert_same_alone(session, model, awkward())


def test_a_booster_without_a_correction():
    X, score, _ = applicants(300, 0)
    booster = LGBMClassifier(**LIGHTGBM).fit(X, target(score, 2)).booster_
    session = serve(booster, X=X)
    _, found = session.run(None, onnx_inputs(session, rows := awkward()))
    np.testing.assert_allclose(found[:, 1], booster.predict(rows))


def test_a_cut_off_on_a_leaf_is_kept_or_refused():
    X, score, _ = applicants(300, 0)
    X, y, refused = X[NUMBERS], target(score, 2), 0
    trees = FrozenEstimator(XGBClassifier(n_estimators=1, max_depth=2, n_jobs=1).fit(X, y))
    for leaf in np.unique(proba := trees.predict_proba(X)[:, 1]).tolist():
        model = FixedThresholdClassifier(trees, threshold=leaf).fit(X, y)
        try:
            assert_same_alone(serve(model, X=X[proba != leaf]), model, X)
        except ValueError as error:
            refused += 1
            assert "Move the cut-off" in str(error)
    assert refused


def test_several_targets_are_refused():
    X, score, _ = applicants(30, 0)
    model = linear_model.Ridge().fit(X[["income"]], np.column_stack([score, score]))
    with pytest.raises(TypeError, match="several targets"):
        to_onnx(model, X=X[["income"]])


def test_the_risk_is_a_probability_also_where_the_incumbent_decides_by_its_margins():
    model = correct(ConstrainedNNClassifier(None, selection_rate=0.2, max_epochs=2, random_state=0))
    X, score, _ = applicants(200, 2)
    np.testing.assert_array_equal(model.predict_risk(X), model.estimator_.predict_proba(X))
    np.testing.assert_allclose(assert_same(serve(model), model, X), model.predict_risk(X))
    assert "calibration" in audit(model, X, target(score, 2)).checks.index
