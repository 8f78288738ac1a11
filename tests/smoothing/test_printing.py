"""Certificates name the columns that they hold fixed, and remain DataFrames in every other way."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from skfairdro import SmoothedClassifier

X = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=["age", "<kids>", "cars"])
Y = X["age"] > 0
SENTENCE = "Held fixed: <kids>, cars. No change to these is certified."


def fit(feature_scale):
    model = SmoothedClassifier(LogisticRegression(), feature_scale=feature_scale, random_state=0)
    return model.fit(X, Y)


def test_every_table_prints_the_fixed_columns():
    model = fit({"age": 1})
    table = model.certify(X, 200)
    reports = [model.class_certified_accuracy(X, Y, radius, 200) for radius in (0.1, [0, 0.1])]
    for shown in (table, table.head(), *reports, model.worst_class_report(X, Y, 0.1, 200).T):
        assert str(shown).endswith(f"\n{SENTENCE}")
        assert "Held fixed: &lt;kids&gt;, cars." in shown._repr_html_()
    assert "Held fixed" not in table.to_csv() + table.to_string() + table.to_html()


def test_nothing_is_held_where_all_move_and_nothing_is_said_where_tables_disagree():
    assert "Held fixed" not in repr(fit(None).certify(X, 200))
    joined = pd.concat([fit({name: 1}).certify(X, 200) for name in ("age", "cars")])
    assert repr(joined) == repr(pd.DataFrame(joined))


@pytest.mark.parametrize(
    "copy",
    [
        pd.DataFrame,
        lambda table: pickle.loads(pickle.dumps(table)),
        lambda table: pd.concat([table[:7], table[7:]]),
        lambda table: pd.read_parquet(io.BytesIO(table.to_parquet())),
    ],
)
def test_it_equals_its_copies(copy):
    table = fit({"age": 1}).certify(X, 200)
    pd.testing.assert_frame_equal(table, copy(table))
    pd.testing.assert_frame_equal(copy(table), table, check_frame_type=False)


def test_a_plain_frame_is_not_taken_for_one():
    assert not isinstance(X, type(fit(None).certify(X, 200)))


def test_its_pickle_keeps_the_attrs_and_opens_without_the_package():
    table = fit({"age": 1}).certify(X, 200)
    saved = pickle.dumps(table)
    assert b"skfairdro" not in saved and pickle.loads(saved).attrs == table.attrs
