"""A correction keeps its incumbent's monotone constraints, and claims only those that hold."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import preprocessing as pre
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    VotingClassifier,
)
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline

from skfairdro import ConstrainedNNClassifier, ConstrainedNNRegressor, SmoothedClassifier, audit

lightgbm, xgboost = pytest.importorskip("lightgbm"), pytest.importorskip("xgboost")
polars = pytest.importorskip("polars")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
SIGNS, LISTED = {"income": 1, "debt": -1}, [1, -1, 0]
PROVED = {"income": (1, "proved"), "debt": (-1, "proved")}


def applicants(n_rows, seed):
    """One group earns less, so that a free correction turns the effect of income round."""
    rng = np.random.default_rng(seed)
    group = rng.random(n_rows) < 0.5
    X = pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=["income", "debt", "region"])
    X["income"] += 1.5 * group - 0.75
    X["region"] += 0.3 * group
    score = np.tanh(2 * X["income"]) - X["debt"] + rng.normal(size=n_rows)
    return X, score, group


OLD, OLD_SCORE, _ = applicants(1500, 0)
X, SCORE, GROUP = applicants(3000, 1)
Y = (SCORE > 0) * 1


def boosting(signs=LISTED, kind=HistGradientBoostingClassifier):
    return kind(max_iter=15, max_depth=3, learning_rate=0.3, monotonic_cst=signs)


def light(**settings):
    return lightgbm.LGBMClassifier(n_estimators=8, verbose=-1, n_jobs=1, **settings)


def frozen(model, rows=OLD):
    return FrozenEstimator(model.fit(rows, (OLD_SCORE > 0) * 1))


def corrected(estimator, **settings):
    model = ConstrainedNNClassifier(estimator=estimator, max_epochs=20, random_state=0)
    model.set_params(**settings)
    return model.fit(X, Y, sensitive_features=GROUP)


def claims(estimator, rows=X, **settings):
    """The signs of a correction that has no bound to train for."""
    model = ConstrainedNNClassifier(None, estimator=estimator, **settings).fit(rows, Y)
    return {name: (sign, basis) for name, sign, basis in model.monotone_.itertuples()}


def worst_violation(model, signs=SIGNS):
    """The largest move against a sign, over a fine grid that goes past the training rows."""
    grid, worst = np.linspace(-5, 5, 120), 0.0
    rows = applicants(40, 2)[0].mask(np.eye(40, 3, dtype=bool))
    for name, sign in signs.items():
        tried = rows.loc[rows.index.repeat(len(grid))].assign(**{name: np.tile(grid, len(rows))})
        scores = getattr(model, "decision_function", model.predict)(tried)
        worst = max(worst, (-sign * np.diff(scores.reshape(len(rows), -1))).max())
    return worst


def test_an_empty_dict_drops_the_signs_and_a_correction_then_breaks_them():
    model = corrected(frozen(boosting()), monotonic_cst={})
    assert model.monotone_.empty and worst_violation(model) > 0.01


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"margin": None, "selection_rate": 0.3},
        {"margin": None, "max_epochs": 0},  # the repair alone
        {"hidden_layer_sizes": ()},
        {"confidence": 0.9, "bound": 0.1, "estimator": boosting(), "cv": 2},
    ],
)
def test_the_bound_is_met_and_no_sign_is_broken(settings):
    model = corrected(**{"estimator": frozen(boosting())} | settings)
    assert model.feasible_ and worst_violation(model) < 1e-12
    assert model.score(X, Y) > 0.65  # the commoner class has half of the rows
    assert list(model.monotone_.itertuples()) == [("income", 1, "proved"), ("debt", -1, "proved")]


def test_a_gap_is_closed_when_every_column_has_a_sign():
    rows = X[["income", "debt"]]
    model = ConstrainedNNClassifier(estimator=frozen(boosting([1, -1]), OLD[["income", "debt"]]))
    model.set_params(max_epochs=5, random_state=0).fit(rows, Y, sensitive_features=GROUP)
    assert model.feasible_ and model.score(rows, Y) > 0.68


def test_the_signs_outlast_saving_and_a_later_repair():
    model = pickle.loads(pickle.dumps(corrected(frozen(boosting()), bound=0.15)))
    rows, _, group = applicants(2000, 3)
    model.set_params(bound=0.06).enforce_bound(rows, sensitive_features=group)
    assert model.feasible_ and worst_violation(model) < 1e-12
    table = audit(model, rows[:200], sensitive_features=group[:200]).monotone
    assert table["constraint"].tolist() == ["rises", "falls", ""]


def test_a_regressor_keeps_them():
    estimator = boosting(kind=HistGradientBoostingRegressor)
    model = ConstrainedNNRegressor(bound=0.2, estimator=estimator, cv=2, random_state=0)
    model.fit(X, SCORE, sensitive_features=GROUP)
    assert model.feasible_ and len(model.monotone_) == 2 and worst_violation(model) < 1e-12
    assert model.score(X, SCORE) > 0.4  # debt alone explains that much


def test_the_net_under_a_vote_keeps_them():
    inner = ConstrainedNNClassifier(None, estimator=frozen(boosting()))
    model = SmoothedClassifier(inner, n_samples=8, random_state=0).fit(X[:100], Y[:100])
    assert len(model.estimator_.monotone_) == 2


def columns(*entries):
    return make_column_transformer(*entries, remainder="passthrough")


@pytest.mark.parametrize(
    "model",
    [
        boosting(SIGNS),
        RandomForestClassifier(3, max_depth=4, monotonic_cst=LISTED),
        light(mc="1,-1,0", mc_method="intermediate"),
        light(monotone_constraint=LISTED),
        xgboost.XGBClassifier(n_estimators=5, monotone_constraints="(1,-1)"),
        xgboost.XGBClassifier(n_estimators=5, monotone_constraints=SIGNS),
        ConstrainedNNClassifier(None, monotonic_cst=SIGNS, max_epochs=1),
        FixedThresholdClassifier(boosting(), threshold=0.4),
        make_pipeline(SimpleImputer(), pre.QuantileTransformer(), boosting()),
        make_pipeline(SelectKBest(k=2), pre.StandardScaler(), boosting([1, -1])),
        make_pipeline(
            columns((pre.FunctionTransformer(np.negative), ["debt"])), boosting([1, 1, 0])
        ),
        make_pipeline(
            columns(("passthrough", ["debt"]), (pre.Binarizer(), ["debt"])),
            boosting([-1, -1, 1, 0]),
        ),
    ],
)
def test_signs_are_read_and_followed_through_steps(model):
    assert claims(frozen(model)) == PROVED


def test_withheld_columns_and_arrays_do_not_shift_the_signs():
    rows = np.column_stack([GROUP, X])
    found = claims(frozen(boosting(), OLD.to_numpy()), rows, sensitive_columns=[0])
    assert found == {1: (1, "proved"), 2: (-1, "proved")}


def named(function):
    step = pre.FunctionTransformer(function, feature_names_out="one-to-one")
    return columns((step, ["debt"]))


@pytest.mark.parametrize(
    ("model", "held"),
    [
        (make_pipeline(named(np.exp), boosting([-1, 1, 0])), True),
        (make_pipeline(named(lambda debt: 1 - debt), boosting([1, 1, 0])), True),
        (make_pipeline(named(np.cos), boosting([-1, 1, 0])), False),
        (make_pipeline(columns(*[("passthrough", ["debt"])] * 2), boosting([-1, 0, 1, 0])), None),
    ],
)
def test_a_sign_that_is_not_certain_is_named_and_not_claimed(model, held):
    with pytest.warns(UserWarning, match="constraints on 'debt', which it cannot be") as caught:
        assert claims(frozen(model)) == {"income": (1, "proved")}
    assert held is None or ("adds no violation" in str(caught[0].message)) == held


@pytest.mark.parametrize(
    ("settings", "least"),
    [({"ignore_implicit_zeros": True}, -9), ({"output_distribution": "normal"}, 0)],
)
@pytest.mark.parametrize("made_by_a_step", [False, True])
def test_quantiles_of_sparse_rows_leave_zero_out_of_order(settings, least, made_by_a_step):
    step, rows = pre.QuantileTransformer(n_quantiles=50, **settings), (X + 1).clip(lower=least)
    model = make_pipeline(step, light(monotone_constraints=LISTED))
    if made_by_a_step:
        thin = (pre.FunctionTransformer(sparse.csr_matrix), ["region"])
        first = make_column_transformer(("passthrough", list(SIGNS)), thin, sparse_threshold=1)
        rows = rows.assign(region=rows["region"].mask(rows.index % 2 == 0, 0))
        model.steps.insert(0, ("sparse", first))
    else:
        rows = sparse.csr_matrix(rows)
    with pytest.warns(UserWarning, match="does not claim them"):
        assert claims(frozen(model, rows[:1500]), rows) == {}


def test_columns_in_another_order_are_followed_by_name():
    model = make_pipeline(pre.FunctionTransformer(), columns(("passthrough", list(X))), boosting())
    assert claims(frozen(model), X[["region", "income", "debt"]]) == PROVED


def test_a_column_that_is_also_read_as_levels_is_named_and_not_claimed():
    steps = ("passthrough", list(X)), (pre.OneHotEncoder(handle_unknown="ignore"), ["debt"])
    model = make_pipeline(columns(*steps), boosting([*LISTED, 0, 0, 0]))
    old, rows = (each.assign(debt=each["debt"].round().clip(-1, 1)) for each in (OLD, X))
    with pytest.warns(UserWarning, match="constraints on 'debt', which it cannot be"):
        assert claims(frozen(model, old), rows) == {"income": (1, "proved")}


def test_the_report_tries_the_signs_that_a_correction_could_not_claim():
    dented = named(lambda debt: debt.mask(debt > 8, -debt))
    with pytest.warns(UserWarning, match="In 'debt' it adds no violation"):
        model = corrected(frozen(make_pipeline(dented, boosting([-1, 1, 0]))), bound=0.9)
    rows = X[:300].assign(debt=X["debt"].mask(X.index % 4 == 0, 9))
    assert audit(model, rows).alarms["subject"].tolist() == ["debt"]


class Unread(HistGradientBoostingClassifier):
    """Has its constraints only among its parameters, as CatBoost's models do."""

    def fit(self, X, y):
        self.monotonic_cst = LISTED
        super().fit(X, y).monotonic_cst = None
        return self

    def get_params(self, deep=True):
        return super().get_params(deep) | {"monotone_constraints": "income:1,1:-1"}


