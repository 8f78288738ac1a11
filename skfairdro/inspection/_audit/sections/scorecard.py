"""The points of a linear model."""

from collections.abc import Iterator

from skfairdro.inspection._audit.data import ReportData
from skfairdro.inspection._audit.layout import Block, TextTable
from skfairdro.inspection._audit.phrases import outcome
from skfairdro.inspection._audit.section import Section
from skfairdro.inspection._explain.scorecard import linear_net, points_of


def _show(report: ReportData) -> Iterator[Block]:
    if (card := report.scorecard) is None:
        return
    note = (
        "A row's score is the intercept, plus each number times its points per unit, plus the "
        "points of its levels. "
    )
    if card.attrs:
        label = outcome(card.attrs["label"], report.settings["label_names"])
        note += f"The decision is {label} if the score is above {card.attrs['cutoff']:.6g}."
    elif report.settings["regression"]:
        note += "It is the prediction or, under the Poisson and Tweedie losses, its logarithm."
    else:
        note += "The class with the highest score is given."
    headings = ["term", *(["points"] if card.shape[1] == 1 else map(str, card.columns))]
    rows = [
        [f"{feature}: {level}" if level != "" else feature, *(f"{each:.6g}" for each in points)]
        for (feature, level), *points in card.itertuples()
    ]
    yield Block("Scorecard", [note], [TextTable.of(headings, rows)])


SECTION = Section(
    lambda audit: {"scorecard": points_of(audit.inputs.stack)},
    lambda audit: linear_net(audit.inputs.stack) is not None,
    show=_show,
)
