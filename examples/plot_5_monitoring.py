"""
Monitoring: is the deployed model still fair?
=============================================

A model met its fairness bound when it was trained. That says nothing about applicants who change
later, or about a data feed that breaks. This example audits each month's decisions before any
outcome is known, raises an alarm when the bound is broken, and finds the column that is to blame.

**The months are simulated.** They are random batches of the 2018 census survey of workers in
Colorado, and the model predicts an income above $50,000. We plant two faults: from April, women
work fewer hours each month, and in June the column for schooling arrives empty.
"""

# %%
# The deployed model
# ------------------
# The policy is that the shares of men and of women who are selected may differ by at most 0.05.
# The model is trained under a stricter bound, to leave some room for the applicants to change.

import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from skfairdro import ConstrainedNNClassifier, audit
from skfairdro.datasets import load_acs_income

acs = load_acs_income("CO")
names = {"AGEP": "age", "SCHL": "schooling", "WKHP": "hours", "COW": "sector"}
people = acs.data[list(names)].rename(columns=names)
sex = acs.sensitive["SEX"].map({1: "men", 2: "women"}).rename("sex")
X, X_live, y, _, sex, sex_live = train_test_split(
    people, acs.target, sex, train_size=7000, random_state=0
)
model = ConstrainedNNClassifier(bound=0.025, random_state=0).fit(X, y, sensitive_features=sex)
print(f"Bound met: {model.feasible_}. Gap on the training rows: {model.gap_:.3f}")

# %%
# Six months of applicants
# ------------------------

hours_lost = {"January": 0, "February": 0, "March": 0, "April": 2, "May": 5, "June": 8}
batches = np.array_split(X_live.index, len(hours_lost))
months = {}
for (month, lost), rows in zip(hours_lost.items(), batches, strict=True):
    batch = X_live.loc[rows]
    hours = batch["hours"] - lost * (sex_live[rows] == "women")
    months[month] = batch.assign(hours=hours.clip(lower=1))
months["June"]["schooling"] = np.nan

# %%
# Audit each month
# ----------------
# ``bound`` is the policy, and ``reference`` holds the training rows to compare the columns with.
# Six audits are six chances of a false alarm, so we divide the usual 5% among them.

reports = {}
for month, batch in months.items():
    with warnings.catch_warnings(record=True) as caught:
        reports[month] = audit(
            model,
            batch,
            sensitive_features=sex_live[batch.index],
            bound=0.05,
            reference=X,
            confidence=1 - 0.05 / len(months),
            max_explained_rows=0,  # skip the reasons for refusals
            title=f"Monitoring: {month}",
        )
    for warning in caught:
        print(f"Warning in {month}: {warning.message}\n")

verdicts = pd.DataFrame({month: report.verdicts.iloc[0] for month, report in reports.items()})
verdicts = verdicts.T[["gap", "gap_low", "gap_high", "verdict"]].infer_objects()
print(verdicts.round(3))

_, ax = plt.subplots(figsize=(7, 3.5), layout="constrained")
colours = {"pass": "C2", "inconclusive": "grey", "fail": "C3"}
for place, row in enumerate(verdicts.to_dict("records")):
    reach = [[row["gap"] - row["gap_low"]], [row["gap_high"] - row["gap"]]]
    ax.errorbar(place, row["gap"], reach, fmt="o", capsize=4, color=colours[row["verdict"]])
ax.set_xticks(range(len(verdicts)), verdicts.index)
ax.axhline(0.05, color="black", linestyle="--", label="the policy's bound")
ax.set(ylabel="Gap between men and women", title="A red interval is wholly above the bound")
ax.legend(loc="upper left")
plt.show()

# %%
# The verdict is "fail" only when the whole confidence interval is above the bound, so use that as
# the alarm. "Inconclusive" means that one month has too few rows to tell. To settle it, audit
# several months together.
#
# Which column changed?
# ---------------------
# ``report.drift`` gives each column's population stability index (PSI), which is 0 when the column
# is distributed as in the training rows. Above 0.25 is commonly taken to be a large shift.

print(pd.DataFrame({month: report.drift["psi"] for month, report in reports.items()}).round(2))

# %%
# The index points to the hours from April on. The table for June also shows the broken feed. The
# model warned about it above, but it accepts missing values, and so it went on predicting.

print(reports["June"].drift.round(2))

# %%
# Limits
# ------
# - Without outcomes, an audit sees decisions but not errors. Pass ``y`` once the outcomes arrive.
# - Drift is measured one column at a time, over all the groups together. It suggests a cause, but
#   does not prove one.
# - If all that you keep is a log of decisions, pass ``y_pred`` in place of the model and its rows.
#   See :doc:`/guide/audit`.
