"""A table saved as people save it, and read with pandas: the clean result, or the cause."""

import io
import unicodedata
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest

from skfairdro import ConstrainedNNClassifier, audit

ROWS = 400
rng = np.random.default_rng(0)
PEOPLE = pd.DataFrame(
    {
        "age": rng.integers(18, 70, ROWS),
        "gain": rng.integers(0, 9000, ROWS) + 0.5,
        "work": rng.choice(["Private", "Café", "?"], ROWS),
        "sex": rng.choice(["Female", "Male"], ROWS),
    }
)
PEOPLE["income"] = np.where(PEOPLE["age"] + 15 * (PEOPLE["sex"] == "Male") > 55, ">50K", "<=50K")
CLEAN = PEOPLE.to_csv(index=False, lineterminator="\n")
HEADER = CLEAN.partition("\n")[0] + "\n"


def read(text, encoding="utf-8", **options):
    return pd.read_csv(io.BytesIO(text.encode(encoding)), **options)


def changed(column, change, every=10):
    """The file, with ``change`` made to some values of a column."""
    table = PEOPLE.astype({column: object})
    table.loc[::every, column] = table.loc[::every, column].map(change)
    return table.to_csv(index=False)


def fit(table, pos_label=">50K"):
    model = ConstrainedNNClassifier(
        sensitive_columns="sex", pos_label=pos_label, hidden_layer_sizes=(), random_state=0
    ).set_params(bound=0.15, module="mlp", max_epochs=5, learning_rate=0.1)
    return model.fit(table.drop(columns="income"), table["income"])


@cache
def clean_model():
    return fit(read(CLEAN))


def report(table):
    return audit(clean_model(), table.drop(columns="income"), table["income"]).groups


HARMLESS = {
    "Windows line ends": (CLEAN.replace("\n", "\r\n"), {}),
    "old Mac line ends": (CLEAN.replace("\n", "\r"), {}),
    "byte-order mark": (CLEAN, {"encoding": "utf-8-sig"}),
    "tabs": (CLEAN.replace(",", "\t"), {"sep": "\t"}),
    "semicolons": (PEOPLE.to_csv(index=False, sep=";", decimal=","), {"sep": ";", "decimal": ","}),
    "spaces after commas": (CLEAN.replace(",", ", "), {"skipinitialspace": True}),
    "blank lines": (CLEAN.replace("\n", "\n\n"), {}),
    "whole numbers with a point": (changed("age", float), {}),
    "nullable types": (CLEAN, {"dtype_backend": "numpy_nullable"}),
    "Arrow types": (CLEAN, {"dtype_backend": "pyarrow"}),
    "categories": (CLEAN, {"dtype": dict.fromkeys(["work", "sex", "income"], "category")}),
}
REFUSED = {
    "? for a number": (changed("age", lambda _: "?"), r"'age'.*'\?'"),
    "spreadsheet error": (changed("age", lambda _: "#DIV/0!", ROWS), "'age'.*#DIV/0!"),
    "thousands commas": (changed("gain", "{:,}".format, 1), "'gain'.*(numbers as text|convert)"),
    "infinity": (changed("gain", lambda _: np.inf), "'gain' contains infinity"),
    "header repeated": (CLEAN + HEADER, "'income'|'age'"),
    "rows of bare separators": (CLEAN + ",,,,\n", "column '(income|sex)'.*missing"),
    "empty label": (changed("income", lambda _: ""), "'income'.*missing"),
    "empty group": (changed("sex", lambda _: ""), "'sex' has missing values"),
    "space before every label": (changed("income", " {}".format, 1), "' >50K'"),
    "no rows": (HEADER, "at least one row|no rows"),
}
WARNED = {
    "case in groups": (changed("sex", str.upper), "'sex'.*letter case.*'MALE', 'Male'"),
    "spaces in groups": (changed("sex", "{} ".format), "'sex'.*outer spaces.*'Male '"),
    "? for a group": (changed("sex", lambda _: "?"), r"'sex'.*'\?'.*missing"),
}
RESPELT = {
    "case in levels": (changed("work", str.lower), "'work'.*letter case"),
    "accents as macOS stores them": (
        changed("work", lambda text: unicodedata.normalize("NFD", text)),
        "'work'.*Unicode form",
    ),
}
TWIN_LABELS = {
    "final dot": (changed("income", "{}.".format), "'income'.*K\\.'.*final dot"),
    "letter case": (changed("income", str.lower), "'income'.*k'.*letter case"),
    "spaces": (changed("income", " {}".format), "'income'.*outer spaces"),
}


