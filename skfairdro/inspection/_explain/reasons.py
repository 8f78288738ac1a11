"""``contributions`` and ``reason_codes``."""

from typing import Any

import numpy as np
import pandas as pd

from skfairdro._models.boosters import as_estimator
from skfairdro._models.stack import ModelStack
from skfairdro._shapley.rows import explain, two_classes
from skfairdro._shapley.walks import shapley_values
from skfairdro._utils import limits
from skfairdro._utils.settings import cpu_by_default
from skfairdro._utils.types import Classifier
from skfairdro._utils.validation import integer
from skfairdro.inspection._explain.dummies import reason_names
from skfairdro.metrics._favourable import find_positive, unknown_favourable


@cpu_by_default()
def contributions(
    model: Classifier, X: Any, *, reference: Any, feature_groups: Any = None
) -> pd.DataFrame:
    """How much each column moves each row's score away from the mean score of ``reference``.

    These are interventional Shapley values: a column's mean effect on the score when a reference
    row is turned into the explained row one column at a time, over all orders and all reference
    rows. The score is ``decision_function`` or, for a model that has none, the probability of
    ``classes_[1]``. Either way a positive value counts towards ``classes_[1]``.

    Parameters
    ----------
    model : classifier
        Any fitted classifier of two classes that has ``decision_function`` or ``predict_proba``.
        For a Pipeline the columns are those that enter it.
    X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
        The rows to explain.
    reference : DataFrame, array or sparse matrix of shape (n_reference, n_features)
        The rows to compare with, such as the training rows, in the same kind of table as ``X``.
    feature_groups : dict, optional
        Names for sets of columns, such as ``{"Payment history": ["late_30", "late_90"]}`` or the
        columns that ``get_dummies`` made of one. The columns of a group change together, and count
        as one column of that name. Other columns stay on their own.

    Returns
    -------
    DataFrame of shape (n_samples, n_features)
        With the index and columns of ``X``. A row sums to its score less the mean score of all of
        ``reference``, which is ``attrs["base_value"]``. ``attrs["score"]`` names the method that
        gave the scores. A column that the model does not read gets exactly 0.

    See Also
    --------
    reason_codes : The columns that count most against the favourable class.
    ReasonsDisplay : One row's reasons as bars.

    Notes
    -----
    The values are exact if ``n_reference * 2**n_features`` is at most 32,768, where a group counts
    as one feature, or if the score is a sum of one term a column. Otherwise they are estimated by a
    fixed design, whose error the :doc:`guide </guide/reasons>` states. A row's values repeat, and
    do not depend on the other rows of ``X``.

    Examples
    --------
    >>> import pandas as pd
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> from skfairdro.inspection import contributions
    >>> X = pd.DataFrame({"income": [20, 20, 60, 60], "debt": [0, 9, 0, 9]})
    >>> model = DecisionTreeClassifier().fit(X, [0, 0, 1, 0])
    >>> contributions(model, X[2:], reference=X)
       income   debt
    2   0.375  0.375
    3   0.125 -0.375
    """
    model = as_estimator(model)
    return explain(model, ModelStack.of(model), X, reference, shapley_values, feature_groups)


def reason_codes(
    model: Classifier,
    X: Any,
    *,
    reference: Any,
    top: int = 4,
    pos_label: Any = None,
    feature_groups: Any = None,
) -> pd.DataFrame:
    """For each row, the columns that count most against the favourable class.

    They are ranked by their :func:`contributions`. A column that counts in favour, or not at all,
    is never a reason. Every row gets its reasons, whatever the model decides for it.

    Parameters
    ----------
    model : classifier
        Any fitted classifier of two classes that has ``decision_function`` or ``predict_proba``.
    X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
        The rows to explain.
    reference : DataFrame, array or sparse matrix of shape (n_reference, n_features)
        The rows to compare with, such as the approved applicants.
    top : int, default=4
        The most reasons for a row.
    pos_label : label, optional
        The favourable class. It is needed, unless the model is one of this package's that was
        given a ``pos_label``.
    feature_groups : dict, optional
        As in :func:`contributions`. A group is one reason, under its own name.

    Returns
    -------
    DataFrame of shape (n_samples, top)
        With the index of ``X``, and the columns ``reason_1`` and on, the strongest first. A cell
        holds a column's name (for an array, its position), or None if the row has no more reasons.
        A flag such as those of ``get_dummies``, which is boolean or holds 0 and 1 under a name with
        an underscore, reads ``"not job_nurse"`` in a row where it is off.

    See Also
    --------
    contributions : The values behind the ranking.
    ReasonsDisplay : One row's reasons as bars.

    Examples
    --------
    >>> import pandas as pd
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> from skfairdro.inspection import reason_codes
    >>> X = pd.DataFrame({"income": [20, 20, 60, 60], "debt": [0, 9, 0, 9]})
    >>> model = DecisionTreeClassifier().fit(X, ["no", "no", "yes", "no"])
    >>> reason_codes(model, X[2:], reference=X, top=2, pos_label="yes")
      reason_1 reason_2
    2     None     None
    3     debt     None
    """
    integer(1).check("top", top)
    limits.EXPLAINED_COLUMNS.check(top, "top")
    _, sign = favourable_class(model, pos_label)
    table = contributions(model, X, reference=reference, feature_groups=feature_groups)
    values = sign * table.to_numpy()
    worst = np.argsort(values, axis=1, kind="stable")[:, :top]
    chosen = np.where(np.take_along_axis(values, worst, axis=1) < 0, worst, -1)
    reasons = np.full((len(table), top), None)
    reasons[:, : worst.shape[1]] = reason_names(chosen, X, reference, feature_groups)
    return pd.DataFrame(reasons, table.index, [f"reason_{k + 1}" for k in range(top)], dtype=object)


def favourable_class(model: Classifier, pos_label: Any) -> tuple[Any, int]:
    """The favourable label, and the sign that makes a contribution count towards it."""
    labels, request = (
        two_classes(as_estimator(model)),
        ModelStack.of(model).request.overridden(pos_label=pos_label),
    )
    if request.pos_label is None:
        raise unknown_favourable("What counts against an applicant", labels)
    second = find_positive(labels, request.pos_label, []) == 1
    return labels[second], 1 if second else -1
