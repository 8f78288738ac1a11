"""One state's ACS person file: where it lives, how it is downloaded, how it is read."""

import csv
import gzip
import shutil
import zipfile
import zlib
from collections import deque
from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

_SERVER = "https://www2.census.gov/programs-surveys/acs"
_TIMEOUT = 60.0  # seconds of silence

# fmt: off
STATES = {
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


def locate(root: Path, state: str, year: int, download_if_missing: bool) -> Path:
    """The state's file under ``root``, plain or gzipped, laid out as folktables does it."""
    name = f"psam_p{STATES[state]:02}" if year >= 2017 else f"ss{year % 100}p{state.lower()}"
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


def read(path: Path, columns: Collection[str]) -> pd.DataFrame:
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
