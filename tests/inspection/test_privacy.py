"""A report holds plain values, and nothing that gives a few people away."""

import json
import pickle
import pickletools
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator, audit
from skfairdro.inspection import AuditReport
from skfairdro.metrics import EqualizedOdds

pytestmark = pytest.mark.filterwarnings("ignore")
GOLDEN = Path(__file__).parents[1] / "golden"
BY_GROUP = ["verdicts", "groups", "gaps", "changes", "calibration", "baseline_verdicts"]


@pytest.mark.parametrize(
    "options",
    [
        {"constraint": ["disparate_impact", "equalized_odds", "loss_parity"]},
        {"constraint": "disparate_impact", "reference_group": {"g": "m"}},
        {"constraint": "disparate_impact", "reference_group": {"g": "few"}},
        {"reference_group": "few", "min_group_size": 0},
        {"control_features": np.arange(600) % 2, "sample_weight": 1 + np.arange(600) % 3},
        {"constraint": "mean_parity", "pos_label": None, "y_proba": None},
    ],
)
def test_no_figure_by_group_moves_with_the_outcomes_of_a_small_one(people, options):
    X, y, sex = people
    few, found = X.index < 4, []
    for outcome in (0, 1):
        decided, true = (np.where(few, outcome, each) for each in (X.a > 0.5, y))
        given = {"y_proba": 0.2 + 0.6 * decided, "pos_label": 1, "bound": 0.5} | options
        groups = sex.mask(few, "few").rename("g")
        report = audit(y=true, y_pred=decided, sensitive_features=groups, baseline=y, **given)
        tables = report.to_dict()
        mixed = [row for row in tables["mix"] if row["attribute"] == "g"]
        found.append(
            [
                [tables[name] for name in BY_GROUP],
                mixed,
                tables["details"]["comparisons"],
                [each for each in report.findings if "four-fifths" in each],
                [row for row in tables["checks"] if row["subject"] == "few"],
            ]
        )
        small = report.groups[report.groups["count"] < 5]
        assert small["count"].sum() == 4 and not report.verdicts.verdict.eq("pass").all()
        assert "meets the four-fifths" not in " ".join(report.findings)
        assert not re.search(r"\bnan\b|<NA>", str(report) + report.to_html())
    assert found[0] == found[1]


def test_five_rows_have_rates_and_a_reference_keeps_the_others_passing(people):
    X, y, sex = people
    groups = sex.mask(X.index < 5, "five").mask(X.index >= 596, "four")
    given = {"reference_group": {"sex": "m"}, "pos_label": 1, "bound": 0.5}
    report = audit(y_pred=y, sensitive_features=groups, **given)
    rates = report.groups.selection_rate
    assert rates["five"] == y[:5].mean() and np.isnan(rates["four"])
    verdicts = report.verdicts.set_index("protected").verdict
    assert (verdicts["f"], verdicts["four"]) == ("pass", "inconclusive")


def test_certificates_and_reasons_leave_a_small_group_out(people, quick):
    X, y, sex = (part[:120] for part in people)
    model = LogisticRegression().fit(X, y)
    lone = X.index[model.predict(X) == 0][:3]
    given = {"sensitive_features": sex.mask(X.index.isin(lone), "few"), "pos_label": 1}
    smoothed = audit(SmoothedClassifier(**quick).fit(X, y), X, y, **given)
    assert smoothed.radii.loc["group", "few"].dropna().to_dict() == {"count": 3}
    robust = WDROBoundEstimator(FrozenEstimator(model), radius=0.01).fit(X, y)
    report = audit(robust, X, y, **given, constraint="equalized_odds", reference=X)
    assert set(report.reasons.index.get_level_values("group")) == {"f", "m"}
    gap = report.shift.empirical["equalized_odds"].iloc[0]
    assert gap == pytest.approx(report.gaps.gap["equalized_odds"])
    assert set(re.findall(r"few \([^)]*?(\d+) rows?", " ".join(str(report).split()))) == {"3"}


def test_a_bin_of_calibration_never_has_only_a_few_rows():
    proba = np.append(np.full(198, 0.4), [0.8, 0.9])
    given = {"y": proba > 0.5, "y_pred": proba > 0.5, "sensitive_features": [0] * 200}
    assert audit(**given, y_proba=proba).calibration["count"].tolist() == [200]


def test_an_audit_of_a_few_rows_has_no_rate_at_all(people):
    X, y, _ = people
    model = WDROBoundEstimator(LogisticRegression()).fit(X, y)
    report = audit(model, X[:3], y[:3], sensitive_features=["a"] * 3, baseline=model, pos_label=1)
    assert not re.search(r"\d\.\d\d|\d\.\d%", str(report).partition("Gaps")[0])
    assert report.gaps.gap.isna().all() and report.mix is report.shift is report.baseline is None


