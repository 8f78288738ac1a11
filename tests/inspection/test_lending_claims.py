"""A guarantee names its comparison, and every other comparison loses it."""

import copy

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from skfairdro import ConstrainedNNClassifier, WDROBoundEstimator, audit

pytestmark = pytest.mark.filterwarnings("ignore")
QUICK = {"hidden_layer_sizes": (), "max_epochs": 10, "learning_rate": 0.1, "random_state": 0}
QUICK |= {"module": "mlp"}
BOUNDS = {"bound": {"sex": 0.05, "age": 0.1}, "reference_group": {"age": "young"}, "pos_label": 1}


def draw(n, seed=0, share_of_women=0.5):
    rng = np.random.default_rng(seed)
    people = pd.DataFrame(
        {
            "sex": np.where(rng.random(n) < share_of_women, "f", "m"),
            "age": rng.choice(["young", "old"], n),
            "band": rng.choice(["low", "high"], n),
        }
    )
    X = pd.DataFrame(rng.normal(size=(n, 3)), columns=list("abc"))
    X = X.assign(a=X.a + (people.sex == "m"), b=X.b + 1.5 * (people.age == "old"))
    return X, 1 * (X.sum(axis=1) + rng.normal(size=n) > 1), people


def claim(model, X, groups=None, **options):
    report = audit(model, X, sensitive_features=groups, **options)
    text = " ".join(report.findings + report.guarantee_notes)
    assert ("No fairness guarantee" in text.replace("no fairness", "No fairness")) == (
        report.guarantee == "none"
    )
    return report.guarantee, text


@pytest.fixture(scope="module")
def rows():
    return draw(1500)


@pytest.fixture(scope="module")
def by_attribute(rows):
    X, y, people = rows
    model = ConstrainedNNClassifier(**BOUNDS, **QUICK)
    return model.fit(X, y, sensitive_features=people[["sex", "age"]])


def test_the_audit_follows_the_models_bounds_and_reference(rows, by_attribute):
    X, _, people = rows
    report = audit(by_attribute, X, sensitive_features=people[["age", "sex"]])
    gaps = report.gaps.xs("demographic_parity", level=1)
    text = " ".join(report.findings + report.guarantee_notes)
    assert report.guarantee == "training rows"
    assert gaps.bound.to_dict() == BOUNDS["bound"]
    assert gaps.gap["sex"] == by_attribute.gap_["sex"] <= 0.05
    assert gaps.gap["age"] == by_attribute.gap_["age"] == 0
    assert gaps.one_sided.to_dict() == {"age": True, "sex": False}
    assert np.ptp(report.groups.selection_rate["age"]) > 0.2 and "fails" not in text
    assert "“age”, counting only where a group gets the favourable outcome less often" in text
    assert "may be better off than “young” by any amount" in text
    assert "same attribute" not in text  # the training rows prove it


def test_one_bounded_attribute_keeps_its_claim_and_no_other_has_one(rows, by_attribute):
    X, _, people = rows
    new_X, _, new = draw(1500, seed=1)
    for X_, each in [(X, people), (new_X, new)]:
        for kept in (each.sex, each.age, each.age.to_numpy(), each[["age", "sex"]].to_numpy()):
            assert claim(by_attribute, X_, kept)[0] == "training rows"
        for lost in (each.band, each.sex + each.age, each.sex.rename("age"), each.age.rename("x")):
            assert claim(by_attribute, X_, lost)[0] == "none"
        assert claim(by_attribute, X_, each[["sex", "age"]], by_attribute=False)[0] == "none"
    scope, text = claim(by_attribute, X, people)
    assert scope == "none" and text.count("Guaranteed") == 2 and "By “band”: no fairness" in text
    swapped = people.age.map({"young": "old", "old": "young"})
    assert claim(by_attribute, X, swapped)[0] == claim(by_attribute, new_X, swapped)[0] == "none"
    swapped = new.age.map({"young": "old", "old": "young"})
    assert claim(by_attribute, new_X, swapped)[0] == "none"


