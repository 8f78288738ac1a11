import itertools
import pickle
import re
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator
from skfairdro._models.stack import describe
from skfairdro._training.extras import TrainingExtras
from skfairdro.fairness import _candidates
from skfairdro.fairness._candidates import fixed_sequence, opposed_sequences
from skfairdro.fairness._confidence import shuffled_people
from skfairdro.inspection import audit
from skfairdro.metrics import Rate, RateCriterion, fairness_gap

quiet = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def draw(n, seed=0, n_classes=2):
    rng = np.random.default_rng(seed)
    group = rng.integers(2, size=n)
    X = rng.normal(size=(n, 3))
    X[:, 0] += 2 * group - 1
    merit = X[:, 0] + 2 * X[:, 1] + rng.normal(size=n)
    return X, np.digitize(merit, [0] if n_classes == 2 else [-1, 1]), group


def fit(X, y, group, vote=None, people=None, **settings):
    quick = {
        "module": "mlp",
        "hidden_layer_sizes": (),
        "max_epochs": 6,
        "learning_rate": 0.1,
        "random_state": 0,
    }
    asked = {"constraint": "demographic_parity", "confidence": 0.95, "bound": 0.15}
    model = ConstrainedNNClassifier(**quick | asked | settings)
    if vote:
        return model, model._fit(X, y, TrainingExtras(vote=vote), None, group)
    return model.fit(X, y, sensitive_features=group, groups=people)


def split_rows(n_rows, seed):
    """Rows that train in any case, and those that one gap with ample rows holds out."""
    order = shuffled_people(n_rows, None, seed)[1]
    return order[-n_rows // 3 + 1 :], order[: int(0.4 * n_rows)]


def always_choose(monkeypatch, share):
    """Keep the candidate that lies this far along, whatever the held-out rows say."""
    monkeypatch.setattr(_candidates, "fixed_sequence", lambda _, n, b: (int(share * (n - 1)), b))
    monkeypatch.setattr(
        _candidates, "opposed_sequences", lambda f, r, n, _, b: (int(share * (n - 1)), b)
    )


def exact_gap(model):
    """The signed gap in selection rates of a linear model on the population of ``draw``."""
    at_zero, *moved = model.decision_function(np.eye(4, 3, -1))
    slopes = np.subtract(moved, at_zero)
    return np.diff(stats.norm.cdf((at_zero + slopes[0] * np.r_[-1, 1]) / np.linalg.norm(slopes)))[0]


def population_gap(model, n_classes=2):
    X, y, group = draw(30_000, 10**6, n_classes)
    asked = {"constraint": model.constraint, "pos_label": model.pos_label}
    return fairness_gap(y, model.predict(X), sensitive_features=group, **asked)


@quiet
def test_false_claims_are_within_alpha_and_true_ones_are_common():
    """The bound is 2.2 held-out errors, where one fixed sequence would pass half of the time."""
    models = [fit(*draw(1200, seed), confidence=0.9, bound=0.1) for seed in range(40)]
    claimed = np.array([model.feasible_ for model in models])
    exceeded = np.array([abs(exact_gap(model)) > model.gap_upper_bound_ for model in models])
    assert claimed.mean() >= 0.8
    assert all((model.gap_upper_bound_ <= 0.1) == model.feasible_ for model in models)
    assert exceeded.sum() <= stats.binom.isf(0.02, len(models), 0.1)


@pytest.mark.parametrize(
    "gaps",
    [[0, 0, 0], [2.1, 2.1, 2.1], [-9, -9, 2.01], [0.3, 2.01, 9], [1.9, 2.01, 2.01], [9, 0, 0]],
)
def test_the_fixed_sequence_keeps_its_error_rate_even_for_independent_tests(gaps):
    uppers = np.random.default_rng(0).normal(np.add(gaps, stats.norm.isf(0.1)), size=(4000, 3))
    picks = [fixed_sequence(row[:, None].__getitem__, 3, np.array([2.0])) for row in uppers]
    assert np.mean([upper[0] < gaps[index] for index, upper in picks]) <= 0.112


@pytest.mark.parametrize(
    "gaps",
    [
        [-2.01, -1, 0, 1, 2.01],
        [-2.01, -2.01, 2.01, 2.01, 2.01],
        [2.01, -2.01, 2.01, -2.01, 0],
        [-9, -2.01, -2.01, -2.01, 9],
        [-9, -9, -2.01, 2.01, 9],
    ],
)
def test_opposed_sequences_err_only_if_one_of_two_fixed_tests_does(gaps):
    """By enumeration of which tests are too low, exact or too high."""
    first = next((k for k in range(5) if gaps[k] > 2), None)
    last = next((k for k in reversed(range(5)) if gaps[k] < -2), None)
    n_wrong = 0
    for preferred, *errors in itertools.product((0, 2, 4), *[(-0.02, 0, 9)] * 5):
        for sides in ([errors, errors], [errors, errors[::-1]]):
            ahead, behind = np.outer([1, -1], gaps) + sides
            chosen, upper = opposed_sequences(ahead.item, behind.item, 5, preferred, 2)
            if upper <= 2 < abs(gaps[chosen]):
                assert sides[0][first] < 0 if gaps[chosen] > 0 else sides[1][last] < 0
                n_wrong += 1
    assert n_wrong


@pytest.mark.parametrize("preferred", [0, 20, 40])
def test_opposed_sequences_pass_whatever_the_sampling_error_and_are_seldom_wrong(preferred):
    gaps, bound = np.linspace(-6, 6, 41), 2.2
    ahead, behind = stats.norm.isf([0.04, 0.01])
    errors = stats.norm.ppf((np.arange(1000) + 0.5) / 1000)
    picks = [
        opposed_sequences((seen + ahead).item, (behind - seen).item, 41, preferred, bound)
        for seen in gaps + errors[:, None]
    ]
    assert all(upper == bound for _, upper in picks)
    assert 0.02 < np.mean([abs(gaps[index]) > bound for index, _ in picks]) <= 0.05


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [{}, {"selection_rate": 0.3}, {"class_weight": "balanced"}, {"constraint": "equalized_odds"}],
)
def test_no_candidate_depends_on_the_held_out_rows(settings, monkeypatch):
    X, y, group = draw(2000)
    _, held = split_rows(len(y), fit(X, y, group).seed_)
    other = [part.copy() for part in (X, y, group)]
    other[0][held], other[1][held], other[2][held] = 50 * X[held] + 3, 1, held % 2
    for share in (0.5, 0.7, 0.9):
        always_choose(monkeypatch, share)
        first, second = fit(X, y, group, **settings), fit(*other, **settings)
        np.testing.assert_allclose(first.decision_function(X), second.decision_function(X))


