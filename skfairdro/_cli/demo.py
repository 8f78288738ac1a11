"""Make a boosting model fair, explain and certify its decisions, and write a report."""

import argparse
import math
import textwrap
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator

from skfairdro._cli.shared import Dataset, Options, new_figure
from skfairdro._utils.types import Classifier
from skfairdro._utils.validation import require
from skfairdro.datasets import load_acs_income
from skfairdro.fairness import ConstrainedNNClassifier
from skfairdro.inspection import (
    GroupRatesDisplay,
    ReasonsDisplay,
    ShiftCurveDisplay,
    audit,
    reason_codes,
)
from skfairdro.wdro import Certificate, WDROBoundEstimator

_DECISIONS = {0: "declined", 1: "approved"}
# The census code at which each broad kind of work begins.
_OCCUPATIONS = {
    "business": 0,
    "science": 1000,
    "professional": 2000,
    "services": 3600,
    "sales": 4700,
    "office": 5000,
    "manual": 6000,
}
# The years of schooling that a census level stands for. Levels between these are interpolated.
_SCHOOL_YEARS = {3: 0, 15: 12, 17: 12, 18: 13, 19: 13, 20: 14, 21: 16, 22: 18, 23: 19, 24: 21}
_ONE_MISTAKE = {"years of experience": 2, "weekly hours": 5}
_FORMS_A_MISTAKE = 50
_CERTIFIED_ROWS = 1000


def add_arguments(options: Options) -> None:
    gap = "the largest difference allowed between the approval rates of men and women"
    options.add("--bound", f"{gap}; 0.02 is 2 percentage points", 0.02, type=float)
    options.add("--plot", "also draw demo.png (needs matplotlib)", action="store_true")


def run(args: argparse.Namespace) -> None:
    output = args.output.resolve()
    past, train, test = _load_people()
    _heading("A lender has a model that approves loans. Is it fair, and can it be trusted?")
    _say(
        "The applicants are workers from the 2018 census survey of Colorado, and an income over "
        "$50,000 stands in for a repaid loan. Experience is estimated as the years since leaving "
        "school. No model is told anyone's sex when it decides."
    )
    incumbent = _show_incumbent(past, test)
    fair = _show_alternative(incumbent, args.bound, train, test)
    approved = train.X[fair.predict(train.X) == 1].head(200)
    person = _show_reasons(fair, test.X, approved)
    certifier = WDROBoundEstimator(
        FrozenEstimator(fair), feature_scale=_ONE_MISTAKE, feature_range="observed", norm=1
    ).fit(train.X, train.y)
    _show_certificate(certifier, person)
    curve = _show_wrong_answers(certifier, test)

    audit(
        fair,
        test.X,
        test.y,
        sensitive_features=test.groups,
        constraint="disparate_impact",
        bound=0.2,  # the four-fifths rule
        baseline=incumbent,
        reference=train.X,
        max_explained_rows=60,
        title="Loan approvals: the fair alternative",
        label_names=_DECISIONS,
    ).to_html(output / "report.html")
    _heading(f"The report, with a verdict on the four-fifths rule: {output / 'report.html'}")
    if args.plot:
        _plot(incumbent, fair, test, person, approved, curve).savefig(output / "demo.png", dpi=110)
        print(f"The plot: {output / 'demo.png'}")


def _load_people() -> list[Dataset]:
    """Separate people for the incumbent, for its correction and for the test."""
    acs = load_acs_income("CO")
    census = acs.data.sample(frac=1, random_state=0)
    edges, kinds = [*_OCCUPATIONS.values(), math.inf], list(_OCCUPATIONS)
    school = np.interp(census["SCHL"], list(_SCHOOL_YEARS), list(_SCHOOL_YEARS.values())).round()
    X = pd.DataFrame(
        {
            "years of school": school.astype(int),
            "years of experience": (census["AGEP"] - 6 - school).clip(lower=0).astype(int),
            "weekly hours": census["WKHP"],
            "occupation": pd.cut(census["OCCP"].astype(int), edges, right=False, labels=kinds),
        }
    )
    sex = acs.sensitive["SEX"].map({1: "men", 2: "women"}).rename("sex")
    everyone = Dataset(X, acs.target[X.index], sex[X.index])
    return list(map(everyone.take, np.split(np.arange(len(X)), [7000, 24_000])))


def _show_incumbent(past: Dataset, test: Dataset) -> Classifier:
    _heading("1. The model in use today (the incumbent)")
    incumbent = HistGradientBoostingClassifier(max_iter=40, random_state=0).fit(past.X, past.y)
    _say(f"It is scikit-learn's gradient boosting. On {len(test.X):,} test applicants:")
    _compare({"incumbent": incumbent}, test)
    _say(
        "The gap is the difference between the two approval rates, and the ratio is the lower rate "
        "divided by the higher. A common test, the four-fifths rule, asks for at least 80%."
    )
    return incumbent


def _show_alternative(
    incumbent: Classifier, bound: float, train: Dataset, test: Dataset
) -> ConstrainedNNClassifier:
    fair = ConstrainedNNClassifier(
        bound=bound, estimator=FrozenEstimator(incumbent), pos_label=1, random_state=0
    ).fit(train.X, train.y, sensitive_features=train.groups)
    _heading("2. A fair alternative")
    _say(
        f"We ask for a gap of at most {bound:.1%}, and a small network learns a correction to the "
        f"incumbent's scores. On its {len(train.X):,} training applicants the gap is "
        f"{fair.gap_:.1%}, and the estimate for new people is {fair.cross_fitted_gap_:.1%}, so the "
        f"bound is {'met' if fair.feasible_ else 'NOT met'}. On the test applicants:"
    )
    _compare({"incumbent": incumbent, "alternative": fair}, test)
    kept = (fair.predict(test.X) == incumbent.predict(test.X)).mean()
    _say(
        f"{kept:.0%} of them get the same decision as before. The fit aims inside the bound, to "
        "leave room for chance among new people. For a guarantee about them, set confidence=0.95."
    )
    return fair


