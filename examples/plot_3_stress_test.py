"""
Stress test: wrong answers on a form, and other applicants
==========================================================

A boosting model decides on applications from the answers on a form. Its test score assumes that the
answers are right, and that tomorrow's applicants resemble today's. A reviewer asks three questions.
How bad can the model get if some answers are wrong? Whose decision hangs on a small slip? And what
if different people apply? None of the answers needs the model to be retrained.

The data is the 2018 census survey of workers in Colorado, and the model predicts whether a person
earns over $50,000. The sizes of the mistakes are our assumptions, and were not measured.
"""

# %%
# The model
# ---------

import math

import matplotlib.pyplot as plt
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import train_test_split

from skfairdro import WDROBoundEstimator
from skfairdro.datasets import load_acs_income
from skfairdro.inspection import MixCurveDisplay, ShiftCurveDisplay
from skfairdro.wdro import worst_case_mix

acs = load_acs_income("CO")
names = {"AGEP": "age", "WKHP": "hours", "SCHL": "schooling", "COW": "sector"}
form = acs.data[list(names)].rename(columns=names)
form["married"] = acs.data["MAR"].eq(1).map({True: "yes", False: "no"}).astype("category")
sex = acs.sensitive["SEX"].map({1: "men", 2: "women"})
X, X_test, y, y_test, _, sex_test = train_test_split(
    form, acs.target, sex, train_size=8000, test_size=1000, random_state=0
)
boosting = HistGradientBoostingClassifier(max_iter=30, random_state=0).fit(X, y)

# %%
# How bad can wrong answers make it?
# ----------------------------------
# First say what counts as one mistake: here an age that is off by 2 years, hours that are off by 5,
# or the wrong marital status. Smaller slips count in proportion. Then allow one mistake on *every*
# form, made in whichever way does the most harm.

stress = WDROBoundEstimator(
    FrozenEstimator(boosting),
    feature_scale={"age": 2, "hours": 5},
    category_cost={"married": 1},
    feature_range="observed",  # only whole numbers, within the range of the training rows
    norm=1,  # the mistakes on one form add up
    order=math.inf,  # the radius limits each form
    radius=1,
).fit(X, y)
print(stress.certify(X_test, y_test, sensitive_features=sex_test))

# %%
# ``empirical`` is the value on the forms as they are. ``lower`` comes from a set of wrong answers
# that the search really found, and ``upper`` is proved: no allowed mistakes do worse. Where the two
# agree, the worst case is known exactly. ``demographic_parity`` is the gap between the shares of
# men and of women who get a positive decision. The sentences restate the allowed mistakes; the
# "ball" is the set of all the tables that those mistakes can produce.
#
# A harmful mistake on every form is a harsh assumption. With ``order=1``, the radius limits the
# *mean* number of mistakes on a form instead, so 0.05 allows one mistake for every 20 forms.

stress.set_params(order=1)
curve = stress.certify(X_test, y_test, radius=[step / 100 for step in range(11)])
ax = ShiftCurveDisplay(curve).plot(quantity="error").ax_
ax.set_xlabel("Mean number of mistakes on a form")
plt.show()

# %%
# The curve is steep at first, because the worst case spends its few mistakes on the people who are
# closest to the other decision. Between two markers, the worst case lies in the shaded area.
#
# Whose decision hangs on a small slip?
# -------------------------------------
# ``decision_radius`` finds the smallest change that reverses each decision. Its ``lower`` column is
# proved: no smaller change does so. It is infinite if no age, hours or marital status would.

radii = stress.decision_radius(X_test[:200])
print(radii.head(6).to_string())
print(f"\nDecisions that survive any one mistake: {(radii['lower'] > 1).mean():.0%}")

# %%
# What if other people apply?
# ---------------------------
# Now the answers are right, but each combination of age and schooling may become up to 1.5 times
# more common, or 1.5 times rarer. ``worst_case_mix`` finds the exact worst case by reweighting the
# test rows, and names the kinds of people who would have to become more common.

kinds = ["age", "schooling"]
mix = worst_case_mix(
    boosting, X_test, y_test, sensitive_features=sex_test, ratio=1.5, columns=kinds
)
print(mix)
MixCurveDisplay.from_estimator(boosting, X_test, y_test, columns=kinds)
plt.show()

# %%
# Another mix raises the error rate by a few points, but it can more than double the gap, because
# the men and the women who apply may change in opposite directions. Schooling is in census levels:
# 16 is high school, and 21 is a bachelor's degree. The plot shows the error rate at other ratios.

# %%
# Limits
# ------
# - These are worst cases, not forecasts. Honest mistakes fall in both directions, and do far less
#   harm.
# - Nothing is claimed about mistakes in schooling or sector, which were held fixed.
# - The figures describe these 1,000 test rows. With ``confidence=0.95``, they also allow for
#   sampling error: see :doc:`/guide/wdro` and :doc:`/guide/mix`.
