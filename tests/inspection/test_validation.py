"""Performance, calibration, reasons, directions, the matched baseline, drift and the mix."""

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse, stats
from sklearn import metrics
from sklearn.calibration import calibration_curve
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

from skfairdro import ConstrainedNNClassifier, WDROBoundEstimator, audit
from skfairdro.inspection import reason_codes
from skfairdro.wdro import worst_case_mix

pytestmark = pytest.mark.filterwarnings("ignore")


def test_performance_and_calibration_match_scikit_learn(people):
    X, y, sex = people
    model = LogisticRegression().fit(X, y)
    score, women = model.predict_proba(X)[:, 1], (sex == "f").to_numpy()
    report = audit(model, X, y, sensitive_features=sex, baseline=model)
    expected = {
        "accuracy": model.score(X, y),
        "auc": metrics.roc_auc_score(y, score),
        "ks": stats.ks_2samp(score[y == 1], score[y == 0]).statistic,
        "brier": metrics.brier_score_loss(y, score),
    }
    assert report.performance.value.to_dict() == pytest.approx(expected)
    assert report.performance.baseline.to_dict() == pytest.approx(expected)
    found = report.calibration.xs("f", level="group")
    curve = calibration_curve(y[women], score[women], n_bins=len(found), strategy="quantile")
    np.testing.assert_allclose(found[["observed", "predicted"]].T, curve, atol=0.02)
    assert found["count"].sum() == women.sum() and report.to_html().count("<svg") == 2
    weight, score = np.exp(X.b), score.round(1)
    given = {"y_pred": y, "y_proba": score, "sensitive_features": sex, "sample_weight": weight}
    found = audit(y=y, **given).performance.value
    false, true, _ = metrics.roc_curve(y, score, sample_weight=weight)
    assert found["ks"] == pytest.approx((true - false).max())
    assert found["brier"] == pytest.approx(metrics.brier_score_loss(y, score, sample_weight=weight))


def test_many_classes_are_measured_each_against_the_rest(people):
    X, y, sex = people
    y = y + (X.b > 1)
    model = LogisticRegression().fit(X, y)
    proba = model.predict_proba(X)
    report = audit(model, X, y, sensitive_features=sex, label_names={2: "top"}, baseline=model)
    found = report.performance.value
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(y, proba, multi_class="ovr"))
    assert found["brier"] == pytest.approx(np.square(proba - np.eye(3)[y]).sum(axis=1).mean())
    assert "class=top, sex=f" in str(report) and report.matched_baseline is None


@pytest.mark.parametrize("pos_label", [0, 1])
@pytest.mark.parametrize("kind", [LogisticRegression, LinearSVC])
def test_the_baseline_is_matched_first(people, kind, pos_label):
    X, y, sex = people
    old = kind().fit(X, y)
    new = FixedThresholdClassifier(LogisticRegression(), threshold=0.2).fit(X, y)
    report = audit(new, X, y, sensitive_features=sex, baseline=old, pos_label=pos_label)
    scores = old.decision_function(X)
    matched = scores >= np.sort(scores)[-new.predict(X).sum()]
    table = report.matched_baseline
    assert table.change["selection_rate"] == 0 != report.baseline.change["selection_rate"]
    assert table.baseline["accuracy"] == np.mean(matched == y)
    gap = abs(matched[sex == "f"].mean() - matched[sex == "m"].mean())
    assert table.baseline["demographic_parity"] == pytest.approx(gap)
    assert report.matched_changes.gained.sum() == report.matched_changes.lost.sum()
    (finding,) = (s for s in report.findings if s.startswith("Against the baseline"))
    assert f"same selection rate, {np.mean(matched != new.predict(X)):.1%} of the" in finding
    assert f"baseline's demographic parity gap is {gap:.3f} for " in finding
    assert f"is {new.score(X, y):.1%}, and the baseline's is {np.mean(matched == y):.1%}" in finding
    now, before = new.predict(X) == pos_label, matched == pos_label
    for name, side in {"outcome_in": now & ~before, "outcome_out": before & ~now}.items():
        good = (y == pos_label)[side].groupby(sex)
        expected = good.mean().where(good.size() >= 5).reindex(["f", "m"])
        np.testing.assert_allclose(report.matched_changes[name], expected)
    plain = audit(new, X, y, sensitive_features=sex, baseline=old.predict(X))
    assert plain.matched_baseline is None and "not compared at the same" in " ".join(plain.findings)


