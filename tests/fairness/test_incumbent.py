import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import skops.io
from lightgbm import LGBMClassifier
from scipy import sparse
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.multiclass import OutputCodeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from torch import nn

from skfairdro import ConstrainedNNClassifier
from skfairdro._models.stack import describe
from skfairdro.inspection import CurvesDisplay, reason_codes, scorecard
from skfairdro.metrics import fairness_gap


def rows(n=1500, seed=0):
    rng = np.random.default_rng(seed)
    group = rng.integers(2, size=n)
    X = pd.DataFrame(rng.normal(size=(n, 3)), columns=["a", "b", "c"])
    X["a"] += group - 0.5
    return X, (X["a"] + 2 * X["b"] + rng.logistic(size=n) > 0).to_numpy().astype(int), group


def fair(estimator, **settings):
    quick = {"bound": 0.03, "cv": 3, "max_epochs": 8, "random_state": 0}
    return ConstrainedNNClassifier(estimator=estimator, **quick | settings)


def frozen(estimator=None):
    estimator = LogisticRegression() if estimator is None else estimator
    return FrozenEstimator(estimator.fit(*rows(seed=9)[:2]))


def spread(predicted, group):
    return np.ptp(pd.Series(predicted).groupby(np.asarray(group)).mean())


def xgboost():
    return pytest.importorskip("xgboost").XGBClassifier(
        n_estimators=20, max_depth=2, enable_categorical=True, n_jobs=1
    )


def catboost():
    return pytest.importorskip("catboost").CatBoostClassifier(
        20, depth=3, cat_features=["job"], verbose=0, allow_writing_files=False, thread_count=1
    )


def pipeline():
    columns = make_column_transformer((OneHotEncoder(), ["job"]), remainder=StandardScaler())
    return make_pipeline(columns, LinearSVC())


LIBRARIES = {
    "scikit-learn": lambda: HistGradientBoostingClassifier(max_iter=20, max_depth=2),
    "LightGBM": lambda: LGBMClassifier(n_estimators=20, num_leaves=4, verbose=-1, n_jobs=1),
    "XGBoost": xgboost,
    "CatBoost": catboost,
    "Pipeline of margins": pipeline,
}


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.filterwarnings("error")
def test_the_bound_is_met_around_each_library(people, library, freeze):
    X, y, group = people
    X = X.astype({"job": "category"})
    own = LIBRARIES[library]().fit(X, y)
    assert spread(own.predict(X), group) > 0.15
    model = fair(FrozenEstimator(own) if freeze else LIBRARIES[library](), bound=0.1)
    predicted = model.fit(X, y, sensitive_features=group).predict(X)
    assert model.feasible_ and model.gap_ == pytest.approx(spread(predicted, group))
    assert model.gap_ <= 0.1 and np.mean(predicted == y) > 0.65
    assert model.cross_fitted_gap_ <= 0.1
    assert model.estimator_ is not own
    assert not freeze or (model.estimator_.predict(X) == own.predict(X)).all()
    assert describe(model).result.incumbent == ("frozen" if freeze else "fitted")


@pytest.mark.parametrize("module", ["curves", "mlp", "resnet", "transformer"])
def test_no_decision_changes_if_the_estimator_meets_the_bound(module):
    (X, y, group), new = rows(), rows(5000, seed=1)[0]
    tied = RandomForestClassifier(4, min_samples_leaf=30, random_state=0)
    for own in (frozen(RandomForestClassifier(4, random_state=0)), frozen(LinearSVC()), tied):
        model = fair(own, bound=0.5, module=module).fit(X, y, sensitive_features=group)
        assert model.feasible_
        assert np.array_equal(model.predict(new), clone(own).fit(X, y).predict(new))


def test_the_estimators_probabilities_are_kept_too():
    X, y, group = rows()
    model = fair(own := frozen(), bound=0.5).fit(X, y, sensitive_features=group)
    assert model.predict_proba(X) == pytest.approx(own.predict_proba(X), abs=1e-5)


