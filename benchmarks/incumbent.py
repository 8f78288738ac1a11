"""A correction to boosting beside other libraries' methods, and a correction to a forest.

Needs the ``peers`` extra. ``error-parity`` joins the table if it is installed.
"""

import importlib.util
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
from _common import parser, report, split
from _tables import load
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder
from tqdm.auto import tqdm

from skfairdro import ConstrainedNNClassifier

BOUND = 0.02
TABLES = ["Adult", "Colorado", "HMDA"]
CROSS_FITTED, FROZEN = "**skfairdro**, cross-fitted", "**skfairdro**, frozen"
REDUCTION = "fairlearn ExponentiatedGradient"
FORMATS = "", "", ".4f", ".4f", ".4f", ".1%", ".2f"
LARGER = {"n_estimators": 400, "learning_rate": 0.03}


def booster(seed, **settings):
    return LGBMClassifier(n_jobs=1, verbose=-1, random_state=seed, **settings)


def forest(seed):
    codes = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    columns = make_column_transformer(
        (codes, make_column_selector(dtype_include="category")), remainder="passthrough"
    )
    return make_pipeline(columns, RandomForestClassifier(random_state=seed))


def corrected(estimator, X, y, groups, seed, bound=BOUND):
    model = ConstrainedNNClassifier(
        estimator=estimator, bound=bound, margin=None, random_state=seed
    )
    return model.fit(X, y, sensitive_features=groups)


# Each method also gets the booster as fitted on these rows, and returns predict(X, groups).


def alone(fitted, X, y, groups, seed):
    model = clone(fitted).fit(X, y)
    return lambda X, groups: model.predict(X)


def unfrozen(fitted, X, y, groups, seed):
    model = corrected(clone(fitted), X, y, groups, seed)
    return lambda X, groups: model.predict(X)


def frozen(fitted, X, y, groups, seed, bound=BOUND):
    model = corrected(FrozenEstimator(fitted), X, y, groups, seed, bound)
    return lambda X, groups: model.predict(X)


def reduction(fitted, X, y, groups, seed):
    from fairlearn.reductions import DemographicParity, ExponentiatedGradient

    # fairlearn bounds each group against the whole. With two groups this is exactly our bound.
    moment = DemographicParity(difference_bound=BOUND * max(groups.mean(), 1 - groups.mean()))
    model = ExponentiatedGradient(clone(fitted), moment)
    model.fit(X, y, sensitive_features=groups)
    return lambda X, groups: model.predict(X, random_state=seed)


def oxonfair(fitted, X, y, groups, seed):
    from oxonfair import DataDict, FairPredictor
    from oxonfair import group_metrics as metrics

    inferred = clone(fitted).fit(X, groups)
    model = FairPredictor(fitted, DataDict(y, X, groups), inferred_groups=inferred)
    model.fit(metrics.accuracy, metrics.pos_pred_rate.max_diff, BOUND)
    return lambda X, groups: model.predict(DataDict(np.zeros(len(X)), X))


def error_parity(fitted, X, y, groups, seed):
    from error_parity import RelaxedThresholdOptimizer

    model = RelaxedThresholdOptimizer(
        predictor=lambda X: fitted.predict_proba(X)[:, 1],
        constraint="demographic_parity",
        tolerance=BOUND,
        seed=seed,
    )
    model.fit(X=X, y=y, group=groups)
    return lambda X, groups: model(X, group=groups)


METHODS = {
    "LightGBM alone": alone,
    CROSS_FITTED: unfrozen,
    FROZEN: frozen,
    REDUCTION: reduction,
    "OxonFair, inferred groups": oxonfair,
}
if importlib.util.find_spec("error_parity"):
    METHODS["error-parity (needs the group to predict)"] = error_parity
LOOSER = {f"bound={bound}": partial(frozen, bound=bound) for bound in (0.04, 0.06)}


def gap(predicted, groups):
    return abs(predicted[groups == 1].mean() - predicted[groups == 0].mean())


def splits(folder, name, n_seeds):
    X, y, groups = load(folder, name)
    for seed in range(n_seeds):
        yield seed, split(X, y.to_numpy(), groups.to_numpy(int), seed)


def around_boosting(parts, seed, methods, **settings):
    X, X_test, y, y_test, groups, groups_test = parts
    fitted = booster(seed, **settings).fit(X, y)
    for name, method in methods.items():
        start = time.process_time()
        predict = method(fitted, X, y, groups, seed)
        seconds = time.process_time() - start
        predicted = np.asarray(predict(X_test, groups_test))
        yield {
            "Method": name,
            "Test accuracy": np.mean(predicted == y_test),
            "Training gap": gap(np.asarray(predict(X, groups)), groups),
            "Test gap": gap(predicted, groups_test),
            "Changed": np.mean(predicted != fitted.predict(X_test)),
            "CPU s": seconds,
        }