@pytest.mark.parametrize(
    "settings",
    [
        {"constraint": "equal_opportunity", "bound": 0.14},
        {"constraint": "disparate_impact", "bound": 0.19, "pos_label": 0},
        {"reference_group": 1, "pos_label": 1},
        {"reference_group": 0, "pos_label": 0},
        {"selection_rate": 0.3},
        {"module": "curves", "learning_rate": "auto"},
        {"estimator": LogisticRegression()},
    ],
)
def test_one_gap_is_certified_from_few_rows(settings):
    settings = {"bound": 0.1, "confidence": 0.9} | settings
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        models = [fit(*draw(1400, seed), **settings) for seed in range(5)]
    assert sum(model.feasible_ for model in models) >= 4
    assert np.median([population_gap(model) for model in models]) <= settings["bound"]


def test_a_group_may_keep_fewer_errors_than_its_reference():
    X, y, group = draw(3000)
    y = np.where(group & (np.arange(3000) % 4 == 0), 1 - y, y)
    X[:, 2] = (1 - group) * X[:, 1]  # by which a model could add errors to the other group alone
    model = fit(X, y, group, constraint="error_parity", reference_group=1, bound=0.08)
    assert model.feasible_
    assert np.mean((model.predict(X) != y)[group == 0]) < 0.15