def test_the_cross_fitted_gap_is_that_of_out_of_fold_predictions():
    X, y, group = rows()
    tree, cv = DecisionTreeClassifier(random_state=0), KFold(4)
    model = fair(tree, bound=0.5, cv=cv).fit(X, y, sensitive_features=group)
    assert model.gap_ == pytest.approx(spread(y, group))
    unseen = spread(cross_val_predict(tree, X, y, cv=cv), group)
    assert model.cross_fitted_gap_ == pytest.approx(unseen) and abs(unseen - model.gap_) > 0.005


class Memoriser(ClassifierMixin, BaseEstimator):
    """Decides its training rows by column ``known``, and all others by column ``new``."""

    def __init__(self, known="c", new="a"):
        self.known, self.new = known, new

    def fit(self, X, y):
        self.classes_, self.seen_ = np.unique(y), X["c"].to_numpy()
        return self

    def predict_proba(self, X):
        second = expit(3 * np.where(np.isin(X["c"], self.seen_), X[self.known], X[self.new]))
        return np.column_stack([1 - second, second])

    def predict(self, X):
        return self.predict_proba(X).argmax(axis=1)


def test_a_gap_that_is_met_only_on_remembered_rows_is_not_feasible():
    X, y, group = rows()
    model = fair(Memoriser(known="b"), bound=0.1, max_epochs=0, repair=False)
    with pytest.warns(ConvergenceWarning, match="scored as unseen .* misses bound=0.1"):
        model.fit(X, y, sensitive_features=group)
    assert model.gap_ < 0.1 < 0.3 < model.cross_fitted_gap_ and not model.feasible_


def test_around_a_fully_grown_forest_new_rows_get_the_bound_and_feasible_is_truthful():
    (X, y, group), (new, _, new_group) = rows(3000), rows(20_000, seed=1)
    y = np.where(np.random.default_rng(2).random(len(y)) < 0.3, group, np.sin(5 * X["b"]) > 0)
    with pytest.warns(ConvergenceWarning, match="met on rows scored as unseen.*FrozenEstimator"):
        model = fair(RandomForestClassifier(25)).fit(X, y, sensitive_features=group)
    assert model.gap_ == pytest.approx(spread(model.predict(X), group))
    assert model.cross_fitted_gap_ <= 0.03 < model.gap_ and not model.feasible_
    assert spread(model.predict(new), new_group) < 0.03 + 2 * np.sqrt(1 / 3000 + 1 / 20_000)


def test_a_frozen_estimators_own_training_rows_are_refused():
    X, y, group = rows()
    forest = FrozenEstimator(RandomForestClassifier(20, random_state=0).fit(X, y))
    with pytest.raises(ValueError, match="look like the training rows of estimator"):
        fair(forest, bound=0.5).fit(X, y, sensitive_features=group)


