"""The folktables prediction tasks, on any states and year of the American Community Survey."""

import csv
import gzip
import os
import shutil
import zipfile
import zlib
from collections import deque
from collections.abc import Collection, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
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
_SERVER = "https://www2.census.gov/programs-surveys/acs"
_TIMEOUT = 60.0  # seconds of silence

# fmt: off
_STATES = {
    "AL": 1, "AK": 2, "AZ": 4, "AR": 5, "CA": 6, "CO": 8, "CT": 9, "DE": 10, "DC": 11, "FL": 12,
    "GA": 13, "HI": 15, "ID": 16, "IL": 17, "IN": 18, "IA": 19, "KS": 20, "KY": 21, "LA": 22,
    "ME": 23, "MD": 24, "MA": 25, "MI": 26, "MN": 27, "MS": 28, "MO": 29, "MT": 30, "NE": 31,
    "NV": 32, "NH": 33, "NJ": 34, "NM": 35, "NY": 36, "NC": 37, "ND": 38, "OH": 39, "OK": 40,
    "OR": 41, "PA": 42, "RI": 44, "SC": 45, "SD": 46, "TN": 47, "TX": 48, "UT": 49, "VT": 50,
    "VA": 51, "WA": 53, "WV": 54, "WI": 55, "WY": 56, "PR": 72,
}
# A later column -> its name in 2018, and the codes that differ from that year's.
_RENAMED: dict[str, tuple[str, dict[int, int]]] = {
    "RELSHIPP": ("RELP", {
        20: 0, 21: 1, 22: 13, 23: 1, 24: 13, 25: 2, 26: 3, 27: 4, 28: 5, 29: 6, 30: 7, 31: 8,
        32: 9, 33: 10, 34: 12, 35: 14, 36: 15, 37: 16, 38: 17,
    }),
    "JWTRNS": ("JWTR", {3: 4, 4: 5, 5: 3}),
    "STATE": ("ST", {}),
}
# fmt: on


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

    Notes
    -----
    The people of each task, and those whose ``target`` is 1, are:

    - ``"income"``: workers over 16 with an income above $100; those above $50,000, which is not
      adjusted for inflation.
    - ``"employment"``: people aged 16 and over; civilians who are employed and at work.
    - ``"public_coverage"``: people aged 15 to 64 with an income of at most $30,000; those with
      public health insurance.
    - ``"mobility"``: people aged 19 to 34; those at the same address as a year ago.
    - ``"travel_time"``: employed people over 16 who travel to work; those who take over 20 minutes.

    folktables 0.0.12 turns a blank input into 0 and a blank outcome into False. So it keeps
    children in ``"employment"`` and people who work at home in ``"travel_time"``, and its published
    results have more rows and a lower share of positives.

    ``NN`` in a file's name is the state's FIPS code. Before 2017 the name is ``ssYYpXX.csv``, with
    the year and the postal code. A file that was cut off exactly at the end of a row cannot be
    detected. The codes of occupations and areas are those of each year, an area's code is unique
    only within its state, and ``RELP`` 11 does not occur from 2019 on.

    The reader is tested on a sample of Alabama's 2017 file and on synthetic files for other years,
    and the download only against a local mock of the server.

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
    paths = [_locate(root, code, int(year), download_if_missing) for code in codes]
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
    unknown = [state for state, code in zip(given, codes, strict=True) if code not in _STATES]
    if unknown or not codes:
        raise ValueError(
            f"states must be a postal code or a list of them; got {unknown}. "
            f"Choose from {' '.join(sorted(_STATES))}."
        )
    if repeated := sorted({code for code in codes if codes.count(code) > 1}):
        raise ValueError(
            f"states repeats {', '.join(repeated)}, whose people would count twice. Name each once."
        )
    return codes


def _select(problem: Any, path: Path) -> pd.DataFrame:
    """The people of one file who belong to the task and whose outcome is recorded."""
    frame = _read(path, dict.fromkeys([*problem.features, problem.target, *_FILTER_COLUMNS]))
    # folktables fills in blanks as it filters, so it is asked only which rows it keeps: their
    # positions travel in the group column, which no filter reads.
    _, _, kept = problem.df_to_numpy(frame.assign(**{problem.group: frame.index}))
    return frame.iloc[kept].dropna(subset=problem.target)


