"""Alarms are raised by what matters, and neither by chance nor by a trifle."""

import json
import pickle
import re
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse, stats
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import LinearSVC

from skfairdro import ConstrainedNNClassifier, ConstrainedNNRegressor, WDROBoundEstimator, audit
from skfairdro.metrics import fairness_gap

pytestmark = pytest.mark.filterwarnings("ignore")


def draw(n, seed, shift=0.0):
    rng = np.random.default_rng(seed)
    sex = pd.Series(rng.choice(["f", "m"], n), name="sex")
    X = pd.DataFrame({"a": rng.normal(2.0 * (sex == "m") + shift), "b": rng.normal(size=n)})
    return X, 1 * (rng.random(n) < expit(X.a + X.b - 2)), sex


def logged(risk, y, **options):
    return audit(y=1 * y, y_pred=1 * (risk > 0.5), y_proba=risk, pos_label=1, **options)


def raised(report):
    return set(zip(report.alarms.index, report.alarms.subject, strict=True))


def first_page(report):
    return " ".join(str(report).partition("What is guaranteed")[0].split())


def test_calibration_is_judged_in_all_in_a_group_and_at_the_ends():
    rng, group = np.random.default_rng(0), np.arange(6000) % 10
    z, luck = rng.normal(size=6000), rng.random(6000)
    risk, y = expit(z), luck < expit(z)
    assert logged(risk, y, sensitive_features=group).alarms.empty
    report = logged(expit(z - 1), y)
    row = report.alarms.iloc[0]
    assert (row.expected, row.value) == pytest.approx((expit(z - 1).mean(), y.mean()))
    exact = stats.binomtest(y.sum(), 6000).proportion_ci(1 - 0.05 / 2)  # two scopes share it
    assert (row.value_low, row.value_high) == pytest.approx(tuple(exact))
    assert f"predicted {row.expected:.1%}, observed {row.value:.1%}" in first_page(report)
    assert report.findings[0].startswith("Calibration") and str(report).count("ALARM") == 1
    one = logged(expit(z - 1.2 * (group == 3)), y, sensitive_features=group)
    assert raised(one) == {("calibration", "3")} and 'namely "3"' in first_page(one)
    assert logged(expit(3 * z), y).alarms.scope.tolist() == ["scores"] * 2


def test_a_trifle_is_no_alarm_however_sure():
    risk = np.full(200_000, 0.3)
    small, large = (logged(risk, np.arange(200_000) % 100 < k) for k in (32, 34))
    assert small.checks.value_low.item() > 0.31 and small.alarms.empty and len(large.alarms) == 1


def test_chance_seldom_raises_an_alarm_at_the_edge_of_what_is_tolerated():
    rng, person, found = np.random.default_rng(0), np.arange(150).repeat(4), []
    given = {"groups": person, "period": np.arange(600) % 4}
    for _ in range(30):
        y, weight = (rng.random(150) < 0.33)[person], rng.lognormal(0, 0.5, 150)[person]
        found.append(len(logged(np.full(600, 0.3), y, sample_weight=weight, **given).alarms))
    assert np.count_nonzero(found) <= 1
    y = (np.arange(150) < 66)[person]  # an alarm only if a person's rows were independent
    assert logged(np.full(600, 0.33), y, groups=person).alarms.empty
    assert len(logged(np.full(600, 0.33), y).alarms)


@pytest.fixture(scope="module")
def corrected():
    old = LogisticRegression().fit(*draw(4000, 0)[:2])
    X, y, sex = draw(2000, 1)
    options = {"selection_rate": 0.3, "pos_label": 1, "max_epochs": 5, "random_state": 0}
    model = ConstrainedNNClassifier(estimator=FrozenEstimator(old), **options)
    return old, model.fit(X, y, sensitive_features=sex)


def test_the_cut_off_of_a_correction_is_not_called_a_probability(corrected):
    (_, model), (X, y, _) = corrected, draw(300, 2)
    said = f"fair score (not a risk) of {model.threshold_:.4g}"
    assert any(said in finding for finding in audit(model, X, y).findings)


@pytest.mark.parametrize("column", ["sex", 0])
def test_rows_without_the_sensitive_columns_are_audited_without_groups(column):
    X, y, sex = draw(400, 0)
    X, whole = pd.DataFrame(X).rename(columns=str), pd.DataFrame({"sex": sex == "f"})
    whole = whole.join(X)
    if column == 0:
        X, whole = X.to_numpy(float), whole.to_numpy(float)
    model = ConstrainedNNClassifier(sensitive_columns=column, max_epochs=1, random_state=0)
    report = audit(model.fit(whole, y), X, y)
    assert report.verdicts is None and "no groups to judge" in first_page(report)
    assert report.performance.equals(audit(model, whole, y).performance)