@pytest.mark.parametrize(
    ("settings", "n_classes"),
    [
        *(({"constraint": name}, 2) for name in ("equal_opportunity", "predictive_equality")),
        ({"constraint": "equalized_odds", "margin": None}, 2),
        ({"constraint": "equalized_odds", "bound": 0.07}, 2),
        ({"constraint": "error_parity", "bound": 0.002, "margin": None}, 2),
        ({"constraint": "predictive_parity", "bound": 0.01, "margin": None}, 2),
        ({"constraint": "disparate_impact", "bound": 0.1, "pos_label": 1}, 2),
        ({"constraint": "loss_parity", "bound": 0.004, "margin": None}, 2),
        ({"constraint": "wasserstein", "margin": None}, 2),
        ({"constraint": "wasserstein", "bound": 0.06}, 2),
        ({"threshold": 0.7, "pos_label": 0}, 2),
        ({"module": "mlp", "hidden_layer_sizes": ()}, 2),
        ({"solver": "alm"}, 2),
        ({"solver": "ghost", "max_epochs": 1}, 2),
        ({}, 3),
    ],
    ids=str,
)
def test_every_criterion_is_met(settings, n_classes):
    X, y, group = rows()
    y = y + (X["a"] + X["c"] > 1) * (n_classes - 2)
    X = X.assign(b=X["b"] + group * np.random.default_rng(3).normal(size=len(y)))
    model = fair(LogisticRegression(), **settings).fit(X, y, sensitive_features=group)
    given = {"sensitive_features": group, "pos_label": settings.get("pos_label")}
    given["constraint"] = settings.get("constraint", "demographic_parity")
    own, gap = (
        fairness_gap(y, each.predict(X), y_proba=each.predict_proba(X), **given)
        for each in (model.estimator_, model)
    )
    assert model.feasible_ and model.gap_ == pytest.approx(gap)
    assert max(gap, model.cross_fitted_gap_) <= model.bound < own


@pytest.mark.parametrize(("margin", "within"), [("auto", 0.015), (None, 1e-3)])
def test_a_selection_rate_is_kept(margin, within):
    """By default the cut is placed on out-of-fold scores, which differ a little from these."""
    X, y, group = rows()
    model = fair(LogisticRegression(), selection_rate=0.2, bound=0.05, margin=margin)
    model.fit(X, y, sensitive_features=group)
    assert model.feasible_ and model.predict(X).mean() == pytest.approx(0.2, abs=within)


def test_each_attribute_has_both_gaps():
    X, y, group = rows()
    groups = pd.DataFrame({"sex": group, "age": X["b"] + X["c"] > 0})
    model = fair(LogisticRegression(), bound={"sex": 0.03, "age": 0.3})
    model.fit(X, y, sensitive_features=groups)
    assert model.feasible_ and (model.cross_fitted_gap_ <= pd.Series(model.bound)).all()
    for name, part in describe(model).result.parts.items():
        assert part.gap == pytest.approx(spread(model.predict(X), groups[name]))
        assert (part.incumbent, part.cross_fitted_gap) == ("fitted", model.cross_fitted_gap_[name])


def test_groups_may_be_probabilities():
    X, y, group = rows(3000)
    second = expit(2 * (2 * group - 1 + np.random.default_rng(1).normal(size=len(y))))
    proba = pd.DataFrame({"first": 1 - second, "second": second})
    model = fair(LogisticRegression()).fit(X, y, sensitive_proba=proba)
    slope = np.polyfit(second, model.predict(X), 1)[0]
    assert model.feasible_ and model.gap_ == pytest.approx(abs(slope))
    assert spread(model.predict(X), group) < 0.07 < spread(model.estimator_.predict(X), group)


@pytest.mark.parametrize("container", ["pandas", "polars", "array", "sparse"])
def test_sensitive_columns_are_withheld_from_the_estimator(container):
    X, y, group = rows()
    make = {"pandas": pd.DataFrame, "polars": pl.from_pandas, "array": np.array}.get(
        container, lambda frame: sparse.csr_array(frame.to_numpy())
    )
    column = "sex" if container in ("pandas", "polars") else 3
    model = fair(LogisticRegression(), sensitive_columns=column).fit(make(X.assign(sex=group)), y)
    assert model.feasible_ and model.estimator_.n_features_in_ == 3
    expected = model.predict(make(X.assign(sex=group)))
    assert model.gap_ == pytest.approx(spread(expected, group))
    for other in (X, X.assign(sex=1 - group)):
        assert np.array_equal(model.predict(make(other)), expected)


def test_a_frozen_estimator_that_reads_a_sensitive_column_is_refused():
    X, y, group = rows()
    X = X.assign(sex=group)
    with pytest.raises(ValueError, match="sensitive_columns withholds 'sex'"):
        fair(FrozenEstimator(LogisticRegression().fit(X, y)), sensitive_columns="sex").fit(X, y)


