"""The audit by attribute, against a reference, within strata and on probabilities."""

import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression

from skfairdro import WDROBoundEstimator, audit
from skfairdro.inspection import GroupRatesDisplay
from skfairdro.metrics import fairness_gap


def opening(report):
    return " ".join(report.findings)


@pytest.fixture(scope="module")
def log():
    rng, n = np.random.default_rng(0), 3000
    rows = pd.DataFrame(
        {
            "sex": rng.choice(["f", "m"], n),
            "age": rng.choice(["young", "middle", "old"], n),
            "band": rng.choice(["low", "high"], n),
            "weight": rng.exponential(size=n),
            "y": rng.integers(0, 2, n),
        }
    )
    lift = rows.age.map({"young": -0.1, "middle": 0, "old": 0.25}) * (1 + (rows.band == "low"))
    return rows.assign(d=1 * (rng.random(n) < 0.3 + 0.15 * rows.y + lift))


def test_attributes_that_pass_alone_are_not_headlined_as_failing():
    shares = {("m", "young"): 800, ("f", "young"): 680, ("m", "old"): 680, ("f", "old"): 578}
    people = pd.DataFrame(np.repeat(list(shares), 1000, axis=0), columns=["sex", "age"])
    decided = np.concatenate([np.arange(1000) < hits for hits in shares.values()])
    given = {"y_pred": decided, "sensitive_features": people, "pos_label": 1}
    crossed = opening(audit(**given)).replace("0.723", "0.722")
    assert "impact ratio is 0.722, which fails" in crossed
    for options in ({"reference_group": {"age": "young"}}, {"by_attribute": True}):
        report = audit(**given, **options)
        assert "fails" not in opening(report)
        ratios = report.groups.impact_ratio
        assert ratios["sex", "f"] == ratios["age", "old"] == pytest.approx(0.85)
        assert report.subgroups.index[0][1] == "sex=f, age=old"


def test_each_attribute_has_the_figures_of_its_own_audit(log):
    given = {"y": log.y, "y_pred": log.d, "baseline": log.y, "pos_label": 1}
    both = audit(sensitive_features=log[["sex", "age"]], reference_group={"age": "old"}, **given)
    for name, reference in [("sex", None), ("age", {"age": "old"})]:
        alone = audit(sensitive_features=log[name], reference_group=reference, **given)
        for table in ("groups", "gaps", "baseline", "changes"):
            expected, found = getattr(alone, table), getattr(both, table).loc[name]
            assert found.index.tolist() == expected.index.tolist()
            np.testing.assert_array_equal(found[list(expected)].astype(float), expected * 1.0)
    assert not both.gaps.one_sided["sex"].any() and both.gaps.one_sided["age"].any()
    assert both.settings["reference_group"]["age"] == "old"


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("strata", [[], ["band"]])
def test_gaps_and_ratios_match_pandas(log, strata, weighted):
    rows = log.assign(weight=log.weight if weighted else 1.0, wrong=log.y != log.d, all=0)

    def rates(part, of="d"):
        sums = part.assign(hits=part[of] * part.weight).groupby([*(strata or ["all"]), "age"])
        return (sums.hits.sum() / sums.weight.sum()).unstack()

    def worse(table):
        return table.rsub(table["middle"], axis=0).max(axis=None)

    given = {"y": rows.y, "y_pred": rows.d, "sample_weight": rows.weight, "pos_label": 1}
    given |= {"sensitive_features": rows.age, "control_features": rows[strata] if strata else None}
    report, plain = (audit(**given, bound=0.5, reference_group=each) for each in ("middle", None))
    selected, gaps = rates(rows), report.gaps
    ratios = selected.div(selected["middle"], axis=0)
    np.testing.assert_allclose(report.groups.impact_ratio, ratios.stack())
    assert plain.gaps.gap["demographic_parity"] == pytest.approx(np.ptp(selected, axis=1).max())
    expected = {
        "demographic_parity": worse(selected),
        "disparate_impact": 1 - ratios.min(axis=None),
        "equal_opportunity": worse(rates(rows[rows.y == 1])),
        "predictive_equality": worse(rates(rows[rows.y == 0])),
        "equalized_odds": max(worse(rates(rows[rows.y == y])) for y in (0, 1)),
        "error_parity": worse(-rates(rows, "wrong")),
    }
    assert gaps.gap[gaps.one_sided].to_dict() == pytest.approx(expected)
    assert gaps.gap["predictive_parity"] == plain.gaps.gap["predictive_parity"]
    assert gaps.gap.between(gaps.gap_low, gaps.gap_high).all() and not plain.gaps.one_sided.any()
    assert gaps.gap_high["demographic_parity"] < plain.gaps.gap_low["demographic_parity"]
    assert 1 - gaps.gap["disparate_impact"] == pytest.approx(ratios.min(axis=None))
    lowest = (selected.min(axis=1) / selected.max(axis=1)).min()
    assert f"The lowest impact ratio is {lowest:.3f}" in opening(plain)


