"""``audit(sample_weight=)`` against pandas, scikit-learn and populations with known figures."""

import itertools
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator, audit
from skfairdro.metrics._intervals.single import auc_interval, mean_and_margin


def same_report(first, second):
    assert first.to_dict() == second.to_dict()
    assert str(first) == str(second)


def test_whole_weights_give_the_figures_of_repeated_rows(people):
    X, y, sex = people
    X = X.assign(is_f=1.0 * (sex == "f"))
    y = y | (sex == "m") & (X.b > 0)
    weight = 1 + 4 * (y * (X.b > 0) + (X.a > 1))
    model, old = LogisticRegression().fit(X, y), 1 * (X.a > 0)
    report = audit(
        model, X, y, sensitive_features=sex, baseline=old, sample_weight=weight, pos_label=1
    )
    X2, y2, sex2, old2 = (part.loc[part.index.repeat(weight)] for part in (X, y, sex, old))
    repeated = audit(model, X2, y2, sensitive_features=sex2, baseline=old2, pos_label=1)
    names = [name for name in repeated.groups if f"{name}_low" in repeated.groups]
    assert len(names) == 10
    pd.testing.assert_frame_equal(report.groups[names], repeated.groups[names])
    pd.testing.assert_series_equal(report.gaps.gap, repeated.gaps.gap)
    pd.testing.assert_frame_equal(report.baseline, repeated.baseline)
    pd.testing.assert_series_equal(report.flips.share, repeated.flips.share)
    for name in ("changed", "gained", "lost"):
        expected = repeated.changes[name] / repeated.changes["count"]
        np.testing.assert_allclose(report.changes[f"{name}_share"], expected)
    assert next(each for each in report.findings if "It goes to" in each) in repeated.findings
    assert report.performance.value["accuracy"] == pytest.approx(model.score(X, y, weight))
    assert report.groups["count"].tolist() == sex.value_counts(sort=False).sort_index().tolist()
    women = weight[sex == "f"]
    assert report.groups.effective_count["f"] == pytest.approx(women.sum() ** 2 / (women**2).sum())
    for name in names[:1] + names[2:-1]:  # repeated rows would claim to know more than they do
        widths = [r.groups[f"{name}_high"] - r.groups[f"{name}_low"] for r in (report, repeated)]
        assert (widths[0] > widths[1]).all()
    for form in (str(report), report.to_html()):
        assert "approximate" in form and "effective rows" in form and "gained share" in form
    assert json.loads(json.dumps(report.to_dict()))["settings"]["weighted"] is True


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
# One memory order for both arrays, as a model's last digit depends on it.
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, np.ascontiguousarray])
@pytest.mark.parametrize("size", [1e-9, 250])
def test_equal_weights_change_nothing_and_zero_weights_remove_rows(people, convert, size):
    X, y, sex = people
    model, kept = LogisticRegression().fit(X, y), X.b < 1
    sex = sex.mask(X.b > 1, "only among the absent").mask(X.b > 2)
    expected = audit(
        model, convert(X[kept]), y[kept], sensitive_features=sex[kept], baseline=y[kept]
    )
    found = audit(
        model, convert(X), y, sensitive_features=sex, baseline=list(y), sample_weight=size * kept
    )
    same_report(found, expected)


@pytest.mark.parametrize("seed", range(4))
def test_the_worst_weighted_subgroups_are_those_of_a_full_search(seed):
    rng, n = np.random.default_rng(seed), 700
    columns = pd.DataFrame(rng.integers(0, 3, (n, 4)), columns=list("abcd"))
    decided, weight = rng.random(n) < 0.9 - 0.1 * seed, np.exp(rng.normal(size=n) * 1.5)
    rows = columns.assign(hits=decided * weight, weight=weight, count=1)
    sets = [list(s) for depth in (1, 2, 3) for s in itertools.combinations("abcd", depth)]
    sums = pd.concat([rows.groupby(s).sum() for s in sets], ignore_index=True).query("count >= 30")
    expected = sums.assign(rate=sums.hits / sums.weight).nsmallest(5, "rate")
    found = audit(
        y_pred=decided, sensitive_features=columns, sample_weight=weight, pos_label=True
    ).subgroups
    np.testing.assert_allclose(found[["count", "rate"]], expected[["count", "rate"]])
    np.testing.assert_allclose(found.overall_rate, np.average(decided, weights=weight))
    assert ((found.rate_low < found.rate) & (found.rate < found.rate_high)).all()


