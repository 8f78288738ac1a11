"""Input that would quietly spoil a result gives the right result, or a message that names it."""

import copy
import re
import warnings
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from onnxruntime import InferenceSession
from scipy import sparse
from sklearn.base import clone, is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from skorch.callbacks import Callback, EarlyStopping, LRScheduler
from torch import nn
from torch.nn import functional as F

from skfairdro import (
    ConstrainedNNClassifier,
    SmoothedClassifier,
    WDROBoundEstimator,
    WDROBoundRegressor,
    audit,
    to_onnx,
)
from skfairdro._data.containers import as_table
from skfairdro.export import onnx_inputs
from skfairdro.metrics import fairness_gap

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def fair(*arguments, **settings):
    quick = {
        "module": "mlp",
        "hidden_layer_sizes": (8,),
        "max_epochs": 8,
        "learning_rate": 0.05,
        "random_state": 0,
    }
    return ConstrainedNNClassifier(*arguments, **quick | settings)


def deployed(model):
    session = InferenceSession(to_onnx(model).SerializeToString())
    return lambda X: session.run(None, onnx_inputs(session, X))[0]


@pytest.mark.parametrize("options", [{"hidden_layer_sizes": ()}, {}, {"module": "transformer"}])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_new_level_acts_as_an_average_one(people, options, streamed):
    X, y, _ = people
    X = X.assign(job=pd.Categorical(X["job"], ["clerk", "driver", "nurse", "declared"]))
    model = fair(None, handle_unknown="ignore", **options)
    model.partial_fit(X, y) if streamed else model.fit(X, y)
    shares = X["job"].value_counts(normalize=True)
    average = sum(
        share * model.decision_function(X.assign(job=job)) for job, share in shares.items()
    )
    for level in ("new", "declared", None):
        found = model.decision_function(X.assign(job=level))
        assert np.abs(found - average).mean() < (
            1e-9 if options == {"hidden_layer_sizes": ()} else 0.15
        )


KINDS = [
    fair(None),
    SmoothedClassifier(max_epochs=20, random_state=0),
    WDROBoundEstimator(fair(None)),
    WDROBoundEstimator(FrozenEstimator),
]


@pytest.fixture(params=KINDS, ids=["net", "smoothed", "around ours", "around frozen"])
def model(request, people):
    X, y, _ = people
    X.loc[0, "job"] = "seen once"
    model = copy.copy(request.param)
    if getattr(model, "estimator", None) is FrozenEstimator:
        model.estimator = FrozenEstimator(fair(None).fit(X, y))
    return model.fit(X, y)


def test_a_broken_column_is_named_and_a_trickle_is_not(model, people):
    X = people[0][:200]
    for predict in (model.predict, deployed(model)):
        for broken, name in [
            (X.assign(age=np.nan), "age"),
            (X.assign(job=None), "job"),
            (X.assign(job=X["job"] + "s"), "job"),
        ]:
            with pytest.warns(UserWarning, match=f"Column '{name}' .* 100% of these rows"):
                predict(broken)
        predict(
            X.assign(job=X["job"].mask(X.index % 9 == 0, "pilot"), age=X["age"].mask(X.index < 9))
        )
        predict(X[:1].assign(job="pilot", age=np.nan))


def test_handle_unknown_error_refuses_one_such_row_and_none_of_the_fit(model, people):
    X, y, _ = people
    model.set_params(handle_unknown="error").fit(X, y)
    for predict in (model.predict, deployed(model)):
        assert len(predict(X[:9])) == 9
        with pytest.raises(ValueError, match=r"'job'.*'pilot'"):
            predict(X[:1].assign(job="pilot"))
        with pytest.raises(ValueError, match="'hours' is missing in 1 row"):
            predict(X[:1].assign(hours=np.nan))