def test_a_label_as_reference_is_one_sided_as_a_dict_is(log):
    given = {"y": log.y, "y_pred": log.d, "sensitive_features": log.age, "pos_label": 1}
    label, named = (audit(**given, reference_group=each) for each in ("young", {"age": "young"}))
    assert label.to_dict() == named.to_dict()
    assert label.gaps.gap["demographic_parity"] == 0 and label.verdicts.one_sided.all()
    assert "fails" not in opening(label)
    assert "fails the four-fifths" in opening(audit(**given))


def test_subgroup_depth_is_that_of_the_metrics(log):
    given = {"y_pred": log.d, "sensitive_features": log[["sex", "age", "band"]]}
    for depth, n_groups in [(1, 7), (2, 23)]:
        report = audit(**given, subgroup_depth=depth, bound=0.1)
        expected = fairness_gap(None, **given, subgroup_depth=depth)
        assert report.gaps.gap["demographic_parity"] == report.verdicts.gap.max() == expected
        assert len(report.groups) == n_groups


def test_the_intervals_of_a_one_sided_gap_within_strata_cover_it():
    rng = np.random.default_rng(0)
    band, group = np.repeat([0, 1], 180), np.tile([0, 1, 2], 120)
    rates = np.array([[0.5, 0.4, 0.8], [0.3, 0.2, 0.2]])
    given = {"sensitive_features": group, "control_features": band, "pos_label": 1}
    samples = rng.random((25, 360)) < rates[band, group]
    one, two = (
        pd.DataFrame(audit(y_pred=d, reference_group=each, **given).gaps.iloc[0] for d in samples)
        for each in (0, None)
    )
    assert ((one.gap_low <= 0.1) & (one.gap_high >= 0.1)).mean() >= 0.95
    assert ((two.gap_low <= 0.4) & (two.gap_high >= 0.4)).mean() >= 0.92
    assert one.gap_high.mean() < 0.4


def test_strata_remove_a_gap_that_only_the_mix_makes():
    sizes = {("a", "f"): 300, ("a", "m"): 100, ("b", "f"): 100, ("b", "m"): 300, ("c", "m"): 200}
    rows = pd.DataFrame(np.repeat(list(sizes), list(sizes.values()), 0), columns=["job", "sex"])
    decided = np.arange(1000) % 10 < np.where(rows.job == "a", 2, 8)
    given = {"y_pred": decided, "sensitive_features": rows.sex, "pos_label": True}
    report = audit(**given, control_features=rows.job, bound=0.5)
    assert report.gaps.loc["demographic_parity", ["gap", "coverage"]].tolist() == [0, 0.8]
    assert "fails" not in opening(report) and "job=c, sex=f (0 rows)" in opening(report)
    assert "Coverage is" in report.to_html()
    first = report.to_dict()["groups"][0]
    assert (first["stratum"], first["group"], first["count"]) == ("a", "f", 300)
    assert "fails" in opening(audit(**given))


def test_a_stratum_without_its_reference_is_left_out_of_the_one_sided_gap(log):
    rows = log[(log.band == "high") | (log.age != "old")]
    report = audit(
        y_pred=rows.d,
        sensitive_features=rows.age,
        control_features=rows.band,
        reference_group="old",
        pos_label=1,
    )
    share = (rows.band == "high").mean()
    assert report.gaps.coverage["demographic_parity"] == pytest.approx(share)
    assert "band=low, age=old (0 rows)" in opening(report)


@pytest.fixture(scope="module")
def proba(log):
    signal = np.random.default_rng(1).normal(1.0 * (log.age == "old"))
    odds = stats.norm.pdf(signal, 1) / stats.norm.pdf(signal) / 2
    return pd.DataFrame({"old": odds / (1 + odds), "other": 1 / (1 + odds)})


