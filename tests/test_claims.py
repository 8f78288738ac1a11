"""Whatever `feasible_`, a certificate or an audit claims is true when it is measured directly."""

import re
import warnings
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import NMF, PCA
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    OneHotEncoder,
    StandardScaler,
    TargetEncoder,
)
from sklearn.tree import DecisionTreeClassifier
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
    return ConstrainedNNClassifier(*arguments, **quick | {"module": "mlp"} | settings)


def draw(n, seed=0, n_classes=2):
    """Rows, labels and two attributes, each of which the best model treats unequally."""
    rng = np.random.default_rng(seed)
    group, other = rng.integers(2, size=n), rng.integers(2, size=n)
    X = (rng.normal(size=(n, 3)) + np.c_[group, other, 0 * group]).round(1)
    merit = X.sum(axis=1) + 0.5 * rng.normal(size=n)
    return X, np.digitize(merit, [1] if n_classes == 2 else [0.2, 1.8]), group, other


def said(report):
    return " ".join(report.findings + report.guarantee_notes)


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
}
make_resampling_pipeline = make_pipeline
with suppress(ImportError):  # imbalanced-learn can lag behind scikit-learn
    from imblearn.over_sampling import RandomOverSampler
    from imblearn.pipeline import make_pipeline as make_resampling_pipeline

    STEPS["sampler"] = [RandomOverSampler(random_state=0)]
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
    margin=st.sampled_from(["auto", None]),
    module=often("mlp", ["curves"]),  # only curves have rows that they have not learnt
    seed=st.integers(0, 5),
)
def test_every_claim_of_a_composed_model_is_true(
    constraint, n_classes, steps, before, after, coding, change, margin, module, seed
):
    X, y, group, other = draw(500, seed, n_classes)
    inner = fair(constraint, 0.06, margin=margin, module=module, min_group_size=1)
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
        net = last.module_
        with torch.no_grad():
            (net.stem.linear.weight if module == "mlp" else next(net.parameters()))[..., 0] += 1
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
        assert not last.gap_ <= 0.06 and not last.feasible_  # a true claim is not withheld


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
    gap = model.certify(X, y, sensitive_features=group, constraint="error_parity").gap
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


def reopened(model, **verdict):
    """``model`` as it opens from format 1, where ``verdict`` replaces some fitted attributes."""
    state = vars(model).copy()
    net, result = state.pop("_net"), state.pop("_fairness")
    names = ("gap", "feasible", "coverage", "gap_upper_bound", "groups", "pos_label", "threshold")
    state |= {f"{name}_": getattr(result, name) for name in names} | verdict
    state |= {"constraint": result.request.constraint, "bound": result.request.bound}
    asked = [[state["constraint"], state["bound"]]], None
    state |= {"encoder_": net.encoder, "module_": net.module, "_asked": asked}
    opened = object.__new__(ConstrainedNNClassifier)
    opened.__setstate__(pack(state) | {"format_version": 1})
    return opened


@pytest.mark.parametrize(
    ("n_classes", "constraint"),
    [(2, "equalized_odds"), (3, "error_parity"), (3, "equal_opportunity"), (3, "equalized_odds")],
)
def test_a_wrong_verdict_of_format_1_is_withdrawn_when_it_opens(n_classes, constraint):
    X, y, group, _ = draw(600, n_classes=n_classes)
    y[(group == 0) & (y == n_classes - 1)] = 0
    model = fair(constraint, 1).fit(X, y, sensitive_features=group)
    with pytest.warns(UserWarning, match="did not measure all of it"):
        opened = reopened(model, gap_=0.0, feasible_=True)
    assert np.isnan(opened.gap_) and not opened.feasible_
    np.testing.assert_array_equal(opened.predict(X), model.predict(X))


