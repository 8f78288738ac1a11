"""The test AUC of the default fair net, beside that of the other nets that we build."""

import warnings

import pandas as pd
from _common import parser, report, split
from _tables import STUDENTS, TABLES, load
from sklearn.metrics import roc_auc_score

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator

SEEDS, N_ROBUST_SEEDS = range(10, 20), 2
VOTED_ROWS = 5000  # the robust classifiers' test rows, as each gets a thousand votes


def compare(data, seed):
    """The default's AUC, and each other's less the default's on the same rows."""
    X, X_test, y, y_test, *_ = split(*data, seed)

    def auc(model, n_rows=None):
        return roc_auc_score(y_test[:n_rows], model.predict_proba(X_test[:n_rows])[:, 1])

    default = ConstrainedNNClassifier(None, random_state=seed).fit(X, y)
    additive = ConstrainedNNClassifier(None, hidden_layer_sizes=(), random_state=seed).fit(X, y)
    found = {"Fair net": auc(default)}
    found["Additive"] = auc(additive) - found["Fair net"]
    if seed in SEEDS[:N_ROBUST_SEEDS]:
        for name, kind in {"WDRO": WDROBoundEstimator, "Smoothed": SmoothedClassifier}.items():
            model = kind(random_state=seed).fit(X, y)
            found[name] = auc(model, VOTED_ROWS) - auc(default, VOTED_ROWS)
    return found


def main():
    args = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    rows = {}
    for name in TABLES | STUDENTS:
        data = load(args.data, name)
        rows[name] = pd.DataFrame([compare(data, seed) for seed in SEEDS]).mean()
    table = pd.DataFrame(rows).T
    table.loc["**Mean of the first ten**"] = table.loc[list(TABLES)].mean()
    report(args.output, "defaults", table.reset_index(names="Table"), ("", ".4f", *["+.4f"] * 3))


if __name__ == "__main__":
    main()
