"""fetch_acs on made-up person files, served from a loopback server or read from disk."""

import gzip
import io
import pickle
import random
import threading
import zipfile
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest

from skfairdro import datasets

folktables = pytest.importorskip("folktables")
Adapter = pytest.importorskip("requests.adapters").HTTPAdapter
# Only a test that has started the mock server may download.
fetch_acs = partial(datasets.fetch_acs, download_if_missing=False)

PROBLEMS = {
    "income": folktables.ACSIncome,
    "employment": folktables.ACSEmployment,
    "public_coverage": folktables.ACSPublicCoverage,
    "mobility": folktables.ACSMobility,
    "travel_time": folktables.ACSTravelTime,
}
CENSUS = "https://www2.census.gov/programs-surveys/acs"
ALABAMA = "/data/pums/2018/1-Year/csv_pal.zip"


def people(seed=0, n=300):
    rng = np.random.default_rng(seed)
    names = sorted({name for p in PROBLEMS.values() for name in [*p.features, p.target]})
    frame = pd.DataFrame(rng.integers(1, 3, (n, len(names))), columns=names).assign(
        AGEP=rng.integers(10, 70, n),
        PINCP=rng.integers(0, 90_000, n),
        JWMNP=rng.integers(1, 50, n),
        PWGTP=10,
    )
    blank = ["ESP", "ESR", "JWMNP", "PINCP", "COW"]
    frame[blank] = frame[blank].astype("Int64").mask(rng.random((n, len(blank))) < 0.2)
    return frame


def put(root, frame, name="psam_p01.csv", year=2018, **options):
    path = root / str(year) / "1-Year" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    frame.to_csv(path, index=False, **options)
    return path


def zipped(text, name="psam_p01.csv"):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, text)
    return buffer.getvalue()


CSV = people().to_csv(index=False)
ZIP = zipped(CSV)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        status, body, length = self.server.replies.get(self.path, (404, b"", 0))
        if status is None:
            self.server.done.wait()
            return
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Every test's only server, and a data home of its own."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.asked, mock.replies, mock.done = [], {}, threading.Event()
        send, mock.patience = Adapter.send, None

        def to_mock(adapter, request, stream, timeout, **_):
            assert request.url.startswith(CENSUS) and timeout
            request.url = request.url.replace(CENSUS, f"http://127.0.0.1:{mock.server_port}")
            return send(adapter, request, stream, mock.patience or timeout, proxies={})

        monkeypatch.setattr(Adapter, "send", to_mock)
        monkeypatch.setenv("SCIKIT_LEARN_DATA", str(tmp_path))
        threading.Thread(target=mock.serve_forever, args=(0.005,), daemon=True).start()
        yield mock
        mock.done.set()
        mock.shutdown()


@pytest.mark.parametrize("task", PROBLEMS)
def test_tasks_match_folktables_except_that_blanks_are_not_invented(task, tmp_path):
    raw, problem = pd.read_csv(put(tmp_path, people())), PROBLEMS[task]
    features, target, _ = problem.df_to_pandas(raw.dropna(subset=problem.target))
    acs = fetch_acs(task, states="AL", data_home=tmp_path)
    ours = acs.data.join(acs.sensitive)[problem.features].astype(float)
    assert 0 < acs.target.mean() < 1
    np.testing.assert_array_equal(acs.target, target.squeeze())
    np.testing.assert_array_equal(ours.fillna(0), features)
    assert ours.isna().any(axis=None)
    assert list(acs.sensitive) == ["SEX", "RAC1P"]
    assert acs.data["MAR"].cat.categories.dtype == acs.data["AGEP"].dtype == "int64"
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(acs)).data, acs.data)


def test_each_person_keeps_the_weight_of_the_file(tmp_path):
    first, second = (people(seed).assign(PWGTP=lambda rows: 3 * rows.AGEP) for seed in (0, 1))
    put(tmp_path, first)
    put(tmp_path, second, "psam_p02.csv")
    acs = fetch_acs("income", states=["AK", "AL"], data_home=tmp_path)
    assert len(acs.data) < 600 and "PWGTP" not in acs.data
    expected = (3.0 * acs.data["AGEP"]).rename("PWGTP")
    pd.testing.assert_series_equal(acs.sample_weight, expected)


def test_later_years_come_back_in_the_names_and_codes_of_2018(tmp_path):
    old = people().assign(RELP=[0, 1, 1, 13, 12, 17] * 50, JWTR=[1, 3, 4, 5, 11] * 60)
    new = old.drop(columns=["RELP", "JWTR"]).rename(columns={"ST": "STATE"})
    new = new.assign(RELSHIPP=[20, 21, 23, 22, 34, 38] * 50, JWTRNS=[1, 5, 3, 4, 11] * 60)
    put(tmp_path, old)
    put(tmp_path, new, year=2023)
    pd.testing.assert_frame_equal(
        fetch_acs("travel_time", states="AL", year="2023", data_home=tmp_path).data,
        fetch_acs("travel_time", states="AL", year=2018, data_home=tmp_path).data,
    )


