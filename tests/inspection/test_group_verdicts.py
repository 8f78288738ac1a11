"""Each group has a verdict of its own, and together they are as honest as one on the whole gap."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.proportion import confint_proportions_2indep

from skfairdro import ConstrainedNNClassifier, audit
from skfairdro.metrics import MeanParity, fairness_gap

pytestmark = pytest.mark.filterwarnings("ignore")
FOUR_FIFTHS = {"constraint": "disparate_impact", "bound": 0.2}


def log(**groups):
    """Decisions with the given number of approvals and of rows in each group."""
    names = np.repeat(list(groups), [size for _, size in groups.values()])
    decided = np.concatenate([np.arange(size) < hits for hits, size in groups.values()])
    return {"y_pred": 1 * decided, "sensitive_features": pd.Series(names, name="g"), "pos_label": 1}


def verdicts(**arguments):
    return audit(**arguments).verdicts.set_index("protected")


def test_each_group_has_its_true_ratio_and_its_own_interval():
    counts = {"ref": (2100, 3000), "low": (900, 2000), "high": (749, 1000), "few": (45, 80)}
    given = log(**counts) | FOUR_FIFTHS | {"reference_group": {"g": "ref"}}
    report = audit(**given, baseline=given["y_pred"])
    table = report.verdicts.set_index("protected")
    assert table.verdict.to_dict() == {"low": "fail", "few": "inconclusive", "high": "pass"}
    assert table.index.tolist() == ["low", "few", "high"] and set(table.reference) == {"ref"}
    for name, row in table.iterrows():
        both = *counts[name], *counts["ref"]
        low = confint_proportions_2indep(*both, "score", "ratio")[0]
        high = confint_proportions_2indep(*both, "score", "ratio", alpha=0.05 / 3)[1]
        assert row.ratio == pytest.approx(both[0] / both[1] / 0.7)
        assert (row.ratio_low, row.ratio_high) == pytest.approx((low, high), rel=0.02)
    pd.testing.assert_frame_equal(report.baseline_verdicts.loc["own cut-off"], report.verdicts)
    for form in (str(report), report.to_html()):
        assert "1.070" in form.partition("What is guaranteed")[0]


def test_without_a_reference_a_group_answers_only_for_its_own_shortfall():
    table = verdicts(**log(a=(4000, 5000), b=(3950, 5000), c=(2500, 5000)), bound=0.05)
    assert table.verdict.to_dict() == {"c": "fail", "b": "pass"} and set(table.reference) == {"a"}
    assert table.gap.tolist() == pytest.approx([0.3, 0.01])


def test_a_pass_needs_every_pair_and_a_fail_any():
    rows = log(ref=(10_000, 20_000), up=(10_800, 20_000), down=(9200, 20_000)) | {"bound": 0.06}
    assert verdicts(**rows).verdict.to_dict() == {"down": "fail", "ref": "pass"}
    assert set(verdicts(**rows, reference_group="ref").verdict) == {"pass"}
    # Precision has no direction. Both are within the bound of the reference, but not of each other.
    rows |= {"y": rows["y_pred"], "y_pred": np.ones(60_000, int), "constraint": "predictive_parity"}
    table = verdicts(**rows, reference_group="ref")
    assert table.verdict.to_dict() == {"down": "fail", "up": "pass"}
    assert set(table.reference) == {"ref"} and table.gap.tolist() == pytest.approx([0.04, 0.04])
    assert "gap to up" in table.note["down"]
    # The small group may truly be the best off, or may lead only by chance.
    row = verdicts(**log(a=(3000, 5000), b=(2950, 5000), c=(23, 40)), bound=0.1).loc["b"]
    assert row.gap_high < 0.1 and row.verdict == "inconclusive" and "b and c" in row.note
    row = verdicts(**log(a=(3000, 5000), b=(2000, 5000), c=(4, 6)), bound=0.1).loc["b"]
    assert (row.verdict, row.reference) == ("fail", "a")


def test_a_models_two_sided_ratio_can_fail_above_one(people, quick):
    X, y, sex = people
    model = ConstrainedNNClassifier(**FOUR_FIFTHS, pos_label=1, **quick)
    model.fit(X, y, sensitive_features=sex)
    X = X.assign(b=X.b + 2 * (sex == "m"))
    report = audit(model, X, sensitive_features=sex, reference_group="f")
    (row,), rates = report.verdicts.itertuples(), report.groups.selection_rate
    assert row.ratio == pytest.approx(rates["m"] / rates["f"]) and row.verdict == "fail"
    assert row.gap == pytest.approx(1 - 1 / row.ratio) and "0.8 to 1.25" in str(report)
    gaps = report.gaps.loc["disparate_impact"]
    assert gaps.gap == pytest.approx(row.gap) and not gaps.one_sided


@pytest.mark.parametrize("n_groups", [8, 150])
@pytest.mark.parametrize("reference", [None, {"g": 0}])
def test_false_fails_are_rare_however_many_the_groups(n_groups, reference):
    rng, group = np.random.default_rng(0), pd.Series(np.arange(150 * n_groups) % n_groups, name="g")

    def found(rates):
        given = {"reference_group": reference, "bound": 0.15, "confidence": 0.6, "pos_label": True}
        decided = rng.random(len(group)) < rates
        return audit(y_pred=decided, sensitive_features=group, **given).verdicts.verdict

    # The gap is at the bound, so some row may fail 20% of the time.
    assert sum(found(0.5 + 0.15 * (group < n_groups / 2)).eq("fail").any() for _ in range(20)) <= 6


@pytest.mark.parametrize(
    ("constraint", "n_classes"),
    [
        ("equalized_odds", 2),
        ("predictive_parity", 2),
        ("loss_parity", 2),
        ("wasserstein", 2),
        ("demographic_parity", 3),
        ("error_parity", 3),
        ("mean_parity", 0),
        ("wasserstein", 0),
    ],
)
def test_a_row_has_the_gap_of_its_two_groups(constraint, n_classes):
    rng, group = np.random.default_rng(0), np.arange(4000) % 4
    score = rng.normal(0.3 * group, 1 + 0.2 * group)
    cuts = [0.4] if n_classes == 2 else [0, 1]
    y, decided = (np.digitize(each, cuts) for each in (score + rng.normal(size=4000), score))
    rows, options = pd.DataFrame({"y": y, "y_pred": decided}), {"constraint": constraint}
    if n_classes == 2:
        rows["y_proba"] = stats.norm.cdf(score)
    if not n_classes:
        rows, options = rows.assign(y_pred=score), options | {"loss": "squared_error"}
    asked = [constraint, *["residual_parity"] * (not n_classes)]
    report = audit(**rows, sensitive_features=group, constraint=asked, bound=0.05)
    table = report.verdicts.xs(constraint, level="criterion")
    assert len(table) == table.protected.nunique() == 3
    for row in table.itertuples():
        two = np.isin(group, [int(row.protected), int(row.reference)])
        part = dict(rows[two].rename(columns={"y": "y_true"}).items())
        assert row.gap == pytest.approx(
            fairness_gap(**part, sensitive_features=group[two], **options)
        )
        assert row.gap_low <= row.gap < row.gap_high
    whole = report.gaps.loc[constraint]
    assert table.gap.max() == pytest.approx(whole.gap)
    # The limit on the whole gap in distributions adds the two largest margins of any groups.
    least = table.gap_high.max() if constraint == "wasserstein" else whole.gap_high
    for bound, passes in [(whole.gap_high + 1e-9, True), (least - 1e-6, False)]:
        again = audit(**rows, sensitive_features=group, constraint=asked, bound=bound).verdicts
        assert again.xs(constraint, level="criterion").verdict.eq("pass").all() == passes


def test_a_regressors_groups_are_judged_in_its_direction():
    group = np.repeat(["ref", "more", "less"], 500)
    price = np.random.default_rng(0).normal(np.repeat([10, 12, 8], 500))
    given = {"sensitive_features": {"g": group}, "reference_group": {"g": "ref"}, "bound": 0.5}
    table = verdicts(y_pred=price, constraint=MeanParity(higher_is_better=False), **given)
    assert table.verdict.to_dict() == {"more": "fail", "less": "pass"}


def test_a_group_is_judged_in_all_its_strata():
    cells = {"xr": (500, 1000), "xa": (300, 1000), "xb": (500, 1000), "xc": (490, 1000)}
    rows = log(**cells, yr=(500, 1000), ya=(520, 1000), yb=(480, 1000), yc=(10, 20))
    names = rows.pop("sensitive_features")
    rows |= {"sensitive_features": names.str[1], "control_features": names.str[0].rename("job")}
    table = verdicts(**rows, reference_group={"g": "r"}, bound=0.1)
    assert table.verdict.to_dict() == {
        "job=x, g=a": "fail",
        "job=x, g=c": "inconclusive",
        "job=y, g=b": "pass",
    }
    assert "job=y, g=c" in table.note["job=x, g=c"]


def test_many_groups_print_the_worst_and_count_the_rest():
    rows = log(**{f"g{k}": (500 - 300 * (k == 77), 1000) for k in range(100)})
    report = audit(**rows, reference_group={"g": "g0"}, bound=0.1)
    top = str(report).partition("What is guaranteed")[0]
    assert len(report.verdicts) == 99 and report.verdicts.protected.iloc[0] == "g77"
    assert "91 more of these lines (91 pass)" in top and top.count("\n") < 40
    assert "69 more of these lines (69 pass)" in str(report).partition("Appendix")[2]


def test_the_first_page_keeps_measured_groups_and_writes_codes_as_integers():
    tiny = {f"{code}": (1, 2) for code in range(10, 20)}
    given = log(**tiny, **{"5": (500, 1000), "3": (510, 1000)}) | {"bound": 0.2}
    given["sensitive_features"] = given["sensitive_features"].astype(float)
    report = audit(**given, reference_group=5)
    top = str(report).partition("Appendix")[0]
    assert report.verdicts["protected"].iloc[-1] == "3"
    assert re.search(r"attribute +protected", top) and re.search(r"\ng +3 +5 .* pass", top)
    assert re.search(r"\ng +10 +5 .* inconclusive", top) and "(3 inconclusive)" in top
    assert not re.search(r"(?<![\d.])10\.0\b(?![%.])", str(report))
    assert re.search(r"attribute +group", str(audit(**given)))
