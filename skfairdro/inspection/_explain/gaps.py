"""``gap_contributions``."""

from typing import Any

import pandas as pd
from numpy.typing import ArrayLike

from skfairdro._data.containers import check_aligned, count_rows
from skfairdro._models.boosters import as_estimator
from skfairdro._models.stack import ModelStack
from skfairdro._shapley.gaps import gap_values
from skfairdro._shapley.rows import score_method, two_classes
from skfairdro._utils.settings import cpu_by_default
from skfairdro._utils.types import Classifier
from skfairdro._utils.validation import check_sample_weight
from skfairdro.metrics._comparison import label_parts
from skfairdro.metrics._group_options import find_comparisons, group_arguments


@cpu_by_default()
def gap_contributions(
    model: Classifier,
    X: Any,
    *,
    sensitive_features: Any = None,
    control_features: Any = None,
    reference_group: Any = None,
    by_attribute: bool | None = None,
    missing_groups: str | None = None,
    min_group_size: int | None = None,
    sample_weight: ArrayLike | None = None,
    feature_groups: Any = None,
) -> pd.DataFrame:
    """Split the difference in mean score between each group and a reference group by column.

    A column's part is its Shapley value: its mean effect on the score when a row of the reference
    group is turned into a row of the other group, one column at a time. The score is as in
    :func:`contributions`, so a positive value counts towards ``classes_[1]``.

    Parameters
    ----------
    model : classifier
        Any fitted classifier of two classes that has ``decision_function`` or ``predict_proba``.
    X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
        The rows of all the groups. No labels are needed.
    sensitive_features : array-like of shape (n_samples,) or (n_samples, n_columns)
        Each row's group. By default the model's ``sensitive_columns``.
    control_features : array-like of shape (n_samples,) or (n_samples, n_columns), optional
        Each row's stratum. Groups are compared only within a stratum.
    reference_group : label, tuple or dict, optional
        The group with which the others are compared. A dict by sensitive column takes each column
        on its own. By default the model's, or else the largest group.
    by_attribute, missing_groups, min_group_size : optional
        As in :func:`~skfairdro.metrics.fairness_gap`. By default they follow the model.
    sample_weight : array-like of shape (n_samples,), optional
        The weight of each row in its group's mean.
    feature_groups : dict, optional
        Names for sets of columns that each count as one, as in :func:`contributions`.

    Returns
    -------
    DataFrame
        A row for each group but the reference, and the columns of ``X``. A row sums to the group's
        mean score less that of ``attrs["reference_group"]``. If attributes are taken one at a time,
        that is a dict, and the index has the levels ``attribute`` and ``group``. ``attrs["score"]``
        names the method that gave the scores, and ``attrs["label"]`` is ``classes_[1]``.

    See Also
    --------
    GapContributionsDisplay : The same as bars.
    skfairdro.model_selection.fairness_frontier : Refit without the columns that contribute most.

    Notes
    -----
    The model scores about a million mixed rows at most, or more for hundreds of groups. Up to that
    size every row takes part, and the values are exact for a score that is a sum of one term a
    column. Interactions, and the values for a larger table, are estimated by a fixed design.

    Examples
    --------
    >>> import pandas as pd
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> from skfairdro.inspection import gap_contributions
    >>> X = pd.DataFrame({"income": [20, 60, 60, 60, 20], "debt": [0, 9, 0, 9, 9]})
    >>> model = DecisionTreeClassifier().fit(X, X["income"] > 40)
    >>> gap_contributions(model, X, sensitive_features=[*"mmmff"]).round(2).loc["f"].to_dict()
    {'income': -0.17, 'debt': 0.0}
    """
    data, options = group_arguments(locals())
    model = as_estimator(model)
    method, stack = score_method(model), ModelStack.of(model)
    if sensitive_features is None:
        data = data._replace(sensitive_features=stack.sensitive_features(X))
    if not data.has_groups:
        raise ValueError("Pass each row's group as sensitive_features.")
    check_aligned(X=X, sample_weight=sample_weight, **data.given)
    weight = check_sample_weight(sample_weight, count_rows(X, "X"))
    comparisons = find_comparisons(data, stack, **options)
    tables = {}
    references: Any = {}
    for each, (table, labels) in zip(
        comparisons, gap_values(model, X, comparisons, weight, feature_groups), strict=True
    ):
        if labels:
            own = label_parts(labels[0])[len(each.controls) :]
            tables[each.name], references[each.name] = table, own if len(own) > 1 else own[0]
    if len(comparisons) > 1:
        names = [*comparisons[0].controls, "group"]
        result = pd.concat(
            {name: table.rename_axis(names) for name, table in tables.items()}, names=["attribute"]
        )
    else:
        (result,), (references,) = tables.values(), references.values()
    result.attrs = {"score": method, "label": two_classes(model)[1], "reference_group": references}
    return result
