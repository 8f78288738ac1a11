"""scikit-learn's checks, on every estimator."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from skfairdro import (
    ConstrainedNNClassifier,
    SmoothedClassifier,
    WDROBoundEstimator,
    WDROBoundRegressor,
)

QUICK = {"max_epochs": 25, "hidden_layer_sizes": (16,), "learning_rate": 0.05}
ESTIMATORS = [
    ConstrainedNNClassifier(**QUICK),
    SmoothedClassifier(n_samples=100, **QUICK),
    WDROBoundEstimator(**QUICK),
    WDROBoundRegressor(**QUICK),
]
MINIBATCHES = "weighted and repeated rows fall into different minibatches and scale differently"


def expected_failures(estimator):
    if not isinstance(estimator, ConstrainedNNClassifier):
        return {}
    return {
        "check_sample_weight_equivalence_on_dense_data": MINIBATCHES,
        "check_sample_weight_equivalence_on_sparse_data": MINIBATCHES,
    }


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(ESTIMATORS, expected_failed_checks=expected_failures)
def test_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("wrapper", [SmoothedClassifier, WDROBoundEstimator])
def test_a_warm_start_round_another_estimator_is_refused(people, wrapper):
    X, y, _ = people
    model = wrapper(ConstrainedNNClassifier(None, max_epochs=1), warm_start=True).fit(
        X[:99], y[:99]
    )
    with pytest.raises(ValueError, match="estimator has changed"):
        model.set_params(estimator=None).fit(X[:99], y[:99])
