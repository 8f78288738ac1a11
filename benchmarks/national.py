"""The national table: peak memory of a raw-frame fit, and overlapping subgroups at scale."""

import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pandas as pd
from _common import load_national, parser, report

from skfairdro import ConstrainedNNClassifier

THREE = ["STATE", "SEX", "RAC1P"]
SUBGROUPS = {"bound": 0.15, "subgroup_depth": 3, "min_group_size": 500}
FITS = {
    "no bound, 449 subgroups measured": (THREE, {**SUBGROUPS, "bound": 1.0}),
    "sex within 0.05": (["SEX"], {}),
    "state, sex, race within 0.15": (THREE, SUBGROUPS),
    "the same with age band and marital status, 300 rows": (
        [*THREE, "age band", "MAR"],
        {**SUBGROUPS, "bound": 0.3, "min_group_size": 300, "subgroup_depth": 4},
    ),
}


def fit(title):
    """One fit in a process of its own, whose peak memory includes Python, torch and the table."""
    args = parser(__doc__).parse_args()
    warnings.filterwarnings("ignore", "Column .* repeats")
    X, y, sensitive = load_national(args.data)
    X = X.join(sensitive.astype("category"))
    sensitive = sensitive.assign(**{"age band": X["AGEP"] // 10, "MAR": X["MAR"]})
    columns, settings = FITS[title]
    ConstrainedNNClassifier(None, max_epochs=1).fit(X[::500], y[::500])  # late imports
    start = time.process_time()
    model = ConstrainedNNClassifier(margin=None, random_state=0, **settings)
    model.fit(X, y, sensitive_features=sensitive[columns])
    return {
        "fit": title,
        "groups": len(model.groups_),
        "gap": model.gap_,
        "training accuracy": model.score(X, y),
        "CPU seconds": time.process_time() - start,
        "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
    }


def main():
    args = parser(__doc__).parse_args()
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        report(args.output, "national", pd.DataFrame(pool.map(fit, FITS)))


if __name__ == "__main__":
    main()