def test_another_reference_outcome_or_stratum_withdraws_the_claim(rows, by_attribute):
    X, _, people = rows
    for options in (
        {"reference_group": "old"},
        {"reference_group": {"age": "old"}},
        {"reference_group": {"age": None}},
        {"pos_label": 0},
        {"control_features": people.band},
    ):
        scope, text = claim(by_attribute, X, people.age, **options)
        assert scope == "none" and "the model's bound of" not in text
    assert claim(by_attribute, X, people.age, reference_group="young")[0] == "training rows"
    for options in ({"reference_group": "f"}, {"pos_label": 0}):  # a two-sided bound covers these
        assert claim(by_attribute, X, people.sex, **options)[0] == "training rows"
    for change in (
        {"reference_group": {"age": "old"}},
        {"reference_group": None},
        {"bound": {"sex": 0.01, "age": 0.1}},
        {"bound": 0.05},
    ):
        assert claim(copy.copy(by_attribute).set_params(**change), X, people.sex)[0] == "none"


def test_a_crossed_bound_is_not_claimed_by_attribute(rows):
    X, y, people = rows
    both = people[["sex", "age"]]
    model = ConstrainedNNClassifier(bound=0.2, **QUICK).fit(X, y, sensitive_features=both)
    assert claim(model, X, both)[0] == "training rows"
    assert claim(model, X, both, by_attribute=True)[0] == "none"
    assert claim(model, X, both.age, control_features=both.sex)[0] == "none"
    assert claim(model, X, both, subgroup_depth=2)[0] == "none"
    model.set_params(subgroup_depth=1).fit(X, y, sensitive_features=both)
    assert claim(model, X, both, subgroup_depth=1)[0] == "training rows"
    assert "another comparison" in claim(model, X, both, subgroup_depth=2)[1]
    report = audit(model, X, sensitive_features=both, reference_group=("f", None), pos_label=1)
    assert report.guarantee == "training rows" and report.groups.impact_ratio.iloc[0] == 1
    assert claim(model, X, both, reference_group={"sex": "m"}, pos_label=1)[0] == "none"


def test_a_missed_bound_withdraws_the_claim_on_every_attribute(rows):
    X, y, people = rows
    both, bound = people[["sex", "age"]], {"sex": 0.9, "age": 0.001}
    for options, reason in [({"repair": False}, "another"), ({"confidence": 0.9}, "confirmed")]:
        model = ConstrainedNNClassifier(bound=bound, **options, **QUICK)
        assert not model.fit(X, y, sensitive_features=both).feasible_
        assert claim(model, X, both)[0] == claim(model, X, both.age)[0] == "none"
        scope, text = claim(model, X, both.sex)
        assert scope == "none" and reason in text.partition("No fairness guarantee")[2]


def test_the_models_own_columns_prove_each_attribute(rows):
    X, y, people = rows
    model = ConstrainedNNClassifier(sensitive_columns=list(people), **BOUNDS, **QUICK)
    model.fit(X.join(people), y)
    new_X, _, new = draw(600, seed=1)
    scope, text = claim(model, new_X.join(new))
    assert scope == "training rows" and "same attribute" not in text and "band" not in text
    shuffled = new.sex.sample(frac=1, random_state=0).set_axis(new.index)
    assert "in another way" in claim(model, new_X.join(new), shuffled)[1]


def test_a_bound_within_strata_is_claimed_for_those_strata_alone(rows):
    X, y, people = rows
    sex, band = people.sex, people.band
    model = ConstrainedNNClassifier(bound=0.08, **QUICK)
    model.fit(X, y, sensitive_features=sex, control_features=band)
    scope, text = claim(model, X, sex, control_features=band, bound=0.5)
    assert scope == "training rows" and "“sex” within each stratum of “band”" in text
    assert f"gap was {model.gap_:.4f}" in text and "strata are defined" not in text
    assert "no control_features" in claim(model, X, sex)[1]
    assert claim(model, X, people[["band", "sex"]])[0] == "none"
    assert claim(model, X, band, control_features=sex)[0] == "none"
    other = pd.Series(np.where(X.c > 0, "low", "high"), name="band")
    for strata in (other, band.rename("x"), band.mask(X.c > 1, "top"), people[["band", "age"]]):
        assert claim(model, X, sex, control_features=strata)[0] == "none"
    X, _, new = draw(1500, seed=1)
    scope, text = claim(model, X, new.sex, control_features=new.band)
    assert scope == "training rows" and "strata are defined as in the fit" in text
    other = pd.Series(np.where(X.c > 0, "low", "high"), name="band")
    assert claim(model, X, new.sex, control_features=other)[0] == "none"


