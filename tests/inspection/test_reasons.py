from functools import partial
from itertools import combinations
from math import comb

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator
from skfairdro._models.stack import ModelStack
from skfairdro._shapley import rows as explain
from skfairdro._shapley import walks as shapley
from skfairdro._utils import limits
from skfairdro.inspection import ReasonsDisplay, contributions, reason_codes

NET = {"module": "mlp", "hidden_layer_sizes": (128, 64), "max_epochs": 8, "random_state": 0}


class Formula:
    """A classifier whose decision function is any function of a table."""

    def __init__(self, function, classes=(0, 1)):
        self.decision_function, self.classes_ = function, np.array(classes)


def loans(n=400):
    """Categories, text and missing values, in no order of type; the labels have an interaction."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "home": pd.Categorical(rng.choice(["own", "rent", None], n)),
            "income": rng.normal(50, 10, n),
            "sex": rng.choice(["f", "m"], n),
            "debt": np.where(rng.random(n) < 0.2, np.nan, rng.normal(size=n)),
            "job": rng.choice(["clerk", "nurse", "driver"], n),
            "late": rng.integers(0, 4, n),
        },
        index=pd.Index(np.arange(n)[::-1] + 1000, name="id"),
    )
    merit = (X.income - 50) / 10 * (1 + (X.home == "own")) - X.debt.fillna(1) * X.late
    return X, (merit + (X.job == "nurse") + rng.normal(size=n) > 0).astype(int)


def fair_net(X, y, kind=ConstrainedNNClassifier, **options):
    return kind(bound=0.2, sensitive_columns="sex", threshold=0.4, **NET | options).fit(X, y)


def brute_force(score, X, reference):
    """Shapley's formula as it is printed."""
    names, d = list(X), X.shape[1]
    rows = X.iloc[np.repeat(np.arange(len(X)), len(reference))].reset_index(drop=True)
    others = pd.concat([reference] * len(X), ignore_index=True)
    worth = {
        frozenset(kept): score(others.assign(**{name: rows[name] for name in kept}))
        .reshape(len(X), -1)
        .mean(axis=1)
        for size in range(d + 1)
        for kept in combinations(names, size)
    }
    return np.transpose(
        [
            sum(
                (worth[kept | {name}] - value) / (d * comb(d - 1, len(kept)))
                for kept, value in worth.items()
                if name not in kept
            )
            for name in names
        ]
    )


def assert_close(found, expected, tolerance=1e-9):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def estimated(model, X, reference):
    """``contributions`` by the design for large inputs, whatever their size."""
    solve = partial(shapley.estimated_values, n_pairs=512)
    return explain.explain(model, ModelStack.of(model), X, reference, solve)


either_design = pytest.mark.parametrize("contributions", [contributions, estimated])


@pytest.fixture
def only_the_stem(monkeypatch):
    monkeypatch.setattr(explain, "ModelGame", lambda *_: pytest.fail("the slow path was taken"))


@pytest.mark.parametrize("module", ["mlp", "curves"])
@pytest.mark.parametrize("sizes", [(128, 64), ()])
def test_a_net_matches_brute_force(sizes, module, only_the_stem):
    X, y = loans()
    model = fair_net(X, y, hidden_layer_sizes=sizes, module=module)
    found = contributions(model, X[:8], reference=X[100:160])
    assert_close(found, brute_force(model.decision_function, X[:8], X[100:160]))
    assert found.index.equals(X.index[:8]) and found.columns.equals(X.columns)
    assert (found.pop("sex") == 0).all() and (found != 0).all().all()


def test_the_estimate_is_within_the_stated_tolerance():
    X, y = loans(1500)
    model = fair_net(X, y)
    exact = brute_force(model.decision_function, X[:5], X)
    found = contributions(model, X[:5], reference=X)
    error, size = found.to_numpy() - exact, np.sqrt(np.mean(exact**2))
    assert 1e-6 < np.sqrt(np.mean(error**2)) < 0.05 * size
    base = model.decision_function(X).mean()
    assert found.attrs == {"score": "decision_function", "base_value": pytest.approx(base)}
    assert_close(found.sum(axis=1), model.decision_function(X[:5]) - base)


