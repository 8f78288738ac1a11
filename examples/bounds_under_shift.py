"""How bad can a fair income model get if ages and hours are reported a little differently?"""

import math

from sklearn.model_selection import train_test_split

from skfairdro import ConstrainedNNClassifier, WDROBoundEstimator
from skfairdro.datasets import load_acs_income

acs = load_acs_income("CO")
X, X_test, y, y_test, sex, sex_test = train_test_split(
    acs.data, acs.target, acs.sensitive["SEX"], test_size=4000, random_state=0
)

# A distance of 1 is ten years of age or ten hours a week. No other column moves.
fair = ConstrainedNNClassifier(bound=0.02, random_state=0)
model = WDROBoundEstimator(fair, radius=0.01, feature_scale={"AGEP": 10, "WKHP": 10})
model.fit(X, y, sensitive_features=sex)
print(f"Training gap {model.gap_:.3f}, test accuracy {model.score(X_test, y_test):.3f}\n")

print("A few rows may change a lot:")
certificate = model.certify(X_test, y_test, sensitive_features=sex_test)
print(certificate)

print("\nWho the worst case for the gap moves, and by how much on average:")
witness = certificate.gap.witness
moved = witness.distance > 0
columns = ["AGEP", "WKHP"]
changes = witness.X[columns] - X_test[columns].to_numpy()[witness.source]
by_sex = changes[moved].groupby(sex_test.to_numpy()[witness.source[moved]])
print(by_sex.mean().assign(rows=by_sex.size()).rename(index={1: "men", 2: "women"}).round(2))

print("\nEvery age and every hours figure may be off by up to one, in the population:")
model.set_params(order=math.inf, norm=math.inf)
print(model.certify(X_test, y_test, 0.1, sex_test, confidence=0.95))
