"""A pass is a claim about new rows, so each way in which it could be false is tried here."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, TargetEncoder

from skfairdro import ConstrainedNNClassifier, audit
from skfairdro.metrics import fairness_gap

pytestmark = pytest.mark.filterwarnings("ignore")


def log(**groups):
    """Decisions with exactly the given rate and size in each group."""
    names = np.repeat(list(groups), [size for _, size in groups.values()])
    decided = np.concatenate([np.arange(size) < rate * size for rate, size in groups.values()])
    return {"y_pred": 1 * decided, "sensitive_features": pd.Series(names, name="g"), "pos_label": 1}


def only(*arguments, **options):
    (row,) = audit(*arguments, **options).verdicts.itertuples()
    return row


def draw(n, seed, lift=1.0):
    rng = np.random.default_rng(seed)
    sex = pd.Series(rng.choice(["f", "m"], n), name="sex")
    X = pd.DataFrame({"a": rng.normal(lift * (sex == "m")), "b": rng.normal(size=n)})
    return X, 1 * (X.a + X.b + rng.normal(size=n) > 0.5), sex


def test_the_verdict_follows_the_whole_interval():
    rows = log(a=(0.5, 2000), b=(0.4, 2000))
    row = only(**rows, bound=0.1)
    assert (row.protected, row.reference, row.gap) == ("b", "a", pytest.approx(0.1))
    assert 0.05 < row.gap_low < 0.1 < row.gap_high < 0.15
    for bound, verdict in [
        (row.gap_high, "pass"),
        (row.gap_high - 1e-9, "inconclusive"),
        (row.gap_low, "inconclusive"),
        (row.gap_low - 1e-9, "fail"),
    ]:
        assert only(**rows, bound=bound).verdict == verdict
    free = audit(**rows)
    assert free.verdicts.verdict.tolist() == [None, None] and "no verdict" in str(free)


def test_a_gap_just_above_the_bound_seldom_passes():
    rng, group = np.random.default_rng(0), np.arange(300) % 2
    verdicts = [
        only(
            y_pred=rng.random(300) < np.where(group, 0.6, 0.45),
            sensitive_features=group,
            bound=0.149,
            confidence=0.6,
        ).verdict
        for _ in range(40)
    ]
    assert verdicts.count("pass") <= 12  # 8 are allowed on average, and the gap alone passes 20


def test_a_ratio_is_shown_and_judged_in_its_own_direction():
    rows = log(a=(0.5, 4000), b=(0.3, 4000)) | {"constraint": "disparate_impact"}
    report = audit(**rows, bound=0.2)
    row = report.verdicts.loc["g", "disparate_impact"]
    assert row.ratio_low < row.ratio == pytest.approx(0.6) and row.ratio_high < 0.8
    assert row.verdict == "fail" and "at least 0.8" in str(report)
    assert only(**rows | {"pos_label": 0}, bound=0.2).ratio == pytest.approx(0.5 / 0.7)
    with pytest.raises(ValueError, match=r"pass bound=0\.2"):
        audit(**rows, bound=0.8)


def test_only_a_reference_excuses_being_better_off():
    rows = log(a=(0.4, 3000), b=(0.6, 3000)) | {"bound": 0.05}
    row = only(**rows, reference_group={"g": "a"})
    assert (row.verdict, row.one_sided, row.protected, row.reference) == ("pass", True, "b", "a")
    assert only(**rows | {"pos_label": 0}, reference_group={"g": "a"}).verdict == "fail"
    assert only(**rows, reference_group={"g": "b"}).verdict == "fail"
    assert only(**rows, reference_group="a").verdict == "pass" and only(**rows).verdict == "fail"
    errors = only(**rows, y=np.zeros(6000, int), constraint="error_parity")
    assert errors.protected == "b"


def test_each_attribute_and_criterion_has_its_own_bound():
    X, y, sex = draw(4000, 0)
    people = pd.DataFrame({"sex": sex, "half": X.index % 2, "third": X.index % 3})
    criteria, decided = ["demographic_parity", "equalized_odds"], 1 * (X.a + X.b > 0.5)
    given = {"y": y, "y_pred": decided, "sensitive_features": people, "constraint": criteria}
    table = audit(**given, bound={"sex": [0.1, 0.5], "half": 0.2}).verdicts
    assert table.verdict.tolist() == ["fail", "pass", "pass", "pass", *[None] * 4]
    expected = fairness_gap(y, decided, sensitive_features=sex, constraint=criteria)
    np.testing.assert_allclose(table.gap["sex"], expected)


def test_the_worst_stratum_is_judged():
    rows = log(af=(0.3, 900), am=(0.6, 900), bf=(0.6, 900), bm=(0.4, 900))
    names = rows.pop("sensitive_features")
    rows |= {"sensitive_features": names.str[1].rename("sex"), "bound": 0.15}
    assert only(**rows).verdict == "pass"
    row = only(**rows, control_features=names.str[0].rename("job"))
    assert (row.verdict, row.protected) == ("fail", "job=a, sex=f")
    row = only(**rows, control_features=names.str[0], reference_group={"sex": "f"})
    assert row.gap == pytest.approx(0.2)


def test_a_group_that_is_left_out_blocks_a_pass_but_not_a_fail():
    rows = log(a=(0.5, 3000), b=(0.52, 3000), c=(0, 10)) | {"min_group_size": 30}
    row, small = audit(**rows, bound=0.1).verdicts.itertuples()
    assert row.gap_high < 0.1 and row.verdict == "inconclusive" and "c (10 rows)" in row.note
    assert (small.protected, small.verdict) == ("c", "inconclusive")
    apart = audit(**rows | log(a=(0.2, 3000), b=(0.5, 3000), c=(0, 9)), bound=0.1)
    assert apart.verdicts.verdict.tolist() == ["fail", "inconclusive"]
    assert only(**log(a=(0.5, 3000)), bound=0.1).verdict == "inconclusive"
    nobody = log(a=(0, 3000), b=(0, 3000))
    assert only(**nobody, bound=0.2, constraint="disparate_impact").verdict == "inconclusive"


def test_estimated_groups_get_neither_a_pass_nor_a_fail():
    woman = np.random.default_rng(0).random(2000)
    for decided in (woman > 0.5, np.arange(2000) % 2):
        row = only(y_pred=decided, sensitive_proba={"f": woman, "m": 1 - woman}, bound=0.2)
        assert row.verdict == "inconclusive" and "estimated" in row.note


def test_a_few_heavy_rows_do_not_pass_for_many():
    rows = log(a=(0.5, 3000), b=(0.5, 3000)) | {"bound": 0.1}
    assert only(**rows, sample_weight=1 + np.arange(6000) % 2).verdict == "pass"
    heavy = np.where(np.arange(6000) % 300 == 0, 1e4, 1)
    assert only(**rows, sample_weight=heavy).verdict == "inconclusive"


@pytest.mark.parametrize("options", [{}, {"confidence": 0.9}, {"bound": {"sex": 0.3}}])
def test_the_rows_of_the_fit_never_pass(quick, options):
    (X, y, sex), (X_new, _, sex_new) = draw(1500, 0, lift=0.2), draw(1500, 1, lift=0.2)
    model = ConstrainedNNClassifier(**{"bound": 0.3} | options, **quick)
    model.fit(X, y, sensitive_features=sex)
    row = only(model, X_new, sensitive_features=sex_new)
    assert (row.verdict, row.bound, row.bound_from) == ("pass", 0.3, "model")
    for given in (
        {"X": X[::-1], "sensitive_features": sex[::-1]},
        {"X": X, "sensitive_features": X.index % 2, "bound": 0.3},
        {"X": X, "sensitive_features": sex, "sample_weight": 1.0 * (X.index > 50)},
    ):
        report = audit(model, **given)
        assert report.verdicts.gap_high.item() < 0.3
        assert report.verdicts.verdict.item() == "inconclusive" and "nothing can pass" in " ".join(
            str(report).split()
        )


def test_training_rows_that_a_pipeline_coded_otherwise_never_pass(quick):
    X, y, sex = draw(1500, 0, lift=0.2)
    model = make_pipeline(TargetEncoder(), ConstrainedNNClassifier(bound=0.3, **quick))
    model.fit(X.round(), y, constrainednnclassifier__sensitive_features=sex)
    assert "has seen" in only(model, X.round(), sensitive_features=sex).note


@pytest.mark.parametrize("decimals", [0, 2, 9])
def test_the_reference_shows_which_rows_any_model_has_seen(decimals):
    X, y, sex = draw(4000, 0, lift=0)
    X = X.round(decimals)
    model = LogisticRegression().fit(X[:2000], y[:2000])

    def verdict(rows):
        given = {"bound": 0.3, "reference": X[:2000], "max_explained_rows": 0}
        return only(model, X[rows], sensitive_features=sex[rows], **given).verdict

    assert verdict(slice(2000, None)) == "pass"
    assert verdict(slice(2000)) == "inconclusive"
    if decimals:  # otherwise nearly every new row repeats an old one too
        assert verdict(slice(500)) == verdict(slice(1700, None)) == "inconclusive"


def test_seen_rows_are_known_in_other_types():
    X, y, sex = draw(200, 0)
    X = X.assign(level=np.where(X.index % 9, X.index % 3, np.nan))
    wide = np.tile(X.fillna(0), 30)
    for rows, reference in [
        (X.astype("float32"), X),
        (X.astype({"level": "category"}), X),
        (sparse.csr_array(wide), wide),
    ]:
        given = {"X": rows[:100], "y_pred": y[:100], "sensitive_features": sex[:100], "bound": 1}
        assert only(**given, reference=reference[50:]).verdict == "inconclusive"
        assert only(**given, reference=reference[100:]).verdict == "pass"


@pytest.mark.parametrize(("size", "verdict"), [(2, "inconclusive"), (30, "fail")])
def test_a_few_equal_amounts_do_not_fail(size, verdict):
    group = np.arange(2 * size) % 2
    given = {"y_pred": group, "sensitive_features": group, "bound": 0.5}
    assert only(**given, constraint="mean_parity").verdict == verdict
    assert only(**given, y_proba=0.1 + 0.8 * group, constraint="wasserstein").verdict == verdict


def test_the_printed_findings_do_not_repeat_the_verdicts(quick):
    X, y, sex = draw(600, 0)
    model = ConstrainedNNClassifier("disparate_impact", 0.2, pos_label=1, **quick)
    report = audit(model.fit(X, y, sensitive_features=sex), X, sensitive_features=sex)
    assert "four-fifths" not in str(report) and len(report.findings) == 2
    assert not any("gap" in finding or "ratio" in finding for finding in report.findings)


def test_an_inconclusive_verdict_is_told_from_the_guarantee(quick):
    X, y, sex = draw(600, 0)
    model = ConstrainedNNClassifier(bound=0.05, **quick).fit(X, y, sensitive_features=sex)
    X, _, sex = draw(200, 1)
    reports = [audit(model, X, sensitive_features=sex, bound=bound) for bound in (0.05, 0.9)]
    reports.append(audit(y_pred=model.predict(X), sensitive_features=sex, bound=0.05))
    assert [r.verdicts.verdict.item() for r in reports] == ["inconclusive", "pass", "inconclusive"]
    assert ["does not contradict" in r.to_html() for r in reports] == [True, False, False]


def test_a_model_without_its_guarantee_is_still_judged(quick):
    X, y, sex = draw(1500, 0)
    model = ConstrainedNNClassifier(bound=0.2, margin=None, **quick)  # at the edge of its bound
    model.fit(X, y, sensitive_features=sex)
    X_new, y_new, sex_new = draw(3000, 1, lift=4)
    for judged in (model, FixedThresholdClassifier(FrozenEstimator(model)).fit(X_new, y_new)):
        report = audit(judged, X_new, sensitive_features=sex_new)
        assert (report.guarantee, report.verdicts.verdict.item()) == ("none", "fail")
        assert report.guarantee_summary[0].startswith("No fairness guarantee applies")
    assert audit(model, X_new, sensitive_features=X_new.b > 0).verdicts.verdict.isna().all()
    both = audit(
        model, X_new, y_new, sensitive_features=sex_new, constraint="error_parity", bound=1
    )
    assert both.verdicts.verdict.tolist() == ["pass", "fail"]


def test_a_bounded_group_that_is_absent_blocks_a_pass(quick):
    (X, y, sex), (X_new, _, sex_new) = draw(1500, 0, lift=0), draw(1500, 1, lift=0)
    model = ConstrainedNNClassifier(bound=0.3, **quick)
    model.fit(X, y, sensitive_features=sex.mask(X.index % 5 == 0, "x"))
    row = only(model, X_new, sensitive_features=sex_new)
    assert row.gap_high < 0.3 and (row.verdict, row.note) == (
        "inconclusive",
        "No audited rows of: x.",
    )


def test_decisions_that_depend_on_other_rows_never_pass():
    X, y, sex = draw(2000, 0, lift=0)
    model = make_pipeline(FunctionTransformer(lambda X: X - X.mean()), LogisticRegression())
    row = only(model.fit(X, y), X, sensitive_features=sex, bound=0.3)
    assert row.gap_high < 0.3 and row.verdict == "inconclusive"


def test_the_brief_guarantee_claims_no_more_than_the_full_one(quick):
    X, y, sex = draw(1500, 0)
    model = ConstrainedNNClassifier("disparate_impact", {"sex": 0.2}, pos_label=1, **quick)
    model.set_params(reference_group={"sex": "m"}).fit(X, y, sensitive_features=sex)
    people = {"sex": sex.mask(X.index < 9, "x"), "half": X.index % 2}
    first, second, _ = audit(model, X, sensitive_features=people, bound=0.01).guarantee_summary
    assert first.startswith("On the rows of the model's last fit (with their weights, if any), ")
    assert "the impact ratio between the groups of “sex”, counting only where" in first
    assert first.endswith("than the reference “m”, is at least 0.8.")
    assert all(part in second for part in ("for new people", "too few rows", "for “half”"))


def test_a_missing_favourable_outcome_is_named_above_the_verdicts():
    rows = log(a=(0.5, 40), b=(0.4, 40)) | {"label_names": {0: "approved", 1: "declined"}}
    report = audit(**rows | {"pos_label": None}, title="Loans")
    for form in (str(report).replace('"', "“", 1), report.to_html()):
        assert "rates are those of “declined" in form.partition("Verdicts")[0]
    assert str(report).startswith(f"Loans\n=====\n{report.date}")
    text = str(audit(**rows | {"pos_label": 0}))
    assert "pos_label" not in text and 'favourable decision is "approved"' in text


def test_mistakes_are_refused_by_name():
    rows = log(a=(0.5, 40), b=(0.4, 40))
    for change, message in [
        ({"bound": -1}, "bound must be"),
        ({"bound": np.nan}, "bound must be"),
        ({"bound": 5}, "percentage points"),
        ({"bound": {"sex": 0.1}}, "bound names 'sex'"),
        ({"bound": [0.1, 0.2]}, "2 values for 1 criteria"),
        ({"constraint": "parity"}, "constraint must be one of"),
        ({"constraint": ["demographic_parity"] * 2}, "twice"),
        ({"constraint": "equalized_odds"}, "equalized_odds: it needs the true outcomes"),
        ({"constraint": "wasserstein"}, "needs probabilities"),
        ({"label_names": {"0": "no"}}, "label_names names '0'"),
        ({"label_names": {0: "x", 1: "x"}}, "same name"),
        ({"label_names": ["no", "yes"]}, "label_names must be"),
        ({"title": 3}, "title must be"),
        ({"reference": [[1]]}, "X must be a table"),
        ({"X": np.ones((80, 2)), "reference": "a"}, "reference_group"),
        ({"X": np.ones((80, 2)), "reference": [[1]]}, "reference has 1 columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            audit(**rows | change)
