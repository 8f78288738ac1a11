"""Time and peak memory of each operation, from 3,000 to 700,000 rows (Linux with glibc)."""

import ctypes
import gc
import re
import warnings
from pathlib import Path

import pandas as pd
from _common import cpu_seconds, load_national, parser, report
from sklearn.base import clone

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator, audit

SIZES = [3_000, 7_000, 70_000, 700_000]
UNITS = {"AGEP": 5, "WKHP": 10}
N_VOTES = 32
MODELS = {
    "fairness": ConstrainedNNClassifier(bound=0.02, margin=None, random_state=0),
    "smoothing": SmoothedClassifier(feature_scale=UNITS, n_samples=N_VOTES, random_state=0),
    "wdro": WDROBoundEstimator(feature_scale=UNITS, random_state=0),
}


def operations(name, model, X, y, sex):
    """What to measure on these rows. All but ``fit`` use one model for every size."""
    found = {
        "fit": lambda: clone(model).fit(X, y, sensitive_features=sex),
        "predict": lambda: model.predict(X),
    }
    if name == "fairness":
        found["audit"] = lambda: audit(model, X, y, sensitive_features=sex)
    elif name == "smoothing":
        found["certify"] = lambda: model.certify(X, n_samples=N_VOTES)
    else:
        found["certify"] = lambda: model.certify(X, y, sensitive_features=sex, method="fast")
    return found


def megabytes(field):
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e6


def measure(function, repeats):
    """CPU seconds, and the most resident memory beyond what the process held before."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # freed memory would be used again unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = megabytes("VmRSS")
    return cpu_seconds(function, repeats), megabytes("VmHWM") - before


def scaling_table(name, X, y, sex):
    model = clone(MODELS[name]).fit(X[:7000], y[:7000], sensitive_features=sex[:7000])
    for function in operations(name, model, X[:500], y[:500], sex[:500]).values():
        function()  # late imports and caches
    results = {}
    for size in SIZES:
        for operation, function in operations(name, model, X[:size], y[:size], sex[:size]).items():
            seconds, memory = measure(function, 3 if operation == "predict" and size < 1e5 else 1)
            print(f"{name} {operation} {size:,}: {seconds:.3f} s, {memory:.0f} MB", flush=True)
            results.setdefault((operation, "CPU seconds"), {})[size] = seconds
            results.setdefault((operation, "peak MB"), {})[size] = memory
    table = pd.DataFrame(results).T.rename_axis(["operation", "cost"])
    growth = {f"growth from {n:,}": table[10 * n] / table[n] for n in SIZES if 10 * n in SIZES}
    return table.rename(columns="{:,} rows".format).assign(**growth).reset_index()


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = arguments.parse_args()
    X, y, sensitive = (p.sample(frac=1, random_state=0) for p in load_national(arguments.data))
    warnings.simplefilter("ignore")
    for name in arguments.models:
        table = scaling_table(name, X, y, sensitive["SEX"])
        formats = ["", "", *[".3f"] * len(SIZES), ".1f", ".1f"]
        report(arguments.output, f"scaling_{name}", table, formats)


if __name__ == "__main__":
    main()
