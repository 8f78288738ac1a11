import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OrdinalEncoder, StandardScaler, TargetEncoder

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator, audit

pytestmark = pytest.mark.filterwarnings("ignore")
SCALER = StandardScaler().fit(pd.DataFrame({"a": [0, 2], "b": [0, 2]}))


def claim(model, X, groups):
    report = audit(model, X, sensitive_features=groups, max_certified_rows=0)
    text = " ".join(report.guarantee_notes)
    assert ("Guaranteed" in text) == (report.guarantee != "none")
    return report.guarantee, text


def test_a_training_bound_is_not_claimed_for_new_people(people, quick):
    X, y, sex = people
    model = ConstrainedNNClassifier(**quick).fit(X, y, sensitive_features=sex)
    scope, text = claim(model, X, sex)
    assert scope == "training rows"
    assert "no guarantee for new people" in text
    assert claim(model.set_params(bound=model.gap_ / 2), X, sex)[0] == "none"
    assert claim(model.set_params(bound=0.05, confidence=0.95), X, sex)[0] == "none"
    assert claim(model.set_params(confidence=None, constraint="error_parity"), X, sex)[0] == "none"


def test_a_default_fit_shows_what_new_people_get_as_an_estimate(people):
    X, y, sex = people
    model = ConstrainedNNClassifier(bound=0.15, max_epochs=10, random_state=0)
    report = audit(model.fit(X, y, sensitive_features=sex), X, sensitive_features=sex)
    gap, (low, high) = model.cross_fitted_gap_, model.cross_fitted_interval_
    shown = report.gaps.loc["demographic_parity"].filter(like="cross_fitted_gap")
    assert shown.tolist() == [gap, low, high] and low <= gap < high
    ends = f"{np.floor(low * 1000) / 1000:.3f}-{np.ceil(high * 1000) / 1000:.3f}"
    assert f"{gap:.3f} ({ends})" in str(report) and "is no guarantee" in report.to_html()
    assert model.feasible_ and report.guarantee == "training rows"
    assert "cross_fitted_gap_" not in " ".join(report.guarantee_summary + report.guarantee_notes)


def test_a_gap_within_the_bound_is_claimed_although_the_fit_is_not_feasible(people, quick):
    X, y, sex = people
    declined = X.index.isin(X.sum(axis=1).nsmallest(25).index)  # too few to count in gap_
    sex = pd.Series(np.resize(["f", "m"], len(X)), name="sex").mask(declined, "x")
    model = ConstrainedNNClassifier(bound=0.15, selection_rate=0.8, repair=False, **quick)
    model.fit(X, y, sensitive_features=sex)
    assert model.gap_ <= 0.15 and not model.feasible_
    scope, text = claim(model, X, sex)
    assert scope == "training rows" and "feasible_ is False" in text
    assert "does not fully cover x" in text


def test_a_bound_is_not_claimed_for_the_other_outcome(people, quick):
    X, y, sex = people
    model = ConstrainedNNClassifier("disparate_impact", 0.2, pos_label=1, **quick)
    model.fit(X, y, sensitive_features=sex)
    assert claim(model, X, sex)[0] == "training rows"
    other = model.classes_[0]
    assert audit(model, X, sensitive_features=sex, pos_label=other).guarantee == "none"


def test_a_bound_is_not_claimed_for_other_groups(people, quick):
    X, y, sex = people
    model = ConstrainedNNClassifier(**quick).fit(X, y, sensitive_features=sex)
    assert claim(model, X, sex.rename("partner"))[0] == "none"
    assert claim(model, X, (X.b > 0).to_numpy())[0] == "none"
    assert "does not fully cover x" in claim(model, X, sex.mask(X.b > 1, "x"))[1]
    assert "was not checked" in claim(model, X, sex.to_numpy())[1]


def test_a_missed_or_absent_bound_is_not_claimed(people, quick):
    X, y, sex = people
    for options in ({"bound": 0.0, "repair": False}, {"bound": 0.01, "confidence": 0.95}):
        model = ConstrainedNNClassifier(**options, **quick).fit(X, y, sensitive_features=sex)
        assert claim(model, X, sex)[0] == "none"
    assert claim(ConstrainedNNClassifier(**quick).fit(X, y), X, sex)[0] == "none"