def test_held_out_rows_do_not_choose_the_subgroups_that_shape_the_candidates(monkeypatch):
    X, y, group = draw(3000)
    order = shuffled_people(3000, None, fit(X, y, group).seed_)[1]
    held, train = order[:1500], order[1500:]
    flag = (X[:, 2] > 0) & (group == 0)
    flag[train[group[train] == 1][:25]] = True
    more = flag.copy()
    more[held[group[held] == 1][:200]] = True
    always_choose(monkeypatch, 0.5)
    first, second = (
        fit(X, y, pd.DataFrame({"g": group, "h": h}), subgroup_depth=2, bound=0.3)
        for h in (flag, more)
    )
    assert first.feasible_ and second.feasible_ and len(second.groups_) == len(first.groups_) + 1
    np.testing.assert_allclose(first.decision_function(X), second.decision_function(X))
    report = audit(second, X, y, sensitive_features=pd.DataFrame({"g": group, "h": more}))
    assert "does not fully cover g=1, h=True" in str(report)


def test_a_group_that_only_held_out_rows_show_is_never_certified():
    X, y, group = draw(4000)
    group[split_rows(len(y), fit(X, y, group).seed_)[1][:600]] = 2
    with pytest.warns(ConvergenceWarning, match="not certified"):
        model = fit(X, y, group, bound=0.3)
    assert (model.feasible_, model.gap_upper_bound_) == (False, 1)


def test_a_lucky_pass_that_all_the_rows_contradict_is_not_kept(monkeypatch):
    always_choose(monkeypatch, 1)
    with pytest.warns(ConvergenceWarning, match="misses bound=0.1. So it is not certified"):
        model = fit(*draw(1200), confidence=0.9, bound=0.1)
    assert (model.feasible_, model.gap_upper_bound_) == (False, 1) and model.gap_ <= 0.1


def test_a_gap_that_no_column_can_move_is_tested_as_it_is():
    X, y, _ = draw(8000)
    model = fit(X, y, np.arange(8000) % 2, bound=0.08)
    assert model.feasible_ and model.gap_upper_bound_ < 0.08


def test_people_and_their_tested_rows_are_drawn_evenly():
    people = np.repeat([7, 3, 40, 5], [1, 2, 3, 14])
    draws = [shuffled_people(20, people, seed) for seed in range(2000)]
    places, one_each = map(np.array, zip(*draws, strict=True))
    assert (np.take_along_axis(places, one_each, 1) == np.arange(4)).all()
    assert (places[:, 6:] == places[:, 6:7]).all()
    expected = 2000 / 4 / np.repeat([1, 2, 3, 14], [1, 2, 3, 14])
    assert stats.chisquare(np.bincount(one_each[:, 0]), expected).pvalue > 0.01