def test_the_baseline_gets_the_verdict_that_its_own_audit_would(people):
    X, y, sex = people
    old = LogisticRegression().fit(X, y)
    given = {
        "sensitive_features": sex,
        "constraint": "disparate_impact",
        "bound": 0.2,
        "pos_label": 1,
    }
    new = 1 * (X.b > 0.8)
    report = audit(X=X, y_pred=new, baseline=old, **given)
    scores, judged = old.decision_function(X), report.baseline_verdicts
    matched = 1 * (scores >= np.sort(scores)[-new.sum()])
    for case, decided in {"same rate": matched, "own cut-off": old.predict(X)}.items():
        pd.testing.assert_frame_equal(judged.loc[case], audit(y_pred=decided, **given).verdicts)
    assert "impact ratio, same rate" in report.to_html()
    assert report.to_dict()["baseline_verdicts"][0]["cut_off"] == "same rate"


def test_a_baseline_cannot_pass_on_its_training_rows(people, quick):
    X, y, sex = people
    old = ConstrainedNNClassifier(bound=0.02, **quick).fit(X, y, sensitive_features=sex)
    given = {"X": X, "y_pred": y, "sensitive_features": sex, "bound": 0.5}
    assert set(audit(baseline=old, **given).baseline_verdicts.verdict) == {"inconclusive"}
    assert set(audit(baseline=old.predict(X), **given).baseline_verdicts.verdict) == {"pass"}


def test_selection_rates_that_are_far_apart_are_not_compared(people):
    X, y, sex = people
    old = LogisticRegression().fit(X, y)
    deployed = FixedThresholdClassifier(FrozenEstimator(old), threshold=0.1).fit(X, y)

    def own(baseline):
        report = audit(deployed, X, y, sensitive_features=sex, baseline=baseline, pos_label=0)
        return " ".join(str(report).partition("Against the baseline\n-")[2].split())

    assert "far apart" in own(old) and "cut-off of 0.5" in own(old)
    assert "far apart" in own(old.predict(X))
    assert "far apart" not in own(deployed) + own(deployed.predict(X))


def test_ties_in_the_baseline_do_not_follow_the_order_of_the_rows():
    X, sex = np.zeros((2000, 1)), np.arange(2000) // 1000
    flat = DecisionTreeClassifier().fit(X, sex)
    given = {"y_pred": np.arange(2000) % 2, "sample_weight": 1 + np.arange(2000) % 2}
    table = audit(X=X, sensitive_features=sex, baseline=flat, **given).matched_baseline
    assert table.baseline["selection_rate"] == pytest.approx(2 / 3, abs=1e-3)
    assert table.baseline["demographic_parity"] < 0.06


def test_a_match_that_no_cut_off_gives_is_not_called_one(people):
    X, y, sex = people
    given = {"X": X, "y_pred": 1 * (X.a > 1.5), "sensitive_features": sex}
    stump, smooth = DecisionTreeClassifier(max_depth=1).fit(X, y), LogisticRegression().fit(X, y)
    tied = stump.predict(X).mean()
    assert f"a lot divides the {tied:.0%}" in " ".join(audit(**given, baseline=stump).findings)
    assert "a lot" not in " ".join(audit(**given, baseline=smooth).findings)
    best = smooth.decision_function(X).argmax()
    given["y_pred"][best] = 0
    heavy = audit(**given, baseline=smooth, sample_weight=np.where(X.index == best, 600, 1))
    assert "nearest selection rate that the weights allow (0.0%)" in " ".join(heavy.findings)


def test_a_baseline_needs_only_predict(people):
    X, y, sex = people

    class Refusing(DecisionTreeClassifier):
        def predict_proba(self, X):
            raise NotImplementedError

    class OneColumn(DecisionTreeClassifier):
        def predict_proba(self, X):
            return super().predict_proba(X)[:, 1]

    def matched(baseline):
        return audit(X=X, y_pred=y, sensitive_features=sex, baseline=baseline).matched_baseline

    assert matched(Refusing(max_depth=2).fit(X, y)) is None
    assert matched(DecisionTreeClassifier(max_depth=1).fit(X * 0, 2 * (X.index < 9))) is None
    assert matched(OneColumn(max_depth=2).fit(X, y)).change["selection_rate"] == 0


@pytest.mark.parametrize("pos_label", [0, 1])
def test_the_commonest_reasons_are_those_of_reason_codes(people, pos_label):
    X, y, sex = (part[:200] for part in people)
    model = LogisticRegression().fit(X, y)
    given = {"sensitive_features": sex, "pos_label": pos_label}
    found = audit(model, X, reference=X.assign(y=y)[["y", "b", "a"]], **given).reasons
    refused = X[model.predict(X) != pos_label]
    main = reason_codes(model, refused, reference=X, top=1, pos_label=pos_label).reason_1
    expected = pd.crosstab(sex, main.fillna("none"), normalize="index").stack()
    assert len(found) == 4
    for (_, group, reason), share in found.share.items():
        assert share == pytest.approx(expected[group, reason])
    assert audit(model, X, **given).reasons is None


