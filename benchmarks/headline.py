"""Rewrite the README's headline table from the tables that the other scripts wrote."""

import re

import pandas as pd
from _common import RESULTS

README = RESULTS.parents[2] / "README.md"
TABLE = re.compile(r"(?<=<!-- headline -->\n).*?(?=<!-- end headline -->)", re.DOTALL)
REDUCTION = "fairlearn ExponentiatedGradient, boosting"
OURS = "**skfairdro**, defaults"


def table(name, *index):
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in (RESULTS / f"{name}.md").read_text(encoding="utf-8").splitlines()
    )
    return pd.DataFrame(rows, columns=header).set_index(list(index))


def accuracy_rows():
    mean = table("accuracy", "table").loc["**Mean**"]
    yield (
        "Mean test AUC on ten raw tables",
        mean["AUC, default"],
        f"{mean['AUC, LightGBM']}, LightGBM",
    )
    ours, peer = mean["CPU s, default under the bound"], mean["CPU s, LightGBM"]
    yield "Mean time of those fits, under a bound", f"{ours} s", f"{peer} s, LightGBM without one"
    fits = table("feasibility_by_table", "table")[["met", "fits"]].astype(int).sum()
    yield "Training bound met: 7 criteria, 6 tables", f"{fits['met']} of {fits['fits']} fits", ""
    for place, peers in (
        ("Colorado", table("peers", "Method")),
        ("Adult", table("peers_other_tables", "Table", "Method").loc["Adult"]),
    ):
        ours, peer = (peers.loc[method, "A"].split()[0] for method in (OURS, REDUCTION))
        what = f"Test accuracy on {place}, parity within 0.02"
        yield (
            what + (" (we lose)" if ours < peer else ""),
            ours,
            f"{peer}, fairlearn around boosting",
        )
    claims = table("confidence_coverage", "rows", "criterion", "groups")
    claims = claims.loc[("20000", "demographic_parity", "2")]
    yield (
        "Fits whose bound fails on the population, `confidence=0.95`",
        claims["confidence=0.95"],
        f"{claims['fairlearn']}, fairlearn",
    )
    classes = table("smoothing_worst_class", "data", "recipe").loc["satimage"]
    recipes = classes.loc[["reweighting + SmoothAdv", "Gaussian"]].iterrows()
    ours, plain = (f"{row['worst class']}% / {row['overall']}%" for _, row in recipes)
    yield "Certified accuracy on satimage, worst class / all", ours, f"{plain}, Gaussian training"
    ratio = table("wdro_tightness", "data", "module", "training")["loss, order 1"]
    ours = f"{float(ratio[('acs', 'mlp', 'lipschitz')]):.2f}"
    yield "Proved over attained rise in loss under a shift (1 is exact)", ours, ""


def speed_rows():
    fit = table("fit_speed", "peer")
    for what, peer in (
        ("Whole fit of the plain MLP", "ExponentiatedGradient around MLPClassifier"),
        ("One epoch of it, with the bound", "an epoch of unconstrained MLPClassifier"),
    ):
        row = fit.loc[peer]
        yield (
            what,
            f"{float(row['ours (ms)']):,.0f} ms",
            f"{float(row['peer (ms)']):,.0f} ms, {peer}",
        )
    times = table("smoothing_speed", "net", "method").loc["16-128-128-26", "ms a row"]
    yield "Certify one row", f"{times['`certify`']} ms", f"{times['ART, best batch size']} ms, ART"


def main():
    rows = [("Measure", "skfairdro", "Beside it"), ("---",) * 3, *accuracy_rows(), *speed_rows()]
    text = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    README.write_text(TABLE.sub(text, README.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
