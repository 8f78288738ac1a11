import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from onnxruntime import InferenceSession, SessionOptions
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from torch import nn

from skfairdro import (
    ConstrainedNNClassifier,
    SmoothedClassifier,
    WDROBoundEstimator,
    WDROBoundRegressor,
    to_onnx,
)
from skfairdro.export import onnx_inputs
from skfairdro.metrics import fairness_gap

pytestmark = pytest.mark.filterwarnings("ignore:The model predicts one class")

QUICK = {
    "module": "mlp",
    "hidden_layer_sizes": (8,),
    "max_epochs": 10,
    "learning_rate": 0.03,
    "random_state": 0,
}

through_torch = pytest.mark.skipif(torch.__version__ < "2.13", reason="the onnx extra asks for it")


def people(n_rows=600, seed=0):
    """A frame with every kind of column, a score that depends on each, and a group."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": np.where(rng.random(n_rows) < 0.1, np.nan, rng.normal(40, 10, n_rows)),
            "sex": rng.choice(["f", "m"], n_rows),
            "job title": rng.choice(np.array(["clerk", "", "médecin", None]), n_rows),
            "stamp": 1.7e9 + rng.normal(size=n_rows),  # float32 cannot tell these apart
            "zone": pd.Categorical(rng.choice(np.array([0, 7, 2**40 + 1, None]), n_rows)),
            "grade": pd.Categorical(rng.choice([0.1, 0.2, 0.0], n_rows)),
            "label": pd.array(rng.choice(np.array([True, False, None]), n_rows), dtype="boolean"),
            "band": pd.cut(rng.random(n_rows), [0, 0.5, 1]),
        }
    )
    score = (X["age"].fillna(55) - 40) / 10 + (X["stamp"] - 1.7e9) + (X["sex"] == "m")
    score += X["job title"].isna() * 1.0 - (X["zone"] == 7) + (X["grade"] == 0.0)
    return X, score.to_numpy(float)


def new_people():
    """Rows with unseen levels, and missing values in columns that had none."""
    X = people(200, seed=1)[0].astype({"zone": object, "grade": float})
    for row, (column, value) in enumerate(
        [
            *(("job title", text) for text in ("pilot", "nan", "<NA>")),
            *(("zone", code) for code in (3, 2**40)),
            *(("grade", grade) for grade in (0.3, np.nan, -0.0, 0.1 + 1e-12)),
            ("stamp", np.nan),
            ("band", np.nan),
        ]
    ):
        X.loc[row, column] = value
    return X


def serve(model, path=None):
    options = SessionOptions()
    options.intra_op_num_threads = 1
    exported = to_onnx(model, path)
    return InferenceSession(path or exported.SerializeToString(), options)


def run(session, X):
    return session.run(None, onnx_inputs(session, X))


def assert_same_answers(session, model, X, tolerance=1e-12):
    label, probabilities = run(session, X)
    assert label.tolist() == model.predict(X).tolist()
    np.testing.assert_allclose(probabilities, model.predict_proba(X), rtol=0, atol=tolerance)
    return label


@pytest.fixture(scope="module")
def fair(tmp_path_factory):
    X, score = people()
    y = np.where(score > 1, "hire", "pass")
    model = ConstrainedNNClassifier(
        bound=0.01, sensitive_columns="sex", pos_label="hire", selection_rate=0.3, **QUICK
    )
    path = tmp_path_factory.mktemp("onnx") / "fair.onnx"
    return model.fit(X, y), serve(model, path), X, y, path


def test_the_export_has_the_gap_of_the_fit(fair):
    model, session, X, y, _ = fair
    label = assert_same_answers(session, model, X)
    assert (label != model.classes_[model.predict_proba(X).argmax(axis=1)]).any()
    gap = fairness_gap(
        y, label, sensitive_features=X["sex"], constraint="demographic_parity", pos_label="hire"
    )
    assert gap == model.gap_ <= 0.01


def test_unseen_levels_and_missing_values_are_read_as_predict_reads_them(fair):
    model, session, *_ = fair
    assert_same_answers(session, model, new_people())
    assert_same_answers(session, model, new_people()[:1])


def test_inputs_are_named_for_the_columns_that_the_net_reads(fair):
    _, session, X, *_ = fair
    types = {each.name: each.type for each in session.get_inputs()}
    assert list(types) == [name for name in X if name != "sex"]
    assert [name for name in types if types[name] == "tensor(string)"] == ["job title", "band"]
    assert [each.name for each in session.get_outputs()] == ["label_", "probabilities"]


def test_the_session_can_be_fed_without_this_package(fair):
    model, session, X, *_ = fair
    feed = {
        each.name: X[each.name].to_numpy(object)
        if each.type == "tensor(string)"
        else X[each.name].astype(float).to_numpy()
        for each in session.get_inputs()
    }
    np.testing.assert_allclose(session.run(None, feed)[1], model.predict_proba(X), atol=1e-12)


def test_columns_are_found_by_name_in_any_frame(fair):
    _, session, X, *_ = fair
    expected = run(session, X)[1]
    shuffled = X.drop(columns="sex").assign(extra=1).iloc[:, ::-1]
    np.testing.assert_array_equal(run(session, shuffled)[1], expected)
    plain = X.astype({"zone": float, "grade": float, "band": str})
    np.testing.assert_array_equal(run(session, pl.from_pandas(plain))[1], expected)


def test_unreadable_rows_are_refused_by_column(fair):
    _, session, X, *_ = fair
    with pytest.raises(ValueError, match=r"lacks the columns \['age'\]"):
        run(session, X.drop(columns="age"))
    with pytest.raises(ValueError, match="'age' contains infinity"):
        run(session, X.assign(age=np.inf))
    with pytest.raises(ValueError, match="'age' is read as numbers"):
        run(session, X.assign(age="?"))


def test_the_file_holds_no_path_of_this_machine(fair):
    assert b".py" not in fair[-1].read_bytes()


def test_a_model_fitted_on_an_array_takes_one_matrix():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(0, 2, 300), rng.normal(size=300), rng.integers(0, 4, 300)])
    y = np.digitize(X[:, 1] + X[:, 2] % 2, [0, 1]) * 10
    model = ConstrainedNNClassifier(
        bound=0.2, sensitive_columns=0, categorical_features=[2], **QUICK | {"module": "resnet"}
    )
    session = serve(model.fit(X, y))
    assert [(each.name, each.shape) for each in session.get_inputs()] == [("X", ["rows", 2])]
    for rows in (X, X[:, 1:], sparse.csr_array(X)):
        assert set(assert_same_answers(session, model, rows)) == {0, 10, 20}


@through_torch
def test_a_robust_fair_transformer_keeps_its_boolean_labels():
    X, score = people()
    inner = ConstrainedNNClassifier(sensitive_columns="sex", **QUICK | {"module": "transformer"})
    model = WDROBoundEstimator(inner, feature_scale="std").fit(X, score > 1)
    label = assert_same_answers(serve(model), model, new_people())
    assert label.dtype == bool and 0 < label.mean() < 1


def test_a_table_without_numbers_is_exported():
    X, score = people()
    X = X[["sex", "job title"]]
    model = ConstrainedNNClassifier(None, **QUICK).fit(X, score > 1)
    assert len(set(assert_same_answers(serve(model), model, X))) == 2


def test_the_hinge_loss_gives_scores_in_place_of_probabilities():
    X, score = people()
    model = WDROBoundEstimator(loss="hinge", module="mlp", hidden_layer_sizes=(), random_state=0)
    session = serve(model.fit(X, np.where(score > 1, 1, -1)))
    label, scores = run(session, X)
    assert session.get_outputs()[1].name == "scores"
    np.testing.assert_array_equal(label, model.predict(X))
    np.testing.assert_allclose(scores, model.decision_function(X), atol=1e-12)


class Gated(nn.Module):
    def __init__(self, n_outputs):
        super().__init__()
        self.first, self.last = nn.LazyLinear(8), nn.Linear(8, n_outputs)
        self.norm, self.drop = nn.BatchNorm1d(8), nn.Dropout(0.2)

    def forward(self, x):
        hidden = self.norm(self.first(x.view(len(x), -1)))
        return self.last(self.drop(hidden * torch.sigmoid(hidden)))


@through_torch
def test_a_regressor_with_the_users_module_is_exported():
    X, score = people()
    model = WDROBoundRegressor(module=Gated(1), training=None, max_epochs=3, random_state=0)
    model.fit(X.drop(columns="stamp"), score)
    rows = new_people().drop(columns="stamp")
    (prediction,) = run(serve(model), rows)
    assert prediction.std() > 0.01
    np.testing.assert_allclose(prediction, model.predict(rows), atol=1e-5)


def test_a_smoothed_fair_model_is_exported_as_its_vote():
    X, score = people()
    inner = ConstrainedNNClassifier(bound=0.03, sensitive_columns="sex", threshold=0.6, **QUICK)
    model = SmoothedClassifier(inner, 1.0, feature_scale={"age": 20}, n_samples=4, random_state=0)
    session = serve(model.fit(X, score > 1))
    label = assert_same_answers(session, model, X, tolerance=1e-5)
    assert (model.vote_shares(X)[:, 1] == 0.5).any()
    assert (label != model.estimator_.predict(X)).any()
    groups = {"sensitive_features": X["sex"], "constraint": "demographic_parity"}
    assert fairness_gap(score > 1, label, **groups) == model.gap_
    assert_same_answers(session, model, new_people(), tolerance=1e-5)


def test_the_clip_of_outliers_is_exported_after_the_noise():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 2))
    y = X.sum(axis=1) > 0
    X[::20, 0] = 999_999
    model = SmoothedClassifier(n_samples=25, max_epochs=5, random_state=0).fit(X, y)
    high = model.encoder_.limits[1, 0]
    X[:5, 0] = high - 0.1, high, high + 0.1, -999, np.nan
    assert_same_answers(serve(model), model, X[:21], 1e-5)


@through_torch
def test_a_smoothed_module_votes_among_several_classes():
    X = np.random.default_rng(0).normal(size=(200, 3))
    model = SmoothedClassifier(
        noise="uniform", module=Gated(3).double(), n_samples=300, learning_rate=0.1, max_epochs=20
    ).set_params(random_state=0)
    model.fit(X, X.argmax(axis=1))
    assert len(set(assert_same_answers(serve(model), model, X))) == 3
    assert (model.vote_shares(X).max(axis=1) < 0.5).any()


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def test_what_cannot_be_exported_is_refused_by_name():
    X = np.random.default_rng(0).normal(size=(60, 2))
    y = X[:, 0] > 0
    linear = LogisticRegression().fit(X, y)
    plain = ConstrainedNNClassifier(None, max_epochs=0)
    twins = pd.DataFrame({"code": pd.Categorical(["<NA>", "nan", "None"] * 20)})
    too_many_votes = SmoothedClassifier(max_epochs=0).fit(X, y).set_params(n_samples=10**9)
    for model, error, message in [
        (plain, NotFittedError, "not fitted"),
        (make_pipeline(plain), NotFittedError, "not fitted"),
        (GridSearchCV(linear, {}, cv=2).fit(X, y), ValueError, "Pass some rows as X"),
        (SmoothedClassifier(linear).fit(X, y), TypeError, "round LogisticRegression"),
        (too_many_votes, ValueError, "lower n_samples"),
        (ConstrainedNNClassifier(None, max_epochs=0).fit(twins, y), ValueError, "Column 'code'"),
        (
            ConstrainedNNClassifier(None, module=Branching(2, 1), max_epochs=0).fit(X, y),
            ValueError,
            r"module \(Branching\) cannot be exported",
        ),
    ]:
        with pytest.raises(error, match=message):
            to_onnx(model)


def test_a_missing_library_names_its_extra(fair, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx_ir", None)
    with pytest.raises(ImportError, match=r"skfairdro\[onnx\]"):
        to_onnx(fair[0])
