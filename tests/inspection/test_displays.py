import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator
from skfairdro.inspection import (
    CertifiedAccuracyDisplay,
    FrontierDisplay,
    GroupRatesDisplay,
    ShiftCurveDisplay,
    TrainingHistoryDisplay,
)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def legend_of(display):
    return [text.get_text() for text in display.ax_.get_legend().get_texts()]


def test_group_rates_are_drawn_on_the_given_axes(people):
    X, y, sex = people
    model, ax = LogisticRegression().fit(X, y), plt.subplots()[1]
    display = GroupRatesDisplay.from_estimator(model, X, y, sensitive_features=sex, ax=ax)
    expected = pd.Series(model.predict(X)).groupby(sex).mean()
    assert display.ax_ is ax
    assert list(display.errorbars_[0].lines[0].get_xdata()) == pytest.approx(expected.tolist())
    with pytest.raises(ValueError, match="rates must be among"):
        display.plot(rates="recall")


def test_names_are_drawn_as_typed():
    names = ["$\\broken$", "_hidden"]  # as mathematics, the first would fail to draw
    groups = pd.Series(names, name="$\\worse$")
    rates = GroupRatesDisplay.from_predictions(None, [0, 1], sensitive_features=groups)
    certificates = pd.DataFrame({"label": names, "radius": [0.1, 0.2]})
    curves = CertifiedAccuracyDisplay(certificates, names).plot()
    rates.figure_.canvas.draw()
    curves.figure_.canvas.draw()
    assert [label.get_text() for label in rates.ax_.get_yticklabels()] == names
    assert legend_of(curves) == ["all rows", *names]


def test_frontiers_share_axes_and_a_legend(people, quick):
    X, y, sex = people
    model = ConstrainedNNClassifier(**quick)
    first = FrontierDisplay.from_estimator(
        model, X, y, sensitive_features=sex, bounds=[0.05, 0.5], cv=2, name="one"
    )
    second = FrontierDisplay(first.frontier).plot(first.ax_, name="two")
    points = np.array(second.errorbar_.lines[0].get_xydata())
    assert points == pytest.approx(first.frontier[["gap", "accuracy"]].to_numpy())
    assert legend_of(second) == ["one", "two"]


def test_history_is_found_inside_a_pipeline(people, quick):
    X, y, _ = people
    model = make_pipeline(StandardScaler(), ConstrainedNNClassifier(None, **quick)).fit(X, y)
    display = TrainingHistoryDisplay.from_estimator(model, ax=plt.subplots()[1])
    assert list(display.lines_[0].get_ydata()) == model[-1].history_["train_loss"].tolist()
    with pytest.raises(TypeError, match="got LogisticRegression"):
        TrainingHistoryDisplay.from_estimator(LogisticRegression().fit(X, y))


def test_histories_are_set_side_by_side_against_time(people):
    X, y, sex = (part[:200] for part in people)

    def fit(**params):
        model = ConstrainedNNClassifier(bound=0.5, margin=None, max_epochs=3, **params)
        return model.fit(X, y, sensitive_features=sex)

    runs = [fit(solver="switching", random_state=seed) for seed in range(3)]
    auto = fit(random_state=0)
    display = TrainingHistoryDisplay.from_estimator({"_auto": auto, "$s$": runs}, against="time")
    assert [ax.get_ylabel() for ax in display.axes_] == ["train loss", "gap", "violation"]
    assert legend_of(display) == ["_auto", "$s$"] and display.bound == 0.5
    own, median = display.lines_[2:4]
    assert own.get_xdata() == pytest.approx(auto.history_["dur"].cumsum())
    assert median.get_ydata() == pytest.approx(np.median([m.history_["gap"] for m in runs], axis=0))
    assert len(display.axes_[0].collections) == 1
    assert list(display.plot(columns="multiplier").lines_[0].get_xdata()) == [1, 2, 3]
    with pytest.raises(ValueError, match="lacks the times"):
        TrainingHistoryDisplay(auto.history_.drop(columns="dur")).plot(against="time")


def test_certified_curves_agree_with_the_model(people, quick):
    X, y, _ = (part[:100] for part in people)
    model = SmoothedClassifier(**quick).fit(X, y)
    display = CertifiedAccuracyDisplay.from_estimator(model, X, y, n_samples=1000)
    expected = model.class_certified_accuracy(X, y, [0.2], 1000)["certified_accuracy"][0.2]
    for label, line in display.lines_.items():
        radii, shares = line.get_data()
        assert shares[radii <= 0.2][-1] == pytest.approx(expected[label])


def test_the_shift_curve_shows_both_ends_of_the_bracket(people):
    X, y, sex = people
    model = WDROBoundEstimator(LogisticRegression()).fit(X, y)
    display = ShiftCurveDisplay.from_estimator(model, X, y, radii=[0.1, 0], sensitive_features=sex)
    gap = model.certify(X, y, radius=[0, 0.1], sensitive_features=sex).gap
    assert display.upper_line_.get_ydata() == pytest.approx(gap.upper)
    assert display.lower_line_.get_ydata() == pytest.approx(gap.lower)
    assert display.plot(quantity="loss").ax_.get_ylabel() == "Worst-case log loss"