def test_a_guarantee_does_not_give_a_small_groups_rate_away(people, quick):
    X, y, sex = people
    groups = sex.mask(X.index < 2, "few")
    model = ConstrainedNNClassifier(bound=0.9, min_group_size=1, **quick)
    report = audit(model.fit(X, y, sensitive_features=groups), X, sensitive_features=groups)
    assert report.guarantee == "training rows" and f"{model.gap_:.4f}" not in str(report)


def test_a_saved_report_holds_no_part_of_the_model_and_no_rare_level(people):
    X, y, sex = people
    X = X.assign(name=[f"Person{k}" for k in range(len(X))])
    names = X.name[:40].tolist()
    steps = make_column_transformer(
        (OneHotEncoder(categories=[names], drop=names[:1], handle_unknown="ignore"), ["name"]),
        (FunctionTransformer(lambda X, table: X, kw_args={"table": {"Person7": 1.0}}), ["a", "b"]),
    )
    model = FrozenEstimator(make_pipeline(steps, KNeighborsClassifier(7)).fit(X, y))
    strict = make_column_transformer((OneHotEncoder(), ["name"]), remainder="passthrough")
    strict = make_pipeline(strict, LogisticRegression()).fit(X[:60], y[:60])
    given = {"sensitive_features": sex[:60], "reference": X[60:], "pos_label": 1}
    reports = [audit(each, X[:60], y[:60], **given) for each in (model, strict)]
    for report in reports:
        saved = pickle.dumps(report)
        texts = {text for _, text, _ in pickletools.genops(saved) if isinstance(text, str)}
        assert {t for t in texts if t.startswith("skfairdro.")} == {AuditReport.__module__}
        assert b"Person" not in saved and not any(
            t.startswith(("sklearn.", "torch.")) for t in texts
        )
    assert reports[0].parameters["estimator__kneighborsclassifier__n_neighbors"] == 7
    assert reports[1].reasons is None and "reason_codes" in reports[1].details["no_reasons"]


def test_our_own_settings_are_kept_as_plain_values(people, quick):
    X, y, sex = people
    folds = [(np.arange(300), np.arange(300, 600)), (np.arange(300, 600), np.arange(300))]
    settings = {"bound": {"sex": [0.3, 0.4]}, "estimator": LogisticRegression(C=3), "cv": folds}
    model = ConstrainedNNClassifier([EqualizedOdds(), "error_parity"], **settings, **quick)
    found = audit(model.fit(X, y, sensitive_features=sex), X, sensitive_features=sex).parameters
    assert found["bound"] == settings["bound"] and found["cv"] == [("ndarray", "ndarray")] * 2
    assert found["constraint"] == ["EqualizedOdds()", "error_parity"]
    assert (found["estimator"], found["estimator__C"]) == ("LogisticRegression", 3)


def test_a_report_of_an_earlier_release_keeps_its_values_and_says_what_they_are():
    folder = GOLDEN / "format_2" / "7312188"
    expected = json.loads((folder / "expected.json").read_text("utf-8"))
    if pd.__version__ < expected["pandas"][0]:
        pytest.skip("pandas cannot open the frames of a later major version")
    report = pickle.loads((folder / "report.pkl").read_bytes())
    assert report.to_dict()["verdicts"] == expected["verdicts"]
    for form in (" ".join(str(report).split()), report.to_html()):
        assert "assumes that class 1" in form and "stands for all the groups" in form


@pytest.mark.parametrize(("bounded", "judged", "gap"), [(True, False, 0.1), (False, True, 0.3)])
def test_an_earlier_report_has_its_bound_beside_the_gap_that_it_was_on(
    people, bounded, judged, gap
):
    _, y, sex = people
    state = vars(audit(y_pred=y, sensitive_features=sex, reference_group="m", pos_label=1)).copy()
    sides = {"gap": 0.3, "gap_low": 0.2, "gap_high": 0.4, "coverage": 1.0}
    sides |= {f"one_sided_{name}": value - 0.2 for name, value in sides.items()}
    state["gaps"] = pd.DataFrame(sides | {"bound": [0.5, np.nan]}, state["gaps"].index[:2])
    state["verdicts"] = state["verdicts"].assign(one_sided=judged)
    state["settings"] = state["settings"] | {"one_sided_bound": bounded}
    report = object.__new__(AuditReport)
    report.__setstate__(state | {"summary": ["Found."], "findings": []})
    assert report.gaps.one_sided.tolist() == [bounded, judged]
    assert report.gaps.gap.tolist() == pytest.approx([gap, 0.4 - gap])
    assert report.gaps.two_sided_gap.tolist() == [0.3, 0.3] and "- Found." in str(report)
