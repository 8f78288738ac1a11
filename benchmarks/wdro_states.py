"""A model of Colorado in other states, beside its worst cases in a ball and in another mix."""

import pandas as pd
from _common import parser, read, report

from skfairdro._cli.wdro import (
    HOME,
    MIXES,
    fit_at_home,
    plot_shift,
    read_states,
    real_figures,
    state_shift,
)
from skfairdro.wdro import worst_case_mix

NATIONAL = "acs_income_2018_us_sample"
RATIOS = [1.1, 1.25, 1.5, 2.0]


def coverage(states):
    """In how many of the other states each worst case under a mix holds."""
    model, (X, y, sex) = fit_at_home(states)
    real = pd.DataFrame(real_figures(model, state) for k, state in states.items() if k != HOME)
    rows = []
    for name, columns in MIXES.items():
        for ratio in RATIOS:
            mix = worst_case_mix(model, X, y, sensitive_features=sex, ratio=ratio, columns=columns)
            row = {"weights": name, "ratio": ratio}
            for quantity, values in real.items():
                bound = getattr(mix, quantity).upper
                row[f"{quantity} at most"] = bound
                row[f"{quantity} held in"] = f"{(values <= bound).sum()} of {len(values)}"
            rows.append(row)
    return pd.DataFrame(rows)


args = parser(__doc__).parse_args()
others = sorted(set(read(args.data, NATIONAL)["STATE"]) - {HOME})
path = args.data / f"{NATIONAL}.parquet"
table, curve = state_shift(read_states(path, None))
errors = table.drop(columns=table.filter(like="gap").columns)
report(args.output, "wdro_states", errors, [".3f"] * (errors.shape[1] - 1) + [".1e"])
report(args.output, "wdro_states_gap", table.filter(regex="^(state|distance|gap)"))
plot_shift(table, curve).savefig(args.output / "wdro_states.png", dpi=100)
report(args.output, "wdro_states_mix", coverage(read_states(path, others)), ["", "g"] + [".3f"] * 4)
