"""The coefficients of a linear model, in raw units and level names."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from skfairdro._data.encoder import ColumnEncoder
from skfairdro._models.info import Role
from skfairdro._models.net import FittedNet
from skfairdro._models.stack import ModelStack
from skfairdro._utils.types import Model


def scorecard(model: Model) -> pd.DataFrame:
    """The points that a linear model gives for each unit of a number and for each level.

    A row's score is the intercept, plus each numeric value times its coefficient, plus the
    coefficient of each of its levels. For two classes the score is the log-odds of ``pos_label_``
    (or of ``classes_[1]``), and that class is predicted when it is above ``attrs["cutoff"]``.

    Parameters
    ----------
    model : estimator
        A fitted estimator of this package with ``hidden_layer_sizes=()``. At the end of a
        Pipeline, the units are those of the columns that reach it.

    Returns
    -------
    DataFrame
        Indexed by ``feature`` and ``level``, with the column ``coefficient``; for more than two
        classes, a column for each. The level of a numeric column is ``"(per unit)"``.
        ``"(missing)"`` gives the points of a missing value, and ``"(other)"`` those of a rare or
        unseen level.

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
    stack = ModelStack.of(model)
    if (net := linear_net(stack)) is None:
        raise ValueError(
            "scorecard needs a model that decides with a linear net of this package: "
            "hidden_layer_sizes=() and module='mlp', neither smoothed nor recalibrated."
        )
    terms = _terms(net.encoder, net.architecture.linear_layer)
    keys, values = [key for key, _ in terms], np.array([points for _, points in terms])
    index = pd.MultiIndex.from_tuples(keys, names=["feature", "level"])
    if net.n_classes != 2:
        return pd.DataFrame(values, index, ["coefficient"] if net.classes is None else net.classes)
    second, result = net.labels[1], stack.decider.info.result
    label = second if result is None else result.pos_label
    sign = 1 if label == second else -1
    card = pd.DataFrame(sign * values + 0.0, index, ["coefficient"])
    card.attrs = {"label": label, "cutoff": sign * float(net.cut) + 0.0}
    return card


def linear_net(stack: ModelStack) -> FittedNet | None:
    """The linear net that makes the model's decisions; None if there is none."""
    net, role = stack.decider.info.net, stack.decider.info.role
    return net if net and net.architecture.linear_layer and role is not Role.SMOOTHING else None


def _terms(encoder: ColumnEncoder, stem: Any) -> list[tuple[tuple, np.ndarray]]:
    """Each term's feature and level, and its points for each output."""
    weight, bias, levels = (
        p.detach().cpu().double().numpy()
        for p in (stem.linear.weight, stem.linear.bias, stem.levels)
    )
    slopes = weight[:, : len(encoder.numeric)] / encoder.scale
    missing = slopes * encoder.median
    missing[:, encoder.flagged] += weight[:, len(encoder.numeric) :]
    terms: list[tuple[tuple, np.ndarray]] = [(("(intercept)", ""), bias - slopes @ encoder.center)]
    for i, position in enumerate(encoder.numeric):
        name = encoder.names[position]
        terms += [((name, "(per unit)"), slopes[:, i]), ((name, "(missing)"), missing[:, i])]
    blocks = np.split(levels, np.cumsum(encoder.level_counts))
    for position, known, block in zip(encoder.categorical, encoder.levels, blocks, strict=False):
        labels = ["(missing)" if level is None else level for level in known] + ["(other)"]
        keys = [(encoder.names[position], label) for label in labels]
        terms += zip(keys, np.roll(block, -1, axis=0), strict=True)
    return terms
