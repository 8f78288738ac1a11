"""Monitor a deployed model each month from its log of decisions, before any outcome is known.

The months are batches of the embedded Colorado table. From the fourth, the applicants drift: women
work fewer hours. A bound met in training says nothing about that, so the log has to be watched.

    python examples/monthly_monitoring.py [--output FOLDER]
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from skfairdro import ConstrainedNNClassifier, audit
from skfairdro.datasets import load_acs_income

BOUND = 0.03
MONTHS = ["January", "February", "March", "April", "May", "June"]


def monthly_logs() -> Iterator[tuple[str, pd.DataFrame]]:
    """What a production system would store: each decision, its score and the applicant's group."""
    acs = load_acs_income("CO")
    sex = acs.sensitive["SEX"].astype(int).map({1: "male", 2: "female"}).rename("sex")
    X_train, X_live, y_train, _, sex_train, sex_live = train_test_split(
        acs.data, acs.target, sex, test_size=0.5, random_state=0
    )
    model = ConstrainedNNClassifier(bound=BOUND, random_state=0)
    model.fit(X_train, y_train, sensitive_features=sex_train)
    for i, rows in enumerate(np.array_split(np.arange(len(X_live)), len(MONTHS))):
        X, group = X_live.iloc[rows], sex_live.iloc[rows]
        X = X.assign(WKHP=(X["WKHP"] - 3 * max(i - 2, 0) * (group == "female")).clip(lower=1))
        log = {"sex": group, "decision": model.predict(X), "score": model.predict_proba(X)[:, 1]}
        yield MONTHS[i], pd.DataFrame(log)


def main(output: Path) -> None:
    output.mkdir(parents=True, exist_ok=True)
    for month, log in monthly_logs():
        report = audit(
            y_pred=log["decision"],
            y_proba=log["score"],
            sensitive_features=log["sex"],
            confidence=1 - 0.05 / len(MONTHS),  # share the chance of a false alarm among the months
        )
        gap, low, high = report.gaps.loc["demographic_parity", ["gap", "gap_low", "gap_high"]]
        line = f"{month:9} {len(log):,} decisions, gap {gap:.3f} ({low:.3f} to {high:.3f})"
        # A month's gap is noisy, so raise the alarm only when its whole interval is past the bound.
        if low > BOUND:
            report.to_html(output / f"{month}.html")
            line += f"  ALARM, see {output / month}.html"
        print(line)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, help="by default a new temporary folder")
    main(parser.parse_args().output or Path(tempfile.mkdtemp(prefix="skfairdro-")))