@pytest.mark.parametrize("n_reference", [1, 300, 30_000])
def test_an_additive_score_is_exact_for_any_reference(n_reference):
    rng = np.random.default_rng(0)
    X, reference = rng.normal(size=(3, 20)), rng.lognormal(size=(n_reference, 20))
    weights = np.append(0, rng.normal(size=19))
    found = contributions(Formula(lambda X: X**2 @ weights), X, reference=reference)
    assert_close(found, weights * (X**2 - (reference**2).mean(axis=0)))
    assert (found[0] == 0).all()


def test_interactions_of_two_columns_are_exact_for_a_small_reference():
    rng = np.random.default_rng(0)
    X, reference, pairs = (rng.normal(size=(n, 20)) for n in (3, 50, 20))
    found = contributions(Formula(lambda X: (X @ pairs * X).sum(1)), X, reference=reference)
    x, slopes = X[:, None], (pairs + pairs.T) / 2
    assert_close(found, ((x - reference) * ((x + reference) @ slopes)).mean(axis=1))


@given(st.integers(1, 14), st.integers(1, 700), st.integers(0, 2**16))
def test_values_sum_to_the_score_and_are_linear_in_it(n_columns, n_reference, seed):
    rng = np.random.default_rng(seed)
    X, reference = (rng.integers(-2, 3, (n, n_columns + 1)) for n in (2, n_reference))
    weights = np.vstack([rng.normal(size=(n_columns, 3)), np.zeros(3)])

    def score(X):
        return np.tanh(X @ weights).prod(axis=1)

    found = contributions(Formula(score), X, reference=reference)
    assert_close(found.sum(axis=1), score(X) - score(reference).mean())
    assert (found[n_columns] == 0).all()
    assert_close(contributions(Formula(lambda X: 4 * score(X)), X, reference=reference), 4 * found)


@pytest.mark.parametrize("module", ["mlp", "resnet"])
@either_design
def test_a_row_does_not_depend_on_the_others(module, contributions):
    X, y = loans()
    model = fair_net(X, y, module=module, hidden_layer_sizes=(16, 16))
    together = contributions(model, X[:4], reference=X[:200])
    for rows in ([3, 1, 1], [2]):
        found = contributions(model, X.iloc[rows], reference=X[:200])
        pd.testing.assert_frame_equal(found, together.iloc[rows], check_exact=True)
    assert (together["sex"] == 0).all()


def test_both_paths_agree():
    X, y = loans(700)
    model = fair_net(X, y)
    X, opaque = X.drop(columns="sex"), Formula(model.decision_function)
    assert_close(estimated(opaque, X[:3], X), estimated(model, X[:3], X))


def test_a_wide_table_is_scored_in_parts():
    rng, calls = np.random.default_rng(0), []
    X, reference, weights = (rng.normal(size=(n, 140)) for n in (1, 64, 1))
    model = Formula(lambda rows: calls.append(len(rows)) or rows @ weights[0])
    assert_close(contributions(model, X, reference=reference), weights * (X - reference.mean(0)))
    assert max(calls) < 2 * 64 * 140 < sum(calls)


def test_containers_and_wrappers_keep_the_fast_path(only_the_stem):
    X, y = loans()
    model = fair_net(X, y)
    expected = contributions(model, X[:3], reference=X[:20])
    frozen = FrozenEstimator(model)
    for outer in (frozen, make_pipeline(model), WDROBoundEstimator(frozen).fit(X, y)):
        assert contributions(outer, X[:3], reference=X[:20]).equals(expected)
    blind = X.drop(columns="sex")
    assert contributions(model, blind[:3], reference=blind[:20]).equals(expected[list(blind)])


class Squashed(ConstrainedNNClassifier):
    def decision_function(self, X):
        return np.tanh(super().decision_function(X))


class Bent(torch.nn.Module):
    def __init__(self, stem):
        super().__init__()
        self.stem = stem

    def forward(self, numeric, codes):
        return self.stem(numeric, codes).tanh()