def test_weights_and_labels_reach_the_estimator():
    X, y, group = rows()
    labels, weight = np.array(["no", "yes"])[y], 1 + 4.0 * y
    model = fair(LogisticRegression(), pos_label="yes").fit(X, labels, weight, group)
    assert model.estimator_.coef_ == pytest.approx(LogisticRegression().fit(X, y, weight).coef_)
    rates = [np.average(model.predict(X) == "yes", weights=weight * (group == g)) for g in (0, 1)]
    assert model.feasible_ and model.gap_ == pytest.approx(np.ptp(rates))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_under_confidence_the_estimator_never_sees_the_tested_rows():
    X, y, group = rows()
    model = fair(Memoriser("b", "b"), confidence=0.9, bound=0.3, repair=False)
    tested = ~np.isin(X["c"], model.fit(X, y, sensitive_features=group).estimator_.seen_)
    assert tested.mean() == 0.5
    model.set_params(estimator=LogisticRegression()).fit(X, y, sensitive_features=group)
    other = X.mask(np.tile(tested[:, None], 3), -X), np.where(tested, 1 - y, y)
    again = clone(model).fit(*other, sensitive_features=group)
    assert model.feasible_ and np.array_equal(again.predict_proba(X), model.predict_proba(X))
    model.set_params(repair=True, bound=0.15).fit(X, y, sensitive_features=group)
    assert model.feasible_ and max(model.cross_fitted_gap_, model.gap_upper_bound_) <= 0.15


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_confidence_is_not_fooled_by_an_estimator_that_is_fair_only_on_rows_it_knows():
    X, y, group = rows()
    model = fair(Memoriser(), confidence=0.9, bound=0.25, max_epochs=0, repair=False)
    with pytest.warns(ConvergenceWarning, match="not certified"):
        model.fit(X, y, sensitive_features=group)
    assert model.gap_ < 0.25 < model.gap_upper_bound_ and not model.feasible_


@pytest.mark.parametrize("inside", [False, True], ids=["alone", "in a Pipeline"])
def test_confidence_around_a_frozen_estimator_needs_x_val(inside):
    (X, y, group), (X_val, _, group_val) = rows(), rows(4000, seed=1)
    model = fair(make_pipeline(frozen()) if inside else frozen(), confidence=0.9, bound=0.1)
    with pytest.raises(ValueError, match="frozen estimator without X_val"):
        model.fit(X, y, sensitive_features=group)
    model.fit(X, y, sensitive_features=group, X_val=X_val, sensitive_features_val=group_val)
    result = describe(model).result
    assert model.feasible_ and result.incumbent == "frozen"
    assert result.validation.gap == pytest.approx(spread(model.predict(X_val), group_val))


def test_x_val_affects_nothing_but_the_test():
    X, y, group = rows()
    models = [
        fair(LogisticRegression(), confidence=0.9, bound=0.15, repair=False).fit(
            X, y, sensitive_features=group, X_val=val[0], sensitive_features_val=val[2]
        )
        for val in (rows(2000, seed=1), rows(3000, seed=2))
    ]
    assert np.array_equal(*(model.predict_proba(X) for model in models))
    assert models[0].estimator_.coef_ == pytest.approx(LogisticRegression().fit(X, y).coef_)


@pytest.mark.parametrize("freeze", [False, True])
def test_enforce_bound_repairs_on_new_rows_without_labels(freeze):
    (X, y, group), (new, _, new_group) = rows(), rows(seed=1)
    model = fair(frozen() if freeze else LogisticRegression(), bound=0.5)
    model.fit(X, y, sensitive_features=group).set_params(bound=0.02)
    model.enforce_bound(new, sensitive_features=new_group)
    assert model.feasible_ and model.cross_fitted_gap_ is None
    assert model.gap_ == pytest.approx(spread(model.predict(new), new_group))
    if not freeze:
        with pytest.raises(ValueError, match="rows on which estimator was fitted"):
            model.enforce_bound(X[::-1], sensitive_features=group[::-1])


