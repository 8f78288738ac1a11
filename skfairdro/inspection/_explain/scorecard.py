"""The points of a linear or additive model, in raw units and level names."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_is_fitted

from skfairdro._data.encoder import ColumnEncoder, EncodedTable
from skfairdro._models.modules import tensor_options
from skfairdro._models.net import FittedNet
from skfairdro._models.stack import ModelStack
from skfairdro._utils.settings import cpu_by_default
from skfairdro._utils.types import Floats, Model
from skfairdro.networks._curves.architecture import Curves

Terms = list[tuple[tuple[Hashable, Any], Floats]]  # a feature and level, with its numbers


@cpu_by_default()
def scorecard(model: Model) -> pd.DataFrame:
    """The points that a linear or additive model gives for each number and for each level.

    A row's score is the intercept, plus each numeric value times its coefficient, plus the
    coefficient of each of its levels. For two classes the score is the log-odds of ``pos_label_``
    (or of ``classes_[1]``), and that class is predicted when it is above ``attrs["cutoff"]``.
    A regressor's score is its prediction, or under the Poisson and Tweedie losses the logarithm.

    An additive model gives a number points by range instead: the ``coefficient`` of the range that
    it lies in, plus the range's ``slope`` times the distance from its lower end.

    Parameters
    ----------
    model : estimator
        A fitted estimator of this package with ``hidden_layer_sizes=()``, which is linear with
        ``module="mlp"`` and additive with ``"curves"``. At the end of a Pipeline, the units are
        those of the columns that reach it.

    Returns
    -------
    DataFrame
        Indexed by ``feature`` and ``level``, with the column ``coefficient``; for more than two
        classes, a column for each. The level of a numeric column is ``"(per unit)"``.
        ``"(missing)"`` gives the points of a missing value, and ``"(other)"`` those of a rare or
        unseen level. If a real level has such a name, ours gets another pair of brackets. In an
        additive model, a numeric column's levels are ``pandas.Interval`` objects, there is a
        ``slope`` column too, and for more than two classes each of the two has a column for each
        class.

    Examples
    --------
    >>> import pandas as pd
    >>> from skfairdro import ConstrainedNNClassifier
    >>> from skfairdro.inspection import scorecard
    >>> X = pd.DataFrame({"income": [20, 60, 30, 80] * 9, "home": ["rent", "own"] * 18})
    >>> model = ConstrainedNNClassifier(None, hidden_layer_sizes=(), max_epochs=5, random_state=0)
    >>> scorecard(model.fit(X, [0, 1] * 18)).loc["home"].index.tolist()
    ['own', 'rent', '(other)']
    """
    check_is_fitted(model)
    return points_of(ModelStack.of(model))


def points_of(stack: ModelStack) -> pd.DataFrame:
    """``scorecard``, for a model that has been opened."""
    if (net := stack.deciding_net) is not None:
        net.refuse_incumbent("scorecard")
    curves = net and net.architecture
    if net and isinstance(curves, Curves) and curves.members is None:
        terms, columns = _curve_terms(net.encoder, curves), ["coefficient", "slope"]
    elif net := linear_net(stack):
        terms, columns = _terms(net.encoder, net.architecture.linear_layer), ["coefficient"]
    else:
        raise ValueError(
            "scorecard needs a model that decides with a linear net of this package, or an "
            "additive one: hidden_layer_sizes=() and module='mlp' or 'curves', neither smoothed "
            "nor recalibrated."
        )
    keys, values = [key for key, _ in terms], np.array([points for _, points in terms])
    index = pd.MultiIndex.from_tuples(keys, names=["feature", "level"])
    if net.n_classes > 2:
        by_class = pd.MultiIndex.from_product([columns, net.labels])
        return pd.DataFrame(values, index, by_class if len(columns) > 1 else net.classes)
    if net.n_classes != 2:
        offset, factor = net.link.line
        values *= factor
        values[0, 0] += offset  # the intercept
        return pd.DataFrame(values, index, columns)
    second, result = net.labels[1], stack.decider.info.result
    label = second if result is None else result.pos_label
    sign = 1 if label == second else -1
    card = pd.DataFrame(sign * values + 0.0, index, columns)
    card.attrs = {"label": label, "cutoff": sign * float(net.cut) + 0.0}
    return card


def linear_net(stack: ModelStack) -> FittedNet | None:
    """The linear net that makes the model's decisions; None if there is none."""
    net = stack.deciding_net
    return net if net and net.incumbent is None and net.architecture.linear_layer else None