@pytest.mark.parametrize("kind", HARMLESS)
def test_a_harmless_difference_gives_the_clean_result(kind):
    text, options = HARMLESS[kind]
    options = dict(options)
    table, inputs = read(text, options.pop("encoding", "utf-8"), **options), PEOPLE.iloc[:, :-1]
    with warnings.catch_warnings(action="error", category=UserWarning):
        found = fit(table).predict_proba(table.drop(columns="income"))
    np.testing.assert_array_equal(found, clean_model().predict_proba(inputs))
    np.testing.assert_equal(report(table).to_dict(), report(PEOPLE).to_dict())


@pytest.mark.parametrize("use", [fit, report])
@pytest.mark.parametrize("kind", REFUSED)
def test_an_unreadable_column_is_refused_with_the_cause(kind, use):
    text, message = REFUSED[kind]
    with pytest.raises(ValueError, match=message):
        use(read(text))


@pytest.mark.parametrize("use", [fit, report])
@pytest.mark.parametrize("kind", WARNED)
def test_a_doubtful_spelling_is_named(kind, use):
    text, message = WARNED[kind]
    with warnings.catch_warnings(action="ignore"), pytest.warns(UserWarning, match=message):
        use(read(text))


@pytest.mark.parametrize("kind", RESPELT)
def test_another_spelling_of_a_level_is_named_at_fit_and_is_that_level_afterwards(kind):
    text, message = RESPELT[kind]
    with warnings.catch_warnings(action="ignore"), pytest.warns(UserWarning, match=message):
        fit(read(text))
    with warnings.catch_warnings(action="error", category=UserWarning):
        np.testing.assert_equal(report(read(text)).to_dict(), report(PEOPLE).to_dict())


@pytest.mark.parametrize("kind", TWIN_LABELS)
def test_a_label_that_is_spelt_in_two_ways_is_refused(kind):
    text, message = TWIN_LABELS[kind]
    with pytest.raises(ValueError, match=message):
        fit(read(text), pos_label=None)
    with pytest.raises(ValueError, match=r"'income'.*not among the classes"):
        report(read(text))


def test_a_question_mark_does_not_become_a_class_in_silence():
    with pytest.warns(UserWarning, match=r"'income'.*'\?'.*missing label"):
        fit(read(changed("income", lambda _: "?")), pos_label=None)


def test_a_saved_index_is_refused_and_a_separator_at_the_end_is_harmless():
    with pytest.raises(ValueError, match="'Unnamed: 0' looks like a saved row index"):
        fit(read(PEOPLE.to_csv()))
    table = read(CLEAN.replace("\n", ",\n"))
    found = fit(table).predict(table.drop(columns="income"))
    assert np.mean(found == clean_model().predict(PEOPLE.iloc[:, :-1])) > 0.95
    with pytest.raises(ValueError, match="Unnamed"):
        report(table)


def test_a_question_mark_among_levels_acts_as_the_missing_level():
    table = read(CLEAN, na_values="?")
    assert table["work"].isna().any()
    found = fit(table).predict_proba(table.drop(columns="income"))
    np.testing.assert_allclose(found, clean_model().predict_proba(PEOPLE.iloc[:, :-1]), atol=1e-5)
