"""The tables that ship inside the package, and the form in which any table is handed over."""

from importlib import resources

import pandas as pd
from sklearn.utils import Bunch

_DATA = resources.files(__package__) / "data"
_SENSITIVE = ["SEX", "RAC1P"]
# The ACS columns whose codes have an order. All the others name categories.
_QUANTITIES = {"AGEP", "SCHL", "WKHP", "PINCP", "POVPIP", "JWMNP"}


def _make_bunch(data: pd.DataFrame, target: pd.Series, description: str) -> Bunch:
    """Inputs and labels under scikit-learn's names."""
    return Bunch(data=data, target=target, feature_names=list(data.columns), DESCR=description)


def make_acs_bunch(features: pd.DataFrame, target: pd.Series, description: str) -> Bunch:
    """The same for ACS columns: categories typed as such, and sex and race set apart."""
    data = features.drop(columns=_SENSITIVE)
    for name in data.columns.difference(list(_QUANTITIES)):
        data[name] = data[name].astype("category").cat.rename_categories(int)
    bunch = _make_bunch(data, target, description)
    bunch.sensitive = features[_SENSITIVE].copy()
    return bunch


def _read(table: str, target: str, description: str) -> tuple[pd.DataFrame, pd.Series, str]:
    with (_DATA / f"{table}.csv.gz").open("rb") as file:
        frame = pd.read_csv(file, compression="gzip")
    labels = frame.pop(target)
    return frame, labels, (_DATA / f"{description}.rst").read_text(encoding="utf-8")


def load_acs_income(state: str = "CO") -> Bunch:
    """Load one state's 2018 census table: is a worker's income above $50,000?

    Parameters
    ----------
    state : {"CO", "OK"}, default="CO"
        Colorado (31,306 rows) or Oklahoma (17,917 rows, with some levels of ``MAR`` and
        ``RAC1P`` merged).

    Returns
    -------
    Bunch
        ``data``, a DataFrame of three numeric and five categorical columns; ``target``, a Series
        of 0 and 1; ``sensitive``, a DataFrame of ``SEX`` (1 male, 2 female) and ``RAC1P``
        (1 White alone), which are not in ``data``; ``feature_names``; and ``DESCR``, with the
        meaning of each column, the source and its terms.

    See Also
    --------
    fetch_acs : Other states, years and tasks.

    Examples
    --------
    >>> from skfairdro.datasets import load_acs_income
    >>> acs = load_acs_income()
    >>> acs.data.shape
    (31306, 8)
    >>> list(acs.sensitive)
    ['SEX', 'RAC1P']
    """
    if not isinstance(state, str) or state.upper() not in ("CO", "OK"):
        raise ValueError(
            f"state must be 'CO' or 'OK', the two embedded tables; got {state!r}. "
            "For any other, use fetch_acs('income', states=...)."
        )
    return make_acs_bunch(*_read(f"acs_income_2018_{state.lower()}", "PINCP", "acs_income"))


def load_letter() -> Bunch:
    """Load the letter recognition table: 20,000 rows, 16 integer columns, 26 classes.

    Returns
    -------
    Bunch
        ``data``, a DataFrame; ``target``, a Series of capital letters; ``feature_names``; and
        ``DESCR``, with the source and its terms. By custom the last 4,000 rows are the test part.

    Examples
    --------
    >>> from skfairdro.datasets import load_letter
    >>> letter = load_letter()
    >>> letter.data.shape, letter.target.nunique()
    ((20000, 16), 26)
    """
    return _make_bunch(*_read("letter", "lettr", "letter"))


def load_satimage() -> Bunch:
    """Load the Landsat ground cover table: 6,435 rows, 36 integer columns, 6 unequal classes.

    Returns
    -------
    Bunch
        ``data``, a DataFrame; ``target``, a Series of class names; ``feature_names``; and
        ``DESCR``, with the source and its terms. The last 2,000 rows are the official test part.

    Examples
    --------
    >>> from skfairdro.datasets import load_satimage
    >>> satimage = load_satimage()
    >>> satimage.data.shape, satimage.target.nunique()
    ((6435, 36), 6)
    """
    return _make_bunch(*_read("satimage", "classes", "satimage"))