@pytest.mark.parametrize(("depth", "n_rare"), [(1, 25), (2, 50)])
def test_the_coverage_of_format_1_is_unknown_where_it_dropped_subgroups(depth, n_rare):
    X, y, sex, race = draw(1000)
    race[:n_rare], sex[:n_rare] = 2, np.arange(n_rare) < 9
    columns = pd.DataFrame({"sex": sex, "race": race})
    model = fair(bound=0.3, subgroup_depth=depth).fit(X, y, sensitive_features=columns)
    with pytest.warns(UserWarning, match="coverage_ is unknown"):
        opened = reopened(model, coverage_=1.0, groups_=model.groups_.query("counted"))
    assert np.isnan(opened.coverage_) and opened.feasible_ and opened.gap_ == model.gap_
    assert "not fully cover" in said(audit(opened, X, y, sensitive_features=columns))


@pytest.mark.parametrize(
    ("constraint", "groups"),
    [
        ("equalized_odds", "none"),
        ("error_parity", "none"),
        ("equal_opportunity", "one column"),
        ("demographic_parity", "one lacks a class"),
        ("demographic_parity", "subgroups"),
    ],
)
def test_a_right_verdict_of_format_1_opens_unchanged_and_in_silence(constraint, groups):
    X, y, group, other = draw(1200, n_classes=3)
    y[(group == 0) & (y == 2) & (groups == "one lacks a class")] = 0
    given = {"none": None, "subgroups": np.c_[group, other]}.get(groups, group)
    if given is None:  # format 1 took a criterion without groups
        model = fair("auto", "auto").fit(X, y)
        request = replace(model._fairness.request, constraint=constraint)
        model._fairness = replace(model._fairness, request=request)
    else:
        model = fair(constraint, 1, subgroup_depth=2).fit(X, y, sensitive_features=given)
    with warnings.catch_warnings(action="error"):
        opened = reopened(model)
    for name in ("gap_", "feasible_", "coverage_"):
        np.testing.assert_equal(getattr(opened, name), getattr(model, name))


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
    assert re.search(named, said(report)) and "not fully cover" in said(report)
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
    assert "was not checked" in said(audit(model, X[4000:], sensitive_features=group[4000:]))
    assert audit(model, X[4000:], sensitive_features=other[4000:]).guarantee == "none"


def claim(model, X, y, groups=None):
    report = audit(model, X, y, sensitive_features=groups, max_certified_rows=0)
    return report.guarantee, said(report)


@pytest.mark.parametrize("confidence", [None, 0.9])
@pytest.mark.parametrize("constraint", ["demographic_parity", "equal_opportunity"])
def test_other_groups_of_the_same_name_and_sizes_are_told_by_their_rates(constraint, confidence):
    rng = np.random.default_rng(0)
    race, X = pd.Series(rng.integers(1, 4, 12_000), name="race"), rng.normal(size=(12_000, 2))
    X[:, 0] += 1.5 * (race == 2) - 1.5 * (race == 3)
    y = (X.sum(axis=1) + rng.normal(size=12_000) > 0) * 1
    model = fair(constraint, 0.15, confidence=confidence)
    model.fit(X[:8000], y[:8000], sensitive_features=(race == 1)[:8000])
    for labels in (y[8000:], None):
        scope, text = claim(model, X[8000:], labels, (race == 1)[8000:])
        assert scope != "none" and "are the same attribute" in text
        assert claim(model, X[8000:], labels, (race == 2)[8000:])[0] == "none"
    assert "same attribute" not in claim(model, X[:8000], y[:8000], (race == 1)[:8000])[1]


@pytest.mark.parametrize(("fitted", "audited"), [(0.5, 0.3), (0.015, 0.05)])
def test_other_groups_of_the_same_name_and_rates_are_told_by_their_sizes(fitted, audited):
    X, y, _, _ = draw(12_000)
    age = pd.Series(np.random.default_rng(1).random(12_000), name="age")
    model = fair(bound=0.3).fit(X[:6000], y[:6000], sensitive_features=(age < fitted)[:6000])
    assert claim(model, X[6000:], None, (age < fitted)[6000:])[0] == "training rows"
    assert claim(model, X[6000:], None, (age < audited)[6000:])[0] == "none"