def test_copies_of_a_persons_row_are_no_evidence():
    X, y, group = (part.repeat(30, axis=0) for part in draw(150))
    assert fit(X, y, group, bound=0.1).feasible_
    with pytest.warns(ConvergenceWarning, match=r"Too few rows: group . has \d\d people"):
        assert not fit(X, y, group, people=np.arange(4500) // 30, bound=0.1).feasible_


def test_no_row_of_a_held_out_person_trains_and_one_is_tested():
    rows = np.random.default_rng(0).integers(1500, size=5000)
    X, y, group = (part[rows] for part in draw(1500))
    model = fit(X, y, group, people=rows)
    assert model.feasible_ and describe(model).result.by_person
    assert not describe(fit(X, y, group)).result.by_person
    places, one_each = shuffled_people(5000, rows, model.seed_)
    untested = places < int(0.4 * len(one_each))
    untested[one_each] = False
    X[untested] *= -1
    other = fit(X, np.where(untested, 1 - y, y), group, people=rows)
    np.testing.assert_array_equal(other.decision_function(X), model.decision_function(X))


@pytest.mark.parametrize(
    ("constraint", "bound", "n_classes"),
    [
        ("demographic_parity", 0.1, 2),
        ("equal_opportunity", 0.1, 2),
        ("predictive_equality", 0.12, 2),
        ("equalized_odds", 0.12, 2),
        ("error_parity", 0.08, 2),
        ("predictive_parity", 0.1, 2),
        ("disparate_impact", 0.2, 2),
        (["demographic_parity", "error_parity"], [0.2, 0.1], 2),
        ("demographic_parity", 0.12, 3),
    ],
)
def test_each_criterion_on_rates_is_certified_and_holds(constraint, bound, n_classes):
    X, y, group = draw(8000, n_classes=n_classes)
    asked = {"constraint": constraint, "bound": bound, "pos_label": 1 if n_classes == 2 else None}
    model = pickle.loads(pickle.dumps(fit(X, y, group, **asked)))
    assert model.feasible_ is True
    assert np.shape(model.gap_upper_bound_) == np.shape(bound)
    assert np.all(population_gap(model, n_classes) <= model.gap_upper_bound_)
    assert np.all(model.gap_upper_bound_ <= np.array(bound))
    del asked["bound"]
    gap = fairness_gap(y, model.predict(X), sensitive_features=group, **asked)
    np.testing.assert_allclose(model.gap_, gap)


@pytest.mark.parametrize("part", [0, 1], ids=["training", "held out"])
@pytest.mark.parametrize("subgroup_depth", [None, 1])
def test_a_small_group_in_only_one_part_fails_by_name(part, subgroup_depth):
    X, y, group = draw(4000)
    names = np.array(["one", "two"], dtype=object)[group]
    model = fit(X, y, names, subgroup_depth=subgroup_depth)
    assert model.feasible_
    names[split_rows(len(y), model.seed_)[part][:8]] = "rare"
    with pytest.warns(ConvergenceWarning, match="group rare has 8 rows and needs about"):
        model = fit(X, y, names, subgroup_depth=subgroup_depth)
    assert model.feasible_ is False
    assert model.gap_upper_bound_ > 0.15


def test_a_group_without_positive_labels_fails_equal_opportunity():
    X, y, group = draw(4000)
    group[np.flatnonzero(y == 0)[:300]] = 2
    with pytest.warns(ConvergenceWarning, match="group 2 has 300 rows"):
        model = fit(X, y, group, constraint="equal_opportunity")
    assert (model.feasible_, model.gap_upper_bound_) == (False, 1)


@pytest.mark.parametrize(
    "settings", [{}, {"module": "curves"}, {"estimator": LogisticRegression()}]
)
def test_a_failed_test_leaves_the_model_that_no_confidence_gives(settings):
    X, y, group = draw(600)
    with pytest.warns(ConvergenceWarning, match="not certified .* confidence=None gives"):
        model = fit(X, y, group, bound=0.03, **settings)
    with warnings.catch_warnings(action="ignore"):
        plain = fit(X, y, group, bound=0.03, confidence=None, **settings)
    np.testing.assert_array_equal(model.predict_proba(X), plain.predict_proba(X))
    assert not describe(model).result.holds
    assert (model.gap_, len(model.history_)) == (plain.gap_, len(plain.history_))
    assert (model.feasible_, model.gap_upper_bound_) == (False, 1)


@quiet
def test_the_rows_that_the_warning_asks_for_are_enough():
    with pytest.warns(ConvergenceWarning) as caught:
        fit(*draw(200))
    needed = int(re.search(r"needs about ([\d,]+)", str(caught[0].message))[1].replace(",", ""))
    assert np.mean([fit(*draw(2 * needed, seed)).feasible_ for seed in range(15)]) >= 0.8
    assert np.mean([fit(*draw(needed // 2, seed)).feasible_ for seed in range(15)]) < 0.5


def test_overlapping_subgroups_are_certified():
    X, y, group = draw(8000)
    columns = pd.DataFrame({"g": group, "h": X[:, 2] > 0})
    model = fit(X, y, columns, subgroup_depth=2, bound=0.2)
    X, y, group = draw(60_000, 1)
    columns = pd.DataFrame({"g": group, "h": X[:, 2] > 0})
    gap = fairness_gap(y, model.predict(X), sensitive_features=columns, subgroup_depth=2)
    assert model.feasible_
    assert gap <= model.gap_upper_bound_ <= 0.2


def test_a_wrappers_own_predictions_are_what_is_tested():
    class Unfair:
        def scores(self, net, table):
            return table.values[:, 0]

        def decide(self, net, table):
            return (self.scores(net, table) > net.cut) * 1

    class Shifted(Unfair):
        def scores(self, net, table):
            return net.predictions(table).logits - 0.1

    with pytest.warns(ConvergenceWarning, match="not certified"):
        assert not fit(*draw(4000), vote=Unfair())[1].feasible
    inner, verdict = fit(*draw(4000), vote=Shifted())
    assert verdict.feasible
    assert not inner.feasible_
    assert np.isnan(inner.gap_upper_bound_)


def test_one_group_is_never_certified():
    X, y, group = draw(500)
    with pytest.warns(UserWarning, match="no two groups"):
        assert not fit(X, y, 0 * group).feasible_


class Costs(RateCriterion):
    name = "costs"
    rates = (Rate("cost", ((0, 1), (5, 0)), ((1, 1), (1, 1))),)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"constraint": "loss_parity"}, "loss_parity"),
        ({"constraint": ["error_parity", "wasserstein"]}, "wasserstein"),
        ({"constraint": Costs()}, "costs"),
        ({"constraint": None}, "constraint=None"),
        ({"bound": 0}, "bound=0"),
        ({"warm_start": True}, "warm_start"),
    ],
)
def test_settings_that_void_the_guarantee_are_refused_by_name(settings, name):
    with pytest.raises(ValueError, match=f"confidence cannot be combined with .*{name}"):
        fit(*draw(200), **settings)


@pytest.mark.parametrize("name", ["sample_weight", "partial_fit", "enforce_bound"])
def test_calls_that_void_the_guarantee_are_refused_by_name(name):
    X, y, group = draw(4000)
    model = fit(X, y, group)
    extra = {"sample_weight": np.ones(len(y))} if name == "sample_weight" else {}
    with pytest.raises(ValueError, match=f"confidence cannot be combined with {name}"):
        getattr(model, name, model.fit)(X, y, sensitive_features=group, **extra)


def test_a_class_seen_only_in_held_out_rows_is_refused():
    X, y, group = draw(4000)
    y[split_rows(len(y), fit(X, y, group).seed_)[1][0]] = 7
    with pytest.raises(ValueError, match="no training row of class 7"):
        fit(X, y, group)


@pytest.mark.parametrize(
    "wrapper",
    [
        partial(SmoothedClassifier, sigma=0.5, n_samples=50),
        partial(WDROBoundEstimator, radius=0.02),
    ],
    ids=["smoothing", "wdro"],
)
def test_wrappers_certify_their_final_predictions_and_never_train_on_held_out_rows(
    wrapper, monkeypatch
):
    X, y, group = draw(3000)
    inner = ConstrainedNNClassifier(
        bound=0.15,
        confidence=0.95,
        module="mlp",
        hidden_layer_sizes=(8,),
        max_epochs=6,
        learning_rate=0.05,
    )
    model = wrapper(estimator=inner.set_params(random_state=0), feature_scale="std", random_state=0)
    model.fit(X, y, sensitive_features=group)
    X_new, y_new, group_new = draw(10_000, 1)
    assert model.feasible_
    assert model.gap_ == fairness_gap(y, model.predict(X), sensitive_features=group)
    gap = fairness_gap(y_new, model.predict(X_new), sensitive_features=group_new)
    assert gap <= model.gap_upper_bound_ <= 0.15

    always_choose(monkeypatch, 0.5)
    expected = model.fit(X, y, sensitive_features=group).predict(X_new)
    _, held = split_rows(len(y), model.estimator_.seed_)
    X[held], y[held] = 3 * X[held], 1 - y[held]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(X, y, sensitive_features=group)
    np.testing.assert_array_equal(model.predict(X_new), expected)


def test_a_constant_model_is_named_and_does_not_hide_that_rows_are_too_few():
    X, y, _ = draw(1200)
    with pytest.warns(UserWarning) as caught:
        fit(0 * X, y, np.arange(1200) % 30)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "predicts one class" in messages
    assert "has 40 rows and needs about" in messages


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_x_val_does_not_set_the_names_of_the_columns(people):
    X, y, group = people
    X = X[["age", "hours"]]
    held = {"X_val": X[600:].to_numpy(), "y_val": y[600:], "sensitive_features_val": group[600:]}
    model = ConstrainedNNClassifier(bound=0.5, confidence=0.9, max_epochs=2, random_state=0)
    model.fit(X[:600], y[:600], sensitive_features=group[:600], **held)
    assert model.feature_names_in_.tolist() == ["age", "hours"]
