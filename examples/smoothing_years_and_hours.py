"""How far can an applicant's age and hours move before the decision changes?

Smooths a fair model of Colorado incomes, and prints certified radii in years and hours.
"""

import numpy as np
from sklearn.model_selection import train_test_split

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier
from skfairdro.datasets import load_acs_income

acs = load_acs_income("CO")
X, X_test, y, y_test, sex, _ = train_test_split(
    acs.data, acs.target, acs.sensitive["SEX"], train_size=8000, test_size=1000, random_state=0
)

# One unit of distance is 5 years of age or 10 hours a week. No other column moves.
model = SmoothedClassifier(
    ConstrainedNNClassifier(constraint="demographic_parity", bound=0.05),
    sigma=0.5,
    feature_scale={"AGEP": 5, "WKHP": 10},
    random_state=0,
).fit(X, y, sensitive_features=sex)
print(f"Test accuracy {model.score(X_test, y_test):.3f}; training gap by sex {model.gap_:.3f}")
print(f"Held fixed: {', '.join(model.fixed_features_)}\n")

people = X_test[:6]
alone = model.certify(people, by_column=True)
together = model.certify(people, by_column=True, norm=np.inf)
for row, person in people.iterrows():
    who = f"Age {person['AGEP']:.0f}, {person['WKHP']:.0f} hours:"
    if alone.loc[row, "abstained"]:
        print(who, "too close to the boundary to certify.")
        continue
    years, hours = alone.loc[row, ["radius_AGEP", "radius_WKHP"]]
    both = together.loc[row, ["radius_AGEP", "radius_WKHP"]]
    print(
        f"{who} {'above' if alone.loc[row, 'label'] else 'not above'} $50,000, unchanged within "
        f"{years:.2f} years, or {hours:.2f} hours, or {both.iloc[0]:.2f} years and "
        f"{both.iloc[1]:.2f} hours at once."
    )

print("\nRight and certified, by radius (1 is 5 years or 10 hours):")
print(model.worst_class_report(X_test, y_test, [0, 0.4, 0.8, 1.2]).round(3).to_string())