def test_a_correction_is_judged_by_the_risk_of_its_incumbent(corrected):
    (old, model), (X, y, sex) = corrected, draw(4000, 2)
    report = audit(model, X, y, sensitive_features=sex)
    women = report.checks.set_index("subject").loc["f"]
    assert women.expected == pytest.approx(old.predict_proba(X)[sex == "f", 1].mean())
    assert report.alarms.empty and "model's risk (not the fair score)" in first_page(report)
    fair = logged(model.predict_proba(X)[:, 1], y, sensitive_features=sex)
    assert ("calibration", "f") in raised(fair)


def test_the_selection_rate_allows_for_the_rows_of_the_fit(corrected):
    X, _, sex = draw(4000, 2, shift=2)
    report = audit(corrected[1], X, sensitive_features=sex)
    assert report.alarms.value["selection_rate"] == corrected[1].predict(X).mean()
    assert "where 30.0% was asked for" in first_page(report)
    X, y, _ = draw(240, 0)
    options = {"selection_rate": 0.3, "hidden_layer_sizes": (), "max_epochs": 2, "random_state": 0}
    widths = []
    for given in ({}, {"groups": np.arange(240) // 4}, {"sample_weight": 1 + 99 * (X.index < 60)}):
        model = ConstrainedNNClassifier(None, **options).fit(X, y, **given)
        row = audit(model, draw(20_000, 3)[0]).checks.loc["selection_rate"]
        widths.append(row.value_high - row.value_low)
    assert widths == pytest.approx(2 * 1.96 * np.sqrt(0.21 / np.array([240, 60, 64])), rel=0.1)


@pytest.mark.parametrize("model", [LogisticRegression(), LinearSVC(), LinearRegression()])
def test_the_drift_of_the_score_is_its_distance_from_the_reference(model):
    (then, y, _), same, moved = draw(2000, 0), draw(1000, 1)[0], draw(1000, 1, shift=1)[0]
    score = getattr(model.fit(then, y), "decision_function", model.predict)
    options = {"reference": then, "max_explained_rows": 0}
    assert audit(model, same, **options).alarms.empty
    distance = stats.ks_2samp(score(moved), score(then)).statistic
    assert audit(model, moved, **options).alarms.value["score_drift"] == pytest.approx(distance)


def test_memorised_reference_rows_are_no_drift():
    then, y, _ = draw(1500, 0)
    forest = RandomForestClassifier(20, random_state=0).fit(then, y[::-1])
    options = {"reference": then, "max_explained_rows": 0}
    now = draw(3000, 1)[0]
    report = audit(forest, now, **options)
    assert report.checks.value_low["score_drift"] > 0.1 and report.alarms.empty
    assert "memorised" in " ".join(report.findings)
    assert len(audit(forest, now.assign(b=now.b + 1), **options).alarms) == 1


def test_a_declared_sign_that_the_model_breaks_is_an_alarm():
    X, y, _ = draw(600, 0)
    model = HistGradientBoostingClassifier(max_iter=10, monotonic_cst={"a": 1}).fit(X, y)
    for pos_label in (0, 1):
        report = audit(model, X, pos_label=pos_label)
        assert report.alarms.empty and 'No trial broke the declared sign of "a"' in first_page(
            report
        )
    model.set_params(monotonic_cst={"a": 1, "b": 1})
    swept = [model.predict_proba(X.assign(b=b))[:, 1] for b in np.quantile(X.b, np.r_[0:1:33j])]
    share = (np.diff(swept, axis=0) < -1e-6).any(axis=0).mean()
    for each in (model, make_pipeline(FunctionTransformer(), model)):
        row = audit(each, X).alarms.loc["monotone"]
        assert row.subject == "b" and 0 < row.value_low <= share <= row.value_high


def test_periods_have_the_figures_of_their_own_rows_and_a_small_one_has_none():
    X, y, sex = draw(3000, 0)
    month = np.repeat(["Jan", "Feb", "Mar", "Apr"], [1000, 1000, 996, 4])
    risk = expit(X.b - 1 + (month == "Mar") * X.a)
    weight, decided = 1 + np.arange(3000) % 3, 1 * (risk > 0.5)
    report = logged(risk, y, sensitive_features=sex, bound=0.05, period=month, sample_weight=weight)
    rows, table = month == "Mar", report.periods.xs("Mar", level="period")
    given = {"sensitive_features": sex[rows], "sample_weight": weight[rows]}
    assert table.value.to_dict() == pytest.approx(
        {
            "selection_rate": np.average(decided[rows], weights=weight[rows]),
            "demographic_parity": fairness_gap(None, decided[rows], **given),
            "calibration": np.average(y[rows], weights=weight[rows]),
            "score_drift": stats.ks_2samp(risk[rows], risk[month == "Jan"]).statistic,
        }
    )
    late = {each for each in raised(report) if each[0] != "calibration"}
    assert late == {("demographic_parity", "Mar"), ("score_drift", "Mar")}
    assert report.periods.xs("Apr", level="period").value.isna().all()
    assert report.to_html().count('class="trend"') == 4 and "Gaps by period" in first_page(report)
    assert not re.search(r"\bnan\b|<NA>", str(report) + report.to_html())
    assert (
        json.loads(json.dumps(report.to_dict(), allow_nan=False))["periods"][0]["period"] == "Jan"
    )


DAYS = pd.Series(pd.date_range("2023-11-01", periods=90))
MONTHS = ["2023-11", "2023-12", "2024-01"]
WEEKS = [f"2023-W{k}" for k in range(44, 53)] + [f"2024-W0{k}" for k in range(1, 6)]


@pytest.mark.parametrize(
    ("period", "titles"),
    [
        (DAYS, WEEKS),
        (DAYS.dt.tz_localize("Asia/Tokyo"), WEEKS),
        (DAYS.dt.date, WEEKS),
        (DAYS.astype(str), WEEKS),
        (DAYS.dt.strftime("%d/%m/%Y"), WEEKS),
        (DAYS.dt.strftime("%m/%d/%Y"), WEEKS),
        (pl.Series(DAYS.dt.date.tolist()), WEEKS),
        (DAYS.to_frame(), WEEKS),
        (DAYS.to_numpy().astype("datetime64[M]"), MONTHS),
        (DAYS.dt.to_period("M"), MONTHS),
        (DAYS.dt.strftime("%Y-%m").astype("category"), MONTHS),
        ([date(year, 1, 1) for year in (2001, 2002)], ["2001", "2002"]),
        (["Nov-23", "Jan-24"], ["Nov-23", "Jan-24"]),
        (["March", "April"], ["March", "April"]),
        (["Q4 2023", "Q1 2024"], ["Q4 2023", "Q1 2024"]),
        (["week 9", "week 10"], ["week 9", "week 10"]),
        ([-1.0, 9.0, 10.0], ["-1", "9", "10"]),
        (pd.Categorical(["old", "new"], ["old", "mid", "new"], ordered=True), ["old", "new"]),
    ],
)
def test_periods_come_in_their_natural_order(period, titles):
    rows = np.arange(len(period))[::-1].repeat(5)
    period = period.iloc[rows] if hasattr(period, "iloc") else period
    period = [period[row] for row in rows] if isinstance(period, list) else period
    period = period if len(period) == len(rows) else period[rows]
    table = audit(y_pred=rows % 2, period=period).periods.loc["selection_rate"]
    assert table.index.tolist() == titles and table["count"].sum() == len(rows)


def test_what_cannot_be_read_or_needs_groups_is_refused_by_name():
    for change, message in [
        ({"period": np.arange(200)}, "period has 200 periods"),
        ({"period": [1, None] * 100}, "period is missing in 100 rows"),
        ({"period": [1, 2]}, "period has 2"),
        ({"period": np.ones((200, 2))}, "period has shape"),
        ({"period": ["01/02/2024", "02/03/2024"] * 100}, "day cannot be told"),
        ({"period": ["2024-02-30"] * 200}, "not a date"),
        ({"outcome_names": {2: "x"}}, "outcome_names names 2"),
        ({"constraint": "error_parity"}, "constraint is about groups"),
        ({"reference_group": "m"}, "reference_group is about groups"),
        ({"baseline": [0, 1]}, "baseline has 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            audit(y_pred=[0, 1] * 100, **change)


def test_without_groups_there_is_no_verdict_and_all_the_rest(corrected):
    (old, model), (X, y, _) = corrected, draw(300, 2)
    given = {"reference": draw(300, 3)[0], "max_explained_rows": 10, "baseline": old}
    report = pickle.loads(pickle.dumps(audit(model, X, y, **given)))
    assert report.verdicts is report.groups is report.gaps is None and report.guarantee == "none"
    assert report.performance.value["accuracy"] == model.score(X, y)
    assert len(report.drift) == 2 and report.reasons.explained.max() == 10
    assert "Pass sensitive_features" in first_page(report) and report.to_dict() and report.to_html()
    robust = WDROBoundEstimator(FrozenEstimator(old), radius=0.01).fit(X, y)
    assert (
        not (report := audit(robust, X, y, pos_label=1)).alerts
        and "error_rate" in report.shift.index
    )


def test_the_standardised_mean_difference_is_cohens():
    X, y, sex = draw(2000, 0)
    risk = expit(X.a / 4)
    row = logged(risk, y, sensitive_features=sex, reference_group="m").groups.loc["f"]
    sizes = sex.value_counts()
    cohen = stats.ttest_ind(risk[sex == "f"], risk[sex == "m"]).statistic * np.sqrt(sum(1 / sizes))
    error = np.sqrt(sum(1 / sizes) + cohen**2 / 4000)  # Hedges and Olkin's
    assert row.smd == pytest.approx(cohen, rel=1e-3)
    assert row.smd_high - row.smd == pytest.approx(1.96 * error, rel=0.02)


def test_an_outcome_is_never_called_by_the_name_of_a_decision():
    X, y, sex = draw(400, 0)
    given = {"sensitive_features": sex, "baseline": y, "label_names": {1: "flagged"}}
    for names, word in [(None, "class 1"), ({1: "readmitted"}, '"readmitted"')]:
        text = " ".join(str(logged(expit(X.a), y, outcome_names=names, **given)).split())
        said = re.findall(r'(?:true outcome (?:is|was)|chance of|score, for) (class 1|"\w+")', text)
        assert len(said) >= 5 and set(said) == {word} and 'decision is "flagged"' in text


def test_a_report_from_before_the_alarms_has_every_field_and_claims_no_check():
    folder = Path(__file__).parents[1] / "golden" / "format_4" / "compositions"
    if pd.__version__ < json.loads((folder / "expected.json").read_text("utf-8"))["pandas"][0]:
        pytest.skip("pandas cannot open the frames of a later major version")
    old, new = pickle.loads((folder / "report.pkl").read_bytes()), audit(y_pred=[0, 1] * 5)
    assert vars(old).keys() == vars(new).keys() and old.settings.keys() == new.settings.keys()
    assert old.alarms is None and "Alarms" not in str(old) and "mean miss" in old.to_html()


@pytest.mark.parametrize("kind", ["estimated", "strata", "classes", "amounts", "weights", "sparse"])
def test_periods_go_with_every_other_option(kind):
    X, y, sex = draw(300, 0)
    model, share = LogisticRegression(), 0.1 + 0.8 * (sex == "f")
    options = {"X": X, "y": y, "sensitive_features": sex, "period": list(np.arange(300) % 2)}
    options |= {
        "estimated": {"sensitive_features": None, "sensitive_proba": {"f": share, "m": 1 - share}},
        "strata": {"control_features": X.b > 0},
        "classes": {"y": y + (X.b > 1), "label_names": {2: "top"}, "by_attribute": True},
        "amounts": {"y": X.a + y},
        "weights": {"sample_weight": np.arange(300) % 3, "groups": np.arange(300) // 2},
        "sparse": {"X": sparse.csr_array(X), "sensitive_features": None},
    }[kind]
    if kind == "classes":
        options["sensitive_features"] = {"sex": sex, "b": X.b > 0}
    model = (LinearRegression() if kind == "amounts" else model).fit(options["X"], options["y"])
    report = audit(model, **options, baseline=model)
    assert report.periods.value[:, "1"].notna().all() and len(report.periods) >= 6
    assert not re.search(r"\bnan\b|<NA>", str(report) + report.to_html()) and report.to_dict()


def test_the_risk_of_a_corrected_regressor_is_its_incumbents_prediction():
    X, y, sex = draw(300, 0)
    old = LinearRegression().fit(X + 1, X.a + y)
    model = ConstrainedNNRegressor(estimator=FrozenEstimator(old), bound=0.2, max_epochs=2)
    report = audit(model.fit(X, X.a + y, sensitive_features=sex), X, X.a + y)
    assert report.alarms.expected.iloc[0] == pytest.approx(old.predict(X).mean())


def test_the_first_page_names_a_constant_decision_and_scores_that_rank_backwards():
    X, y, sex = draw(400, 0)
    risk = expit(X.a + X.b - 2)
    assert not logged(risk, y, sensitive_features=sex).alerts
    assert "Every row gets the same decision" in first_page(logged(risk / 2, y))
    backwards = audit(LinearSVC().fit(X, 1 - y), X, y, pos_label=1)
    assert "rank the rows worse than chance" in first_page(backwards)
