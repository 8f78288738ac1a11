"""Smoothing around a ``ConstrainedNNClassifier``."""

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import cross_validate

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier
from skfairdro.datasets import load_acs_income
from skfairdro.metrics import fairness_gap, fairness_scorer
from skfairdro.smoothing._noise import NoiseDraws, NoiseUse

UNITS = {"AGEP": 10, "WKHP": 20}


@pytest.fixture(scope="module")
def colorado():
    acs = load_acs_income()
    return acs.data[:2500], acs.target[:2500], acs.sensitive["SEX"][:2500]


def smoothed_fair(feature_scale=UNITS, **fair):
    inner = ConstrainedNNClassifier(**{"bound": 0.01, "max_epochs": 10, **fair})
    return SmoothedClassifier(
        inner, 1.0, feature_scale=feature_scale, n_samples=100, random_state=0
    )


def gap(model, X, y, sex, constraint="demographic_parity"):
    return fairness_gap(y, model.predict(X), sensitive_features=sex, constraint=constraint)


@pytest.mark.parametrize(
    "fair",
    [{}, {"constraint": "equalized_odds", "bound": 0.03}, {"threshold": 0.7, "pos_label": 0}],
)
def test_the_bound_holds_on_the_smoothed_predictions(colorado, fair):
    X, y, sex = colorado
    model = smoothed_fair(**fair).fit(X, y, sensitive_features=sex)
    assert model.feasible_
    assert model.gap_ == pytest.approx(
        gap(model, X, y, sex, fair.get("constraint", "demographic_parity"))
    )
    assert model.gap_ <= model.estimator.bound
    assert model.score(X, y) > 0.7
    assert (model.predict(X) != model.estimator_.predict(X)).any()


def test_the_bound_holds_for_many_classes_and_with_worst_class_training(colorado):
    X, y, sex = colorado
    y = y * (1 + (X["SCHL"] > 20))
    model = smoothed_fair(bound=0.03)
    model.set_params(class_weight="certified", adversarial=True, eigenvalue_penalty=0.5)
    model.fit(X, y, sensitive_features=sex)
    assert model.gap_ == pytest.approx(gap(model, X, y, sex))
    assert model.feasible_


def test_a_selection_rate_is_that_of_the_smoothed_predictions(colorado):
    X, y, sex = colorado
    model = smoothed_fair(selection_rate=0.2).fit(X, y, sensitive_features=sex)
    assert model.predict(X).mean() == pytest.approx(0.2, abs=0.001)
    assert (model.certify(X, 100)["label"] == 1).mean() == pytest.approx(0.2, abs=0.05)


@pytest.mark.parametrize("fair", [{}, {"confidence": 0.9, "bound": 0.15}])
def test_fit_reads_no_draw_that_certificates_use(colorado, monkeypatch, fair):
    X, y, sex = colorado
    streams, blocks = set(), NoiseDraws.blocks

    def recording(self, stream, n_draws):
        streams.add(stream)
        return blocks(self, stream, n_draws)

    monkeypatch.setattr(NoiseDraws, "blocks", recording)
    model = smoothed_fair(**fair).fit(X, y, sensitive_features=sex)
    assert model.feasible_
    assert streams == {NoiseUse.PREDICT}


def test_sensitive_columns_never_move_and_may_be_absent(colorado):
    X, y, sex = colorado
    with_sex = pd.concat([sex, X], axis=1)
    model = smoothed_fair("std", sensitive_columns=["SEX"]).fit(with_sex, y)
    assert "SEX" in model.fixed_features_
    pd.testing.assert_frame_equal(model.certify(X[:20], 100), model.certify(with_sex[:20], 100))
    with pytest.raises(ValueError, match="'SEX', which is withheld"):
        smoothed_fair({"SEX": 1}, sensitive_columns=["SEX"]).fit(with_sex, y)


def test_groups_are_routed_without_a_request(colorado):
    X, y, sex = colorado
    with config_context(enable_metadata_routing=True):
        scores = cross_validate(
            smoothed_fair(),
            X,
            y,
            cv=2,
            params={"sensitive_features": sex},
            scoring=fairness_scorer("demographic_parity"),
            return_train_score=True,
        )
    assert (scores["train_score"] >= -0.01).all()


def test_a_warm_start_fine_tunes_the_inner_net_under_the_bound(colorado):
    X, y, sex = colorado
    model = smoothed_fair(max_epochs=5).fit(X, y, sensitive_features=sex)
    model.set_params(warm_start=True, estimator__bound=0.005).fit(X, y, sensitive_features=sex)
    assert len(model.history_) == 10
    assert gap(model, X, y, sex) <= 0.005


def test_a_frozen_fair_model_keeps_its_cut_and_claims_no_bound(colorado):
    X, y, sex = colorado
    fair = ConstrainedNNClassifier(threshold=0.7, max_epochs=10, random_state=0)
    fair.fit(X, y, sensitive_features=sex)
    model = SmoothedClassifier(FrozenEstimator(fair), sigma=1e-9, n_samples=3)
    model.fit(X, y, sensitive_features=sex)
    np.testing.assert_array_equal(model.predict(X), fair.predict(X))
    assert not any(hasattr(model, name) for name in ("gap_", "feasible_", "groups_"))


def test_a_refit_without_a_fair_estimator_drops_the_claim(colorado):
    X, y, sex = colorado
    model = smoothed_fair().fit(X, y, sensitive_features=sex)
    with pytest.raises(ValueError, match="estimator has changed"):
        model.set_params(estimator=None, max_epochs=1, warm_start=True).fit(X, y)
    model.set_params(warm_start=False).fit(X, y)
    assert not any(hasattr(model, name) for name in ("gap_", "feasible_", "estimator_"))


@pytest.mark.parametrize("constraint", ["loss_parity", ["demographic_parity", "wasserstein"]])
def test_criteria_on_probabilities_are_refused(colorado, constraint):
    X, y, sex = colorado
    with pytest.raises(ValueError, match="smoothing cannot be combined with this constraint"):
        smoothed_fair(constraint=constraint).fit(X, y, sensitive_features=sex)


def test_other_votes_than_those_that_kept_the_bound_are_refused(colorado):
    X, y, sex = colorado
    model = smoothed_fair().fit(X, y, sensitive_features=sex)
    with pytest.raises(ValueError, match="kept on predictions with n_samples=100"):
        model.set_params(n_samples=30).predict(X)
