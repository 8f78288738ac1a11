"""A corrected LightGBM model as an ONNX file: does it decide as predict does, and how fast?

Besides the test rows, the file gets a copy of them in which cells lie on the trees' thresholds or
one float above, are missing, or have an unseen level. One row is timed in a process that has no
torch: from a dict for the file, and from a ready frame for LightGBM, which has no correction.
"""

import json
import pickle
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from _common import parser, report, split
from _tables import load
from onnxruntime import InferenceSession
from sklearn.frozen import FrozenEstimator

from skfairdro import ConstrainedNNClassifier, to_onnx
from skfairdro.export import onnx_inputs

SERVER = """
import json, pickle, sys, time
import numpy as np
from onnxruntime import InferenceSession, SessionOptions

options = SessionOptions()
options.intra_op_num_threads = 1
session = InferenceSession("model.onnx", options)
types = {each.name: object if "string" in each.type else float for each in session.get_inputs()}
with open("incumbent.pickle", "rb") as file:
    incumbent, X = pickle.load(file)

def serve(row):
    return session.run(None, {name: np.array([row[name]], kind) for name, kind in types.items()})

def milliseconds(answer, rows):
    start = time.process_time()
    for row in rows:
        answer(row)
    return 1000 * (time.process_time() - start) / len(rows)

jobs = (serve, X.to_dict("records")), (incumbent.predict, [X[i : i + 1] for i in range(len(X))])
times = np.min([[milliseconds(*job) for job in jobs] for _ in range(3)], axis=0)
assert "torch" not in sys.modules
print(json.dumps(times.tolist()))
"""


def awkward(X, incumbent, rng):
    """``X`` with half of its numbers on thresholds, and some cells missing or unseen."""
    X, nodes = X.reset_index(drop=True), incumbent.booster_.trees_to_dataframe()
    for name, recorded in zip(X.columns, incumbent.feature_name_, strict=True):
        if isinstance(X[name].dtype, pd.CategoricalDtype):
            X[name] = X[name].cat.add_categories("new").mask(rng.random(len(X)) < 0.03, "new")
        elif len(
            cuts := nodes.loc[nodes["split_feature"] == recorded, "threshold"].to_numpy(float)
        ):
            cuts = cuts[np.abs(cuts) < 1e30]
            edges = rng.choice(np.append(cuts, np.nextafter(cuts, np.inf)), len(X))
            X[name] = np.where(rng.random(len(X)) < 0.5, edges, X[name])
        X[name] = X[name].mask(rng.random(len(X)) < 0.05)
    return X


def measure(data, name, folder):
    X, X_test, y, _, group, _ = split(*load(data, name), seed=0)
    old, new = slice(None, len(X) // 2), slice(len(X) // 2, None)
    incumbent = lightgbm.LGBMClassifier(n_jobs=1, verbose=-1, random_state=0).fit(X[old], y[old])
    model = ConstrainedNNClassifier(
        estimator=FrozenEstimator(incumbent), bound=0.01, random_state=0
    )
    model.fit(X[new], y[new], sensitive_features=group[new])
    to_onnx(model, folder / "model.onnx")
    session = InferenceSession(folder / "model.onnx")
    rows = pd.concat([X_test, awkward(X_test, incumbent, np.random.default_rng(0))])
    rows = rows.astype(dict.fromkeys(X.select_dtypes("category"), "category"))
    label, probabilities, risk = session.run(None, onnx_inputs(session, rows))
    errors = probabilities - model.predict_proba(rows), risk - incumbent.predict_proba(rows)
    (folder / "incumbent.pickle").write_bytes(pickle.dumps((incumbent, X_test[:100])))
    served = subprocess.run(
        [sys.executable, "-c", SERVER], cwd=folder, stdout=subprocess.PIPE, check=True
    )
    ours, theirs = json.loads(served.stdout)
    return {
        "Table": name,
        "Rows": f"{len(rows):,}",
        "Other labels": int((label != model.predict(rows)).sum()),
        "Largest error": f"{np.abs(errors).max():.0e}",
        "File, ms": ours,
        "LightGBM, ms": theirs,
    }


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    warnings.simplefilter("ignore", UserWarning)
    with tempfile.TemporaryDirectory() as folder:
        names = "Adult", "HMDA", "Give Me Some Credit"
        table = pd.DataFrame([measure(args.data, name, Path(folder)) for name in names])
    report(args.output, "serving", table, floatfmt=["", "", "", ".0e", ".2f", ".2f"])
