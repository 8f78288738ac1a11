"""Inputs that the metrics cannot read are refused with what to do about it."""

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyClassifier

from skfairdro.metrics import (
    fairness_gap,
    mix_scorer,
    wasserstein_distance,
    worst_subgroups,
)
from skfairdro.model_selection import best_within

Y, GROUP = [0, 1, 1, 0], ["a", "a", "b", "b"]
PROBA = np.array([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.1, 0.9]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sensitive_features": pd.DataFrame(index=range(4))}, "has no columns"),
        ({"sensitive_features": np.zeros((4, 1, 1))}, r"has shape \(4, 1, 1\)"),
        ({"sensitive_proba": PROBA[:, 0]}, "a column for each of two or more groups"),
        ({"sensitive_proba": np.where(PROBA > 0.8, np.nan, PROBA)}, "has missing values"),
        ({"sensitive_proba": pd.DataFrame(PROBA, columns=["a", "a"])}, "of the same name"),
        ({"sensitive_proba": pd.DataFrame({"a": GROUP, "b": GROUP})}, "must hold numbers"),
        ({"sensitive_proba": np.full((4, 2), 0.5)}, "do not vary enough"),
        (
            {
                "sensitive_features": pd.DataFrame(PROBA > 0.5, columns=["a", "a"]),
                "by_attribute": True,
            },
            "of the same name",
        ),
    ],
)
def test_groups_that_cannot_be_read(options, message):
    with pytest.raises(ValueError, match=message):
        fairness_gap(Y, Y, **options)


@pytest.mark.parametrize(
    ("y_pred", "options", "message"),
    [
        (Y, {"y_proba": 2 * PROBA, "constraint": "loss_parity"}, "from 0 to 1"),
        (Y, {"y_proba": np.full((4, 4), 0.25), "constraint": "loss_parity"}, "there are 2 classes"),
        (Y, {"y_proba": pd.DataFrame(PROBA, columns=["p_1", "other"])}, "after each class"),
        (None, {"y_proba": PROBA}, "needs predicted labels"),
        (Y, {"constraint": "mean_parity", "pos_label": 1}, "pos_label is for a classifier"),
    ],
)
def test_answers_that_cannot_be_read(y_pred, options, message):
    with pytest.raises(ValueError, match=message):
        fairness_gap(Y, y_pred, sensitive_features=GROUP, **options)


def test_calls_that_have_nothing_to_measure():
    with pytest.raises(ValueError, match="pass one score a row"):
        wasserstein_distance(PROBA, sensitive_features=GROUP)
    with pytest.raises(TypeError, match="unexpected keyword argument 'groups'"):
        wasserstein_distance(PROBA[:, 0], sensitive_features=GROUP, groups=Y)
    with pytest.raises(ValueError, match="No row enters precision"):
        worst_subgroups(Y, [0] * 4, sensitive_features=GROUP, rate="precision")
    with pytest.raises(ValueError, match="reference_group concerns the gap"):
        mix_scorer(reference_group="a")
    with pytest.raises(ValueError, match="needs the true labels"):
        mix_scorer()(DummyClassifier().fit(PROBA, Y), PROBA)
    with pytest.raises(ValueError, match="No candidate has both"):
        best_within(0.1)({"mean_test_accuracy": [np.nan], "mean_test_fairness": [0.0]})