def _terms(encoder: ColumnEncoder, stem: Any) -> Terms:
    """Each term's feature and level, and its points for each output."""
    weight, bias, levels = (
        p.detach().cpu().double().numpy()
        for p in (stem.linear.weight, stem.linear.bias, stem.levels)
    )
    slopes = weight[:, : len(encoder.numeric)] / encoder.scale
    missing = slopes * encoder.median
    missing[:, encoder.flagged] += weight[:, len(encoder.numeric) :]
    terms: Terms = [(("(intercept)", ""), bias - slopes @ encoder.center)]
    for i, position in enumerate(encoder.numeric):
        name = encoder.names[position]
        terms += [((name, "(per unit)"), slopes[:, i]), ((name, "(missing)"), missing[:, i])]
    return terms + _level_terms(encoder, levels)


@torch.no_grad()
def _curve_terms(encoder: ColumnEncoder, curves: Curves) -> Terms:
    """Each term's feature and level, with its points and then its slopes for each output.

    A numeric column gives no points at its median.
    """
    stem, n_columns = curves.stem, len(encoder.numeric)
    levels = stem.levels.cpu().double().numpy()
    first_codes = encoder.first_codes.astype(np.int32)

    def scores(column: int, values: Floats) -> Floats:
        rows = np.tile(encoder.median, (len(values), 1))
        rows[:, column : column + 1] = values[:, None]
        table = EncodedTable(encoder, rows, np.tile(first_codes, (len(values), 1)))
        batch = table.batch(**tensor_options(stem))
        return stem(batch.numeric, batch.codes).cpu().double().numpy()

    typical = scores(n_columns, np.zeros(1))[0]
    flat = np.zeros_like(typical)
    terms: Terms = [(("(intercept)", ""), np.append(typical - levels[first_codes].sum(0), flat))]
    for column, position in enumerate(encoder.numeric):
        name, bends = encoder.names[position], curves.bends(encoder, column)
        found = scores(column, np.append(bends, np.nan)) - typical
        points, slopes = found[:-1], np.diff(found[:-1], axis=0) / np.diff(bends)[:, None]
        ranges = pd.IntervalIndex.from_breaks([-np.inf, *bends, np.inf], closed="left")
        rows = np.hstack([np.vstack([points[:1], points]), np.vstack([flat, slopes, flat])])
        terms += zip([(name, each) for each in ranges], rows, strict=True)
        terms.append(((name, "(missing)"), np.append(found[-1], flat)))
    return terms + _level_terms(encoder, np.hstack([levels, np.zeros_like(levels)]))


def _level_terms(encoder: ColumnEncoder, levels: Floats) -> Terms:
    terms: Terms = []
    blocks = np.split(levels, np.cumsum(encoder.level_counts))
    for position, known, block in zip(encoder.categorical, encoder.levels, blocks, strict=False):
        missing, other = (_unlike(known, label) for label in ("(missing)", "(other)"))
        labels = [missing if level is None else level for level in known] + [other]
        keys = [(encoder.names[position], label) for label in labels]
        terms += zip(keys, [*block[1 : len(labels)], block[0]], strict=True)
    return terms


def _unlike(levels: list[Any], label: str) -> str:
    return _unlike(levels, f"({label})") if label in levels else label