def test_held_out_and_unweighted_rows_are_not_unknown(people):
    X, y, group = people
    X.loc[:19, "job"] = [f"rare {i}" for i in range(20)]
    weight = (X.index >= 20) * 1.0
    fair(bound=0.5, confidence=0.9, handle_unknown="error").fit(
        X, y, sensitive_features=group
    ).predict(X)
    fair(None, handle_unknown="error").fit(X, y, sample_weight=weight).predict(X)


def test_onnx_inputs_refuses_the_type_that_predict_refuses(people):
    X, y, _ = people
    model = fair(None).fit(X.assign(job=np.where(X["job"] == "nurse", "yes", "no")), y)
    for predict in (model.predict, deployed(model)):
        with pytest.raises(ValueError, match="one is text"):
            predict(X.assign(job=X["job"] == "nurse"))


@pytest.mark.parametrize("model", KINDS[:2], indirect=True)
def test_an_exported_model_runs_on_no_rows(model, people):
    assert deployed(model)(people[0][:0]).shape == (0,)


def test_a_graph_that_onnxruntime_cannot_run_is_refused_at_export(people):
    pytest.importorskip("torch", "2.13")  # as the onnx extra asks, for a user's module
    X, y = people[0][["age", "hours"]] / 40 - 1, people[1]
    module = nn.Sequential(nn.Linear(2, 8), nn.ELU(), nn.Linear(8, 1))
    model = fair(None, module=module).fit(X, y)
    assert (deployed(model)(X) == model.predict(X)).all()
    with pytest.raises(ValueError, match="onnxruntime does not run"):
        to_onnx(fair(None, module=module.double()).fit(X, y))


def test_a_sentinel_is_named_and_a_row_of_weight_zero_has_no_effect(people):
    X, y, _ = people
    clean = fair(None).fit(X, y).score(X, y)
    X.loc[0, "hours"] = 999_999
    with pytest.warns(UserWarning, match="'hours' has a few values far"):
        fair(None, hidden_layer_sizes=()).fit(X, y)
    assert fair(None).fit(X, y).score(X, y) > clean - 0.01
    with pytest.warns(UserWarning, match="'hours' has a few values far.*feature_scale"):
        WDROBoundEstimator(LogisticRegression(), feature_scale="std").fit(X[["age", "hours"]], y)
    assert fair(None).fit(X, y, sample_weight=X.index > 0).score(X, y) > clean - 0.01


def test_a_column_that_was_empty_in_the_first_chunk_is_named(people):
    X, y, _ = people
    model = fair(None).partial_fit(X.assign(pay=np.nan), y)
    with pytest.warns(UserWarning, match="'pay' lies far outside"):
        model.partial_fit(X.assign(pay=1000 * X["hours"]), y)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (fair(bound=0.0), "the bound is too tight"),
        (SmoothedClassifier(sigma=1000, max_epochs=9, random_state=0), "sigma=1000 is"),
        (WDROBoundEstimator(radius=1000, module="mlp", hidden_layer_sizes=()), "radius=1000 is"),
        (WDROBoundEstimator(fair(bound=1), radius=1000), "radius=1000 is"),
        (
            WDROBoundRegressor(radius=1000, module="mlp", hidden_layer_sizes=()),
            "mean of y.*radius=1000 is",
        ),
    ],
)
def test_a_useless_model_says_so_with_its_cause(people, model, cause):
    X, y = people[0][["age", "hours"]], people[1]
    groups = {} if is_regressor(model) else {"sensitive_features": np.arange(len(y)) % 37}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.fit(X, y, **groups)
    assert any(re.search(cause, str(each.message)) for each in caught)


@pytest.mark.parametrize("convert", [pl.DataFrame, pa.table])
def test_other_frames_keep_names_categories_and_large_integers(people, convert):
    X, y, _ = people
    codes = (10**17 + pd.factorize(X["job"])[0]).tolist()
    model = fair(None, categorical_features=["job"]).fit(X.assign(job=codes), y)
    rows = {"age": X["age"].tolist(), "hours": X["hours"].tolist(), "job": [None, *codes[1:]]}
    expected = model.predict_proba(X.assign(job=codes))[1:]
    np.testing.assert_array_equal(model.predict_proba(convert(rows))[1:], expected)
    with pytest.raises(ValueError, match="same order"):
        model.predict(convert(dict(reversed(rows.items()))))
    groups = convert(rows)["job"]
    assert len(audit(y_pred=y, sensitive_features=groups, missing_groups="ignore").groups) == 3