@pytest.mark.parametrize(
    "wrap", [CalibratedClassifierCV, FixedThresholdClassifier, SmoothedClassifier]
)
def test_wrappers_that_change_decisions_void_the_bound(people, quick, wrap):
    X, y, sex = people
    fair = FrozenEstimator(ConstrainedNNClassifier(**quick).fit(X, y, sensitive_features=sex))
    scope, text = claim(wrap(fair).fit(X, y), X, sex)
    assert scope == "none"
    assert f"{wrap.__name__} changes its decisions" in text


def test_wrappers_that_keep_the_bound_keep_the_claim(people, quick):
    X, y, sex = people
    fair = ConstrainedNNClassifier(**quick)
    frozen = FrozenEstimator(fair.fit(X, y, sensitive_features=sex))
    for model in (SmoothedClassifier(fair), WDROBoundEstimator(fair), WDROBoundEstimator(frozen)):
        assert claim(model.fit(X, y, sensitive_features=sex), X, sex)[0] == "training rows"


@pytest.mark.parametrize(
    ("step", "confidence", "expected"),
    [
        (FunctionTransformer(), 0.9, "population"),
        (OrdinalEncoder(), 0.9, "none"),
        (SelectKBest(k=2), 0.9, "none"),
        (SelectKBest(k=2), None, "training rows"),
        (TargetEncoder(), None, "none"),
        (make_union(FunctionTransformer(), make_pipeline(TargetEncoder())), None, "none"),
        (FrozenEstimator(SCALER), 0.9, "population"),
    ],
)
def test_steps_that_learn_from_the_rows_void_what_they_must(
    people, quick, step, confidence, expected
):
    X, y, sex = people
    X = np.round(X)
    fair = ConstrainedNNClassifier(bound=0.4, confidence=confidence, **quick)
    model = Pipeline([("step", step), ("fair", fair)]).fit(X, y, fair__sensitive_features=sex)
    assert model[-1].feasible_
    assert claim(model, X, sex)[0] == expected


def test_a_search_voids_the_confidence(people, quick):
    X, y, sex = people
    fair = ConstrainedNNClassifier(bound=0.4, confidence=0.9, **quick)
    search = GridSearchCV(fair, {"weight_decay": [0, 0.1]}, cv=2).fit(X, y, sensitive_features=sex)
    assert claim(search.best_estimator_, X, sex)[0] == "population"
    assert claim(search, X, sex)[0] == "none"


def both_wordings(model, X, groups):
    report = audit(model, X, sensitive_features=groups)
    assert report.guarantee != "none"
    return report.guarantee_summary[0], report.guarantee_notes[0]


@pytest.mark.parametrize("confidence", [None, 0.8])
def test_both_wordings_state_the_whole_scope(people, quick, confidence):
    X, y, sex = people
    groups = pd.DataFrame({"sex": sex, "half": X.index % 2})
    for options, words in [
        ({"subgroup_depth": 1}, "taken one attribute at a time"),
        ({"missing_groups": "ignore"}, "whose group is known"),
    ]:
        for given in (options, {"subgroup_depth": 2}):
            model = ConstrainedNNClassifier(bound=0.7, confidence=confidence, **given, **quick)
            model.fit(X, y, sensitive_features=groups)
            assert [words in each for each in both_wordings(model, X, groups)] == [
                given is options
            ] * 2


def test_a_stream_has_a_guarantee_only_on_the_rows_of_enforce_bound(people, quick):
    X, y, sex = people
    model = ConstrainedNNClassifier(bound=0.9, **quick).partial_fit(X, y, sensitive_features=sex)
    scope, text = claim(model, X, sex)
    assert scope == "none" and "partial_fit" in text
    model.enforce_bound(X[:300], sensitive_features=sex[:300])
    for each in both_wordings(model, X, sex):
        assert "last call of enforce_bound" in each and "last fit" not in each
    assert claim(model.partial_fit(X, y, sensitive_features=sex), X, sex)[0] == "none"


def test_withheld_sums_and_rates_neither_prove_nor_refute_the_groups(people, quick):
    X, y, sex = people
    best = X.index.isin(X.sum(axis=1).nlargest(4).index)
    model = ConstrainedNNClassifier(bound=0.6, **quick)
    model.fit(X, y, sensitive_features=sex.mask(best, "x"))
    scope, text = claim(model, X, sex.mask(best, "x"))
    assert scope == "training rows" and "assumes that the audited groups" in text
    assert claim(model, X, sex.map({"f": "m", "m": "f"}).mask(best, "x"))[0] == "none"