@pytest.mark.parametrize("weighted", [False, True])
def test_both_estimates_match_numpy(log, proba, weighted):
    weight = log.weight if weighted else pd.Series(1.0, log.index)
    report = audit(
        y=log.y,
        y_pred=log.d,
        sensitive_proba=proba,
        sample_weight=weight,
        reference_group="old",
        pos_label=1,
    )
    for rate, criterion, rows in [
        ("selection_rate", "demographic_parity", log.y >= 0),
        ("true_positive_rate", "equal_opportunity", log.y == 1),
    ]:
        B, d, w = proba[rows].to_numpy(), log.d[rows].to_numpy(), weight[rows].to_numpy()
        expected = {
            "weighted": (w * d) @ B / (w @ B),
            "linear": np.linalg.lstsq(B * w[:, None] ** 0.5, d * w**0.5, rcond=None)[0],
        }
        gaps = report.gaps.loc[criterion]
        for name, rates in expected.items():
            np.testing.assert_allclose(report.groups.loc[name, rate], rates)
            assert gaps[f"gap_{name}"] == pytest.approx(rates[0] - rates[1])
        assert gaps.gap == gaps.gap_linear > gaps.gap_weighted
    assert report.guarantee == "none" and report.subgroups is None
    assert report.gaps.filter(regex="_low|_high").isna().all(axis=None)
    assert not report.groups.filter(regex="_low|_high|precision").size
    for form in (str(report), report.to_html(), json.dumps(report.to_dict())):
        form = " ".join(form.split())
        assert "Neither bounds the true gap" in form and "as a postcode does" in form
        assert "95% interval" not in form and "four-fifths" not in form


def test_an_input_that_repeats_the_probabilities_is_named(log, proba):
    X = log[["weight"]].assign(tract=np.log(proba.old))
    for columns, named in [(["weight", "tract"], True), (["weight"], False)]:
        model = LogisticRegression().fit(X[columns], log.d)
        report = audit(model, X[columns], sensitive_proba=proba)
        assert ("Column “tract” of X repeats them" in opening(report)) == named


@pytest.mark.parametrize(
    ("columns", "options", "gaps"),
    [
        (["sex", "age"], {"by_attribute": True}, ["{} by sex", "{} by age"]),
        (
            ["sex", "age"],
            {"reference_group": {"age": "young"}},
            ["{} by sex", "one_sided_{} by age"],
        ),
        (["age"], {"reference_group": {"age": "young"}}, ["one_sided_{}"]),
        (["age"], {"reference_group": "young"}, ["one_sided_{}"]),
    ],
)
def test_the_gap_under_shift_is_that_of_the_verdicts(log, columns, options, gaps):
    rows = log[:300]
    X, y = rows[["weight", "y"]], rows.d
    model = WDROBoundEstimator(LogisticRegression(class_weight="balanced"), radius=0.02).fit(X, y)
    given = {"sensitive_features": rows[columns], "control_features": rows.band, **options}
    report = audit(model, X, y, constraint="disparate_impact", pos_label=1, **given)
    found = report.shift.xs(0.02, level="radius").drop(["log_loss", "error_rate"])
    assert found.index.tolist() == [name.format("disparate_impact") for name in gaps]
    largest = report.verdicts.gap.groupby("attribute", sort=False).max()
    assert found.empirical.tolist() == pytest.approx(largest.tolist())
    assert (found.upper >= found.lower).all() and (found.lower > found.empirical).all()
    assert "disparate impact gap" in str(report).partition("Under shift")[2]
    assert "worst of these" not in " ".join(report.robustness_notes)


def test_estimated_groups_have_no_gap_under_shift(log, proba):
    X, y = log[["weight", "y"]][:200], log.d[:200]
    model = WDROBoundEstimator(LogisticRegression(), radius=0.02).fit(X, y)
    report = audit(model, X, y, sensitive_proba=proba[:200])
    assert set(report.shift.index.levels[0]) == {"log_loss", "error_rate"}
    assert "gap under shift is left out" in " ".join(report.robustness_notes)


@pytest.mark.parametrize(
    ("hits", "verdict"),
    [
        (490, "pass"),
        (410, "inconclusive"),
        (390, "inconclusive"),
        (300, "fail"),
    ],
)
def test_the_four_fifths_rule_is_judged_by_the_interval(hits, verdict):
    decided = np.concatenate([np.arange(1000) < k for k in (500, hits)])
    given = {
        "y_pred": decided,
        "sensitive_features": np.repeat(["m", "f"], 1000),
        "pos_label": True,
    }
    judged = audit(**given, constraint="disparate_impact", bound=0.2)
    assert judged.verdicts.verdict.item() == verdict and "four-fifths" not in opening(judged)
    assert ("fails the four-fifths rule" in opening(audit(**given))) == (verdict == "fail")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("n_classes", [1, 2, 3])
