"""A first fit on a raw DataFrame: no scaling, no encoding, and the gap that you ask for."""

from sklearn.model_selection import train_test_split

from skfairdro import ConstrainedNNClassifier
from skfairdro.datasets import load_acs_income
from skfairdro.metrics import group_rates

acs = load_acs_income("CO")
X, X_test, y, y_test, sex, sex_test = train_test_split(
    acs.data, acs.target, acs.sensitive["SEX"], test_size=0.3, random_state=0
)

model = ConstrainedNNClassifier(constraint="demographic_parity", bound=0.02, random_state=0)
model.fit(X, y, sensitive_features=sex)

print(f"Training gap {model.gap_:.3f} on {model.coverage_:.0%} of the rows; met: {model.feasible_}")
print(f"Test accuracy {model.score(X_test, y_test):.3f}")
print(group_rates(y_test, model.predict(X_test), sensitive_features=sex_test).round(3).T)
