"""
Lending: from a raw table to a signed report
============================================

A lender approves loans with a gradient boosting model, the *incumbent*. Its compliance team applies
the *four-fifths rule*: women must be approved at no less than 80% of the rate of men, and people
aged 62 or over at no less than 80% of the rate of younger people. If the incumbent breaks the rule,
the lender needs a fairer alternative, reasons for the people it declines, and a report to sign.

**The data is not about loans.** It is the 2018 census survey of workers in Colorado. An income
above $50,000 stands in for a loan that was repaid, so "approved" means "predicted to earn that".
"""

# %%
# The table and the incumbent
# ---------------------------
# The model reads four columns. Sex and age are kept in a separate table, to measure and enforce
# fairness. The census does not ask about experience, so we estimate it as the years since school.
# Each step gets rows of its own, so that no model is judged on rows that it has seen.

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator

from skfairdro import ConstrainedNNClassifier, audit
from skfairdro.datasets import load_acs_income
from skfairdro.inspection import FrontierDisplay, ReasonsDisplay, reason_codes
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
school = np.interp(census["SCHL"], [3, 15, 17, 20, 22, 24], [0, 12, 12, 14, 18, 21]).round()
X = pd.DataFrame(
    {
        "schooling": school,  # in years
        "experience": (census["AGEP"] - 6 - school).clip(lower=0),
        "weekly_hours": census["WKHP"],
        "occupation": occupation,
    }
)
groups = pd.DataFrame(
    {
        "sex": np.where(acs.sensitive["SEX"] == 1, "men", "women"),
        "age": np.where(census["AGEP"] >= 62, "62 and over", "under 62"),
    }
)
shuffled = np.random.default_rng(0).permutation(len(X))
past, train, new, test = np.split(shuffled, [6000, 14_000, 23_000])

incumbent = HistGradientBoostingClassifier(max_iter=40, random_state=0)
incumbent.fit(X.loc[past], y.loc[past])
print(X.loc[past].head(3))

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
# What would a fairer model cost?
# -------------------------------
# Given the incumbent as ``estimator``, ``ConstrainedNNClassifier`` learns a small correction to its
# scores. ``FrozenEstimator`` keeps the incumbent itself unchanged. The *frontier* cross-validates
# that correction under several bounds. It shows the larger of the gaps by sex and by age.

model = ConstrainedNNClassifier(estimator=FrozenEstimator(incumbent), random_state=0, **rule)
frontier = fairness_frontier(
    model,
    X.loc[train],
    y.loc[train],
    sensitive_features=groups.loc[train],
    bounds=[0.1, 0.15, 0.2],
    cv=2,
)
ax = FrontierDisplay(frontier).plot().ax_
ax.axvline(0.2, color="grey", linestyle="--")
ax.set_title("Models to the left of the dashed line keep the rule")
plt.show()

# %%
# Fit the chosen alternative
# --------------------------
# An audit can confirm the rule on a sample only if the gap is well below 0.2. A stricter bound
# costs little accuracy here, so we choose 0.15. With ``confidence=0.95``, ``fit`` also tests the
# model on new applicants, whose outcomes it does not need. If the test passes, the bounds hold for
# the population that those applicants came from, with 95% confidence.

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
# Give reasons to those declined
# ------------------------------
# A reason is a column that lowers the applicant's score, compared with the ``reference`` rows. Here
# those are approved applicants. The plot shows how much each column counts for the first person.

X_test = X.loc[test]
declined = X_test[model.predict(X_test) == 0].head(4)
approved = X.loc[train][model.predict(X.loc[train]) == 1].head(200)
print(declined.join(reason_codes(model, declined, reference=approved, top=2)).to_string())
ax = ReasonsDisplay.from_estimator(model, declined.head(1), reference=approved).ax_
ax.set_xlabel("Effect on the log-odds of approval")
plt.show()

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
    max_explained_rows=60,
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
# Limits
# ------
# - The guarantee covers applicants from the same population. It is lost if you move the cut-off,
#   recalibrate, or refit until the test passes: see the :doc:`pitfalls </pitfalls>`.
# - Equal approval rates are one meaning of fairness. The report also shows error rates by group,
#   which a correction can push apart.
# - The corrected model is not told sex or age when it decides, but both were used to train it, and
#   experience is a proxy for age. Whether that is allowed is a legal question.
#
# The full report
# ---------------

report
