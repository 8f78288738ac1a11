"""In how many other states a model of Colorado stays within its worst case under another mix."""

import pandas as pd
from _common import parser, read, report

from skfairdro._cli.wdro import HOME, MIXES, fit_at_home, read_states, real_figures
from skfairdro.wdro import worst_case_mix

NATIONAL = "acs_income_2018_us_sample"
RATIOS = [1.1, 1.25, 1.5, 2.0]


def coverage(states):
    model, (X, y, sex) = fit_at_home(states)
    real = pd.DataFrame(real_figures(model, state) for k, state in states.items() if k != HOME)
    for ratio in RATIOS:
        mix = worst_case_mix(
            model, X, y, sensitive_features=sex, ratio=ratio, columns=MIXES["mix of cells"]
        )
        row = {"Ratio": ratio}
        for quantity, values in real.items():
            bound = getattr(mix, quantity).upper
            row[f"Worst {quantity}"] = bound
            row[f"States within that {quantity}"] = f"{(values <= bound).sum()}/{len(values)}"
        yield row


def main():
    args = parser(__doc__).parse_args()
    others = sorted(set(read(args.data, NATIONAL)["STATE"]) - {HOME})
    states = read_states(args.data / f"{NATIONAL}.parquet", others)
    report(args.output, "states", pd.DataFrame(coverage(states)), ["g"] + [".3f"] * 4)


if __name__ == "__main__":
    main()