@pytest.mark.parametrize("change", ["subclass", "method", "hook", "global hook", "stem"])
def test_an_altered_net_is_explained_as_it_is(change, request):
    X, y = loans()
    model = fair_net(X, y, Squashed if change == "subclass" else ConstrainedNNClassifier)
    own, module = model.decision_function, model.module_
    if change == "method":
        model.decision_function = lambda X: own(X) + X["late"].to_numpy() * (X["sex"] == "f").values
    elif change == "hook":
        module.stem.register_forward_hook(lambda _, __, output: output.tanh())
    elif change == "global hook":
        register = torch.nn.modules.module.register_module_forward_hook
        request.addfinalizer(register(lambda _, __, output: output.tanh()).remove)
    elif change == "stem":
        module.stem = Bent(module.stem)
    found = contributions(model, X[:2], reference=X[:9])
    assert_close(found, brute_force(model.decision_function, X[:2], X[:9]))


class Curved(Bent):
    """Each column's term is curved, and that of ``debt`` joins its value with its indicator."""

    levels = property(lambda self: self.stem.levels)

    def forward(self, numeric, codes):
        return self.stem(numeric.cos(), codes) + (numeric[:, [1]] + numeric[:, [3]]).exp()


def test_a_stem_need_only_be_additive(only_the_stem):
    X, y = loans()
    model = fair_net(X, y)
    model.module_.stem = Curved(model.module_.stem)
    found = contributions(model, X[:8], reference=X[:20])
    assert_close(found, brute_force(model.decision_function, X[:8], X[:20]))


def test_a_search_over_a_pipeline_is_explained_by_raw_column():
    X, y = loans()
    X["note"] = np.where(y, "paid early", "paid late twice")
    columns = make_column_transformer(
        (StandardScaler(), ["income", "late"]),
        (OneHotEncoder(), ["home", "job"]),
        (CountVectorizer(), "note"),
    )
    pipeline = make_pipeline(columns, LogisticRegression())
    model = GridSearchCV(pipeline, {"logisticregression__C": [1]}, cv=2).fit(X, y)
    found = contributions(model, X[:2], reference=X[:9])
    assert_close(found, brute_force(model.decision_function, X[:2], X[:9]))
    assert (found[["sex", "debt"]] == 0).all().all()


@either_design
def test_a_column_withheld_inside_a_pipeline_gets_nothing(people, contributions):
    X, y, sex = people
    X = X.assign(sex=(sex == "f") * 1.0)
    net = ConstrainedNNClassifier(bound=0.2, sensitive_columns=[2], **NET)
    model = make_pipeline(StandardScaler(copy=False), net).fit(X.copy(), y)
    before = X.copy()
    found = contributions(model, X[:3], reference=X)
    assert (found["sex"] == 0).all() and X.equals(before)
    scores = model.decision_function(before)
    assert_close(found.sum(axis=1), scores[:3] - scores.mean())


@pytest.mark.parametrize(
    "model",
    [
        RandomForestClassifier(5, random_state=0),
    ],
)
def test_without_a_decision_function_the_probability_is_explained(people, model):
    X, y, _ = people
    found = contributions(model.fit(X, y), X[:3], reference=X[:20])
    assert found.attrs["score"] == "predict_proba"
    assert_close(found, brute_force(lambda X: model.predict_proba(X)[:, 1], X[:3], X[:20]))


def test_a_smoothed_model_is_explained_by_its_median_logit(people):
    X, y, _ = people
    model = SmoothedClassifier(hidden_layer_sizes=(), max_epochs=5, n_samples=100, random_state=0)
    found = contributions(model.fit(X, y), X[:3], reference=X[:20])
    assert found.attrs["score"] == "decision_function"
    assert_close(found, brute_force(model.decision_function, X[:3], X[:20]))


def test_lightgbm_reads_its_categories():
    X, y = loans()
    X = X.astype({"job": "category", "sex": "category"})
    model = pytest.importorskip("lightgbm").LGBMClassifier(n_estimators=9, n_jobs=1, verbose=-1)
    expected = brute_force(model.fit(X, y).decision_function, X[:1], X[:20])
    alone = X[:1].astype({"job": object}).astype({"job": "category"})
    assert_close(contributions(model, alone, reference=X[:20]), expected)


