"""A Pipeline inside GridSearchCV: the most accurate model whose held-out gap is within 0.05."""

import pandas as pd
import sklearn
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skfairdro import ConstrainedNNClassifier
from skfairdro.datasets import load_acs_income
from skfairdro.metrics import fairness_scorer
from skfairdro.model_selection import best_within

# Routing hands each fold's groups to both the model and the scorer.
sklearn.set_config(enable_metadata_routing=True)

acs = load_acs_income("OK")
columns = make_column_transformer(
    (
        OneHotEncoder(min_frequency=30, handle_unknown="infrequent_if_exist"),
        make_column_selector(dtype_include="category"),
    ),
    remainder=StandardScaler(),
)
search = GridSearchCV(
    Pipeline([("columns", columns), ("net", ConstrainedNNClassifier(random_state=0))]),
    {"net__bound": [0.01, 0.03, 0.1]},
    scoring={"accuracy": "accuracy", "fairness": fairness_scorer("demographic_parity")},
    refit=best_within(0.05),
    cv=3,
)
search.fit(acs.data, acs.target, sensitive_features=acs.sensitive["SEX"])

results = pd.DataFrame(search.cv_results_)
print(results[["param_net__bound", "mean_test_accuracy", "mean_test_fairness"]].round(3))
print("Chosen:", search.best_params_)
