"""The options that cannot be combined: why not, and what to do. The manual names each pair."""

from typing import NoReturn

_EITHER = "Leave one of them out."
_ACROSS_COLUMNS = f"its subgroups cut across the columns, and are all compared alike. {_EITHER}"
_FOLDS = (
    "unless it is frozen, its folds need all the rows at once. Fit the estimator on other rows, "
    "and pass it as a FrozenEstimator."
)
_ALL_PAIRS = "it compares every group with every other. Use solver='auto'."
_ADVERSARIAL = "Use training='adversarial'."

REFUSALS: dict[str, dict[str, str]] = {
    "confidence": {
        "sample_weight": f"its limits need unweighted rows, or rows of equal weight. {_EITHER}",
        "warm_start=True": f"an earlier fit may have seen the rows that are held out. {_EITHER}",
        "partial_fit": "a test repeated on every chunk would pass by chance. Use fit.",
        "enforce_bound": f"the repaired net would not be the one that was tested. {_EITHER}",
        "sensitive_proba": f"an estimate from probabilities does not bound the true gap. {_EITHER}",
        "constraint=None": "there is no bound to certify. Set confidence=None.",
        "bound=0": "no sample can show that two rates are exactly equal. Loosen bound.",
        "this constraint": "its limits cover only shares of rows. Choose another constraint.",
        "a regressor": "its limits cover only shares of rows, and no loss. Leave it out.",
        "a frozen estimator without X_val": (
            "the estimator may have seen any row of X. Pass as X_val rows that it never saw, in "
            "its fit or its tuning."
        ),
        "groups and X_val together": (
            "the people of X_val are not known, so it may repeat them or share them with X. Pass "
            "all the rows as X, or leave groups out and give X_val one row for each new person."
        ),
        "a budget that groups share": (
            "no finite-sample term is derived for such a gap. Set per_group=True, or "
            "constraint=None."
        ),
        "a rate within a label, among more than two classes": (
            "no finite-sample term is derived for such a gap under a shift. Use "
            "'demographic_parity' or 'error_parity', or leave confidence out."
        ),
    },
    "estimator": {
        "class_weight": "the net follows its scores, not the labels. Set it on the estimator.",
        "your own module": (
            "a correction has to start at zero. To correct your module's scores, pass "
            "estimator=ConstrainedNNClassifier(constraint=None, module=...), or the regressor."
        ),
        "warm_start=True": _FOLDS,
        "partial_fit": _FOLDS,
    },
    "sensitive_columns": {
        "sensitive_features": "the groups are given twice. Use one of the two.",
    },
    "subgroup_depth": {
        "sensitive_proba": _ACROSS_COLUMNS,
        "control_features": _ACROSS_COLUMNS,
        "one attribute at a time": _ACROSS_COLUMNS,
        "reference_group": _ACROSS_COLUMNS,
        "per_group=True": (
            "subgroups overlap, and so cannot each have a budget. Pass one sensitive column at a "
            "time, or per_group=False."
        ),
        "another mix of people": (
            "the worst gap is not exact for groups that overlap. Pass by_attribute=True, or "
            "constraint=None for the error alone."
        ),
    },
    "sensitive_proba": {
        "sensitive_features or sensitive_columns": f"the groups are given twice. {_EITHER}",
        "control_features": f"its estimates are over all the rows. {_EITHER}",
        "one attribute at a time": (
            "its columns are the groups of one attribute. Pass no dict as bound or "
            "reference_group, and no by_attribute."
        ),
        "this constraint": (
            "an estimate needs a mean over all rows, or over those of one of two labels. Choose "
            "another constraint."
        ),
    },
    "reference_group": {
        "this constraint": (
            "neither direction is the worse one for a group. Leave it out, or choose another "
            "constraint."
        ),
    },
    "by_attribute=False": {
        "a dict in reference_group": (
            "the first crosses the sensitive columns, and the second takes them one at a time. "
            "Name one crossed group, as a tuple."
        ),
    },
    "a named solver": {
        "reference_group": _ALL_PAIRS,
        "control_features": _ALL_PAIRS,
        "sensitive_proba": _ALL_PAIRS,
        "learning_rate": "it takes plain steps of its own. Set their size instead.",
        "optimizer": "it takes plain steps of its own. Leave it out, or use solver='pbm'.",
        "a callback that acts on steps": (
            "this one assigns the weights itself. Take its steps with problem.descend."
        ),
    },
    "optimizer": {
        "a line search": (
            "the objective changes with each batch, its noise and its multipliers. Use an "
            "optimizer whose step needs no closure."
        ),
    },
    "learning_rate": {"optimizer__lr": "both set the rate. Set only one."},
    "weight_decay": {
        "another optimizer": "it is the decay of AdamW. Set optimizer__weight_decay instead.",
        "optimizer__weight_decay": "both set the decay. Set only one.",
    },
    "callbacks": {
        "weights from another fit": (
            "they may have learnt the rows that this fit leaves out. Use checkpoint or warm_start."
        ),
        "f_pickle": "the loop that it would save cannot predict. Pickle the fitted estimator.",
        "use_caching=False": "only the logits of the epoch can be scored. Leave it at True.",
    },
    "checkpoint": {
        "Checkpoint(load_best=True)": (
            "a resumed fit would forget its best epoch. Use EarlyStopping(load_best=True)."
        ),
    },
    "partial_fit": {
        "a callback that picks an epoch": (
            "each call is one epoch, on other rows. Leave it out, and end your own loop when a "
            "score on held-out rows stops improving."
        ),
        "a scheduler that steps by batch": (
            "it would start again with each chunk. Use step_every='epoch', for one step a chunk."
        ),
    },
    "InputShapeSetter": {
        "a module that is no class": "only a class is built for the table. Leave it out.",
    },
    "threshold": {"selection_rate": "both set the cut-off. Set only one."},
    "class_weight='balanced'": {
        "partial_fit": "it needs all the labels at once. Pass a dict of weights.",
    },
    "monotonic_cst": {
        "this module": "only curves can keep a sign. Use module='curves'.",
        "more than two classes": "a sign says which of two classes a column favours. Leave it out.",
    },
    "a monotone estimator": {
        "this module": (
            "only curves can keep its signs. Use module='curves', or drop them with "
            "monotonic_cst={}."
        ),
    },
    "feature_direction": {
        "a categorical column": (
            "levels have no order. Code them as numbers in their order, or leave the column out."
        ),
        "a column that is held fixed": (
            "it moves neither way. Leave it out, or if the model reads it, give it a unit in "
            "feature_scale."
        ),
    },
    "training='lipschitz'": {
        "feature_direction": f"the penalty counts moves both ways. {_ADVERSARIAL}",
        "category_cost": f"slopes say nothing of a change of level. {_ADVERSARIAL}",
    },
    "training='gradient'": {
        "feature_direction": f"the penalty counts moves both ways. {_ADVERSARIAL}",
        "category_cost": f"slopes say nothing of a change of level. {_ADVERSARIAL}",
        "a curves net": f"a gradient says little of a move past the next knot. {_ADVERSARIAL}",
    },
    "a finite label_cost": {
        "this constraint": (
            "it depends on the labels, which may then change. Use 'demographic_parity', or set "
            "label_cost=inf."
        ),
    },
    "drop": {
        "a frozen incumbent": (
            "it cannot be refitted without a column. Pass an unfitted copy of it as baseline."
        ),
        "sensitive_proba": f"columns are ranked by the rows of known groups. {_EITHER}",
        "more than two classes": "columns are ranked by one score. Leave it out.",
    },
    "params": {
        "a correction inside a Pipeline": (
            "the rows in params would not pass its steps. Move the steps into a Pipeline with the "
            "incumbent, and pass that as the correction's estimator."
        ),
    },
    "smoothing": {
        "this constraint": (
            "it compares probabilities, and the bound of a smoothed classifier is kept on its "
            "votes. Use a criterion on decisions, such as 'demographic_parity' or 'error_parity'."
        ),
    },
}
"""For each option, what it is refused with, and then the reason and the advice."""


def refuse(option: str, other: str, found: str | None = None) -> NoReturn:
    """Raise the error of one row of ``REFUSALS``. ``found`` names the value that ``other`` has."""
    which = "" if found is None else f" ({found})"
    raise ValueError(f"{option} cannot be combined with {other}{which}: {REFUSALS[option][other]}")
