"""The fair regressor's test loss beside boosting's, and whether it meets each kind of bound."""

import warnings

import numpy as np
import pandas as pd
from _common import parser, read, report
from _tables import fit_lightgbm
from accuracy import timed
from fairlearn.reductions import BoundedGroupLoss, GridSearch, SquareLoss
from lightgbm import LGBMRegressor
from scipy.stats import wasserstein_distance
from sklearn.metrics import mean_tweedie_deviance
from sklearn.model_selection import train_test_split

from skfairdro import ConstrainedNNRegressor

SEEDS, SHARE = range(3), 0.25
LOSSES = {"squared_error": ("l2", 0), "poisson": ("poisson", 1), "tweedie": ("tweedie", 1.5)}
CRITERIA = "mean_parity", "residual_parity", "loss_parity", "wasserstein"


def tables(folder):
    wages, cars = read(folder, "cps1988_wages"), read(folder, "car_insurance_claims")
    X, black = wages.drop(columns=["wage", "ethnicity"]), wages["ethnicity"] == "afam"
    yield "Wages", X, wages["wage"], black, "squared_error"
    yield "Log wages", X, np.log(wages["wage"]), black, "squared_error"
    X, woman = cars.drop(columns=["clm", "numclaims", "claimcst0", "gender"]), cars["gender"] == "F"
    yield "Claim counts", X, cars["numclaims"], woman, "poisson"
    yield "Claim costs", X, cars["claimcst0"], woman, "tweedie"


def gap_by_hand(constraint, y, predicted, member, power):
    y, member = y.to_numpy(), member.to_numpy()
    if constraint == "wasserstein":
        return wasserstein_distance(predicted[member], predicted[~member])
    statistic = {
        "mean_parity": lambda rows: predicted[rows].mean(),
        "residual_parity": lambda rows: (predicted - y)[rows].mean(),
        "loss_parity": lambda rows: mean_tweedie_deviance(y[rows], predicted[rows], power=power),
    }[constraint]
    return abs(statistic(member) - statistic(~member))


def fairlearn_candidates(X, y, member, n_trees):
    """Boosting under 11 weightings of the groups, as its reduction for a group's loss fits them."""
    base = LGBMRegressor(
        n_estimators=n_trees, learning_rate=0.03, num_leaves=20, n_jobs=1, verbose=-1
    )
    moment = BoundedGroupLoss(SquareLoss(y.min(), y.max()), upper_bound=0.0)
    return GridSearch(base, moment, grid_size=11).fit(X, y, sensitive_features=member).predictors_


def compare(X, y, member, loss, seed):
    objective, power = LOSSES[loss]
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    X, X_test, y, y_test, member, member_test = train_test_split(
        X, y, member, test_size=0.3, random_state=seed
    )

    def test_loss(model):
        return mean_tweedie_deviance(y_test, model.predict(X_test), power=power)

    boosted, boosting_time = timed(fit_lightgbm, X, y, seed, objective=objective)
    free, seconds = timed(ConstrainedNNRegressor(None, loss=loss, random_state=seed).fit, X, y)
    constant = mean_tweedie_deviance(y_test, np.full(len(y_test), y.mean()), power=power)
    accuracy = {
        "test loss over LightGBM's": test_loss(free) / test_loss(boosted),
        "the same for a constant": constant / test_loss(boosted),
        "CPU s": seconds,
        "CPU s, LightGBM": boosting_time,
    }
    bounded = []
    for constraint in CRITERIA:

        def gap(model, rows=(X, y, member), constraint=constraint):
            return gap_by_hand(constraint, rows[1], model.predict(rows[0]), rows[2], power)

        bound = SHARE * gap(free)
        fair = ConstrainedNNRegressor(constraint, bound, margin=None, loss=loss, random_state=seed)
        models = {"skfairdro": fair.fit(X, y, sensitive_features=member)}
        assert np.isclose(fair.gap_, gap(fair)) and fair.feasible_ == (gap(fair) <= bound)
        if constraint == "loss_parity" and not power:
            candidates = fairlearn_candidates(X, y, member, boosted.n_estimators)
            models["fairlearn"] = min(candidates, key=gap)
        bounded += [
            {
                "criterion": constraint,
                "method": method,
                "met": gap(model) <= bound,
                "bound": bound,
                "train gap": gap(model),
                "test gap": gap(model, (X_test, y_test, member_test)),
                "test loss over LightGBM's": test_loss(model) / test_loss(boosted),
            }
            for method, model in models.items()
        ]
    return accuracy, bounded


def main():
    args = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    free, bounded = [], []
    for name, *data in tables(args.data):
        for seed in SEEDS:
            accuracy, runs = compare(*data, seed)
            free.append({"table": name, "loss": data[-1]} | accuracy)
            bounded += [{"table": name} | run for run in runs]
    means = pd.DataFrame(free).groupby(["table", "loss"], sort=False).mean()
    report(args.output, "regression", means.reset_index(), ("", "", ".3f", ".3f", ".1f", ".1f"))
    runs = pd.DataFrame(bounded).groupby(["table", "criterion", "method"], sort=False)
    means = runs.mean().assign(met=runs["met"].sum().astype(str) + f" of {len(SEEDS)}")
    formats = ("", "", "", "", ".3g", ".3g", ".3g", ".3f")
    report(args.output, "regression_bounds", means.reset_index(), formats)


if __name__ == "__main__":
    main()
