"""No figure, verdict or guarantee rests on a guess at the favourable class."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression

from skfairdro import ConstrainedNNClassifier, WDROBoundEstimator, audit
from skfairdro.inspection import GroupRatesDisplay

pytestmark = pytest.mark.filterwarnings("ignore")
RELEASE = Path(__file__).parents[1] / "golden" / "format_2" / "7312188"


@pytest.mark.parametrize("labels", [[0, 1], [False, True], ["granted", "refused"]])
@pytest.mark.parametrize("ours", [False, True])
def test_what_needs_it_is_left_out_and_the_rest_is_right(people, quick, labels, ours):
    X, y, sex = people
    y = np.take(labels, y)
    model = LogisticRegression().fit(X, y)
    if ours:
        model = ConstrainedNNClassifier(bound=0.3, **quick).fit(X, y, sensitive_features=sex)
    given = {"sensitive_features": sex, "reference": X, "baseline": y}
    report, told = (audit(model, X, y, **given, pos_label=each) for each in (None, labels[1]))
    assert report.groups.impact_ratio.isna().all() and report.verdicts.ratio.isna().all()
    assert report.reasons is None and "gained" not in report.changes
    assert told.reasons is not None and told.groups.impact_ratio.notna().all()
    pd.testing.assert_series_equal(report.gaps.gap, told.gaps.gap[report.gaps.index])
    assert ("equal_opportunity" in report.gaps.index) == (labels[1] == 1)
    text = " ".join(str(report).split()).replace("No outcome was named as favourable", "")
    assert "Pass pos_label" in text
    assert not re.search("favourable|worse off|four-fifths|disparate impact", text)


def test_what_is_asked_for_and_needs_it_is_refused(people):
    X, y, sex = people
    model, words = LogisticRegression().fit(X, y), y.map({0: "no", 1: "yes"})
    for asked, named in [
        ({"constraint": "disparate_impact"}, "disparate_impact"),
        ({"reference_group": "m"}, "reference_group"),
        ({"reference_group": {"sex": "m"}, "constraint": "equal_opportunity"}, "reference_group"),
        ({"max_explained_rows": 50}, "max_explained_rows"),
    ]:
        with pytest.raises(ValueError, match=f"{named}.*pos_label"):
            audit(model, X, y, sensitive_features=sex, **asked)
    with pytest.raises(ValueError, match=r"y_proba.*pos_label"):
        audit(y_pred=words, y_proba=y * 0.9, sensitive_features=sex)
    with pytest.raises(ValueError, match="pos_label"):
        GroupRatesDisplay.from_predictions(None, words, sensitive_features=sex)


def test_more_errors_are_worse_whichever_class_is_favourable(people):
    _, y, sex = people
    wrong = (sex == "f") & (y.index % 2 == 0)
    given = {"y": y, "y_pred": y ^ wrong, "sensitive_features": sex, "constraint": "error_parity"}
    for reference, verdict in [("m", "fail"), ("f", "pass")]:
        report = audit(**given, reference_group={"sex": reference}, bound=0.1)
        assert report.verdicts.verdict.item() == verdict


def test_a_saved_model_that_guessed_is_claimed_only_once_the_guess_is_confirmed():
    model = pickle.loads((RELEASE / "ratio.pkl").read_bytes())
    rows = pd.DataFrame(json.loads((RELEASE / "expected.json").read_text("utf-8"))["rows"])
    X, y, group = rows[["hours", "job", "name"]], rows.y, rows.group
    shifted = WDROBoundEstimator(FrozenEstimator(model), feature_scale={"hours": 1}).fit(X, y)
    for each in (model, shifted):
        report = audit(each, X, y, sensitive_features=group, max_certified_rows=60)
        (row,) = report.verdicts.itertuples()
        assert (report.guarantee, row.verdict) == (
            "none",
            "inconclusive",
        ) and "pos_label" in row.note
        assert "Pass pos_label" in report.guarantee_summary[0] and np.isnan(row.ratio)
        assert not re.search("worse off|disparate impact gap", " ".join(str(report).split()))
    told = [audit(model, X, sensitive_features=group, pos_label=label) for label in (1, 0)]
    assert [report.guarantee for report in told] == ["training rows", "none"]
    assert "fit, partial_fit or enforce_bound" in told[0].guarantee_summary[0]