def test_probabilities_never_give_a_guarantee(rows, by_attribute):
    X, y, people = rows
    woman = (people.sex == "f") * 0.6 + np.random.default_rng(0).random(len(X)) * 0.4
    proba = pd.DataFrame({"f": woman, "m": 1 - woman})
    model = ConstrainedNNClassifier(**QUICK).fit(X, y, sensitive_proba=proba)
    assert model.feasible_
    report = audit(model, X, sensitive_proba=proba)
    assert report.guarantee == "none"
    assert report.gaps.gap["demographic_parity"] == pytest.approx(model.gap_)
    scope, text = claim(model, X, people.sex)
    assert scope == "none" and "kept on estimates" in text
    assert claim(by_attribute, X, sensitive_proba=proba)[0] == "none"


@pytest.mark.parametrize("bound", [0.2, {"sex": 0.2}])
def test_a_test_on_x_val_is_claimed_for_its_population(rows, bound):
    X, y, people = rows
    (X_val, _, val), (X_new, _, new) = (draw(2000, seed, share_of_women=0.2) for seed in (1, 2))
    model = ConstrainedNNClassifier(bound=bound, confidence=0.9, **QUICK)
    model.fit(X, y, sensitive_features=people.sex, X_val=X_val, sensitive_features_val=val.sex)
    scope, text = claim(model, X_new, new.sex)
    assert scope == "population" and "population that the fit's validation rows were drawn" in text
    scope, text = claim(model, X_val, val.sex)
    assert scope == "population" and "same attribute" not in text
    assert claim(model, X, people.sex)[0] == "none"
    assert claim(model, X_val, val.sex[::-1].set_axis(val.index))[0] == "none"


def test_x_val_behind_a_pipeline_gives_no_claim(rows):
    X, y, people = rows
    X_val, _, val = draw(2000, seed=1)
    model = ConstrainedNNClassifier(bound=0.2, confidence=0.9, **QUICK)
    pipeline = Pipeline([("shift", FunctionTransformer(lambda X: X + 1)), ("net", model)])
    given = {"sensitive_features": people.sex, "X_val": X_val, "sensitive_features_val": val.sex}
    pipeline.fit(X, y, **{f"net__{name}": value for name, value in given.items()})
    scope, text = claim(pipeline, X_val, val.sex)
    assert model.feasible_ and scope == "none" and "validation rows may not have gone" in text


def test_a_frozen_estimator_is_assumed_not_to_have_seen_x_val(rows):
    X, y, people = rows
    X_val, _, val = draw(2000, seed=1)
    incumbent = LogisticRegression().fit(X, y)
    model = ConstrainedNNClassifier(
        bound=0.2, estimator=FrozenEstimator(incumbent), confidence=0.9, **QUICK
    )
    model.fit(X, y, sensitive_features=people.sex, X_val=X_val, sensitive_features_val=val.sex)
    scope, text = claim(model, X_val, val.sex)
    assert scope == "population" and "frozen estimator never saw the fit's validation rows" in text


def test_a_cross_fitted_estimator_shows_its_gap_and_needs_its_own_to_hold(rows):
    X, y, people = rows
    both = people[["sex", "age"]]
    model = ConstrainedNNClassifier(estimator=LogisticRegression(), cv=2, **BOUNDS, **QUICK)
    report = audit(model.fit(X, y, sensitive_features=both), X, sensitive_features=both)
    assert report.guarantee == "training rows"
    assert report.gaps.cross_fitted_gap["sex"].dropna().item() == model.cross_fitted_gap_["sex"]
    forest = RandomForestClassifier(10, bootstrap=False)
    model.set_params(estimator=forest).fit(X, y, sensitive_features=both)
    assert not model.feasible_ and model.cross_fitted_gap_["sex"] <= 0.05 < model.gap_["sex"]
    new_X, _, new = draw(1500, seed=1)
    for given in [(X, both), (X, both.age), (new_X, new.sex)]:
        assert claim(model, *given)[0] == "none"
    estimates = audit(model, X, sensitive_features=both).gaps.cross_fitted_gap
    assert estimates["sex"].dropna().item() == model.cross_fitted_gap_["sex"]


