"""From a raw table to a report: a less discriminatory alternative to a lender's boosting model.

The incumbent fails the four-fifths rule for women. This measures what each level of fairness would
cost, corrects the incumbent so that it keeps the rule by sex and by age with 95% confidence, audits
the result on held-out applications, and gives reasons to those declined. The data is synthetic.

    python examples/credit_sign_off.py [--output FOLDER]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator

from skfairdro import ConstrainedNNClassifier, audit
from skfairdro.inspection import reason_codes
from skfairdro.metrics import fairness_gap
from skfairdro.model_selection import fairness_frontier

# The four-fifths rule: a protected group's approval rate, over that of its reference group.
RULE = {
    "constraint": "disparate_impact",
    "reference_group": {"sex": "male", "age": "under 62"},
    "pos_label": "good",
}


def make_applications(n: int = 40_000) -> tuple[pd.DataFrame, pd.Series, pd.DataFrame]:
    """Inputs, outcomes and groups. Women earn less here, and older people have worked longer."""
    rng = np.random.default_rng(0)
    woman, older = rng.random(n) < 0.45, rng.random(n) < 0.2
    part_time = rng.random(n) < np.where(woman, 0.4, 0.1)
    income = rng.lognormal(10.7 - 0.2 * woman - 0.4 * part_time, 0.35).round(-2)
    years, late = rng.gamma(2 + 2 * older, 3, n).round(), rng.poisson(0.6, n)
    housing = rng.choice(["own", "rent", "with family"], n, p=[0.35, 0.5, 0.15])
    odds = income / 15_000 + 0.1 * years - 0.9 * late + 0.5 * (housing == "own") - 2.1
    applications = pd.DataFrame(
        {
            "income": income,
            "years_employed": np.where(rng.random(n) < 0.05, np.nan, years),
            "late_payments": late,
            "contract": np.where(part_time, "part time", "full time"),
            "housing": housing,
        }
    ).astype({"contract": "category", "housing": "category"})
    outcomes = pd.Series(np.where(rng.random(n) < expit(odds), "good", "bad"))
    groups = pd.DataFrame(
        {"sex": np.where(woman, "female", "male"), "age": np.where(older, "62+", "under 62")}
    )
    return applications, outcomes, groups


def main(output: Path) -> None:
    X, y, groups = make_applications()
    past, train, new, test = (slice(start, start + 10_000) for start in range(0, len(X), 10_000))

    incumbent = HistGradientBoostingClassifier(random_state=0).fit(X[past], y[past])
    gaps = fairness_gap(None, incumbent.predict(X[train]), sensitive_features=groups[train], **RULE)
    print(f"The incumbent's approval ratios, where 0.8 passes:\n{(1 - gaps).round(3).to_dict()}")

    model = ConstrainedNNClassifier(estimator=FrozenEstimator(incumbent), random_state=0, **RULE)
    frontier = fairness_frontier(
        model,
        X[train],
        y[train],
        sensitive_features=groups[train],
        bounds=[0.05, 0.1, 0.2, 0.4],
        cv=2,
    )
    print(f"\nWhat each bound costs:\n{frontier.round(3).to_string(index=False)}\n")

    # The test is on new applicants, whose outcomes are not needed.
    model.set_params(bound={"sex": 0.2, "age": 0.2}, confidence=0.95).fit(
        X[train],
        y[train],
        sensitive_features=groups[train],
        X_val=X[new],
        sensitive_features_val=groups[new],
    )
    report = audit(model, X[test], y[test], sensitive_features=groups[test], baseline=incumbent)
    print(report)

    declined = X[test][model.predict(X[test]) == "bad"].head()
    reasons = reason_codes(model, declined, reference=X[train], top=2)
    print(f"\nReasons for five of those declined:\n{reasons}")

    output.mkdir(parents=True, exist_ok=True)
    report.to_html(output / "credit_audit.html")
    (output / "credit_audit.json").write_text(json.dumps(report.to_dict(), indent=1))
    print(f"\nReady to sign off: {report.guarantee == 'population'}")
    print(f"Report: {output / 'credit_audit.html'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, help="by default a new temporary folder")
    main(parser.parse_args().output or Path(tempfile.mkdtemp(prefix="skfairdro-")))