@either_design
def test_an_applicant_need_not_have_the_types_of_the_reference(contributions):
    X, y = loans()
    X = X.astype({"job": "category", "sex": "category"})
    record = {"home": "boat", "income": 41, "sex": "f", "debt": None, "job": "nurse", "late": 1.5}
    applicant = pd.DataFrame([record]).astype(dict.fromkeys(["home", "sex", "job"], "category"))
    for model in (fair_net(X, y), HistGradientBoostingClassifier(max_iter=9).fit(X, y)):
        found = contributions(model, applicant, reference=X[:20])
        expected = model.decision_function(applicant) - model.decision_function(X[:20]).mean()
        assert_close(found.sum(axis=1), expected)


def test_none_and_nan_may_differ():
    X, reference = (pd.DataFrame({"a": [blank]}, dtype=object) for blank in (None, np.nan))
    model = Formula(lambda X: np.array([value is None for value in X["a"]]))
    assert estimated(model, X, reference).loc[0, "a"] == pytest.approx(1)


@pytest.mark.parametrize("module", ["mlp", "resnet"])
@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_other_frames_give_the_same_values(convert, module):
    X, y = loans()
    X = X.reset_index(drop=True).astype({"home": object})
    model = fair_net(X, y.to_numpy(), module=module, hidden_layer_sizes=(16,))
    expected = contributions(model, X[:3], reference=X[:20])
    rows = convert(X[:3].astype({"late": float, "job": "category"}))
    pd.testing.assert_frame_equal(contributions(model, rows, reference=convert(X[:20])), expected)


@either_design
def test_a_model_receives_the_container_of_x(contributions):
    X = np.random.default_rng(0).poisson(0.7, (9, 3))
    for convert, score in [
        (sparse.csr_matrix, lambda X: X.toarray().sum(axis=1)),
        (sparse.coo_array, lambda X: X.toarray().sum(axis=1)),
        (pl.DataFrame, lambda X: X.sum_horizontal()),
        (np.ndarray.tolist, lambda X: X.sum(axis=1).astype(float)),
    ]:
        found = contributions(Formula(score), convert(X[:2]), reference=convert(X))
        assert_close(found, X[:2] - X.mean(axis=0))


def test_a_net_reads_sparse_rows(only_the_stem):
    X = np.random.default_rng(0).poisson(0.3, (200, 30)).astype(float)
    model = ConstrainedNNClassifier(None, **NET).fit(sparse.csr_array(X), X[:, 0] > 0)
    found = contributions(model, sparse.csr_array(X[:2]), reference=sparse.csr_array(X))
    assert found.equals(contributions(model, X[:2], reference=X))


def test_new_levels_are_screened_as_in_predict():
    X, y = loans()
    model = fair_net(X, y, handle_unknown="error")
    with pytest.raises(ValueError, match="'job' has levels that the fit did not see"):
        contributions(model, X[:1].assign(job="pilot"), reference=X[:9])


def test_reasons_are_ranked_and_never_in_favour():
    X = pd.DataFrame([[-1, -3, 2, 0], [1, 2, 3, 0], [-1, -1, -2, -1]], [7, 7, 5], list("abcd"))
    model, zeros = Formula(lambda X: X.sum(axis=1)), 0 * X
    found = reason_codes(model, X, reference=zeros, top=3, pos_label=1)
    assert found.index.equals(X.index) and list(found) == ["reason_1", "reason_2", "reason_3"]
    assert found.to_numpy().tolist() == [["b", "a", None], [None] * 3, ["c", "a", "b"]]
    found = reason_codes(model, X.to_numpy(), reference=zeros.to_numpy(), top=5, pos_label=0)
    assert found.iloc[1].tolist() == [2, 1, 0, None, None]


