"""Mistakes that a fit refuses, each beside the innocent inputs that look most like it."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer, load_digits, make_friedman1
from sklearn.ensemble import (
    AdaBoostClassifier,
    ExtraTreesClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
    VotingClassifier,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    OneHotEncoder,
    RobustScaler,
    StandardScaler,
)
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from torch import nn
from xgboost import XGBClassifier

from skfairdro import (
    ConstrainedNNClassifier,
    ConstrainedNNRegressor,
    SmoothedClassifier,
    WDROBoundEstimator,
)
from skfairdro.metrics import fairness_gap, fairness_scorer
from skfairdro.wdro import worst_case_mix

pytestmark = pytest.mark.filterwarnings("ignore")

QUICK = {
    "module": "mlp",
    "hidden_layer_sizes": (),
    "max_epochs": 3,
    "learning_rate": 0.1,
    "random_state": 0,
}


def fair(*arguments, **settings):
    return ConstrainedNNClassifier(*arguments, **QUICK | settings)


def rows(n=800, seed=0):
    rng = np.random.default_rng(seed)
    sex = rng.choice(["f", "m"], n)
    X = pd.DataFrame({"pay rise": rng.normal(size=n) + (sex == "m"), "debt": rng.normal(size=n)})
    return X, (X["pay rise"] - X["debt"] + rng.logistic(size=n) > 0.5).to_numpy() * 1, sex


@pytest.mark.parametrize(
    "settings",
    [
        {"constraint": "disparate_impact"},
        {"reference_group": "m"},
        {"threshold": 0.3},
        {"selection_rate": 0.3},
    ],
    ids=str,
)
@pytest.mark.parametrize("labels", [(0, 1), (False, True), (1, 2), ("approved", "declined")])
def test_the_favourable_class_is_asked_for(settings, labels):
    X, y, sex = rows()
    y, model = np.array(labels)[y], fair(**settings)
    if labels[1] == 1 and {"threshold", "selection_rate"} & set(settings):
        assert model.fit(X, y, sensitive_features=sex).pos_label_ == 1
        return
    with pytest.raises(ValueError, match="pos_label"):
        model.fit(X, y, sensitive_features=sex)
    assert model.set_params(pos_label=labels[0]).fit(X, y, sensitive_features=sex).feasible_


@pytest.mark.parametrize(
    "settings", [{"bound": 0.05}, {"constraint": "demographic_parity"}, {"confidence": 0.9}]
)
def test_what_was_asked_for_needs_groups(settings):
    X, y, _ = rows()
    calls = [fair(**settings).fit, WDROBoundEstimator(fair(**settings)).fit]
    calls += [fair(**settings).partial_fit] * ("confidence" not in settings)
    for call in calls:
        with pytest.raises(ValueError, match=f"{next(iter(settings))}=.* needs groups"):
            call(X, y)


def test_nothing_that_was_not_asked_for_needs_groups():
    X, y, _ = rows()
    assert not fair().fit(X, y).feasible_ and not fair(None, bound=0.1).fit(X, y).feasible_
    with pytest.raises(ValueError, match="needs groups"):
        fair().fit(X, y).enforce_bound(X, y)
    with pytest.raises(ValueError, match="needs groups"):
        ConstrainedNNRegressor(bound=1.0).fit(X, X["debt"])


def test_a_stream_is_feasible_only_after_enforce_bound():
    X, y, sex = rows()
    model = fair(bound=0.9).partial_fit(X, y, sensitive_features=sex)
    assert model.gap_ < 0.9 and not model.feasible_
    assert model.enforce_bound(X, y, sensitive_features=sex).feasible_


@pytest.mark.parametrize(
    "inner",
    [
        RandomForestClassifier(30, random_state=0),
        ExtraTreesClassifier(10, random_state=0),
        DecisionTreeClassifier(random_state=0),
        KNeighborsClassifier(weights="distance"),
        RandomForestRegressor(30, random_state=0),
        DecisionTreeRegressor(random_state=0),
    ],
    ids=lambda inner: type(inner).__name__,
)
def test_rows_that_a_frozen_model_has_memorised_are_refused_and_new_ones_are_not(inner):
    X, y, sex = rows(1600)
    kind = ConstrainedNNClassifier if hasattr(inner, "predict_proba") else ConstrainedNNRegressor
    y = y if kind is ConstrainedNNClassifier else y + np.random.default_rng(0).normal(size=1600)
    model = kind(estimator=FrozenEstimator(inner.fit(X[:800], y[:800])), bound=0.9, **QUICK)
    with pytest.raises(ValueError, match="by heart"):
        model.fit(X[:800], y[:800], sensitive_features=sex[:800])
    assert model.fit(X[800:], y[800:], sensitive_features=sex[800:]).feasible_
    with pytest.raises(ValueError, match="by heart"):
        model.enforce_bound(X[:600], y[:600], sensitive_features=sex[:600])


def by_rule():
    X = np.random.default_rng(0).random((2000, 4))
    return X, (X[:, 0] > 0.6) & (X[:, 1] > 0.3)


@pytest.mark.parametrize(
    ("inner", "table"),
    [
        (RandomForestClassifier(30, random_state=0), lambda: load_digits(return_X_y=True)),
        (KNeighborsClassifier(1), lambda: load_digits(return_X_y=True)),
        (AdaBoostClassifier(random_state=0), lambda: load_breast_cancer(return_X_y=True)),
        (DecisionTreeClassifier(random_state=0), by_rule),
        (HistGradientBoostingRegressor(), lambda: make_friedman1(4000, random_state=0)),
    ],
)
def test_an_accurate_model_on_new_rows_is_not_taken_to_have_memorised_them(inner, table):
    X, y = table()
    old, new = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) - 280])
    kind = ConstrainedNNClassifier if hasattr(inner, "predict_proba") else ConstrainedNNRegressor
    model = kind(estimator=FrozenEstimator(inner.fit(X[old], y[old])), bound=1.0, **QUICK)
    assert model.fit(X[new], y[new], sensitive_features=new % 2).score(X[new], y[new]) > 0.9


def test_a_timid_regressor_that_knows_many_levels_has_not_memorised_new_rows():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"zip": rng.integers(0, 400, 21_000), "x": rng.normal(size=21_000)})
    y = 3 * rng.normal(size=400)[X["zip"]] + X["x"] + 0.3 * rng.normal(size=len(X))
    columns = make_column_transformer((OneHotEncoder(), ["zip"]), remainder="passthrough")
    inner = FrozenEstimator(make_pipeline(columns, Ridge(20)).fit(X[1000:], y[1000:]))
    model = ConstrainedNNRegressor(estimator=inner, bound=1.0, **QUICK)
    assert model.fit(X[:1000], y[:1000], sensitive_features=X.index[:1000] % 2).feasible_


@pytest.mark.parametrize(
    "step", [StandardScaler(), MinMaxScaler(), RobustScaler(), FunctionTransformer(np.log)]
)
def test_validation_rows_must_pass_the_pipelines_steps(step):
    (X, y, sex), (X_val, _, val) = rows(), rows(seed=1)
    X, X_val = (4 * each.to_numpy() + 30 for each in (X, X_val))
    given = {"sensitive_features": sex, "sensitive_features_val": val}
    model = fair(bound=0.9, confidence=0.9)
    with pytest.raises(ValueError, match="X_val is on another scale"):
        model.fit(step.fit_transform(X), y, X_val=X_val, **given)
    assert model.fit(step.transform(X), y, X_val=step.transform(X_val), **given).feasible_


@pytest.mark.parametrize("step", [StandardScaler(), FunctionTransformer()])
@pytest.mark.parametrize("year", [1, 364])
def test_validation_rows_may_come_from_a_later_time(step, year):
    (X, y, sex), (X_val, _, val) = rows(), rows(seed=1)
    X["day"], X_val["day"] = X.index % 365 / year, (365 + X.index % 200) / year
    given = {"sensitive_features": sex, "sensitive_features_val": val}
    model = fair(bound=0.9, confidence=0.9)
    assert model.fit(step.fit_transform(X), y, X_val=step.transform(X_val), **given).feasible_


def test_two_labels_that_look_alike_are_two_classes():
    X, y, _ = rows()
    assert fair(None).fit(X, np.array(["A", "a"])[y]).classes_.tolist() == ["A", "a"]


@pytest.mark.parametrize("name", ["Unnamed: 0", "Unnamed: 0.1", "index", "__index_level_0__"])
def test_a_saved_row_index_is_refused_where_it_would_be_an_input(name):
    X, y, sex = rows()
    X[name] = np.random.default_rng(0).permutation(5000)[:800]
    linear = LogisticRegression()
    for model in (fair(), fair(estimator=linear), WDROBoundEstimator(linear), SmoothedClassifier()):
        with pytest.raises(ValueError, match="saved row index"):
            model.fit(X, y, sensitive_features=sex)
    dropping = make_pipeline(make_column_transformer((StandardScaler(), ["debt"])), linear)
    model = fair(estimator=dropping).fit(X, y, sensitive_features=sex)
    np.testing.assert_array_equal(
        model.predict_proba(X), model.predict_proba(X.assign(**{name: 0}))
    )
    assert WDROBoundEstimator(dropping).fit(X, y).reason_ is None
    for real in (X["debt"].abs(), X.index % 7):
        assert fair(None).fit(X.assign(**{name: real}), y).n_features_in_ == 3


class Ends(nn.Module):
    def __init__(self, last, width=1):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.last = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, width)), last

    def forward(self, x):
        return self.last(self.body(x))


@pytest.mark.parametrize(
    ("module", "refused"),
    [
        (Ends(lambda z: torch.sigmoid(z.tanh()).squeeze(1)), True),
        (Ends(lambda z: 1 / (1 + torch.exp(-z))), True),
        (Ends(nn.Softmax(1), 2), True),
        (Ends(lambda z: z.log_softmax(1).exp(), 2), True),
        (Ends(nn.LogSoftmax(1), 2), False),
        (Ends(lambda z: 0.5 + z / 100), False),
        (Ends(lambda z: 8 * torch.sigmoid(z) - 4), False),
    ],
)
def test_a_module_must_return_logits(module, refused):
    X, y, _ = rows()
    model = ConstrainedNNClassifier(None, module=module, max_epochs=1, random_state=0)
    if refused:
        with pytest.raises(ValueError, match="returns probabilities"):
            model.fit(X, y)
    else:
        assert model.fit(X, y).n_iter_ == 1


@pytest.mark.parametrize("kind", [ConstrainedNNClassifier, WDROBoundEstimator])
def test_margins_and_pairwise_scores_are_not_class_scores(kind):
    X, y, sex = rows(300)
    three = y + (X["debt"] > 0.5)
    raw = XGBClassifier(objective="binary:logitraw", n_estimators=5, n_jobs=1).fit(X, y)
    pairs = SVC(decision_function_shape="ovo").fit(X, three)
    for inner, labels, cause in ((raw, y, "margins"), (pairs, three, "each pair of classes")):
        with pytest.raises(ValueError, match=cause):
            kind(estimator=FrozenEstimator(inner)).fit(X, labels, sensitive_features=sex)


def test_the_tied_votes_of_a_support_vector_machine_fall_as_they_did():
    X, _, _ = rows(600)
    y = np.random.default_rng(0).integers(4, size=600)
    inner = SVC(gamma=3).fit(X, y)
    assert (inner.decision_function(X).argmax(axis=1) != inner.predict(X)).any()
    model = fair(None, estimator=FrozenEstimator(inner)).fit(X, y)
    np.testing.assert_array_equal(model.predict(X), inner.predict(X))


@pytest.mark.parametrize("pos_label", [0, 1])
@pytest.mark.parametrize(
    "inner",
    [
        FixedThresholdClassifier(LogisticRegression(), threshold=0.2, pos_label=0),
        FixedThresholdClassifier(KNeighborsClassifier(8), threshold=0.25),  # ties are selected
        make_pipeline(
            StandardScaler(), TunedThresholdClassifierCV(LogisticRegression(), scoring="f1")
        ),
    ],
)
def test_an_incumbents_cut_off_is_kept(inner, pos_label):
    (X, y, sex), (X_new, _, _) = rows(), rows(seed=2)
    frozen = FrozenEstimator(inner.fit(*rows(seed=1)[:2]))
    model = fair(estimator=frozen, bound=0.9, pos_label=pos_label).fit(X, y, sensitive_features=sex)
    np.testing.assert_array_equal(model.predict(X_new), inner.predict(X_new))
    np.testing.assert_allclose(model.predict_proba(X_new), inner.predict_proba(X_new), atol=0.011)
    threshold = model.threshold_
    model.set_params(bound=0.05, max_epochs=20).fit(X, y, sensitive_features=sex)
    assert model.threshold_ == threshold != 0.5
    assert fairness_gap(y, model.predict(X), sensitive_features=sex) == pytest.approx(model.gap_)
    assert model.gap_ <= 0.05


def test_a_cut_off_that_cannot_be_read_is_refused_unless_another_is_set():
    X, y, sex = rows()
    inner = FixedThresholdClassifier(SVC(), threshold=0.5, response_method="decision_function")
    with pytest.raises(ValueError, match="cut-off"):
        fair(estimator=inner).fit(X, y, sensitive_features=sex)
    assert fair(estimator=inner, selection_rate=0.3).fit(X, y, sensitive_features=sex).feasible_


@pytest.mark.parametrize("convert", [lambda y: y, pd.Series.to_numpy, pd.Series.tolist])
def test_a_missing_duration_is_no_target(convert):
    X, _, _ = rows(60)
    y = pd.Series(pd.to_timedelta(np.arange(60), unit="D")).mask(X.index == 3)
    with pytest.raises(ValueError, match=r"missing .* in 1 row"):
        ConstrainedNNRegressor(None).fit(X, convert(y))


def test_a_model_that_reads_by_position_gets_the_columns_of_its_fit():
    X, y, sex = rows()
    trees, swapped = LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1), X[X.columns[::-1]]
    for inner in (
        trees,
        make_pipeline("passthrough", trees),
        VotingClassifier([("a", trees)], voting="soft"),
    ):
        frozen = FrozenEstimator(inner.fit(X, y))
        for call in (
            fair(estimator=frozen).fit,
            WDROBoundEstimator(frozen).fit,
            SmoothedClassifier(frozen).fit,
            lambda X, y, inner=inner, **groups: fairness_scorer()(inner, X, y, **groups),
            lambda X, y, inner=inner, **groups: worst_case_mix(inner, X, y, **groups),
            lambda X, y, f=frozen, **_: WDROBoundEstimator(f).fit(X.values[:, ::-1], y).predict(X),
        ):
            with pytest.raises(ValueError, match="same order"):
                call(swapped, y, sensitive_features=sex)
    by_name = make_pipeline(make_column_transformer(("passthrough", list(X))), trees).fit(X, y)
    scores = [fairness_scorer()(by_name, each, y, sensitive_features=sex) for each in (X, swapped)]
    assert scores[0] == scores[1]


@pytest.mark.parametrize("names", [["yes", "no"], ["p_yes", "p_no"], ["P(Yes)", "P(No)"]])
def test_a_frame_of_probabilities_goes_by_its_class_names(names):
    X, y, sex = rows()
    p, labels = LogisticRegression().fit(X, y).predict_proba(X)[:, 1], np.array(["no", "yes"])[y]
    asked = {"sensitive_features": sex, "constraint": "loss_parity"}
    frame = pd.DataFrame(np.c_[p, 1 - p], columns=names)
    losses = [log_loss(y[sex == each], p[sex == each]) for each in "fm"]
    assert fairness_gap(labels, labels, y_proba=frame, **asked) == pytest.approx(np.ptp(losses))
    with pytest.raises(ValueError, match="y_proba has the columns"):
        fairness_gap(labels, labels, y_proba=frame.set_axis([names[0], "other"], axis=1), **asked)


@pytest.mark.parametrize(
    "constraint", ["equalized_odds", "disparate_impact", ["error_parity", "equal_opportunity"]]
)
def test_a_worst_case_follows_the_models_criterion_and_a_scorer_asks(constraint):
    X, y, sex = rows()
    model = fair(constraint, 0.9, pos_label=0).fit(X, y, sensitive_features=sex)
    robust = WDROBoundEstimator(FrozenEstimator(model)).fit(X, y)
    for found in (
        robust.certify(X, y, radius=0, sensitive_features=sex),
        worst_case_mix(model, X, y, ratio=1, sensitive_features=sex),
    ):
        assert found.gap.upper == pytest.approx(np.max(model.gap_))
        assert all(name in found.gap.name for name in np.atleast_1d(constraint))
    with pytest.raises(ValueError, match="has no constraint"):
        fairness_scorer()(model, X, y, sensitive_features=sex)


def test_too_few_rows_for_a_gap_are_refused_only_if_it_was_asked_for():
    X, y, sex = rows()
    X["sex"] = sex
    model = fair("equal_opportunity", 0.9, sensitive_columns="sex").fit(X, y)
    X, y = X[:40], y[:40]
    robust = WDROBoundEstimator(FrozenEstimator(model)).fit(X, y)
    found = robust.certify(X, y)
    assert found.gap is None and "own gap is left out" in repr(found)
    assert found.error.upper == robust.certify(X, y, constraint=None).error.upper
    with pytest.raises(ValueError, match="no two groups"):
        robust.certify(X, y, constraint="equal_opportunity")
    found = worst_case_mix(model, X, y, confidence=0.9)
    assert found.gap is None and "own gap is left out" in repr(found)
    plain = worst_case_mix(model, X, y, confidence=0.9, constraint=None)
    assert found.error.upper == plain.error.upper
    with pytest.raises(ValueError, match="no two groups"):
        worst_case_mix(model, X, y, constraint="equal_opportunity")


def test_a_criterion_without_a_worst_case_is_refused_if_its_gap_was_asked_for():
    X, y, sex = rows()
    X["sex"] = sex
    model = fair("wasserstein", 0.9, sensitive_columns="sex").fit(X, y)
    robust = WDROBoundEstimator(FrozenEstimator(model)).fit(X, y)
    for bound in (robust.certify, lambda X, y, **groups: worst_case_mix(model, X, y, **groups)):
        assert (found := bound(X, y)).gap is None and "own gap is left out" in repr(found)
        with pytest.raises(ValueError, match="constraint='wasserstein'"):
            bound(X, y, sensitive_features=sex)