@pytest.mark.parametrize(
    "estimator",
    [
        CalibratedClassifierCV(boosting(), cv=2),
        VotingClassifier([("trees", boosting()), ("more", boosting())], voting="soft"),
        Unread(max_iter=5),
    ],
)
def test_a_model_that_is_not_known_gets_no_claim_and_no_new_violation(estimator):
    with pytest.warns(UserWarning, match="In 'income', 'debt' it adds no violation"):
        model = corrected(frozen(estimator), max_epochs=5)
    assert model.monotone_.empty and worst_violation(model) < 1e-12


@pytest.mark.parametrize("settings", [{"zero_as_missing": True}, {"linear_tree": True}])
def test_lightgbm_settings_that_break_constraints_get_no_claim(settings):
    with pytest.warns(UserWarning, match="does not claim them"):
        assert claims(frozen(light(monotone_constraints=LISTED, **settings))) == {}


def test_named_signs_are_attacked_and_then_rest_on_the_incumbent():
    linear = frozen(make_pipeline(SimpleImputer(), LogisticRegression()))
    assert claims(linear) == {}
    model = corrected(linear, monotonic_cst=SIGNS)
    assert set(model.monotone_["basis"]) == {"assumed"} and worst_violation(model) < 1e-12
    table = audit(model, X[:200], sensitive_features=GROUP[:200]).monotone
    assert "if the underlying model does" in table.loc["income", "constraint"]


@pytest.mark.parametrize(
    "convert", [np.asarray, sparse.csr_matrix, lambda X: polars.DataFrame(X.to_dict("list"))]
)
def test_the_attack_writes_its_rows_in_any_container(convert):
    linear = frozen(LogisticRegression(), convert(OLD))
    assert list(claims(linear, convert(X), monotonic_cst=[1, 0, 0]).values()) == [(1, "assumed")]
    with pytest.raises(ValueError, match="may only rise with"):
        claims(linear, convert(X), monotonic_cst=[1, 1, 0])


def test_named_signs_replace_the_incumbents_and_are_proved_from_its_trees():
    assert claims(frozen(boosting()), monotonic_cst={"debt": -1}) == {"debt": (-1, "proved")}


@pytest.mark.parametrize(
    ("signs", "message"),
    [
        ({"income": -1}, "may only fall with 'income', but that of estimator can rise as it goes"),
        ({"region": 1}, "may only rise with 'region'"),
        ({"wage": 1}, "names 'wage', which is not a column"),
    ],
)
def test_a_sign_that_cannot_hold_is_refused_by_name(signs, message):
    with pytest.raises(ValueError, match=message):
        claims(frozen(boosting().set_params(max_depth=6)), monotonic_cst=signs)
