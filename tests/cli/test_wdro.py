import pandas as pd
import pytest

from skfairdro.__main__ import main
from skfairdro._cli import wdro
from skfairdro._cli.shared import Dataset
from skfairdro.datasets import load_acs_income


@pytest.fixture
def national(tmp_path):
    acs = load_acs_income("OK")
    frame = acs.data.assign(PINCP=acs.target * 60_000).sample(900, random_state=0)
    frame.assign(STATE=["CO"] * 700 + ["TX"] * 200).to_csv(tmp_path / "national.csv")
    return tmp_path / "national.csv"


def test_command_writes_its_tables_and_plot(national, tmp_path, monkeypatch, capsys):
    acs = load_acs_income("OK")
    X, y, sex = (part[::40] for part in (acs.data, acs.target, acs.sensitive["SEX"]))
    parts = Dataset(X, y, sex).split(test_size=100, random_state=0)
    monkeypatch.setattr(wdro, "load_split", lambda name, seed: parts)
    options = "--datasets", "acs", "--methods", "fast", "--national", national, "--output", tmp_path
    main(["benchmark", "wdro", *map(str, options)])
    results = pd.read_csv(tmp_path / "wdro_tightness.csv")
    assert len(results) == 10 and (results["ratio"] >= 1).all()
    assert pd.read_csv(tmp_path / "wdro_states.csv")["state"].tolist() == ["TX"]
    assert (tmp_path / "wdro_states.png").stat().st_size and "lipschitz" in capsys.readouterr().out


def test_the_table_of_states_sets_both_bounds_beside_the_real_gap():
    acs = load_acs_income("OK")
    parts = acs.data, acs.target, acs.sensitive["SEX"]
    rows = {"CO": slice(800), "TX": slice(800, 1000)}
    states = {name: Dataset(*(part[at] for part in parts)) for name, at in rows.items()}
    row = wdro.state_shift(states)[0].iloc[0]
    for name in ("error", "gap"):
        assert row[f"{name} at home"] < row[f"{name}, mix of cells"]
        assert row[f"{name}, mix of cells"] <= row[f"{name}, any mix"] + 1e-12
        assert 0 < row[f"{name} there"] < row[f"{name}, ball lower"] <= row[f"{name}, ball upper"]


def test_an_absent_state_is_named(national):
    with pytest.raises(ValueError, match=r"no rows of \['NY'\]"):
        wdro.read_states(national, ["NY"])
