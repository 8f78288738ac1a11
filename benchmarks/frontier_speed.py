"""The CPU time of a ten-point frontier, in single fits a fold."""

from functools import partial

import _common
import numpy as np
import pandas as pd
from frontier import BOUNDS
from sklearn.model_selection import StratifiedKFold

from skfairdro import ConstrainedNNClassifier
from skfairdro.datasets import load_acs_income
from skfairdro.model_selection import fairness_frontier


def main():
    args = _common.parser(__doc__).parse_args()
    acs = load_acs_income()
    X, y, sex = acs.data, acs.target, acs.sensitive["SEX"]
    splits = list(StratifiedKFold(5, shuffle=True, random_state=0).split(X, y))
    model = ConstrainedNNClassifier(margin=None, random_state=0)
    path = partial(fairness_frontier, model, X, y, sensitive_features=sex, bounds=BOUNDS, cv=splits)

    def single_fits():
        for train, _ in splits:
            model.fit(X.iloc[train], y.iloc[train], sensitive_features=sex.iloc[train])

    rounds = [[_common.cpu_seconds(run) for run in (single_fits, path)] for _ in range(3)]
    single, whole = np.median(rounds, axis=0)
    row = {"one fit a fold, s": single, "frontier, s": whole, "ratio": whole / single}
    _common.report(args.output, "frontier_speed", pd.DataFrame([row]), ".2f")


if __name__ == "__main__":
    main()
