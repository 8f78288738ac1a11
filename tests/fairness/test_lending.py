"""Fits by attribute, against a reference, within strata, on probabilities and without labels."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import cross_validate

from skfairdro import ConstrainedNNClassifier
from skfairdro.metrics import fairness_gap, fairness_scorer


def applicants(n, seed=0, shift=0.0):
    """Women earn less, and the old have saved more."""
    rng = np.random.default_rng(seed)
    woman, old = rng.random(n) < 0.45, rng.random(n) < 0.25
    X = pd.DataFrame(rng.normal(size=(n, 3)), columns=["income", "savings", "history"])
    X += np.c_[-(0.9 + shift) * woman, 1.0 * old, np.zeros(n)]
    X["product"] = rng.choice(["car", "home"], n)
    merit = X["income"] + X["savings"] + 2 * X["history"] + (X["product"] == "car")
    groups = {"sex": np.where(woman, "f", "m"), "age": np.where(old, "62+", "under 62")}
    return X, (merit + rng.logistic(size=n) * 0.7 > 0) * 1, pd.DataFrame(groups)


def classifier(*args, **options):
    return ConstrainedNNClassifier(*args, **({"max_epochs": 12, "random_state": 0} | options))


def approvals(model, X, by):
    return pd.Series(model.predict(X), X.index).groupby(by).mean()


def test_each_attribute_has_its_own_bound():
    X, y, groups = applicants(3000)
    model = classifier(bound={"sex": 0.04, "age": 0.12}).fit(X, y, sensitive_features=groups)
    gaps = {name: np.ptp(approvals(model, X, groups[name])) for name in groups}
    assert model.feasible_ and model.gap_.to_dict() == pytest.approx(gaps)
    assert gaps["sex"] <= 0.04 and 0.06 < gaps["age"] <= 0.12
    assert -fairness_scorer()(model, X, y, sensitive_features=groups) == model.gap_.max()
    shown = model.gap_
    shown["sex"] = 0.0
    assert pickle.loads(pickle.dumps(model)).gap_.to_dict() == pytest.approx(gaps)


def test_a_group_may_stay_better_off_than_its_reference():
    X, y, groups = applicants(3000)
    model = classifier(
        "disparate_impact",
        {"sex": 0.1, "age": 0.1},
        reference_group={"sex": "m", "age": "under 62"},
        sensitive_columns=["sex", "age"],
        pos_label=1,
    ).fit(X.join(groups), y)
    sex, age = (approvals(model, X, groups[name]) for name in groups)
    assert model.feasible_ and model.gap_["sex"] == pytest.approx(1 - sex["f"] / sex["m"])
    assert model.gap_["age"] == 0 and age["under 62"] / age["62+"] < 0.85


@pytest.mark.parametrize(
    ("constraint", "bound", "margin"),
    [
        ("demographic_parity", 0.08, "auto"),
        ("demographic_parity", 0.02, None),
        ("equalized_odds", 0.02, None),
        ("error_parity", 0.02, None),
        ("loss_parity", 0.02, None),
        ("wasserstein", 0.02, "auto"),
    ],
)
def test_the_bound_holds_in_every_stratum(constraint, bound, margin):
    X, y, groups = applicants(2000)
    X["income"] *= np.where(X["product"] == "car", 1, -1)
    given = {"sensitive_features": groups["sex"], "control_features": X["product"]}
    model = classifier(constraint, bound, margin=margin).fit(X, y, **given)
    gaps = [
        fairness_gap(
            y[rows.index],
            model.predict(rows),
            y_proba=model.predict_proba(rows),
            sensitive_features=groups["sex"][rows.index],
            constraint=constraint,
        )
        for _, rows in X.groupby("product")
    ]
    assert model.feasible_ and model.gap_ == pytest.approx(max(gaps)) and max(gaps) <= bound


def test_a_stratum_with_one_group_lowers_the_coverage():
    X, y, groups = applicants(1000)
    strata = np.where((X.index < 200) & (groups["sex"] == "m"), "rare", "usual")
    with pytest.warns(UserWarning, match="rare"):
        model = classifier().fit(X, y, sensitive_features=groups["sex"], control_features=strata)
    assert model.coverage_ == pytest.approx(np.mean(strata == "usual"))


def test_strata_are_routed_to_the_fit_and_the_scorer():
    X, y, groups = applicants(800)
    given = {"sensitive_features": groups["sex"], "control_features": X["product"]}
    options = {"scoring": fairness_scorer(), "cv": 2, "return_train_score": True}
    with config_context(enable_metadata_routing=True):
        found = cross_validate(classifier(), X, y, params=given, return_estimator=True, **options)
    assert list(-found["train_score"]) == [model.gap_ for model in found["estimator"]]


def test_probabilities_from_a_surname_close_the_true_gap():
    X, y, groups = applicants(20_000)
    woman = (groups["sex"] == "f").to_numpy()
    signal = np.random.default_rng(1).normal(1.2 * woman - 0.6)
    chance = expit(1.2 * signal + np.log(0.45 / 0.55))
    proba = pd.DataFrame({"f": chance, "m": 1 - chance})
    model = classifier(bound=0.04, max_epochs=6).fit(X, y, sensitive_proba=proba)
    guess = classifier(bound=0.04, max_epochs=6).fit(X, y, sensitive_features=chance > 0.5)
    assert model.feasible_ and model.gap_ == fairness_gap(
        y, model.predict(X), sensitive_proba=proba
    )
    assert np.ptp(approvals(model, X, woman)) < 0.065 < np.ptp(approvals(guess, X, woman))
    with pytest.raises(ValueError, match="'chance' of X repeats a column of sensitive_proba"):
        model.fit(X.assign(chance=chance), y, sensitive_proba=proba)
    with pytest.raises(ValueError, match="confidence cannot be combined with sensitive_proba"):
        classifier(confidence=0.9).fit(X, y, sensitive_proba=proba)


def test_the_bound_is_restored_on_applicants_without_labels():
    X, y, groups = applicants(2000)
    model = classifier(bound=0.02).fit(X, y, sensitive_features=groups["sex"])
    X, _, groups = applicants(2000, 1, shift=-2.5)
    X["history"] += (groups["sex"] == "f") * 0.5
    assert np.ptp(approvals(model, X, groups["sex"])) > 0.1
    model.enforce_bound(X, sensitive_features=groups["sex"])
    assert model.feasible_ and np.ptp(approvals(model, X, groups["sex"])) <= 0.02
    with pytest.raises(ValueError, match="y is None"):
        model.set_params(constraint="equalized_odds").enforce_bound(X, None, None, groups["sex"])


def fit_with(model, train, val):
    given = {"X_val": val[0], "sensitive_features_val": val[2]}
    return clone(model).fit(train[0], train[1], sensitive_features=train[2], **given)


def test_validation_rows_are_tested_and_shape_nothing():
    train, model = applicants(3000), classifier(bound={"sex": 0.08, "age": 0.15}, confidence=0.9)
    passed = fit_with(model, train, applicants(6000, 1))
    X, _, groups = applicants(100_000, 2)
    assert passed.feasible_ and (passed.gap_upper_bound_ <= [0.08, 0.15]).all()
    assert all(
        np.ptp(approvals(passed, X, groups[c])) <= passed.gap_upper_bound_[c] for c in groups
    )
    # Whatever rows fail the test, what is left is the same fit without it.
    failed = []
    for seed in (3, 4):
        X, y, groups = applicants(2000 * seed, seed)
        X["history"] -= seed * (groups["sex"] == "f")
        with pytest.warns(ConvergenceWarning, match="'sex' is not certified"):
            failed.append(fit_with(model, train, (X, y, groups)))
    assert not failed[0].feasible_ and failed[0].gap_upper_bound_["sex"] == 1
    assert all(map(torch.equal, *(each.module_.parameters() for each in failed)))


@pytest.mark.parametrize("rows", [slice(None), slice(None, None, -1), slice(100, 400)])
def test_validation_rows_that_repeat_the_training_rows_are_refused(rows):
    train = applicants(1000)
    with pytest.raises(ValueError, match="X_val repeats rows of X"):
        fit_with(classifier(confidence=0.9), train, [part[rows] for part in train])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Set confidence"),
        ({"confidence": 0.9, "constraint": "equal_opportunity"}, "Pass y_val"),
        ({"confidence": 0.9, "bound": {"race": 0.1}}, "'race', which is not a sensitive column"),
        ({"confidence": 0.9, "reference_group": {"sex": "M"}}, "'M' is not one of the groups"),
        ({"confidence": 0.9, "reference_group": {"sex": "m"}, "solver": "alm"}, "solver='auto'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        fit_with(classifier(pos_label=1, **options), applicants(500), applicants(500, 1))


def test_validation_rows_that_skipped_a_step_are_refused():
    (X, y, groups), (X_val, _, val) = applicants(400), applicants(2000, seed=1)
    given = {"sensitive_features": groups["sex"], "sensitive_features_val": val["sex"]}
    with pytest.raises(ValueError, match="another scale than X in column 'savings'"):
        classifier(bound=0.5, confidence=0.9, max_epochs=1).fit(
            X, y, X_val=X_val.assign(savings=50 + X_val["savings"]), **given
        )


@pytest.mark.filterwarnings("ignore")
def test_an_attribute_of_one_group_is_not_certified():
    X, y, groups = applicants(400)
    model = classifier(bound={"sex": 0.9, "age": 0.9}, confidence=0.9, max_epochs=1)
    model.fit(X, y, sensitive_features=groups.assign(age="under 62"))
    assert not model.feasible_ and model.gap_upper_bound_["age"] == 1