def test_a_null_in_an_arrow_dictionary_stays_missing():
    home = pa.array(["own", None, "rent", None]).dictionary_encode()
    read = as_table(pa.table({"home": home}))["home"]
    assert read.isna().tolist() == [False, True, False, True]
    assert read.dropna().tolist() == ["own", "rent"]


def test_an_arrow_dictionary_of_codes_stays_categorical(people):
    X, y, _ = people
    table = pa.Table.from_pandas(X.assign(job=pd.Categorical(pd.factorize(X["job"])[0])))
    assert fair(None).fit(table, y).encoder_.categorical == [2]


def test_big_endian_arrays_give_the_same_model(people):
    X, y, group = people
    X, group = X.assign(job=pd.factorize(X["job"])[0]), (group == "a") * 1
    swapped = pd.DataFrame({name: X[name].to_numpy().astype(">f8") for name in X})
    model = fair(bound=0.2, categorical_features=["job"])
    expected = clone(model).fit(X, y, sensitive_features=group).predict_proba(X)
    model.fit(swapped, y.astype(">i4"), np.ones(len(y), ">f4"), group.astype(">i2"))
    np.testing.assert_array_equal(model.predict_proba(swapped), expected)
    assert audit(
        model, swapped, y.astype(">i4"), sensitive_features=group.astype(">i2")
    ).flips.empty


def test_python_dates_and_two_codings_of_the_labels_are_refused(people):
    X, y, group = people
    with pytest.raises(ValueError, match="'day' holds dates"):
        fair(None).fit(X.assign(day=pd.date_range("2020", periods=len(X)).date), y)
    with pytest.raises(ValueError, match="two codings"):
        fairness_gap(2 * y - 1, y, sensitive_features=group)
    with pytest.warns(UserWarning, match="two codings"):
        fairness_gap(np.arange(1200) % 3, np.arange(1200) % 3 + 1, sensitive_features=group)


def test_the_audit_finds_the_column_that_defines_the_group(people):
    X, y, _ = people
    model, senior = fair(None).fit(X, y), (X["age"] >= 62).to_numpy()
    flips = audit(model, X, y, sensitive_features=senior).flips.iloc[0]
    medians = [X["age"][rows].quantile(0.5, "lower") for rows in (~senior, senior)]
    swapped = model.predict(X.assign(age=np.where(senior, *medians)))
    assert flips["inputs"] == "age" and flips["flipped"] == (swapped != model.predict(X)).sum() > 0


class Stop(Callback):
    at = None

    def on_epoch_end(self, net, **_):
        if len(net.history) == Stop.at:
            raise InterruptedError


@pytest.mark.parametrize(
    "callback",
    [
        EarlyStopping(patience=3, load_best=True),
        LRScheduler("StepLR", step_size=2, gamma=0.3),
        LRScheduler("ReduceLROnPlateau", patience=0, threshold=0.1),
        LRScheduler(
            torch.optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=400, step_every="batch"
        ),
    ],
)
def test_a_resumed_fit_is_the_uninterrupted_one_under_callbacks(
    people, tmp_path, monkeypatch, callback
):
    X, y, _ = people
    model = fair(None, max_epochs=25, callbacks=[callback, Stop()])
    whole = clone(model).fit(X, y)
    monkeypatch.setattr(Stop, "at", whole.n_iter_ - 1)
    with pytest.raises(InterruptedError):
        model.set_params(checkpoint=tmp_path).fit(X, y)
    monkeypatch.setattr(Stop, "at", 1)  # which a fit from the start would meet
    np.testing.assert_array_equal(model.fit(X, y).predict_proba(X), whole.predict_proba(X))
    assert model.n_iter_ == whole.n_iter_


