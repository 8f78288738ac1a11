"""CPU seconds to fit each architecture, and to prove its constants for all pairs of classes."""

from itertools import combinations

import numpy as np
import pandas as pd
from _common import cpu_seconds, parser, report

from skfairdro import ConstrainedNNClassifier
from skfairdro._data.movement import Movement
from skfairdro._verify import view_model
from skfairdro.datasets import load_acs_income, load_letter


def measure(name, data, module):
    model = ConstrainedNNClassifier(constraint=None, module=module, random_state=0)
    row = {"data": name, "module": module}
    row["fit"] = cpu_seconds(lambda: model.fit(data.data, data.target))
    view = view_model(
        model, data.data[:2000], model.encoder_, Movement.resolve(model.encoder_, "std")
    )
    pairs = np.array([a - b for a, b in combinations(np.eye(view.n_outputs), 2)])
    for method in ("product", "fast", "tuned"):
        row[method] = cpu_seconds(lambda method=method: view.lipschitz(pairs, 2, method))
    return row


args = parser(__doc__).parse_args()
acs = load_acs_income()
ConstrainedNNClassifier(constraint=None, module="resnet").fit(
    acs.data[:99], acs.target[:99]
)  # warm-up
rows = [measure("acs", acs, module) for module in ("mlp", "resnet", "transformer")]
rows.append(measure("letter", load_letter(), "mlp"))
report(args.output, "networks_speed", pd.DataFrame(rows))
