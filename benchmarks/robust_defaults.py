"""Test AUC of the robust classifiers without arguments, beside that of the default fair net."""

import warnings

import pandas as pd
from _common import parser, report, split
from _tables import TABLES, load
from sklearn.metrics import roc_auc_score
from tqdm.auto import tqdm

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator

SEEDS = 0, 1
TEST_ROWS = 5000  # as each gets a thousand votes


def compare(data, seed):
    X, X_test, y, y_test, *_ = split(*data, seed)
    X_test, y_test = X_test[:TEST_ROWS], y_test[:TEST_ROWS]
    models = {
        "fair net": ConstrainedNNClassifier(None, random_state=seed),
        "WDRO": (robust := WDROBoundEstimator(random_state=seed)),
        "smoothed": SmoothedClassifier(random_state=seed),
    }
    aucs = {
        f"AUC, {name}": roc_auc_score(y_test, model.fit(X, y).predict_proba(X_test)[:, 1])
        for name, model in models.items()
    }
    return aucs | {"width of the bracket on the loss": robust.upper_bound_ - robust.lower_bound_}


def main():
    args = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    runs = {name: [compare(load(args.data, name), s) for s in SEEDS] for name in tqdm(TABLES)}
    table = pd.DataFrame({name: pd.DataFrame(rows).mean() for name, rows in runs.items()}).T
    table.loc["**Mean**"] = table.mean()
    report(args.output, "robust_defaults", table.reset_index(names="table"), ".4f")


if __name__ == "__main__":
    main()
