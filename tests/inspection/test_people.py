"""With ``groups``, a report says no more than its people do, however many rows each has."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr
from sklearn.linear_model import LinearRegression, LogisticRegression

from skfairdro import ConstrainedNNClassifier, audit

pytestmark = pytest.mark.filterwarnings("ignore")


def repeated(*parts, times=5):
    """Each row several times, in a random order, and last the person of each row."""
    person = np.random.default_rng(0).permutation(np.arange(len(parts[0])).repeat(times))
    return *(part.iloc[person].reset_index(drop=True) for part in parts), person


def widths(table):
    names = [name.removesuffix("_low") for name in table if name.endswith("_low")]
    return pd.DataFrame({n: table[f"{n}_high"] - table[f"{n}_low"] for n in names}).astype(float)


@pytest.mark.parametrize("kind", ["classifier", "weighted", "regressor"])
def test_repeated_rows_leave_every_interval_as_wide_as_on_the_people_alone(people, kind):
    X, y, sex = people
    weight = pd.Series(1 + (X.index % 3) * (kind == "weighted"))
    both = pd.DataFrame({"sex": sex, "half": X.index % 2})
    y = y + X.a if kind == "regressor" else y
    models = [(LinearRegression if kind == "regressor" else LogisticRegression)() for _ in "ab"]
    model, baseline = models[0].fit(X, y), models[1].fit(X[:40], y[:40])

    def run(X, y, both, weight, groups=None):
        given = {"sensitive_features": both, "sample_weight": weight, "groups": groups}
        outcome = None if kind == "regressor" else 1
        return audit(model, X, y, bound=0.3, baseline=baseline, pos_label=outcome, **given)

    alone, report = run(X, y, both, weight), run(*repeated(X, y, both, weight))
    tables = ["groups", "gaps", "verdicts", "baseline_verdicts", "performance", "subgroups"]
    for name in tables[: 5 if kind == "regressor" else 6]:
        found, expected = (widths(getattr(each, name)).to_numpy() for each in (report, alone))
        known = expected > 0
        assert known.any() and np.array_equal(found > 0, known), name
        assert np.abs(np.log(found[known] / expected[known])).max() < np.log(1.15), name
    rows, bins = report.calibration["count"], widths(report.calibration)["observed"]
    narrow = widths(run(*repeated(X, y, both, weight)[:-1]).calibration)["observed"]
    assert rows.sum() == 5 * len(X) and (bins / narrow).median() > 1.9
    assert report.groups["people"].tolist() == alone.groups["count"].tolist()
    assert report.n_people == 600 and alone.n_people is None
    for text in (" ".join(str(report).split()), report.to_html()):
        assert "3,000 rows of 600 people" in text and "allow for several rows of one person" in text


@pytest.mark.parametrize("crossing", [False, True])
@pytest.mark.parametrize("constraint", ["demographic_parity", "mean_parity"])
def test_intervals_cover_where_people_differ_in_their_number_of_rows(constraint, crossing):
    """If ``crossing``, a person has rows in both groups, high in one if low in the other."""
    rng, shift, covered = np.random.default_rng(0), 0.4, []
    on_rates = constraint == "demographic_parity"
    low, high = (0.5, ndtr(shift)) if on_rates else (0, shift)
    for _ in range(60):
        person = np.arange(250).repeat(rng.geometric(1 / 6, 250))
        second = rng.integers(2, size=len(person)) if crossing else person % 2
        own = rng.normal(size=250)[person] * (1 - 2 * second)
        score = shift * second + 0.9 * own + np.sqrt(0.19) * rng.normal(size=len(person))
        logged = {"y_pred": 1 * (score > 0) if on_rates else score, "sensitive_features": second}
        report = audit(**logged, constraint=constraint, groups=person, confidence=0.9)
        level = report.groups.filter(like="selection_rate" if on_rates else "mean_prediction")
        ends = [
            level.iloc[0, 1:],
            *(t[["gap_low", "gap_high"]].iloc[0] for t in (report.gaps, report.verdicts)),
        ]
        truths = low, high - low, high - low
        covered.append([a <= truth <= b for (a, b), truth in zip(ends, truths, strict=True)])
    assert np.mean(covered, axis=0).min() >= 0.82  # two standard errors under 0.9


def test_many_rows_of_few_people_settle_nothing():
    person = np.arange(40).repeat(200)
    logged = {"sensitive_features": person % 2, "bound": 0.1}
    for y_pred in (person < 20, person < 0):
        assert audit(y_pred=y_pred, **logged).verdicts["verdict"].item() == "pass"
        assert audit(y_pred=y_pred, groups=person, **logged).verdicts["verdict"].item() != "pass"
    uneven = {"y_pred": np.isin(person, [0, 2, 4, 6, 1]), **logged}
    assert audit(**uneven).verdicts["verdict"].item() == "fail"
    verdict = audit(**uneven, groups=person).verdicts.iloc[0]
    assert verdict["verdict"] == "inconclusive" and "Too few people" in verdict["note"]


def test_a_group_of_a_few_people_gets_no_figures_however_many_rows_it_has(people):
    X, y, sex = people
    both = pd.DataFrame({"sex": sex.mask(X.index < 2, "x"), "half": 0})
    model = LogisticRegression().fit(X, y)
    y = y.mask(X.index < 2, 1 - model.predict(X))
    X, y, both, person = repeated(X[:150], y[:150], both[:150], times=20)
    report = audit(model, X, y, sensitive_features=both, groups=person, pos_label=1, bound=0.9)
    row = report.groups.loc["x"].iloc[0]
    assert (row["count"], row["people"], row["counted"]) == (40, 2, False)
    assert row.drop(["count", "people", "counted"]).isna().all()
    assert "pass" not in set(report.verdicts["verdict"])
    assert report.gaps.gap["error_parity"] < 0.5  # both of them get the wrong decision
    for table in (report.calibration, report.subgroups):
        assert not any("sex=x" in str(key) for key in table.index)
    one = audit(model, X, y, sensitive_features=both, groups=np.zeros(len(X)), pos_label=1)
    assert one.performance is None and one.groups["selection_rate"].isna().all()


def test_one_row_a_person_changes_nothing(people):
    _, y, sex = people
    logged = {"y_pred": y, "sensitive_features": sex, "bound": 0.1}
    assert str(audit(**logged, groups=[f"id {i}" for i in y.index])) == str(audit(**logged))


def test_ids_follow_the_rows_and_are_checked(people):
    _, y, sex, person = repeated(*people)
    logged = {"y_pred": y, "sensitive_features": sex}
    assert audit(**logged, groups=person, sample_weight=person < 100).n_people == 100
    with pytest.raises(ValueError, match="groups has 2,999"):
        audit(**logged, groups=person[1:])
    with pytest.raises(ValueError, match="groups has no id for 5 rows"):
        audit(**logged, groups=np.where(person == 7, np.nan, person))
    proba = pd.DataFrame({"f": 0.2 + 0.6 * (sex == "f"), "m": 0.2 + 0.6 * (sex == "m")})
    reports = [audit(y_pred=y, sensitive_proba=proba, groups=each) for each in (person, None)]
    assert reports[0].gaps.equals(reports[1].gaps) and "600 people" in str(reports[0])


def test_a_few_peoples_many_rows_are_no_drift():
    def draw(seed, n):
        rng = np.random.default_rng(seed)
        columns = {"age": rng.normal(size=n), "employer": rng.integers(10**6, size=n).astype(str)}
        return repeated(pd.DataFrame(columns), times=30)

    (X, person), (reference, _) = draw(0, 20), draw(1, 300)
    logged = {"y_pred": person % 2, "sensitive_features": person < 10, "reference": reference}
    assert audit(X=X, **logged).drift["status"].tolist() == ["shifted"] * 2
    assert audit(X=X, groups=person, **logged).drift["status"].tolist() == [""] * 2
    assert audit(X=X.assign(age=X.age + 9), groups=person, **logged).drift.status.age == "shifted"


def test_a_test_that_took_rows_for_people_is_withdrawn_and_a_training_bound_is_not(people, quick):
    X, y, sex, person = repeated(*people)
    model = ConstrainedNNClassifier(bound=0.4, **quick).fit(X, y, sensitive_features=sex)
    assert audit(model, X, sensitive_features=sex, groups=person).guarantee == "training rows"
    assert model.set_params(confidence=0.9).fit(X, y, sensitive_features=sex).feasible_
    report = audit(model, X, sensitive_features=sex, groups=person)
    assert report.guarantee == "none" and "Pass groups to fit" in report.guarantee_notes[0]


@pytest.mark.parametrize("bound", [0.5, {"sex": 0.5}])
def test_a_test_by_person_is_claimed_for_a_random_row_of_a_random_person(people, quick, bound):
    X, y, sex, person = repeated(*people)
    model = ConstrainedNNClassifier(bound=bound, confidence=0.9, **quick)
    model.fit(X, y, sensitive_features=sex, groups=person)
    for groups in (person, None):
        report = audit(model, X, sensitive_features=sex, groups=groups)
        assert report.guarantee == "population"
        for text in (report.guarantee_summary[0], report.guarantee_notes[0]):
            assert "for a random row of a random person" in text
        assert "assumes independent people" in report.guarantee_notes[1]
        assert any("Pass groups" in alert for alert in report.alerts) == (groups is None)
    model.set_params(confidence=None).fit(X, y, sensitive_features=sex, groups=person)
    assert "random person" not in str(audit(model, X, sensitive_features=sex, groups=person))


def test_the_luck_of_a_few_people_does_not_withdraw_a_claim(people, quick):
    X, y, sex = people
    model = ConstrainedNNClassifier(**quick).fit(X, y, sensitive_features=sex)
    few = [*sex.index[sex == "f"][:14], *sex.index[sex == "m"][:6]]
    X, sex, person = repeated(X.loc[few], sex[few], times=100)
    assert audit(model, X, sensitive_features=sex).guarantee == "none"
    assert audit(model, X, sensitive_features=sex, groups=person).guarantee == "training rows"