def test_flips_and_shift_ask_the_whole_model(rows):
    X, y, people = (part[:300] for part in rows)
    X = X.assign(is_f=1.0 * (people.sex == "f"))
    incumbent = FrozenEstimator(LogisticRegression().fit(X, y | (X.is_f == 0) & (X.c > 0)))
    model = ConstrainedNNClassifier(bound=0.9, estimator=incumbent, **QUICK)
    model.fit(X, y, sensitive_features=people.sex)  # the correction stays at zero
    report = audit(model, X, y, sensitive_features=people.sex)
    flipped = incumbent.predict(X) != incumbent.predict(X.assign(is_f=1 - X.is_f))
    assert report.flips.flipped["sex"] == flipped.sum() > 0 and report.scorecard is None
    ball = {"radius": 0.05, "feature_scale": {"a": 1.0}}
    wrapper = WDROBoundEstimator(FrozenEstimator(model), **ball).fit(X, y)
    shift = audit(wrapper, X, y, sensitive_features=people.sex, max_certified_rows=300).shift
    exact = WDROBoundEstimator(incumbent, **ball).fit(X, y).certify(X, y).error
    found = shift.loc["error_rate", 0.05]
    assert found.empirical == pytest.approx(exact.empirical) and found.upper >= exact.lower


class Memoriser(ClassifierMixin, BaseEstimator):
    """Decides its training rows by ``c``, which is fair, and all others by ``a``."""

    def fit(self, X, y):
        self.classes_, self.seen_ = np.unique(y), X["c"].to_numpy()
        return self

    def predict_proba(self, X):
        second = expit(3 * np.where(np.isin(X["c"], self.seen_), X["c"], X["a"]))
        return np.column_stack([1 - second, second])

    def predict(self, X):
        return self.predict_proba(X).argmax(axis=1)


def test_an_estimate_above_the_bound_leaves_the_claim_on_the_training_rows(rows):
    X, y, people = rows
    model = ConstrainedNNClassifier(bound=0.1, estimator=Memoriser(), max_epochs=0, repair=False)
    model.fit(X, y, sensitive_features=people.sex)
    assert model.gap_ < 0.1 < model.cross_fitted_gap_ and not model.feasible_
    report = audit(model, X, sensitive_features=people.sex)
    assert report.guarantee == "training rows"
    for text in map(" ".join, (report.guarantee_summary, report.guarantee_notes)):
        assert "feasible_ is False" in text and f"{model.cross_fitted_gap_:.4f}" not in text
    estimates = report.gaps["cross_fitted_gap"].dropna()
    assert estimates.to_dict() == {"demographic_parity": model.cross_fitted_gap_}
    assert "fit's estimate" in str(report)
    assert "cross_fitted_gap" not in audit(model, X, sensitive_features=people.age).gaps


@pytest.mark.parametrize("attributes", [["sex"], ["sex", "age"]])
def test_a_group_of_the_validation_rows_alone_is_claimed_only_for_one_attribute(attributes):
    rng = np.random.default_rng(0)

    def draw(sexes):
        X = rng.normal(size=(1500, 2))
        people = {"sex": rng.choice(sexes, 1500), "age": rng.choice(["old", "young"], 1500)}
        return X, X[:, 0] > 0, pd.DataFrame(people)[attributes]

    (X, y, trained), (X_val, y_val, held) = draw(["f", "m"]), draw(["f", "m", "x"])
    model = ConstrainedNNClassifier(bound=dict.fromkeys(attributes, 0.3), confidence=0.9, **QUICK)
    held_out = {"X_val": X_val, "y_val": y_val, "sensitive_features_val": held}
    model.fit(X, y, sensitive_features=trained, **held_out)
    X, _, new = draw(["f", "m", "x"])
    report = audit(model, X, sensitive_features=new)
    assert report.guarantee == "population"
    assert ("does not fully cover x" in " ".join(report.guarantee_notes)) == (len(attributes) > 1)
    assert ("too few rows" in " ".join(report.guarantee_summary)) == (len(attributes) > 1)
