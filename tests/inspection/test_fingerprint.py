"""A fingerprint is the same for every copy of a model, and differs for any other model."""

import copy
import dataclasses
import os
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator, audit
from skfairdro._models.stack import describe

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def fingerprint(people):
    X, _, sex = (part[:10] for part in people)
    return lambda model: audit(model, X, sensitive_features=sex, max_certified_rows=0).fingerprint


class Holding:
    """A model that is nothing but the part that it holds."""

    def __init__(self, part):
        self.part = part

    def predict(self, X):
        return [0] * len(X)


class Subclass(ConstrainedNNClassifier):
    pass


def test_it_survives_saving_use_and_another_process(people, quick, fingerprint, tmp_path):
    X, y, sex = (part[:150] for part in people)
    lightgbm, xgboost = pytest.importorskip("lightgbm"), pytest.importorskip("xgboost")
    boosting = HistGradientBoostingClassifier(max_iter=3)
    scale = make_column_transformer((StandardScaler(), ["a"]), remainder="passthrough")
    models = [
        boosting,
        RandomForestClassifier(3),
        KNeighborsClassifier(),
        SVC(),
        lightgbm.LGBMClassifier(n_estimators=3, verbose=-1),
        xgboost.XGBClassifier(n_estimators=3),
        GridSearchCV(make_pipeline(scale, LogisticRegression()), {}, cv=2),
        WDROBoundEstimator(LogisticRegression()),
        SmoothedClassifier(**quick),
        ConstrainedNNClassifier(None, max_epochs=1),
        ConstrainedNNClassifier(None, estimator=boosting, cv=2, max_epochs=1),
    ]
    others = [fingerprint(copy.deepcopy(model).fit(X[:100], y[:100])) for model in models]
    found = [fingerprint(model.fit(X, y)) for model in models]
    assert len({*found, *others} - {None}) == 2 * len(models)
    assert [fingerprint(copy.deepcopy(model)) for model in models] == found
    report = audit(models[-1], X, sensitive_features=sex)
    assert found[-1] in str(report) and found[-1] in report.to_html()
    (tmp_path / "models").write_bytes(pickle.dumps((models, X[:10], sex[:10])))
    code = (
        "import pickle, sys; from skfairdro import audit; "
        "models, X, sex = pickle.load(open(sys.argv[1], 'rb')); "
        "print(*(audit(m, X, sensitive_features=sex, max_certified_rows=0).fingerprint "
        "for m in models))"
    )
    command, seeded = [sys.executable, "-c", code, tmp_path / "models"], {"PYTHONHASHSEED": "7"}
    assert subprocess.check_output(command, env=os.environ | seeded, text=True).split() == found


def test_every_part_that_decides_counts(people, quick, fingerprint):
    X, y, _ = people
    linear = LogisticRegression().fit(X, y)
    ours = ConstrainedNNClassifier(None, **quick).fit(X, y)
    incumbents = [FrozenEstimator(LogisticRegression(C=C).fit(X, y)) for C in (1, 1.001)]
    models = [
        linear,
        *(
            FixedThresholdClassifier(FrozenEstimator(linear), threshold=t).fit(X, y)
            for t in (0.3, 0.4)
        ),
        *(
            make_pipeline(FunctionTransformer(f), linear)
            for f in (lambda X: X + 1, lambda X: X + 2)
        ),
        ours,
        ConstrainedNNClassifier(None, **quick).fit(X * 2, y),  # the same weights, on other scales
        ConstrainedNNClassifier(None, threshold=0.4, **quick).fit(X, y),
        ConstrainedNNClassifier(None, **quick).fit(X, y + 1),
        *(ConstrainedNNClassifier(None, estimator=e, **quick).fit(X, y) for e in incumbents),
        *(SmoothedClassifier(FrozenEstimator(ours), sigma=s).fit(X, y) for s in (0.1, 0.2)),
    ]
    for scale in (2, 3):
        inner = make_pipeline(FunctionTransformer(lambda X, scale=scale: X * scale), ours)
        models.append(WDROBoundEstimator(FrozenEstimator(inner)).fit(X, y))
    assert len(set(map(fingerprint, models)) - {None}) == len(models)


def test_the_globals_of_a_lambda_and_the_private_parts_of_a_module_count(fingerprint):
    steps = [FunctionTransformer(eval("lambda X: X > cut", {"cut": cut})) for cut in (1, 2, 1)]
    first, second, again = map(fingerprint, map(Holding, steps))
    assert first == again != second

    class Scaled(torch.nn.Module):
        def __init__(self, scale, centre):
            super().__init__()
            self._scale = scale
            self.register_buffer("centre", torch.tensor(centre), persistent=False)

    found = [
        fingerprint(Holding(Scaled(*each))) for each in [(1, 0.0), (2, 0.0), (1, 1.0), (1, 0.0)]
    ]
    assert len(set(found) - {None}) == 3 and found[0] == found[3]


def test_a_model_that_cannot_be_read_has_none(people):
    X, y, sex = people
    model = LogisticRegression().fit(X, y)
    model.lock = threading.Lock()
    assert "fingerprint not available" in str(audit(model, X, sensitive_features=sex))


def test_a_field_that_older_models_lack_counts_where_it_differs_from_theirs(
    people, quick, fingerprint
):
    X, y, _ = people
    model = ConstrainedNNClassifier(None, estimator=LogisticRegression(), cv=2, **quick).fit(X, y)
    incumbent = describe(model).net.incumbent
    variants = [dataclasses.replace(incumbent, cut=cut) for cut in (0.0, 0.5, 1.0)]
    assert len(set(map(fingerprint, map(Holding, variants))) - {None}) == 3


def test_a_subclass_keeps_it_when_a_parameter_or_a_verdict_is_added(people, quick, fingerprint):
    X, y, sex = people
    model = Subclass(bound=0.9, **quick).fit(X, y, sensitive_features=sex)
    expected = fingerprint(model)
    model.history_["dur"] += 1  # as in another run of the same fit
    model.newer_parameter = None  # as in a model that was saved before there was one
    assert fingerprint(pickle.loads(pickle.dumps(model))) == expected
    assert fingerprint(model.enforce_bound(X[:99], sensitive_features=sex[:99])) == expected
    model.newer_parameter = 0.3  # its own predict could read this
    assert fingerprint(model) not in (expected, None)
