import re
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skorch
from scipy import sparse
from sklearn.dummy import DummyClassifier

from skfairdro import (
    ConstrainedNNClassifier,
    SmoothedClassifier,
    WDROBoundEstimator,
    WDROBoundRegressor,
    audit,
)
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.groups.encode import encode_groups
from skfairdro._utils import limits
from skfairdro.metrics import fairness_gap, worst_subgroups
from skfairdro.wdro import estimate_radius, profile_radius

ROWS = limits.LEVELS.most + 1
rng = np.random.default_rng(0)
X = pd.DataFrame({"hours": rng.normal(size=ROWS)})
Y, SEX = rng.integers(0, 2, ROWS), rng.integers(0, 2, ROWS)
IDS = pd.Series([f"person-{row}" for row in range(ROWS)], name="badge")
FAIR = [
    ConstrainedNNClassifier(),
    SmoothedClassifier(ConstrainedNNClassifier()),
    WDROBoundEstimator(ConstrainedNNClassifier()),
]
CLASSIFIERS = [*FAIR, SmoothedClassifier(), WDROBoundEstimator()]


@pytest.fixture(autouse=True)
def _nothing_trains(monkeypatch):
    monkeypatch.setattr(
        skorch.NeuralNet, "__init__", lambda *_, **__: pytest.fail("training began")
    )


def refused(limit, subject, cause=""):
    words = f"{limit.unit}, past the limit of {limit.most:,}."
    return pytest.raises(ValueError, match=f"{subject}.*{re.escape(words)}.*{cause}")


class Unasked(DummyClassifier):
    def predict(self, X):
        pytest.fail("the model was asked first")


@pytest.mark.parametrize("model", [*CLASSIFIERS, WDROBoundRegressor()], ids=repr)
def test_an_identifier_among_the_inputs_is_refused_by_column(model):
    groups = {} if isinstance(model, WDROBoundRegressor) else {"sensitive_features": SEX}
    with refused(limits.LEVELS, "'badge'", "identifier"):
        model.fit(X.assign(badge=IDS), Y, **groups)


def test_levels_that_a_stream_only_declares_count_too():
    first = X[:100].assign(badge=IDS.astype("category")[:100])
    with refused(limits.LEVELS, "'badge'"):
        ConstrainedNNClassifier().partial_fit(first, Y[:100], sensitive_features=SEX[:100])


@pytest.mark.parametrize("model", CLASSIFIERS, ids=repr)
def test_an_identifier_as_the_label_is_refused_by_column(model):
    with refused(limits.CLASSES, "'badge'", "identifier"):
        model.fit(X, IDS, sensitive_features=SEX)


@pytest.mark.parametrize("model", FAIR, ids=repr)
def test_an_identifier_as_the_group_is_refused_by_column(model):
    with refused(limits.GROUPS, "'badge'", "identifier"):
        model.fit(X, Y, sensitive_features=IDS)


def test_an_identifier_as_the_label_is_refused_before_any_vote():
    model = SmoothedClassifier(DummyClassifier()).fit(X[:20], Y[:20])
    with refused(limits.CLASSES, "y", "identifier"):
        model.certified_accuracy(X, np.arange(ROWS), radius=0.1)


def test_an_audit_refuses_identifiers_before_it_asks_the_model():
    model = Unasked().fit(X, Y)
    with refused(limits.GROUPS, "'badge'", "identifier"):
        audit(model, X, Y, sensitive_features=IDS)
    with refused(limits.CLASSES, "'badge'", "identifier"):
        audit(model, X, IDS, sensitive_features=SEX)


def test_columns_that_only_together_make_too_many_groups_are_refused():
    columns = rng.integers(0, 200, (ROWS, 2))
    with refused(limits.GROUPS, "columns combined"):
        fairness_gap(Y, Y, sensitive_features=columns, constraint="demographic_parity")


@pytest.mark.parametrize(
    ("limit", "shape", "depth"),
    [(limits.SUBGROUPS, (ROWS, 4), 2), (limits.MEMBERSHIPS, (2000, 60), 5)],
)
def test_too_many_subgroups_are_refused(limit, shape, depth):
    model, rows = ConstrainedNNClassifier(subgroup_depth=depth, min_group_size=1), slice(shape[0])
    with refused(limit, f"subgroup_depth={depth}"):
        model.fit(X[rows], Y[rows], sensitive_features=rng.integers(0, 300, shape))


def test_a_search_over_too_many_columns_is_refused():
    columns = rng.integers(0, 2, (100, limits.SEARCH_COLUMNS.most + 1))
    with refused(limits.SEARCH_COLUMNS, "sensitive_features"):
        worst_subgroups(None, Y[:100], sensitive_features=columns)


def test_the_exact_constant_of_a_large_net_is_refused(monkeypatch):
    monkeypatch.undo()
    model = WDROBoundEstimator(max_epochs=0, random_state=0).fit(X[:20], Y[:20])
    with refused(limits.PATTERN_UNITS, "The network"):
        model.certify(X[:20], Y[:20], method="exact")


@pytest.mark.parametrize(
    ("limit", "call"),
    [
        (limits.MOVABLE_CELLS, lambda wide: WDROBoundEstimator().fit(wide, Y)),
        (limits.PROFILE_COLUMNS, profile_radius),
        (limits.TRANSPORT_ROWS, lambda _: estimate_radius(X, X, max_rows=ROWS)),
    ],
)
def test_a_dense_table_past_a_limit_is_never_allocated(limit, call):
    wide = sparse.eye_array(ROWS, limits.PROFILE_COLUMNS.most + 1, format="csr")
    tracemalloc.start()
    try:
        with refused(limit, ""):
            call(wide)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_input_at_a_limit_is_accepted():
    most = limits.GROUPS.most
    assert encode_groups(np.arange(2 * most) % most).n_groups == most
    most = limits.LEVELS.most
    codes = (np.arange(5 * most) % most)[:, None]
    assert len(ColumnEncoder.fit(codes, categorical_features=[0]).levels[0]) == most


def test_the_manual_states_every_limit():
    page = (Path(__file__).parents[1] / "docs" / "guide" / "limits.md").read_text("utf-8")
    stated = re.findall(r"^\|[^|]+\| ([\d,]+) \|", page, flags=re.MULTILINE)
    known = [value for value in vars(limits).values() if isinstance(value, limits.Limit)]
    assert sorted(stated) == sorted(f"{limit.most:,}" for limit in known)