def test_reasons_cost_no_more_on_a_large_table():
    class Counting(LogisticRegression):
        asked = 0

        def decision_function(self, X):
            Counting.asked += len(X)
            return super().decision_function(X)

    X = np.random.default_rng(0).normal(size=(40_000, 4))
    model, asked = Counting().fit(X, X[:, 0] > 0), []
    for most in (0, 50):
        Counting.asked = 0
        report = audit(
            model, X, sensitive_features=X[:, 1] > 2, max_explained_rows=most, pos_label=True
        )
        asked.append(Counting.asked)
    assert asked[1] - asked[0] < 12_000 and set(report.reasons.explained) == {25}


def test_monotone_columns_are_told_from_those_that_only_look_so(people, quick):
    X, y, sex = people
    X = X.assign(c=np.random.default_rng(1).normal(size=len(X)), kind=(X.b > 0).astype("category"))
    y = y & (X.c.abs() < 1)

    def table(model, **options):
        return audit(model, X, sensitive_features=sex, **options).monotone

    trees = HistGradientBoostingClassifier(max_iter=10, monotonic_cst={"a": 1}).fit(X, y)
    ours = ConstrainedNNClassifier(None, monotonic_cst={"a": 1}, **quick).fit(X, y)
    for model in (trees, ours):
        found = table(model)
        assert found.constraint.to_dict() == {"a": "rises", "b": "", "c": ""}
        assert found.observed[["a", "c"]].tolist() == ["rises", "both ways"]
        assert table(model, pos_label=0).loc["a"].tolist() == ["falls", "falls"]
    turned = make_pipeline(FunctionTransformer(lambda X: X.assign(a=-X.a)), trees)
    assert table(turned).loc["a"].tolist() == ["", "falls"]
    assert set(table(trees.set_params(monotonic_cst={"c": 1})).constraint) == {""}


@pytest.mark.parametrize(("loss", "kept"), [("squared_error", "rises"), ("quantile", "")])
def test_a_constraint_that_the_loss_can_break_is_not_shown(people, loss, kept):
    X, _, sex = people
    model = HistGradientBoostingRegressor(loss, quantile=0.8, max_iter=5, monotonic_cst=[1, 0])
    report = audit(model.fit(X, X.a + 3 * np.sin(9 * X.a) + X.b), X, sensitive_features=sex)
    assert report.monotone.constraint["a"] == kept and report.alarms.empty == bool(kept)


def test_a_column_that_is_stuck_at_one_value_has_shifted():
    rng, n = np.random.default_rng(0), 2000

    def draw():
        rare, codes = rng.random(n) < 0.02, rng.integers(400, size=n).astype(str)
        columns = {"flag": rare, "gain": rare * rng.random(n), "zip": codes, "tags": [[1]] * n}
        return pd.DataFrame(columns | {"seldom": np.where(rng.random(n) < 0.1, 1, np.nan)})

    def status(now):
        logged = {"y_pred": [0] * len(now), "sensitive_features": [0] * len(now)}
        return audit(X=now, reference=draw(), **logged).drift.status.tolist()

    stuck = draw().assign(flag=False, gain=0.0, zip="7", seldom=np.nan)
    assert status(stuck) == ["shifted", "shifted", "shifted", "", "blank"]
    assert status(draw()) == status(stuck[:3]) == [""] * 5


