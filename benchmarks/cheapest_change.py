"""The cheapest change that turns each of 200 refusals into an approval, beside ``dice-ml``."""

import contextlib
import io
import re
import time

import dice_ml
import numpy as np
import pandas as pd
from _common import parser, read, report
from lightgbm import LGBMClassifier
from raiutils.exceptions import UserConfigValidationException
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import train_test_split

from skfairdro import WDROBoundEstimator

N_ROWS, TARGET = 200, "SeriousDlqin2yrs"
DIRECTIONS = {
    "MonthlyIncome": 1,
    "RevolvingUtilizationOfUnsecuredLines": -1,
    "DebtRatio": -1,
    "NumberOfOpenCreditLinesAndLoans": -1,
    "NumberOfTime30-59DaysPastDueNotWorse": -1,
    "NumberOfTime60-89DaysPastDueNotWorse": -1,
}
RANGES = dict.fromkeys(DIRECTIONS, "observed") | {"MonthlyIncome": (0, 25_000)}
PEERS = {
    "dice-ml, defaults": ("random", {"total_CFs": 1}),
    "dice-ml, tuned": ("random", {"total_CFs": 1000, "posthoc_sparsity_param": None}),
}


def load(folder, seed):
    """A boosting model, its training rows, and refused test rows. The peer needs complete ones."""
    frame = read(folder, "give_me_some_credit").dropna().astype({"MonthlyIncome": int})
    train, test = train_test_split(frame, test_size=0.3, random_state=seed)
    X, X_test = train.drop(columns=TARGET), test.drop(columns=TARGET)
    model = LGBMClassifier(num_leaves=20, n_jobs=1, verbose=-1, random_state=0)
    return model.fit(X, train[TARGET]), train, X_test[model.predict(X_test) == 1][:N_ROWS]


def limits(row):
    """For each column that moves, the least and the greatest value that this row may take."""
    return {
        name: [row[name], max(row[name], RANGES[name][1])] if sign > 0 else [0, row[name]]
        for name, sign in DIRECTIONS.items()
    }


def cheapest(model, scale, row, proposals):
    """The least cost among the proposals that are allowed and that ``predict`` approves."""
    valid = model.predict(proposals) == 0
    for name, value in row.items():
        valid &= proposals[name].between(*limits(row).get(name, [value, value]))
    costs = ((proposals - row)[scale.index].abs() / scale).sum(axis=1)
    return costs[valid].min() if valid.any() else np.inf


def ours(model, train, refused, scale):
    """The rows with the values that are printed, and the seconds of ``fit`` and of the search."""
    moves = {"feature_range": RANGES, "feature_direction": DIRECTIONS, "norm": 1}
    start = time.process_time()
    adviser = WDROBoundEstimator(FrozenEstimator(model), 0, feature_scale=scale, **moves)
    adviser.fit(train.drop(columns=TARGET), train[TARGET])
    ready, found = time.process_time(), adviser.decision_radius(refused)
    seconds = ready - start, time.process_time() - ready
    advised = refused.astype(float)
    for index, change in found["change"].items():
        for name, value in re.findall(r"(\S+) from \S+ to ([\d.,]*\d)", change):
            advised.loc[index, name] = float(value.replace(",", ""))
    print(found["status"].value_counts())
    return [advised.loc[[index]] for index in advised.index], seconds


def peer(model, train, refused, method, options):
    """The same for the peer. It takes directions as a range for each row, so one row a call."""
    start, found = time.process_time(), []
    decimals = dict.fromkeys(refused.select_dtypes(float), 4)
    data = dice_ml.Data(
        dataframe=train,
        continuous_features=list(refused),
        continuous_features_precision=decimals,
        outcome_name=TARGET,
    )
    explainer = dice_ml.Dice(data, dice_ml.Model(model=model, backend="sklearn"), method=method)
    ready = time.process_time()
    np.random.seed(0)  # noqa: NPY002
    for index, row in refused.iterrows():
        allowed = {name: ends for name, ends in limits(row).items() if ends[0] < ends[1]}
        request = {"features_to_vary": list(allowed), "permitted_range": allowed, **options}
        try:
            with (
                contextlib.redirect_stdout(io.StringIO()),
                contextlib.redirect_stderr(io.StringIO()),
            ):
                result = explainer.generate_counterfactuals(refused.loc[[index]], **request)
            (examples,) = result.cf_examples_list
            tables = examples.final_cfs_df, examples.final_cfs_df_sparse
            found.append(pd.concat(tables)[list(refused)].astype(float).reset_index(drop=True))
        except UserConfigValidationException:  # it found none
            found.append(refused.loc[[index]])
    return found, (ready - start, time.process_time() - ready)


def rows(folder, seed=1):
    model, train, refused = load(folder, seed)
    spread = train[list(DIRECTIONS)].quantile([0.25, 0.75])
    scale, train = spread.diff().iloc[1].replace(0, 1), train[:5000]
    runs = {"decision_radius": ours(model, train, refused, scale)}
    runs |= {name: peer(model, train, refused, *settings) for name, settings in PEERS.items()}
    people = [row for _, row in refused.iterrows()]
    costs = {
        name: np.array([cheapest(model, scale, *pair) for pair in zip(people, found, strict=True)])
        for name, (found, _) in runs.items()
    }
    least = costs["decision_radius"]
    for name, (_, (setup, seconds)) in runs.items():
        found = np.isfinite(costs[name])
        yield {
            "method": name,
            "changes found": found.sum(),
            "cheaper than ours": (costs[name] < least * (1 - 1e-12)).sum(),
            "median cost over ours": np.median(costs[name][found] / least[found]),
            "seconds to set up": setup,
            "seconds to search": seconds,
        }


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    table = pd.DataFrame(rows(args.data))
    report(args.output, "cheapest_change", table, ("", "g", "g", ".2f", ".2f", ".2f"))
