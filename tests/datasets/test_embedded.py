import pytest

from skfairdro.datasets import load_acs_income, load_letter, load_satimage


@pytest.mark.parametrize(("state", "rows", "rate"), [("CO", 31306, 0.414), ("ok", 17917, 0.282)])
def test_acs_income_has_the_published_size_and_rate(state, rows, rate):
    acs = load_acs_income(state)
    assert len(acs.data) == len(acs.target) == len(acs.sensitive) == rows
    assert set(acs.target) == {0, 1}
    assert acs.target.mean() == pytest.approx(rate, abs=1e-3)


def test_acs_income_types_categories_and_sets_sex_and_race_apart():
    acs = load_acs_income()
    assert list(acs.data.select_dtypes("category")) == ["COW", "MAR", "OCCP", "POBP", "RELP"]
    assert list(acs.data.select_dtypes("int64")) == ["AGEP", "SCHL", "WKHP"]
    assert acs.feature_names == list(acs.data)
    assert set(acs.sensitive["SEX"]) == {1, 2}
    assert set(acs.sensitive["RAC1P"]) == set(range(1, 10))


@pytest.mark.parametrize("state", ["CA", None, ["CO"], "../letter"])
def test_a_state_that_is_not_embedded_points_to_fetch_acs(state):
    with pytest.raises(ValueError, match=r"state must be 'CO' or 'OK'.*fetch_acs"):
        load_acs_income(state)


@pytest.mark.parametrize(("load", "highest"), [(load_letter, 15), (load_satimage, 157)])
def test_multiclass_tables_are_complete_and_credited(load, highest):
    bunch = load()
    assert (bunch.data.dtypes == "int64").all()
    assert bunch.data.to_numpy().max() == highest
    assert bunch.target.notna().all()
    assert "CC BY 4.0" in bunch.DESCR
