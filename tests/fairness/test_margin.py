"""The default keeps the bound for new people, and says truthfully what they will get."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold
from sklearn.neighbors import KNeighborsClassifier
from skorch.callbacks import Callback

from skfairdro import ConstrainedNNClassifier, ConstrainedNNRegressor
from skfairdro._data.groups.arguments import GroupData
from skfairdro._models.verdict import FairnessRequest
from skfairdro.fairness._auto._multipliers import Multipliers
from skfairdro.fairness._margin import cell_margins
from skfairdro.fairness._task import FairnessTask
from skfairdro.metrics._intervals.noise import Noise

pytestmark = pytest.mark.filterwarnings("ignore:The rows cannot support")


def applicants(n, seed):
    """One column tells a little of the group, and eleven let a net learn it by heart."""
    rng = np.random.default_rng(seed)
    group, X = rng.integers(2, size=n), rng.normal(size=(n, 12))
    X[:, 0] += 0.6 * group - 0.3
    merit = X[:, 0] + X[:, 1]
    return X, 1 * (merit + 0.5 * rng.logistic(size=n) > 0), group, merit


X_NEW, Y_NEW, GROUP_NEW, _ = applicants(60_000, 99)


def new_gap(model):
    return np.ptp(pd.Series(model.predict(X_NEW)).groupby(GROUP_NEW).mean().to_numpy())


def test_new_people_get_the_bound_and_an_interval_that_covers_them():
    gaps, covered = {"auto": [], None: []}, []
    for seed in range(10):
        X, y, group, _ = applicants(2500, seed)
        for margin, found in gaps.items():
            model = ConstrainedNNClassifier(bound=0.05, margin=margin, random_state=seed)
            found.append(new_gap(model.fit(X, y, sensitive_features=group)))
            assert model.feasible_ and model.gap_ <= 0.05
            if margin is None:
                assert model.cross_fitted_gap_ is model.cross_fitted_interval_ is None
            else:
                low, high = model.cross_fitted_interval_
                covered.append(low <= found[-1] <= high < low + 4.5 * 0.02)  # the error is 0.02
    broken = {margin: np.sum(np.array(found) > 0.05) for margin, found in gaps.items()}
    assert broken["auto"] <= 2 and broken[None] >= 5 and sum(covered) >= 8


@pytest.mark.parametrize("module", ["curves", "mlp"])
@pytest.mark.parametrize("margin", [0, 3])
def test_a_number_is_that_many_standard_errors(margin, module):
    X, _, group, merit = applicants(4000, 0)
    model = ConstrainedNNRegressor(bound=0.3, margin=margin, module=module, random_state=0)
    predicted = model.fit(X, merit, sensitive_features=group).predict(X)
    error = predicted.std() * np.sqrt((1 / np.bincount(group)).sum())
    assert (model.cross_fitted_gap_ is None) == (module == "mlp")
    assert margin - 0.2 < (0.3 - (model.cross_fitted_gap_ or model.gap_)) / error < margin + 1


@pytest.mark.parametrize("by_hand", [True, False], ids=["derived", "autograd"])
def test_a_row_teaches_nothing_to_the_member_that_leaves_it_out(by_hand):
    class FirstStep(Callback):
        def on_train_begin(self, net, **kwargs):
            training = net.training
            for method in training.methods:
                method.start(training)
            (solver,) = (each for each in training.methods if isinstance(each, Multipliers))
            for constraint in solver._constraints:
                constraint.multipliers[...] = [3.0, -3.0]
                constraint.refresh()
            if not by_hand:
                training._backprop = None
            training.backward(training.batch(np.flatnonzero(training.left_out == 2)))
            sizes.extend(training.architecture.members.weights[0].grad.norm(dim=(1, 2)).tolist())

    X, y, group, _ = applicants(400, 0)
    sizes = []
    ConstrainedNNClassifier(callbacks=[FirstStep()], max_epochs=1, shrinkage=0, random_state=0).fit(
        X, y, sensitive_features=group
    )
    assert [size > 0 for size in sizes] == [True, True, False, True]


def test_a_correction_trusts_no_column_that_foretells_the_groups_by_chance():
    X, y, group, _ = applicants(1500, 0)
    X = np.c_[X, np.random.default_rng(0).normal(size=(1500, 20))]
    X[:, 5] = np.where(group, 2, 0.5) * X[:, 5]  # only a curve can see this
    model = ConstrainedNNClassifier(estimator=LogisticRegression(), max_epochs=0, repair=False)
    with pytest.warns(ConvergenceWarning):
        specs = [
            model.set_params(margin=m).fit(X, y, sensitive_features=group).module_.spec
            for m in ("auto", None)
        ]
    trusted = [np.array(s["curved"])[np.array(s["variances"]["increments"]) > 0] for s in specs]
    assert trusted[0].tolist() == [5] and len(trusted[1]) > 3


def cells_of(data, weight=None, **request):
    n = len(data.sensitive_features if data.sensitive_proba is None else data.sensitive_proba)
    request = FairnessRequest("demographic_parity", 0.1, **request)
    weight = np.ones(n) if weight is None else weight
    return FairnessTask.read(request, np.zeros((n, 1)), None, weight, [0, 1], data).constraints[0][
        0
    ]


@pytest.mark.parametrize(
    "design", ["plain", "weights", "light", "people", "probabilities", "subgroups"]
)
def test_sampling_errors_are_those_of_repeated_samples(design):
    rng, n = np.random.default_rng(0), 3000
    people = np.arange(n) // (5 if design == "people" else 1)
    group, share = (rng.random(n) < 0.2)[people], rng.beta(1, 2, n)
    data = {
        "people": GroupData(group, groups=people),
        "probabilities": GroupData(sensitive_proba=np.c_[share, 1 - share]),
        "subgroups": GroupData(np.c_[group, share > 0.3]),
    }.get(design, GroupData(group))
    weight = {"weights": rng.lognormal(size=n, sigma=0.7), "light": 1 - 0.98 * group}.get(design)
    cells = cells_of(data, weight, subgroup_depth=2 if design == "subgroups" else None)
    samples = [1 * (rng.random(n) < 0.4)[people] for _ in range(600)]
    gaps = [cells.gap(each) for each in samples]
    noises = [Noise(cells, each, None) for each in samples[:40]]
    by_chance = np.mean([each.errors_by_chance(0.9) * each.errors.max() for each in noises])
    assert by_chance == pytest.approx(np.quantile(gaps, 0.9), rel=0.12)
    assert np.mean([each.floor(0.025) > 0 for each in noises]) <= 0.15


def test_any_two_groups_are_kept_their_own_errors_inside_the_bound():
    sizes = np.array([9000, 4000, 1500, 800])
    predicted = 1 * (np.random.default_rng(0).random(sizes.sum()) < 0.5)
    noise = Noise(cells_of(GroupData(np.arange(4).repeat(sizes))), predicted, None)
    margins = cell_margins(noise, 0.2, 2, noise.distances).ravel()
    errors = 0.5 * np.sqrt(1 / sizes[:, None] + 1 / sizes)
    times = ((margins[:, None] + margins) / errors)[np.triu_indices(4, 1)]
    assert_allclose(times[0], 2, rtol=0.08)
    assert (times > 1.85).all() and (times < 2.8).all()


def test_the_warning_asks_for_as_many_rows_as_would_do():
    X, y, group, _ = applicants(600, 0)
    model = ConstrainedNNClassifier(bound=0.04, max_epochs=20, random_state=0)
    with pytest.warns(UserWarning) as caught:
        model.fit(X, y, sensitive_features=group)
    (message,) = (str(each.message) for each in caught)
    needed = int(message.split("needs about ")[1].split(";")[0].replace(",", ""))
    assert needed == pytest.approx(1.35 * 2 * (1.645 * 0.5 / 0.04) ** 2, rel=0.2)
    X, y, group, _ = applicants(2 * needed, 1)
    with warnings.catch_warnings(action="error"):
        assert model.fit(X, y, sensitive_features=group).feasible_


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_noise_of_a_small_group_is_not_chased():
    losses = []
    for seed in range(3):
        X, y, group, merit = applicants(4000, seed)
        model = ConstrainedNNClassifier(bound=0.05, random_state=0)
        before = model.fit(X, y, sensitive_features=group).score(X_NEW, Y_NEW)
        # Of 55 people who are like everyone else, 33 happen to deserve approval.
        group[np.r_[np.flatnonzero(merit > 0)[:33], np.flatnonzero(merit < 0)[:22]]] = 2
        losses.append(before - model.fit(X, y, sensitive_features=group).score(X_NEW, Y_NEW))
        assert new_gap(model) <= 0.05
    assert max(losses) < 0.005


@pytest.mark.filterwarnings("ignore:The bound on")
@pytest.mark.parametrize(
    "shift, margin, feasible", [(5, "auto", False), (0, "auto", True), (5, None, True)]
)
def test_a_group_too_small_to_count_cannot_be_far_outside_the_bound(shift, margin, feasible):
    X, _, group, _ = applicants(3000, 0)
    group[:25], X[:25, 1] = 2, X[:25, 1] - shift
    model = ConstrainedNNClassifier(margin=margin, random_state=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        model.fit(X, X[:, 0] + X[:, 1] > 0, sensitive_features=group)
    assert model.gap_ <= 0.05 and model.feasible_ == feasible
    assert any("Group 2 is under min_group_size" in str(w.message) for w in caught) != feasible


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("constraint", [None, "demographic_parity"])
def test_a_selection_rate_around_a_forest_is_for_new_rows(constraint):
    X, y, group, _ = applicants(2000, 0)
    forest = RandomForestClassifier(30, min_samples_leaf=3)
    model = ConstrainedNNClassifier(constraint, estimator=forest, cv=3, selection_rate=0.1)
    model.set_params(random_state=0).fit(X, y, sensitive_features=group)
    assert model.predict(X_NEW[:10_000]).mean() == pytest.approx(0.1, abs=0.025)
    model.set_params(margin=None).fit(X, y, sensitive_features=group)
    assert model.predict(X).mean() == pytest.approx(0.1, abs=0.01)


def test_a_frozen_forest_cannot_place_a_selection_rate_on_its_own_rows():
    X, y, _, _ = applicants(1000, 0)
    forest = FrozenEstimator(RandomForestClassifier(30, random_state=0).fit(X, y))
    with pytest.raises(ValueError, match=r"by heart|has seen|training rows"):
        ConstrainedNNClassifier(None, estimator=forest, selection_rate=0.1).fit(X, y)


def visits(n_people):
    X, y, group, _ = applicants(n_people, 0)
    people = np.random.default_rng(0).permutation(np.arange(n_people).repeat(4))
    return X[people], y[people], group[people], people


def test_repeating_each_person_does_not_narrow_the_interval():
    X, y, group, people = visits(1000)
    model = ConstrainedNNClassifier(bound=0.5, max_epochs=8, random_state=0)
    widths = [
        np.ptp(model.fit(X, y, sensitive_features=group, groups=ids).cross_fitted_interval_)
        for ids in (people, None)
    ]
    assert widths == pytest.approx(4.1 * np.sqrt([1 / 1000, 1 / 4000]), rel=0.15)


@pytest.mark.filterwarnings("ignore:The bound on")
def test_one_persons_rows_are_no_evidence_about_a_group():
    X, _, group, _ = applicants(3000, 0)
    group[:25], X[:25, 1], people = 2, X[:25, 1] - 5, np.arange(3000).clip(24)
    model = ConstrainedNNClassifier(random_state=0)
    model.fit(X, X[:, 0] + X[:, 1] > 0, sensitive_features=group, groups=people)
    assert model.feasible_ and np.isnan(model.groups_.loc[2, "selection_rate"])
    with pytest.raises(ValueError, match=r"names only 3\. .* sensitive_features"):
        model.fit(X, X[:, 0] > 0, sensitive_features=group, groups=group)


def test_no_split_in_training_parts_a_person():
    class Watch(Callback):
        monitor = "valid_loss"

        def on_epoch_begin(self, net, dataset_train, dataset_valid, **kwargs):
            sides.extend([net.training.left_out, np.isin(range(len(y)), dataset_valid.rows)])

    (X, y, group, people), sides = visits(200), []
    model = ConstrainedNNClassifier(bound=0.5, callbacks=[Watch()], max_epochs=1, random_state=0)
    model.fit(X, y, sensitive_features=group, groups=[f"p{each}" for each in people])
    for side in sides:
        assert np.ptp(1 * side) and pd.Series(side).groupby(people).nunique().eq(1).all()
    assert len(sides) == 2


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_an_estimator_is_not_scored_on_the_people_that_it_has_learnt():
    X, _, group, people = visits(400)
    # Only someone who remembers each person can tell these labels, which are the groups.
    model = ConstrainedNNClassifier(bound=1, estimator=KNeighborsClassifier(1), repair=False)
    model.set_params(max_epochs=0, random_state=0)
    assert model.fit(X[:, 1:], group, sensitive_features=group).cross_fitted_gap_ > 0.9
    model.fit(X[:, 1:], group, sensitive_features=group, groups=people)
    assert model.cross_fitted_gap_ < 0.15
    with pytest.raises(ValueError, match="one person on both sides"):
        model.set_params(cv=KFold(3)).fit(X, group, sensitive_features=group, groups=people)


def test_enforce_bound_aims_inside_and_estimates_nothing():
    X, y, group, _ = applicants(3000, 0)
    model = ConstrainedNNClassifier(bound=0.5, random_state=0).fit(X, y, sensitive_features=group)
    assert new_gap(model) > 0.12
    X, _, group, _ = applicants(5000, 1)
    model.set_params(bound=0.06).enforce_bound(X, sensitive_features=group)
    assert model.feasible_ and 0.02 < model.gap_ < 0.045 and model.cross_fitted_gap_ is None
    assert new_gap(model) <= 0.06


def test_a_bound_that_no_rates_can_break_costs_nothing():
    X, _, group, _ = applicants(600, 0)
    X[:, 0] += 3.5 * group
    model = ConstrainedNNClassifier(bound=1, max_epochs=30, random_state=0)
    assert model.fit(X, group, sensitive_features=group).gap_ > 0.93
    assert not model.history_["multiplier"].any()


def test_a_fit_without_a_bound_leaves_no_row_out():
    X, y, group, _ = applicants(500, 0)
    fits = [
        ConstrainedNNClassifier(None, margin=m, max_epochs=5, random_state=0)
        for m in ("auto", None)
    ]
    first, second = (each.fit(X, y, sensitive_features=group).module_.parameters() for each in fits)
    assert all(map(torch.equal, first, second))


def test_groups_shows_each_class_and_attributes_have_their_own_intervals():
    X, _, group, merit = applicants(3000, 0)
    y, people = np.array(list("abc"))[np.digitize(merit, [-1, 1])], {"g": group, "h": X[:, 5] > 0}
    model = ConstrainedNNClassifier(bound={"g": 0.1, "h": 0.2}, max_epochs=20, random_state=0)
    predicted = model.fit(X, y, sensitive_features=people).predict(X)
    rates = model.groups_.loc["g", [f"selection_rate[{label}]" for label in "abc"]]
    assert_allclose(rates, pd.crosstab(group, predicted, normalize="index"))
    low, high = model.cross_fitted_interval_
    assert_array_equal([low.index, high.index], [["g", "h"]] * 2)
    assert ((low <= model.cross_fitted_gap_) & (model.cross_fitted_gap_ < high)).all()
