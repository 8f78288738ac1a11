"""How tight the brackets are, for plain and robustly trained nets of each architecture."""

import warnings

import pandas as pd
from _common import parser, report
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skfairdro._cli.wdro import DATASETS, summarise, tightness


def of_mlp(data, seed, training):
    return tightness(data, seed, ["auto"], module="mlp", training=training)


arguments = parser(__doc__)
arguments.add_argument("--seeds", type=int, default=2, help="runs of each MLP")
args = arguments.parse_args()
warnings.simplefilter("ignore", ConvergenceWarning)

runs = []
for data in DATASETS:
    for training in (None, "lipschitz"):
        runs += [of_mlp(data, seed, training) for seed in range(args.seeds)]
    if data != "acs":
        epochs = 100 if data == "satimage" else 10
        net = make_pipeline(StandardScaler(), MLPClassifier((64, 32), max_iter=epochs))
        runs.append(tightness(data, 0, ["auto"], estimator=net).assign(module="MLPClassifier"))
    if data == "acs":
        runs += [tightness(data, 0, ["auto"], module=name) for name in ("resnet", "transformer")]
        runs += [of_mlp(data, 0, training) for training in ("gradient", "adversarial")]
table = summarise(pd.concat(runs), ["data", "module", "training"]).drop(columns="seconds")
report(args.output, "wdro_tightness", table.astype(object).where(table.notna(), None))
