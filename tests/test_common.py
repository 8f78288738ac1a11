"""scikit-learn's checks, on every estimator."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

from skfairdro import (
    ConstrainedNNClassifier,
    ConstrainedNNRegressor,
    SmoothedClassifier,
    WDROBoundEstimator,
    WDROBoundRegressor,
)
from skfairdro._data.containers import as_table, column_at
from skfairdro._data.groups.arguments import GroupData

QUICK = {"max_epochs": 25, "module": "mlp", "hidden_layer_sizes": (16,), "learning_rate": 0.05}


class TakesGroups:
    """The checks pass no groups, so this takes them from the first column."""

    def _read_task(self, X, y, sample_weight, data, **options):
        first = pd.to_numeric(pd.Series(column_at(as_table(X), 0)), errors="coerce").to_numpy()
        groups = GroupData(first > np.nanmedian(first))
        return super()._read_task(X, y, sample_weight, groups, **options)


class Grouped(TakesGroups, ConstrainedNNClassifier):
    pass


class GroupedRegressor(TakesGroups, ConstrainedNNRegressor):
    pass


class Net(nn.Module):
    def __init__(self, input_dim, output_dim, width=4):
        super().__init__()
        self.first, self.last = nn.Linear(input_dim, width), nn.Linear(width, output_dim)

    def forward(self, x):
        return self.last(self.first(x).tanh())


GROUPED = Grouped(bound=0.9, min_group_size=1, **QUICK)
ESTIMATORS = [
    GROUPED,
    SmoothedClassifier(GROUPED, n_samples=51),
    SmoothedClassifier(LogisticRegression(), n_samples=51),
    WDROBoundEstimator(GROUPED),
    WDROBoundEstimator(LogisticRegression()),
    WDROBoundRegressor(Ridge()),
    ConstrainedNNClassifier(**QUICK),
    ConstrainedNNClassifier(module=Net, max_epochs=25, learning_rate=0.2),
    SmoothedClassifier(n_samples=100, **QUICK),
    WDROBoundEstimator(**QUICK),
    WDROBoundRegressor(**QUICK),
    GroupedRegressor(bound=1.0, min_group_size=1, **QUICK),
    ConstrainedNNRegressor(loss="poisson", max_epochs=25),
]
MINIBATCHES = "weighted and repeated rows fall into different minibatches and scale differently"


def expected_failures(estimator):
    fair = ConstrainedNNClassifier, ConstrainedNNRegressor
    if not isinstance(estimator, fair) and not isinstance(estimator.estimator, fair):
        return {}
    inner = {"check_class_weight_classifiers": "class_weight is refused: it belongs to estimator"}
    return (inner if isinstance(estimator, SmoothedClassifier) else {}) | {
        "check_sample_weight_equivalence_on_dense_data": MINIBATCHES,
        "check_sample_weight_equivalence_on_sparse_data": MINIBATCHES,
    }


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(ESTIMATORS, expected_failed_checks=expected_failures)
def test_scikit_learn_check(estimator, check):
    check(estimator)


def test_the_checks_do_run_a_constraint():
    X = np.random.default_rng(0).normal(size=(60, 2))
    model = clone(GROUPED).fit(X, X[:, 0] > 0)
    assert model.feasible_ and model.history_["multiplier"].max() > 0


@pytest.mark.parametrize("wrapper", [SmoothedClassifier, WDROBoundEstimator])
def test_a_warm_start_round_another_estimator_is_refused(people, wrapper):
    X, y, _ = people
    model = wrapper(ConstrainedNNClassifier(None, max_epochs=1), warm_start=True).fit(
        X[:99], y[:99]
    )
    with pytest.raises(ValueError, match="estimator has changed"):
        model.set_params(estimator=None).fit(X[:99], y[:99])
