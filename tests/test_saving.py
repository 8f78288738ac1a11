import io
import pickle
import warnings
from functools import cache

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
import skops.io
import torch
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from torch import nn

from skfairdro import (
    ConstrainedNNClassifier,
    SmoothedClassifier,
    WDROBoundEstimator,
    WDROBoundRegressor,
)
from skfairdro._models import packing
from skfairdro.fairness.solvers import ALM
from skfairdro.metrics import EqualizedOdds, ErrorParity

QUICK = {"hidden_layer_sizes": (6,), "max_epochs": 4, "learning_rate": 0.05, "random_state": 0}
ROWS = 400
rng = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "age": np.where(rng.random(ROWS) < 0.1, np.nan, rng.normal(40, 10, ROWS)),
        "hours": rng.normal(size=ROWS),
        "job": rng.choice(np.array(["clerk", "cook", None]), ROWS),
        "band": pd.cut(rng.random(ROWS), [0, 0.5, 1]),
        "joined": pd.Categorical(pd.to_datetime(rng.choice(["2020", "2021"], ROWS), utc=True)),
        "sex": rng.choice(["f", "m"], ROWS),
        "union": rng.random(ROWS) < 0.5,
    }
)
SCORE = (X["hours"] + (X["sex"] == "m") + rng.normal(0, 0.5, ROWS)).to_numpy()
Y = SCORE > 0.5
NUMBERS = X[["hours", "union"]].to_numpy(float)


def fair(**parameters):
    return ConstrainedNNClassifier(
        **{"sensitive_columns": "sex", "module": "mlp", **QUICK, **parameters}
    )


def own_module(dtype=torch.float32):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        tied = nn.Linear(2, 2)
        return nn.Sequential(tied, nn.BatchNorm1d(2), nn.ReLU(), tied).to(dtype)


CASES = {
    "weights by boolean label": (fair(class_weight={False: 1, True: 3}, threshold=0.6), X, Y),
    "objects": (
        fair(constraint=[EqualizedOdds(), ErrorParity()], solver=ALM(), learning_rate="auto"),
        X,
        Y.astype(np.int8) + 1,
    ),
    "confidence": (fair(confidence=0.9, bound=0.4, selection_rate=None), X, Y),
    "subgroups": (fair(sensitive_columns=["sex", "union", "band"], subgroup_depth=2), X, Y),
    "dates as groups": (fair(sensitive_columns="joined", module="resnet"), X, Y),
    "three classes": (
        fair(module="transformer"),
        X,
        np.array(["a", "b", "c"])[np.arange(ROWS) % 3],
    ),
    "tuples as names": (
        SmoothedClassifier(feature_scale={("job", "hours"): 2}, eigenvalue_penalty=1, **QUICK),
        X.set_axis(pd.MultiIndex.from_product([["job"], X.columns]), axis=1),
        np.where(Y, 1.0, -1.0),
    ),
    "smoothed and fair": (SmoothedClassifier(fair(), n_samples=50, random_state=0), X, Y),
    "robust": (WDROBoundEstimator(feature_scale=pd.Series({"age": 5.0}), **QUICK), X[:80], Y[:80]),
    "robust and fair": (WDROBoundEstimator(fair(), feature_scale="std"), X[:150], Y[:150]),
    "regressor": (WDROBoundRegressor(**QUICK), X[:80], SCORE[:80]),
    "own module": (SmoothedClassifier(module=own_module(), max_epochs=2), NUMBERS, Y),
    "bfloat16": (ConstrainedNNClassifier(None, module=own_module(torch.bfloat16)), NUMBERS, Y),
    "foreign": (SmoothedClassifier(LogisticRegression(), n_samples=50), NUMBERS, Y),
    "frozen": (
        WDROBoundEstimator(FrozenEstimator(LogisticRegression().fit(NUMBERS, Y))),
        NUMBERS,
        Y,
    ),
}
CASES["objects"][0].set_params(pos_label=2)
CASES["bfloat16"][0].set_params(max_epochs=0)
NOT_BUILT_IN = ("own module", "bfloat16", "foreign", "frozen")


@cache
def fitted(case):
    model, rows, y = CASES[case]
    with warnings.catch_warnings(action="ignore"):  # so short a fit may miss its bound
        return model.fit(rows, y)


def through_pickle(model):
    return pickle.loads(pickle.dumps(model))


def through_joblib(model):
    file = io.BytesIO()
    joblib.dump(model, file)
    file.seek(0)
    return joblib.load(file)


def through_skops(model):
    data = skops.io.dumps(model)
    return skops.io.loads(data, trusted=skops.io.get_untrusted_types(data=data))


formats = pytest.mark.parametrize("reopen", [through_pickle, through_joblib, through_skops])


