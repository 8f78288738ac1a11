"""
Pay offers: a regression model with a limit on the pay gap
==========================================================

An employer suggests a salary for each job candidate with a regression model that was trained on
past salaries. Women were paid less in the past. The model never sees sex, but it learns the gap
anyway, through occupation and working hours. The employer wants the mean offers to men and to women
to differ by no more than $2,000, and wants to know what that costs.

**The people are real, and the salaries are simulated.** The rows come from the 2018 census survey
of workers in Colorado. That table only says whether an income is above $50,000, so we draw an
amount at random on the correct side of that line.
"""

# %%
# The table
# ---------
# Salaries are in thousands of dollars. Categorical columns need no encoding.

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.metrics import mean_absolute_error
from sklearn.model_selection import train_test_split

from skfairdro import ConstrainedNNRegressor
from skfairdro.datasets import load_acs_income
from skfairdro.metrics import group_rates

acs = load_acs_income("CO")
names = {"SCHL": "schooling", "WKHP": "weekly_hours", "OCCP": "occupation", "COW": "sector"}
people = acs.data[list(names)].rename(columns=names)
rng, n = np.random.default_rng(0), len(people)
salary = np.where(acs.target == 1, 50 + rng.gamma(2, 15, n), 50 * rng.beta(3, 2, n))
sex = acs.sensitive["SEX"].map({1: "men", 2: "women"}).rename("sex")
X, X_test, y, y_test, sex, sex_test = train_test_split(
    people, salary, sex, train_size=12_000, random_state=0
)

# %%
# Fit without and with a bound
# ----------------------------
# ``"mean_parity"`` compares the groups' mean predictions. The bound is in the units of the target,
# so 2 means $2,000. If ``feasible_`` is True, the gap on the training rows is within the bound. The
# fit aims inside it, because new candidates will differ by chance.

usual = ConstrainedNNRegressor(constraint=None, random_state=0).fit(X, y)
fair = ConstrainedNNRegressor(constraint="mean_parity", bound=2, random_state=0)
fair.fit(X, y, sensitive_features=sex)
print(f"Bound met: {fair.feasible_}. Gap on the training rows: ${1000 * fair.gap_:,.0f}")
print(f"Estimated gap for new candidates: ${1000 * fair.cross_fitted_gap_:,.0f}")

# %%
# What changes for new candidates?
# --------------------------------
# We compare the two models' offers on the test rows, also in thousands of dollars.

offers = {"No bound": usual.predict(X_test), "Bound of $2,000": fair.predict(X_test)}
summary = {}
for name, offer in offers.items():
    means = pd.Series(offer).groupby(sex_test.to_numpy()).mean()
    summary[name] = {
        "mean offer to men": means["men"],
        "mean offer to women": means["women"],
        "gap": means["men"] - means["women"],
        "mean absolute error": mean_absolute_error(y_test, offer),
    }
print(pd.DataFrame(summary).round(1))

_, axes = plt.subplots(1, 2, figsize=(8, 3.2), sharex=True, sharey=True, layout="constrained")
for ax, (name, offer) in zip(axes, offers.items(), strict=True):
    for group, colour in [("men", "C0"), ("women", "C1")]:
        own = offer[sex_test == group]
        ax.hist(own, np.arange(10, 100, 4), density=True, color=colour, alpha=0.5, label=group)
        ax.axvline(own.mean(), color=colour, linestyle="--")
    ax.set(title=name, xlabel="Offer, in thousands of dollars", yticks=[])
axes[0].set_ylabel("Share of the group")
axes[1].legend()
plt.show()

# %%
# The dashed lines are the mean offers. The bound brings them together, and the error rises only a
# little, though much of that error is the noise that we added. The gap on the test rows is not
# exactly the training gap, because the people differ.
#
# Who pays for it?
# ----------------
# A residual is an offer minus the past salary.

rates = group_rates(y_test, fair.predict(X_test), sensitive_features=sex_test, loss="squared_error")
print(rates[["count", "mean_prediction", "mean_residual"]].round(1))

# %%
# The model now offers women more than they were paid, and men less. That is the aim if past pay was
# unfair. If you trust the targets, and want the model to be equally accurate on average for both
# groups, use ``"residual_parity"`` instead. If the true means differ much, no model has both.
#
# Limits
# ------
# - The gap for new candidates is :doc:`an estimate </guide/fairness>`. A regressor has no
#   ``confidence`` option to guarantee it, so check it on held-out rows, as above.
# - Equal means do not make the distributions equal. The ``"wasserstein"`` criterion compares those.
# - This compares all men with all women. For equal pay within each job grade, pass the grade as
#   ``control_features``: see :doc:`/guide/comparisons` and :doc:`/guide/regression`.
