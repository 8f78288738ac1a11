"""
Lending: from a raw table to production
=======================================

A lender approves loans with a gradient boosting model, the *incumbent*. Its compliance team applies
the *four-fifths rule*: women must be approved at no less than 80% of the rate of men, and people
aged 62 or over at no less than 80% of the rate of younger people. If the incumbent breaks the rule,
the lender must search for a fairer alternative. The one that it chooses then needs notices for the
people it declines, a report to sign, and a file for production.

**The data is not about loans.** It is the 2018 census survey of workers in Colorado. An income
above $50,000 stands in for a loan that was repaid, so "approved" means "predicted to earn that".
"""

# %%
# The table and the incumbent
# ---------------------------
# The model reads five columns. Sex and age are kept in a separate table, to measure and enforce
# fairness. The census does not ask about experience, so we estimate it as the years since school.
# The incumbent is *monotone*: more schooling or more hours never lower an applicant's score.

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from onnxruntime import InferenceSession
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator

from skfairdro import ConstrainedNNClassifier, WDROBoundEstimator, audit, to_onnx
from skfairdro.datasets import load_acs_income
from skfairdro.export import onnx_inputs
from skfairdro.inspection import (
    FrontierDisplay,
    GapContributionsDisplay,
    ReasonsDisplay,
    reason_codes,
)
from skfairdro.metrics import fairness_gap
from skfairdro.model_selection import fairness_frontier

acs = load_acs_income("CO")
census, y = acs.data, acs.target
occupation = pd.cut(
    census["OCCP"].astype(int),  # hundreds of census codes, merged into broad kinds of work
    bins=[0, 999, 1999, 2999, 3599, 4699, 4999, 5999, 9999],
    labels=[
        "business",
        "science",
        "teaching, law, arts",
        "health",
        "services",
        "sales",
        "office",
        "manual",
    ],
)
employer = pd.cut(census["COW"].astype(int), [0, 2, 5, 9], labels=["private", "public", "self"])
school = np.interp(census["SCHL"], [3, 15, 17, 20, 22, 24], [0, 12, 12, 14, 18, 21]).round()
X = pd.DataFrame(
    {
        "schooling": school.astype(int),  # in years
        "experience": (census["AGEP"] - 6 - school).clip(lower=0),
        "weekly_hours": census["WKHP"],
        "occupation": occupation,
        "employer": employer,
    }
)
groups = pd.DataFrame(
    {
        "sex": np.where(acs.sensitive["SEX"] == 1, "men", "women"),
        "age": np.where(census["AGEP"] >= 62, "62 and over", "under 62"),
    }
)
shuffled = np.random.default_rng(0).permutation(len(X))
train, new, test = np.split(shuffled[:23_000], [6000, 15_000])

rising = {"schooling": 1, "weekly_hours": 1}
incumbent = HistGradientBoostingClassifier(
    max_iter=20, learning_rate=0.25, max_leaf_nodes=12, monotonic_cst=rising, random_state=0
)
incumbent.fit(X.loc[train], y.loc[train])
print(X.loc[train].head(3))

# %%
# Does it keep the four-fifths rule?
# ----------------------------------
# The rule's criterion is called ``"disparate_impact"``. Its *gap* is 1 minus the ratio of the two
# approval rates, so the rule allows a gap of 0.2. The reference groups say which way to compare.

rule = {
    "constraint": "disparate_impact",
    "reference_group": {"sex": "men", "age": "under 62"},
    "pos_label": 1,  # the favourable decision
}
decisions = incumbent.predict(X.loc[train])
gaps = fairness_gap(None, decisions, sensitive_features=groups.loc[train], **rule)
print(gaps.round(2))

# %%
# The gap for women is above 0.2, so the incumbent breaks the rule. Older applicants pass. Only
# being worse off counts, so a group that is approved more often has a gap of 0.
#
# Which columns make the gap?
# ---------------------------
# The difference between the mean scores of women and men can be split by column.

sample = train[:2000]
GapContributionsDisplay.from_estimator(
    incumbent, X.loc[sample], sensitive_features=groups["sex"][sample], reference_group="men"
)
plt.show()

# %%
# Search for a fairer alternative
# -------------------------------
# The *frontier* cross-validates two kinds of remedy. Given the incumbent as ``estimator``,
# ``ConstrainedNNClassifier`` learns a small correction to its scores, which keeps its monotone
# constraints. ``drop=3`` also refits the incumbent without each of the three columns that add most
# to the gap, at its own approval rate. The gap is the larger of those by sex and by age.


def profit(model, X, y):
    """The mean for each applicant, if a loan earns 1 when it is repaid and otherwise loses 1."""
    return np.mean(model.predict(X) * np.where(y == 1, 1, -1))


quick = {"cv": 2, "max_epochs": 5, "hidden_layer_sizes": (16,)}  # to keep the example short
model = ConstrainedNNClassifier(estimator=incumbent, random_state=0, **rule, **quick)
frontier = fairness_frontier(
    model,
    X.loc[train],
    y.loc[train],
    sensitive_features=groups.loc[train],
    bounds=[0.1, 0.15],
    drop=3,
    scoring={"profit": profit},
    cv=2,
)
shown = ["bound", "dropped", "gap", "profit", "changed", "outcome_in", "outcome_out"]
print(frontier[shown].round(3))
ax = FrontierDisplay(frontier).plot().ax_
ax.axvline(0.2, color="grey", linestyle="--")
ax.set_title("Models to the left of the dashed line keep the rule")
plt.show()