def _locate(root: Path, state: str, year: int, download_if_missing: bool) -> Path:
    """The state's file under ``root``, plain or gzipped, laid out as folktables does it."""
    name = f"psam_p{_STATES[state]:02}" if year >= 2017 else f"ss{year % 100}p{state.lower()}"
    path = root / str(year) / "1-Year" / f"{name}.csv"
    for candidate in (path, path.with_suffix(".csv.gz")):
        if candidate.is_file():
            return candidate
    if (state, year) == ("PR", 2020):
        raise ValueError(
            "The Census Bureau published no 2020 file for Puerto Rico: that year's experimental "
            "release covers the states and DC. Leave PR out of states, or choose another year."
        )
    folder = "experimental/2020/data/pums" if year == 2020 else f"data/pums/{year}"
    url = f"{_SERVER}/{folder}/1-Year/csv_p{state.lower()}.zip"
    if not download_if_missing:
        raise FileNotFoundError(
            f"The {year} ACS file of {state} is not at {path}. Pass download_if_missing=True to "
            f"fetch it from {url}, or set data_home to the folder that holds {year}/1-Year."
        )
    try:
        _download(url, path)
    except (OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise OSError(
            f"Could not download the {year} ACS file of {state} from {url}, and nothing was "
            f"kept. Try again, or unpack it yourself as {path}. The cause: {error}"
        ) from error
    return path


def _download(url: str, path: Path) -> None:
    """Fetch, unpack and check the file in a temporary folder; only then move it to ``path``."""
    with TemporaryDirectory() as scratch:
        archive = Path(scratch, "archive.zip")
        _save(url, archive)
        if not zipfile.is_zipfile(archive):
            raise ValueError("the reply is not a zip archive, or is a truncated one.")
        with zipfile.ZipFile(archive) as zipped:
            if path.name not in zipped.namelist():
                raise ValueError(f"the archive holds no {path.name}.")
            unpacked = Path(zipped.extract(path.name, scratch))
        _checked_header(unpacked)
        path.parent.mkdir(parents=True, exist_ok=True)
        # A move across file systems is a copy, so the last step is a rename beside the target.
        with TemporaryDirectory(dir=path.parent) as beside:
            Path(shutil.move(unpacked, beside)).replace(path)


def _save(url: str, path: Path) -> None:
    import requests  # comes with the acs extra

    with requests.get(url, stream=True, timeout=_TIMEOUT) as response, path.open("wb") as file:
        if response.status_code == 404:
            raise ValueError("HTTP 404; that year may not be published for this state.")
        response.raise_for_status()
        try:
            file.writelines(response.iter_content(1 << 20))
        except requests.RequestException as error:
            raise ValueError(f"the download was truncated ({error}).") from error


def _checked_header(path: Path) -> list[str]:
    """The column names of a file whose last row is whole."""
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as file:
        lines = filter(str.strip, file)
        rows = list(csv.reader([next(lines, ""), *deque(lines, maxlen=1)]))
    if len(rows) < 2:
        raise ValueError("it is truncated or empty: it has no rows.")
    header, last = rows
    if len(last) < len(header):
        raise ValueError(f"it is truncated: its last row has {len(last)} of {len(header)} fields.")
    return header


def _read(path: Path, columns: Collection[str]) -> pd.DataFrame:
    """Some columns of a person file, under the names and codes of 2018. Blanks are NaN."""
    try:
        found = {name.strip().upper(): place for place, name in enumerate(_checked_header(path))}
        later = {old: new for new, (old, _) in _RENAMED.items() if old not in found}
        sources = {name: later.get(name, name) for name in columns}
        if absent := [name for name, source in sources.items() if source not in found]:
            raise ValueError(f"it has no column {', '.join(absent)}.")
        places = {found[source]: name for name, source in sources.items()}
        frame = pd.read_csv(path, usecols=list(places), dtype="float64", skipinitialspace=True)
    except (EOFError, ValueError, gzip.BadGzipFile, zlib.error) as error:
        cause = "it is truncated." if isinstance(error, EOFError) else error
        raise ValueError(
            f"{path} is not a whole ACS person file. Delete it and fetch it again. "
            f"The cause: {cause}"
        ) from error
    frame.columns = [places[place] for place in sorted(places)]
    return frame.replace({old: _RENAMED[new][1] for old, new in later.items() if old in frame})
