import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, audit
from skfairdro.inspection import scorecard


def add_up(card, X):
    """Score rows by hand, as a reader of the card would."""
    points = dict(zip(card.index, card.to_numpy(), strict=True))

    def term(name, value):
        if pd.isna(value) and (name, "(missing)") in points:
            return points[name, "(missing)"]
        if (name, "(per unit)") in points:
            return value * points[name, "(per unit)"]
        return points.get((name, value), points[name, "(other)"])

    sums = [sum(term(*cell) for cell in row.items()) for row in X.to_dict("records")]
    return points["(intercept)", ""] + np.array(sums)


@pytest.fixture
def raw(people):
    X, y, sex = people
    job = np.where(X.b > 1, None, np.where(X.b > 0, "clerk", "cook"))
    X = pd.DataFrame({"job": job, "pay": 4e4 + 9e3 * X.a, "age": (40 + 9 * X.b).mask(X.a > 1.5)})
    new = X[:60].assign(job=[*job[:59], "pilot"], pay=[np.nan, *X.pay[1:60]])
    return X, y, sex, new


@pytest.mark.parametrize("pos_label", [0, 1])
def test_the_card_reproduces_probabilities_and_decisions(raw, quick, pos_label):
    X, y, sex, new = raw
    model = ConstrainedNNClassifier(pos_label=pos_label, threshold=0.4, module="mlp", **quick)
    card = scorecard(model.fit(X, y, sensitive_features=sex))
    score = add_up(card, new)[:, 0]
    assert expit(score) == pytest.approx(model.predict_proba(new)[:, pos_label])
    assert np.array_equal(score > card.attrs["cutoff"], model.predict(new) == pos_label)
    assert "job: clerk" in str(audit(model, X, y, sensitive_features=sex))


def test_a_multiclass_card_has_a_column_for_each_class(raw, quick):
    X, y, _, new = raw
    model = ConstrainedNNClassifier(None, module="mlp", **quick).fit(X, y + (X.job == "cook"))
    assert softmax(add_up(scorecard(model), new), axis=1) == pytest.approx(model.predict_proba(new))


def test_models_that_do_not_decide_linearly_are_refused(people, quick):
    X, y, _ = people
    for model in (ConstrainedNNClassifier(None, max_epochs=1), SmoothedClassifier(**quick)):
        with pytest.raises(ValueError, match="hidden_layer_sizes"):
            scorecard(model.fit(X, y))


def test_a_level_may_have_the_name_of_one_of_ours(people, quick):
    X, y, _ = people
    X = pd.DataFrame({"home": np.where(y, "(other)", np.where(X.a > 0, "(missing)", None))})
    model = ConstrainedNNClassifier(None, **quick).fit(X, y)
    card = scorecard(model).coefficient
    levels = {"(other)": "(other)", "(missing)": "(missing)", "((missing))": None, "((other))": "x"}
    scores = model.decision_function(pd.DataFrame({"home": list(levels.values())}))
    assert (card["home"][list(levels)] + card.iloc[0]).tolist() == pytest.approx(scores)