def test_weighted_scores_are_covered():
    rng = np.random.default_rng(0)

    def draw(n):
        z = rng.normal(size=n)
        score = expit(z + rng.normal(size=n)).round(2)
        return score, rng.random(n) < score, np.exp(z)

    def mean_interval(values, alpha, weight):
        mean, margin = mean_and_margin(values, weight, alpha)
        return mean, mean - margin, mean + margin

    score, y, weight = draw(300_000)
    truth = roc_auc_score(y, score, sample_weight=weight), np.average(score, weights=weight)
    assert auc_interval(score, y, 0.05, weight)[0] == pytest.approx(truth[0])
    found = [
        (auc_interval(score, y, 0.05, weight), mean_interval(score, 0.05, weight))
        for score, y, weight in (draw(400) for _ in range(400))
    ]
    _, low, high = np.transpose(found, (2, 0, 1))
    assert (np.mean((low <= truth) & (truth <= high), axis=0) > 0.925).all()
    assert np.mean(high - low) < 0.2
    plain = stats.ttest_1samp(score[:50], 0).confidence_interval()
    assert mean_interval(score[:50], 0.05, np.ones(50))[1:] == pytest.approx(tuple(plain))


def test_a_bound_is_claimed_only_under_its_own_weights(people, quick):
    X, y, sex = people
    own, other = np.exp(X.b / 2), np.exp(X.b * np.where(sex == "f", -1, 1))

    def claim(model, weight):
        report = audit(model, X, y, sensitive_features=sex, sample_weight=weight)
        assert ("Guaranteed" in " ".join(report.guarantee_notes)) == (report.guarantee != "none")
        return report.guarantee, report.gaps.gap["demographic_parity"]

    model = ConstrainedNNClassifier(**quick).fit(X, y, sensitive_features=sex, sample_weight=own)
    assert claim(model, 7 * own) == ("training rows", pytest.approx(model.gap_))
    scope, gap = claim(model, other)
    assert scope == "none" and gap > 0.2
    for options, scope in [({}, "training rows"), ({"confidence": 0.9}, "population")]:
        model = ConstrainedNNClassifier(bound=0.3, **options, **quick)
        model.fit(X, y, sensitive_features=sex)
        assert claim(model, np.full(len(X), 3))[0] == scope
        assert claim(model, own)[0] == claim(model, other)[0] == "none"


def test_certificates_are_weighted_or_say_that_they_are_not(people, quick):
    X, y, sex = (part[:150] for part in people)
    given = {"sensitive_features": sex, "sample_weight": np.exp(X.b)}
    model = WDROBoundEstimator(LogisticRegression(), radius=0.02).fit(X, y)
    shift = audit(model, X, y, **given).shift
    assert shift.empirical["error_rate", 0.02] == pytest.approx(
        np.average(model.predict(X) != y, weights=np.exp(X.b))
    )
    assert shift.upper["demographic_parity", 0.02] == pytest.approx(
        model.certify(X, y, **given).gap.upper
    )
    report = audit(SmoothedClassifier(**quick).fit(X, y), X, y, max_certified_rows=20, **given)
    assert "(unweighted)" in report.findings[-1] and "(unweighted)" in report.robustness_notes[0]


def test_bad_weights_are_refused_by_name(people):
    _, y, sex = people
    ones = pd.Series(1.0, y.index)
    for weight in (-ones, 0 * ones, ones.mask(y > 0), ones[1:], ones[::-1], sex, 2.0, y + 1e-200):
        with pytest.raises(ValueError, match="sample_weight"):
            audit(y_pred=y, sensitive_features=sex, sample_weight=weight)