def test_groups_that_the_model_reads_itself_keep_the_claim_in_another_mix():
    X, y, group, other = draw(6000)
    X = pd.DataFrame(X, columns=list("abc")).assign(sex=group)
    model = fair(sensitive_columns="sex").fit(X[:2000], y[:2000])
    new = X[2000:][((group == 0) | (other + y == 2))[2000:]]
    scope, text = claim(model, new, None)
    assert scope == "training rows" and "same attribute" not in text
    assert claim(model, new, None, 1 - new["sex"])[0] == "none"


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_a_default_label_is_no_name(frame):
    X, y, group, other = draw(8000)
    model = fair().fit(X[:4000], y[:4000], sensitive_features=frame(group[:4000]))
    for honest in (frame(group[4000:]), pd.DataFrame(group[4000:]), group[4000:]):
        assert "was not checked" in claim(model, X[4000:], None, honest)[1]
    assert claim(model, X[4000:], None, frame(other[4000:]))[0] == "none"
    assert claim(model, X[4000:], None, pd.Series(group[4000:], name=1))[0] == "none"


@pytest.mark.parametrize(
    ("pca", "expected"),
    [
        (PCA(2), "training rows"),
        (PCA(2, whiten=True), "training rows"),
        (PCA(2, svd_solver="randomized", random_state=0), "none"),
        (PCA(whiten=True, svd_solver="full"), "none"),
    ],
)
def test_pca_is_trusted_only_where_it_projects_as_it_did_in_training(pca, expected):
    X, y, group, _ = draw(600)
    X = np.c_[X, X[:, 0] + X[:, 1]]
    for step in (clone(pca), make_column_transformer((pca, [0, 1, 2, 3]))):
        model = make_pipeline(step, fair())
        model.fit(X, y, constrainednnclassifier__sensitive_features=group)
        assert model[-1].feasible_ and claim(model, X, y, group)[0] == expected


@pytest.mark.parametrize("weighted", [False, True])
def test_the_training_rows_are_not_claimed_when_they_break_the_bound(weighted):
    X, y, group, _ = draw(600)
    model = make_pipeline(StandardScaler(), fair(bound=0.02))
    weights = np.where(y == group, 0.4, 1.3) if weighted else None
    given = {"sensitive_features": group, "sample_weight": weights}
    model.fit(X, y, **{f"constrainednnclassifier__{name}": value for name, value in given.items()})
    assert claim(model, X, y, group)[0] == "training rows"
    model[0].fit(X * [0.5, 1, 1])
    assert direct_gap("demographic_parity", y, model.predict(X), group) > 0.02
    scope, text = claim(model, X, y, group)
    assert scope == "none" and "no longer transform" in text


@pytest.mark.parametrize("container", [list, pd.Series, np.array])
@pytest.mark.parametrize(
    "last",
    [
        LogisticRegression(),
        fair(bound=0.5, hidden_layer_sizes=()),
        SmoothedClassifier(fair(bound=0.5), 0.1, n_samples=31, random_state=0),
        WDROBoundEstimator(fair(bound=0.5), random_state=0),
    ],
)
def test_a_pipeline_on_texts_is_audited(container, last):
    _, y, group, _ = draw(200)
    texts = container([f"{'good' if label else 'bad'} word{i % 7}" for i, label in enumerate(y)])
    ours = not isinstance(last, LogisticRegression)
    model = make_pipeline(TfidfVectorizer(), clone(last))
    model.fit(texts, y, **{f"{model.steps[-1][0]}__sensitive_features": group} if ours else {})
    report = audit(model, texts, y, sensitive_features=group, max_certified_rows=3)
    assert report.guarantee == ("training rows" if ours else "none") and report.flips is None
    assert str(report) and report.to_dict()