def test_a_frozen_estimator_is_corrected_from_a_stream():
    model = fair(frozen())
    for seed in range(25):
        X, y, group = rows(1000, seed + 10)
        model.partial_fit(X, y, sensitive_features=group)
    X, y, group = rows(5000)
    assert spread(model.predict(X), group) < 0.1 < 0.15 < spread(frozen().predict(X), group)
    model.set_params(estimator=frozen(LinearSVC()))
    with pytest.raises(ValueError, match="estimator has changed"):
        model.partial_fit(X, y, sensitive_features=group)


@pytest.mark.parametrize("library", [pickle, skops.io], ids=["pickle", "skops"])
@pytest.mark.parametrize("freeze", [False, True])
def test_a_saved_model_decides_the_same_and_keeps_its_verdict(people, library, freeze):
    X, y, group = people
    X = X.astype({"job": "category"})
    model = fair(FrozenEstimator(pipeline().fit(X, y)) if freeze else pipeline())
    data = library.dumps(model.fit(X, y, sensitive_features=group))
    trust = {} if library is pickle else {"trusted": skops.io.get_untrusted_types(data=data)}
    reopened = library.loads(data, **trust)
    assert np.array_equal(reopened.predict_proba(X), model.predict_proba(X))
    assert reopened.cross_fitted_gap_ == model.cross_fitted_gap_
    assert describe(reopened).net.fingerprint() == describe(model).result.fingerprint


def test_reasons_cover_the_estimator_as_well_as_the_correction():
    X, y, group = rows()
    model = fair(own := frozen(), bound=0.5).fit(X, y, sensitive_features=group)
    declined = X[model.predict(X) == 0][:20]
    ours, theirs = (
        reason_codes(each, declined, reference=X[:50], pos_label=1)
        for each in (model, own.estimator)
    )
    pd.testing.assert_frame_equal(ours, theirs, atol=1e-3)


@pytest.mark.parametrize(
    "user", [scorecard, lambda model: CurvesDisplay.from_estimator(model, rows()[0])]
)
def test_what_reads_only_the_net_is_refused(user):
    X, y, group = rows()
    model = fair(frozen(), bound=0.5, module="curves", hidden_layer_sizes=())
    with pytest.raises(TypeError, match="estimator=LogisticRegression: its net is only a corr"):
        user(model.fit(X, y, sensitive_features=group))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"estimator": OutputCodeClassifier(LinearSVC())}, "neither predict_proba nor decision_f"),
        ({"estimator": LinearRegression()}, "estimator must be .* classifier"),
        ({"estimator": LogisticRegression}, "estimator must be .* an instance"),
        ({"class_weight": "balanced"}, "estimator cannot be combined with class_weight"),
        ({"module": nn.Linear(4, 1)}, "estimator cannot be combined with your own module"),
        ({"warm_start": True}, "estimator cannot be combined with warm_start=True"),
        ({"cv": 1}, "cv must be"),
        ({"cv": [(np.arange(100), np.arange(100, 200))]}, "in exactly one test part"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_bad_settings_are_named(settings, message):
    X, y, group = rows(200)
    with pytest.raises(ValueError, match=message):
        fair(LogisticRegression()).set_params(**settings).fit(X, y, sensitive_features=group)


def test_an_estimator_must_be_fitted_to_be_frozen_and_frozen_to_stream():
    X, y, group = rows(200)
    with pytest.raises(NotFittedError):
        fair(FrozenEstimator(LogisticRegression())).fit(X, y, sensitive_features=group)
    with pytest.raises(ValueError, match="estimator cannot be combined with partial_fit"):
        fair(LogisticRegression()).partial_fit(X, y, sensitive_features=group)