def test_drift_matches_its_definition_and_names_a_blank_column():
    rng, n = np.random.default_rng(0), 2000

    def draw(shift, levels):
        return pd.DataFrame(
            {
                "moved": rng.normal(shift, size=n),
                "same": rng.normal(size=n),
                "level": rng.choice(list(levels), n),
                "blank": rng.random(n),
                "text": rng.choice(["x", "y"], n),
                "capped": np.minimum(rng.normal(2 - 2 * shift, size=n), 0.5),
                "day": pd.Timestamp("2020") + pd.to_timedelta(rng.integers(99, size=n), "D"),
            }
        )

    then, now = draw(0, "ab"), draw(1, "abc").assign(blank=np.nan, text=" ")
    report = audit(X=now, y_pred=now.same > 0, sensitive_features=now.level, reference=then)
    drift = report.drift
    edges = [-np.inf, *then.moved.quantile(np.arange(1, 10) / 10, "lower"), np.inf]
    p, q = (np.histogram(rows.moved, edges)[0] / n for rows in (now, then))
    assert drift.psi["moved"] == pytest.approx(stats.entropy(p, q) + stats.entropy(q, p), rel=0.01)
    assert drift.new["level"] == (now.level == "c").mean()
    assert drift.new["moved"] == (~now.moved.between(then.moved.min(), then.moved.max())).mean()
    assert drift.status.tolist() == ["shifted", "", "shifted", "blank", "blank", "shifted", ""]
    assert "“blank”" in " ".join(report.alerts) and "“moved”" in " ".join(report.findings)
    assert "Gone blank" in str(report).partition("Verdicts")[0]
    few = audit(X=then[:15], y_pred=[0] * 15, sensitive_features=[0] * 15, reference=then[15:])
    assert set(few.drift.status) == {""}
    then = pd.DataFrame({"zip": rng.integers(400, size=n), "amount": rng.random(n)})
    then = then.assign(zip=then.zip.map("{:05}".format), name=then.amount.astype(str))
    now = then.assign(zip=then.zip.str.lstrip("0"), amount=then.name, name=then.name + "x")
    recoded = audit(X=now, y_pred=[0] * n, sensitive_features=[0] * n, reference=then)
    assert recoded.drift.status.tolist() == ["shifted", "shifted", ""]


@pytest.mark.parametrize("convert", [pl.from_pandas, np.asarray, sparse.csr_array])
def test_other_containers_give_the_same_tables(people, convert):
    X, y, sex = people
    model = LogisticRegression().fit(X.to_numpy(), y)
    found, expected = (
        audit(
            model, each(X[:200]), sensitive_features=sex[:200], reference=each(X[200:]), pos_label=1
        )
        for each in (convert, pd.DataFrame)
    )
    for name in ("drift", "reasons", "monotone"):
        assert getattr(found, name).values.tolist() == getattr(expected, name).values.tolist()


def test_the_mix_is_that_of_worst_case_mix(people):
    X, y, sex = people
    model = LogisticRegression().fit(X, y)
    given = {"sensitive_features": sex, "constraint": "equalized_odds", "sample_weight": X.b**2}
    table = audit(model, X, y, **given).mix
    expected = worst_case_mix(model, X, y, ratio=list(table.columns), **given)
    np.testing.assert_allclose(table, [expected.error.upper, expected.gap.upper])
    assert (table[1.5] > table[1.0]).all()


def test_the_report_says_when_its_splits_ran_out(people):
    X, y, sex = (part[:60] for part in people)
    trees = HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=3).fit(X, y)
    model = WDROBoundEstimator(FrozenEstimator(trees), radius=0.1).fit(X, y)
    ample = audit(model, X, y, sensitive_features=sex)
    assert ample.shift.upper["error_rate", 0.1] == pytest.approx(model.certify(X, y).error.upper)
    wide = np.pad(X, [(0, 0), (0, 7998)])  # the budget shrinks with the number of columns
    forest = RandomForestClassifier(10, max_features=None, random_state=0).fit(wide, y)
    ball = {"radius": 0.5, "feature_scale": {0: 1, 1: 1}}
    model = WDROBoundEstimator(FrozenEstimator(forest), **ball).fit(wide, y)
    short = audit(model, wide, y, sensitive_features=sex)
    assert (
        short.shift.upper["error_rate", 0.5]
        >= model.certify(wide, y, max_splits=500).error.lower - 1e-9
    )
    assert "max_splits=100." in str(short) and "max_splits" not in str(ample)


def test_a_model_whose_moves_are_tried_one_by_one_keeps_its_bound(people):
    X, y, sex = (part[:60] for part in people)
    X = pd.DataFrame({"a": X.a.round().astype(int), "b": (X.b > 0).astype(int)})
    ball = {"radius": 0.1, "feature_range": "observed", "loss": "hinge"}
    model = WDROBoundEstimator(FrozenEstimator(SVC().fit(X, y)), **ball).fit(X, y)
    found, expected = audit(model, X, y, sensitive_features=sex).shift, model.certify(X, y)
    assert found.upper.iloc[0] == pytest.approx(expected.loss.upper) and expected.loss.upper < 9


def test_the_heading_names_what_is_inside_a_frozen_model(people):
    X, y, _ = people
    booster = lightgbm.train({"objective": "binary", "verbose": -1}, lightgbm.Dataset(X, y), 2)
    frozen = FrozenEstimator(LogisticRegression().fit(X, y))
    for model, name in [(booster, "Booster"), (frozen, "LogisticRegression")]:
        assert f" · {name} · " in audit(model, X[:60], max_explained_rows=0).to_html()
