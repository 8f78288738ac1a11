import pickle

import numpy as np
import pytest
import sklearn
from sklearn.model_selection import GridSearchCV
from sklearn.tree import DecisionTreeClassifier

from skfairdro.metrics import fairness_scorer
from skfairdro.model_selection import best_within


def results(accuracy, gaps):
    return {
        "params": [{"id": index} for index in range(len(gaps))],
        "mean_test_accuracy": accuracy,
        "mean_test_fairness": np.negative(gaps),
    }


def search(bound):
    scoring = {"accuracy": "accuracy", "fairness": fairness_scorer()}
    grid = {"max_depth": [1, 3]}
    return GridSearchCV(DecisionTreeClassifier(), grid, scoring=scoring, refit=best_within(bound))


def rows():
    """One split is blind to the group; a deeper tree is more accurate and is not."""
    rng = np.random.default_rng(0)
    merit, group = rng.random(4000), rng.integers(2, size=4000)
    return np.column_stack([merit, group]), (merit > 0.5) & ((group == 1) | (merit > 0.7)), group


@pytest.mark.parametrize(
    ("accuracy", "gaps", "chosen"),
    [
        ([0.7, 0.8, 0.9], [0.01, 0.05, 0.06], 1),
        ([0.8, 0.8, 0.7], [0.04, 0.02, 0.01], 1),
        ([0.9, np.nan, 0.7], [np.nan, 0.01, 0.02], 2),
    ],
    ids=["at the bound", "tie", "undefined"],
)
def test_the_best_candidate_within_the_bound_is_chosen(accuracy, gaps, chosen):
    rule = pickle.loads(pickle.dumps(best_within(0.05)))
    assert rule(results(accuracy, gaps)) == chosen


def test_the_closest_candidate_is_named_when_none_is_within():
    with pytest.raises(ValueError, match=r"closest is \{'id': 1\}, with 0.07"):
        best_within(0.05)(results([0.9, 0.8], [0.2, 0.07]))


def test_the_only_score_beside_the_gap_needs_no_name():
    found = results([0.7, 0.8], [0.01, 0.02]) | {"mean_test_recall": [0.4, 0.3]}
    assert best_within(0.05)(found) == 1
    del found["mean_test_accuracy"]
    assert best_within(0.05)(found) == 0
    with pytest.raises(ValueError, match="pass your own keys"):
        best_within(0.05)(found | {"mean_test_f1": [0.1, 0.2]})


def test_an_unknown_score_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"score='f1'.*\['accuracy', 'fairness'\]"):
        best_within(0.05, score="f1")(results([0.9], [0.01]))


def test_a_negative_bound_is_refused():
    with pytest.raises(ValueError, match="bound must be"):
        best_within(-0.05)


@pytest.mark.parametrize(("bound", "depth"), [(0.1, 1), (0.9, 3)])
def test_a_search_trades_accuracy_for_the_gap(bound, depth):
    X, y, group = rows()
    with sklearn.config_context(enable_metadata_routing=True):
        assert search(bound).fit(X, y, sensitive_features=group).best_params_["max_depth"] == depth


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_search_without_routing_says_how_to_switch_it_on():
    with pytest.raises(ValueError, match="enable_metadata_routing=True"):
        search(0.1).fit(*rows()[:2])
