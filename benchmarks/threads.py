"""The wall time of a fit on the national table with one thread and with two."""

import time
import warnings

import numpy as np
import pandas as pd
import torch
from _common import load_national, parser, report

from skfairdro import ConstrainedNNClassifier

args = parser(__doc__).parse_args()
warnings.simplefilter("ignore")
X, y, sensitive = load_national(args.data)
seconds, scores = {1: [], 2: []}, {}
for threads in [*seconds] * 3:
    torch.set_num_threads(threads)
    start = time.perf_counter()
    model = ConstrainedNNClassifier(margin=None, random_state=0)
    model.fit(X, y, sensitive_features=sensitive["SEX"])
    seconds[threads].append(time.perf_counter() - start)
    scores[threads] = model.decision_function(X[:50_000])
row = {
    "seconds, one thread": min(seconds[1]),
    "seconds, two threads": min(seconds[2]),
    "speed-up": min(seconds[1]) / min(seconds[2]),
    "same scores": np.array_equal(scores[1], scores[2]),
}
report(args.output, "threads", pd.DataFrame([row]), ".2f")