def test_each_state_is_read_by_its_own_header_and_filtered_by_its_own_rows(tmp_path):
    first, second = people(1), people(2)
    put(tmp_path, first)
    put(tmp_path, second.iloc[:, ::-1], "psam_p11.csv.gz")
    acs = fetch_acs("mobility", states=["al", "DC"], data_home=tmp_path)
    expected = pd.concat([first, second]).query("18 < AGEP < 35")
    np.testing.assert_array_equal(acs.data["AGEP"], expected["AGEP"])
    assert acs.data.index.equals(pd.RangeIndex(len(expected)))


def test_early_files_with_spaces_for_blanks_are_read(tmp_path):
    put(tmp_path, people(), "ss14pal.csv", year=2014, na_rep="  ")
    put(tmp_path, people())
    pd.testing.assert_frame_equal(
        fetch_acs("income", states="AL", year=2014, data_home=tmp_path).data,
        fetch_acs("income", states="AL", data_home=tmp_path).data,
    )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("psam_p01.csv", CSV[:-20].encode(), "truncated"),
        ("psam_p01.csv", b"", "no rows"),
        ("psam_p01.csv.gz", gzip.compress(CSV.encode())[:-200], "truncated"),
        ("psam_p01.csv", CSV.replace("OCCP", "OTHER").encode(), "no column OCCP"),
    ],
    ids=["cut", "empty", "cut gzip", "column"],
)
def test_a_damaged_file_is_refused_by_name(name, content, cause, tmp_path):
    put(tmp_path, people(), name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        fetch_acs("income", states="AL", data_home=tmp_path)


@pytest.mark.parametrize(
    ("year", "url", "name"),
    [
        (2016, "/data/pums/2016/1-Year/csv_pal.zip", "ss16pal.csv"),
        (2018, ALABAMA, "psam_p01.csv"),
        (2020, "/experimental/2020/data/pums/1-Year/csv_pal.zip", "psam_p01.csv"),
    ],
)
def test_a_download_is_made_once_and_cached_under_the_data_home(year, url, name, server, tmp_path):
    server.replies[url] = (200, zipped(CSV, name), None)
    state = random.getstate()
    for _ in range(2):
        assert len(fetch_acs("income", states="AL", year=year, download_if_missing=True).data)
    assert server.asked == [url]
    assert list((tmp_path / "acs" / str(year) / "1-Year").iterdir()) == [
        tmp_path / "acs" / str(year) / "1-Year" / name
    ]
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((404, b"", None), "404"),
        ((503, b"busy", None), "503"),
        ((200, b"<html>Request rejected</html>", None), "not a zip"),
        ((200, ZIP[:500], len(ZIP)), "truncated"),
        ((200, ZIP[:500], None), "truncated"),
        ((200, ZIP[:900] + bytes(50) + ZIP[950:], None), "CRC|decompress"),
        ((200, zipped(CSV, "other.csv"), None), "holds no psam_p01.csv"),
        ((200, zipped(CSV[:-20]), None), "truncated"),
        ((None, b"", None), "timed out"),
    ],
    ids=["404", "503", "html", "dropped", "cut zip", "corrupt", "member", "cut csv", "silence"],
)
def test_a_failed_download_names_the_cause_and_leaves_nothing(reply, cause, server, tmp_path):
    server.replies[ALABAMA] = reply
    if reply[0] is None:
        server.patience = 0.05
    with pytest.raises(OSError, match=f"The cause: .*({cause})"):
        fetch_acs("income", states="AL", data_home=tmp_path, download_if_missing=True)
    assert not list(tmp_path.iterdir())


def test_nothing_is_downloaded_unless_asked(server):
    with pytest.raises(FileNotFoundError, match="download_if_missing=True"):
        fetch_acs("income", states="AL")
    assert not server.asked


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"states": None}, "states must be"),
        ({"states": []}, "states must be"),
        ({"states": ["AL", "Ohio"]}, "'Ohio'"),
        ({"states": ["AL", "al"]}, "repeats AL"),
        ({"year": 2013}, "year must be"),
        ({"task": "wages"}, "task must be 'income'"),
    ],
)
def test_bad_arguments_are_refused_before_any_download(arguments, message, server):
    with pytest.raises(ValueError, match=message):
        fetch_acs(**{"task": "income", "states": "AL", "download_if_missing": True, **arguments})
    assert not server.asked
