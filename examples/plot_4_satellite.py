"""
Satellite images: certified predictions for every class
=======================================================

A model maps ground cover from satellite readings, and the readings are noisy. For each prediction
we want a *certified radius*: a distance by which the readings can change without changing the
label. We also want every kind of ground to be served well, and not just the average one.

The data is the Statlog Landsat table (Ashwin Srinivasan, UCI, CC BY 4.0). Each row holds four
spectral bands for a patch of 3 by 3 pixels, and the label is one of six kinds of ground cover.
"""

# %%
# Certify each prediction
# -----------------------
# ``SmoothedClassifier`` adds random noise to a row many times, classifies each noisy copy with a
# neural network, and predicts the label with the most votes. The larger the majority, the larger
# the radius. With ``feature_scale="std"``, distances are in standard deviations of the columns.

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import train_test_split

from skfairdro import SmoothedClassifier
from skfairdro.datasets import load_satimage
from skfairdro.inspection import CertifiedAccuracyDisplay

land = load_satimage()
X, X_test, y, y_test = train_test_split(
    land.data, land.target, test_size=1000, stratify=land.target, random_state=0
)
usual = SmoothedClassifier(sigma=0.5, feature_scale="std", max_epochs=15, random_state=0).fit(X, y)
certificates = {"Usual training": usual.certify(X_test, n_samples=1000)}
print(certificates["Usual training"].assign(truth=y_test).head(6).round(2))

# %%
# A radius of 1 means that the label survives any change to the 36 readings whose Euclidean length
# is below 1. Each certificate is wrong with a probability of at most 0.1%. If the vote is too
# close, the model abstains from certifying, and the radius is 0.
#
# Lift the worst class
# --------------------
# The *certified accuracy* is the share of rows that are both classified correctly and certified at
# a given radius. Two training options raise it for the class that does worst.
# ``class_weight="certified"`` gives more weight to the classes with the fewest certified rows, and
# ``adversarial=True`` trains on rows that have been moved in the most harmful direction.

lifted = clone(usual).set_params(class_weight="certified", adversarial=True).fit(X, y)
certificates["With both options"] = lifted.certify(X_test, n_samples=1000)

table = {}
for name, found in certificates.items():
    good = (found["label"] == y_test) & (found["radius"] >= 0.5)
    table[name] = {**good.groupby(y_test, observed=True).mean(), "all rows": good.mean()}
print("Certified accuracy at radius 0.5")
print(pd.DataFrame(table).round(2))

_, axes = plt.subplots(2, figsize=(7.5, 6), sharex=True, layout="constrained")
for ax, (name, found) in zip(axes, certificates.items(), strict=True):
    CertifiedAccuracyDisplay(found, y_test).plot(ax)
    ax.set_title(name)
plt.show()

# %%
# With the usual training, a good average hides a class that is rarely certified: damp grey soil.
# The two options raise it a long way, and some other classes pay for that.
#
# The figure to quote
# -------------------
# A class has only 100 to 240 test rows, so its accuracy is uncertain. ``worst_class_lower`` allows
# for that: with 95% confidence, every class has at least this certified accuracy in the population.

report = lifted.worst_class_report(X_test, y_test, radius=[0.5], n_samples=1000)
print(report[["worst_class", "worst_class_accuracy", "worst_class_lower"]].round(2))

# %%
# Limits
# ------
# - A certificate says that a label is stable, not that it is right.
# - It describes the smoothed model, so you have to deploy that one, with its many votes for each
#   prediction. With 1,000 votes, no radius can exceed about 2.5 times ``sigma``.
# - The population bound assumes independent rows. All these patches come from one scene, and
#   neighbouring patches overlap, so it says nothing about another scene.
# - The two options do not help on every data set. See :doc:`/guide/smoothing`.
