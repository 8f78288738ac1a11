"""Whatever `feasible_`, a certificate or an audit claims is true when it is measured directly."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from imblearn.over_sampling import RandomOverSampler
from imblearn.pipeline import make_pipeline as make_resampling_pipeline
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import NMF
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, StandardScaler, TargetEncoder
from torch import nn
from torch.nn import functional as F

from skfairdro import (
    ConstrainedNNClassifier,
    SmoothedClassifier,
    WDROBoundEstimator,
    audit,
)
from skfairdro._models.packing import pack
from skfairdro.metrics import fairness_gap

pytestmark = pytest.mark.filterwarnings("ignore")


def fair(*arguments, **settings):
    quick = {"hidden_layer_sizes": (8,), "max_epochs": 8, "learning_rate": 0.05, "random_state": 0}
    return ConstrainedNNClassifier(*arguments, **quick | settings)


def draw(n, seed=0, n_classes=2):
    """Rows, labels and two attributes, each of which the best model treats unequally."""
    rng = np.random.default_rng(seed)
    group, other = rng.integers(2, size=n), rng.integers(2, size=n)
    X = (rng.normal(size=(n, 3)) + np.c_[group, other, 0 * group]).round(1)
    merit = X.sum(axis=1) + 0.5 * rng.normal(size=n)
    return X, np.digitize(merit, [1] if n_classes == 2 else [0.2, 1.8]), group, other


def direct_gap(constraint, y, predicted, groups):
    """The gap by its definition, with no code of the package."""
    table = pd.DataFrame({"y": y, "predicted": predicted, "group": np.asarray(groups)})
    if constraint == "error_parity":
        return np.ptp((table.y != table.predicted).groupby(table.group).mean())
    gaps = []
    for label in np.unique(y):
        within = (
            [table]
            if constraint == "demographic_parity"
            else [table[y == label], table[y != label]]
        )
        gaps += [np.ptp((part.predicted == label).groupby(part.group).mean()) for part in within]
    return max(gaps)


class Stricter(ConstrainedNNClassifier):
    def predict(self, X):
        return self.classes_[(self.predict_proba(X)[:, -1] > 0.8) * 1]


def by_batch(X):
    return (X - X.mean(axis=0)) / (X.std(axis=0) + 1)


STEPS = {
    "none": [],
    "scaler": [StandardScaler()],
    "by batch": [FunctionTransformer(by_batch)],
    "cross-fitted": [TargetEncoder(target_type="continuous")],
    "inconsistent": [MinMaxScaler(clip=True), NMF(2, max_iter=5, random_state=0)],
    "sampler": [RandomOverSampler(random_state=0)],
}
BEFORE = {
    "none": lambda model: model,
    "smoothed": lambda model: SmoothedClassifier(model, n_samples=31, random_state=0),
    "robust": lambda model: WDROBoundEstimator(model, random_state=0),
    "subclass": lambda model: Stricter(**model.get_params()),
}
AFTER = {
    "none": None,
    "calibrated": CalibratedClassifierCV,
    "threshold": lambda frozen: FixedThresholdClassifier(frozen, threshold=0.7),
    "smoothed": lambda frozen: SmoothedClassifier(frozen, 1.0, n_samples=31),
    "robust": WDROBoundEstimator,
}
CODINGS = {
    "numbers": lambda codes: codes,
    "booleans": lambda codes: codes == 1,
    "text": lambda codes: np.array(["p", "q"])[codes],
    "named": lambda codes: pd.Series(codes, name="g"),
}


def often(first, others):
    return st.sampled_from([first, first, *others])


@settings(max_examples=80)
@given(
    constraint=st.sampled_from(["demographic_parity", "error_parity", "equalized_odds"]),
    n_classes=often(2, [3]),
    steps=often("none", STEPS),
    before=st.sampled_from(list(BEFORE)),
    after=often("none", AFTER),
    coding=st.sampled_from(list(CODINGS)),
    change=often("none", ["other attribute", "weights", "bound", "refit", "stream"]),
    seed=st.integers(0, 5),
)
def test_every_claim_of_a_composed_model_is_true(
    constraint, n_classes, steps, before, after, coding, change, seed
):
    X, y, group, other = draw(500, seed, n_classes)
    inner = fair(constraint, 0.06, min_group_size=1)
    if steps == "sampler":  # the groups must be resampled with the rows
        X, inner.sensitive_columns = np.c_[X, group], 3
    model = make_resampling_pipeline(*map(clone, STEPS[steps]), BEFORE[before](inner))
    given = (
        {}
        if steps == "sampler"
        else {f"{model.steps[-1][0]}__sensitive_features": CODINGS[coding](group)}
    )
    last = model.fit(X, y, **given)[-1]
    if steps in ("none", "scaler") and before != "subclass" and last.feasible_:
        assert direct_gap(constraint, y, model.predict(X), group) <= 0.06 + 1e-12

    owner = getattr(last, "estimator_", last)
    if change == "weights":
        with torch.no_grad():
            last.module_.stem.linear.weight[:, 0] += 1
    elif change == "bound":
        owner.set_params(bound=0.001)
    elif change in ("refit", "stream") and steps == "none":
        refit = owner.fit if change == "refit" else owner.partial_fit
        refit(X, y, sensitive_features=CODINGS[coding](other))
    if (
        AFTER[after]
        and steps not in ("by batch", "cross-fitted")
        and (after != "threshold" or n_classes == 2)
    ):
        model = AFTER[after](FrozenEstimator(model)).fit(X, y)

    audited = other if change == "other attribute" else group
    report = audit(model, X, y, sensitive_features=CODINGS[coding](audited), max_certified_rows=0)
    if report.guarantee != "none":
        assert direct_gap(constraint, y, model.predict(X), audited) <= owner.bound + 1e-12
    elif (steps, after, change) == ("none", "none", "none") and before != "subclass":
        assert not last.feasible_  # a true claim is not withheld


def ten_classes(n, seed):
    """The best classifier errs on 5% of one group and 25% of the other."""
    rng = np.random.default_rng(seed)
    group, label = rng.integers(2, size=n), rng.integers(10, size=n)
    noisy = rng.random(n) < np.where(group, 0.25, 0.05)
    X = np.eye(10)[label] + 0.05 * rng.normal(size=(n, 10))
    return X, np.where(noisy, (label + rng.integers(1, 10, size=n)) % 10, label), group


def test_error_parity_counts_every_wrong_decision():
    X, y, group = ten_classes(3000, 0)
    model = WDROBoundEstimator(LogisticRegression(), 0.01).fit(X, y)
    true = direct_gap("error_parity", y, model.predict(X), group)
    assert true > 0.15
    assert fairness_gap(
        y, model.predict(X), sensitive_features=group, constraint="error_parity"
    ) == pytest.approx(true)
    gap = model.certify(X, y, None, group, "error_parity").gap
    assert gap.empirical == pytest.approx(true) and true < gap.lower <= gap.upper
    confident = fair("error_parity", 0.06, confidence=0.9).fit(X, y, sensitive_features=group)
    X, y, group = ten_classes(30_000, 1)
    assert direct_gap("error_parity", y, confident.predict(X), group) <= confident.gap_upper_bound_


@pytest.mark.parametrize("solver", ["auto", "alm"])
def test_error_parity_is_met_with_three_classes(solver):
    X, y, group, _ = draw(3000, n_classes=3)
    X[:, 2] += 2 * group * np.random.default_rng(0).normal(size=3000)
    model = fair("error_parity", 0.04, solver=solver, learning_rate="auto", max_epochs="auto")
    assert fair("error_parity", 1).fit(X, y, sensitive_features=group).gap_ > 0.1
    assert model.fit(X, y, sensitive_features=group).feasible_ and model.score(X, y) > 0.5
    assert direct_gap("error_parity", y, model.predict(X), group) <= 0.04


@pytest.mark.parametrize(
    ("n_classes", "constraint"), [(2, "equalized_odds"), (3, "equal_opportunity")]
)
def test_a_rate_that_one_of_two_groups_lacks_leaves_the_gap_undefined(n_classes, constraint):
    X, y, group, _ = draw(900, n_classes=n_classes)
    y[(group == 0) & (y == n_classes - 1)] = 0
    with pytest.warns(UndefinedMetricWarning, match="in one of its rates"):
        assert np.isnan(fairness_gap(y, y, sensitive_features=group, constraint=constraint))
    with pytest.warns(UserWarning, match="cannot be met in full"):
        model = fair(constraint, 0.3).fit(X, y, sensitive_features=group)
    assert np.isnan(model.gap_) and not model.feasible_ and model.score(X, y) > 0.6
    assert audit(model, X, y, sensitive_features=group).guarantee == "none"


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_wrong_verdict_of_format_1_is_withdrawn_when_it_opens(n_classes):
    X, y, group, _ = draw(600, n_classes=n_classes)
    y[group == 0] *= n_classes == 3
    model = fair("error_parity" if n_classes == 3 else "equalized_odds", 1)
    state = vars(model.fit(X, y, sensitive_features=group)).copy()
    net, result = state.pop("_net"), state.pop("_fairness")
    names = ("coverage", "gap_upper_bound", "groups", "pos_label", "threshold")
    state |= {f"{name}_": getattr(result, name) for name in names} | {
        "gap_": 0.0,
        "feasible_": True,
    }
    state |= {
        "encoder_": net.encoder,
        "module_": net.module,
        "_asked": [[[model.constraint, 1]], None],
    }
    opened = object.__new__(ConstrainedNNClassifier)
    with pytest.warns(UserWarning, match="did not measure all of it"):
        opened.__setstate__(pack(state) | {"format_version": 1})
    assert np.isnan(opened.gap_) and not opened.feasible_
    np.testing.assert_array_equal(opened.predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("depth", "named"), [(1, r"race=2 \(25 rows"), (2, r"sex=1, race=2 \(9 rows")]
)
def test_a_small_subgroup_shows_in_the_warnings_the_coverage_and_the_report(depth, named):
    X, y, sex, race = draw(1000)
    n_rare = 25 if depth == 1 else 50
    race[:n_rare], sex[:n_rare] = 2, np.arange(n_rare) < 9
    columns = pd.DataFrame({"sex": sex, "race": race})
    with pytest.warns(UserWarning, match=named):
        model = fair(bound=0.3, subgroup_depth=depth).fit(X, y, sensitive_features=columns)
    assert model.coverage_ == pytest.approx(0.975 if depth == 1 else 0.991)
    report = audit(model, X, y, sensitive_features=columns)
    assert re.search(named, " ".join(report.summary)) and "not fully cover" in " ".join(
        report.summary
    )
    assert report.gaps.loc["demographic_parity", "coverage"] == model.coverage_


@pytest.mark.parametrize("recode", [lambda race: race == 1, lambda race: race.clip(upper=2)])
def test_an_attribute_that_inherits_a_name_and_some_labels_is_not_the_bounded_one(recode):
    X, y, group, other = draw(8000)
    race = pd.Series(np.where(group, 1, 2 + other), name="race")
    model = fair().fit(X[:4000], y[:4000], sensitive_features=recode(race)[:4000])
    for rows in (slice(4000), slice(4000, None)):
        assert audit(model, X[rows], sensitive_features=recode(race)[rows]).guarantee != "none"
        assert audit(model, X[rows], sensitive_features=race[rows]).guarantee == "none"


def test_unnamed_groups_keep_the_claim_on_new_rows_unless_they_belie_it():
    X, y, group, other = draw(12_000)
    model = fair().fit(X[:4000], y[:4000], sensitive_features=group[:4000])
    assert "was not checked" in " ".join(
        audit(model, X[4000:], sensitive_features=group[4000:]).summary
    )
    assert audit(model, X[4000:], sensitive_features=other[4000:]).guarantee == "none"


def test_a_module_is_an_assumption_and_a_pretrained_one_voids_the_confidence():
    X, y, group, _ = draw(3000)
    torch.manual_seed(0)
    model = fair(bound=0.4, confidence=0.9, module=nn.Linear(3, 1))
    report = audit(model.fit(X, y, sensitive_features=group), X, sensitive_features=group)
    assert report.guarantee == "population" and "module that was passed in" in " ".join(
        report.summary
    )
    with pytest.warns(UserWarning, match="trained before"):
        model.set_params(module=model.module_).fit(X, y, sensitive_features=group)
    assert audit(model, X, sensitive_features=group).guarantee == "none"


class LiveDropout(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.1))


@pytest.mark.parametrize("kind", [ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator])
@pytest.mark.parametrize(
    ("module", "how"),
    [
        (LiveDropout(3, 1), "at random"),
        (nn.Sequential(nn.BatchNorm1d(3, track_running_stats=False), nn.Linear(3, 1)), "company"),
    ],
)
def test_a_module_that_is_no_function_of_one_row_is_refused(kind, module, how):
    X, y, group, _ = draw(200)
    with pytest.raises(ValueError, match=how):
        kind(module=module, max_epochs=1).fit(X, y, sensitive_features=group)
    assert fair(None, module=module).fit(X, y).n_iter_  # nothing is claimed of this one


@pytest.mark.parametrize("wrapper", [SmoothedClassifier, WDROBoundEstimator])
def test_a_step_that_scales_by_batch_is_refused(wrapper):
    X, y, _, _ = draw(200)
    with pytest.raises(ValueError, match="company of other rows"):
        wrapper(make_pipeline(FunctionTransformer(by_batch), LogisticRegression())).fit(X, y)
    outside = make_pipeline(FunctionTransformer(by_batch), wrapper(max_epochs=1)).fit(X, y)
    report = audit(outside, X, y, sensitive_features=y)
    assert report.radii is None and report.shift is None and "company" in " ".join(report.summary)


def test_a_certificate_says_what_moved_whatever_the_groups_are_called(people):
    X, y, _ = people
    X = X[["age", "hours"]].assign(old=(X["age"] >= 40) * 1.0)
    model = WDROBoundEstimator(LogisticRegression(), 2, order=np.inf).fit(X, y)
    named, renamed = (
        model.certify(X, y, None, (X["age"] >= 40).rename(name)) for name in ("age", "senior")
    )
    assert named.gap.upper == renamed.gap.upper and (named.fixed, named.fixed_for_gap) == (
        [],
        ("old",),
    )
    moved = named.gap.witness.X - X.iloc[named.gap.witness.source].to_numpy()
    assert moved.any().to_dict() == {"age": True, "hours": True, "old": False}


def test_radii_are_not_sold_as_a_promise_about_predict():
    X, y, group, _ = draw(300)
    model = SmoothedClassifier(n_samples=15, max_epochs=5, random_state=0).fit(X, y)
    with pytest.warns(UserWarning, match="n_samples=15, predict misses the certified label 21%"):
        model.certify(X[:3], 200)
    text = " ".join(audit(model, X, sensitive_features=group, max_certified_rows=9).summary)
    assert "unlimited votes" in text and "stay the same" not in text


def test_the_quick_interval_for_many_classes_covers_the_true_gap():
    rng, covered = np.random.default_rng(0), 0
    shares = rng.dirichlet(np.ones(15), 2)
    for _ in range(40):
        predicted = np.concatenate([rng.choice(15, 400, p=p) for p in shares])
        gaps = audit(y_pred=predicted, sensitive_features=np.arange(800) // 400).gaps
        low, high = gaps.loc["demographic_parity", ["gap_low", "gap_high"]]
        covered += 0 < low <= np.abs(shares[0] - shares[1]).max() <= high < 0.5
    assert covered >= 38