def test_a_checkpoint_belongs_to_one_module_and_a_damaged_one_is_named(people, tmp_path):
    X, y = people[0][["age", "hours"]] / 40 - 1, people[1]
    first, last = nn.Linear(2, 8), nn.Linear(8, 1)
    for activation in (nn.Tanh(), nn.ReLU(), nn.LeakyReLU(0.1), nn.LeakyReLU(0.2)):
        model = fair(None, module=nn.Sequential(first, activation, last), checkpoint=tmp_path)
        expected = model.fit(X, y).predict_proba(X)
    files = list(tmp_path.iterdir())
    assert len(files) == 4
    for file in files:
        file.write_bytes(file.read_bytes()[:99])
    with pytest.warns(UserWarning, match=r"\.joblib cannot be read"):
        np.testing.assert_array_equal(model.fit(X, y).predict_proba(X), expected)


class Dropping(nn.Linear):
    """It drops inputs in training, by a share or by a function."""

    def __init__(self, drop):
        super().__init__(2, 1)
        nn.init.zeros_(self.weight), nn.init.zeros_(self.bias)  # so no output tells them apart
        self.drop = drop

    def forward(self, x):
        drop = self.drop if callable(self.drop) else partial(F.dropout, p=self.drop)
        return super().forward(drop(x, training=self.training))


def test_a_checkpoint_belongs_to_one_value_of_a_plain_attribute(people, tmp_path):
    X, y = people[0][["age", "hours"]] / 40 - 1, people[1]
    drops = [0.0, 0.8, partial(F.dropout, p=0.1), partial(F.dropout, p=0.2)]
    for drop in drops * 2:
        kept, afresh = (
            fair(None, module=Dropping(drop), checkpoint=folder).fit(X, y).predict_proba(X)
            for folder in (tmp_path, None)
        )
        np.testing.assert_array_equal(kept, afresh)
    assert len(list(tmp_path.iterdir())) == len(drops)


@pytest.mark.parametrize("wrapper", [WDROBoundEstimator, partial(SmoothedClassifier, sigma=0.1)])
def test_feature_scale_may_name_a_column_that_a_wide_sparse_table_never_uses(people, wrapper):
    X, y, _ = people
    cells = np.arange(len(y)).repeat(2), np.tile([7, 9000], len(y))
    values = (X[["age", "hours"]] - 42).to_numpy().ravel()
    wide = sparse.csr_array((values, cells), shape=(len(y), 20_000))
    model = wrapper(fair(None), feature_scale={3: 1, 7: 2}, random_state=0).fit(wide, y)
    if isinstance(model, SmoothedClassifier):
        found = model.certify(wide[:2], 200).attrs
        units, fixed = found["feature_scale"], found["held_fixed"]
    else:
        found = model.certify(wide[:50], y[:50])
        units, fixed = found.scale, found.fixed
    assert units == {7: 2} and set(fixed) == set(range(20_000)) - {7}
    with pytest.raises(ValueError, match="all zero at fit"):
        model.set_params(feature_scale={3: 1}).fit(wide, y)


@pytest.mark.parametrize(
    "options", [{"hidden_layer_sizes": ()}, {"solver": "pbm"}, {"module": "resnet"}]
)
def test_a_wide_sparse_table_trains_only_the_columns_that_it_uses(people, options):
    X, y, group = people
    values = (X[["age", "hours"]] - 42).mask(X[["age", "hours"]] == 40).to_numpy().ravel()
    cells = np.arange(len(y)).repeat(2), np.tile([7, 900_000], len(y))
    wide = sparse.csr_array((values, cells), shape=(len(y), 2**20))
    model = fair(bound=0.2, **options).fit(wide, y, sensitive_features=group)
    assert model.score(wide, y) > 0.75 and sum(p.numel() for p in model.module_.parameters()) < 300
    np.testing.assert_allclose(
        model.predict_proba(wide[:2].toarray()), model.predict_proba(wide[:2])
    )
