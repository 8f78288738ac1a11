"""CPU seconds to fit each architecture robustly, and to certify 2,000 rows."""

import pandas as pd
from _common import cpu_seconds, parser, report

from skfairdro import WDROBoundEstimator
from skfairdro._cli.wdro import load_split


def measure(data, module):
    (X, y, _), test = load_split(data)
    model = WDROBoundEstimator(module=module, feature_scale="std", random_state=0)
    row = {"data": data, "module": module, "fit": cpu_seconds(lambda: model.fit(X, y))}
    for order in (1, 2):
        model.set_params(order=order)
        row[f"certify, order {order}"] = cpu_seconds(
            lambda: model.certify(test.X, test.y, 0.1, sensitive_features=test.groups)
        )
    return row


args = parser(__doc__).parse_args()
WDROBoundEstimator(max_epochs=1).fit([[0], [1]], [0, 1])  # pays for torch's lazy imports
cases = [("acs", "mlp"), ("acs", "resnet"), ("acs", "transformer"), ("satimage", "mlp")]
report(args.output, "wdro_speed", pd.DataFrame([measure(*case) for case in cases]), ".1f")