@pytest.mark.parametrize("kind", ["attributes", "strata", "crossed strata", "all", "proba"])
def test_every_form_shows_the_new_parts_and_names_stay_text(log, proba, kind, n_classes):
    rows, odd = log[:40], "<b>{{x}}\x1b"
    people = pd.DataFrame({odd: rows.age.replace("old", odd), "count": rows.y > 0})
    strata = pd.DataFrame({"gap": rows.band + odd, "class": rows.sex})
    options = {
        "attributes": {"sensitive_features": people, "by_attribute": True},
        "strata": {"sensitive_features": people[odd], "control_features": strata["gap"]},
        "crossed strata": {"sensitive_features": people, "control_features": strata},
        "all": {
            "sensitive_features": people,
            "control_features": strata,
            "reference_group": {odd: odd},
            "sample_weight": rows.weight,
        },
        "proba": {"sensitive_proba": proba[:40].set_axis([odd, 7], axis=1), "reference_group": odd},
    }[kind]
    decided, y = np.arange(40) % n_classes, np.arange(40) // 3 % n_classes
    scores = np.full((40, max(n_classes, 2)), 1 / max(n_classes, 2))
    options |= {"pos_label": 1 if n_classes < 3 else None}
    report = audit(y=y, y_pred=decided, y_proba=scores, baseline=y, **options)
    report = pickle.loads(pickle.dumps(report))
    saved = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert [row["count"] for row in saved["groups"]] == report.groups["count"].tolist()
    keys = set(saved["groups"][0])
    assert ("attribute" in keys) == (kind in ("attributes", "all"))
    assert ("stratum" in keys) == ("control_features" in options)
    assert ("estimate" in keys) == (kind == "proba") and ("class" in keys) == (n_classes == 3)
    text, page = str(report), report.to_html()
    assert "<b>{{x}}\\x1b" in text and "\x1b" not in text
    assert "&lt;b&gt;{{x}}" in page and "<b>" not in page
    assert not re.search(r"\bnan\b", text + page)


def test_mistakes_are_refused_by_name(log, proba):
    good = {"y_pred": log.d, "sensitive_features": log[["sex", "age"]]}
    alone = {"sensitive_features": None}
    for change, message in [
        ({"reference_group": {"race": "x"}}, "reference_group names 'race'"),
        ({"reference_group": {"age": "x"}}, "reference_group.*'x' is not one of"),
        ({"reference_group": "old", "by_attribute": True}, "dict by attribute"),
        ({"reference_group": {"age": "old"}, "by_attribute": False}, "by_attribute=False"),
        ({"by_attribute": "sex"}, "by_attribute"),
        ({"control_features": log.band[1:]}, "control_features has 2,999"),
        ({"control_features": log.band[::-1]}, "control_features.*indexes"),
        ({"control_features": log.band.mask(log.y > 0)}, "control_features.*missing"),
        ({"control_features": log.sex}, "both in control_features"),
        ({"sensitive_features": proba}, "sensitive_proba"),
        ({"sensitive_proba": proba}, "sensitive_proba cannot be combined"),
        (alone | {"sensitive_proba": proba * 100}, "sum to one"),
        (alone | {"sensitive_proba": proba, "by_attribute": True}, "sensitive_proba"),
        (alone | {"control_features": log.band}, "sensitive_features is needed"),
    ]:
        with pytest.raises(ValueError, match=message):
            audit(**good | change)


def test_the_display_draws_a_report_by_attribute(log):
    report = audit(y_pred=log.d, sensitive_features=log[["sex", "age"]], by_attribute=True)
    labels = GroupRatesDisplay(report.groups).plot().ax_.get_yticklabels()
    assert labels[0].get_text() == "sex: f" and len(labels) == 5
    given = {"sensitive_features": log[["sex", "age"]], "control_features": log.band}
    report = audit(y_pred=log.d, by_attribute=True, **given)
    labels = GroupRatesDisplay(report.groups).plot().ax_.get_yticklabels()
    assert labels[0].get_text() == "band=high, sex=f"