def test_a_module_is_an_assumption_and_a_pretrained_one_voids_the_confidence():
    X, y, group, _ = draw(3000)
    torch.manual_seed(0)
    model = fair(bound=0.4, confidence=0.9, module=nn.Linear(3, 1))
    report = audit(model.fit(X, y, sensitive_features=group), X, sensitive_features=group)
    assert report.guarantee == "population" and "module that was passed in" in said(report)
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
    inner = wrapper(max_epochs=20, random_state=0)  # a constant one would depend on nothing
    outside = make_pipeline(FunctionTransformer(by_batch), inner).fit(X, y)
    report = audit(outside, X, y, sensitive_features=y)
    assert report.radii is None and report.shift is None and "company" in said(report)


def applicants(seed, blank=0.01):
    """Rows with a level that matters, and a few blank cells."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"a": 3 * rng.normal(size=1000), "k": rng.choice(["no", "yes"], 1000)})
    y = (X["a"] + 1.5 * (X["k"] == "yes") + 0.3 * rng.normal(size=1000) > 0) * 1
    return X.assign(a=X["a"].mask(rng.random(1000) < blank)), y


def numeric(X):
    return X.assign(k=(X["k"] == "yes") * 1.0)


def by_its_mean(X):
    return numeric(X).fillna(numeric(X).mean())


def by_its_codes(X):
    return X.assign(k=X["k"].astype("category").cat.codes).fillna(0)


def by_its_quantiles(X):
    X = numeric(X).fillna(0)
    return X.clip(X.quantile(0.01), X.quantile(0.99), axis=1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("step", [by_its_mean, by_its_codes, by_its_quantiles])
@pytest.mark.parametrize("last", [LogisticRegression(), DecisionTreeClassifier(max_depth=4)])
def test_a_step_that_depends_on_the_batch_in_a_few_rows_is_refused(step, last, seed):
    X, y = applicants(seed)
    model = make_pipeline(FunctionTransformer(step), clone(last)).fit(X, y)
    for wrapper in (SmoothedClassifier, WDROBoundEstimator):
        with pytest.raises(ValueError, match="company of other rows"):
            wrapper(FrozenEstimator(model), random_state=0).fit(X, y)
    assert "company of other rows" in claim(model, X, y, X["k"])[1]


def test_a_foreign_base_is_tested_again_on_the_rows_that_it_certifies():
    base = make_pipeline(FunctionTransformer(by_its_mean), LogisticRegression())
    model = SmoothedClassifier(base, random_state=0).fit(*applicants(0, blank=0))
    with pytest.raises(ValueError, match="company of other rows"):
        model.certify(pd.DataFrame({"a": [np.nan, 5], "k": "no"}), 200)


def test_steps_that_learn_their_statistics_at_fit_are_not_refused():
    X, y = applicants(0)
    X.loc[::90, "k"], X.loc[7, "k"], X.loc[8, "a"] = np.nan, "rare", 1e7
    steps = make_column_transformer((SimpleImputer(), ["a"]), (OneHotEncoder(), ["k"]))
    base = make_pipeline(steps, DecisionTreeClassifier(max_depth=4))
    model = SmoothedClassifier(base, n_samples=31, random_state=0).fit(X, y)
    assert len(model.certify(X[:100], 200)) == 100
    assert "company" not in claim(model, X, y, y)[1]


def test_a_certificate_says_what_moved_whatever_the_groups_are_called(people):
    X, y, _ = people
    X = X[["age", "hours"]].assign(old=(X["age"] >= 40) * 1.0)
    model = WDROBoundEstimator(LogisticRegression(), 2, order=np.inf).fit(X, y)
    named, renamed = (
        model.certify(X, y, sensitive_features=(X["age"] >= 40).rename(name))
        for name in ("age", "senior")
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
    text = said(audit(model, X, sensitive_features=group, max_certified_rows=9))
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
