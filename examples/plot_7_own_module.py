"""
Your own module: search it, compare solvers, and certify the winner
===================================================================

We have a network written in torch, and want it to select men and women at nearly the same rate.
We tune its width together with the method that trains it under that bound, look at how three
published methods converge, and then prove how the best model behaves if the data shifts.

The data is the 2018 census income table for Oklahoma. As in the paper that compared these methods
(arXiv 2507.04033), its columns are all read as numbers, and standardised.
"""

# %%
# Search a module class
# ---------------------
# As in skorch, ``module`` can be a class, and ``module__width`` goes to its constructor. The
# estimator fills in ``input_dim`` and ``output_dim`` from the table.

import matplotlib.pyplot as plt
import pandas as pd
import torch
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from skorch.callbacks import GradientNormClipping
from torch import nn

from skfairdro import ConstrainedNNClassifier, WDROBoundEstimator
from skfairdro.datasets import load_acs_income
from skfairdro.fairness.solvers import SSLALM, Ghost, Switching
from skfairdro.inspection import TrainingHistoryDisplay


class Net(nn.Module):
    """One hidden layer, and a linear path that skips it."""

    def __init__(self, input_dim, output_dim, width=16):
        super().__init__()
        self.hidden = nn.Linear(input_dim, width)
        self.output = nn.Linear(input_dim + width, output_dim)

    def forward(self, x):
        """The logits of a batch of rows."""
        return self.output(torch.cat([x, self.hidden(x).relu()], dim=1))


acs = load_acs_income("OK")
X, X_test, y, y_test, sex, sex_test = train_test_split(
    acs.data.astype(float),
    acs.target,
    acs.sensitive["SEX"],
    train_size=3000,
    test_size=1000,
    random_state=0,
)
fair = ConstrainedNNClassifier(
    bound=0.05,
    margin=None,
    module=Net,
    callbacks=[GradientNormClipping(1.0)],
    max_epochs=10,
    batch_size=256,
    random_state=0,
)
pipeline = Pipeline([("scale", StandardScaler()), ("fair", fair)])
SOLVERS = {"Ghost": Ghost(), "SSL-ALM": SSLALM(eta=0.3), "Switching": Switching()}
grid = {"fair__module__width": [4, 32], "fair__solver": list(SOLVERS.values())}
search = GridSearchCV(pipeline, grid, cv=2).fit(X, y, fair__sensitive_features=sex)

results = pd.DataFrame(search.cv_results_["params"])
print(results.assign(accuracy=search.cv_results_["mean_test_score"]).round(3))
print(f"Best: {search.best_params_}")

# %%
# Every candidate meets the bound on its training rows, because training is followed by a *repair*
# of the last layer. With ``margin=None`` the bound is about those rows alone, as in the paper.
#
# Compare the solvers
# -------------------
# ``history_`` records the loss, the gap and the time of each epoch, before the repair. Given a dict
# of fits, the Display draws them together. The dashed line is the bound.

best = search.best_estimator_
fits = {
    name: clone(best).set_params(fair__solver=solver).fit(X, y, fair__sensitive_features=sex)
    for name, solver in SOLVERS.items()
}
TrainingHistoryDisplay.from_estimator(fits, columns=["train_loss", "gap"], against="time")
plt.show()

# %%
# A step of Ghost costs several times as much as one of the others, since it solves small programs
# on four samples. To compare over seeds, pass a list of fits for each name: the Display then draws
# their median and quartiles.
#
# Certify the winner
# ------------------
# The module's ``forward`` is traced, so it gets proved bounds as a built-in network does. Here the
# hours worked may shift by up to a tenth of an hour a week on average over the test rows.

certifier = WDROBoundEstimator(FrozenEstimator(best), radius=0.1, feature_scale={"WKHP": 1})
print(certifier.fit(X_test, y_test).certify(X_test, y_test, sensitive_features=sex_test))

# %%
# Limits
# ------
# - The runs are short, and a solver's step sizes matter as much as its name. Add ``solver__tau``
#   or ``solver__gamma`` to the grid for a fair comparison, and see :doc:`/guide/solvers`.
# - To keep the bound for new people, leave ``margin`` at its default. See :doc:`/guide/fairness`.
# - :doc:`/guide/networks` lists what a traced ``forward`` may do.
