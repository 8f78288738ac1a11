"""Train one fair, robust model on Colorado census rows, and write its report."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import train_test_split

from skfairdro._utils.optional import require
from skfairdro.benchmark._arguments import output_folder
from skfairdro.datasets import load_acs_income
from skfairdro.fairness import ConstrainedNNClassifier
from skfairdro.inspection import GroupRatesDisplay, MixCurveDisplay, audit
from skfairdro.metrics import fairness_gap
from skfairdro.smoothing import SmoothedClassifier
from skfairdro.wdro import WDROBoundEstimator, worst_case_mix

_UNITS = {"AGEP": 5, "WKHP": 5}
_RADIUS = 0.02
_CERTIFIED_ROWS = 1000
_RATIO, _KINDS = 1.5, ["AGEP", "MAR"]
_MARITAL = {1: "married", 2: "widowed", 3: "divorced", 4: "separated", 5: "never married"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bound", type=float, default=0.02, help="the fairness gap to ask for")
    parser.add_argument(
        "--output", type=Path, default=Path("skfairdro-demo"), help="folder for the HTML report"
    )
    parser.add_argument("--plot", action="store_true", help="also draw demo.png (needs matplotlib)")


def run(args: argparse.Namespace) -> None:
    output_folder(args.output)
    if args.plot:
        require("matplotlib")
    acs = load_acs_income("CO")
    sex = acs.sensitive["SEX"].map({1: "men", 2: "women"})
    table = acs.data.assign(MAR=acs.data["MAR"].cat.rename_categories(_MARITAL), sex=sex)
    X, X_test, y, y_test = train_test_split(
        table, acs.target, test_size=0.3, stratify=acs.target, random_state=0
    )
    _say(
        f"Who earns over $50,000? Colorado, 2018: {len(X):,} people to train on, {len(X_test):,} "
        "to test.\nThe gap is the difference between men and women in the share predicted to. "
        "The net never sees sex."
    )
    fair = ConstrainedNNClassifier(bound=args.bound, sensitive_columns=["sex"], random_state=0)
    free = clone(fair).set_params(constraint=None).fit(X, y)
    parts = (X, y), (X_test, y_test)
    _say(f"1. Fairness: ask for a gap of at most {args.bound:g}")
    _compare({"unconstrained": free, "fair": fair.fit(X, y)}, *parts)
    print(f"   The bound covers {fair.coverage_:.0%} of the training rows; met: {fair.feasible_}.")

    _say("2. How far can age and weekly hours move before a decision changes?")
    smooth = SmoothedClassifier(
        estimator=fair, sigma=1.0, feature_scale=_UNITS, n_samples=201, random_state=0
    )
    _compare({"fair and smoothed": smooth.fit(X, y)}, *parts)
    _show_radii(smooth, X_test[:200])

    _say(
        f"3. What if one form in {1 / _RADIUS:g} has a wrong answer, wherever that does most harm?"
    )
    print(
        f"   Another marital status counts as one wrong answer, and so do {_UNITS['AGEP']} years "
        f"or {_UNITS['WKHP']} hours.\n   Smaller and larger slips count in proportion."
    )
    moves = {"feature_scale": _UNITS, "category_cost": {"MAR": 1}, "feature_range": "observed"}
    robust = WDROBoundEstimator(estimator=fair, radius=_RADIUS, norm=1, random_state=0, **moves)
    _compare({"fair and robust": robust.fit(X, y)}, *parts)
    certificate = robust.certify(X_test[:_CERTIFIED_ROWS], y_test[:_CERTIFIED_ROWS])
    print(f"   Worst case around {_CERTIFIED_ROWS:,} test rows, attained below and proved above:")
    _show(certificate.to_frame().set_index("quantity")[["empirical", "lower", "upper"]])
    _show_changes(robust, X_test[:200])

    _say(
        f"4. What if other people apply, with some kinds up to {_RATIO:g} times as common or rare?"
    )
    _show_mix(fair, X_test, y_test)

    path = (args.output / "report.html").resolve()
    audit(robust, X_test, y_test, baseline=free, max_certified_rows=_CERTIFIED_ROWS).to_html(path)
    _say(f"The report on the test rows: {path}")
    if args.plot:
        models = {"unconstrained": free, "fair": fair}
        _plot(models, X_test, y_test).savefig(path.with_name("demo.png"), dpi=110)
        print(f"The plot: {path.with_name('demo.png')}")


def _plot(models: dict[str, Any], X: Any, y: Any) -> Any:
    figure = require("matplotlib.figure").Figure(figsize=(9.5, 3.4), layout="constrained")
    axes = figure.subplot_mosaic([[name, "mix"] for name in models])
    for name, model in models.items():
        GroupRatesDisplay.from_estimator(model, X, y, rates="selection_rate", ax=axes[name])
        axes[name].get_legend().remove()
        axes[name].set(title=f"{name}, on the test rows", xlabel="Share predicted over $50,000")
        axes[name].set(xlim=(0.3, 0.52), xticks=[0.3, 0.4, 0.5])
    ratios = np.linspace(1, _RATIO, 11)
    for name, model in models.items():
        MixCurveDisplay.from_estimator(
            model, X, y, ratios=ratios, columns=_KINDS, name=name, ax=axes["mix"]
        )
    axes["mix"].set(title="if the mix of ages and marital status changes", ylabel="Worst-case gap")
    axes["mix"].set_ylim(bottom=0)
    return figure


def _compare(models: dict[str, Any], train: tuple[Any, Any], test: tuple[Any, Any]) -> None:
    rows = {}
    for name, model in models.items():
        predicted = [model.predict(X) for X, _ in (train, test)]
        gaps = [
            fairness_gap(y, decisions, sensitive_features=X["sex"], constraint="demographic_parity")
            for (X, y), decisions in zip((train, test), predicted, strict=True)
        ]
        rows[name] = [*gaps, np.mean(predicted[1] == test[1])]
    columns = ["training gap", "test gap", "test accuracy"]
    _show(pd.DataFrame.from_dict(rows, orient="index", columns=columns))


def _show_radii(model: SmoothedClassifier, X: pd.DataFrame) -> None:
    radii = model.certify(X, by_column=True)
    shown = np.argsort(radii["radius"].to_numpy())[[5, 15, 30, 60, 150]]
    X, radii = X.iloc[shown], radii.iloc[shown]
    print(f"   Five people, least stable first, each at confidence {1 - model.alpha:.1%}:")
    for person, row in zip(X.itertuples(), radii.itertuples(), strict=True):
        verdict = "over" if row.label else "under"
        reach = f"holds within {row.radius_AGEP:.1f} years or {row.radius_WKHP:.1f} hours"
        print(
            f"   age {person.AGEP:2.0f}, {person.WKHP:2.0f} hours: {verdict:5} $50,000, "
            + ("too close to certify" if row.abstained else reach)
        )
    print(f"   Held fixed: {', '.join(model.fixed_features_)}.")


def _show_changes(model: WDROBoundEstimator, X: pd.DataFrame) -> None:
    radii = model.decision_radius(X)
    flips = radii[np.isfinite(radii["upper"])].sort_values("upper", kind="stable")
    print("   The smallest change that flips the decision, for three people:")
    for row in flips.iloc[[len(flips) // 20, len(flips) // 5, len(flips) // 2]].itertuples():
        print(f"   {'over' if row.label else 'under':5} $50,000, unless {row.change}")


def _show_mix(model: ConstrainedNNClassifier, X: pd.DataFrame, y: Any) -> None:
    mix = worst_case_mix(model, X, y, ratio=_RATIO, columns=_KINDS)
    assert mix.growing is not None
    print("   The fair model's exact worst case on the test rows, by age and marital status:")
    table = mix.to_frame().set_index("quantity")[["empirical", "upper"]]
    _show(table.set_axis(["now", "at worst"], axis=1))
    for kind in mix.growing.query("quantity == 'gap'").groupby("group").head(1).itertuples():
        print(
            f"   Among {kind.group}, the worst mix for the gap takes {kind.kind} "
            f"from {kind.share:.0%} to {kind.new_share:.0%}."
        )
    print("   Outcomes within a kind are assumed to stay, and a real shift can exceed the ratio.")


def _say(text: str) -> None:
    print(f"\n{text}", flush=True)


def _show(table: pd.DataFrame) -> None:
    text = table.rename_axis(None).to_string(float_format="{:.3f}".format)
    print("\n".join(f"   {line}" for line in text.splitlines()), flush=True)