def test_the_favourable_class_is_the_models_own(people, quick):
    X, y, sex = people
    labels = np.where(y, "granted", "refused")
    model = ConstrainedNNClassifier(bound=0.5, pos_label="granted", **quick)
    model = make_pipeline(model.fit(X, labels, sensitive_features=sex))
    poor = pd.DataFrame({"a": [-3.0], "b": [1.0]})
    assert reason_codes(model, poor, reference=X, top=2).iloc[0].tolist() == ["a", None]
    assert reason_codes(model, poor, reference=X, pos_label="refused").iloc[0, 0] == "b"
    display = ReasonsDisplay.from_estimator(model, poor, reference=X)
    assert display.contributions["a"] < 0 and "(“granted”)" in display.ax_.get_xlabel()
    plt.close(display.figure_)


@pytest.mark.parametrize("labels", [[0, 1], [False, True], ["refused", "granted"]])
def test_the_favourable_class_is_never_guessed(people, quick, labels):
    X, y, _ = people
    for model in (LogisticRegression(), ConstrainedNNClassifier(None, **quick)):
        model.fit(X, np.take(labels, y))
        for explained in (reason_codes, ReasonsDisplay.from_estimator):
            with pytest.raises(ValueError, match="pos_label"):
                explained(model, X[:1], reference=X)
    display = ReasonsDisplay(contributions(model, X[:1], reference=X).iloc[0]).plot()
    assert display.ax_.get_xlabel() == "Effect on the score"
    plt.close(display.figure_)


def test_mistakes_are_named(people):
    X, y, _ = people
    model, rng = LogisticRegression().fit(X, y), np.random.default_rng(0)
    for error, words, changed in [
        (ValueError, "two classes, and model has 3", {"model": Formula(None, ["a", "b", "c"])}),
        (TypeError, "has no classes_", {"model": LinearRegression().fit(X, y)}),
        (NotFittedError, "not fitted", {"model": LogisticRegression()}),
        (ValueError, "not finite", {"model": Formula(lambda X: np.full(len(X), np.inf))}),
        (ValueError, "at random", {"model": Formula(lambda X: rng.random(len(X)))}),
        (ValueError, "reference must be a table", {"reference": X[:0]}),
        (ValueError, "reference must be a table", {"reference": None}),
        (ValueError, "reference must be a table", {"reference": X.mean()}),
        (ValueError, "only one has 'b'", {"reference": X[["a"]]}),
        (ValueError, "the order differs", {"reference": X[["b", "a"]]}),
        (ValueError, "same kind of table", {"reference": X.to_numpy()}),
        (ValueError, "top must be an integer", {"top": 0}),
        (ValueError, "top has .* past the limit", {"top": 10**9}),
        (ValueError, "pos_label='yes' is not one of", {"pos_label": "yes"}),
    ]:
        with pytest.raises(error, match=words):
            reason_codes(**{"model": model, "X": X[:1], "reference": X, "pos_label": 1} | changed)


def test_limits_are_checked_before_the_model_is_asked():
    model, most = Formula(lambda _: pytest.fail("asked")), limits.EXPLAINED_COLUMNS.most
    wide, long = sparse.csr_array((1, most + 1)), sparse.csr_array((20_001, most))
    with pytest.raises(ValueError, match="X has 1,001 columns to explain, past the limit"):
        contributions(model, wide, reference=wide)
    with pytest.raises(ValueError, match="reference has 20,001,000 cells, past the limit"):
        contributions(model, long[:1], reference=long)


def test_the_display_shows_the_reasons_as_typed():
    names = ["$\\broken$", "_b", "c", "d", "e"]  # as mathematics, the first would fail to draw
    row = pd.Series([-2.0, 1.0, -0.5, 0.25, 0.0], names)
    values = [np.nan, "$\\worse$", 1, 2, 3]
    ax = plt.subplots()[1]
    display = ReasonsDisplay(row, values, "$\\worst$").plot(ax, top=1)
    display.figure_.canvas.draw()
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert labels == ["$\\broken$ = (missing)", "_b = $\\worse$", "3 other columns"]
    assert [bar.get_width() for bar in display.bars_] == [-2, 1, -0.25]
    plt.close(display.figure_)
    with pytest.raises(ValueError, match="X must be a table of one row"):
        ReasonsDisplay.from_estimator(None, np.ones((2, 2)), reference=None)
