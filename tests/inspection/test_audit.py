import json
import pickle
import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import polars as pl
import pytest
from fairlearn.postprocessing import ThresholdOptimizer
from scipy import sparse, stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.svm import LinearSVC

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator, audit
from skfairdro.metrics import fairness_gap, group_rates
from skfairdro.metrics._intervals.single import auc_interval


def opening(report):
    return " ".join(report.findings)


def test_figures_match_independent_ones(people):
    X, y, sex = people
    model = LogisticRegression().fit(X, y)
    pred, proba, women = model.predict(X), model.predict_proba(X), (sex == "f").to_numpy()
    report = audit(model, X, y, sensitive_features=sex, pos_label=1)
    rates = group_rates(y, pred, sensitive_features=sex)
    pd.testing.assert_frame_equal(report.groups[list(rates)], rates)
    row = report.groups.loc["f"]
    interval = stats.binomtest(pred[women].sum(), women.sum()).proportion_ci()
    assert (row.selection_rate_low, row.selection_rate_high) == pytest.approx(tuple(interval))
    assert row.impact_ratio == pytest.approx(pred[women].mean() / pred[~women].mean())
    assert row.auc == pytest.approx(roc_auc_score(y[women], proba[women, 1]))
    assert row.mean_score == pytest.approx(proba[women, 1].mean())
    assert len(report.gaps) == 9
    for name, gap in report.gaps.gap.items():
        given = {"constraint": name, "y_proba": proba, "pos_label": 1}
        assert gap == fairness_gap(y, pred, sensitive_features=sex, **given)
    assert "fails the four-fifths rule" in opening(report)
    assert "cut-off of 0.5" in opening(report)


def test_the_auc_interval_covers_the_true_value():
    rng, positive = np.random.default_rng(0), np.arange(80) < 20
    found = [auc_interval(rng.normal(1.5 * positive), positive, 0.05) for _ in range(300)]
    _, low, high = np.transpose(found)
    truth = stats.norm.cdf(1.5 / np.sqrt(2))
    assert np.mean((low <= truth) & (truth <= high)) >= 0.93
    assert np.mean(high - low) < 0.25


def test_logged_decisions_without_labels_claim_nothing_about_errors(people):
    _, y, sex = people
    decided = y.map({0: "refuse", 1: "grant"})
    report = audit(y_pred=decided, sensitive_features=sex, pos_label="grant", reference_group="f")
    assert report.gaps.index.tolist() == ["demographic_parity", "disparate_impact"]
    assert report.groups.impact_ratio["m"] == pytest.approx(
        y[sex == "m"].mean() / y[sex == "f"].mean()
    )
    assert "error_rate" not in report.groups
    assert "favourable decision is “grant”" in opening(report)


def test_a_foreign_cutoff_is_read_from_the_rows(people):
    X, y, sex = people
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.3).fit(X, y)
    found = re.search(
        r"between (\S+) and (\S+)\.", opening(audit(model, X, sensitive_features=sex))
    )
    assert float(found[1]) <= 0.3 <= float(found[2])


def test_models_without_probabilities_or_that_need_groups_are_audited(people):
    X, y, sex = people
    report = audit(LinearSVC().fit(X, y), X, y, sensitive_features=sex)
    assert (report.groups.auc > 0.8).all()
    assert "mean_score" not in report.groups
    adjusted = ThresholdOptimizer(estimator=LogisticRegression(), constraints="equalized_odds")
    report = audit(adjusted.fit(X, y, sensitive_features=sex), X, y, sensitive_features=sex)
    assert "at random" in opening(report)
    assert report.flips is None


def test_the_baseline_may_be_a_model_or_decisions(people):
    X, y, sex = people
    old = LogisticRegression().fit(X, y)
    before = old.predict(X)
    for baseline in (old, before):
        report = audit(None, X, y, y_pred=y, sensitive_features=sex, baseline=baseline, pos_label=1)
        assert report.baseline.loc["accuracy"].tolist()[:2] == [1, old.score(X, y)]
        assert report.changes.gained["f"] == ((y > before) & (sex == "f")).sum() > 0


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(
    "convert",
    [pd.DataFrame, pl.from_pandas, np.asarray, sparse.csr_array, lambda X: X.to_numpy().tolist()],
)
def test_flips_change_all_the_columns_that_encode_the_attribute(people, convert):
    X, y, sex = people
    X = X.assign(is_f=1.0 * (sex == "f"), is_m=1.0 * (sex == "m"))
    y = y | (sex == "m") & (X.b > 0)
    model = LogisticRegression().fit(X, y)
    expected = (model.predict(X) != model.predict(X.assign(is_f=X.is_m, is_m=X.is_f))).sum()
    assert audit(model, convert(X), sensitive_features=sex).flips.flipped["sex"] == expected > 0


def test_a_withheld_column_flips_nothing(people, quick):
    X, y, sex = people
    model = ConstrainedNNClassifier(sensitive_columns="sex", **quick).fit(X.assign(sex=sex), y)
    report = audit(model, X.assign(sex=sex), y)
    assert report.flips.flipped.tolist() == [0]
    assert report.gaps.loc["demographic_parity", ["gap", "bound"]].tolist() == [model.gap_, 0.05]