def around_forest(parts, seed):
    X, X_test, y, y_test, groups, groups_test = parts
    half = len(y) // 2
    other = FrozenEstimator(forest(seed).fit(X[half:], y[half:]))
    for name, estimator, n in [("Cross-fitted", forest(seed), len(y)), ("Frozen", other, half)]:
        model = corrected(estimator, X[:n], y[:n], groups[:n], seed)
        predicted, own = model.predict(X_test), model.estimator_.predict(X_test)
        measured = max(gap(model.predict(X[:n]), groups[:n]), model.cross_fitted_gap_ or 0)
        # The gap was set on one sample and is measured on another, so both add their error.
        sizes = np.append(np.bincount(groups[:n]), np.bincount(groups_test))
        error = np.sqrt(predicted.var() * np.sum(1 / sizes))
        yield {
            "Forest": name,
            "Its own test gap": gap(own, groups_test),
            "`gap_`": model.gap_,
            "`cross_fitted_gap_`": model.cross_fitted_gap_,
            "Test gap": gap(predicted, groups_test),
            "Standard error": error,
            "Test accuracy": np.mean(predicted == y_test),
            "Within two errors": gap(predicted, groups_test) <= BOUND + 2 * error,
            "`feasible_`": model.feasible_,
            "Verdict right": model.feasible_ == (measured <= BOUND),
        }


def against_reduction(runs):
    """Our differences from the reduction, split by split: their means and standard errors."""
    runs = runs.set_index(["Method", "Table", "seed"])
    for name in (CROSS_FITTED, FROZEN):
        for table in TABLES:
            ours, theirs = (runs.loc[method].loc[table] for method in (name, REDUCTION))
            more = ours - theirs
            yield {
                "Table": table,
                "Estimator": name.split(", ")[1],
                **{
                    c: f"{more[c].mean():+.4f} ± {more[c].sem():.4f}"
                    for c in ("Test accuracy", "Test gap")
                },
                "Times faster": theirs["CPU s"].sum() / ours["CPU s"].sum(),
            }


def at_equal_gap(means):
    """Our accuracy around the frozen model, interpolated by bound, at the reduction's test gap."""
    for table in TABLES:
        ours, theirs = means.loc[table].loc[[FROZEN, *LOOSER]], means.loc[table].loc[REDUCTION]
        ours = ours.sort_values("Test gap")
        accuracy = np.interp(theirs["Test gap"], ours["Test gap"], ours["Test accuracy"], np.nan)
        yield {
            "Table": table,
            "Test gap": theirs["Test gap"],
            "ExponentiatedGradient": theirs["Test accuracy"],
            "skfairdro, frozen": accuracy,
            "Difference": accuracy - theirs["Test accuracy"],
        }


def boosting_runs(folder, n_seeds, methods, **settings):
    _, first = next(splits(folder, "German credit", 1))
    list(around_boosting(first, 0, methods, n_estimators=10))  # so that no time includes an import
    return pd.DataFrame(
        {"Table": table, "seed": seed, **run}
        for table in tqdm(TABLES)
        for seed, parts in splits(folder, table, n_seeds)
        for run in around_boosting(parts, seed, methods, **settings)
    )


def report_boosting(args):
    runs = boosting_runs(args.data, 5, METHODS | LOOSER)
    means = runs.drop(columns="seed").groupby(["Table", "Method"], sort=False).mean()
    report(args.output, "incumbent", means.drop(list(LOOSER), level=1).reset_index(), FORMATS)
    report(args.output, "incumbent_reduction", pd.DataFrame(against_reduction(runs)), ".1f")
    report(args.output, "incumbent_equal_gap", pd.DataFrame(at_equal_gap(means)), ".4f")


def report_larger(args):
    methods = {name: METHODS[name] for name in (CROSS_FITTED, FROZEN, REDUCTION)}
    runs = boosting_runs(args.data, 1, methods, **LARGER).drop(columns="seed")
    runs["Times faster"] = runs.groupby("Table")["CPU s"].transform("last") / runs["CPU s"]
    report(args.output, "incumbent_larger", runs, (*FORMATS, ".1f"))


def report_forest(args):
    runs = pd.DataFrame(
        {"Table": table, **run}
        for table in tqdm(TABLES)
        for seed, parts in splits(args.data, table, 2)
        for run in around_forest(parts, seed)
    )
    grouped, counts = runs.groupby(["Table", "Forest"], sort=False), list(runs.select_dtypes(bool))
    table = grouped.mean()
    for name in counts:
        table[name] = [f"{met.sum()} of {len(met)}" for _, met in grouped[name]]
    report(args.output, "incumbent_forest", table.reset_index().replace({np.nan: None}))


def main():
    parts = {"boosting": report_boosting, "forest": report_forest, "larger": report_larger}
    arguments = parser(__doc__)
    arguments.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = arguments.parse_args()
    warnings.simplefilter("ignore")
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