def _show_reasons(
    fair: ConstrainedNNClassifier, X: pd.DataFrame, approved: pd.DataFrame
) -> pd.DataFrame:
    """Explain one refusal, and return that applicant's row."""
    _heading("3. Why was this person declined?")
    declined = X[(fair.predict(X) == 0) & (X["years of experience"] < 30)]  # far from retirement
    by_score = fair.decision_function(declined).argsort(kind="stable")
    person = declined.iloc[[by_score[len(declined) * 5 // 6]]]  # neither hopeless nor borderline
    reasons = reason_codes(fair, person, reference=approved, top=3).iloc[0].dropna()
    print(f"\n{textwrap.indent(person.iloc[0].to_string(), '     ')}\n")
    _say(f"What counts most against them, compared with those approved: {', '.join(reasons)}.")
    return person


def _show_certificate(certifier: WDROBoundEstimator, person: pd.DataFrame) -> None:
    _heading("4. A certificate: would a small mistake on that form change the decision?")
    years, hours = _ONE_MISTAKE.values()
    _say(
        f"Call it one mistake if experience is off by {years} years, or weekly hours by {hours}. "
        "Smaller and larger slips count in proportion, and the other answers stay as they are."
    )
    found = certifier.decision_radius(person).iloc[0]
    if math.isinf(found["lower"]):
        _say("Proved: no experience or hours within the range of the data changes the decision.")
    else:
        proved = math.floor(round(100 * found["lower"], 6)) / 100
        _say(f"Proved: no change smaller than {proved:g} mistakes alters the decision.")
    if math.isfinite(found["upper"]):
        _say(f"The smallest change found that gets an approval: {found['change']}.")


def _show_wrong_answers(certifier: WDROBoundEstimator, test: Dataset) -> Certificate:
    """Print the worst case at one rate of mistakes, and return the certificate at several."""
    _heading(f"5. What if there is one mistake for every {_FORMS_A_MISTAKE} forms?")
    X, y, sex = (part.head(_CERTIFIED_ROWS) for part in test)
    _say(
        f"We take {len(X):,} of the test applicants, and place the mistakes wherever they do the "
        "most harm to the alternative:"
    )
    radii = np.linspace(0, 1 / _FORMS_A_MISTAKE, 9)
    curve = certifier.certify(X, y, radii, sensitive_features=sex)
    worst = curve.to_frame().groupby("quantity").last()
    worst["upper"] = np.ceil((1000 * worst["upper"]).round(6)) / 1000  # a limit is rounded up
    names = {"error": "wrong decisions", "gap": "gap"}
    columns = {"empirical": "as they are", "lower": "worst case found", "upper": "proved limit"}
    _show(worst.loc[list(names), list(columns)].rename(index=names, columns=columns))
    _say("No such mistakes can exceed the proved limit. It is a worst case, not a forecast.")
    return curve


def _plot(
    incumbent: Classifier,
    fair: Classifier,
    test: Dataset,
    person: pd.DataFrame,
    approved: pd.DataFrame,
    curve: Certificate,
) -> Any:
    figure = new_figure(9.5, 5.2)
    top, bottom = figure.subfigures(2, height_ratios=[1, 1.8], hspace=0.05)
    before, after = top.subplots(1, 2, sharex=True)
    reasons, shift = bottom.subplots(1, 2)
    percent = require("matplotlib.ticker").PercentFormatter
    for ax, model, title in (before, incumbent, "The incumbent"), (after, fair, "Its alternative"):
        GroupRatesDisplay.from_estimator(
            model, test.X, sensitive_features=test.groups, rates="selection_rate", ax=ax
        )
        ax.get_legend().remove()
        ax.set(title=title, xlabel="Test applicants approved, with 95% interval", ylabel="")
        ax.locator_params(axis="x", nbins=5, steps=[1, 2, 5, 10])
        ax.xaxis.set_major_formatter(percent(1, decimals=0))
    ReasonsDisplay.from_estimator(fair, person, reference=approved, ax=reasons)
    reasons.set(title="Why one person was declined", xlabel="Effect on the log-odds of approval")
    ShiftCurveDisplay(curve).plot(shift, quantity="error")
    shift.set(
        title="The most that wrong answers can do",
        xlabel="Mistakes for every 100 forms",
        ylabel="Wrong decisions",
    )
    shift.xaxis.set_major_formatter(percent(1, decimals=1, symbol=""))
    shift.locator_params(axis="y", steps=[1, 2, 5, 10])
    shift.yaxis.set_major_formatter(percent(1, decimals=0))
    return figure


def _compare(models: dict[str, Classifier], people: Dataset) -> None:
    rows = {}
    for name, model in models.items():
        decisions = pd.Series(model.predict(people.X), people.X.index)
        rates = decisions.groupby(people.groups, observed=True).mean()
        rows[name] = {
            "men approved": rates["men"],
            "women approved": rates["women"],
            "gap": rates.max() - rates.min(),
            "ratio": rates.min() / rates.max(),
            "accuracy": (decisions == people.y).mean(),
        }
    _show(pd.DataFrame(rows).T)


def _heading(text: str) -> None:
    print(f"\n{text}", flush=True)


def _say(text: str) -> None:
    print(textwrap.indent(textwrap.fill(text, 77), "   "), flush=True)


def _show(shares: pd.DataFrame) -> None:
    text = shares.rename_axis(None).to_string(float_format="{:.1%}".format)
    print(f"\n{textwrap.indent(text, '     ')}\n", flush=True)
