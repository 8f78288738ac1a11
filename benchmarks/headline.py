"""Rewrite the README's headline table from the tables that the other scripts wrote."""

import re

import pandas as pd
from _common import RESULTS

README = RESULTS.parents[2] / "README.md"
TABLE = re.compile(r"(?<=<!-- headline -->\n).*?(?=<!-- end headline -->)", re.DOTALL)
HEADER = "What was measured", "skfairdro", "Compared with", "We are"


def table(name, *index):
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in (RESULTS / f"{name}.md").read_text(encoding="utf-8").splitlines()
    )
    return pd.DataFrame(rows, columns=header).set_index(list(index))


def compared(what, ours, theirs, peer, form, higher_is_better, level=0.0):
    """A row of the table. Figures that differ by at most ``level`` count as level."""
    ours, theirs = float(ours), float(theirs)
    ahead = (ours > theirs) == higher_is_better
    outcome = "level" if abs(ours - theirs) <= level else "ahead" if ahead else "**behind**"
    return what, form.format(ours), f"{form.format(theirs)} ({peer})", outcome


def score(what, ours, theirs, peer):
    return compared(what, ours, theirs, peer, "{:.3f}", True, level=0.002)


def duration(what, ours, theirs, peer, unit="s"):
    return compared(what, ours, theirs, peer, f"{{:.1f}} {unit}", False, level=0.1 * float(theirs))


def percent(cell):
    """The share in a cell such as ``2/200 (1.0%)``."""
    return re.search(r"([\d.]+)%", cell)[1]


def fairness_rows():
    settings = table("new_rows", "Setting")
    both = settings.loc[settings["Rows suffice"].eq("yes") & settings["OxonFair"].ne("")]
    broken = both[["default", "fairlearn", "OxonFair"]].map(percent).astype(float).mean()
    peer = broken.drop("default").idxmin()
    what = f"Default fits whose bound on parity new people break, mean of {len(both)} settings"
    yield compared(what, broken["default"], broken[peer], peer, "{:.0f}%", False)
    tables = table("accuracy", "table")
    mean, small = tables.loc["**Mean**"], tables.loc["German credit"]
    times = ["CPU s, ours under the bound", "CPU s, LightGBM"]
    what = "Test AUC without a fairness bound, mean of ten public tables"
    yield score(what, mean["AUC, default"], mean["AUC, LightGBM"], "LightGBM")
    what = "Time to fit under a bound, mean of those tables"
    yield duration(what, *mean[times], "LightGBM, no bound")
    yield duration("The same on the smallest, of 700 rows", *small[times], "LightGBM, no bound")
    adult = table("incumbent", "Table", "Method").loc["Adult"]
    both = adult.loc[["**skfairdro**, cross-fitted", "fairlearn ExponentiatedGradient"]]
    what = "Test accuracy of LightGBM on Adult, once its gap by sex is brought within 0.02"
    yield score(what, *both["Test accuracy"], "fairlearn")
    yield duration("Time to make that correction", *both["CPU s"], "fairlearn")
    claims = table("confidence_one_gap", "rows", "method").loc["5000"]
    claims = claims.loc[["confidence=0.95", "fairlearn"], "claimed and broken"]
    what = "Fits that claim a bound which new people then break (with `confidence=0.95`)"
    yield compared(what, *map(percent, claims), "fairlearn", "{:.1f}%", False)


def robustness_rows():
    classes = table("smoothing_worst_class", "data", "recipe").loc["satimage"]
    recipes = classes.loc[["reweighting + SmoothAdv", "Gaussian"]]
    for what, column in (
        ("Share of the worst class that is correct and certified, on satimage", "worst class"),
        ("The same over all classes", "overall"),
    ):
        yield compared(what, *recipes[column], "plain smoothing", "{:.0f}%", True)
    times = table("smoothing_speed", "net", "method").loc["16-128-128-26", "ms a row"]
    both = times[["`certify`", "ART, best batch size"]]
    yield duration("Time to certify one row by smoothing", *both, "ART", "ms")
    trees = table("wdro_trees", "order", "norm", "radius").loc[("inf", "inf", "0.5")]
    what = "Time to prove the exact worst error of 100 trees, if 2,000 rows change a little"
    yield duration(what, trees["seconds"], trees["Veritas, seconds"], "Veritas")


def main():
    rows = [HEADER, ("---",) * len(HEADER), *fairness_rows(), *robustness_rows()]
    text = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    README.write_text(TABLE.sub(text, README.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