def assert_same(found, expected):
    """Equal in value and in type, all the way down."""
    assert type(found) is type(expected)
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(found, expected, check_exact=True)
    elif isinstance(expected, pd.Series):
        pd.testing.assert_series_equal(found, expected, check_exact=True)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, strict=True)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    elif isinstance(expected, nn.Module):
        assert found.training == expected.training
        assert_same(list(found.parameters()), list(expected.parameters()))
        assert_same(found.state_dict(), expected.state_dict())
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for left, right in zip(found, expected, strict=True):
            assert_same(left, right)
    elif isinstance(expected, BaseEstimator) or type(expected) in packing.RECORDS.values():
        for name in vars(expected).keys() - {"_codes"}:
            assert_same(getattr(found, name), getattr(expected, name))
    else:
        np.testing.assert_equal(found, expected)


@formats
@pytest.mark.parametrize("case", CASES)
def test_a_reopened_model_has_the_same_state_and_answers(case, reopen):
    model, rows = fitted(case), CASES[case][1][:50]
    reopened = reopen(model)
    assert_same(reopened, model)
    assert_same(reopened.predict(rows), model.predict(rows))
    if hasattr(model, "predict_proba"):
        assert_same(reopened.predict_proba(rows), model.predict_proba(rows))


def test_a_pickled_model_keeps_its_metadata_requests():
    with sklearn.config_context(enable_metadata_routing=True):
        model = through_pickle(fair().set_fit_request(sample_weight="weight"))
        assert model.get_metadata_routing().consumes("fit", ["weight"]) == {"weight"}


def test_a_reopened_model_gives_the_same_certificates():
    reopen = through_skops
    smoothed, robust = fitted("smoothed and fair"), fitted("robust")
    assert_same(reopen(smoothed).certify(X[:20], 200), smoothed.certify(X[:20], 200))
    first, second = (m.certify(X[:20], Y[:20], method="fast") for m in (reopen(robust), robust))
    assert_same(first.to_frame(), second.to_frame())


@formats
def test_an_unfitted_model_keeps_its_parameters(reopen):
    model = WDROBoundEstimator(fair(solver=ALM(tau=0.2), class_weight={0: 2, 1: 1}))
    assert_same(reopen(model), model)


@formats
@pytest.mark.parametrize("solver", ["auto", "pbm"])
def test_a_stream_carries_on_from_a_saved_model(solver, reopen):
    model = fair(solver=solver, bound=0.01, batch_size=16, sensitive_columns=["sex", "union"])
    model.set_params(min_group_size=5).partial_fit(X[:200], Y[:200])
    reopened, halfway = reopen(model), model.predict_proba(X)
    for each in (model, reopened):
        each.partial_fit(X[200:], Y[200:])
    assert not np.allclose(model.predict_proba(X), halfway)
    assert_same(reopened.predict_proba(X), model.predict_proba(X))
    assert_same(reopened.groups_, model.groups_)


@pytest.mark.parametrize("case", [case for case in CASES if case not in NOT_BUILT_IN])
def test_a_file_names_only_the_classes_that_the_user_named(case):
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(module.partition(".")[0] if module.startswith("numpy") else name)
            return super().find_class(module, name)

    model = fitted(case)
    Recorder(io.BytesIO(pickle.dumps(model))).load()
    public = {
        type(model).__name__,
        "ConstrainedNNClassifier",
        "ALM",
        "EqualizedOdds",
        "ErrorParity",
    }
    assert {"numpy", type(model).__name__} <= named <= {"numpy", *public}
    untrusted = skops.io.get_untrusted_types(data=skops.io.dumps(model))
    assert {name.rpartition(".")[2] for name in untrusted} <= public


def test_a_model_opens_from_a_read_only_memory_map(tmp_path):
    model = fitted("smoothed and fair")
    joblib.dump(model, tmp_path / "model.joblib")
    mapped = joblib.load(tmp_path / "model.joblib", mmap_mode="r")
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(mapped.predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize("case", ["confidence", "smoothed and fair", "robust", "regressor"])
def test_a_newer_format_is_refused_by_its_version(case):
    assert_a_newer_format_is_refused(fitted(case))


def assert_a_newer_format_is_refused(saved):
    state = saved.__getstate__()
    newer = state["format_version"] + 1
    with pytest.raises(ValueError, match=rf"format version {newer}.*Upgrade skfairdro"):
        object.__new__(type(saved)).__setstate__(state | {"format_version": newer})


def test_a_parameter_that_a_file_lacks_gets_its_default():
    state = fitted("confidence").__getstate__()
    del state["shrinkage"], state["verbose"]
    model = object.__new__(ConstrainedNNClassifier)
    model.__setstate__(state)
    assert model.get_params() == fitted("confidence").get_params()
