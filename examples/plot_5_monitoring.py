"""
Monitoring: is the deployed model still fair?
=============================================

A model met its fairness bound when it was trained. That says nothing about applicants who change
later, or about a data feed that breaks. This example audits six months of decisions before any
outcome is known, sees in which months the alarms go off, and finds the column that is to blame.

**The months are simulated.** They are random batches of the 2018 census survey of workers in
Colorado, and the model predicts an income above $50,000. We plant two faults: from April, women
work fewer hours each month, and in June the column for schooling arrives empty.
"""

# %%
# The deployed model
# ------------------
# The policy is that the shares of men and of women who are selected may differ by at most 0.05.
# The model is trained under a stricter bound, to leave some room for the applicants to change.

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
month = pd.Series(np.resize(list(hours_lost), len(X_live)), X_live.index)
lost = month.map(hours_lost) * (sex_live == "women")
X_live = X_live.assign(
    hours=(X_live["hours"] - lost).clip(lower=1),
    schooling=X_live["schooling"].mask(month == "June"),
)

# %%
# One audit, by month
# -------------------
# ``bound`` is the policy, and ``reference`` holds the training rows to compare with. ``period`` may
# also be a date for each row. The intervals allow for the number of months and checks, so chance
# alone raises an alarm in at most 1 report of 20.

options = {"bound": 0.05, "reference": X, "pos_label": 1, "max_explained_rows": 0}
report = audit(model, X_live, sensitive_features=sex_live, period=month, **options)
print(report.alarms[["subject", "expected", "value", "value_low", "value_high"]].round(3))

gaps = report.periods.loc["demographic_parity"]
_, ax = plt.subplots(figsize=(7, 3.5), layout="constrained")
for name, row in gaps.iterrows():
    reach = [[row["value"] - row["value_low"]], [row["value_high"] - row["value"]]]
    ax.errorbar(name, row["value"], reach, fmt="o", capsize=4, color="C3" if row["alarm"] else "C0")
ax.axhline(0.05, color="black", linestyle="--", label="the policy's bound")
ax.set(ylabel="Gap between men and women", title="A red interval is clearly above the bound")
ax.legend(loc="upper left")
plt.show()

# %%
# ``report.to_html("monitoring.html")`` has this plot too, beside those of the selection rate and of
# the drift of the score. A month without an alarm may only have too few rows to show a fault.
#
# Which column changed?
# ---------------------
# ``report.drift`` gives each column's population stability index (PSI), which is 0 when the column
# is distributed as in the training rows. Above 0.25 is commonly taken to be a large shift. An audit
# of June alone points to the hours, and shows the broken feed.

june = month == "June"
print(audit(model, X_live[june], sensitive_features=sex_live[june], **options).drift.round(2))

# %%
# Limits
# ------
# - Without outcomes, an audit sees decisions but not errors. Pass ``y`` once the outcomes arrive,
#   and calibration is checked by month too.
# - Drift is measured one column at a time, over all the groups together. It suggests a cause, but
#   does not prove one.
# - If all that you keep is a log of decisions, pass ``y_pred`` in place of the model and its rows.
#   See :doc:`/guide/audit`.
