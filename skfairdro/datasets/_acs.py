"""The folktables prediction tasks, on any states and year of the American Community Survey."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.datasets import get_data_home
from sklearn.utils import Bunch

from skfairdro._utils.validation import (
    BOOLEAN,
    NONE,
    check_parameters,
    instance,
    integer,
    options,
    require,
)
from skfairdro.datasets import _pums
from skfairdro.datasets._embedded import make_acs_bunch

# Task -> its name in folktables, and what target 1 means.
_TASKS = {
    "income": ("ACSIncome", "an income above $50,000"),
    "employment": ("ACSEmployment", "a civilian who is employed and at work"),
    "public_coverage": ("ACSPublicCoverage", "public health insurance"),
    "mobility": ("ACSMobility", "the same address as a year ago"),
    "travel_time": ("ACSTravelTime", "a journey to work of over 20 minutes"),
}
_FILTER_COLUMNS = ["AGEP", "ESR", "PINCP", "PWGTP", "WKHP"]
_RULES = {
    "task": options(*_TASKS),
    "year": integer(2014),
    "data_home": instance((str, os.PathLike), "a path") | NONE,
    "download_if_missing": BOOLEAN,
}


def fetch_acs(
    task: str,
    *,
    states: str | Iterable[str],
    year: int | str = 2018,
    data_home: str | os.PathLike[str] | None = None,
    download_if_missing: bool = True,
) -> Bunch:
    """Load a folktables task from the 1-Year person files of the American Community Survey.

    Needs the ``acs`` extra. Missing inputs stay missing, people whose outcome is not recorded are
    left out, and columns renamed since 2018 come back under that year's names and codes.

    Parameters
    ----------
    task : {"income", "employment", "public_coverage", "mobility", "travel_time"}
        Which people, inputs and outcome, as defined by folktables.
    states : str or list of str
        Postal codes in either case, ``"DC"`` and ``"PR"`` included. Rows follow this order.
    year : int, default=2018
        2014 or later. 2020 is the Census Bureau's experimental release.
    data_home : path, default=None
        The folder that holds ``YEAR/1-Year/psam_pNN.csv`` (or ``.csv.gz``); a folktables
        ``root_dir`` will do. By default, ``acs`` under scikit-learn's data home.
    download_if_missing : bool, default=True
        Whether to fetch absent files from the Census Bureau. If False, an absent file is an error.

    Returns
    -------
    Bunch
        ``data``, a DataFrame with its categorical columns typed as such; ``target``, a Series of
        0 and 1; ``sensitive``, a DataFrame of ``SEX`` and ``RAC1P``, which are not in ``data``;
        ``sample_weight``, a Series of the person weight ``PWGTP``: the number of people that a row
        stands for; ``feature_names``; and ``DESCR``.

    Raises
    ------
    OSError
        If a file is absent and may not be downloaded, or its download fails.
    ValueError
        If a file is truncated or lacks a column.

    See Also
    --------
    load_acs_income : Two states of the income task, embedded in the package.

    References
    ----------
    Ding, Hardt, Miller and Schmidt, "Retiring Adult: New Datasets for Fair Machine Learning", 2021.

    Examples
    --------
    >>> from skfairdro.datasets import fetch_acs
    >>> fetch_acs("employment", states=["CA", "dc"], year=2021, data_home="no/such/folder",
    ...           download_if_missing=False)
    Traceback (most recent call last):
    FileNotFoundError: The 2021 ACS file of CA is not at ... Pass download_if_missing=True ...
    """
    year = int(year) if isinstance(year, str) and year.isdecimal() else year
    check_parameters(_RULES, locals())
    codes = _check_states(states)
    name, meaning = _TASKS[task]
    problem = getattr(require("folktables"), name)
    root = Path(get_data_home(), "acs") if data_home is None else Path(data_home).expanduser()
    paths = [_pums.locate(root, code, int(year), download_if_missing) for code in codes]
    people = pd.concat([_select(problem, path) for path in paths], ignore_index=True)
    features = people[problem.features]
    features = features.astype(dict.fromkeys(features.dropna(axis="columns"), "int64"))
    target = problem.target_transform(people[problem.target]).astype("int64")
    description = (
        f"{name}, {year}, {', '.join(codes)}: target 1 is {meaning}.\n\n"
        "From the American Community Survey's 1-Year Public Use Microdata Sample, whose data\n"
        "dictionary explains the columns. U.S. Census Bureau; public domain. No attempt may be\n"
        "made to identify a respondent. Each row is one respondent, and sample_weight holds the\n"
        "number of people that it stands for. The task is that of Ding, Hardt, Miller and Schmidt\n"
        "(2021), less the people whose outcome is not recorded.\n"
    )
    bunch = make_acs_bunch(features, target, description)
    bunch.sample_weight = people["PWGTP"]
    return bunch


def _check_states(states: Any) -> list[str]:
    several = isinstance(states, Iterable) and not isinstance(states, str)
    given = list(states) if several else [states]
    codes = [str(state).strip().upper() for state in given]
    unknown = [state for state, code in zip(given, codes, strict=True) if code not in _pums.STATES]
    if unknown or not codes:
        raise ValueError(
            f"states must be a postal code or a list of them; got {unknown}. "
            f"Choose from {' '.join(sorted(_pums.STATES))}."
        )
    if repeated := sorted({code for code in codes if codes.count(code) > 1}):
        raise ValueError(
            f"states repeats {', '.join(repeated)}, whose people would count twice. Name each once."
        )
    return codes


def _select(problem: Any, path: Path) -> pd.DataFrame:
    """The people of one file who belong to the task and whose outcome is recorded."""
    frame = _pums.read(path, dict.fromkeys([*problem.features, problem.target, *_FILTER_COLUMNS]))
    # folktables fills in blanks as it filters, so it is asked only which rows it keeps: their
    # positions travel in the group column, which no filter reads.
    _, _, kept = problem.df_to_numpy(frame.assign(**{problem.group: frame.index}))
    return frame.iloc[kept].dropna(subset=problem.target)