def test_radii_are_the_models_own_and_a_sample_is_declared(people, quick):
    X, y, sex = (part[:150] for part in people)
    model = SmoothedClassifier(feature_scale={"a": 2}, **quick).fit(X, y)
    radii = model.certify(X).radius
    table = audit(model, X, y, sensitive_features=sex).radii.median_radius
    assert table["group", "f"] == radii[sex == "f"].quantile(0.5, "lower") > 0
    assert table["class", "1"] == radii[y == 1].quantile(0.5, "lower")
    sampled = audit(model, X, sensitive_features=sex, max_certified_rows=40)
    assert "a random sample of 40 of the 150 rows" in opening(sampled)
    assert "Held fixed: b" in " ".join(sampled.robustness_notes)


def test_brackets_are_the_models_own_and_stay_on_the_rows(people):
    X, y, sex = people
    model = WDROBoundEstimator(LogisticRegression(), radius=0.02).fit(X, y)
    report = audit(model, X, y, sensitive_features=sex)
    expected = model.certify(X, y, sensitive_features=sex)
    assert report.shift.upper["error_rate", 0.02] == pytest.approx(expected.error.upper)
    assert report.shift.upper["demographic_parity", 0.02] == pytest.approx(expected.gap.upper)
    assert "not of the whole population" in opening(report)
    assert "needs the labels" in opening(audit(model, X, sensitive_features=sex))
    alone = audit(model, X, y, sensitive_features=["all"] * len(y))
    assert "gap under shift is left out" in " ".join(alone.robustness_notes)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("y", "y_pred", "groups"),
    [
        ([0, 1, 2, 1], [0, 2, 2, 1], [("a", 1), ("a", 2), ("b", 1), ("b", 1)]),
        ([0, 0, 0, 0], [0, 0, 0, 0], ["a", "a", "b", "b"]),
        ([1], [1], ["a"]),
        (None, [True, False, True], [1, "1", None]),
        (None, [0, 1], pd.Series(pd.to_datetime(["2020", "2021"]), name="count")),
        ([0, 1], [0, 1], pd.DataFrame([[1, 2], [3, 4]], columns=["class", "class"])),
        (None, [0, 1, 1] * 200, np.arange(600) // 3),
    ],
)
def test_awkward_tables_render_in_every_form(y, y_pred, groups):
    report = audit(None, None, y, y_pred=y_pred, sensitive_features=groups, missing_groups="ignore")
    report = pickle.loads(pickle.dumps(report))
    saved = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert [row["count"] for row in saved["groups"]] == report.groups["count"].tolist()
    assert saved["versions"]["numpy"] == np.__version__
    for form in (str(report), report.to_html(), report._repr_html_()):
        assert "Decisions by group" in form
        assert not re.search(r"\bnan\b", form)


def test_names_stay_text_and_the_page_stands_alone(tmp_path):
    names = ["<script>alert(1)</script>", "$x^2$", "{{ 7 * 7 }}", "Zoë & 李", "\x1b[2J"]
    groups = pd.Series(names * 6, name="<img src=x>")
    X = pd.DataFrame({name: np.arange(30.0) % (3 + j) for j, name in enumerate(names)})
    y = pd.Series([0, 1] * 15)
    report = audit(
        LogisticRegression().fit(X, y),
        X,
        y,
        sensitive_features=groups,
        baseline=[1] * 30,
        bound=0.1,
        reference=X,
        title="</title><script>",
        label_names={0: "<img>", 1: "<script>\x1b"},
    )
    report.to_html(tmp_path / "report.html")
    tags, links, texts = set(), [], []

    class Reader(HTMLParser):
        handle_data = texts.append

        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            links.extend(value for name, value in attributes if name in ("src", "href"))

    Reader().feed((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert all(texts.count(name) >= 2 for name in [*names, groups.name])
    assert "svg" in tags and texts.count(report.title) == 2
    assert not tags & {"script", "img"}
    assert links == ["data:,"]
    assert "\x1b" not in str(report)


def test_mistakes_are_refused_by_name(people):
    X, y, sex = people
    labels = y.map({0: "<=50K", 1: ">50K"}).rename("income")
    model = LogisticRegression().fit(X, labels)
    good = {"model": model, "X": X, "y": labels, "sensitive_features": sex, "pos_label": ">50K"}
    for change, message in [
        ({"y": labels + "."}, r"column 'income'.*'>50K\.'"),
        ({"y": labels.where(X.a > 0)}, "column 'income'.* missing"),
        ({"sensitive_features": sex[::-1]}, "pandas indexes"),
        ({"sensitive_features": None, "bound": 0.1}, "sensitive_features is needed"),
        ({"reference_group": "x"}, "reference_group 'x'"),
        ({"baseline": y}, "baseline has the labels"),
        ({"y_pred": labels}, "model=None"),
        ({"model": None}, "y_pred"),
        ({"X": None}, "X is None"),
    ]:
        with pytest.raises(ValueError, match=message):
            audit(**good | change)


def test_an_identifier_is_refused_before_the_model_is_asked():
    unfitted, rows = LogisticRegression(), np.arange(20_000)
    with pytest.raises(ValueError, match="20,000 groups"):
        audit(unfitted, rows[:, None], sensitive_features=rows)
    with pytest.raises(ValueError, match="20,000 classes"):
        audit(unfitted, rows[:, None], rows, sensitive_features=rows % 2)
