"""The form in which every table is handed over."""

from importlib import resources

import pandas as pd
from sklearn.utils import Bunch

DATA = resources.files(__package__) / "data"
_SENSITIVE = ["SEX", "RAC1P"]
# The ACS columns whose codes have an order. All the others name categories.
_QUANTITIES = {"AGEP", "SCHL", "WKHP", "PINCP", "POVPIP", "JWMNP"}


def make_bunch(data: pd.DataFrame, target: pd.Series, description: str) -> Bunch:
    """Inputs and labels under scikit-learn's names."""
    return Bunch(data=data, target=target, feature_names=list(data.columns), DESCR=description)


def make_acs_bunch(features: pd.DataFrame, target: pd.Series, description: str) -> Bunch:
    """The same for ACS columns: categories typed as such, and sex and race set apart."""
    data = features.drop(columns=_SENSITIVE)
    for name in data.columns.difference(list(_QUANTITIES)):
        data[name] = data[name].astype("category").cat.rename_categories(int)
    bunch = make_bunch(data, target, description)
    bunch.sensitive = features[_SENSITIVE].copy()
    return bunch
