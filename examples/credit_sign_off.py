"""A credit model from a raw table to sign-off.

Fits a linear scorecard that meets the four-fifths rule between women and men with 95% confidence,
and audits it on held-out applications against the unconstrained model that it would replace.
The applications are synthetic.

    python examples/credit_sign_off.py [--output FOLDER]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.base import clone
from sklearn.model_selection import train_test_split

from skfairdro import ConstrainedNNClassifier, audit


def make_applications(n: int = 30_000) -> tuple[pd.DataFrame, pd.Series]:
    """Text, numbers in their own units and missing values. Women earn less in this table."""
    rng = np.random.default_rng(0)
    woman = rng.random(n) < 0.45
    part_time = rng.random(n) < np.where(woman, 0.4, 0.1)
    income = rng.lognormal(10.7 - 0.2 * woman - 0.4 * part_time, 0.35).round(-2)
    years, late = rng.gamma(2, 3, n).round(), rng.poisson(0.6, n)
    housing = rng.choice(["own", "rent", "with family"], n, p=[0.35, 0.5, 0.15])
    odds = income / 15_000 + 0.1 * years - 0.9 * late + 0.5 * (housing == "own") - 2.1
    applications = pd.DataFrame(
        {
            "income": income,
            "years_employed": np.where(rng.random(n) < 0.05, np.nan, years),
            "late_payments": late,
            "contract": np.where(part_time, "part time", "full time"),
            "housing": housing,
            "sex": np.where(woman, "female", "male"),
        }
    )
    return applications, pd.Series(np.where(rng.random(n) < expit(odds), "good", "bad"))


def main(output: Path) -> None:
    X_train, X_test, y_train, y_test = train_test_split(*make_applications(), random_state=0)
    model = ConstrainedNNClassifier(
        constraint="disparate_impact",
        bound=0.2,  # the lower approval rate is at least four fifths of the higher
        confidence=0.95,  # in the population, not only in the training rows
        pos_label="good",
        threshold=0.7,  # the lender's own cut-off, at which the bound holds
        sensitive_columns=["sex"],  # defines the groups, and is withheld from the model
        hidden_layer_sizes=(),  # linear, so that it reads as a scorecard
        random_state=0,
    ).fit(X_train, y_train)
    current = clone(model).set_params(constraint=None, confidence=None).fit(X_train, y_train)

    report = audit(model, X_test, y_test, baseline=current)
    print(report)
    output.mkdir(parents=True, exist_ok=True)
    report.to_html(output / "credit_audit.html")
    (output / "credit_audit.json").write_text(json.dumps(report.to_dict(), indent=1))
    print(f"\nReady to sign off: {report.guarantee == 'population'}")
    print(f"Report: {output / 'credit_audit.html'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, help="by default a new temporary folder")
    main(parser.parse_args().output or Path(tempfile.mkdtemp(prefix="skfairdro-")))
