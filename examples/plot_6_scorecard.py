"""
Scorecard: fair, monotone, and easy to add up
=============================================

Some decisions must be explained with a table of points that anyone can add up. The points must also
make sense: nobody should lose points for another year of school, or for working longer hours. This
example fits such a scorecard under a fairness bound, and measures what each demand costs.

The data is the 2018 census survey of workers in Colorado, and the model predicts whether a person
earns over $50,000.
"""

# %%
# Fit three models
# ----------------
# Without hidden layers, the ``"curves"`` network is a sum of one term for each column, which makes
# it a scorecard. ``monotonic_cst`` names the columns whose points may only rise. The bound limits
# the gap between the shares of men and of women who are selected.

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import train_test_split

from skfairdro import ConstrainedNNClassifier
from skfairdro.datasets import load_acs_income
from skfairdro.inspection import CurvesDisplay, scorecard
from skfairdro.metrics import fairness_gap

acs = load_acs_income("CO")
names = {"AGEP": "age", "SCHL": "schooling", "WKHP": "hours", "OCCP": "occupation"}
people = acs.data[list(names)].rename(columns=names)
X, X_test, y, y_test, sex, sex_test = train_test_split(
    people, acs.target, acs.sensitive["SEX"], train_size=12_000, random_state=0
)

plain = ConstrainedNNClassifier(None, module="curves", hidden_layer_sizes=(), random_state=0)
fair = clone(plain).set_params(constraint="demographic_parity", bound=0.03)
monotone = clone(fair).set_params(monotonic_cst={"schooling": 1, "hours": 1})

results = {}
for name, model in {"scorecard": plain, "fair": fair, "fair and monotone": monotone}.items():
    model.fit(X, y, sensitive_features=sex)
    results[name] = {
        "training gap": fairness_gap(y, model.predict(X), sensitive_features=sex),
        "test gap": fairness_gap(y_test, model.predict(X_test), sensitive_features=sex_test),
        "test accuracy": model.score(X_test, y_test),
    }
print(pd.DataFrame(results).T.round(3))

# %%
# Fairness costs some accuracy here, and the monotone columns cost almost nothing more.
#
# See what the models learnt
# --------------------------
# Each panel shows the points that one column gives, in log-odds, compared with its median.

figure = plt.figure(figsize=(9, 5.5), layout="constrained")
models = {"Fair": fair, "Fair and monotone": monotone}
for row, (name, model) in zip(figure.subfigures(2), models.items(), strict=True):
    CurvesDisplay.from_estimator(model, X, ax=row.subplots(1, 3, sharey=True))
    row.suptitle(name)
plt.show()

# %%
# In the upper row, a person can lose points by working more hours. In the lower row that cannot
# happen, for any applicant, because it is built into the model. Age was left free.
#
# Read the points
# ---------------
# These are the last rows of the card for schooling, where 21 is a bachelor's degree and 24 a
# doctorate. Find the range that holds the value. The points are its ``coefficient``, plus the
# ``slope`` for each unit above the lower end of the range.

print(scorecard(monotone).loc["schooling"].tail(6).round(2))

# %%
# Limits
# ------
# - The fit leaves :doc:`a margin for new rows </guide/fairness>`, which is no guarantee. For one,
#   see :doc:`/guide/confidence`.
# - Rounding the points changes the model, and can break the bound.
# - The points describe this model, including what it did to be fair. They are not the true effect
#   of schooling on income. See :doc:`/guide/networks`.
