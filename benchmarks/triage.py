"""A direct fit beside the recipe for triage: a correction to a net that has no bound."""

import warnings

import numpy as np
import pandas as pd
from _common import parser, report, split
from _tables import load
from tqdm.auto import tqdm

from skfairdro import ConstrainedNNClassifier

TABLES, BOUND, N_SPLITS = ["Adult", "Colorado", "HMDA"], 0.02, 3


def compared(X, y, groups, seed):
    X, X_test, y, y_test, groups, groups_test = split(X, y, groups, seed)
    for name, estimator in [("Direct", None), ("Corrected", ConstrainedNNClassifier(None))]:
        model = ConstrainedNNClassifier(estimator=estimator, bound=BOUND, random_state=seed)
        predicted = model.fit(X, y, sensitive_features=groups).predict(X_test)
        risk = (model.predict_proba if estimator is None else model.predict_risk)(X_test)[:, 1]
        means = (
            pd.DataFrame({"rate": predicted, "error": risk - y_test}).groupby(groups_test).mean()
        )
        yield {
            "Fit": name,
            "Test accuracy": np.mean(predicted == y_test),
            "Test gap": np.ptp(means["rate"]),
            "Error of the risk": means["error"].abs().max(),
        }


def main():
    args = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    runs = pd.DataFrame(
        {"Table": table, **run}
        for table in tqdm(TABLES)
        for seed in range(N_SPLITS)
        for run in compared(*load(args.data, table), seed)
    )
    means = runs.groupby(["Table", "Fit"], sort=False).mean().reset_index()
    report(args.output, "triage", means, ".4f")


if __name__ == "__main__":
    main()