# %%
# ``changed`` is the share of the incumbent's decisions that differ. ``outcome_in`` and
# ``outcome_out`` are the shares that repay among those who gain a loan and those who lose one.
#
# Fit the chosen alternative
# --------------------------
# Here the correction keeps the rule at the least cost. Had a dropped column done better,
# ``refit_without(model, X, y, column)`` would give that model. An audit can confirm the rule on a
# sample only if the gap is well below 0.2, so the bound is 0.15. With ``confidence=0.95``, ``fit``
# also tests the model on new applicants, whose outcomes it does not need. If the test passes, the
# bounds hold for the population that those applicants came from, with 95% confidence.

model.set_params(bound={"sex": 0.15, "age": 0.15}, confidence=0.95)
model.fit(
    X.loc[train],
    y.loc[train],
    sensitive_features=groups.loc[train],
    X_val=X.loc[new],
    sensitive_features_val=groups.loc[new],
)
print("Test passed:", model.feasible_)

# %%
# Notices for those declined
# --------------------------
# A reason is a column that lowers the applicant's score, compared with the ``reference`` rows. Here
# those are approved applicants. ``feature_groups`` makes one reason of columns that belong
# together. The plot shows how much each counts for the first person.

X_test = X.loc[test]
declined = X_test[model.predict(X_test) == 0].head(3)
approved = X.loc[train][model.predict(X.loc[train]) == 1].head(100)
work = {"kind of work": ["occupation", "employer"]}
reasons = reason_codes(model, declined, reference=approved, top=2, feature_groups=work)
print(declined.join(reasons).to_string())
display = ReasonsDisplay.from_estimator(
    model, declined.head(1), reference=approved, feature_groups=work
)
display.ax_.set_xlabel("Effect on the log-odds of approval")
plt.show()

# %%
# A notice can also say what would get the loan. Here an applicant can only add schooling or hours,
# and one more year counts as much as five more hours. ``decision_radius`` finds the cheapest such
# change, and proves that none is cheaper or that none exists.

advice = WDROBoundEstimator(
    FrozenEstimator(model),
    feature_scale={"schooling": 1, "weekly_hours": 5},
    feature_direction=rising,
    feature_range={"schooling": (0, 21), "weekly_hours": (1, 60)},
    norm=1,
    radius=0,
)
advice.fit(X_test.head(8), y.loc[test].head(8))
print(advice.decision_radius(declined)[["change", "status"]].to_string())

# %%
# The report to sign
# ------------------
# ``audit`` judges the model against the rule on the rows that no step has used, and compares it
# with the incumbent. The verdict is "pass" only if the whole confidence interval keeps the rule.
#
# The baseline decides by its own ``predict``, which here approves above a probability of 0.5. If
# you deploy another cut-off, such as 0.7, give the model ``threshold=0.7`` and pass
# ``FixedThresholdClassifier(FrozenEstimator(incumbent), threshold=0.7).fit(X, y)`` as ``baseline``.
# The decisions that were really made will also do, but cannot be matched in approval rate.

report = audit(
    model,
    X_test,
    y.loc[test],
    sensitive_features=groups.loc[test],
    bound=0.2,
    baseline=incumbent,
    reference=X.loc[train],
    max_explained_rows=40,
    feature_groups=work,
    title="Loan approvals: the corrected model",
    label_names={0: "declined", 1: "approved"},
)
verdicts = report.verdicts.droplevel("criterion")
print(verdicts[["protected", "ratio", "gap", "gap_high", "bound", "verdict"]].round(2))

# %%
# The incumbent is judged by the same rule, first with its cut-off moved to the model's approval
# rate, and then at its own cut-off. Its ratio for women is again below 0.8. The verdict is "fail"
# only if the whole interval is below 0.8 too, and so near the limit that takes many rows.

before = report.baseline_verdicts.droplevel("criterion")
print(before[["protected", "ratio", "gap", "gap_high", "bound", "verdict"]].round(2))

# %%
# ``gap_high`` is the upper end of the gap's interval. ``report.to_html("audit.html")`` saves the
# report as one file, which is shown at the end of this page.
#
# One file for production
# -----------------------
# The ONNX file holds the incumbent and its correction, and runs without Python. A fair score is not
# a risk, so the file also gives the incumbent's own probabilities as ``risk``, for pricing.

with tempfile.TemporaryDirectory() as folder:
    to_onnx(model, Path(folder, "loans.onnx"))
    session = InferenceSession(Path(folder, "loans.onnx"))
label, risk = session.run(["label", "risk"], onnx_inputs(session, X_test))
print("Same decisions:", (label == model.predict(X_test)).all())
print("Same risk:", np.allclose(risk, incumbent.predict_proba(X_test)))

# %%
# Limits
# ------
# - The guarantee covers applicants from the same population. It is lost if you move the cut-off,
#   recalibrate, or refit until the test passes: see the :doc:`guarantees </guarantees>`.
# - Equal approval rates are one meaning of fairness. The report also shows error rates by group,
#   which a correction can push apart.
# - The corrected model is not told sex or age when it decides, but both were used to train it, and
#   experience is a proxy for age. Whether that is allowed is a legal question.
#
# The full report
# ---------------

report
