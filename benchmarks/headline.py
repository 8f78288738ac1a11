"""Rewrite the README's headline table from the tables that the other scripts wrote."""

import re

import pandas as pd
from _common import RESULTS

README = RESULTS.parents[2] / "README.md"
TABLE = re.compile(r"(?<=<!-- headline -->\n).*?(?=<!-- end headline -->)", re.DOTALL)
HEADER = "What was measured", "skfairdro", "Compared with", "We are"
UNSEEN = ["Dutch census, sex", "Texas, race", "Wages, ethnicity"]  # they chose no default


def table(name, *index):
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in (RESULTS / f"{name}.md").read_text(encoding="utf-8").splitlines()
    )
    return pd.DataFrame(rows, columns=header).set_index(list(index))


def number(cell, position=0):
    """One of the numbers in a cell such as ``5% (0.768)``."""
    return float(re.findall(r"-?[\d.]+", cell)[position]) if cell else float("nan")


def compared(what, ours, peers, form, higher_is_better, level):
    """A row with the best of ``peers``. Figures that differ by at most ``level`` count as level."""
    peers = pd.Series(peers)
    peer = peers.idxmax() if higher_is_better else peers.idxmin()
    ahead = (ours > peers[peer]) == higher_is_better
    outcome = "level" if abs(ours - peers[peer]) <= level else "ahead" if ahead else "**behind**"
    return what, form.format(ours), f"{form.format(peers[peer])} ({peer})", outcome


def score(what, ours, peers):
    return compared(what, ours, peers, "{:.3f}", True, level=0.002)


def duration(what, ours, peers, form="{:.1f} s"):
    return compared(what, ours, peers, form, False, level=0.1 * ours)


def share(what, ours, peers):
    return compared(what, ours, peers, "{:.0f}%", False, level=2)


def promised(what, ours, most, source):
    """A row for a share that no peer promises."""
    outcome = "within it" if ours <= most else "**over it**"
    return what, f"{ours:.1f}%", f"{most}% ({source})", outcome


def bound_rows():
    broken = table("new_rows", "Setting")[["skfairdro", "fairlearn", "OxonFair"]].map(number)
    mean = broken.loc[UNSEEN].mean()
    what = "Fits whose bound on parity new people break, on three tables"
    yield share(what, mean.pop("skfairdro"), mean)
    what = "The same for equal opportunity among four races, three of them small"
    yield promised(what, broken.loc["Income, four races", "skfairdro"], 10, "our aim")
    counts = table("confidence", "Setting")[["Fits", "Claims", "False claims"]].map(number)
    total = counts[counts["Claims"] > 0].sum()  # a setting that never claims would flatter us
    what = "Fits with `confidence=0.95` that claim a bound which the population breaks"
    yield promised(what, 100 * total["False claims"] / total["Fits"], 5, "our promise")


def accuracy_rows():
    mean = table("accuracy_other", "Table").loc["**Mean**"]
    auc, seconds = mean.map(number), mean.map(lambda cell: number(cell, 1))
    yield score("Test AUC without a bound, on four tables", auc.pop("skfairdro"), auc)
    yield duration("Time of that fit", seconds.pop("skfairdro"), seconds, "{:.2f} s")


def correction_rows():
    runs = table("correction", "Table", "Method").map(number)
    peers = runs[runs.index.get_level_values("Method").str.match("fairlearn|OxonFair")]
    best = peers.loc[peers["Our lead"].dropna().groupby("Table").idxmin()].mean()
    what = "Accuracy of corrected LightGBM at an equal test gap, on three tables"
    theirs = {"the better of fairlearn and OxonFair": best["Accuracy"]}
    yield score(what, best["Accuracy"] + best["Our lead"], theirs)
    ours = runs.xs("**skfairdro**", level="Method")["Seconds"].mean()
    yield duration("Time to fit and correct it", ours, peers["Seconds"].groupby("Method").mean())


def robustness_rows():
    times = table("smoothing_speed", "Net").loc["16-128-128-26"].map(number)
    times = times.rename({"Plain loop": "a plain torch loop"})
    what = "Time to certify one row of 16 columns by smoothing"
    yield duration(what, times.pop("skfairdro"), times, "{:.1f} ms")
    trees = table("certificates_trees", "Order", "Norm", "Radius").loc[("inf", "inf", "0.5")]
    what = "Time to prove the exact worst error of 100 trees, if 2,000 rows change a little"
    yield duration(what, number(trees["Seconds"]), {"Veritas": number(trees["Its seconds"])})


def main():
    rows = [HEADER, ("---",) * len(HEADER)]
    rows += [*bound_rows(), *accuracy_rows(), *correction_rows(), *robustness_rows()]
    text = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    README.write_text(TABLE.sub(text, README.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
