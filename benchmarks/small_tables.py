"""Whether default settings memorise small tables: test AUC beside logistic regression."""

import numpy as np
import pandas as pd
from _common import load_by_sex, parser, report, split
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skfairdro import ConstrainedNNClassifier


def logistic_regression():
    columns = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    )
    return make_pipeline(columns, LogisticRegression(max_iter=1000))


def main():
    args = parser(__doc__).parse_args()
    rows = []
    for name in ("german", "compas"):
        scores = []
        for seed in range(10):
            X, X_test, y, y_test, *_ = split(*load_by_sex(args.data, name), seed)
            models = ConstrainedNNClassifier(None, random_state=seed), logistic_regression()
            scores.append(
                [roc_auc_score(y_test, m.fit(X, y).decision_function(X_test)) for m in models]
            )
        ours, logistic = np.mean(scores, axis=0)
        rows.append(
            {"table": name, "skfairdro, unconstrained": ours, "logistic regression": logistic}
        )
    report(args.output, "small_tables", pd.DataFrame(rows))


if __name__ == "__main__":
    main()
